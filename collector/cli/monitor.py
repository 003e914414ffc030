"""Asks a running collector for its status, once or until Ctrl-C."""

import errno
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any, TypeAlias

from rich.console import Console
from rich.live import Live
from rich.text import Text

from collector.cli.dashboard import render
from collector.display import printable
from collector.errors import CollectorError
from collector.limits import MIB
from collector.transport.self_connection import is_self_connection

HostPort: TypeAlias = tuple[str, int]

_TIMEOUT_SECONDS = 4.0
_MAX_BYTES = 32 * MIB  # 1,000 actors with the longest ids, all escaped, take 13 MB
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def fetch(address: HostPort, route: str = "/status", key: str = "sinks") -> dict[str, Any]:
    """The JSON at `route`, which has `key` if a collector sent it. No proxy is used."""
    host, port = _WILDCARDS.get(address[0], address[0]), address[1]
    answer = None
    try:
        with (
            suppress(HTTPException, ValueError, RecursionError),
            closing(HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)) as connection,
        ):
            connection.connect()
            if is_self_connection(connection.sock.fileno()):
                raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
            connection.request("GET", route)
            answer = json.loads(connection.getresponse().read(_MAX_BYTES))
    except OSError as error:
        cause = error.strerror or error
        raise CollectorError(
            f"no collector answers at {host}:{port} ({cause}): start one, or give its --http"
        ) from None
    if not isinstance(answer, dict) or key not in answer:
        raise CollectorError(f"{host}:{port} is not a collector's --http address")
    return answer


def show_once(address: HostPort) -> None:
    console = Console()
    console.print(render(fetch(address), console.width))


def watch(address: HostPort, interval: float, as_json: bool) -> None:
    """A collector that does not answer is shown as that, and asked again: it may be restarting."""
    console = Console()

    def draw(status: dict[str, Any], height: int | None) -> Text:
        if "error" in status:
            return Text(printable(status["error"]), "red")
        return render(status, console.width, height)

    with suppress(KeyboardInterrupt):
        if as_json:
            for status in _poll(address, interval):
                print(json.dumps(status), flush=True)
        elif console.is_interactive:
            with Live(console=console, screen=True, auto_refresh=False) as live:
                for status in _poll(address, interval):
                    live.update(draw(status, console.height), refresh=True)
        else:
            for status in _poll(address, interval):
                console.print(draw(status, None), end="\n\n")


def _poll(address: HostPort, interval: float) -> Iterator[dict[str, Any]]:
    while True:
        try:
            yield fetch(address)
        except CollectorError as error:
            yield {"error": str(error)}
        time.sleep(interval)
