"""`collector serve`"""

import json
import os
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from collector.cli.output import JsonFlag, show

app = typer.Typer()


def _option(metavar: str, text: str, default: str | None = None) -> Any:
    """The flag's own default is None, so that a variable or the file can give the setting."""
    text += f" [default: {default}]" if default else ""
    return typer.Option(metavar=metavar, help=text, show_default=False)


@app.command()
def serve(
    listen: Annotated[
        list[str] | None,
        _option(
            "URL",
            "Take trajectories from actors at this tcp://, ipc:// or nats:// address. "
            "You can repeat it.",
            "tcp://127.0.0.1:7776",
        ),
    ] = None,
    sink: Annotated[
        list[str] | None,
        _option(
            "SINK",
            "Deliver every trajectory to arrow:DIR, csv:DIR, arrow:s3://BUCKET/PREFIX, "
            "tcp://HOST:PORT, ipc://PATH, nats://HOST:PORT or null. You can repeat it.",
            "arrow:data/arrow",
        ),
    ] = None,
    spool: Annotated[
        str | None,
        _option("DIR", "Keep data in this folder until every sink has it.", "data/spool"),
    ] = None,
    spool_limit: Annotated[
        str | None,
        _option("SIZE", "Hold at most this many bytes in the spool, as in 500MB.", "8GiB"),
    ] = None,
    http: Annotated[
        str | None,
        _option("HOST:PORT|off", "Serve health, status and metrics here.", "127.0.0.1:9464"),
    ] = None,
    name: Annotated[
        str | None, _option("TEXT", "Answer actors on NATS under this name.", "default")
    ] = None,
    drain_timeout: Annotated[
        str | None,
        _option("SECONDS", "After SIGTERM or Ctrl-C, go on delivering for this long.", "30"),
    ] = None,
    forget_after: Annotated[
        str | None,
        _option("SECONDS", "Recognise a silent client's resends for this long.", "3d"),
    ] = None,
    burden_weight: Annotated[
        str | None,
        _option(
            "MS",
            "When a sink chooses between actors, count each part that it lately took from an "
            "actor as this many milliseconds less of waiting.",
            "10000",
        ),
    ] = None,
    age_cap: Annotated[
        str | None,
        _option("SECONDS", "In that choice, count at most this much waiting.", "300"),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow listening beyond loopback without keys.")
    ] = False,
    log_level: Annotated[
        str | None, _option("LEVEL", "Log from this level: debug, info, warning or error.", "info")
    ] = None,
    log_format: Annotated[
        str | None, _option("text|json", "Write the log in this form, to standard error.", "text")
    ] = None,
    config: Annotated[
        Path | None, _option("FILE", "Read settings from this TOML file, and again on SIGHUP.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a collector.

    It takes trajectories from actors, writes them to its spool on disk, acknowledges them, and
    delivers them to each sink. On SIGTERM or Ctrl-C it delivers what it can, prints a report and
    exits. Exit status 3 means that some data is still in the spool, for the next start to deliver.

    Each setting can also come from a variable, such as COLLECTOR_SPOOL_LIMIT, or from the file.

    Example:
      collector serve --sink arrow:data/arrow --sink tcp://127.0.0.1:7777
    """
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
