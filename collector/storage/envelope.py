"""A small file that is written whole: magic (8 bytes), version u32, xxh3-64, a msgpack document."""

import struct
from pathlib import Path
from typing import Any

import msgpack
from xxhash import xxh3_64_intdigest

from collector.errors import DamagedData, NewerFormat

_PREFIX = struct.Struct("<8sIQ")


def seal(magic: bytes, version: int, document: Any) -> bytes:
    body = msgpack.packb(document)
    return _PREFIX.pack(magic, version, xxh3_64_intdigest(body, version)) + body


def unseal(magic: bytes, known: int, path: Path, data: bytes) -> Any:
    """The checksum covers the version, so that damage is never taken for a newer format."""
    if len(data) >= _PREFIX.size:
        found, version, checksum = _PREFIX.unpack_from(data)
        body = memoryview(data)[_PREFIX.size :]
        if found == magic and xxh3_64_intdigest(body, version) == checksum:
            if version > known:
                raise NewerFormat(path, version, known)
            try:
                return msgpack.unpackb(body, strict_map_key=True)
            except (ValueError, TypeError, msgpack.UnpackException):
                pass
    raise DamagedData(f"{path} is damaged")
