"""The two ways to make a dataset: from records in any order, and group by group."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Self, Unpack

from collector.dataset import shards
from collector.dataset.bucket_store import BucketStore
from collector.dataset.dataset import Dataset, selection_of
from collector.dataset.store import open_store
from collector.dataset.windows import EpisodeWindows
from collector.display import quoted
from collector.errors import InvalidValue, Unavailable, UsageError
from collector.formats.annotations import ValueRow, copy_of_annotations
from collector.formats.folder.listing import sink_folder
from collector.formats.shards.index import group_key
from collector.stages.episode_joiner import EpisodeJoiner, is_remainder
from collector.stages.episode_reader import EpisodeReader
from collector.stages.shard.opening import OpenDataset
from collector.stages.shard.output import ShardOutput
from collector.stages.shard.settings import ShardOptions
from collector.stages.shard.state import CheckedRecord
from collector.stages.source import Source
from collector.storage.object_store import BucketUrl, local_path
from collector.trajectory import Trajectory
from collector.trajectory.grouper import GROUP_TIMEOUT
from collector.trajectory.large import AnyEpisode, labels_of, parts_of

# A new version rewrites the indexes and the growing shard, so a large dataset gets them less often.
_PUBLISH_SECONDS = 1.0
_PUBLISH_SHARE = 0.1  # of the time


def shard(
    source: Source | str | PathLike[str] | Iterable[Trajectory],
    out: str | PathLike[str],
    *,
    keep_short: bool = False,
    overwrite: bool = False,
    group_timeout: float = GROUP_TIMEOUT,
    progress: Callable[[int, int | None], None] = lambda done, total: None,
    **options: Unpack[ShardOptions],
) -> dict[str, Any]:
    """Pack trajectories, in any order, into shards of whole groups. Returns a report.

        report = collector.shard(collector.read("data/arrow"), "shards", shard_size=512)

    `source` is a `Dataset` or any other iterable of trajectories, a folder or a URL. A dataset
    that is already in `out` gains the trajectories and annotations that it lacks. The keywords are
    the command's flags.

    With `overwrite`, the old dataset stays until the new one exists. If a folder is empty, or a
    live or followed source gives no complete group, it stays: the report has `kept_old_dataset`.
    """
    out = local_path(out, "out")
    if not group_timeout > 0:
        raise UsageError(f"--group-timeout must be above 0, not {group_timeout}")
    if isinstance(source, Source | str | PathLike):
        source = Source.of(source)
        _check_source(source, out)
    elif not isinstance(source, Iterable):
        kind = type(source).__name__
        raise UsageError(
            f"the source is a folder, a URL or an iterable of trajectories, not {kind}"
        )
    with OpenDataset(
        out,
        options,
        keep_short=keep_short,
        overwrite=overwrite,
        source=source if isinstance(source, Source) else None,
    ) as dataset:
        if not isinstance(source, Source):
            return _from_iterable(source, dataset, progress)
        try:
            return _from_source(source, dataset, group_timeout, progress)
        except Unavailable as error:
            kept = ". The old dataset is kept" if dataset.is_draft else ""
            raise Unavailable(f"{error}{kept}") from None


def _check_source(source: Source, out: Path) -> None:
    """Before anything is made in `out`."""
    if source.is_live:
        return
    if isinstance(path := source.place, BucketUrl):
        if not (store := BucketStore(path)).exists() and not source.follow:
            raise store.not_found()
        return
    if out.resolve() in (path.resolve(), sink_folder(path).resolve()) or (
        out.resolve() in path.resolve().parents and shards.is_dataset(path)
    ):
        raise UsageError(f"SOURCE {path} is part of --out {out}: choose another folder")
    if sink_folder(path).exists() or not source.follow:
        (shards.open_shards if shards.is_dataset(path) else open_store)(path)


def _add(output: ShardOutput, episode: AnyEpisode) -> None:
    labels = labels_of(episode)
    output.groups.add(labels, CheckedRecord(episode), time.monotonic(), late=is_remainder(labels))


def _from_source(
    source: Source,
    dataset: OpenDataset,
    group_timeout: float,
    progress: Callable[[int, int | None], None],
) -> dict[str, Any]:
    def can_replace() -> bool:
        has_data = dataset.output.has_groups or (reader.has_received and not source.waits)
        return has_data and not reader.is_cut_short

    def annotate(rows: list[ValueRow]) -> None:
        dataset.output.annotations.add(rows)  # `install` replaces the output

    due = 0.0
    with EpisodeReader(source, dataset.output.state.db, annotate) as reader:
        while not reader.ended:
            if source.waits and (started := time.monotonic()) >= due:
                dataset.output.publish()
                due = started + max(_PUBLISH_SECONDS, (time.monotonic() - started) / _PUBLISH_SHARE)
                # A followed source has no end to wait for.
                if dataset.is_draft and source.follow and can_replace():
                    dataset.install()
                    reader.move_to(dataset.output.state.db)
            for episode in reader.batch():
                _add(dataset.output, episode)
            if reader.caught_up:
                dataset.output.groups.close_idle(time.monotonic() - group_timeout)
            if reader.has_received or reader.has_annotations:
                dataset.before_acknowledging()
            dataset.output.state.commit()  # with the records that wait in memory
            reader.commit()
            progress(reader.count, None)
        if dataset.is_draft and source.is_broker and reader.is_cut_short:
            raise reader.out_of_reach()
        if reader.exhausted:
            dataset.output.groups.close_all()
        waiting = {"unfinished_episodes": reader.episodes.unfinished}
        return dataset.finish(replace=can_replace()) | waiting


def _from_iterable(
    parts: Iterable[Trajectory], dataset: OpenDataset, progress: Callable[[int, int | None], None]
) -> dict[str, Any]:
    output = dataset.output
    episodes = EpisodeJoiner(output.state.db, 0)
    if isinstance(parts, Dataset):
        stored = EpisodeWindows(selection_of(parts)).episodes()
        parts = chain.from_iterable(map(parts_of, stored))
    for count, part in enumerate(parts, 1):
        if episode := episodes.add(_as_trajectory(part), 0):
            _add(output, episode)
        if annotation := copy_of_annotations(part):  # also of an episode that the dataset has
            output.annotations.add_copy(annotation)
        progress(count, None)
    for episode in episodes.with_gaps():
        _add(output, episode)
    episodes.drop_large()
    output.groups.close_all()
    waiting = {"unfinished_episodes": episodes.unfinished}
    return dataset.finish() | waiting


def _as_trajectory(record: object) -> Trajectory:
    if not isinstance(record, Trajectory):
        raise InvalidValue(f"a record is a Trajectory, not a {type(record).__name__}")
    return record


class ShardWriter:
    """Writes records that come group by group. It takes the keywords of `shard`.

        with collector.ShardWriter("shards", shard_size=512) as writer:
            for trajectory in trajectories:
                writer.write(trajectory)

    A group closes when a record of another one comes. Readers see nothing before `flush` or
    `close`, and leaving the `with` by an exception discards what came after the last `flush`.
    With `overwrite`, the old dataset stays until the first `flush` or `close`.
    """

    def __init__(
        self,
        out: str | PathLike[str],
        *,
        keep_short: bool = False,
        overwrite: bool = False,
        **options: Unpack[ShardOptions],
    ) -> None:
        self._stack = ExitStack()
        opening = OpenDataset(
            local_path(out, "out"), options, keep_short=keep_short, overwrite=overwrite
        )
        self._dataset: OpenDataset | None = self._stack.enter_context(opening)
        self._episodes = EpisodeJoiner(opening.output.state.db, 0)
        self._group: str | None = None
        self.report: dict[str, Any] = {}  # filled by `close`

    def _opened(self) -> OpenDataset:
        if self._dataset is None:
            raise UsageError("this ShardWriter is closed")
        return self._dataset

    def write(self, record: Trajectory) -> None:
        """Add a whole episode. A call that raises `UsageError` has no effect."""
        groups, name = self._opened().output.groups, group_key(_as_trajectory(record))
        checked, annotation = CheckedRecord(record), copy_of_annotations(record)
        if record.part or not record.last:
            raise UsageError(f"trajectory {quoted(record.id)} is only a part of its episode")
        if name != self._group and groups.status(name) not in (None, "open"):
            raise UsageError(
                f"group {quoted(name)} is closed and comes again: write each group's records "
                "together, or use collector.shard, which takes any order"
            )
        if self._episodes.is_taken(record.id):
            raise UsageError(f"trajectory {quoted(record.id)} is already in the dataset")
        try:
            if self._group not in (None, name):
                groups.close(self._group)
            self._episodes.add_whole(record)
            groups.add(record, checked, time.monotonic())
            if annotation:
                self._opened().output.annotations.add_copy(annotation)
        except BaseException as error:  # half of a change must never be committed
            self.__exit__(type(error), error, None)
            raise
        self._group = name

    def flush(self) -> None:
        """Make all that was written durable, and show readers every closed group."""
        dataset = self._opened()
        dataset.output.publish()
        if dataset.is_draft:
            dataset.install()
            self._episodes = EpisodeJoiner(dataset.output.state.db, 0)

    def close(self) -> dict[str, Any]:
        """Finish the dataset, and return the report that `shard` would."""
        dataset, self._dataset = self._dataset, None
        with self._stack:
            if dataset is not None:
                dataset.output.groups.close_all()
                self.report = dataset.finish()
        return self.report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            self.close()
        else:
            self._dataset = None
            self._stack.__exit__(kind, error, traceback)
