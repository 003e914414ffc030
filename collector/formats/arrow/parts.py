"""The rows of an Arrow table as trajectories. `table.py` writes them, and says what a cell is."""

import json
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa

from collector.formats.arrow import elements
from collector.formats.arrow.table import file_schema_in
from collector.formats.rows import STRINGS, FileField
from collector.trajectory import Array, Column, Ragged, Trajectory
from collector.trajectory.dtypes import BOOL, BY_NAME
from collector.trajectory.labels import ATTRIBUTES
from collector.trajectory.ragged import Kind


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
