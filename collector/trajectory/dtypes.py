"""The element types that a field may have, and how two of them combine without loss."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType = np.dtype[Any]

_NUMPY = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 float32 float64 complex64 complex128"
)
_SMALL_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e5m2")

BY_NAME: dict[str, DType] = {name: np.dtype(name) for name in _NUMPY.split()} | {
    name: np.dtype(getattr(ml_dtypes, name)) for name in _SMALL_FLOATS
}
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}
BOOL, UINT8, INT64, UINT64 = (BY_NAME[name] for name in ("bool", "uint8", "int64", "uint64"))


def is_wide_integer(dtype: DType) -> bool:
    """Whether no float holds every value of this type."""
    return dtype.kind in "iu" and dtype.itemsize == 8


def holds(dtype: DType, values: NDArray[Any]) -> bool:
    """Whether 64-bit integers survive a cast to `dtype`. Promotion alone protects the others."""
    if values.dtype == dtype or not is_wide_integer(values.dtype) or not values.size:
        return True
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype)
        return bounds.min <= int(values.min()) and int(values.max()) <= bounds.max
    rounded = values.astype(np.float64)
    # The largest integers round up to a float that the cast back cannot represent.
    if rounded.max() >= float(np.iinfo(values.dtype).max):
        return False
    return bool(np.array_equal(rounded.astype(values.dtype), values))


def common_dtype(arrays: Sequence[NDArray[Any]]) -> DType | None:
    """A type that holds every value of every array exactly, if there is one."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return dtypes.pop()
    widened = [np.dtype(np.float32) if NAMES[d] in _SMALL_FLOATS else d for d in dtypes]
    candidates = [np.result_type(*widened)]
    if candidates[0].kind == "f" and all(dtype.kind in "biu" for dtype in widened):
        candidates = [INT64, UINT64]  # numpy would make floats of int64 with uint64
        if any(array.dtype.kind == "i" and (array < 0).any() for array in arrays):
            candidates = [INT64]
    return next((d for d in candidates if all(holds(d, array) for array in arrays)), None)
