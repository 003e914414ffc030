"""Streams stored trajectories: a sink's folder, one of its files, or shards."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

from collector.files.folder import is_folder
from collector.sources.episodes import Fetcher, episodes, files_of, once, scan
from collector.trajectory import Trajectory


def read(path: str | PathLike[str], *, unfinished: bool = False) -> Iterator[Trajectory]:
    """The whole episodes that `path` holds at the time of this call, each once.

        for trajectory in collector.read("data/arrow"):
            print(trajectory.id, len(trajectory), trajectory.steps["reward"].sum())

    They come in the order in which they were completed. An episode with no last part yet is left
    out, unless `unfinished`: then it comes at the end, with `last` false. Raises `DamagedData` on
    reaching bytes that are not what was written.
    """
    path = Path(path)
    if (records := _shard_records(path)) is not None:
        return records
    return map(Fetcher().episode, episodes(once(scan(files_of(path))), unfinished))


def read_parts(path: str | PathLike[str]) -> Iterator[Trajectory]:
    """Like `read`, but gives each part as it was stored."""
    path = Path(path)
    if (records := _shard_records(path)) is not None:
        return records
    return map(Fetcher().part, once(scan(files_of(path))))


def read_files(paths: Iterable[Path]) -> Iterator[Trajectory]:
    """The parts in some of `committed_files`, in the order of their arrival, repeats included."""
    return map(Fetcher().part, scan(paths))


def _shard_records(path: Path) -> Iterator[Trajectory] | None:
    if is_folder(path) or path.suffix in (".arrow", ".csv"):
        return None
    from collector.sources import shards

    return shards.ShardReader(path).iterate_records() if shards.is_dataset(path) else None
