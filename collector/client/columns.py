"""From rows to columns. This runs on the I/O thread; `layout.py` makes the rows.

A row is a tuple with a cell for each field known so far. A cell is None, a scalar as it was given,
`bytes` (text, bytes, JSON, or an array in its field's first dtype and shape), or a private copy of
any other array; `large.py` may keep only what has changed in a large one.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from collector.client.large import (
    LARGE_BYTES,
    StepChanges,
    adjoining,
    is_whole,
    join_changes,
    without_changes,
)
from collector.trajectory import Array, Column, FieldPath, Ragged
from collector.trajectory.dtypes import DType
from collector.trajectory.json_values import pack_json, unpack_json
from collector.trajectory.mixed import empty_shape, plain_value
from collector.trajectory.ragged import Kind
from collector.trajectory.tree import blank_of
from collector.wire.codec import ChangedColumn

Row = tuple[Any, ...]
NONE = "none"  # beside the values of `blank_kind`


class RowBlank(NamedTuple):
    """A path that has had None or a blank. Its cell is that step's `kind`."""

    path: FieldPath
    place: int  # in a row
    kind: str  # for all steps so far


class RowField(NamedTuple):
    """A field that changes its form gets a new place, and keeps what it was as `former`."""

    path: FieldPath
    place: int  # in a row
    kind: Kind
    dtype: DType  # holds every value so far
    first_dtype: DType
    first_shape: tuple[int, ...]
    scalar_type: type | None = None  # of the value that decided `dtype`, if that was a scalar
    extremes: tuple[int, ...] = ()  # of the 64-bit integers in parts that have left
    has_arrays: bool = False  # it was given an array, and not only scalars and lists
    only_empty: bool = False  # every value so far was an empty list or array
    former: tuple[Any, ...] = ()  # of `RowField` and `RowBlank`, at this path or below it

    @property
    def first_bytes(self) -> int:
        return prod(self.first_shape) * self.first_dtype.itemsize


def cells_of(item: RowField, rows: Sequence[Row]) -> list[Any]:
    place = item.place
    try:
        cells = [row[place] for row in rows]
    except IndexError:  # some rows are from before this field
        cells = [row[place] if place < len(row) else None for row in rows]
    if not item.former:
        return cells
    pairs = zip(cells, rows, strict=True)
    return [_former_cell(item, row) if cell is None else cell for cell, row in pairs]


def _former_cell(item: RowField, row: Row) -> Any:
    """The cell for a row from before the field had its present form."""
    leaves = {}
    for former in item.former:
        if isinstance(former, RowField):
            if (cell := cells_of(former, [row])[0]) is not None:
                leaves[former.path] = _value_of(former, cell)
        elif former.place < len(row) and (kind := row[former.place]):
            leaves[former.path] = None if kind == NONE else blank_of(kind)
    if (value := plain_value(item.path, leaves)) is None:
        return None
    if item.kind == "json":
        return pack_json(item.path, value)
    return np.zeros(empty_shape(np.shape(leaves[item.path]), item.first_shape), item.dtype)


def _value_of(item: RowField, cell: Any) -> Any:
    if type(cell) is not bytes or item.kind == "bytes":
        return cell
    if item.kind == "array":
        return np.frombuffer(cell, item.first_dtype).reshape(item.first_shape)
    return cell.decode() if item.kind == "text" else unpack_json(cell)


def uniform_column(item: RowField, cells: Sequence[Any]) -> Column | ChangedColumn:
    """From cells that all have the field's types and first shape."""
    return stored_column(item, cells) if _has_changes(item, cells) else _dense(item, cells)


def stored_column(item: RowField, cells: Sequence[Any]) -> Column | ChangedColumn:
    return _changed_column(item, cells) or whole_column(item, cells)


def _has_changes(item: RowField, cells: Sequence[Any]) -> bool:
    return item.first_bytes >= LARGE_BYTES and StepChanges in map(type, cells)


def _changed_column(item: RowField, cells: Sequence[Any]) -> ChangedColumn | None:
    """None unless some cells are changes, and the steps need never be put together again."""
    dtype, shape = item.first_dtype, item.first_shape
    if not _has_changes(item, cells) or item.dtype != dtype:
        return None
    if not all(type(cell) is StepChanges or is_whole(cell, dtype, shape) for cell in cells):
        return None
    changes = join_changes(cells, item.first_bytes)
    return changes and ChangedColumn(dtype, (len(cells), *shape), changes)


def whole_column(item: RowField, cells: Sequence[Any]) -> Column:
    if item.kind != "array":
        return Ragged.of_strings(item.kind, cells)
    if _has_changes(item, cells):
        cells = list(without_changes(cells, item.first_bytes))
    forms = set(map(type, cells))
    if forms == {bytes} or forms.isdisjoint((bytes, np.ndarray, type(None))):
        return _dense(item, cells)
    arrays = [_cell_array(item, cell) for cell in cells if cell is not None]
    if len(arrays) == len(cells) and len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    present = np.array([cell is not None for cell in cells])
    shapes = np.zeros((len(cells), len(item.first_shape)), np.int64)
    if arrays:
        shapes[present] = [array.shape for array in arrays]
    values = np.concatenate([np.zeros(0, item.dtype), *arrays], axis=None)
    return Ragged("array", values, shapes, present)


def _dense(item: RowField, cells: Sequence[Any]) -> Array:
    """From cells that are all scalars, or all in the field's first dtype and shape."""
    if cells and type(cells[0]) not in (bytes, np.ndarray):
        return np.fromiter(cells, item.dtype, len(cells))
    data = (cells and adjoining(cells)) or b"".join(cells)
    joined = np.ndarray((len(cells), *item.first_shape), item.first_dtype, data)
    return joined.astype(item.dtype, copy=False)


def _cell_array(item: RowField, cell: Any) -> Array:
    if type(cell) is bytes:
        cell = np.frombuffer(cell, item.first_dtype).reshape(item.first_shape)
    return np.asarray(cell).astype(item.dtype, copy=False)
