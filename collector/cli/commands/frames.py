"""`collector frames`: the frames before each sample, from videos or from episodes."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from collector.cli.output import JsonFlag, progress, show, warn
from collector.cli.shared_options import takes_source
from collector.display import quoted
from collector.errors import UsageError
from collector.stages.source import Source

app = typer.Typer()


@app.command()
@takes_source
def frames(
    source: Source | None,
    context: typer.Context,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write the cache to.")],
    field: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="The image field of SOURCE, such as obs.image. Give it once for each camera.",
        ),
    ] = None,
    channels: Annotated[
        str | None,
        Option(
            metavar="first|last",
            help="Where an image has its colour channels, if its shape does not show that.",
        ),
    ] = None,
    samples: Annotated[
        Path | None,
        Option(
            metavar="TABLE",
            help="A table with a video and a time in each row, as CSV, JSON Lines, Parquet or "
            "Arrow.",
        ),
    ] = None,
    videos: Annotated[
        Path | None,
        Option(metavar="DIR", help="The folder that the table's video paths start from."),
    ] = None,
    video_column: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="The table's column of video paths. Give it once for each camera.  [default: "
            "video]",
        ),
    ] = None,
    time_column: Annotated[
        str | None,
        Option(metavar="NAME", help="The table's column of times, in seconds.  [default: time]"),
    ] = None,
    episode_column: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The table's column that names each row's episode, if a video holds several.",
        ),
    ] = None,
    start_column: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="The table's column with the second at which each row's episode starts in its "
            "video. Times then count from there. Give it once, or once for each camera.",
        ),
    ] = None,
    cell_seconds: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="For videos, the length of a cell, which is the unit of --offsets.  [default: "
            "0.25]",
        ),
    ] = None,
    frame_in_cell: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="For videos, where in each cell to take frames, in quarters from 0 to 3.  "
            "[default: 2]",
        ),
    ] = None,
    offsets: Annotated[
        str,
        Option(
            metavar="LIST",
            help="How far before the sample each frame is, as negative numbers: cells for "
            "videos, and steps for SOURCE.",
        ),
    ] = "-8,-4,-2,-1",
    allow_current_frame: Annotated[
        bool, Option("--allow-current-frame", help="Allow offset 0, the sample's own moment.")
    ] = False,
    size: Annotated[
        str, Option(metavar="HxW", help="The height and width of the stored frames, in pixels.")
    ] = "192x336",
    where: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN=VALUE",
            help="Keep only the samples with this value. Repeat it to allow several values of "
            "one column, or to filter by several columns.",
        ),
    ] = None,
    max_samples: Annotated[
        int | None,
        Option(metavar="N", help="Keep this many of the usable samples, drawn at random."),
    ] = None,
    balance_by: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="With --max-samples, draw equally from each value of this column, as far as its "
            "samples last.",
        ),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed for --max-samples.")] = 0,
    strict: Annotated[bool, Option("--strict", help="Fail instead of skipping a sample.")] = False,
    workers: Annotated[
        int,
        Option(metavar="N", min=1, help="For videos, the number of processes that decode them."),
    ] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Cache the frames that came before each training sample.

    A sample is a step of an episode, or a row of a table that names a video and a time. The command
    stores a few earlier frames for each sample, and collector.FrameCache reads them with no video
    decoding. Give either SOURCE and --field, or --samples and --videos.

    Examples:
      collector frames data/arrow --field obs --out cache --size 84x84
      collector frames --samples samples.csv --videos videos --out cache
    """
    from collector.stages.frames.check import for_people
    from collector.stages.frames.settings import EpisodeSettings, VideoSettings

    shared: dict[str, Any] = {
        "offsets": _integers("--offsets", offsets),
        "allow_current_frame": allow_current_frame,
        "size": _size(size),
        "where": tuple(map(_condition, where or ())),
        "max_samples": max_samples,
        "balance_by": balance_by,
        "seed": seed,
        "strict": strict,
    }
    for_videos = _given(
        video_column=_for_cameras(video_column),
        time_column=time_column,
        episode_column=episode_column,
        start_column=_for_cameras(start_column),
        cell_seconds=cell_seconds,
        frame_in_cell=frame_in_cell and _integers("--frame-in-cell", frame_in_cell),
    )
    fields = _for_cameras(field and list(dict.fromkeys(field)))
    with progress("frames") as update:
        if source is not None and fields is not None:
            _refuse(for_videos | _given(samples=samples, videos=videos), "SOURCE")
            from collector.stages.frames.from_episodes import from_episodes

            of_episodes = EpisodeSettings(field=fields, channels=channels, **shared)
            audit = from_episodes(source, out, of_episodes, progress=update)
        elif source is None and samples is not None and videos is not None:
            _refuse(_given(field=fields, channels=channels), "--samples")
            of_videos = VideoSettings(**for_videos, **shared)
            if context.params["max_episodes"] is not None:
                warn("--max-episodes is for SOURCE, and is ignored: for a table, use --max-samples")
            from collector.stages.frames.from_videos import from_videos

            audit = from_videos(samples, videos, out, of_videos, workers=workers, progress=update)
        else:
            raise UsageError("give either SOURCE and --field, or --samples and --videos")
    show(audit if as_json else for_people(audit), as_json)
    for warning in audit.get("warnings", ()):
        warn(warning)
    if skipped := sum(audit["missing"].values()):
        warn(f"skipped {skipped} of {audit['requested']} samples: {', '.join(audit['missing'])}")


def _for_cameras(names: list[str] | None) -> str | tuple[str, ...] | None:
    """One name is not put in a tuple, so that a cache of one camera keeps version 1's audit."""
    if not names:
        return None
    return names[0] if len(names) == 1 else tuple(names)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse(options: dict[str, Any], other: str) -> None:
    for name in options:
        raise UsageError(f"--{name.replace('_', '-')} does not go with {other}")


def _integers(flag: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise UsageError(f"{flag} takes whole numbers and commas, not {quoted(text)}") from None


def _size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"\s*([0-9]{1,9})\s*[xX]\s*([0-9]{1,9})\s*", text):
        return int(match[1]), int(match[2])
    raise UsageError(f"--size is a height and a width such as 192x336, not {quoted(text)}")


def _condition(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not (column and equals):
        raise UsageError(f"--where takes COLUMN=VALUE, not {quoted(text)}")
    return column, value
