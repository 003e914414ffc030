"""Parquet files with a checksum over every byte, and the shards that are made of them.

Parquet's own checksums leave out page headers and the footer. So our entry in the footer,
`collector.seal`, is JSON with the rows, bytes and xxh3-64 of each row group, and ends in a checksum
of the footer.

A shard has the columns of an Arrow file, for records of any mix of schemas. A record is null in the
columns that it lacks. Where two schemas use one name for different types, the later column gets a
suffix. `collector:layout` numbers each row's schema, and the footer entry's `layouts` lists each
schema's columns. A row group holds whole groups, unless they are large.
"""

import io
import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from collector.errors import DamagedData, NewerFormat
from collector.formats.arrow.parts import TableParts
from collector.formats.arrow.table import file_schema_in, to_batch
from collector.formats.rows import FileField, FileRow, FileSchema
from collector.formats.shards import PLAIN_VERSION, SCHEMA_VERSION
from collector.formats.shards.jsonl import dumps
from collector.formats.shards.rows import ShardRow
from collector.limits import KIB, PART_BYTES
from collector.trajectory import Trajectory

_MAGIC = b"PAR1"
_END_BYTES = 8  # the footer's size, and the magic again
_KEY = b"collector.seal"
_MARK = b'"footer_checksum":"'  # users' names stand before it in the footer, never after
_DIGITS = 16


# A look-up parses the whole footer and decodes one row group. These keep the two costs level.
_ROW_GROUP_ROWS = 32
_ROW_GROUP_BYTES = 512 * KIB
_SCHEMA_NUMBER = "collector:layout"
_BYTE_LIST = pa.large_list(pa.uint8())


def _around_checksum(footer: bytes) -> tuple[bytes, bytes, bytes]:
    start = footer.rfind(_MARK) + len(_MARK)
    return footer[:start], footer[start : start + _DIGITS], footer[start + _DIGITS :]


def encode_tables(
    schema: pa.Schema, tables: Iterable[pa.Table], details: Mapping[str, Any]
) -> Iterator[bytes]:
    """The file's bytes, with a row group for each table. `details` go into our footer entry."""
    sink = io.BytesIO()

    def take_bytes() -> bytes:
        data = sink.getvalue()
        sink.seek(0)
        sink.truncate()
        return data

    row_groups = []
    # Statistics and dictionaries would lengthen the footer, which every look-up has to parse.
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=False,
        write_statistics=["group_id"],
    ) as writer:
        yield take_bytes()
        for table in tables:
            writer.write_table(table, row_group_size=len(table))
            yield (data := take_bytes())
            row_groups.append((len(table), len(data), xxh3_64_hexdigest(data)))
        entry = {"schema_version": PLAIN_VERSION, **details, "blocks": row_groups}
        writer.add_key_value_metadata({_KEY: dumps(entry | {"footer_checksum": "0" * _DIGITS})})
    before, _, after = _around_checksum(take_bytes())
    yield before + xxh3_64_hexdigest(before + after).encode() + after


class CheckedParquet:
    """Reads what `encode_tables` wrote, a row group at a time, and checks each byte before use.

    It reads only by offset and starts no thread, so it also works in a forked process.
    """

    def __init__(self, path: Path) -> None:
        size = path.stat().st_size
        self._file = pa.OSFile(str(path))
        end = self._file.read_at(_END_BYTES, max(0, size - _END_BYTES))
        footer_size = int.from_bytes(end[:4], "little") + _END_BYTES
        if end[4:] != _MAGIC or self._file.read_at(4, 0) != _MAGIC or footer_size > size:
            raise DamagedData("it is cut short, or is not a Parquet file")
        before, stored, after = _around_checksum(
            self._file.read_at(footer_size, size - footer_size)
        )
        if stored != xxh3_64_hexdigest(before + after).encode():
            raise DamagedData("its footer does not match its checksum")
        self._parquet = pq.ParquetFile(self._file, pre_buffer=False)
        self.details = json.loads(self._parquet.metadata.metadata[_KEY])
        if (version := self.details["schema_version"]) > SCHEMA_VERSION:
            raise NewerFormat("this Parquet file", version, SCHEMA_VERSION)
        self._row_groups = self.details["blocks"]
        counts = (rows for rows, _, _ in self._row_groups)
        sizes = (size for _, size, _ in self._row_groups)
        self.first_rows = list(accumulate(counts, initial=0))  # of each row group, then the total
        self._offsets = list(accumulate(sizes, initial=len(_MAGIC)))
        if self._offsets[-1] + footer_size != size:
            raise DamagedData("it is not of the size that was written")

    def row_group(self, number: int) -> pa.Table:
        _, size, checksum = self._row_groups[number]
        if xxh3_64_hexdigest(self._file.read_at(size, self._offsets[number])) != checksum:
            raise DamagedData(f"row group {number} does not match its checksum")
        return self._parquet.read_row_group(number, use_threads=False)


def _images(file_schema: FileSchema) -> list[str]:
    """Parquet widens each uint8 to four bytes and two levels, so an image is stored as a blob."""
    pairs = zip(file_schema.stored, file_schema.names, strict=True)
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
    arrays |= {name: _swap_blobs(arrays[name]) for name in _images(rows[0].file_schema)}
    return arrays, batch.schema.metadata


class _ShardColumns:
    """The columns of a shard, and where each schema's own are among them."""

    def __init__(self, rows: Iterable[ShardRow]) -> None:
        self.version = PLAIN_VERSION
        self._fields: dict[str, pa.Field] = {}  # by folded name: SQL does not tell `a` from `A`
        self._numbers: dict[FileSchema, int] = {}
        self.file_schemas: list[dict[str, Any]] = []
        for shard_row in rows:
            if shard_row.row.file_schema not in self._numbers:
                self._add(shard_row.row)
            if not shard_row.is_whole:
                self.version = SCHEMA_VERSION
        self.schema = pa.schema([*self._fields.values(), pa.field(_SCHEMA_NUMBER, pa.int32())])

    def _add(self, row: FileRow) -> None:
        number = self._numbers[row.file_schema] = len(self.file_schemas)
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
        self.file_schemas.insert(number, {"stamp": stamp_text, "columns": columns})

    def table(self, rows: Sequence[FileRow]) -> pa.Table:
        numbers = np.array([self._numbers[row.file_schema] for row in rows], np.int32)
        pieces = [
            self._piece(number, [rows[i] for i in np.flatnonzero(numbers == number).tolist()])
            for number in np.unique(numbers)
        ]
        if len(pieces) == 1:
            return pieces[0]
        return pa.concat_tables(pieces).take(np.argsort(np.argsort(numbers, kind="stable")))

    def _piece(self, number: int, rows: Sequence[FileRow]) -> pa.Table:
        names = self.file_schemas[number]["columns"]
        own = {names[name]: array for name, array in _arrays(rows)[0].items()}
        own[_SCHEMA_NUMBER] = pa.array(np.full(len(rows), number, np.int32))
        arrays = [
            own[f.name] if f.name in own else pa.nulls(len(rows), f.type) for f in self.schema
        ]
        return pa.Table.from_arrays(arrays, schema=self.schema)


def _row_groups(shard_rows: Iterable[ShardRow]) -> Iterator[list[FileRow]]:
    """Each part of a large record is alone in its row group, so a window decodes nothing else."""
    rows: list[FileRow] = []
    size = 0
    for shard_row in shard_rows:
        if rows and not shard_row.is_whole:
            yield rows
            rows, size = [], 0
        rows.append(shard_row.row)
        size += rows[-1].size
        is_enough = len(rows) >= _ROW_GROUP_ROWS or size >= _ROW_GROUP_BYTES
        if (is_enough and shard_row.ends_group) or size >= PART_BYTES or not shard_row.is_whole:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def encode(first_pass: Iterable[ShardRow], rows: Iterable[ShardRow]) -> Iterator[bytes]:
    """It takes the same rows twice, since all columns must be known before any is written."""
    columns = _ShardColumns(first_pass)
    details = {"schema_version": columns.version, "layouts": columns.file_schemas}
    return encode_tables(columns.schema, map(columns.table, _row_groups(rows)), details)


class _RowGroup:
    """A row group, as the rows of each schema in it."""

    def __init__(self, table: pa.Table, file_schemas: list[dict[str, Any]]) -> None:
        self._table = table
        self._file_schemas = file_schemas
        self._numbers: list[int] = table[_SCHEMA_NUMBER].to_pylist()
        self._rows: dict[int, TableParts] = {}

    def record(self, row: int) -> Trajectory:
        number = self._numbers[row]
        if number not in self._rows:
            self._rows[number] = self._of_schema(number)
        record: Trajectory = self._rows[number][self._numbers[:row].count(number)]
        return record

    def _of_schema(self, number: int) -> TableParts:
        columns, stamp = self._file_schemas[number]["columns"], self._file_schemas[number]["stamp"]
        table = self._table.select(list(columns.values()))
        if self._numbers.count(number) < len(table):
            table = table.take([row for row, n in enumerate(self._numbers) if n == number])
        table = table.rename_columns(list(columns)).replace_schema_metadata(stamp)
        for name in _images(file_schema_in(table.schema)):
            lists = _swap_blobs(table[name].combine_chunks())
            table = table.set_column(table.schema.get_field_index(name), name, lists)
        return TableParts(table)


class ParquetShard:
    """The `ShardFile` in Parquet. It keeps the row group that it decoded last."""

    def __init__(self, path: Path) -> None:
        self._file = CheckedParquet(path)
        self._latest: tuple[int, _RowGroup] | None = None

    def _record(self, row: int) -> Trajectory:
        number = bisect_right(self._file.first_rows, row) - 1
        latest = self._latest
        if latest is None or latest[0] != number:
            row_group = _RowGroup(self._file.row_group(number), self._file.details["layouts"])
            latest = self._latest = number, row_group
        return latest[1].record(row - self._file.first_rows[number])

    def read(self, place: int, rows: range) -> list[Trajectory]:
        return [self._record(place + n) for n in rows if place + n < self._file.first_rows[-1]]

    def scan(self) -> Iterator[tuple[Trajectory, range]]:
        return (
            (self._record(row), range(row, row + 1)) for row in range(self._file.first_rows[-1])
        )

    def fields(self) -> Iterator[FileField]:
        for layout in self._file.details["layouts"]:
            yield from file_schema_in(pa.schema([], layout["stamp"])).stored
