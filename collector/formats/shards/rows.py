"""A shard's rows, which are lines in JSONL. A record is one row, and a large one has several.

Only a record's last row has `last`. The indexes count records, and the manifest says where the
parts of each large one are. A row's *place* is its number in Parquet, and its byte offset in JSONL.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from collector.errors import DamagedData
from collector.formats.rows import FileField, FileRow
from collector.trajectory import Trajectory
from collector.trajectory.parts import concatenate


class ShardRow(NamedTuple):
    """A row on its way into a shard."""

    row: FileRow
    ends_group: bool
    ends_shard: bool

    @property
    def is_whole(self) -> bool:
        return self.row.part.last and not self.row.part.part


class ShardFile(Protocol):
    """Reads a shard in either format. It checks each byte against a checksum before using it."""

    def read(self, place: int, rows: range) -> list[Trajectory]:
        """Some rows, counted from the one at `place`; fewer if the shard ends first."""

    def scan(self) -> Iterator[tuple[Trajectory, range]]:
        """Every row, with the range from its place to the next row's."""

    def fields(self) -> Iterator[FileField]:
        """The fields of its records, as far as they are known without reading them all."""


class RecordParts(NamedTuple):
    """Where the parts of a large record are. The names are those in the manifest."""

    row_index: int  # the record's, as in the indexes
    num_steps: list[int]
    places: list[int]  # of each part, and then of what follows the last


LargeRecords: TypeAlias = Mapping[int, RecordParts]  # a shard's, by `row_index`


def read_part(file: ShardFile, parts: RecordParts, number: int) -> Trajectory:
    found = file.read(parts.places[number], range(1))
    expected = number, parts.num_steps[number], number + 1 == len(parts.num_steps)
    if [(row.part, len(row), row.last) for row in found] != [expected]:
        raise DamagedData(f"part {number} of record {parts.row_index} is not where it is listed")
    return found[0]


def read_members(
    file: ShardFile, large: LargeRecords, group: Mapping[str, Any], members: range
) -> list[Trajectory]:
    """Some members of the group that an index row describes; fewer if the shard ends first."""
    start, stop = group["row_index"] + members.start, group["row_index"] + members.stop
    # From the record `first`, which is at `place`, up to the next large one, each has one row.
    offset = group["byte_offset"]
    first, place = (0, 0) if offset is None else (group["row_index"], offset)
    records: list[Trajectory] = []
    for row in sorted(row for row in large if first <= row < stop):
        if row >= start:
            records += file.read(place, range(start - first, row - first))
            numbers = range(len(large[row].num_steps))
            records.append(concatenate([read_part(file, large[row], n) for n in numbers]))
        first, place, start = row + 1, large[row].places[-1], max(start, row + 1)
    return records + file.read(place, range(start - first, stop - first))
