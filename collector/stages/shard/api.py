"""The two ways to make a dataset: from records in any order, and group by group."""

import time
from collections.abc import Iterable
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
from collector.display import Progress, quoted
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
    progress: Progress = lambda done, total: None,
    **options: Unpack[ShardOptions],
) -> dict[str, Any]:
    """Pack episodes, in any order, into shards of whole groups, as `collector shard` does.

    ```python
    report = collector.shard("data/arrow", "shards", shard_size=512)
    print(report["num_groups"], report["records_set_aside"])
    ```

    If `out` already holds a dataset, this adds the episodes and annotations that it lacks. An
    option that you leave out then keeps the dataset's value.

    Args:
        source: A folder, the URL of a bucket or a feed, a `Dataset`, or an iterable of
            trajectories.
        out: The dataset's folder.
        keep_short: Admit groups that have fewer members than their `group_size`, instead of
            setting them aside.
        overwrite: Replace the dataset in `out`. The old one stays until the new one is ready.
        group_timeout: With a feed, close a group after this many seconds with no new member.
        progress: Called now and then with the number of trajectories taken so far, and `None` for
            the total, which is not known.

    Other Parameters:
        format (str): The shards' format: `"parquet"`, the default, or `"jsonl"`.
        index_format (str): The format of the two indexes: `"jsonl"`, the default, or `"parquet"`.
        shard_size (int): The most episodes in a shard, 1,024 by default.
        shard_bytes (int): The most bytes in a shard before compression, 256 MiB by default.
        dataset_name (str): The dataset's name in the manifest. The default is the folder's name.
        backend (str): The name of your simulator or backend, to note in the manifest.
        seed (int): Your run's seed, to note in the manifest. Nothing is shuffled.
        k (int): The group size to note in the manifest. The default is the largest group's.
        task_count (int): The number of tasks to note in the manifest. By default they are counted.

    Returns:
        A report. `num_groups`, `num_records` and `shard_count` describe the dataset, and
            `added_groups` and `added_records` this call. `records_set_aside` counts, by reason, the
            episodes that could not join. `open_groups` and `unfinished_episodes` wait for a later
            call. `kept_old_dataset` is there only if `overwrite` left the old dataset in place.

    Raises:
        UsageError: An option is wrong, or differs from one that the dataset cannot change.
        InvalidValue: A trajectory cannot be stored.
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
    progress: Progress,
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
    parts: Iterable[Trajectory], dataset: OpenDataset, progress: Progress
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
    """Writes a sharded dataset from episodes that you give it group by group.

    ```python
    with collector.ShardWriter("shards", shard_size=512) as writer:
        for trajectory in trajectories:
            writer.write(trajectory)
    ```

    A group closes when it is full, or when an episode of another group comes. For episodes in any
    order, use [`shard`][collector.shard].

    Readers see nothing before `flush` or `close`. Leaving the `with` block closes the writer. If an
    exception ends the block, what was written after the last `flush` is discarded.

    Args:
        out: The dataset's folder. A dataset that is already there is added to.
        keep_short: Admit groups that have fewer members than their `group_size`, instead of
            setting them aside.
        overwrite: Replace the dataset in `out`. The old one stays until the first `flush` or
            `close`.
        **options: The other parameters of [`shard`][collector.shard], such as `shard_size`.

    Attributes:
        report: What `close` returned. It is empty until then.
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
        """Add one episode.

        Args:
            record: A whole episode.

        Raises:
            UsageError: It is only a part of its episode, its id is already in the dataset, or its
                group was closed earlier. The call then has no effect.
            InvalidValue: It cannot be stored.
        """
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
        """Sync all that was written to disk, and let readers see every closed group."""
        dataset = self._opened()
        dataset.output.publish()
        if dataset.is_draft:
            dataset.install()
            self._episodes = EpisodeJoiner(dataset.output.state.db, 0)

    def close(self) -> dict[str, Any]:
        """Finish the dataset, and return a report like that of [`shard`][collector.shard]."""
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
