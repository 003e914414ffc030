"""Finds a sharded dataset, and reads it: in order, by group id, or by position."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, chain, groupby
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from collector.dataset.shard_files import ListedShard, LoneShard, Shard, ShardSet
from collector.display import quoted
from collector.errors import UnknownKey, UsageError
from collector.formats.shards import manifest
from collector.formats.shards.index import IndexRow, group_key
from collector.storage.atomic import current
from collector.storage.object_store import local_path
from collector.trajectory import Array, Trajectory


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


def open_shards(path: Path) -> tuple[dict[str, Any], list[Shard]]:
    """The manifest, which is empty if there is none, and the shards."""
    if named := manifest_of(path):
        dataset = ShardSet(named.absolute())
        numbers = range(len(dataset.manifest["shards"]))
        return dataset.manifest, [ListedShard(dataset, number) for number in numbers]
    if files := lone_shards(path):
        return {}, [LoneShard(file.absolute()) for file in files]
    problem = "is not a sharded dataset, its manifest or a shard"
    raise UsageError(f"{path} {problem if path.exists() else 'does not exist'}")


class ShardReader:
    """Reads a sharded dataset: in order, by group id, or by position.

    ```python
    reader = collector.ShardReader("shards")
    returns = [episode.steps["reward"].sum() for episode in reader.load_group("p12")]
    ```

    A record is one whole episode. A reader keeps the records that the dataset had when it was
    opened, even while a writer adds more. It can be pickled, and used after a fork. Any read raises
    `DamagedData`, which names the file, if it meets bytes that are not those that were written.

    Args:
        path: A dataset's folder, its `manifest.json`, one shard, or a folder of shards.

    Attributes:
        manifest: The content of `manifest.json`. It is empty for shards that have no manifest.

    Raises:
        UsageError: There are no shards at `path`.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path = local_path(path, "ShardReader")
        self.manifest, self._shards = open_shards(self._path)

    @property
    def files(self) -> list[Path]:
        """The path of each shard, in order."""
        return [shard.path for shard in self._shards]

    @property
    def fingerprint(self) -> str:
        """A text that changes whenever the records or their annotations do, for a cache key."""
        checksums = (shard.checksum + shard.annotations_checksum for shard in self._shards)
        return xxh3_128_hexdigest(" ".join(checksums).encode())

    @cached_property
    def group_ids(self) -> list[str]:
        """The id of each group, in order. An episode with no group is listed by its own id."""
        return [name for shard in self._shards for name in shard.group_ids]

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return self._first_groups[-1]

    @property
    def num_records(self) -> int:
        """The number of episodes."""
        return self._first_records[-1]

    @cached_property
    def _first_groups(self) -> list[int]:
        return [0, *accumulate(len(shard.group_ids) for shard in self._shards)]

    @cached_property
    def _first_records(self) -> list[int]:
        return [0, *accumulate(shard.record_count for shard in self._shards)]

    @cached_property
    def _positions(self) -> dict[str, int]:
        # Not from `self.group_ids`, which the caller may have shuffled.
        names = chain.from_iterable(shard.group_ids for shard in self._shards)
        return {name: position for position, name in enumerate(names)}

    def iterate_records(self) -> Iterator[Trajectory]:
        """Go through all episodes, in order."""
        return chain.from_iterable(shard.records() for shard in self._shards)

    def _parts(self) -> Iterator[Trajectory]:
        return chain.from_iterable(shard.parts() for shard in self._shards)

    def iterate_groups(self) -> Iterator[list[Trajectory]]:
        """Go through all groups, in order. Each is a list of episodes."""
        for shard in self._shards:
            yield from (list(members) for _, members in groupby(shard.records(), group_key))

    def load_group(self, group_id: str) -> list[Trajectory]:
        """Read the episodes of one group. This reads only a little of the index and of one shard.

        Args:
            group_id: One of `group_ids`.

        Raises:
            KeyError: The dataset has no such group. The error is also a `UsageError`.
        """
        if group_id not in self._positions:
            raise UnknownKey(f"{self._path} has no group {quoted(group_id)}")
        return self.group_at(self._positions[group_id])

    def group_at(self, position: int) -> list[Trajectory]:
        """Read the episodes of the group at a position.

        Args:
            position: From 0 to `num_groups - 1`. A negative one counts from the end.
        """
        shard, number = self._locate("group", self._first_groups, position)
        return shard.read(shard.groups()[number])

    def record_at(self, position: int) -> Trajectory:
        """Read the episode at a position.

        Args:
            position: From 0 to `num_records - 1`. A negative one counts from the end.
        """
        shard, group, member = self._find_record(position)
        return shard.read(group, range(member, member + 1))[0]

    def _find_record(self, position: int) -> tuple[Shard, IndexRow, int]:
        """Its shard, its group, and which member of that it is."""
        shard, row = self._locate("record", self._first_records, position)
        groups = shard.groups()
        group = groups[bisect_right(groups, row, key=lambda group: group["row_index"]) - 1]
        return shard, group, row - group["row_index"]

    def _locate(self, kind: str, firsts: list[int], position: int) -> tuple[Shard, int]:
        """The shard that has a group or a record, and its position within that shard."""
        if not -firsts[-1] <= position < firsts[-1]:
            raise IndexError(f"there is no {kind} {position} among {firsts[-1]}")
        position = range(firsts[-1])[position]
        number = bisect_right(firsts, position) - 1
        return self._shards[number], position - firsts[number]

    def record_lengths(self) -> Array:
        """The number of steps in each episode, as an int64 array. It comes from the index."""
        return np.fromiter(chain.from_iterable(s.lengths() for s in self._shards), np.int64)

    def __repr__(self) -> str:
        return f"ShardReader({str(self._path)!r})"
