"""`collector export`: stored episodes in other tools' formats."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from collector.cli.choosing import EpisodeChoice, Paths, warn_of_unfinished
from collector.cli.output import JsonFlag, progress, show, warn
from collector.cli.shared_options import takes_options
from collector.display import counted, printable

app = typer.Typer()
exports = typer.Typer(rich_markup_mode=None)
app.add_typer(exports, name="export", help="Write stored episodes in another tool's format.")

NewFolder = Annotated[
    Path, typer.Option(metavar="DIR", help="Write to this folder, which must be new or empty.")
]


def _warn_of_skipped(by_reason: Counter[str], exported: int) -> None:
    if skipped := by_reason.total():
        ((cause, _),) = by_reason.most_common(1)
        warn(
            f"{skipped} of {skipped + exported} episodes are not in the dataset; "
            f"the commonest cause: {printable(cause)}"
        )


@exports.command("minari")
def export_to_minari(
    source: Annotated[
        str, typer.Argument(help="A folder of trajectories or shards, or an s3:// URL.")
    ],
    dataset_id: Annotated[
        str, typer.Argument(help="The id of the new dataset, such as cartpole/ppo-v0.")
    ],
    env_id: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="Export only the episodes of the environment with this id."
        ),
    ] = None,
    skip_interrupted: Annotated[
        bool,
        typer.Option(
            "--skip-interrupted",
            help="Leave out interrupted episodes, instead of marking them truncated.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a Minari dataset of stored episodes.

    The dataset goes under $MINARI_DATASETS_PATH, or else under ~/.minari/datasets. It is written
    as HDF5, and its images are stored exactly. This command needs the minari extra.

    Example:
      collector export minari runs/a cartpole/ppo-v0
    """
    from collector.dataset.dataset import Dataset
    from collector.minari.exporting import export_minari

    warn_of_unfinished(data := Dataset(source))
    with progress("exporting") as update:
        report = export_minari(
            data,
            dataset_id,
            env_id=env_id,
            skip_interrupted=skip_interrupted,
            progress=lambda done: update(done, len(data)),
        )
    show(vars(report), as_json)
    _warn_of_skipped(report.skipped, report.episodes)
    if count := report.annotations_left_out:
        warn(f"left out the annotations of {counted(count, 'episode')}")


@exports.command("parquet")
@takes_options
def export_to_parquet(
    choice: EpisodeChoice,
    paths: Paths,
    out: NewFolder,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Leave out this field, such as obs.front. You can repeat it."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write Parquet files with a row for each step.

    Hugging Face datasets, pandas and DuckDB read these files. You choose and order the episodes
    with the same flags as in `collector ls`.

    Example:
      collector export parquet runs/a --out tables/a --where 'reward>400'
    """
    from collector.dataset.dataset import Dataset
    from collector.stages.parquet.export import export_parquet

    warn_of_unfinished(data := Dataset(paths))
    with progress("exporting") as update:
        report = export_parquet(choice.of(data), out, exclude or (), update)
    show(report._asdict(), as_json)
    if report.mixed:
        names = printable(", ".join(report.mixed), 200)
        warn(f"episodes disagree on the type of {names}: each value is written as JSON text")


@exports.command("lerobot")
@takes_options
def export_to_lerobot(
    choice: EpisodeChoice,
    paths: Paths,
    out: NewFolder,
    fps: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            help="The number of steps in a second, from 0.01 to 5,000. It is required, unless "
            "all episodes were imported from LeRobot with the same rate.",
        ),
    ] = None,
    pairs: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="FIELD=FEATURE",
            help="Give a field this name in LeRobot, or leave the field out with FIELD=. Numbers "
            "and vectors that get the same name are joined. You can repeat it.",
        ),
    ] = None,
    lossless: Annotated[
        bool,
        typer.Option(
            "--lossless", help="Encode no video: store a camera as PNG, unless it can be copied."
        ),
    ] = False,
    fill_frames: Annotated[
        bool,
        typer.Option(
            "--fill-frames",
            help="On a step where a camera has no image, repeat its latest image. This covers "
            "exact images too, such as depth and masks.",
        ),
    ] = False,
    skip_interrupted: Annotated[
        bool, typer.Option("--skip-interrupted", help="Leave out interrupted episodes.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a LeRobot v3.0 dataset of stored episodes.

    The report says which field became which feature, and what was left out. You choose and order
    the episodes with the same flags as in `collector ls`. Cameras need the lerobot extra.

    Example:
      collector export lerobot runs/arm --out datasets/arm --fps 30
    """
    from collector.dataset.dataset import Dataset
    from collector.lerobot.exporting import export_lerobot
    from collector.lerobot.guessing import parse_map
    from collector.lerobot.mapping import LEFT_OUT_BY_MAP

    names = parse_map(pairs or ())
    advice: list[str] = []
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
            warn=advice.append,
        )
    show(vars(report) | {"unfinished_left_out": unfinished}, as_json)
    for reason in sorted(set(report.fields_left_out.values()) - {LEFT_OUT_BY_MAP}):
        fields = ", ".join(name for name, why in report.fields_left_out.items() if why == reason)
        warn(f"these fields are left out: {printable(fields, 200)} ({reason})")
    _warn_of_skipped(report.skipped, report.episodes)
    for message in advice:
        warn(message)
