"""One shard as a reader sees it: listed in a manifest and its indexes, or on its own."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol, TypeVar

from collector.display import quoted
from collector.errors import DamagedData
from collector.formats.base import blaming
from collector.formats.shards import manifest
from collector.formats.shards.index import Index, IndexRow
from collector.formats.shards.store import ShardFile, open_shard
from collector.storage.atomic import current
from collector.trajectory import Trajectory

T = TypeVar("T")


def group_key(record: Trajectory) -> str:
    """A trajectory with no group is a group of one, under its own id."""
    return record.id if record.group_id is None else record.group_id


class Shard(Protocol):
    path: Path
    checksum: str  # changes with the content

    @property
    def group_ids(self) -> list[str]: ...

    @property
    def record_count(self) -> int: ...

    def groups(self) -> Sequence[IndexRow]:
        """Rows of the group index. Only the first `len(group_ids)` count."""

    def read(self, group: IndexRow, members: range | None = None) -> list[Trajectory]: ...

    def records(self) -> Iterator[Trajectory]: ...

    def lengths(self) -> list[int]: ...


class ShardSet:
    """The files of the newest manifest that a reader has needed, and the last shard it opened."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._use(manifest.read(path))

    def _use(self, listed: manifest.Manifest) -> None:
        self.manifest = listed
        self._indexes: dict[str, Index] = {}
        self._open: tuple[Path, ShardFile] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_indexes": {}, "_open": None}

    def path_of(self, name: str) -> Path:
        return self._path.parent / name

    def index_block(self, kind: str, number: int) -> Sequence[IndexRow]:
        def read(path: Path) -> Sequence[IndexRow]:
            index = self._indexes.setdefault(kind, Index(path, kind))
            return index.block(number, self.manifest["shards"][number])

        return self._with_file(lambda: self.manifest[f"{kind}_index_path"], read)

    def read(self, number: int, group: IndexRow, members: range) -> list[Trajectory]:
        def read(path: Path) -> list[Trajectory]:
            opened = self._open
            if opened is None or opened[0] != path:
                opened = self._open = path, open_shard(path)
            return opened[1].read(group, members)

        return self._with_file(lambda: self.manifest["shards"][number]["path"], read)

    def _with_file(self, name: Callable[[], str], action: Callable[[Path], T]) -> T:
        """A running writer removes old versions of its files. The new ones have the same rows."""
        while True:
            path = self.path_of(name())
            try:
                with blaming(path):
                    return action(path)
            except FileNotFoundError:
                named = current(self._path.parent) / self._path.name
                newest = manifest.read(named)
            if newest["created_at"] != self.manifest["created_at"]:
                raise DamagedData(f"{self._path.parent} was replaced while it was being read")
            if named == self._path and newest["version"] <= self.manifest["version"]:
                raise DamagedData(f"{path} is missing")
            self._path = named  # a replacement's files may have moved into place
            self._use(newest)


class ListedShard:
    def __init__(self, dataset: ShardSet, number: int) -> None:
        self._dataset = dataset
        self._number = number
        entry = dataset.manifest["shards"][number]
        self.path = dataset.path_of(entry["path"])
        self.checksum: str = entry["checksum"]
        self.group_ids: list[str] = entry["group_ids"]
        self.record_count: int = entry["record_count"]

    def groups(self) -> Sequence[IndexRow]:
        return self._block("group", len(self.group_ids))

    def _block(self, kind: str, count: int) -> Sequence[IndexRow]:
        rows = self._dataset.index_block(kind, self._number)
        if len(rows) < count:
            raise self._disagreement(kind, f"it has {len(rows)} rows, and not {count}")
        return rows

    def _disagreement(self, kind: str, detail: str) -> DamagedData:
        index = self._dataset.path_of(self._dataset.manifest[f"{kind}_index_path"])
        return DamagedData(f"the index {index} disagrees with {self.path}: {detail}")

    def read(self, group: IndexRow, members: range | None = None) -> list[Trajectory]:
        ids, name = group["record_ids"], group["group_id"]
        if members is None:
            members = range(group["num_records"])
        else:
            ids = ids[members.start : members.stop]
        records = self._dataset.read(self._number, group, members)
        found = [record.id for record in records if group_key(record) == name]
        if found != ids or len(found) != len(members):
            detail = f"group {quoted(name)} does not have the {len(members)} records that it lists"
            raise self._disagreement("group", detail)
        return records

    def records(self) -> Iterator[Trajectory]:
        rows = self.groups()
        for number in range(len(self.group_ids)):
            yield from self.read(rows[number])

    def lengths(self) -> list[int]:
        rows = self._block("record", self.record_count)
        return [rows[number]["num_steps"] for number in range(self.record_count)]


class LoneShard:
    """A shard with no index: it makes one by reading itself, if something needs one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        self.checksum = ascii((path.name, status.st_size, status.st_mtime_ns))

    def _scan(self) -> Iterator[tuple[Trajectory, int | None]]:
        with blaming(self.path):
            yield from open_shard(self.path).scan()

    @cached_property
    def _groups(self) -> list[IndexRow]:
        heads = (
            (group_key(record), row, offset, record.id, len(record))
            for row, (record, offset) in enumerate(self._scan())
        )
        groups = []
        for name, members in groupby(heads, lambda head: head[0]):
            _, rows, offsets, ids, lengths = map(list, zip(*members, strict=True))
            place = {"row_index": rows[0], "byte_offset": offsets[0], "lengths": lengths}
            groups.append({"group_id": name, "record_ids": ids, "num_records": len(ids)} | place)
        return groups

    @cached_property
    def group_ids(self) -> list[str]:
        return [group["group_id"] for group in self._groups]

    @property
    def record_count(self) -> int:
        return sum(group["num_records"] for group in self._groups)

    def groups(self) -> Sequence[IndexRow]:
        return self._groups

    def read(self, group: IndexRow, members: range | None = None) -> list[Trajectory]:
        with blaming(self.path):
            return open_shard(self.path).read(group, members or range(group["num_records"]))

    def records(self) -> Iterator[Trajectory]:
        return (record for record, _ in self._scan())

    def lengths(self) -> list[int]:
        return [length for group in self._groups for length in group["lengths"]]
