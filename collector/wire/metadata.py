"""A trajectory's metadata: a dict of JSON-like values, as a msgpack document."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from collector.display import quoted
from collector.errors import BadMessage, InvalidValue
from collector.limits import MAX_METADATA_BYTES, MAX_METADATA_NESTING
from collector.wire.schema import unpack

_PLAIN = frozenset((type(None), bool, float, str))


def pack_metadata(metadata: Mapping[str, Any]) -> bytes:
    if not isinstance(metadata, Mapping):
        raise InvalidValue(f"metadata must be a dict, not {type(metadata).__name__}")
    try:
        data = msgpack.packb(_plain(metadata, ()))
    except UnicodeEncodeError:
        raise InvalidValue("metadata holds text that is not valid Unicode") from None
    if len(data) > MAX_METADATA_BYTES:
        raise InvalidValue(f"metadata takes {len(data)} bytes; the limit is {MAX_METADATA_BYTES}")
    return data


def parse_metadata(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_METADATA_BYTES:
        raise BadMessage(f"metadata is over {MAX_METADATA_BYTES} bytes", "too_large")
    metadata = unpack(data, "metadata", len(data))
    if type(metadata) is not dict:
        raise BadMessage("metadata is not a map")
    try:
        _plain(metadata, ())
    except InvalidValue as error:
        raise BadMessage(str(error)) from None
    return metadata


def unpack_metadata(data: bytes) -> dict[str, Any]:
    """For bytes that `parse_metadata` has passed."""
    return msgpack.unpackb(data)  # type: ignore[no-any-return]


def _plain(value: Any, where: tuple[str | int, ...]) -> Any:
    """`value` in built-in types: msgpack refuses numpy's scalars, and admits more than JSON."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, int):
        if -(1 << 63) <= value < 1 << 64:
            return int(value)
        problem = "is an integer of more than 64 bits"
    elif isinstance(value, np.generic) and isinstance(value.item(), int | float | str):
        return value.item()
    elif isinstance(value, float | str):
        return value
    elif not isinstance(value, Mapping | list | tuple):
        problem = f"is of type {type(value).__name__}, which is not JSON-like"
    elif len(where) >= MAX_METADATA_NESTING:
        problem = f"is nested more than {MAX_METADATA_NESTING} deep"
    elif not isinstance(value, Mapping):
        return [_plain(item, (*where, index)) for index, item in enumerate(value)]
    elif all(isinstance(key, str) for key in value):
        return {key: _plain(item, (*where, key)) for key, item in value.items()}
    else:
        problem = "has a key that is not text"
    raise InvalidValue(f"metadata{''.join(f'[{quoted(key)}]' for key in where)} {problem}")
