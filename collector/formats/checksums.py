"""The checksums that a data file carries, since neither Arrow nor CSV has any of its own.

    (size u64, xxh3-64 u64) for each range | "RLSL", version u32, ranges u64 | xxh3-64 u64 | footer

The byte ranges follow one another, and are all of the file before this table. The last checksum
covers the table and the format's own footer. So every byte is covered, and one range can be checked
without reading the others.
"""

import struct
from collections.abc import Iterable

from xxhash import xxh3_64, xxh3_64_intdigest

from collector.errors import DamagedData, NewerFormat
from collector.formats.base import ByteRange, ReadAt
from collector.formats.rows import LATEST_VERSION
from collector.limits import MIB
from collector.storage.filesystem import Buffer

MAX_BYTES = 256 * MIB

_MAGIC = b"RLSL"
_PAIR = struct.Struct("<QQ")
_SUMMARY = struct.Struct("<4sIQ")
_CHECKSUM = struct.Struct("<Q")


class ChecksumTable:
    """Collects the checksums of a file while it is written."""

    def __init__(self) -> None:
        self._pairs = bytearray()

    def add(self, pieces: Iterable[Buffer]) -> None:
        """Note the file's next byte range."""
        checksum, size = xxh3_64(), 0
        for piece in pieces:
            checksum.update(piece)
            size += len(piece)
        self._pairs += _PAIR.pack(size, checksum.intdigest())

    def pack(self, footer: bytes, version: int) -> bytes:
        table = bytes(self._pairs) + _SUMMARY.pack(_MAGIC, version, len(self._pairs) // _PAIR.size)
        return table + _CHECKSUM.pack(xxh3_64_intdigest(table + footer)) + footer


def read_before(read: ReadAt, end: int, size: int) -> bytes:
    if size > min(end, MAX_BYTES):
        raise DamagedData("it is cut short, or its end is overwritten")
    return read(end - size, size)


def read_checksums(read: ReadAt, end: int, footer_size: int) -> tuple[list[ByteRange], bytes, int]:
    """The byte ranges, the footer that ends at `end`, and the offset of the table."""
    footer = read_before(read, end, footer_size)
    (checksum,) = _CHECKSUM.unpack(read_before(read, end - footer_size, _CHECKSUM.size))
    end -= footer_size + _CHECKSUM.size
    magic, version, count = _SUMMARY.unpack(read_before(read, end, _SUMMARY.size))
    if magic != _MAGIC:
        raise DamagedData("it has no checksums, so another program may have written it")
    table = read_before(read, end, count * _PAIR.size + _SUMMARY.size)
    if xxh3_64_intdigest(table + footer) != checksum:
        raise DamagedData("its end does not match its checksum")
    if version > LATEST_VERSION:
        raise NewerFormat("the file", version, LATEST_VERSION)
    ranges, offset = [], 0
    for size, digest in _PAIR.iter_unpack(table[: -_SUMMARY.size]):
        ranges.append((offset, size, digest))
        offset += size
    return ranges, footer, end - len(table)


def check_size(ranges: list[ByteRange], size: int) -> None:
    if sum(byte_range[1] for byte_range in ranges) != size:
        raise DamagedData("it is not of the size that was written")


def read_checked(read: ReadAt, byte_range: ByteRange) -> bytes:
    offset, size, checksum = byte_range
    data = read(offset, size)
    if xxh3_64_intdigest(data) != checksum:
        raise DamagedData(f"bytes {offset} to {offset + size} do not match their checksum")
    return data
