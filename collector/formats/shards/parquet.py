"""A Parquet shard: the columns of an Arrow file, for records of any mix of layouts.

A shard has the union of its layouts' columns, and a record is null in those that it lacks. Where
two layouts use one name for different types, the later column gets a suffix. `collector:layout`
numbers each row's layout, and the seal lists each layout's columns. Row groups hold whole groups.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from collector.formats.arrow.table import TableParts, layout_in, to_batch
from collector.formats.rows import FileRow, FileSchema
from collector.formats.shards import sealed
from collector.limits import KIB
from collector.trajectory import Trajectory

# A look-up parses the whole footer and decodes one row group. These keep the two costs level.
_BLOCK_ROWS = 32
_BLOCK_BYTES = 512 * KIB
_LAYOUT = "collector:layout"
_BYTE_LIST = pa.large_list(pa.uint8())


def _images(layout: FileSchema) -> list[str]:
    """Parquet widens each uint8 to four bytes and two levels, so an image is stored as a blob."""
    pairs = zip(layout.stored, layout.names, strict=True)
    return [name for field, name in pairs if field.type == "uint8" and field.rank >= 2]


def _swap_blobs(array: pa.Array) -> pa.Array:
    """Lists of bytes as blobs or blobs as lists of bytes, also inside a list, with no copy."""
    own, children = array.buffers()[:2], []
    if array.type == _BYTE_LIST:
        type_ = pa.large_binary()
        own.append(array.values.buffers()[1] or pa.py_buffer(b""))
    elif array.type == pa.large_binary():
        type_, data = _BYTE_LIST, array.buffers()[2] or pa.py_buffer(b"")
        children = [pa.Array.from_buffers(pa.uint8(), len(data), [None, data])]
    else:
        children = [_swap_blobs(array.values)]
        type_ = pa.large_list(children[0].type)
    return pa.Array.from_buffers(type_, len(array), own, -1, array.offset, children or None)


def _arrays(rows: Sequence[FileRow]) -> tuple[dict[str, pa.Array], dict[bytes, bytes]]:
    batch = to_batch(rows).drop_columns("arrival")
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays |= {name: _swap_blobs(arrays[name]) for name in _images(rows[0].layout)}
    return arrays, batch.schema.metadata


class _Union:
    """The columns of a shard, and where each layout's own are among them."""

    def __init__(self, rows: Sequence[FileRow]) -> None:
        self._fields: dict[str, pa.Field] = {}  # by folded name: SQL does not tell `a` from `A`
        self._numbers: dict[FileSchema, int] = {}
        self.layouts: list[dict[str, Any]] = []
        for row in rows:
            if row.layout not in self._numbers:
                self._add(row)
        self.schema = pa.schema([*self._fields.values(), pa.field(_LAYOUT, pa.int32())])

    def _add(self, row: FileRow) -> None:
        number = self._numbers[row.layout] = len(self.layouts)
        arrays, stamp = _arrays([row])
        columns = {}
        for name, array in arrays.items():
            field = pa.field(name, array.type)
            suffix = 0
            while self._fields.setdefault(field.name.casefold(), field) != field:
                suffix += 1
                field = field.with_name(f"{name}:{suffix}")
            columns[name] = field.name
        stamp_text = {key.decode(): value.decode() for key, value in stamp.items()}
        self.layouts.insert(number, {"stamp": stamp_text, "columns": columns})

    def table(self, rows: Sequence[FileRow]) -> pa.Table:
        numbers = np.array([self._numbers[row.layout] for row in rows], np.int32)
        pieces = [
            self._piece(number, [rows[i] for i in np.flatnonzero(numbers == number).tolist()])
            for number in np.unique(numbers)
        ]
        if len(pieces) == 1:
            return pieces[0]
        return pa.concat_tables(pieces).take(np.argsort(np.argsort(numbers, kind="stable")))

    def _piece(self, number: int, rows: Sequence[FileRow]) -> pa.Table:
        names = self.layouts[number]["columns"]
        own = {names[name]: array for name, array in _arrays(rows)[0].items()}
        own[_LAYOUT] = pa.array(np.full(len(rows), number, np.int32))
        arrays = [
            own[f.name] if f.name in own else pa.nulls(len(rows), f.type) for f in self.schema
        ]
        return pa.Table.from_arrays(arrays, schema=self.schema)


def _blocks(groups: Sequence[Sequence[FileRow]]) -> Iterator[list[FileRow]]:
    block: list[FileRow] = []
    for group in groups:
        block += group
        if len(block) >= _BLOCK_ROWS or sum(row.size for row in block) >= _BLOCK_BYTES:
            yield block
            block = []
    if block:
        yield block


def encode(groups: Sequence[Sequence[Trajectory]]) -> Iterator[bytes]:
    rows = [[FileRow.of(record) for record in group] for group in groups]
    union = _Union([row for group in rows for row in group])
    return sealed.encode(union.schema, map(union.table, _blocks(rows)), {"layouts": union.layouts})


class _RowGroup:
    """A row group, as the rows of each layout in it."""

    def __init__(self, table: pa.Table, layouts: list[dict[str, Any]]) -> None:
        self._table = table
        self._layouts = layouts
        self._numbers: list[int] = table[_LAYOUT].to_pylist()
        self._rows: dict[int, TableParts] = {}

    def record(self, row: int) -> Trajectory:
        number = self._numbers[row]
        if number not in self._rows:
            self._rows[number] = self._of_layout(number)
        record: Trajectory = self._rows[number][self._numbers[:row].count(number)]
        return record

    def _of_layout(self, number: int) -> TableParts:
        columns, stamp = self._layouts[number]["columns"], self._layouts[number]["stamp"]
        table = self._table.select(list(columns.values()))
        if self._numbers.count(number) < len(table):
            table = table.take([row for row, n in enumerate(self._numbers) if n == number])
        table = table.rename_columns(list(columns)).replace_schema_metadata(stamp)
        for name in _images(layout_in(table.schema)):
            lists = _swap_blobs(table[name].combine_chunks())
            table = table.set_column(table.schema.get_field_index(name), name, lists)
        return TableParts(table)


class ParquetShard:
    def __init__(self, path: Path) -> None:
        self._file = sealed.SealedFile(path)
        self._latest: tuple[int, _RowGroup] | None = None

    def _record(self, row: int) -> Trajectory:
        number = bisect_right(self._file.first_rows, row) - 1
        latest = self._latest
        if latest is None or latest[0] != number:
            block = _RowGroup(self._file.block(number), self._file.details["layouts"])
            latest = self._latest = number, block
        return latest[1].record(row - self._file.first_rows[number])

    def read(self, group: Mapping[str, Any], members: range) -> list[Trajectory]:
        rows = (group["row_index"] + member for member in members)
        return [self._record(row) for row in rows if row < self._file.first_rows[-1]]

    def scan(self) -> Iterator[tuple[Trajectory, int | None]]:
        return ((self._record(row), None) for row in range(self._file.first_rows[-1]))
