"""A record: one trajectory part as self-contained bytes. `proto/README.md` is the specification.

    0  "RLTR"  version u16  zero u16  |  8  xxh3-64 of all that follows  |  16  header size u32,
    body size u32  |  24  msgpack header  |  the buffers; each, like the header, padded to 8 bytes

The sender makes these bytes, and the spool and every transport pass them on untouched. `parse`
checks all that can be checked without looking inside a buffer; `codec` looks inside.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import msgpack

from collector.display import quoted
from collector.errors import BadMessage
from collector.limits import (
    MAX_FIELDS,
    MAX_HEADER_BYTES,
    MAX_INTEGER,
    MAX_NAME_CHARS,
    MAX_RAW_BYTES,
    MAX_STEPS,
)
from collector.storage.envelope import Envelope
from collector.storage.filesystem import Buffer
from collector.trajectory.labels import LABELS, Label
from collector.wire.metadata import parse_metadata
from collector.wire.schema import MAX_BUFFER_ENTRY, Schema, is_name, parse_schema, unpack

VERSION = 1
ENVELOPE = Envelope(b"RLTR")
SIZES = struct.Struct("<II")  # of the header and the body; they follow the envelope
PREFIX_BYTES = ENVELOPE.size + SIZES.size
PADDING = [bytes(-size % 8) for size in range(8)]  # by size modulo 8
WRITER_BYTES = 16

_MAX_EMPTY_SPAN = 1 << 44  # an array with a zero in its shape must still fit numpy's index


def is_count(value: object, least: int = 0) -> bool:
    return type(value) is int and least <= value <= MAX_INTEGER


def _check_for(label: Label) -> Callable[[Any], bool]:
    least = label.least
    return is_name if label.type is str else lambda value: is_count(value, least)


_REQUIRED = ("writer", "seq", "id", "actor_id", "created_ns", "length", "schema", "buffers")
_OPTIONAL: dict[str, Callable[[Any], bool]] = {
    "part": is_count,
    "first_step": is_count,
    "last": lambda value: type(value) is bool,
    "interrupted": lambda value: type(value) is bool,
    **{label.name: _check_for(label) for label in LABELS},
    "metadata": lambda value: type(value) is bytes and parse_metadata(value) is not None,
}


@dataclass(slots=True, eq=False)
class WireRecord:
    """Checked bytes, with their header at hand."""

    data: Buffer
    writer: bytes
    seq: int
    actor_id: str
    header: dict[str, Any]
    schema: Schema
    body_start: int
    raw_bytes: int  # of its buffers, once inflated

    @property
    def id(self) -> str:
        return str(self.header["id"])

    @property
    def part(self) -> int:
        return int(self.header.get("part", 0))

    @property
    def group_id(self) -> str | None:
        return self.header.get("group_id")


def assemble(header: dict[str, Any], body: Sequence[Buffer]) -> bytes:
    """A record from its header and its body's pieces, which are already padded."""
    packed = msgpack.packb(header)
    head = SIZES.pack(len(packed), sum(map(len, body))) + packed + PADDING[len(packed) & 7]
    return b"".join((ENVELOPE.prefix(VERSION, head, *body), head, *body))


def renumber(record: WireRecord, writer: bytes, seq: int) -> bytes:
    """The same trajectory part as another writer's record."""
    body = memoryview(record.data)[record.body_start :]
    return assemble(record.header | {"writer": writer, "seq": seq}, [body])


def parse(data: Buffer) -> WireRecord:
    """Check a record's checksum, header and declared sizes. Raises `BadMessage`."""
    size = len(data)
    if size < PREFIX_BYTES:
        raise BadMessage(f"a record of {size} bytes is shorter than its prefix")
    view = memoryview(data)
    version, is_intact = ENVELOPE.check(view)
    if version is None:
        raise BadMessage("a record does not start with RLTR", "corrupt")
    if version != VERSION:
        reason = f"a record has format version {version}, and this release reads {VERSION}"
        raise BadMessage(reason, "version")
    if not is_intact:
        raise BadMessage("a record does not match its checksum", "corrupt")
    header_size, body_size = SIZES.unpack_from(view, ENVELOPE.size)
    if header_size > MAX_HEADER_BYTES:
        raise _header_too_large()
    body_start = PREFIX_BYTES + (header_size + 7 & ~7)
    if body_start + body_size != size:
        raise BadMessage(f"a record of {size} bytes declares {body_start + body_size}")
    header, schema, raw = _parse_header(view[PREFIX_BYTES : PREFIX_BYTES + header_size], body_size)
    return WireRecord(
        data, header["writer"], header["seq"], header["actor_id"], header, schema, body_start, raw
    )


def check_unsent(header: dict[str, Any], body_size: int) -> tuple[dict[str, Any], Schema, int]:
    """The checks of `parse`, for a record that is never assembled. Raises `BadMessage`.

    Returns the header in plain types, its schema, and the size that the record would have.
    """
    try:
        packed = msgpack.packb(header)  # the limit is on this size
    except (TypeError, ValueError, OverflowError) as error:
        raise BadMessage(f"a record's header cannot hold a value: {error}") from None
    if len(packed) > MAX_HEADER_BYTES:
        raise _header_too_large()
    header, schema, _ = _parse_header(packed, body_size)
    return header, schema, PREFIX_BYTES + (len(packed) + 7 & ~7) + body_size


def _header_too_large() -> BadMessage:
    return BadMessage(f"a record's header is over {MAX_HEADER_BYTES} bytes", "too_large")


def _parse_header(packed: Buffer, body_size: int) -> tuple[dict[str, Any], Schema, int]:
    """The header, its schema, and the bytes that the buffers take once inflated."""
    header = unpack(packed, "header", 2 * MAX_FIELDS)
    _check_header(header)
    schema = parse_schema(header["schema"])
    return header, schema, _check_buffers(header["buffers"], schema, header["length"], body_size)


def _check_header(header: Any) -> None:
    # This runs for every record on every hop, so the required keys are checked in line.
    try:
        writer, seq, created = header["writer"], header["seq"], header["created_ns"]
        name, actor, length = header["id"], header["actor_id"], header["length"]
        valid = (
            type(writer) is bytes and len(writer) == WRITER_BYTES,
            type(seq) is int and 0 < seq <= MAX_INTEGER,
            type(name) is str and 0 < len(name) <= MAX_NAME_CHARS,
            type(actor) is str and 0 < len(actor) <= MAX_NAME_CHARS,
            type(created) is int and 0 <= created <= MAX_INTEGER,
            type(length) is int and length >= 0,
            type(header["schema"]) is bytes,
            type(header["buffers"]) is list,
        )
    except KeyError as error:
        raise BadMessage(f"a record's header lacks {error}") from None
    except TypeError:
        raise BadMessage("a record's header is not a map") from None
    if False in valid:
        raise _invalid(header, _REQUIRED[valid.index(False)])
    if length > MAX_STEPS:
        raise BadMessage(f"a part has {length} steps; the limit is {MAX_STEPS}", "too_large")
    if len(header) > len(_REQUIRED):
        for key, value in header.items():
            if key in _OPTIONAL and not _OPTIONAL[key](value):
                raise _invalid(header, key)


def _invalid(header: dict[str, Any], key: str) -> BadMessage:
    return BadMessage(f"a record's header has an invalid {key}: {quoted(header[key])}")


def _check_buffers(entries: list[Any], schema: Schema, length: int, body_size: int) -> int:
    """Returns the bytes that the buffers take once inflated."""
    if len(entries) != len(schema.buffers):
        raise BadMessage(f"{len(entries)} buffers for a schema that needs {len(schema.buffers)}")
    raw_total = stored_total = 0
    for entry, (dtype, role) in zip(entries, schema.buffers):  # noqa: B905 (it costs a call)
        if type(entry) is not list or not 2 <= len(entry) <= MAX_BUFFER_ENTRY:
            raise BadMessage(f"invalid buffer {quoted(entry)}")
        for number in entry:
            if type(number) is not int or number < 0:
                raise BadMessage(f"invalid buffer {quoted(entry)}")
        stored, raw = entry[0], prod(entry[1:]) * dtype.itemsize
        raw_total += raw
        if raw_total > MAX_RAW_BYTES or (not raw and prod(filter(None, entry)) > _MAX_EMPTY_SPAN):
            raise BadMessage(f"a part declares more than {MAX_RAW_BYTES} bytes", "too_large")
        fits = len(entry) == 2 if role == "values" else entry[1] == (role == "final" or length)
        if not fits or not (stored == raw or 0 < stored < raw):
            raise BadMessage(f"buffer {quoted(entry)} does not fit a part of {length} steps")
        stored_total += stored + 7 & ~7
    if stored_total != body_size:
        raise BadMessage(f"buffers of {stored_total} bytes in a body of {body_size}")
    return raw_total
