"""The CSV file: a row for each step, and nothing beside the file that a reader needs.

A part with no steps has one row, whose `step` is empty. Final fields stand on a part's last row,
and `metadata` and `part_info` on its first. The file's very last cell, `file_info`, holds the
checksums and the fields' types. So each batch starts with the line end of the row before it.
"""

import base64
import json
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from collector.errors import DamagedData, InvalidValue
from collector.formats import checksums
from collector.formats.arrow import elements
from collector.formats.base import ByteRange, Head, ReadAt
from collector.formats.csv import cells
from collector.formats.csv.columns import (
    MAX_SPREAD_TOTAL,
    PART_COLUMNS,
    CsvColumns,
    Form,
    format_field,
    parse_field,
)
from collector.formats.rows import FileField, FileRow, FileSchema, compact_json
from collector.limits import GIB, KIB
from collector.storage.filesystem import Buffer
from collector.storage.text import check_line_ends
from collector.trajectory import Array, Column, LossyImages, Ragged, Trajectory
from collector.trajectory.dtypes import BY_NAME
from collector.trajectory.labels import ATTRIBUTE_TYPES
from collector.trajectory.ragged import stored_values

FIELD_VALUES = 4096  # in one step; above it a field, such as an image, is left out
STRING_BYTES_PER_VALUE = 8  # so text is kept up to about what a spreadsheet's cell holds
MAX_SPREAD = 512  # elements of a field that get a column each
MAX_SHAPES = 4  # a field that shows more is one of varying length, and must not make a file each
MAX_TEXT_BYTES = GIB  # of one part

_REMEMBERED = 4096  # fields, over all schemas
_FOREIGN = "its last cell lacks our checksums: it is cut or altered, or another program saved it"
_FILE_INFO_PREFIX = b"collector:"
_TEXT_ATTRIBUTES = tuple(name for name, type_ in ATTRIBUTE_TYPES.items() if type_ is str)
_CELL_ATTRIBUTES = ("id", "actor_id", *PART_COLUMNS)


class CsvFormat:
    """Decides how each field of a part is laid out in columns. Parts that agree share a file."""

    kind = "csv"
    takes_block_rows = False

    def __init__(self, field_values: int = FIELD_VALUES) -> None:
        self._field_values = field_values
        self._shapes: dict[tuple[str, int], set[tuple[int, ...]]] = {}
        self._csv_columns = CsvColumns(FileSchema(()), ())

    def partition(self, row: FileRow) -> CsvColumns:
        forms, spread = [], 0
        for number, column in enumerate(row.columns):
            form = self._form(row.file_schema, number, column)
            if isinstance(form, tuple) and form:
                spread += prod(form)
                form = "list" if spread > MAX_SPREAD_TOTAL else form
            forms.append(form)
        latest = self._csv_columns
        if (latest.file_schema, latest.forms) != (row.file_schema, tuple(forms)):
            self._csv_columns = CsvColumns(row.file_schema, tuple(forms))
        row.size = max(row.size, _text_size(row, self._csv_columns))
        if row.size > MAX_TEXT_BYTES:
            raise InvalidValue(
                f"as CSV this part may pass {MAX_TEXT_BYTES} bytes: lower part_bytes"
            )
        return self._csv_columns

    def _form(self, file_schema: FileSchema, number: int, column: Column) -> Form:
        if isinstance(column, LossyImages):
            return "out"
        if isinstance(column, Ragged):
            scale = 1 if column.kind == "array" else STRING_BYTES_PER_VALUE
            if np.diff(column.offsets).max(initial=0) > scale * self._field_values:
                return "out"
            return "list" if file_schema.stored[number].rank else ()
        shape = column.shape[1:]
        if prod(shape) > self._field_values:
            return "out"
        if not shape or prod(shape) > MAX_SPREAD:
            return "list" if shape else ()
        if len(self._shapes) > _REMEMBERED:
            self._shapes.clear()
        seen = self._shapes.setdefault((file_schema.digest, number), set())
        if len(seen) <= MAX_SHAPES:
            seen.add(shape)
        return shape if len(seen) <= MAX_SHAPES else "list"

    def encoder(self, partition: CsvColumns) -> "CsvEncoder":
        return CsvEncoder(partition)


def _text_size(row: FileRow, csv_columns: CsvColumns) -> int:
    """About how many bytes the part's rows take."""
    labels = sum(len(getattr(row.part, name) or "") for name in _TEXT_ATTRIBUTES)
    pairs = zip(row.columns, csv_columns.forms, strict=True)
    kept_bytes = sum(column.nbytes for column, form in pairs if form != "out")
    return row.part.length * (labels + len(csv_columns.header) + 24) + 4 * kept_bytes


def _label(value: object) -> str:
    if isinstance(value, str):
        return cells.guard(value)
    return "" if value is None else str(value).lower()


def _part_info(row: FileRow, csv_columns: CsvColumns) -> str:
    """What the part's other cells do not say."""
    part = row.part
    info: dict[str, Any] = {"arrival": row.arrival, "created_ns": part.created_ns}
    info |= {"first_step": part.first_step, "length": part.length}
    for name, form, column in zip(
        csv_columns.file_schema.names, csv_columns.forms, row.columns, strict=True
    ):
        if form == "out":
            continue
        if isinstance(column, Ragged):
            info.setdefault("ragged", []).append(name)
        elif not len(column):
            info.setdefault("shapes", {})[name] = column.shape[1:]
        if cells.is_float(column.dtype) and (nans := cells.unusual_nans(stored_values(column))):
            info.setdefault("nans", {})[name] = nans
    return compact_json(info)


def _scatter(texts: pa.Array, where: Array) -> pa.Array:
    """`texts` on the rows that `where` marks, and nulls on the others."""
    return texts if where.all() else texts.take(elements.to_arrow(np.cumsum(where) - 1, where))


class CsvEncoder:
    def __init__(self, csv_columns: CsvColumns) -> None:
        self._csv_columns = csv_columns
        self._checksums = checksums.ChecksumTable()
        self._header: list[Buffer] = [",".join(map(cells.quote, csv_columns.header)).encode()]
        self._checksums.add(self._header)

    def encode(self, rows: Sequence[FileRow]) -> list[Buffer]:
        lines = cells.join(*self._columns(rows), separator=",")
        size = pc.sum(pc.binary_length(lines)).as_py()
        text = memoryview(lines.buffers()[2]).cast("B")[:size]
        self._checksums.add([text])
        header, self._header = self._header, []
        return [*header, text]

    def _columns(self, rows: Sequence[FileRow]) -> Iterator[pa.Array]:
        """The cells of these parts' rows. Cells that change only with the part go as one."""
        parts, csv_columns = [row.part for row in rows], self._csv_columns
        lengths = np.array([part.length for part in parts])
        counts = np.maximum(lengths, 1)
        owner = np.repeat(np.arange(len(rows)), counts)
        place = np.arange(len(owner)) - elements.offsets(counts)[owner]
        where = {"steps": place < lengths[owner], "final": place == counts[owner] - 1}
        where["labels"] = where["final"]

        def repeated(lead: str, names: Sequence[str]) -> pa.Array:
            texts = [lead + ",".join(_label(getattr(p, name)) for name in names) for p in parts]
            return pa.array(texts, cells.TEXT).take(owner)

        yield repeated("\n", ("id", "actor_id"))
        # Unsigned, as the last part that the wire allows starts at the largest int64.
        steps = np.array([p.first_step for p in parts], np.uint64)[owner] + place.astype(np.uint64)
        yield elements.to_arrow(steps, where["steps"]).cast(cells.TEXT)
        by_field = zip(*(row.columns for row in rows), strict=True)
        for field, form, columns in zip(
            csv_columns.file_schema.stored, csv_columns.forms, by_field, strict=True
        ):
            for texts in format_field(field, form, columns):
                yield _scatter(texts, where[field.section])
        yield repeated("", PART_COLUMNS)
        metadata = [compact_json(part.metadata) if part.metadata else "" for part in parts]
        for notes in (metadata, [_part_info(row, csv_columns) for row in rows]):
            yield _scatter(pa.array(list(map(cells.quote, notes)), cells.TEXT), place == 0)
        yield cells.literal("")

    def finish(self) -> list[Buffer]:
        footer = self._csv_columns.json.encode()
        footer += len(footer).to_bytes(4, "little")
        version = self._csv_columns.file_schema.version
        return [_file_info_cell(self._checksums.pack(footer, version))]


def _file_info_cell(packed: bytes) -> bytes:
    return _FILE_INFO_PREFIX + base64.urlsafe_b64encode(packed) + b"\n"


def _last_cell(read: ReadAt, size: int) -> bytes:
    span = 4 * KIB
    while b"," not in (tail := checksums.read_before(read, size, min(span, size))) and span < size:
        span *= 4
    return tail.rpartition(b",")[2]


class CsvDecoder:
    def __init__(self, read: ReadAt, size: int) -> None:
        cell = _last_cell(read, size)
        if not cell.startswith(_FILE_INFO_PREFIX):
            raise DamagedData(_FOREIGN)
        check_line_ends(cell)
        packed = base64.urlsafe_b64decode(cell[len(_FILE_INFO_PREFIX) :])
        if _file_info_cell(packed) != cell:  # decoding forgives stray characters
            raise DamagedData(_FOREIGN)
        footer_size = int.from_bytes(packed[-4:], "little") + 4
        ranges, footer, _ = checksums.read_checksums(
            lambda at, n: packed[at : at + n], len(packed), footer_size
        )
        checksums.check_size(ranges, size - len(cell))
        header, *self._batches = ranges
        checksums.read_checked(read, header)
        self._read = read
        self._csv_columns = CsvColumns.parse(footer[:-4])
        self.file_schema = self._csv_columns.file_schema
        self.left_out: Sequence[str] = self._csv_columns.left_out

    def scan(self) -> Iterator[tuple[ByteRange, list[Head]]]:
        for where in self._batches:
            _, parts = _describe(self._table(where, [*_CELL_ATTRIBUTES, "metadata", "part_info"]))
            yield where, [Head(*(part[name] for name in Head._fields)) for part in parts]

    def outline(self, field: str) -> Iterator[tuple[ByteRange, list[Head], "_CsvParts"]]:
        for where, heads in self.scan():
            yield where, heads, self.load(where)

    def load(self, where: ByteRange) -> "_CsvParts":
        return _CsvParts(self._table(where, []), self._csv_columns)

    def _table(self, where: ByteRange, columns: list[str]) -> pa.Table:
        data, names = checksums.read_checked(self._read, where), self._csv_columns.header
        # A thread always reads ahead, and would abort Python if it freed our bytes at exit.
        copy = pa.BufferOutputStream()
        copy.write(data)
        return pyarrow.csv.read_csv(
            pa.BufferReader(copy.getvalue()),
            pyarrow.csv.ReadOptions(
                column_names=names, block_size=len(data) + 1, use_threads=False
            ),
            pyarrow.csv.ParseOptions(newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, cells.TEXT), include_columns=columns
            ),
        )


def _describe(table: pa.Table) -> tuple[Array, list[dict[str, Any]]]:
    """The row on which each part starts, and its labels and `part_info`."""
    starts = pc.indices_nonzero(pc.binary_length(table["part_info"]))
    parts = []
    for row in table.select([*_CELL_ATTRIBUTES, "metadata", "part_info"]).take(starts).to_pylist():
        part = json.loads(row["part_info"]) | {"metadata": row["metadata"]}
        for name in _CELL_ATTRIBUTES:
            parse = cells.unguard if name in _TEXT_ATTRIBUTES else json.loads
            part[name] = parse(row[name]) if row[name] else None
        parts.append(part)
    return starts.to_numpy().astype(np.int64), parts


def _without(file_schema: FileSchema, forms: Sequence[Form]) -> tuple[FileSchema, list[bool]]:
    """The schema that is read back, and which stored fields are in it.

    A field that was left out of a tuple stays, as absent, so that the others keep their places.
    """
    out = {field for field, form in zip(file_schema.stored, forms, strict=True) if form == "out"}
    out = {field for field in out if int not in map(type, field.path)}
    kept = (
        FileSchema(tuple(field for field in file_schema.fields if field not in out))
        if out
        else file_schema
    )
    return kept, [field not in out for field in file_schema.stored]


class _CsvParts:
    def __init__(self, table: pa.Table, csv_columns: CsvColumns) -> None:
        starts, self._parts = _describe(table)
        self._file_schema, kept = _without(csv_columns.file_schema, csv_columns.forms)
        stepping = pc.indices_nonzero(pc.binary_length(table["step"]))
        rows = {"steps": stepping, "final": np.append(starts[1:], len(table)) - 1}
        lengths = elements.offsets([part["length"] for part in self._parts]).tolist()
        spans = {"steps": lengths, "final": range(len(starts) + 1)}
        rows["labels"], spans["labels"] = rows["final"], spans["final"]
        self._fields: list[tuple[FileField, str, Ragged, list[tuple[int, int]]]] = []
        stored = (
            csv_columns.file_schema.stored,
            csv_columns.file_schema.names,
            csv_columns.forms,
            csv_columns.headers,
            kept,
        )
        for field, name, form, headers, keep in zip(*stored, strict=True):
            if keep:
                chosen = rows[field.section]
                texts = [table[header].take(chosen).combine_chunks() for header in headers]
                column = parse_field(field, form, texts, len(chosen))
                if form == "out":
                    field = field._replace(type="none")
                self._fields.append((field, name, column, list(pairwise(spans[field.section]))))
        self.nbytes = sum(column.nbytes for _, _, column, _ in self._fields)

    def endings(self) -> Array:
        return np.array([part["last"] for part in self._parts], bool)

    def dense(self) -> None:
        """Parsing the text costs far more than making each part."""

    def __getitem__(self, row: int) -> Trajectory:
        part = self._parts[row]
        columns = [_column(part, f, name, c, *spans[row]) for f, name, c, spans in self._fields]
        labels = {n: part[n] for n in (*_CELL_ATTRIBUTES, "first_step", "length", "created_ns")}
        metadata = json.loads(part["metadata"] or "{}")
        return Trajectory(**self._file_schema.contents(columns), metadata=metadata, **labels)


def _column(
    part: dict[str, Any], field: FileField, name: str, whole: Ragged, start: int, stop: int
) -> Column:
    values = whole.values[whole.offsets[start] : whole.offsets[stop]].copy()
    if nans := part.get("nans", {}).get(name):
        cells.restore_nans(values, nans)
    if field.type in BY_NAME and name not in part.get("ragged", ()):
        shape = whole.shapes[start] if stop > start else part["shapes"][name]
        return values.reshape(stop - start, *shape)
    steps = slice(start, stop)
    return Ragged(whole.kind, values, whole.shapes[steps].copy(), whole.present[steps].copy())
