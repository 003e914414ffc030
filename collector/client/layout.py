"""From steps to columns.

A step is kept as a row: a tuple with a cell for each field known so far. A cell is None, a scalar
as it was given, `bytes` (text, bytes, or an array in its field's first dtype and shape), or a
private copy of any other array; `large.py` may keep only what has changed in a large one. That is
the actor's only work; `columns` runs on another thread.

A `RowLayout` never changes. A step that needs another gets a new one, so a refused step leaves no
trace, and the rows that have left keep the layout that they left with.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from collector.client.values import as_array, invalid, leaves
from collector.errors import DamagedData, InvalidValue
from collector.limits import MAX_FIELDS, MAX_INTEGER, MAX_RAW_BYTES
from collector.trajectory import Array, Column, FieldPath, Ragged, nest
from collector.trajectory.dtypes import INT64, UINT8, DType, common_dtype, holds, is_wide_integer
from collector.trajectory.ragged import Kind
from collector.trajectory.tree import branches
from collector.wire.codec import ChangedColumn

Row = tuple[Any, ...]

_SCALARS = (bool, int, float, complex)
_NOT_A_FLOAT = (1 << 53) + 1


class RowField(NamedTuple):
    path: FieldPath
    place: int  # in a row
    kind: Kind
    dtype: DType  # holds every value so far
    first_dtype: DType
    first_shape: tuple[int, ...]
    scalar_type: type | None  # of the value that decided `dtype`, if that was a scalar
    extremes: tuple[int, ...] = ()  # of the 64-bit integers in parts that have left

    @property
    def first_bytes(self) -> int:
        return prod(self.first_shape) * self.first_dtype.itemsize


@dataclass(frozen=True)
class RowLayout:
    """The fields that an episode has had so far, each with its place in a row."""

    fields: dict[FieldPath, RowField] = field(default_factory=dict)
    blanks: dict[FieldPath, Any] = field(default_factory=dict)  # None, {} or (), and nothing else

    def admit(self, step: Mapping[str, Any], rows: Sequence[Row]) -> tuple["RowLayout", Row, int]:
        """The layout that holds `step` after `rows`, its row, and its bytes."""
        row: list[Any] = [None] * len(self.fields)
        size = present = 0
        changed: dict[FieldPath, RowField] = {}
        blanks: dict[FieldPath, Any] = {}
        for path, value in leaves(step):
            known = self.fields.get(path)
            if value is None or type(value) in (dict, tuple):
                if known and value is not None:
                    raise invalid(path, "is empty here, but was a value on an earlier step")
                if not known and (
                    path not in self.blanks or self.blanks[path] is None is not value
                ):
                    blanks[path] = value
                continue
            current, cell, cell_size = _admit_value(path, value, known, len(row), rows)
            if known:
                row[known.place] = cell
            else:
                row.append(cell)
            size += cell_size
            present += 1
            if current is not known:
                changed[path] = current
        if size > MAX_RAW_BYTES:
            raise InvalidValue(f"one step takes {size} bytes; the limit is {MAX_RAW_BYTES}")
        size += 16 * (len(row) - present)  # absence takes room on the wire too
        return (self._with(changed, blanks) if changed or blanks else self), tuple(row), size

    def _with(
        self, changed: dict[FieldPath, RowField], blanks: dict[FieldPath, Any]
    ) -> "RowLayout":
        for path in changed:
            if self.blanks.get(path) is not None:
                raise invalid(path, "is a value here, but was empty on an earlier step")
        layout = RowLayout(self.fields | changed, self.blanks | blanks)
        paths = layout.paths()
        if len(paths) > MAX_FIELDS:
            raise invalid(
                next(reversed(changed or blanks)), f"is past the limit of {MAX_FIELDS} fields"
            )
        if self.fields or self.blanks:
            try:
                nest(paths)
            except DamagedData as error:
                raise InvalidValue(f"{error}: its nesting differs from an earlier step's") from None
        return layout

    def paths(self) -> dict[FieldPath, Any]:
        """The fields, and the blanks that no field has filled."""
        if not self.blanks:
            return self.fields
        above = branches([*self.fields, *self.blanks])
        return {p: leaf for p, leaf in (self.blanks | self.fields).items() if p not in above}

    def step_bytes(self) -> int:
        """The size of a step that has each field in its first shape."""
        return sum(prod(f.first_shape) * f.dtype.itemsize for f in self.fields.values())

    def after(self, rows: Sequence[Row]) -> "RowLayout":
        """The layout for the next part, which must not take a dtype that `rows` would not fit."""
        noted = {
            path: item._replace(extremes=_extremes(item, rows))
            for path, item in self.fields.items()
            if is_wide_integer(item.dtype)
        }
        return replace(self, fields=self.fields | noted) if noted else self

    def columns(self, rows: Sequence[Row], *, uniform: bool = False) -> dict[FieldPath, Any]:
        """`uniform` promises that every row has every field, with the same types and shapes."""
        if uniform:
            by_field = zip(self.fields.values(), zip(*rows, strict=True), strict=True)
            return {item.path: _uniform_column(item, cells) for item, cells in by_field}
        built: dict[FieldPath, Any] = {}
        for path, leaf in self.paths().items():
            if isinstance(leaf, RowField):
                cells = _cells(leaf, rows)
                built[path] = _changed_column(leaf, cells) or _column(leaf, cells)
            else:
                built[path] = Ragged.absent(len(rows)) if leaf is None else leaf
        return built


def _admit_value(
    path: FieldPath, value: Any, known: RowField | None, place: int, rows: Sequence[Row]
) -> tuple[RowField, Any, int]:
    if isinstance(value, (str, bytes, bytearray)):
        kind: Kind = "text" if isinstance(value, str) else "bytes"
        try:
            data = value.encode() if isinstance(value, str) else bytes(value)
        except UnicodeEncodeError:
            raise invalid(path, "is text that is not valid Unicode") from None
        known = known or RowField(path, place, kind, UINT8, UINT8, (0,), None)
        _check_kind(known, kind)
        return known, data, len(data) + 16
    if known and type(value) is known.scalar_type and _is_usual_scalar(value, known):
        return known, value, known.dtype.itemsize
    array = as_array(path, value)
    scalar = type(value) if type(value) in _SCALARS or isinstance(value, np.generic) else None
    if known is None:
        known = RowField(path, place, "array", array.dtype, array.dtype, array.shape, scalar)
    _check_kind(known, "array")
    if array.ndim != len(known.first_shape):
        raise invalid(path, f"has shape {array.shape} here, but had {known.first_shape} before")
    if array.dtype != known.dtype and (dtype := _widened(known, array, rows)) != known.dtype:
        exact = dtype == array.dtype or not is_wide_integer(array.dtype)
        known = known._replace(dtype=dtype, scalar_type=scalar if exact else None)
    size = array.size * known.dtype.itemsize
    if scalar:
        return known, value, size
    if array.dtype == known.first_dtype and array.shape == known.first_shape:
        return known, array.tobytes(), size
    return known, array.copy(), size + 8 + 8 * array.ndim


def _is_usual_scalar(value: Any, known: RowField) -> bool:
    """For a value of the type that decided the field's dtype. Only an int may not fit that."""
    return type(value) is not int or (known.dtype == INT64 and value.bit_length() < 64)


def _check_kind(known: RowField, kind: Kind) -> None:
    if kind != known.kind:
        now, before = ("a number or array" if k == "array" else k for k in (kind, known.kind))
        raise invalid(known.path, f"is {now} here, but was {before} on an earlier step")


def _widened(known: RowField, array: Array, rows: Sequence[Row]) -> DType:
    """The dtype that holds the field's earlier values and `array` exactly."""
    wide = is_wide_integer(known.dtype)
    worst = [-MAX_INTEGER if known.dtype == INT64 else 2 * MAX_INTEGER] if wide else []
    dtype = common_dtype([np.array(worst, known.dtype), array])
    if dtype is None and wide:  # only now do the earlier values themselves matter
        dtype = common_dtype([np.array(_extremes(known, rows), known.dtype), array])
    if dtype is None:
        raise invalid(
            known.path, f"mixes {known.dtype} and {array.dtype} that no dtype holds exactly"
        )
    return dtype


def _extremes(item: RowField, rows: Sequence[Row]) -> tuple[int, ...]:
    """A few integers that fit a dtype only if all of the field's do."""
    values = Ragged.of(_column(item, _cells(item, rows[:]))).values  # a flush may take the rows
    seen = [*item.extremes, *((int(values.min()), int(values.max())) if values.size else ())]
    if not seen:
        return ()
    exact = _NOT_A_FLOAT not in item.extremes and holds(np.dtype(np.float64), values)
    return (min(seen), max(seen)) if exact else (min(seen), max(seen), _NOT_A_FLOAT)


def _cells(item: RowField, rows: Sequence[Row]) -> list[Any]:
    place = item.place
    try:
        return [row[place] for row in rows]
    except IndexError:  # some rows are from before this field
        return [row[place] if place < len(row) else None for row in rows]


def _uniform_column(item: RowField, cells: Sequence[Any]) -> Column | ChangedColumn:
    if _has_changes(item, cells):
        return _changed_column(item, cells) or _column(item, cells)
    return _dense(item, cells)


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


def _column(item: RowField, cells: Sequence[Any]) -> Column:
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
