"""`collector import lerobot` and `collector export lerobot`."""

from pathlib import Path
from typing import Annotated

import typer

from collector.cli.choosing import EpisodeChoice, Paths
from collector.cli.commands.import_export import ImportJob, exports, imports, warn_of_unfinished
from collector.cli.output import JsonFlag, progress, show, warn
from collector.cli.shared_options import takes_options
from collector.display import printable


@imports.command("lerobot")
@takes_options
def import_lerobot(
    job: ImportJob,
    folder: Annotated[Path, typer.Argument(help="A local dataset of v2.0, v2.1 or v3.0.")],
) -> None:
    """Import a LeRobot dataset. Its video is copied, and not encoded again."""
    from collector.lerobot.importing import LeRobotSource

    source = LeRobotSource(folder, warn)
    job.run(source, source.total)


@exports.command("lerobot")
@takes_options
def export_to_lerobot(
    choice: EpisodeChoice,
    paths: Paths,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    fps: Annotated[
        float | None,
        typer.Option(metavar="N", help="Steps in a second. Episodes from LeRobot know their own."),
    ] = None,
    pairs: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="FIELD=FEATURE",
            help="Name a field's feature, or leave the field out with FIELD=. Vectors that are "
            "given one name are joined. Repeatable.",
        ),
    ] = None,
    lossless: Annotated[
        bool,
        typer.Option("--lossless", help="Store a camera as PNG, unless its video can be copied."),
    ] = False,
    fill_frames: Annotated[
        bool,
        typer.Option("--fill-frames", help="Where a lossy camera has no image, repeat its latest."),
    ] = False,
    skip_interrupted: Annotated[
        bool, typer.Option("--skip-interrupted", help="Leave out interrupted episodes.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a LeRobot v3.0 dataset, and print which field became which feature.

    Episodes are chosen and ordered as in `collector ls`.
    """
    from collector.dataset.dataset import Dataset
    from collector.lerobot.exporting import export_lerobot
    from collector.lerobot.guessing import parse_map
    from collector.lerobot.mapping import LEFT_OUT_BY_MAP

    names = parse_map(pairs or ())
    unfinished = warn_of_unfinished(data := Dataset(paths))
    with progress("exporting") as update:
        report = export_lerobot(
            choice.of(data),
            out,
            fps,
            names,
            lossless=lossless,
            fill_frames=fill_frames,
            skip_interrupted=skip_interrupted,
            progress=update,
        )
    show(vars(report) | {"unfinished_left_out": unfinished}, as_json)
    if unasked := [name for name, why in report.fields_left_out.items() if why != LEFT_OUT_BY_MAP]:
        warn(f"these fields are left out: {printable(', '.join(unasked), 200)}")
    if skipped := report.skipped.total():
        warn(f"{skipped} of {skipped + report.episodes} episodes are not in the dataset")
