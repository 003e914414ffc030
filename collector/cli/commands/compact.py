"""`collector compact`."""

from typing import Annotated

import typer

from collector.cli.output import JsonFlag, progress, show
from collector.display import quoted
from collector.errors import UsageError

app = typer.Typer()


@app.command()
def compact(
    folder: Annotated[
        str, typer.Argument(help="One run's folder, or the folder of an Arrow or CSV sink.")
    ],
    drop: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID",
            help="Remove the episode with this whole id, and its annotations. You can repeat it.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Merge a folder's small files, and remove episodes.

    This merges the small files of a folder in place, and joins the parts of each episode. A
    collector may write the folder meanwhile, and others may read it. If the command is killed,
    nothing is lost, and the next run does the rest.

    Example:
      collector compact runs/a
    """
    from collector.dataset.dataset import NEEDS_WHOLE_ID, looks_shortened
    from collector.stages.compact.run import compact as run

    with progress("compacting") as update:
        report = run(folder, drop or (), update)
    show(report, as_json)
    if unknown := report["not_found"]:
        message = f"--drop: {folder} has no episode {quoted(unknown)}; the rest is done"
        if any(map(looks_shortened, unknown)):
            message += f". --drop {NEEDS_WHOLE_ID}"
        if any("#" in id for id in unknown):
            message += (
                ". Late steps, listed as ID#2, go with their episode: give the id before the #"
            )
        raise UsageError(message)
