"""`collector compact`."""

from typing import Annotated

import typer

from collector.cli.output import JsonFlag, progress, show
from collector.display import quoted
from collector.errors import UsageError

app = typer.Typer()


@app.command()
def compact(
    folder: Annotated[str, typer.Argument(help="A run's folder, or an Arrow or CSV sink's.")],
    drop: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Remove this episode and its annotations. Repeatable."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Merge a folder's small files and join its episodes' parts, in place.

    A collector may write the folder meanwhile, and others may read it. A kill loses nothing.
    """
    from collector.stages.compact.run import compact as run

    with progress("compacting") as update:
        report = run(folder, drop or (), update)
    show(report, as_json)
    if unknown := report["not_found"]:
        message = f"--drop: {folder} has no episode {quoted(unknown)}; the rest is done"
        if any(mark in id for id in unknown for mark in ("…", "...", "#")):
            message += ". Give ids as `collector ls --json` does, but without a remainder's #PART"
        raise UsageError(message)
