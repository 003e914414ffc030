"""Reads a sharded dataset: in order, by group id, or by position."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, chain, groupby
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from collector.display import quoted
from collector.errors import UsageError
from collector.formats.shards import manifest
from collector.storage.atomic import current
from collector.trajectory import Array, Trajectory

if TYPE_CHECKING:
    from collector.formats.shards.dataset import Shard


class UnknownGroup(UsageError, KeyError):
    __str__ = UsageError.__str__  # KeyError's would put the message in quotes


def manifest_of(path: Path) -> Path | None:
    """The manifest that a user means by `path`. It may be missing from a folder that had one."""
    if path.name == manifest.NAME and not path.is_dir():
        path = current(path.parent) / path.name
    if not path.is_dir():
        return path if path.suffix == ".json" and manifest.is_manifest(path) else None
    named = current(path) / manifest.NAME
    return named if manifest.is_manifest(named) or any(manifest.our_files(path)) else None


def lone_shards(path: Path) -> list[Path]:
    """One shard, or those that lie directly in a folder such as `side/`."""
    if not path.is_dir():
        return [path] if manifest.is_shard(path) else []
    return sorted(filter(Path.is_file, filter(manifest.has_shard_name, path.iterdir())))


def is_dataset(path: str | PathLike[str]) -> bool:
    """Whether this is a dataset's folder, its manifest, one shard, or a folder of shards."""
    return bool(manifest_of(Path(path)) or lone_shards(Path(path)))


def open_shards(path: Path) -> tuple[dict[str, Any], list["Shard"]]:
    """The manifest, which is empty if there is none, and the shards."""
    # Here, because every `read` asks `is_dataset`, and most have no use for Parquet.
    from collector.formats.shards.dataset import ListedShard, LoneShard, ShardSet

    if named := manifest_of(path):
        dataset = ShardSet(named.absolute())
        numbers = range(len(dataset.manifest["shards"]))
        return dataset.manifest, [ListedShard(dataset, number) for number in numbers]
    if files := lone_shards(path):
        return {}, [LoneShard(file.absolute()) for file in files]
    problem = "is not a sharded dataset, its manifest or a shard"
    raise UsageError(f"{path} {problem if path.exists() else 'does not exist'}")


class ShardReader:
    """A dataset as it was when this was made, even while a writer adds to it.

        reader = collector.ShardReader("shards")
        rewards = [t.steps["reward"].sum() for t in reader.load_group("p12")]

    `path` is the folder, its manifest or one shard. A reader can be pickled, and used after a fork.
    Raises `DamagedData` on reaching bytes that are not what was written.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path = Path(path)
        self.manifest, self._shards = open_shards(self._path)

    @property
    def files(self) -> list[Path]:
        return [shard.path for shard in self._shards]

    @property
    def fingerprint(self) -> str:
        """Changes whenever the records do."""
        return xxh3_128_hexdigest(" ".join(shard.checksum for shard in self._shards).encode())

    @cached_property
    def group_ids(self) -> list[str]:
        return [name for shard in self._shards for name in shard.group_ids]

    @property
    def num_groups(self) -> int:
        return self._first_groups[-1]

    @property
    def num_records(self) -> int:
        return self._first_records[-1]

    @cached_property
    def _first_groups(self) -> list[int]:
        return [0, *accumulate(len(shard.group_ids) for shard in self._shards)]

    @cached_property
    def _first_records(self) -> list[int]:
        return [0, *accumulate(shard.record_count for shard in self._shards)]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.group_ids)}

    def iterate_records(self) -> Iterator[Trajectory]:
        return chain.from_iterable(shard.records() for shard in self._shards)

    def iterate_groups(self) -> Iterator[list[Trajectory]]:
        from collector.formats.shards.dataset import group_key

        for shard in self._shards:
            yield from (list(members) for _, members in groupby(shard.records(), group_key))

    def load_group(self, group_id: str) -> list[Trajectory]:
        """Reads one block of the index and one of the shard. An unknown id is a `KeyError` too."""
        if group_id not in self._positions:
            raise UnknownGroup(f"{self._path} has no group {quoted(group_id)}")
        return self.group_at(self._positions[group_id])

    def group_at(self, position: int) -> list[Trajectory]:
        shard, number = self._locate(self._first_groups, position)
        return shard.read(shard.groups()[number])

    def record_at(self, position: int) -> Trajectory:
        shard, row = self._locate(self._first_records, position)
        groups = shard.groups()
        group = groups[bisect_right(groups, row, key=lambda group: group["row_index"]) - 1]
        member = row - group["row_index"]
        return shard.read(group, range(member, member + 1))[0]

    def _locate(self, firsts: list[int], position: int) -> tuple["Shard", int]:
        position = range(firsts[-1])[position]
        number = bisect_right(firsts, position) - 1
        return self._shards[number], position - firsts[number]

    def record_lengths(self) -> Array:
        """The steps in each record, from the index."""
        return np.fromiter(chain.from_iterable(s.lengths() for s in self._shards), np.int64)

    def __repr__(self) -> str:
        return f"ShardReader({str(self._path)!r})"
