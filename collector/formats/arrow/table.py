"""Trajectories as the rows of an Arrow table. `docs/formats.md` lists the columns.

A field's *cell* is its value at one step: a scalar, a string, or an array as a flat list. A step
field is a list of cells, and a final field is one cell. It is written a column at a time.
"""

import json
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, cast

import numpy as np
import pyarrow as pa

from collector.errors import DamagedData, NewerFormat
from collector.formats.arrow import elements
from collector.formats.rows import (
    STRINGS,
    FileField,
    FileRow,
    FileSchema,
    compact_json,
)
from collector.trajectory import Array, Column, Ragged
from collector.trajectory.dtypes import BY_NAME, INT64
from collector.trajectory.labels import ATTRIBUTE_TYPES, ATTRIBUTES

VERSION = 1
_VERSION_KEY, _FIELDS_KEY = b"collector.version", b"collector.fields"
_TEXT = pa.large_string()
_ARROW_TYPES = {int: pa.int64(), str: _TEXT, bool: pa.bool_()}
_COLUMN_TYPES = {name: _ARROW_TYPES[type_] for name, type_ in ATTRIBUTE_TYPES.items()}
_attributes_of = attrgetter(*ATTRIBUTES)


def to_batch(rows: Sequence[FileRow]) -> pa.RecordBatch:
    file_schema = rows[0].file_schema
    by_attribute = zip(*(_attributes_of(row.part) for row in rows), strict=True)
    values = dict(zip(ATTRIBUTES, by_attribute, strict=True))
    arrays = {name: pa.array(values[name], type_) for name, type_ in _COLUMN_TYPES.items()}
    metadata = [compact_json(row.part.metadata) if row.part.metadata else "{}" for row in rows]
    arrays["metadata"] = pa.array(metadata, _TEXT)
    lengths = np.array(values["length"], np.int64)
    starts = elements.offsets(lengths)
    ragged: list[list[str]] = [[] for _ in rows]
    by_field = zip(*(row.columns for row in rows), strict=True)
    for field, name, columns in zip(file_schema.stored, file_schema.names, by_field, strict=True):
        dense = Ragged not in map(type, columns)
        if dense:
            counts = lengths if field.section == "steps" else 1
            cells, shapes = _dense_cells(field, columns, counts)
        else:
            cells, shapes = _ragged_cells(field, columns)
        arrays[name] = elements.lists(starts, cells) if field.section == "steps" else cells
        if field.rank:
            arrays[f"{name}:shape"] = shapes
        if not dense and field.type in BY_NAME:
            for names, column in zip(ragged, columns, strict=True):
                if isinstance(column, Ragged):
                    names.append(name)
    arrays["ragged"] = pa.array(ragged, pa.large_list(_TEXT))
    arrays["arrival"] = pa.array([row.arrival for row in rows], pa.int64())
    stamp = {_VERSION_KEY: str(VERSION), _FIELDS_KEY: file_schema.json}
    return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays), metadata=stamp)


def _joined(arrays: Sequence[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0].ravel()
    try:  # numpy would give up the GIL for each array, and wait each time to get it back
        return np.frombuffer(b"".join(cast(Sequence[bytes], arrays)), arrays[0].dtype)
    except TypeError:  # one is not contiguous
        return np.concatenate(arrays, axis=None)


def _dense_cells(field: FileField, columns: Sequence[Array], counts: Any) -> tuple[pa.Array, Any]:
    values = elements.to_arrow(_joined(columns))
    if not field.rank:
        return values, None
    shapes = np.array([column.shape for column in columns], np.int64)[:, 1:]
    cells = elements.lists(elements.offsets(np.repeat(shapes.prod(axis=1), counts)), values)
    starts = np.arange(len(columns) + 1, dtype=np.int64) * field.rank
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
        type_ = _TEXT if field.type == "text" else pa.large_binary()
        buffers = [elements.bitmap(present), pa.py_buffer(offsets), pa.py_buffer(values)]
        return pa.Array.from_buffers(type_, len(present), buffers), None
    shapes = [c.shapes if isinstance(c, Ragged) else np.array(c.shape[1:], INT64) for c in columns]
    return (
        elements.lists(offsets, elements.to_arrow(values), present),
        elements.lists(
            elements.offsets([shape.size for shape in shapes]), elements.to_arrow(_joined(shapes))
        ),
    )


def file_schema_in(schema: pa.Schema) -> FileSchema:
    stamp = schema.metadata or {}
    if _VERSION_KEY not in stamp:
        raise DamagedData("the table does not hold trajectories")
    if (version := int(stamp[_VERSION_KEY])) > VERSION:
        raise NewerFormat("a table of trajectories", version, VERSION)
    return FileSchema.parse(json.loads(stamp[_FIELDS_KEY]))
