"""Trajectories as the rows of an Arrow table, and back. `docs/formats.md` lists the columns.

A field's *cell* is its value at one step: a scalar, a string, or an array as a flat list. A step
field is a list of cells, and a final field is one cell. Both directions work a column at a time.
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
from collector.trajectory import Array, Column, Ragged, Trajectory
from collector.trajectory.dtypes import BOOL, BY_NAME, INT64
from collector.trajectory.labels import ATTRIBUTE_TYPES, ATTRIBUTES
from collector.trajectory.ragged import Kind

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


class TableParts(Sequence[Trajectory]):
    """A table's trajectories. Each is made when it is asked for, and owns its arrays."""

    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        self._file_schema = file_schema = file_schema_in(table.schema)
        self._attributes = list(zip(*(table[name].to_pylist() for name in ATTRIBUTES), strict=True))
        self._metadata = table["metadata"].to_pylist()
        self._ragged = table["ragged"].to_pylist()
        self._fields = [
            _Cells(field, name, table)
            for field, name in zip(file_schema.stored, file_schema.names, strict=True)
        ]
        self.nbytes = int(table.get_total_buffer_size())

    def __len__(self) -> int:
        return len(self._attributes)

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[number] for number in row]
        ragged, metadata = self._ragged[row], self._metadata[row]
        steps, final = self._file_schema.trees(
            [f.column(row, f.name in ragged) for f in self._fields]
        )
        return Trajectory(
            steps=steps,
            final=final,
            metadata={} if metadata == "{}" else json.loads(metadata),
            **dict(zip(ATTRIBUTES, self._attributes[row], strict=True)),
        )


def _whole(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _bounds(array: pa.Array) -> Array:
    """Where each list starts among the items of all, and where the last ends."""
    offsets: Array = array.offsets.to_numpy()
    return cast(Array, offsets - offsets[0])


def _items(array: pa.Array) -> pa.Array:
    offsets = array.offsets
    return array.values[offsets[0].as_py() : offsets[-1].as_py()]


class _Cells:
    """One field of a whole table as flat numpy arrays, from which a row's column is a slice."""

    def __init__(self, field: FileField, name: str, table: pa.Table | pa.RecordBatch) -> None:
        self.name = name
        self._field = field
        cells = _whole(table[name])
        if field.section == "steps":
            starts, cells = _bounds(cells), _items(cells)
        else:
            starts = np.arange(len(cells) + 1)
        self._present = np.ones(len(cells), bool)
        if cells.null_count:
            self._present = elements.to_numpy(cells.is_valid(), BOOL)
        self._values, self._offsets = self._flatten(cells)
        self._starts: list[int] = starts.tolist()
        self._value_starts: list[int] = (
            starts if self._offsets is None else self._offsets[starts]
        ).tolist()
        self._shapes = table[f"{name}:shape"].to_pylist() if field.rank else [()] * len(table)

    def _flatten(self, cells: pa.Array) -> tuple[Array, Array | None]:
        """The values, and where each cell's start; no offsets if each cell is one value."""
        field = self._field
        if field.type == "none":
            return np.zeros(0, bool), None
        if field.type in STRINGS:
            _, index, data = (cells := cells.cast(pa.large_binary())).buffers()
            offsets = (
                np.frombuffer(index, np.int64)[cells.offset :]
                if len(cells)
                else elements.offsets(())
            )
            return np.frombuffer(data or b"", np.uint8), offsets
        dtype = BY_NAME[field.type]
        if field.rank:
            return elements.to_numpy(_items(cells), dtype), _bounds(cells)
        if cells.null_count:
            return elements.to_numpy(cells.drop_null(), dtype), elements.offsets(self._present)
        return elements.to_numpy(cells, dtype), None

    def column(self, row: int, ragged: bool) -> Column:
        start, stop = self._starts[row], self._starts[row + 1]
        values = self._values[self._value_starts[row] : self._value_starts[row + 1]].copy()
        type_ = self._field.type
        if type_ == "none":
            return Ragged.absent(stop - start)
        if not ragged and type_ not in STRINGS:
            return values.reshape(stop - start, *self._shapes[row])
        present = self._present[start:stop].copy()
        if type_ in STRINGS:
            sizes = np.diff(cast(Array, self._offsets)[start : stop + 1])
            return Ragged(cast(Kind, type_), values, sizes.reshape(-1, 1), present)
        shapes = np.array(self._shapes[row], np.int64).reshape(stop - start, self._field.rank)
        return Ragged("array", values, shapes, present)
