"""Trajectories as the rows of an Arrow table. `docs/formats.md` lists the columns.

A field's *cell* is its value at one step: a scalar, a string, or an array as a flat list. A step
field is a list of cells, and a final field is one cell. It is written a column at a time.
A lossy field is a list of packets, with its table in a column beside it.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, cast

import numpy as np
import pyarrow as pa

from collector.errors import DamagedData, NewerFormat
from collector.formats.arrow import elements
from collector.formats.block_rows import BlockRows, JoinedColumn
from collector.formats.rows import (
    LATEST_VERSION,
    STRINGS,
    FileField,
    FileRow,
    FileSchema,
    compact_json,
)
from collector.trajectory import Array, Column, LossyImages, Ragged
from collector.trajectory.dtypes import BY_NAME, INT64, DType
from collector.trajectory.labels import ATTRIBUTE_TYPES, ATTRIBUTES

_VERSION_KEY, _FIELDS_KEY = b"collector.version", b"collector.fields"
_TEXT = pa.large_string()
_ARROW_TYPES = {int: pa.int64(), str: _TEXT, bool: pa.bool_()}
_COLUMN_TYPES = {name: _ARROW_TYPES[type_] for name, type_ in ATTRIBUTE_TYPES.items()}
_attributes_of = attrgetter(*ATTRIBUTES)


def to_batch(rows: Sequence[FileRow | BlockRows]) -> pa.RecordBatch:
    file_schema = rows[0].file_schema
    values = _descriptions(rows)
    arrays = {name: pa.array(values[name], type_) for name, type_ in _COLUMN_TYPES.items()}
    arrays["metadata"] = pa.array(values["metadata"], _TEXT)
    lengths = np.array(values["length"], np.int64)
    starts = elements.offsets(lengths)
    ragged: list[tuple[str, ...]] = [()] * len(lengths)
    by_field = zip(*(row.columns for row in rows), strict=True)
    for field, name, columns in zip(file_schema.stored, file_schema.names, by_field, strict=True):
        if field.lossy:
            arrays[name], arrays[f"{name}:table"] = _lossy_columns(columns)
            continue
        counts = lengths if field.section == "steps" else np.ones_like(lengths)
        if Ragged not in map(type, columns):
            cells, shapes = _dense_cells(field, columns, counts)
        else:
            of_parts = _column_of_each(rows, columns, counts)
            cells, shapes = _ragged_cells(field, of_parts)
            for place, column in enumerate(of_parts if field.type in BY_NAME else ()):
                if isinstance(column, Ragged):
                    ragged[place] += (name,)
        arrays[name] = elements.lists(starts, cells) if field.section == "steps" else cells
        if field.rank:
            arrays[f"{name}:shape"] = shapes
    arrays["ragged"] = pa.array(ragged, pa.large_list(_TEXT))
    arrays["arrival"] = pa.array(values["arrival"], pa.int64())
    stamp = {_VERSION_KEY: str(file_schema.version), _FIELDS_KEY: file_schema.json}
    return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays), metadata=stamp)


def _descriptions(rows: Sequence[FileRow | BlockRows]) -> dict[str, list[Any]]:
    """The values of each attribute, the metadata as JSON, and the arrivals."""
    names = (*ATTRIBUTES, "metadata", "arrival")
    columns: list[list[Any]] = [[] for _ in names]
    groups: list[Sequence[Sequence[Any]]]
    for kind, run in groupby(cast(Sequence[Any], rows), type):
        if kind is FileRow:
            groups = [list(zip(*map(_description, run), strict=True))]
        else:
            groups = [[*each.attributes, each.metadata, each.arrivals] for each in run]
        for group in groups:
            for column, values in zip(columns, group, strict=True):
                column += values
    return dict(zip(names, columns, strict=True))


def _description(row: FileRow) -> tuple[Any, ...]:
    metadata = compact_json(row.part.metadata) if row.part.metadata else "{}"
    return (*_attributes_of(row.part), metadata, row.arrival)


def _column_of_each(
    rows: Sequence[FileRow | BlockRows], columns: Sequence[Any], counts: Array
) -> list[Column]:
    of_parts: list[Column] = []
    for row, column in zip(rows, columns, strict=True):
        if isinstance(row, FileRow):
            of_parts.append(column)
        else:
            of_parts += column.divide(counts[len(of_parts) :][: len(row.arrivals)])
    return of_parts


def _joined(arrays: Sequence[Array]) -> Array:
    return _joined_pieces(list(map(np.ascontiguousarray, arrays)), arrays[0].dtype)


def _joined_pieces(pieces: Sequence[Any], dtype: DType) -> Array:
    """Contiguous arrays and plain bytes, as one flat array."""
    # `concatenate` would give up the GIL for each piece, and wait each time to get it back.
    return np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), dtype)


def _dense_cells(
    field: FileField, columns: Sequence[Array | JoinedColumn], counts: Array
) -> tuple[pa.Array, Any]:
    pieces: list[Any] = []
    sizes: list[int] = []
    for column in columns:
        if isinstance(column, JoinedColumn):
            pieces += column.pieces
            sizes += column.shapes
        else:
            pieces.append(np.ascontiguousarray(column))
            sizes += column.shape[1:]
    values = elements.to_arrow(_joined_pieces(pieces, columns[0].dtype))
    if not field.rank:
        return values, None
    shapes = np.array(sizes, np.int64).reshape(-1, field.rank)
    cells = elements.lists(elements.offsets(np.repeat(shapes.prod(axis=1), counts)), values)
    starts = np.arange(len(counts) + 1, dtype=np.int64) * field.rank
    return cells, elements.lists(starts, elements.to_arrow(shapes.ravel()))


def _ragged_cells(field: FileField, columns: Sequence[Column]) -> tuple[pa.Array, Any]:
    ragged = [Ragged.of(column) for column in columns]
    present = _joined([column.present for column in ragged])
    if field.type == "none":
        return pa.nulls(len(present)), None
    values = _joined([column.values for column in ragged])
    if not field.rank and field.type not in STRINGS:
        spread = np.zeros(len(present), values.dtype)
        spread[present] = values
        return elements.to_arrow(spread, present), None
    offsets = elements.offsets(
        np.concatenate([column.shapes for column in ragged]).prod(axis=1) * present
    )
    if field.type in STRINGS:
        type_ = pa.large_binary() if field.type == "bytes" else _TEXT
        buffers = [elements.bitmap(present), pa.py_buffer(offsets), pa.py_buffer(values)]
        return pa.Array.from_buffers(type_, len(present), buffers), None
    shapes = [c.shapes if isinstance(c, Ragged) else np.array(c.shape[1:], INT64) for c in columns]
    return (
        elements.lists(offsets, elements.to_arrow(values), present),
        elements.lists(
            elements.offsets([shape.size for shape in shapes]), elements.to_arrow(_joined(shapes))
        ),
    )


def _lossy_columns(columns: Sequence[LossyImages]) -> tuple[pa.Array, pa.Array]:
    sizes = [column.sizes for column in columns]
    offsets, data = elements.offsets(_joined(sizes)), _joined([column.data for column in columns])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    packets = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    tables = [column.table.reshape(-1) for column in columns]
    return (
        elements.lists(elements.offsets(list(map(len, sizes))), packets),
        elements.lists(
            elements.offsets(list(map(len, tables))), elements.to_arrow(_joined(tables))
        ),
    )


def file_schema_in(schema: pa.Schema) -> FileSchema:
    stamp = schema.metadata or {}
    if _VERSION_KEY not in stamp:
        raise DamagedData("the table does not hold trajectories")
    if (version := int(stamp[_VERSION_KEY])) > LATEST_VERSION:
        raise NewerFormat("a table of trajectories", version, LATEST_VERSION)
    return FileSchema.parse(json.loads(stamp[_FIELDS_KEY]))
