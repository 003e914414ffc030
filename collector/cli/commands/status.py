"""`collector status`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from collector.cli.output import JsonFlag, show
from collector.errors import CollectorError, UsageError

app = typer.Typer()


@app.command()
def status(
    http: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Ask the collector that has this --http address. [default: 127.0.0.1:9464]",
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take that address from this settings file.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep refreshing until Ctrl-C.")] = False,
    interval: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="Wait this long between the refreshes of --watch."),
    ] = 1.0,
    ready: Annotated[
        bool,
        typer.Option("--ready", help="Only check that actors can send, and exit with 1 if not."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show how a running collector is doing.

    It prints how full the spool is, any problems, how far behind each sink is, and what each
    actor has sent. With --watch it also waits through a restart of the collector.

    Example:
      collector status --watch
    """
    from collector.cli import monitor
    from collector.config import load

    if not 0.1 <= interval <= 3600:
        raise UsageError(f"--interval is from 0.1 to 3600 seconds, not {interval}")
    given = http and http.removeprefix("http://").removesuffix("/")
    address = load({"http": given}, os.environ, config).http_address
    if address is None:
        raise UsageError("the setting http is off, so there is no status to ask for")
    if ready:
        answer = monitor.fetch(address, "/readyz", "ready")
        if not answer["ready"]:
            raise CollectorError(f"not ready: {answer.get('reason')}")
    elif watch:
        monitor.watch(address, interval, as_json)
    elif as_json:
        show(monitor.fetch(address), as_json=True)
    else:
        monitor.show_once(address)
