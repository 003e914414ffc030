"""The envelope that every small file and every message of ours begins with.

    magic  |  version u32  |  xxh3-64 of the body  |  the body

Each format has a magic and a version of its own, and words its own errors. In a file the version
also seeds the checksum, so that a flipped bit is never taken for a later release. In a message it
does not, and a receiver treats a wrong version as something that may pass.
"""

import struct
from pathlib import Path
from typing import Any

import msgpack
from xxhash import xxh3_64, xxh3_64_intdigest

from collector.errors import DamagedData, NewerFormat
from collector.storage.filesystem import Buffer


class Envelope:
    """Writes and checks the envelope of one format's messages."""

    _checksum_covers_version = False

    def __init__(self, magic: bytes) -> None:
        self._magic = magic
        self._layout = struct.Struct(f"<{len(magic)}sIQ")
        self.size = self._layout.size  # where the body begins

    def prefix(self, version: int, *body: Buffer) -> bytes:
        """What goes before these pieces."""
        checksum = xxh3_64(seed=version if self._checksum_covers_version else 0)
        for piece in body:
            checksum.update(piece)
        return self._layout.pack(self._magic, version, checksum.intdigest())

    def check(self, data: memoryview) -> tuple[int | None, bool]:
        """The version, or None if this is another format; and whether the checksum matches."""
        if len(data) < self.size:
            return None, False
        magic, version, checksum = self._layout.unpack_from(data)
        if magic != self._magic:
            return None, False
        seed = version if self._checksum_covers_version else 0
        return version, xxh3_64_intdigest(data[self.size :], seed) == checksum


class FileEnvelope(Envelope):
    """That of a small file which is written whole, and whose body is a msgpack document."""

    _checksum_covers_version = True

    def pack(self, version: int, document: Any) -> bytes:
        body = msgpack.packb(document)
        return self.prefix(version, body) + body

    def unpack(self, known_version: int, path: Path, data: bytes) -> Any:
        """Raises `DamagedData` or `NewerFormat`."""
        version, is_intact = self.check(memoryview(data))
        if version is None or not is_intact:
            raise DamagedData(f"{path} is damaged: it does not match its checksum")
        if version > known_version:
            raise NewerFormat(path, version, known_version)
        try:
            return msgpack.unpackb(memoryview(data)[self.size :], strict_map_key=False)
        except (ValueError, TypeError, msgpack.UnpackException):
            raise DamagedData(f"{path} is damaged: it does not decode") from None
