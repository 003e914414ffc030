"""The checksums that a data file carries, since neither Arrow nor CSV has any of its own.

    (size u64, xxh3-64 u64) for each block | "RLSL", version u32, blocks u64 | xxh3-64 u64 | footer

The blocks are all of the file before the seal. The last checksum covers the seal and the format's
own footer, so every byte is covered, and one block can be checked without reading the others.
"""

import struct
from collections.abc import Iterable

from xxhash import xxh3_64, xxh3_64_intdigest

from collector.errors import DamagedData, NewerFormat
from collector.formats.base import Block, ReadAt
from collector.limits import MIB
from collector.storage.filesystem import Buffer

VERSION = 1
MAX_BYTES = 256 * MIB

_MAGIC = b"RLSL"
_PAIR = struct.Struct("<QQ")
_SUMMARY = struct.Struct("<4sIQ")
_CHECKSUM = struct.Struct("<Q")


class Seal:
    def __init__(self) -> None:
        self._pairs = bytearray()

    def add(self, pieces: Iterable[Buffer]) -> None:
        """Note the file's next block."""
        checksum, size = xxh3_64(), 0
        for piece in pieces:
            checksum.update(piece)
            size += len(piece)
        self._pairs += _PAIR.pack(size, checksum.intdigest())

    def pack(self, footer: bytes) -> bytes:
        seal = bytes(self._pairs) + _SUMMARY.pack(_MAGIC, VERSION, len(self._pairs) // _PAIR.size)
        return seal + _CHECKSUM.pack(xxh3_64_intdigest(seal + footer)) + footer


def read_before(read: ReadAt, end: int, size: int) -> bytes:
    if size > min(end, MAX_BYTES):
        raise DamagedData("it is cut short, or its end is overwritten")
    return read(end - size, size)


def unseal(read: ReadAt, end: int, footer_size: int) -> tuple[list[Block], bytes, int]:
    """The blocks and the footer of a seal that ends at `end`, and where it starts."""
    footer = read_before(read, end, footer_size)
    (checksum,) = _CHECKSUM.unpack(read_before(read, end - footer_size, _CHECKSUM.size))
    end -= footer_size + _CHECKSUM.size
    magic, version, count = _SUMMARY.unpack(read_before(read, end, _SUMMARY.size))
    if magic != _MAGIC:
        raise DamagedData("it has no checksums, so another program may have written it")
    seal = read_before(read, end, count * _PAIR.size + _SUMMARY.size)
    if xxh3_64_intdigest(seal + footer) != checksum:
        raise DamagedData("its end does not match its checksum")
    if version > VERSION:
        raise NewerFormat("the file", version, VERSION)
    blocks, offset = [], 0
    for size, digest in _PAIR.iter_unpack(seal[: -_SUMMARY.size]):
        blocks.append((offset, size, digest))
        offset += size
    return blocks, footer, end - len(seal)


def check_size(blocks: list[Block], size: int) -> None:
    if sum(block[1] for block in blocks) != size:
        raise DamagedData("it is not of the size that was written")


def read_block(read: ReadAt, block: Block) -> bytes:
    offset, size, checksum = block
    data = read(offset, size)
    if xxh3_64_intdigest(data) != checksum:
        raise DamagedData(f"bytes {offset} to {offset + size} do not match their checksum")
    return data
