"""The rows of an Arrow table as trajectories. `table.py` writes them, and says what a cell is."""

import json
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa

from collector.formats.arrow import elements
from collector.formats.arrow.table import file_schema_in
from collector.formats.base import DenseSteps
from collector.formats.rows import STRINGS, FileField
from collector.trajectory import Array, Column, LossyImages, Ragged, Trajectory
from collector.trajectory.dtypes import BOOL, BY_NAME, INT64
from collector.trajectory.labels import ATTRIBUTES
from collector.trajectory.ragged import Kind
from collector.video.form import ImageForm


class TableParts(Sequence[Trajectory]):
    """A table's trajectories. Each is made when it is asked for, and owns its arrays."""

    def __init__(self, table: pa.Table | pa.RecordBatch, only: str | None = None) -> None:
        """With `only`, the parts have that top-level field alone."""
        self._table = table
        file_schema = file_schema_in(table.schema)
        self._file_schema = file_schema if only is None else file_schema.only(only)
        self._fields = [
            _LossyCells(field.lossy, name, table) if field.lossy else _Cells(field, name, table)
            for field, name in zip(file_schema.stored, file_schema.names, strict=True)
            if only is None or field in self._file_schema.stored
        ]
        self.nbytes = int(table.get_total_buffer_size())

    def __len__(self) -> int:
        return len(self._table)

    @cached_property
    def _labels(self) -> list[tuple[Any, ...]]:
        """Only once a part is asked for, since `dense` needs no Python object for any row."""
        columns = (self._table[name].to_pylist() for name in ("ragged", "metadata", *ATTRIBUTES))
        return list(zip(*columns, strict=True))

    def endings(self) -> Array:
        return elements.to_numpy(_whole(self._table["last"]), BOOL)

    def dense(self) -> DenseSteps | None:
        if len(_whole(self._table["ragged"]).values):
            return None
        lengths = elements.to_numpy(_whole(self._table["length"]), INT64)
        starts = elements.offsets(lengths)
        columns = [c for field in self._fields if (c := field.dense(starts)) is not None]
        if len(columns) < len(self._fields) or not any(column.nbytes for column in columns):
            return None
        return DenseSteps(self._file_schema, columns, lengths)

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[number] for number in row]
        ragged, metadata, *attributes = self._labels[row]
        return Trajectory(
            **self._file_schema.contents([f.column(row, f.name in ragged) for f in self._fields]),
            metadata={} if metadata == "{}" else json.loads(metadata),
            **dict(zip(ATTRIBUTES, attributes, strict=True)),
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


def _bytes_and_offsets(strings: pa.Array) -> tuple[Array, Array]:
    _, index, data = (strings := strings.cast(pa.large_binary())).buffers()
    if not len(strings):
        return np.zeros(0, np.uint8), elements.offsets(())
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(index, np.int64)[strings.offset :]


class _LossyCells:
    """One lossy field of a whole table."""

    def __init__(self, form: ImageForm, name: str, table: pa.Table | pa.RecordBatch) -> None:
        self.name, self._form = name, form
        packets, tables = _whole(table[name]), _whole(table[f"{name}:table"])
        self._first_packets, self._table_starts = _bounds(packets), _bounds(tables)
        self._data, self._offsets = _bytes_and_offsets(_items(packets))
        self._tables = elements.to_numpy(_items(tables), INT64)

    def dense(self, starts: Array) -> None:
        return None

    def column(self, row: int, ragged: bool) -> LossyImages:
        offsets = self._offsets[self._first_packets[row] : self._first_packets[row + 1] + 1]
        table = self._tables[self._table_starts[row] : self._table_starts[row + 1]]
        data = self._data[offsets[0] : offsets[-1]].copy()
        return LossyImages(self._form, data, np.diff(offsets), table.reshape(-1, 2).copy())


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
        self._starts = starts
        self._value_starts = starts if self._offsets is None else self._offsets[starts]
        self._shapes = _whole(table[f"{name}:shape"]) if field.rank else None

    @cached_property
    def _by_row(self) -> tuple[list[int], list[int], list[Any]]:
        """Where each row's steps and values start, and its shapes. Lists are quicker to index."""
        shapes = [()] * len(self._starts) if self._shapes is None else self._shapes.to_pylist()
        return self._starts.tolist(), self._value_starts.tolist(), shapes

    def _flatten(self, cells: pa.Array) -> tuple[Array, Array | None]:
        """The values, and where each cell's start; no offsets if each cell is one value."""
        field = self._field
        if field.type == "none":
            return np.zeros(0, bool), None
        if field.type in STRINGS:
            return _bytes_and_offsets(cells)
        dtype = BY_NAME[field.type]
        if field.rank:
            return elements.to_numpy(_items(cells), dtype), _bounds(cells)
        if cells.null_count:
            return elements.to_numpy(cells.drop_null(), dtype), elements.offsets(self._present)
        return elements.to_numpy(cells, dtype), None

    def dense(self, starts: Array) -> Array | None:
        """The steps of all rows, if that is where they start, and all have the same shape."""
        if self._field.section != "steps" or self._field.type not in BY_NAME:
            return None
        shape: list[int] = []
        if self._shapes is not None:
            sizes = elements.to_numpy(_items(self._shapes), INT64)
            shape = sizes[: self._field.rank].tolist()
            if sizes.tobytes() != sizes[: self._field.rank].tobytes() * len(self._shapes):
                return None
        fits = (self._starts == starts) & (self._value_starts == starts * math.prod(shape))
        return self._values.reshape(starts[-1], *shape) if fits.all() else None

    def column(self, row: int, ragged: bool) -> Column:
        starts, value_starts, row_shapes = self._by_row
        start, stop = starts[row], starts[row + 1]
        values = self._values[value_starts[row] : value_starts[row + 1]].copy()
        type_ = self._field.type
        if type_ == "none":
            return Ragged.absent(stop - start)
        if not ragged and type_ not in STRINGS:
            return values.reshape(stop - start, *row_shapes[row])
        present = self._present[start:stop].copy()
        if type_ in STRINGS:
            sizes = np.diff(cast(Array, self._offsets)[start : stop + 1])
            return Ragged(cast(Kind, type_), values, sizes.reshape(-1, 1), present)
        shapes = np.array(row_shapes[row], np.int64).reshape(stop - start, self._field.rank)
        return Ragged("array", values, shapes, present)
