"""From one value to its cell in a row, and to the field that holds it with the earlier ones."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from collector.client.columns import Row, RowField, cells_of, whole_column
from collector.limits import MAX_INTEGER
from collector.trajectory import Array, FieldPath, Ragged
from collector.trajectory.dtypes import INT64, UINT8, DType, common_dtype, holds, is_wide_integer
from collector.trajectory.json_values import EMPTY_LIST, pack_json
from collector.trajectory.mixed import empty_shape
from collector.trajectory.ragged import Kind
from collector.trajectory.values import as_array, as_numbers, invalid

_SCALARS = (bool, int, float, complex)
_NOT_A_FLOAT = (1 << 53) + 1
_RAGGED_STEP_BYTES = 16  # a flag and a length, on the wire

Admitted = tuple[RowField, Any, int]  # the field as it is now, the cell, and its bytes


class NeedsJson(Exception):
    """The field at this path has changed its form. Only JSON holds it before and after."""

    def __init__(self, path: FieldPath) -> None:
        self.path = path


def string_field(path: FieldPath, place: int, kind: Kind) -> RowField:
    return RowField(path, place, kind, UINT8, UINT8, (0,))


def admit_value(
    path: FieldPath, value: Any, known: RowField | None, place: int, rows: Sequence[Row]
) -> Admitted:
    """`value` is a leaf that is no blank. `place` is free, for a field that needs one."""
    if known:
        if type(value) is known.scalar_type and _is_usual_scalar(value, known):
            return known, value, known.dtype.itemsize
        if known.only_empty:
            return _admit_after_empties(value, known, place, rows)
        if known.kind == "json":
            return _admit_string(known, pack_json(path, value))
    if isinstance(value, str | bytes):
        kind: Kind = "text" if isinstance(value, str) else "bytes"
        if known and known.kind != kind:
            raise NeedsJson(path)
        return _admit_string(known or string_field(path, place, kind), _bytes_of(path, value))
    array = _array_of(path, value)
    if known and (known.kind != "array" or array is None or array.ndim != len(known.first_shape)):
        value = array = _reshaped(value, array, known)
    if array is None:
        new = string_field(path, place, "json")._replace(only_empty=not value)
        return _admit_string(new, pack_json(path, value))
    return _admit_array(value, array, known or _array_field(path, place, value, array), rows)


def _is_usual_scalar(value: Any, known: RowField) -> bool:
    """For a value of the type that decided the field's dtype. Only an int may not fit that."""
    return type(value) is not int or (known.dtype == INT64 and value.bit_length() < 64)


def _bytes_of(path: FieldPath, value: str | bytes) -> bytes:
    try:
        return value.encode() if isinstance(value, str) else bytes(value)
    except UnicodeEncodeError:
        raise invalid(path, "is text that is not valid Unicode") from None


def _admit_string(field: RowField, data: bytes) -> Admitted:
    return field, data, len(data) + _RAGGED_STEP_BYTES


def _array_of(path: FieldPath, value: Any) -> Array | None:
    if isinstance(value, list):
        return as_numbers(path, value)
    return None if isinstance(value, str | bytes | dict | tuple) else as_array(path, value)


def _is_real_array(value: Any, array: Array | None) -> bool:
    """Whether it came as an array. Such a field may be large, and never turns into JSON."""
    return array is not None and array.size > 0 and array.ndim > 0 and not isinstance(value, list)


def _is_empty(value: Any, array: Array | None) -> bool:
    return not array.size if array is not None else isinstance(value, list) and not value


def _scalar_type(value: Any) -> type | None:
    return type(value) if type(value) in _SCALARS or isinstance(value, np.generic) else None


def _array_field(path: FieldPath, place: int, value: Any, array: Array) -> RowField:
    field = RowField(path, place, "array", array.dtype, array.dtype, array.shape)
    return field._replace(scalar_type=_scalar_type(value), only_empty=not array.size)


def _reshaped(value: Any, array: Array | None, known: RowField) -> Array:
    """A value of another form than its field, as an array that fits. Raises if there is none."""
    is_real = _is_real_array(value, array)
    if known.kind == "array":
        if known.first_shape and _is_empty(value, array):
            return np.zeros(empty_shape((), known.first_shape), known.dtype)
        is_single = array is not None and array.size == prod(known.first_shape) == 1
        if array is not None and is_single and (is_real or known.has_arrays):
            return array.reshape(known.first_shape)  # such as a reward of shape (1,)
    if array is None or not (is_real or known.has_arrays):
        raise NeedsJson(known.path)
    before = known.first_shape if known.kind == "array" else known.kind
    raise invalid(known.path, f"has shape {array.shape} here, but had {before} before")


def _admit_after_empties(value: Any, known: RowField, place: int, rows: Sequence[Row]) -> Admitted:
    """The first value that is not empty decides what the field is."""
    path = known.path
    array = _array_of(path, value)
    if _is_empty(value, array):
        if known.kind == "json":
            return _admit_string(known, EMPTY_LIST)
        shape = empty_shape(np.shape(value if array is None else array), known.first_shape)
        return _admit_array(None, np.zeros(shape, known.dtype), known, rows)
    if array is not None and array.ndim:
        field = _array_field(path, place, value, array)._replace(former=(known,))
        return _admit_array(value, array, field, rows)
    if known.kind != "json":
        raise NeedsJson(path)
    return _admit_string(known._replace(only_empty=False), pack_json(path, value))


def _admit_array(value: Any, array: Array, known: RowField, rows: Sequence[Row]) -> Admitted:
    scalar = _scalar_type(value)
    if array.dtype != known.dtype:
        if not array.size:
            array = np.zeros(array.shape, known.dtype)
        elif (dtype := _widened(known, array, rows)) != known.dtype:
            exact = dtype == array.dtype or not is_wide_integer(array.dtype)
            known = known._replace(dtype=dtype, scalar_type=scalar if exact else None)
    size = array.size * known.dtype.itemsize
    if scalar:
        return known, value, size
    if not known.has_arrays and _is_real_array(value, array):
        known = known._replace(has_arrays=True)
    if array.dtype == known.first_dtype and array.shape == known.first_shape:
        return known, array.tobytes(), size
    return known, array.copy(), size + 8 + 8 * array.ndim


def _widened(known: RowField, array: Array, rows: Sequence[Row]) -> DType:
    """The dtype that holds the field's earlier values and `array` exactly."""
    wide = is_wide_integer(known.dtype)
    worst = [-MAX_INTEGER if known.dtype == INT64 else 2 * MAX_INTEGER] if wide else []
    dtype = common_dtype([np.array(worst, known.dtype), array])
    if dtype is None and wide:  # only now do the earlier values themselves matter
        dtype = common_dtype([np.array(extremes(known, rows), known.dtype), array])
    if dtype is None:
        raise invalid(
            known.path, f"mixes {known.dtype} and {array.dtype} that no dtype holds exactly"
        )
    return dtype


def extremes_of_range(lowest: int, highest: int) -> tuple[int, ...]:
    """As `extremes`, for integers of which only the range is known."""
    exact = max(-lowest, highest) < _NOT_A_FLOAT
    return (lowest, highest) if exact else (lowest, highest, _NOT_A_FLOAT)


def extremes(item: RowField, rows: Sequence[Row]) -> tuple[int, ...]:
    """A few integers that fit a dtype only if all of the field's do."""
    cells = cells_of(item, rows[:])  # a flush may take the rows
    values = Ragged.of(whole_column(item, cells)).values
    seen = [*item.extremes, *((int(values.min()), int(values.max())) if values.size else ())]
    if not seen:
        return ()
    exact = _NOT_A_FLOAT not in item.extremes and holds(np.dtype(np.float64), values)
    return (min(seen), max(seen)) if exact else (min(seen), max(seen), _NOT_A_FLOAT)
