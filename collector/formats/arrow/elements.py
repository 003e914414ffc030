"""Between flat numpy arrays and Arrow arrays, bit for bit.

Arrow has no complex type and no bfloat16, and not every reader knows its float16. So a complex
number is a struct, and a float of under 32 bits is the float32 of the same value.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from collector.trajectory import Array
from collector.trajectory.dtypes import SMALL_FLOATS, DType, name_of

_ZERO = np.zeros(1, np.int64)
_QUIET_NAN = 0x7FC00000
_NARROW = ("float16", *SMALL_FLOATS)


def bitmap(flags: Array | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def offsets(counts: ArrayLike) -> Array:
    """Where each of some runs starts, and where the last ends."""
    return np.concatenate([_ZERO, np.cumsum(counts, dtype=np.int64)])


def lists(starts: Array, items: pa.Array, present: Array | None = None) -> pa.Array:
    buffers = [bitmap(present), pa.py_buffer(starts)]
    type_ = pa.large_list(items.type)
    return pa.Array.from_buffers(type_, len(starts) - 1, buffers, children=[items])


def to_arrow(values: Array, present: Array | None = None) -> pa.Array:
    """`values` is flat and contiguous. It is null where `present` is false."""
    if values.dtype.kind == "c":
        halves = [to_arrow(np.ascontiguousarray(half)) for half in (values.real, values.imag)]
        mask = None if present is None else to_arrow(~present)
        return pa.StructArray.from_arrays(halves, ["real", "imag"], mask=mask)
    if name_of(values.dtype) in _NARROW:
        values = _widen(values)
    data = bitmap(values) if values.dtype.kind == "b" else pa.py_buffer(values)
    type_ = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(type_, len(values), [bitmap(present), data])


def to_numpy(array: pa.Array, dtype: DType) -> Array:
    """The values of an array without nulls. The result may be a read-only view."""
    if dtype.kind == "c":
        halves = [half.to_numpy() for half in array.flatten()]
        return np.column_stack(halves).view(dtype).reshape(-1)
    values: Array = array.to_numpy(zero_copy_only=False)
    return _narrow(values, dtype) if name_of(dtype) in _NARROW else values.astype(dtype, copy=False)


def _widen(values: Array) -> Array:
    """A cast may change a NaN's bits, so they are kept in the payload of the wide NaN."""
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float32)
    if (nan := np.isnan(wide)).any():
        bits = values.view(f"u{values.itemsize}")[nan]
        wide.view(np.uint32)[nan] = bits.astype(np.uint32) | _QUIET_NAN
    return wide


def _narrow(wide: Array, dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        values = wide.astype(dtype)
    if (nan := np.isnan(wide)).any():
        bits = values.view(f"u{dtype.itemsize}")
        bits[nan] = wide.view(np.uint32)[nan].astype(bits.dtype)
    return values
