"""`collector shard`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from collector.cli.output import JsonFlag, progress, show, warn
from collector.cli.shared_options import takes_source
from collector.display import parse_size
from collector.errors import CollectorError
from collector.stages.source import Source
from collector.trajectory.grouper import GROUP_TIMEOUT

app = typer.Typer()

_FORMATS = "parquet|jsonl"


@app.command()
@takes_source
def shard(
    source: Source,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder of the dataset to make or add to.")
    ],
    shard_size: Annotated[
        int | None, typer.Option(metavar="N", help="The most episodes in a shard.  [default: 1024]")
    ] = None,
    shard_bytes: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The most bytes in a shard, before compression.  [default: 256MiB]"
        ),
    ] = None,
    shard_format: Annotated[
        str | None,
        typer.Option("--format", metavar=_FORMATS, help="The shards' format.  [default: parquet]"),
    ] = None,
    index_format: Annotated[
        str | None,
        typer.Option(metavar=_FORMATS, help="The format of the two indexes.  [default: jsonl]"),
    ] = None,
    group_timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            help="With a feed or --follow, close a group that gets no new member for this long.",
        ),
    ] = GROUP_TIMEOUT,
    keep_short: Annotated[
        bool,
        typer.Option(
            "--keep-short",
            help="Admit groups that lack members, marked as short, instead of setting them aside.",
        ),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the dataset, instead of adding to it.")
    ] = False,
    dataset_name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The dataset's name in the manifest.  [default: the folder's name]"
        ),
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Your simulator or backend, to note in the manifest."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Your run's seed, to note in the manifest.")
    ] = None,
    k: Annotated[
        int | None,
        typer.Option(
            "--k",
            metavar="N",
            help="The group size to note in the manifest.  [default: the largest group's]",
        ),
    ] = None,
    task_count: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The number of tasks to note in the manifest.  [default: as counted]"
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Pack episodes into indexed shards of whole groups.

    The episodes that share a group_id go into one shard, and an index says where each group is.
    Episodes that fit no complete group are set aside under side/. If --out already holds a dataset,
    the command adds only what is new.

    Example:
      collector shard data/arrow --out dataset
    """
    from collector.stages.shard import shard as run

    with progress("episodes") as update:
        report = run(
            source,
            out,
            keep_short=keep_short,
            overwrite=overwrite,
            group_timeout=group_timeout,
            progress=update,
            format=shard_format,
            index_format=index_format,
            shard_size=shard_size,
            shard_bytes=None if shard_bytes is None else parse_size(shard_bytes),
            dataset_name=dataset_name,
            backend=backend,
            seed=seed,
            k=k,
            task_count=task_count,
        )
    show(report, as_json)
    if report.get("kept_old_dataset"):
        cause = "was not read to its end" if report["num_records"] else "gave no complete group"
        raise CollectorError(f"{source} {cause}, so the old dataset in {out} is kept")
    _warn_about(report, out)


def _warn_about(report: dict[str, Any], out: Path) -> None:
    if aside := {reason: n for reason, n in report["records_set_aside"].items() if n}:
        counts = ", ".join(f"{count} {reason}" for reason, count in aside.items())
        warn(f"records set aside ({counts}): see {out / 'side' / 'report.jsonl'}")
    if not report["num_records"]:
        waiting = aside or report["open_groups"] or report["unfinished_episodes"]
        cause = "no group is complete" if waiting else "no trajectory came from the source"
        warn(f"the dataset is empty: {cause}")
