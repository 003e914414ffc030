"""`collector export`: stored episodes in another tool's format."""

from pathlib import Path
from typing import Annotated

import typer

from collector.cli.output import JsonFlag, progress, show, warn

app = typer.Typer()
formats = typer.Typer(rich_markup_mode=None)
app.add_typer(formats, name="export", help="Write stored episodes in another tool's format.")


@formats.command()
def minari(
    source: Annotated[Path, typer.Argument(help="A sink's folder, or shards.")],
    dataset_id: Annotated[str, typer.Argument(help="The new dataset, such as cartpole/ppo-v0.")],
    env_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Take only this environment's episodes.")
    ] = None,
    skip_interrupted: Annotated[
        bool,
        typer.Option(
            "--skip-interrupted",
            help="Leave out interrupted episodes, and not mark them truncated.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a Minari dataset, under $MINARI_DATASETS_PATH or ~/.minari/datasets."""
    from collector.dataset.read import read
    from collector.minari.exporting import export_minari

    with progress("exporting") as update:
        report = export_minari(
            read(source),
            dataset_id,
            env_id=env_id,
            skip_interrupted=skip_interrupted,
            progress=update,
        )
    show(vars(report), as_json)
    if skipped := report.skipped.total():
        warn(f"{skipped} of {skipped + report.episodes} episodes are not in the dataset")
