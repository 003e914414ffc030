"""What an actor may pass, checked in the call that passed it."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from collector.display import quoted
from collector.errors import InvalidValue
from collector.limits import MAX_DIMENSIONS, MAX_INTEGER, MAX_NAME_CHARS, MAX_NESTING
from collector.trajectory import Array, FieldPath, path_name
from collector.trajectory.dtypes import BY_NAME, DType, name_of
from collector.wire.metadata import pack_metadata

_NEVER_NESTED = frozenset((np.ndarray, float, int, bool, str))
_AS_THEY_ARE = (bool, float, complex, np.generic, np.ndarray)  # what numpy converts unaided


def invalid(path: FieldPath, problem: str) -> InvalidValue:
    return InvalidValue(f"field {quoted(path_name(path))} {problem}")


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidValue(f"{what} must be non-empty text, not {quoted(name)}")
    if len(name) > MAX_NAME_CHARS:
        raise InvalidValue(f"{what} {quoted(name)} is over {MAX_NAME_CHARS} characters")
    if not name.isascii():
        try:
            name.encode()
        except UnicodeEncodeError:
            raise InvalidValue(f"{what} {quoted(name)} is not valid Unicode") from None
    return name


def _check_integer(what: str, value: object, least: int) -> int:
    if isinstance(value, int | np.integer) and least <= int(value) <= MAX_INTEGER:
        return int(value)
    kind = "positive" if least > 0 else "64-bit"
    raise InvalidValue(f"{what} must be a {kind} integer, not {quoted(value)}")


def labels(
    policy_version: object, group_id: object, group_size: object, task_id: object, metadata: Any
) -> dict[str, Any]:
    """An episode's options, as the keys of a record's header."""
    header: dict[str, Any] = {}
    if policy_version is not None:
        header["policy_version"] = _check_integer("policy_version", policy_version, ~MAX_INTEGER)
    if group_id is not None:
        header["group_id"] = check_name("group_id", group_id)
    if group_size is not None:
        header["group_size"] = _check_integer("group_size", group_size, 1)
    if task_id is not None:
        header["task_id"] = check_name("task_id", task_id)
    if metadata is not None:
        header["metadata"] = pack_metadata(metadata)
    return header


def leaves(tree: Any, prefix: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Like `flatten`, for a tree that has not been checked. Empty ones come as `{}` and `()`."""
    named = not isinstance(tree, tuple)
    for key, value in tree.items() if named else enumerate(tree):
        if named and not (type(key) is str and key.isascii() and 0 < len(key) <= MAX_NAME_CHARS):
            what = f"a key in field {quoted(path_name(prefix))}" if prefix else "a field name"
            check_name(what, key)
        path = (*prefix, key)
        if type(value) in _NEVER_NESTED or not isinstance(value, (Mapping, tuple)):
            yield path, value
        elif not value:
            yield path, () if isinstance(value, tuple) else {}
        elif len(path) < MAX_NESTING:
            yield from leaves(value, path)
        else:
            raise invalid(path, f"is nested more than {MAX_NESTING} deep")


def as_array(path: FieldPath, value: Any, *, batch_axes: int = 0) -> Array:
    """A number, array or tensor as an array of a supported dtype. It may share their memory."""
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
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise invalid(path, "is a masked array; record its data and its mask as two fields")
    if isinstance(value, _AS_THEY_ARE):
        return np.asarray(value)
    torch = sys.modules.get("torch")  # if it is not loaded, this is no tensor
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(path, value, torch)
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        try:
            return np.asarray(value)
        except (TypeError, RuntimeError):
            raise invalid(path, "is a JAX array that is traced, deleted, or a key") from None
    hint = "; make it an array or a tuple" if isinstance(value, list) else ""
    raise invalid(path, f"is of type {type(value).__name__}, which cannot be recorded{hint}")


def tensor_dtype(path: FieldPath, tensor: Any) -> DType:
    """Raises `InvalidValue` unless the tensor can be recorded. It does not read the values."""
    if tensor.is_meta:
        raise invalid(path, "is a tensor on the meta device, which holds no values")
    dtype = BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise invalid(path, f"is a sparse or nested tensor, or has the dtype {tensor.dtype}")
    return dtype


def _from_torch(path: FieldPath, tensor: Any, torch: Any) -> Array:
    """One on a GPU is copied to the host, which waits for that GPU."""
    dtype = tensor_dtype(path, tensor)
    if dtype.isbuiltin != 1:  # torch cannot hand numpy a type that numpy lacks
        tensor = tensor.detach().view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return tensor.numpy(force=True).view(dtype)  # type: ignore[no-any-return]
