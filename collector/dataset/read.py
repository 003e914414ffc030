"""Streams stored trajectories: a sink's folder, one of its files, or shards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from collector.dataset.annotations import latest_in, rows_in
from collector.dataset.batches import BatchCache, FileDeleted
from collector.dataset.episodes import StoredEpisode, episodes
from collector.dataset.fetch import Fetcher
from collector.dataset.places import files_of, fuller_first, scan
from collector.dataset.taken import Taken, scratch_database
from collector.formats.annotations import ValueRow
from collector.formats.folder.annotations import annotation_files
from collector.formats.folder.listing import is_folder
from collector.trajectory import Trajectory
from collector.trajectory.parts import cut

if TYPE_CHECKING:
    from collector.dataset.shards import Shard

T = TypeVar("T")


def read(path: str | PathLike[str], *, unfinished: bool = False) -> Iterator[Trajectory]:
    """The whole episodes that `path` holds at the time of this call, each once.

        for trajectory in collector.read("data/arrow"):
            print(trajectory.id, len(trajectory), trajectory.steps["reward"].sum())

    A folder with a sink's `arrow` or `csv` folder in it, as `collector.serve` makes, means that.

    Episodes come in the order in which they were completed. One with no last part yet is left
    out, unless `unfinished`: then it comes at the end, with `last` false. Raises `DamagedData` on
    reaching bytes that are not what was written. Files that are deleted meanwhile are skipped.

    Each episode has the `annotations` that the folder holds for it, whenever they were stored.
    """
    path = Path(expanduser(path))
    if (records := _shard_records(path)) is not None:
        return records
    episodes = episodes_in(files_of(path), unfinished)
    files = annotation_files(path)
    return _annotated(episodes, files) if files else episodes


def _annotated(episodes: Iterator[Trajectory], files: list[Path]) -> Iterator[Trajectory]:
    with closing(latest_in(files)) as latest:
        for episode in episodes:
            episode.annotations = latest.of(episode.id)
            yield episode


def episodes_in(paths: Iterable[Path], unfinished: bool = False) -> Iterator[Trajectory]:
    """`read`, for some of a folder's files, and without annotations."""
    return _fetch(paths, unfinished, Fetcher.episode)


def read_stretches(path: str | PathLike[str]) -> Iterator[list[Trajectory]]:
    """Like `episodes_in`, but an episode is cut at its gaps, so that every step keeps its place."""
    path = Path(path)
    if (records := _shard_records(path)) is not None:
        return ([record] for record in records)
    return _fetch(files_of(path), False, Fetcher.stretches)


def _fetch(
    paths: Iterable[Path], unfinished: bool, fetch: Callable[[Fetcher, StoredEpisode], T]
) -> Iterator[T]:
    with closing(Fetcher()) as fetcher:
        for planned in episodes(paths, unfinished):
            stored: StoredEpisode | None = planned
            while stored and (unfinished or stored.plan.last):
                try:
                    fetched = fetch(fetcher, stored)
                except FileDeleted:
                    stored = fetcher.without_deleted(stored)
                else:
                    yield fetched
                    break


def read_parts(path: str | PathLike[str]) -> Iterator[Trajectory]:
    """Like `episodes_in`, but gives each part as it was stored, less the steps that came before."""
    path = Path(path)
    if (records := _shard_records(path)) is not None:
        return records
    return _new_steps(files_of(path))


def _new_steps(paths: Iterable[Path]) -> Iterator[Trajectory]:
    batches = BatchCache()
    with closing(scratch_database()) as db:
        taken = Taken(db)
        for place in fuller_first(scan(paths)):
            coverage = taken.get(place.head.id)
            if (pieces := coverage.add([place.head]).pieces) and (
                part := batches.part_if_left(place)
            ):
                taken.put(part.id, coverage)
                yield from (cut(part, piece) for piece in pieces)


def read_annotation_rows(path: Path) -> Iterator[ValueRow]:
    """The annotations of whatever `read` takes, with their dates. Some may have been replaced."""
    if (shards := _shards_at(path)) is None:
        return rows_in(annotation_files(path))
    return (row for shard in shards for row in shard.annotation_rows())


def _shard_records(path: Path) -> Iterator[Trajectory] | None:
    if (shards := _shards_at(path)) is None:
        return None
    return (record for shard in shards for record in shard.records())


def _shards_at(path: Path) -> "list[Shard] | None":
    if is_folder(path) or path.suffix in (".arrow", ".csv"):
        return None
    from collector.dataset import shards  # only here, as it loads Parquet

    return shards.open_shards(path)[1] if shards.is_dataset(path) else None
