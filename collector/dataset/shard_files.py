"""Reads the records of one shard: a shard that a manifest lists, or one that lies by itself."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from collector.display import quoted
from collector.errors import DamagedData
from collector.formats.annotations import ValueRow
from collector.formats.base import errors_naming
from collector.formats.shards import manifest
from collector.formats.shards.annotations import AnnotationFile
from collector.formats.shards.files import open_shard
from collector.formats.shards.index import Index, IndexRow, group_key
from collector.formats.shards.rows import (
    LargeRecords,
    RecordParts,
    ShardFile,
    read_members,
    read_part,
)
from collector.storage.atomic import current
from collector.trajectory import Trajectory
from collector.trajectory.large import whole_episodes

T = TypeVar("T")


class Shard(Protocol):
    """One shard as a reader sees it: listed in a manifest and its indexes, or on its own."""

    path: Path
    checksum: str  # changes with the content
    annotations_checksum: str  # likewise; empty if it has none

    @property
    def group_ids(self) -> list[str]: ...

    @property
    def record_count(self) -> int: ...

    @property
    def large(self) -> LargeRecords: ...

    def groups(self) -> Sequence[IndexRow]:
        """Rows of the group index. A writer may since have added some past `len(group_ids)`."""

    def read(self, group: IndexRow, members: range | None = None) -> list[Trajectory]: ...

    def part(self, group: IndexRow, member: int, number: int) -> Trajectory:
        """One part of a member that is among the `large` records."""

    def parts(self) -> Iterator[Trajectory]:
        """Every record in order: a large one in its parts, and any other whole."""

    def records(self) -> Iterator[Trajectory]: ...

    def lengths(self) -> list[int]: ...

    def ids(self) -> list[str]: ...

    def annotation_rows(self) -> list[ValueRow]: ...


class ShardSet:
    """The files of the newest manifest that a reader has needed, and the last shard it opened."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._use(manifest.read(path))

    def _use(self, listed: manifest.Manifest) -> None:
        self.manifest = listed
        self._indexes: dict[str, Index] = {}
        self._open: tuple[Path, ShardFile] | None = None
        self._annotations: AnnotationFile | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_indexes": {}, "_open": None, "_annotations": None}

    def path_of(self, name: str) -> Path:
        return self._path.parent / name

    def index_rows(self, kind: str, number: int) -> Sequence[IndexRow]:
        def read(path: Path) -> Sequence[IndexRow]:
            index = self._indexes.setdefault(kind, Index(path, kind))
            return index.rows_of_shard(number, self.manifest["shards"][number])

        return self._with_file(lambda: self.manifest[f"{kind}_index_path"], read)

    def with_shard(self, number: int, action: Callable[[ShardFile], T]) -> T:
        def read(path: Path) -> T:
            opened = self._open
            if opened is None or opened[0] != path:
                opened = self._open = path, open_shard(path)
            return action(opened[1])

        return self._with_file(lambda: self.manifest["shards"][number]["path"], read)

    def with_annotations(self, number: int, action: Callable[[AnnotationFile], T]) -> T:
        """Only for a shard that has some."""

        def read(path: Path) -> T:
            opened = self._annotations
            if opened is None or opened.path != path:
                opened = self._annotations = AnnotationFile(path)
            return action(opened)

        return self._with_file(lambda: self.manifest["shards"][number]["annotations"]["path"], read)

    def _with_file(self, name: Callable[[], str], action: Callable[[Path], T]) -> T:
        """A running writer removes old versions of its files. The new ones have the same rows."""
        while True:
            path = self.path_of(name())
            try:
                with errors_naming(path):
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
    """A shard that a manifest names. What it reads must agree with the index, or it is damage."""

    def __init__(self, dataset: ShardSet, number: int) -> None:
        self._dataset = dataset
        self._number = number
        entry = dataset.manifest["shards"][number]
        self.path = dataset.path_of(entry["path"])
        self.checksum: str = entry["checksum"]
        self.annotations_checksum: str = entry.get("annotations", {}).get("checksum", "")
        self.group_ids: list[str] = entry["group_ids"]
        self.record_count: int = entry["record_count"]
        listed = entry.get("large_records", ())
        self.large = {each["row_index"]: RecordParts(**each) for each in listed}

    def groups(self) -> Sequence[IndexRow]:
        return self._rows("group", len(self.group_ids))

    def _rows(self, kind: str, count: int) -> Sequence[IndexRow]:
        rows = self._dataset.index_rows(kind, self._number)
        if len(rows) < count:
            raise self._disagreement(kind, f"it has {len(rows)} rows, and not {count}")
        return rows

    def _disagreement(self, kind: str, detail: str) -> DamagedData:
        index = self._dataset.path_of(self._dataset.manifest[f"{kind}_index_path"])
        return DamagedData(f"the index {index} disagrees with {self.path}: {detail}")

    def read(self, group: IndexRow, members: range | None = None) -> list[Trajectory]:
        read = partial(read_members, large=self.large, group=group, members=members or _all(group))
        return self._checked(self._dataset.with_shard(self._number, read), group, members)

    def part(self, group: IndexRow, member: int, number: int) -> Trajectory:
        read = partial(read_part, parts=self.large[group["row_index"] + member], number=number)
        part = self._dataset.with_shard(self._number, read)
        return self._checked([part], group, range(member, member + 1))[0]

    def _checked(
        self, records: list[Trajectory], group: IndexRow, members: range | None
    ) -> list[Trajectory]:
        """The records, if they are these members, with their annotations."""
        ids, name = group["record_ids"], group["group_id"]
        if members is None:
            members = _all(group)
        else:
            ids = ids[members.start : members.stop]
        found = [record.id for record in records if group_key(record) == name]
        if found != ids or len(found) != len(members):
            detail = f"group {quoted(name)} does not have the {len(members)} records that it lists"
            raise self._disagreement("group", detail)

        def annotate(file: AnnotationFile) -> None:
            for member, record in zip(members, records, strict=True):
                record.annotations = file.of(group["row_index"] + member, record.id)

        if self.annotations_checksum:
            self._dataset.with_annotations(self._number, annotate)
        return records

    def annotation_rows(self) -> list[ValueRow]:
        if not self.annotations_checksum:
            return []
        return self._dataset.with_annotations(self._number, AnnotationFile.rows)

    def records(self) -> Iterator[Trajectory]:
        rows = self.groups()
        for number in range(len(self.group_ids)):
            yield from self.read(rows[number])

    def parts(self) -> Iterator[Trajectory]:
        rows = self.groups()
        for number in range(len(self.group_ids)):
            group = rows[number]
            if len(group["record_ids"]) != group["num_records"]:
                raise self._disagreement("group", f"it miscounts {quoted(group['group_id'])}")
            for member in _all(group):
                if large := self.large.get(group["row_index"] + member):
                    yield from (self.part(group, member, n) for n in range(len(large.num_steps)))
                else:
                    yield from self.read(group, range(member, member + 1))

    def lengths(self) -> list[int]:
        rows = self._rows("record", self.record_count)
        return [rows[number]["num_steps"] for number in range(self.record_count)]

    def ids(self) -> list[str]:
        rows = self.groups()
        return [id_ for number in range(len(self.group_ids)) for id_ in rows[number]["record_ids"]]


def _all(group: IndexRow) -> range:
    return range(group["num_records"])


class _FoundRecord(NamedTuple):
    group_id: str
    id: str
    parts: RecordParts


class LoneShard:
    """A shard with no index: it makes one by reading itself, if something needs one."""

    annotations_checksum = ""  # only a manifest names a shard's annotations

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        self.checksum = ascii((path.name, status.st_size, status.st_mtime_ns))

    def _scan(self) -> Iterator[tuple[Trajectory, range]]:
        with errors_naming(self.path):
            yield from open_shard(self.path).scan()

    @cached_property
    def _found(self) -> list[_FoundRecord]:
        found: list[_FoundRecord] = []
        starts_record = True
        for row, place in self._scan():
            if starts_record:
                parts = RecordParts(len(found), [], [place.start])
                found.append(_FoundRecord(group_key(row), row.id, parts))
            parts.num_steps.append(len(row))
            parts.places.append(place.stop)
            starts_record = row.last
        return found

    @cached_property
    def large(self) -> LargeRecords:
        return {parts.row_index: parts for _, _, parts in self._found if len(parts.num_steps) > 1}

    @cached_property
    def _groups(self) -> list[IndexRow]:
        groups = []
        for name, members in groupby(self._found, lambda record: record.group_id):
            _, ids, parts = map(list, zip(*members, strict=True))
            offset = parts[0].places[0] if self.path.suffix == ".jsonl" else None
            place = {"row_index": parts[0].row_index, "byte_offset": offset}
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
        with errors_naming(self.path):
            return read_members(open_shard(self.path), self.large, group, members or _all(group))

    def part(self, group: IndexRow, member: int, number: int) -> Trajectory:
        with errors_naming(self.path):
            return read_part(open_shard(self.path), self.large[group["row_index"] + member], number)

    def parts(self) -> Iterator[Trajectory]:
        return (row for row, _ in self._scan())

    def records(self) -> Iterator[Trajectory]:
        return whole_episodes(self.parts())

    def lengths(self) -> list[int]:
        return [sum(record.parts.num_steps) for record in self._found]

    def ids(self) -> list[str]:
        return [id_ for group in self._groups for id_ in group["record_ids"]]

    def annotation_rows(self) -> list[ValueRow]:
        return []
