"""A record: parts of episodes as self-contained bytes. `proto/README.md` is the specification.

    0  "RLTR"  version u16  zero u16  |  8  xxh3-64 of all that follows  |  16  header size u32,
    body size u32  |  24  msgpack header  |  the buffers; each, like the header, padded to 8 bytes

A *plain* record, version 1, is one part. A *block*, version 2, is one or more (`block.py`).

The sender makes these bytes, and the spool and every transport pass them on untouched. `parse`
checks all that can be checked without looking inside a buffer; `codec` looks inside.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import msgpack

from collector.display import quoted
from collector.errors import BadMessage
from collector.limits import (
    MAX_BLOCK_PARTS,
    MAX_FIELDS,
    MAX_HEADER_BYTES,
    MAX_INTEGER,
    MAX_NAME_CHARS,
    MAX_RAW_BYTES,
    MAX_STEPS,
    MIB,
)
from collector.storage.envelope import Envelope
from collector.storage.filesystem import Buffer
from collector.trajectory.labels import LABELS, LAST_VERSION, Label
from collector.wire.block import Block
from collector.wire.block_header import (
    DEFAULTS,
    OF_THE_BLOCK,
    WRITER_BYTES,
    PerPart,
    check_block_header,
    shortest,
    total,
    written,
)
from collector.wire.metadata import parse_metadata
from collector.wire.schema import (
    MAX_BUFFER_ENTRY,
    MAX_EMPTY_SPAN,
    Schema,
    is_name,
    parse_schema,
    plain_schema,
    unpack,
)

PLAIN_VERSION, BLOCK_VERSION = 1, 2
VERSION = BLOCK_VERSION  # the latest
ENVELOPE = Envelope(b"RLTR")
SIZES = struct.Struct("<II")  # of the header and the body; they follow the envelope
PREFIX_BYTES = ENVELOPE.size + SIZES.size
PADDING = [bytes(-size % 8) for size in range(8)]  # by size modulo 8
_LONG_COPY_BYTES = 4 * MIB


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
    LAST_VERSION.name: _check_for(LAST_VERSION),
    "full_schema": lambda value: type(value) is bytes,
    "metadata": lambda value: type(value) is bytes and parse_metadata(value) is not None,
}


@dataclass(slots=True, eq=False)
class WireRecord:
    """Checked bytes, with their header at hand."""

    data: Buffer
    writer: bytes
    seq: int  # of its first part
    actor_id: str
    header: dict[str, Any]
    schema: Schema
    body_start: int
    raw_bytes: int  # of its buffers, once inflated
    count: int = 1  # its parts
    block: Block | None = None  # None in a plain record

    @property
    def version(self) -> int:
        return PLAIN_VERSION if self.block is None else BLOCK_VERSION

    @property
    def is_mark(self) -> bool:
        """Whether it marks the end of a rollout, and so is no part of an episode."""
        return self.block is not None and "rollout" in self.header

    @property
    def is_annotation(self) -> bool:
        """Whether its parts are annotations, each with its values in the place of metadata."""
        return self.block is not None and "annotation" in self.header

    @property
    def has_episodes(self) -> bool:
        """Whether its parts are parts of episodes. No other kind has a form in version 1."""
        return self.block is None or not ("rollout" in self.header or "annotation" in self.header)

    @property
    def id(self) -> str:
        """Of its first part, as is `part`."""
        return str(self.value("id"))

    @property
    def part(self) -> int:
        return int(self.value("part"))

    @property
    def seqs(self) -> Sequence[int]:
        seq = self.header["seq"]
        return seq if type(seq) is list else range(seq, seq + self.count)

    @property
    def steps(self) -> int:
        return total(self.header["length"], self.count)

    @property
    def endings(self) -> int:
        """How many of its parts are the last of their episode."""
        last = self.header.get("last", True)
        return self.count - (last.count(False) if type(last) is list else self.count * (not last))

    def value(self, key: str, place: int = 0) -> Any:
        """What one part has for a key of the header, other than `seq`."""
        value = self.header.get(key)
        if self.block is not None and type(value) is list:
            value = value[place]
        return DEFAULTS.get(key) if value is None else value

    def values(self, key: str) -> list[Any]:
        """What each part has for a key of the header."""
        return [self.value(key)] if self.block is None else self.block.values(key)


class PackedBuffer(NamedTuple):
    """One buffer on its way into a block."""

    pieces: Sequence[Buffer]  # end to end, however they are divided here
    sizes: Sequence[PerPart]  # a step's shape; or, for the values of a ragged field, their number
    stored: list[int] | None = None  # the bytes of each part's piece, unless all are plain


def assemble(header: dict[str, Any], body: Sequence[Buffer], version: int = PLAIN_VERSION) -> bytes:
    """A record from its header and its body's pieces, which are already padded."""
    packed = msgpack.packb(header)
    head = SIZES.pack(len(packed), sum(map(len, body))) + packed + PADDING[len(packed) & 7]
    return join_bytes(ENVELOPE.prefix(version, head, *body), head, *body)


def join_bytes(first: bytes, *rest: Buffer) -> bytes:
    """The bytes of a record or a frame.

    From 1 MiB on, a join of plain `bytes` lets go of the GIL, and getting it back from a busy actor
    takes 5 ms. That pays only for a much longer copy, and one view among the pieces prevents it.
    """
    is_long = sum(map(len, rest)) > _LONG_COPY_BYTES
    return b"".join((first if is_long else memoryview(first), *rest))


def assemble_block(header: dict[str, Any], buffers: Sequence[PackedBuffer]) -> bytes:
    """A block from its buffers, and the other keys of its header as they are in memory."""
    header = {k: v if k in OF_THE_BLOCK else written(k, v) for k, v in header.items()}
    header["buffers"] = [[each.stored, *map(shortest, each.sizes)] for each in buffers]
    body: list[Buffer] = []
    for each in buffers:
        body += (*each.pieces, PADDING[sum(map(len, each.pieces)) & 7])
    return assemble(header, body, BLOCK_VERSION)


def version_of(record: Buffer) -> int:
    """Of a record that was made here, or has been parsed."""
    return record[4]


def has_legal_header_size(record: Buffer) -> bool:
    return bool(SIZES.unpack_from(record, ENVELOPE.size)[0] <= MAX_HEADER_BYTES)


def parse(data: Buffer, *, is_ours: bool = False) -> WireRecord:
    """Check a record's checksum, header and declared sizes. Raises `BadMessage`.

    A subset of a block `is_ours`. Its header may come out a little longer than the limit, which is
    then for its receiver to refuse.
    """
    size = len(data)
    if size < PREFIX_BYTES:
        raise BadMessage(f"a record of {size} bytes is shorter than its prefix")
    view = memoryview(data)
    version, is_intact = ENVELOPE.check(view)
    if version is None:
        raise BadMessage("a record does not start with RLTR", "corrupt")
    if not 0 < version <= VERSION:
        reason = f"a record has format version {version}, and this release reads up to {VERSION}"
        raise BadMessage(reason, "version")
    if not is_intact:
        raise BadMessage("a record does not match its checksum", "corrupt")
    header_size, body_size = SIZES.unpack_from(view, ENVELOPE.size)
    if header_size > MAX_HEADER_BYTES and not is_ours:
        raise _header_too_large()
    body_start = PREFIX_BYTES + (header_size + 7 & ~7)
    if body_start + body_size != size:
        raise BadMessage(f"a record of {size} bytes declares {body_start + body_size}")
    packed = view[PREFIX_BYTES : PREFIX_BYTES + header_size]
    if version == BLOCK_VERSION:
        return _parse_block(data, packed, body_start)
    header, schema, raw = _parse_header(packed, body_size)
    return WireRecord(
        data, header["writer"], header["seq"], header["actor_id"], header, schema, body_start, raw
    )


def _parse_block(data: Buffer, packed: Buffer, body_start: int) -> WireRecord:
    header = unpack(packed, "header", MAX_BLOCK_PARTS)
    check_block_header(header)
    block = Block(header, parse_schema(header["schema"]), memoryview(data)[body_start:])
    seq = header["seq"]
    return WireRecord(
        data,
        header["writer"],
        seq[0] if type(seq) is list else seq,
        header["actor_id"],
        header,
        block.schema,
        body_start,
        block.raw_bytes,
        block.count,
        block,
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
    schema = plain_schema(header)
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
        if raw_total > MAX_RAW_BYTES or (not raw and prod(filter(None, entry)) > MAX_EMPTY_SPAN):
            raise BadMessage(f"a part declares more than {MAX_RAW_BYTES} bytes", "too_large")
        fits = len(entry) == 2 if role == "values" else entry[1] == (role == "final" or length)
        if not fits or not (stored == raw or 0 < stored < raw):
            raise BadMessage(f"buffer {quoted(entry)} does not fit a part of {length} steps")
        stored_total += stored + 7 & ~7
    if stored_total != body_size:
        raise BadMessage(f"buffers of {stored_total} bytes in a body of {body_size}")
    return raw_total
