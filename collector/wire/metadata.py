"""A trajectory's metadata: a dict of JSON-like values, as a msgpack document."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from collector.display import quoted
from collector.errors import BadMessage, InvalidValue
from collector.limits import MAX_METADATA_BYTES, MAX_METADATA_NESTING
from collector.trajectory.values import as_array, is_tensor, key_text, simplify
from collector.wire.schema import unpack

_PLAIN = frozenset((type(None), bool, float, str))


def pack_metadata(metadata: Mapping[str, Any], what: str = "metadata") -> bytes:
    """`what` is its name in errors."""
    if len(data := _packed(metadata, what)) > MAX_METADATA_BYTES:
        raise InvalidValue(f"{what} takes {len(data)} bytes; the limit is {MAX_METADATA_BYTES}")
    return data


def _packed(values: Mapping[str, Any], what: str) -> bytes:
    if type(plain := _plain(values, (what,))) is not dict:
        raise InvalidValue(f"{what} must be a dict, not {type(values).__name__}")
    try:
        return msgpack.packb(plain)
    except UnicodeEncodeError:
        raise InvalidValue(f"{what} cannot hold text that is not valid Unicode") from None


def parse_metadata(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_METADATA_BYTES:
        raise BadMessage(f"metadata is over {MAX_METADATA_BYTES} bytes", "too_large")
    metadata = unpack(data, "metadata", len(data))
    if type(metadata) is not dict:
        raise BadMessage("metadata is not a map")
    try:
        _plain(metadata, ("metadata",))
    except InvalidValue as error:
        raise BadMessage(str(error)) from None
    return metadata


def unpack_metadata(data: bytes) -> dict[str, Any]:
    """For bytes that `parse_metadata` has passed."""
    return msgpack.unpackb(data)  # type: ignore[no-any-return]


def checked_values(annotations: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a trajectory's annotations in JSON's types, or else `InvalidValue`.

    Many calls may have added them, so the limit on the size of one call does not apply.
    """
    return unpack_metadata(_packed(annotations, "annotations"))


def _plain(value: Any, where: tuple[str | int, ...]) -> Any:
    """`value` in JSON's types: msgpack refuses numpy's scalars, and admits more than JSON."""
    if type(value) in _PLAIN:
        return value
    try:
        value = _simplified(value)
    except InvalidValue:
        raise _invalid(where, _not_json(value)) from None
    if isinstance(value, bool | float | str | None):
        return value
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 64:
            raise _invalid(where, "is an integer of more than 64 bits")
        return int(value)
    if not isinstance(value, dict | list | tuple):
        raise _invalid(where, _not_json(value))
    if len(where) > MAX_METADATA_NESTING:
        raise _invalid(where, f"is nested more than {MAX_METADATA_NESTING} deep")
    if not isinstance(value, dict):
        return [_plain(item, (*where, index)) for index, item in enumerate(value)]
    named = {key if type(key) is str else key_text(key): item for key, item in value.items()}
    if None in named or len(named) < len(value):
        raise _invalid(where, "has a key that is not text or an integer, or has a key twice")
    return {key: _plain(item, (*where, str(key))) for key, item in named.items()}


def _simplified(value: Any) -> Any:
    if isinstance(value, np.generic) and isinstance(value.item(), int | float | str):
        return value.item()  # so a time in nanoseconds is an integer, as release 0.1.0 stored it
    value = simplify((), value)
    if not (isinstance(value, np.ndarray | np.generic) or is_tensor(value)):
        return value
    array = as_array((), value)
    return array.tolist() if array.size <= MAX_METADATA_BYTES else array


def _not_json(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return "is too large an array, or not one of numbers"
    return f"is of type {type(value).__name__}, which is not JSON-like"


def _invalid(where: tuple[str | int, ...], problem: str) -> InvalidValue:
    return InvalidValue(f"{where[0]}{''.join(f'[{quoted(key)}]' for key in where[1:])} {problem}")
