"""`collector serve`"""

import json
import os
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from collector.cli.output import JsonFlag, show

app = typer.Typer()


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


@app.command()
def serve(
    listen: Annotated[
        list[str] | None,
        _option("URL", "Where actors publish; may be repeated. [default: tcp://127.0.0.1:7776]"),
    ] = None,
    sink: Annotated[
        list[str] | None,
        _option(
            "SINK",
            "arrow:DIR, csv:DIR, arrow:s3://BUCKET/PREFIX, tcp://HOST:PORT, ipc://PATH, "
            "nats://HOST:PORT or null; may be repeated. [default: arrow:data/arrow]",
        ),
    ] = None,
    spool: Annotated[str | None, _option("DIR", "The durable log. [default: data/spool]")] = None,
    spool_limit: Annotated[
        str | None, _option("SIZE", "What the spool may hold. [default: 8GiB]")
    ] = None,
    http: Annotated[
        str | None, _option("HOST:PORT|off", "Health, status, metrics. [default: 127.0.0.1:9464]")
    ] = None,
    name: Annotated[str | None, _option("TEXT", "Its name on NATS. [default: default]")] = None,
    drain_timeout: Annotated[
        str | None, _option("SECONDS", "How long sinks get after a signal. [default: 30]")
    ] = None,
    forget_after: Annotated[
        str | None, _option("SECONDS", "How long a silent writer is remembered. [default: 3d]")
    ] = None,
    burden_weight: Annotated[
        str | None, _option("MS", "The age that offsets one unit of burden. [default: 10000]")
    ] = None,
    age_cap: Annotated[
        str | None, _option("SECONDS", "The most age that counts in a rank. [default: 300]")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback without keys.")
    ] = False,
    log_level: Annotated[str | None, _option("LEVEL", "debug, info, warning or error.")] = None,
    log_format: Annotated[str | None, _option("text|json", "[default: text]")] = None,
    config: Annotated[Path | None, _option("FILE", "TOML settings; SIGHUP reloads them.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Collect trajectories until SIGTERM or SIGINT, then drain."""
    flags = dict(locals()) | {"insecure": insecure or None}
    del flags["config"], flags["as_json"]
    held: list[int] = []  # the imports below take a while, and a signal then must still drain
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: held.append(number))

    from collector.app.server import EXIT_DATA_LEFT, Server
    from collector.config import load

    server = Server(lambda: load(flags, os.environ, config), held)
    as_json = as_json or server.settings.log_format == "json"
    report = server.run()
    if as_json:
        print(json.dumps(report), flush=True)
    else:
        show(report, as_json=False)
    raise typer.Exit(EXIT_DATA_LEFT if report["left_in_spool"] else 0)
