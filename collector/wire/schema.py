"""The list of a record's fields, without their sizes.

An actor sends the same list again and again, so it travels as a msgpack document of its own inside
the header, and both ends cache by its bytes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgpack

from collector.display import quoted
from collector.errors import BadMessage, DamagedData
from collector.limits import MAX_DIMENSIONS, MAX_FIELDS, MAX_NAME_CHARS, MAX_NESTING
from collector.trajectory import FieldPath, nest
from collector.trajectory.dtypes import BY_NAME, INT64, UINT8, DType

MAX_BUFFER_ENTRY = MAX_DIMENSIONS + 2  # the stored size, the time axis and a step's dimensions
MAX_EMPTY_SPAN = 1 << 44  # an array with a zero in its shape must still fit numpy's index

_CACHED_BYTES = 16 * 1024  # with the caches' lengths, this bounds their memory
_CACHED_FIELDS = 64
_SECTIONS = ("steps", "final")
_TYPED = ("dense", "ragged")
_STRINGS = ("text", "bytes")
_EMPTY = ("dict", "tuple")


class Field(NamedTuple):
    section: str  # "steps" or "final"
    path: FieldPath
    kind: str  # "dense", "ragged", "text", "bytes", or an empty "dict" or "tuple"
    dtype: str | None = None  # of dense and ragged fields


class Schema(NamedTuple):
    fields: tuple[Field, ...]
    buffers: tuple[tuple[DType, str], ...]  # the type of each, and "steps", "final" or "values"
    names: tuple[str, ...] | None  # set if all fields are dense and at the top level
    step_fields: int
    step_buffers: int


def unpack(data: Any, what: str, most_items: int) -> Any:
    """A peer's msgpack, with its containers bounded before they are allocated."""
    try:
        return msgpack.unpackb(
            data, max_array_len=most_items, max_map_len=most_items, max_ext_len=0
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise BadMessage(f"the {what} is not valid msgpack within the limits: {error}") from None


def is_name(value: object) -> bool:
    return type(value) is str and 0 < len(value) <= MAX_NAME_CHARS


def pack_schema(fields: tuple[Field, ...]) -> bytes:
    return _pack_cached(fields) if len(fields) <= _CACHED_FIELDS else msgpack.packb(fields)


@lru_cache(maxsize=256)
def _pack_cached(fields: tuple[Field, ...]) -> bytes:
    return msgpack.packb(fields)


def parse_schema(data: bytes) -> Schema:
    return _parse_cached(data) if len(data) <= _CACHED_BYTES else _parse(data)


def _parse(data: bytes) -> Schema:
    entries = unpack(data, "schema", 2 * MAX_FIELDS)
    if type(entries) is not list:
        raise BadMessage("the schema is not a list")
    if len(entries) > MAX_FIELDS:
        raise BadMessage(f"{len(entries)} fields; the limit is {MAX_FIELDS}", "too_large")
    fields = tuple(map(_parse_field, entries))
    steps = [field for field in fields if field.section == "steps"]
    if list(fields[: len(steps)]) != steps:
        raise BadMessage("the schema lists a final field before a step field")
    for section in (steps, fields[len(steps) :]):
        paths = dict.fromkeys(field.path for field in section)
        if len(paths) < len(section):
            raise BadMessage("the schema lists a field twice")
        try:
            nest(paths)
        except DamagedData as error:
            raise BadMessage(str(error)) from None
    plain = all(field.kind == "dense" and len(field.path) == 1 for field in fields)
    names = tuple(str(field.path[0]) for field in fields) if plain else None
    return Schema(fields, _buffers_of(fields), names, len(steps), len(_buffers_of(steps)))


def _buffers_of(fields: Sequence[Field]) -> tuple[tuple[DType, str], ...]:
    buffers: list[tuple[DType, str]] = []
    for field in fields:
        dtype = BY_NAME[field.dtype] if field.dtype else UINT8
        if field.kind == "dense":
            buffers.append((dtype, field.section))
        elif field.kind not in _EMPTY:
            buffers += [(INT64, field.section), (dtype, "values")]
    return tuple(buffers)


_parse_cached = lru_cache(maxsize=256)(_parse)


def _parse_field(entry: Any) -> Field:
    if type(entry) is list and len(entry) == 4:
        section, path, kind, dtype = entry
        typed = kind in _TYPED and type(dtype) is str and dtype in BY_NAME
        if (
            section in _SECTIONS
            and (typed or (kind in _STRINGS + _EMPTY and dtype is None))
            and type(path) is list
            and 0 < len(path) <= MAX_NESTING
            and is_name(path[0])
            and all(is_name(key) or type(key) is int for key in path)
        ):
            return Field(section, tuple(path), kind, dtype)
    raise BadMessage(f"the schema has an invalid field: {quoted(entry)}")
