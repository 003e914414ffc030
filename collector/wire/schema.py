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
from collector.trajectory import FieldPath, nest, path_name
from collector.trajectory.dtypes import BY_NAME, INT64, UINT8, DType
from collector.trajectory.tree import NAMES, TupleNames, blank_of, is_blank_kind
from collector.video.form import image_form

MAX_BUFFER_ENTRY = MAX_DIMENSIONS + 2  # the stored size, the time axis and a step's dimensions
MAX_EMPTY_SPAN = 1 << 44  # an array with a zero in its shape must still fit numpy's index
LOSSY_BUFFERS = 3  # of a lossy field: its table, its packets' sizes, and their bytes

_CACHED_BYTES = 16 * 1024  # with the caches' lengths, this bounds their memory
_CACHED_FIELDS = 64
_SECTIONS = ("steps", "final")
_TYPED = ("dense", "ragged")
_STRINGS = ("text", "bytes", "json")


class Field(NamedTuple):
    section: str  # "steps" or "final"
    path: FieldPath
    kind: str  # "dense", "ragged", "text", "bytes", "json", an `ImageForm` or a `blank_kind`
    dtype: str | None = None  # of dense and ragged fields


class Schema(NamedTuple):
    fields: tuple[Field, ...]
    buffers: tuple[tuple[DType, str], ...]  # the type of each, and "steps", "final" or "values"
    names: tuple[str, ...] | None  # set if all fields are dense and at the top level
    step_fields: int
    step_buffers: int
    version_1: bytes | None  # what stands for it in version 1, if that cannot express it
    lossy: tuple[FieldPath, ...]  # these fields have no form at all in version 1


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
        # The names are left out, so that a peer cannot have a class made for each of its lists.
        paths = {f.path: TupleNames() if f.path[-1] == NAMES else None for f in section}
        if len(paths) < len(section):
            raise BadMessage("the schema lists a field twice")
        try:
            nest(paths)
        except DamagedData as error:
            raise BadMessage(str(error)) from None
    plain = all(field.kind == "dense" and len(field.path) == 1 for field in fields)
    names = tuple(str(field.path[0]) for field in fields) if plain else None
    older = _in_version_1(fields)
    return Schema(
        fields,
        _buffers_of(fields),
        names,
        len(steps),
        len(_buffers_of(steps)),
        None if older == fields else pack_schema(older),
        tuple(field.path for field in steps if image_form(field.kind)),
    )


def _in_version_1(fields: tuple[Field, ...]) -> tuple[Field, ...]:
    """JSON is text there, and a tuple has no names. The buffers are the same."""
    kept = (field for field in fields if field.path[-1] != NAMES)
    return tuple(field._replace(kind="text") if field.kind == "json" else field for field in kept)


def plain_schema_keys(packed: bytes) -> dict[str, bytes]:
    """The keys of a plain record's header for this schema. Older readers ignore `full_schema`.

    Raises `BadMessage` if there is none.
    """
    schema = parse_schema(packed)
    if schema.lossy:
        raise BadMessage(
            f"field {quoted(path_name(schema.lossy[0]))} is lossy, and the receiver is of "
            "release 0.1.0, which takes no video: upgrade it"
        )
    older = schema.version_1
    return {"schema": packed} if older is None else {"schema": older, "full_schema": packed}


def plain_schema(header: dict[str, Any]) -> Schema:
    """The inverse of `plain_schema_keys`. Raises `BadMessage`."""
    schema = parse_schema(header["schema"])
    if schema.version_1 is not None or schema.lossy:
        raise BadMessage("the schema has a kind of field that version 1 lacks")
    if "full_schema" not in header:
        return schema
    full = parse_schema(header["full_schema"])
    if full.version_1 is None or parse_schema(full.version_1).fields != schema.fields:
        raise BadMessage("the schema does not stand for the full_schema")
    return full


def _buffers_of(fields: Sequence[Field]) -> tuple[tuple[DType, str], ...]:
    buffers: list[tuple[DType, str]] = []
    for field in fields:
        dtype = BY_NAME[field.dtype] if field.dtype else UINT8
        if field.kind == "dense":
            buffers.append((dtype, field.section))
        elif image_form(field.kind):
            buffers += [(INT64, field.section), (INT64, "values"), (UINT8, "values")]
        elif not is_blank_kind(field.kind):
            buffers += [(INT64, field.section), (dtype, "values")]
    return tuple(buffers)


_parse_cached = lru_cache(maxsize=256)(_parse)


def _parse_field(entry: Any) -> Field:
    if type(entry) is list and len(entry) == 4:
        section, path, kind, dtype = entry
        typed = kind in _TYPED and type(dtype) is str and dtype in BY_NAME
        if (
            section in _SECTIONS
            and type(kind) is str
            and (typed or (dtype is None and _is_untyped(section, kind)))
            and type(path) is list
            and 0 < len(path) <= MAX_NESTING
            and is_name(path[0])
            and all(is_name(key) or type(key) is int for key in path)
            and _has_valid_names(path, kind)
        ):
            return Field(section, tuple(path), kind, dtype)
    raise BadMessage(f"the schema has an invalid field: {quoted(entry)}")


def _is_untyped(section: str, kind: str) -> bool:
    return (
        kind in _STRINGS or is_blank_kind(kind) or (section == "steps" and bool(image_form(kind)))
    )


def _has_valid_names(path: list[Any], kind: str) -> bool:
    blank = blank_of(kind) if is_blank_kind(kind) else None
    if not isinstance(blank, TupleNames):
        return bool(path[-1] != NAMES)
    return path[-1] == NAMES and all(is_name(n) and n.isidentifier() for n in blank.names)
