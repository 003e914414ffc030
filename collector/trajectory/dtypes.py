"""The element types that a field may have, and how two of them combine without loss."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType = np.dtype[Any]

_NUMPY = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 float32 float64 complex64 complex128"
)
SMALL_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_KNOWN = {np.dtype(name): name for name in _NUMPY.split()}


class _ByName(Mapping[str, DType]):
    """Imports `ml_dtypes` only when one of its types is asked for: it takes most of a second."""

    def __init__(self) -> None:
        self._names = dict.fromkeys((*_KNOWN.values(), *SMALL_FLOATS))

    def __getitem__(self, name: str) -> DType:
        if name not in self._names:
            raise KeyError(name)
        return np.dtype(getattr(import_module("ml_dtypes"), name) if name in SMALL_FLOATS else name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def name_of(dtype: DType) -> str | None:
    """The name that schemas use for a dtype. None if a field may not have that dtype."""
    name = _KNOWN.get(dtype)
    if name is None and dtype.name in SMALL_FLOATS and dtype == BY_NAME[dtype.name]:
        name = _KNOWN[dtype] = dtype.name
    return name


BY_NAME = _ByName()
BOOL, UINT8, INT64, UINT64 = (BY_NAME[name] for name in ("bool", "uint8", "int64", "uint64"))


def is_wide_integer(dtype: DType) -> bool:
    """Whether no float holds every value of this type."""
    return dtype.kind in "iu" and dtype.itemsize == 8


def holds(dtype: DType, values: Array) -> bool:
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


def common_dtype(arrays: Sequence[Array]) -> DType | None:
    """A type that holds every value of every array exactly, if there is one."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return dtypes.pop()
    widened = [np.dtype(np.float32) if d.name in SMALL_FLOATS else d for d in dtypes]
    candidates = [np.result_type(*widened)]
    if candidates[0].kind == "f" and all(dtype.kind in "biu" for dtype in widened):
        candidates = [INT64, UINT64]  # numpy would make floats of int64 with uint64
        if any(array.dtype.kind == "i" and (array < 0).any() for array in arrays):
            candidates = [INT64]
    return next((d for d in candidates if all(holds(d, array) for array in arrays)), None)
