"""The layout of one file of the log, and the scan that reads it back.

    header   "RLSPOOL\\0"  version u32  check u32
    entry    "RLSE"  size u32  serial u48  parts - 1 u16  arrived f64  route u64  check u64,
             and then the record, of `size` bytes
    mark     an entry of size 0, written after each sync

An entry's check is seeded with its place, so bytes that merely look like an entry (inside a
payload, say) never pass for one. The record carries its own checksum.

A mark proves that all before it was synced. So a flaw before the last mark is damage: it costs
that record with all its parts, and the scan goes on. A flaw after it is a torn write, and all from
there on is cut, even whole records: keeping 6 without 5 would put the resent 5 out of order.
"""

import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from collector.errors import BadMessage, NewerFormat
from collector.wire.record import WireRecord, parse

VERSION = 2  # version 1 holds no blocks, and is otherwise the same
_MAGIC, _ENTRY_MAGIC = b"RLSPOOL\0", b"RLSE"
_HEADER = struct.Struct("<8sII")
_FIELDS = struct.Struct("<4sIQdQ")
_SERIAL_BITS = 48
_NAME = re.compile(r"(\d{12})\.segment", re.ASCII)

HEADER_BYTES = _HEADER.size
ENTRY_BYTES = _FIELDS.size + 8


def file_name(number: int) -> str:
    return f"{number:012}.segment"


def number_of(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def header(version: int = VERSION) -> bytes:
    return _HEADER.pack(_MAGIC, version, xxh3_64_intdigest(_MAGIC, version) & 0xFFFFFFFF)


def entry(
    number: int, offset: int, size: int, serial: int, arrived: float, route: int, parts: int = 1
) -> bytes:
    fields = _FIELDS.pack(_ENTRY_MAGIC, size, serial | parts - 1 << _SERIAL_BITS, arrived, route)
    return fields + _check(fields, number, offset)


def mark(number: int, offset: int) -> bytes:
    return entry(number, offset, 0, 0, 0.0, 0)


def _check(fields: bytes, number: int, offset: int) -> bytes:
    return xxh3_64_intdigest(fields, number << 32 ^ offset).to_bytes(8, "little")


class Found(NamedTuple):
    offset: int  # of the record
    serial: int
    arrived: float
    route: int
    record: WireRecord


class Flaw(NamedTuple):
    start: int
    end: int
    parts: int = 1  # as far as the entry before the record can still tell

    @property
    def lost_parts(self) -> int:
        """0 if it is no longer than the header or a mark."""
        return self.parts if self.end - self.start > HEADER_BYTES + ENTRY_BYTES else 0


@dataclass
class Scan:
    found: list[Found] = field(default_factory=list)
    damage: list[Flaw] = field(default_factory=list)
    proven: int = 0  # the end of the last mark
    end: int = 0  # of all that can be kept; the rest is torn
    torn: bool = False
    cut_short: bool = False  # the torn part is just a write that has not finished


def scan(number: int, data: bytes) -> Scan:
    """Always ends, whatever the bytes. Raises only `NewerFormat`."""
    result = Scan(end=len(data))
    flaws = [] if _has_header(number, data) else [Flaw(0, min(HEADER_BYTES, len(data)))]
    unfinished = 0 if len(data) < HEADER_BYTES else None
    view = memoryview(data)
    offset = HEADER_BYTES
    while offset < len(data):
        if not _is_entry(number, data, offset):
            start, offset = offset, _next_entry(number, data, offset)
            flaws.append(Flaw(start, offset))
            unfinished = start if len(data) - start < ENTRY_BYTES else unfinished
            continue
        _, size, numbers, arrived, route = _FIELDS.unpack_from(data, offset)
        further_parts, serial = divmod(numbers, 1 << _SERIAL_BITS)
        start, offset = offset, offset + ENTRY_BYTES + size
        if size == 0:
            result.proven = offset
            continue
        if offset > len(data):
            flaws.append(Flaw(start, len(data)))
            unfinished = start
            break
        try:
            record = parse(view[start + ENTRY_BYTES : offset])
            result.found.append(Found(start + ENTRY_BYTES, serial, arrived, route, record))
        except BadMessage:
            flaws.append(Flaw(start, offset, 1 + further_parts))
    result.damage = [flaw for flaw in flaws if flaw.start < result.proven]
    if len(result.damage) < len(flaws):
        result.torn, result.end = True, flaws[len(result.damage)].start
        result.found = [found for found in result.found if found.offset < result.end]
        result.cut_short = result.end == unfinished
    return result


def _has_header(number: int, data: bytes) -> bool:
    if len(data) < HEADER_BYTES:
        return False
    version = _HEADER.unpack_from(data)[1]
    sound = data[:HEADER_BYTES] == header(version)
    if sound and version > VERSION:
        raise NewerFormat(f"spool segment {file_name(number)}", version, VERSION)
    return sound


def _is_entry(number: int, data: bytes, offset: int) -> bool:
    fields = data[offset : offset + _FIELDS.size]
    return data[offset + _FIELDS.size : offset + ENTRY_BYTES] == _check(fields, number, offset)


def _next_entry(number: int, data: bytes, offset: int) -> int:
    while (offset := data.find(_ENTRY_MAGIC, offset + 1)) >= 0:
        if _is_entry(number, data, offset):
            return offset
    return len(data)
