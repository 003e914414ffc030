"""The values that people have, as the few plain kinds that can be recorded.

The plain kinds are None, numbers, text, bytes, arrays of numbers, and dicts, lists and tuples of
these. `simplify` has the rule for every other kind; `docs/client.md` lists them for users.
"""

import dataclasses
import datetime
import sys
from collections.abc import Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from decimal import Decimal
from enum import Enum, Flag
from fractions import Fraction
from itertools import chain
from math import prod
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np

from collector.display import format_size, quoted
from collector.errors import InvalidValue
from collector.limits import MAX_DIMENSIONS, MAX_INTEGER, MAX_JSON_NESTING, MAX_RAW_BYTES
from collector.trajectory.dtypes import BY_NAME, Array, DType, common_dtype, name_of
from collector.trajectory.tree import FieldPath, path_name, tuple_like

_PLAIN = (int, float, complex, str, bytes, dict, list, tuple, type(None))
_SINGLE = frozenset((type(None), bool, int, float, complex))
_USUAL_NUMBERS = (bool, int, float, np.int32, np.int64, np.float32, np.float64)
_EXACT_FLOATS = 1 << 53  # every integer up to here is one
_AS_TEXT = (PurePath, UUID, Decimal, Fraction)
_DLPACK_CPU = 1
_SECOND = np.timedelta64(1, "s")
# What a copy is taken to cost. A list that holds another many times over is refused by this.
_CONTAINER_BYTES, _ITEM_BYTES = 512, 8


def invalid(path: FieldPath, problem: str) -> InvalidValue:
    error = InvalidValue(f"field {quoted(path_name(path))} {problem}")
    error.path = path
    return error


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # if it is not loaded, this is no tensor
    return torch is not None and isinstance(value, torch.Tensor)


def simplify(path: FieldPath, value: Any) -> Any:
    """The plain kind that stands for `value`. What it holds is not simplified, and not copied.

    A torch tensor stays as it is, since it may be on a GPU. Raises `InvalidValue`.
    """
    if isinstance(value, _PLAIN) or is_tensor(value):
        return value
    try:
        return _simplified(path, value)
    except InvalidValue:
        raise
    except Exception as error:  # the value's own code ran, and may raise anything
        name, cause = type(value).__name__, quoted(str(error).partition("\n")[0])
        raise invalid(path, f"is of type {name}, and reading it failed: {cause}") from error


def _simplified(path: FieldPath, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(path, value)
    if isinstance(value, Enum):
        return value.value if isinstance(value, Flag) else value.name
    if isinstance(value, Mapping):  # by its keys: a TensorDict iterates over its batch
        return {key: value[key] for key in value.keys()}  # noqa: SIM118
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, _AS_TEXT):
        return str(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_dump"):  # pydantic
        return value.model_dump()
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if (array := _offered_array(value)) is not None:
        return _from_numpy(path, array)
    if isinstance(value, Sequence | Set | ValuesView):
        _check_size(path, _ITEM_BYTES * len(value))
        return _in_order(value) if isinstance(value, set | frozenset) else list(value)
    raise invalid(path, f"is of type {type(value).__name__}, which cannot be recorded")


def _offered_array(value: Any) -> Array | None:
    """By the array protocol, DLPack or the buffer protocol."""
    if isinstance(value, type):
        return None
    # CuPy has `__array__` only to refuse the copy from its GPU.
    if hasattr(value, "__array_interface__") or (
        hasattr(value, "__array__") and not type(value).__module__.startswith("cupy")
    ):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        is_here = value.__dlpack_device__()[0] == _DLPACK_CPU
        return np.from_dlpack(value) if is_here else np.from_dlpack(value, device="cpu")
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return None


def _from_numpy(path: FieldPath, value: Any) -> Any:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise invalid(path, "is a masked array; record its data and its mask as two fields")
    dtype = value.dtype
    if dtype.names:
        return {name: value[name] for name in dtype.names}
    if dtype.kind == "m":
        return value / _SECOND
    if dtype.kind == "M":
        return np.asarray(np.datetime_as_string(value)).tolist()
    if dtype.kind in "OUST":
        _check_size(path, _ITEM_BYTES * value.size)
        return value.tolist() if value.ndim else simplify(path, value.item())
    return value


def _in_order(items: Set[Any]) -> list[Any]:
    """So that equal sets give equal lists, in every process."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _check_size(path: FieldPath, size: int) -> None:
    if size > MAX_RAW_BYTES:
        raise invalid(path, f"holds too much: the limit is {format_size(MAX_RAW_BYTES)}")


def key_text(key: Any) -> str | None:
    """The text that stands for a key or an id, if there is one: an integer is in decimal."""
    try:
        key = simplify((), key)
    except InvalidValue:
        return None
    if isinstance(key, int | np.integer) or is_tensor(key) or isinstance(key, np.ndarray):
        number = key.item() if getattr(key, "ndim", None) == 0 else key
        is_integer = isinstance(number, int) and not isinstance(number, bool)
        return str(int(number)) if is_integer and number.bit_length() <= 1024 else None
    return key if isinstance(key, str) else None


# ---- arrays ----


def as_array(path: FieldPath, value: Any, *, batch_axes: int = 0) -> Array:
    """Numbers of a plain kind as an array of a supported dtype. It may share their memory."""
    if type(value) is not np.ndarray:
        value = _convert(path, value)
    if not name_of(value.dtype):
        native = value.dtype.newbyteorder("=") if value.dtype.kind in "iufc" else value.dtype
        if not name_of(native):
            raise invalid(path, f"has dtype {value.dtype}; it needs a numeric or bool one")
        value = value.astype(native)
    if value.ndim - batch_axes > MAX_DIMENSIONS:
        raise invalid(path, f"has more than {MAX_DIMENSIONS} dimensions")
    return value  # type: ignore[no-any-return]


def _convert(path: FieldPath, value: Any) -> Array:
    if isinstance(value, int) and not isinstance(value, bool):
        if not ~MAX_INTEGER <= value < 1 << 64:
            raise invalid(path, "is an integer of more than 64 bits")
        return np.array(int(value), np.int64 if value <= MAX_INTEGER else np.uint64)
    if isinstance(value, bool | float | complex | np.generic | np.ndarray):
        return np.asarray(value)
    if is_tensor(value):
        return _from_torch(path, value)
    if isinstance(value, list) and (array := as_numbers(path, value)) is not None:
        return array
    what = type(value).__name__
    raise invalid(path, f"is of type {what}, where only numbers of one shape can be recorded")


def tensor_dtype(path: FieldPath, tensor: Any) -> DType:
    """Raises `InvalidValue` unless the tensor can be recorded. It does not read the values."""
    if tensor.is_meta:
        raise invalid(path, "is a tensor on the meta device, which holds no values")
    dtype = BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise invalid(path, f"has dtype {tensor.dtype}, which cannot be recorded")
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise invalid(path, "is a sparse or nested tensor; make it a dense one")
    return dtype


def _from_torch(path: FieldPath, tensor: Any) -> Array:
    """One on a GPU is copied to the host, which waits for that GPU."""
    dtype, torch = tensor_dtype(path, tensor), sys.modules["torch"]
    if dtype.isbuiltin != 1:  # torch cannot hand numpy a type that numpy lacks
        tensor = tensor.detach().view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return tensor.numpy(force=True).view(dtype)  # type: ignore[no-any-return]


def as_numbers(path: FieldPath, items: list[Any]) -> Array | None:
    """A list of numbers, or of such lists or arrays of one shape, as a new array.

    None for any other list: one that is empty or uneven, or that no dtype holds as it is.
    """
    shape = [len(items)]
    while (types := set(map(type, items))) and types <= {list, tuple}:
        lengths = set(map(len, items))
        if len(lengths) > 1 or len(shape) == MAX_DIMENSIONS:
            return None
        shape.append(lengths.pop())
        _check_size(path, _ITEM_BYTES * prod(shape))
        items = list(chain.from_iterable(items))
    flat = _stacked(path, items, types)
    if flat is None or not flat.size or len(shape) + flat.ndim - 1 > MAX_DIMENSIONS:
        return None
    return flat.reshape(*shape, *flat.shape[1:])


def _stacked(path: FieldPath, items: list[Any], types: set[type]) -> Array | None:
    if types == {int, float} and all(abs(x) <= _EXACT_FLOATS for x in items if type(x) is int):
        types = {float}
    if len(types) == 1 and (kind := next(iter(types))) in _USUAL_NUMBERS:  # nearly always
        with suppress(OverflowError):
            return np.fromiter(items, kind, len(items))
    if not items or any(issubclass(kind, str | bytes | dict | type(None)) for kind in types):
        return None
    try:
        arrays = [as_array(path, _not_a_list(path, item)) for item in items]
    except InvalidValue:
        return None
    if len({(array.shape, array.dtype.kind == "b") for array in arrays}) > 1:
        return None
    _check_size(path, arrays[0].nbytes * len(arrays))
    dtype = common_dtype(arrays)
    return None if dtype is None else np.stack([a.astype(dtype, copy=False) for a in arrays])


def _not_a_list(path: FieldPath, item: Any) -> Any:
    """A list among arrays is left to JSON. Going into it here would need limits of its own."""
    return None if isinstance(item := simplify(path, item), list) else item


# ---- copies ----


def plain_copy(path: FieldPath, value: Any) -> Any:
    """A deep copy of plain kinds alone, with numpy arrays for tensors. Raises `InvalidValue`."""
    return value if type(value) in _SINGLE else _Copier(path).copy(value, 0)


class _Copier:
    """Copies one field's value, within the limits of size and nesting."""

    def __init__(self, path: FieldPath) -> None:
        self._path, self._size = path, 0

    def copy(self, value: Any, depth: int) -> Any:
        if type(value) in _SINGLE:
            return value
        value = simplify(self._path, value)
        if isinstance(value, str | bytes):
            self._count(len(value))
            return str.__str__(value) if isinstance(value, str) else bytes(value)
        if not isinstance(value, dict | list | tuple):
            return self._number(value)
        if depth == MAX_JSON_NESTING:
            raise invalid(self._path, f"is nested more than {depth} deep, or holds itself")
        self._count(_CONTAINER_BYTES + _ITEM_BYTES * len(value))
        if isinstance(value, dict):
            return self._dict(value, depth + 1)
        items = [self.copy(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple_like(value, items)

    def _dict(self, value: dict[Any, Any], depth: int) -> dict[Any, Any]:
        copied = {}
        for key, item in value.items():
            plain = key if type(key) is str else self.copy(key, depth)
            try:
                is_repeated = plain in copied
            except TypeError:
                raise invalid(self._path, f"has the key {quoted(key)}, which is no name") from None
            if is_repeated:
                raise invalid(self._path, f"has two keys that both stand for {quoted(plain)}")
            copied[plain] = self.copy(item, depth)
        return copied

    def _number(self, value: Any) -> Any:
        if value is None or type(value) in _SINGLE:
            return value
        if not isinstance(value, np.generic):
            for kind in (int, float, complex):
                if isinstance(value, kind):
                    return kind(value)  # type: ignore[arg-type]
        array = as_array(self._path, value)
        self._count(array.nbytes)
        return array[()] if isinstance(value, np.generic) else array.copy()

    def _count(self, size: int) -> None:
        self._size += size
        _check_size(self._path, self._size)
