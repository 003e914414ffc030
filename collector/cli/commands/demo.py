"""`collector demo`"""

import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from collector.cli.output import JsonFlag, progress, show
from collector.display import printable
from collector.errors import UsageError
from collector.storage.filesystem import LOCAL, make_directories

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Write to this new or empty folder. [default: a temporary one]"
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=600, help="Run the actors for this many seconds.")
    ] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Kill a busy collector, and show that nothing is lost.

    It starts a collector, a learner and four actors on this machine. It kills the collector with
    SIGKILL while the actors go on, and starts it again. At the end it checks that the learner, the
    Arrow files and the CSV files each got every episode once, and exits with 1 if not.

    Example:
      collector demo --out runs/demo
    """
    from collector.app.demo import Demo

    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} is not an empty folder")
    folder = (out or Path(tempfile.mkdtemp(prefix="collector-demo-"))).absolute()
    make_directories(LOCAL, folder)

    def say(line: str) -> None:
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

    with progress("episodes at the learner, of those sent") as update:
        report = Demo(folder, say, update).run(seconds)
    if as_json:
        show(report, as_json)
    else:
        _print_table(report)
    raise typer.Exit(0 if report["ok"] else 1)


def _print_table(report: dict[str, Any]) -> None:
    line = "{:<10}{:>8}{:>10}{:>8}{:>9}  {}".format
    print("\n" + line("actor", "sent", "in Arrow", "in CSV", "learner", "content"))
    for actor, row in report["actors"].items():
        counts = (row[key] for key in ("sent", "arrow", "csv", "learner"))
        print(line(actor, *counts, "same" if row["same"] else "DIFFERENT"))
    print("\nNothing lost, nothing twice." if report["ok"] else "\nThe data differs.")
    folder = printable(report["folder"])
    print(f"The data is in {folder}. Try: collector inspect {folder}/arrow")
