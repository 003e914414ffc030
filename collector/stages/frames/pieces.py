"""Frames on their way into a cache, kept so that a killed build goes on where it stopped.

A piece is a .npy file, named for all that decides its content, beside a list with a checksum of
each frame. Neither is synced: after a crash, the frames that count are those that still match.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from collector.formats.npy import ArrayWriter, open_array
from collector.limits import MIB
from collector.trajectory import Array

_CHECKSUM_BYTES = 8
_COPY_BYTES = 8 * MIB


@dataclass(frozen=True)
class FrameFile:
    path: Path
    size: tuple[int, int]

    def recover(self) -> int:
        """Cut the piece back to the frames that are sound, and count them."""
        with open(self._checksums, "a+b") as checksums:
            self._writer().finish(checksums.tell() // _CHECKSUM_BYTES)
            checksums.seek(0)
            sound = 0
            for frame in open_array(self.path):
                if xxhash.xxh3_64_digest(frame.data) != checksums.read(_CHECKSUM_BYTES):
                    break
                sound += 1
            checksums.truncate(sound * _CHECKSUM_BYTES)
        self._writer().finish(sound)
        return sound

    def extend(self, frames: Iterable[Array]) -> None:
        """Add to a recovered piece. The last frame counts only if `frames` ends without error."""
        with closing(self._writer()) as writer, open(self._checksums, "ab", buffering=0) as listed:
            writer.rows = listed.tell() // _CHECKSUM_BYTES
            checksum = b""
            for frame in map(np.ascontiguousarray, frames):
                listed.write(checksum)
                writer.append(frame[None])
                checksum = xxhash.xxh3_64_digest(frame.data)
            writer.finish()
            listed.write(checksum)

    def discard(self) -> None:
        self._checksums.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    @property
    def _checksums(self) -> Path:
        return self.path.with_suffix(".sums")

    def _writer(self) -> ArrayWriter:
        return ArrayWriter(self.path, np.uint8, (3, *self.size), resume=True)


def join(pieces: Sequence[FrameFile], target: Path) -> int:
    """Move all frames into one array, and count them. Pieces go as it grows, to spare the disk."""
    first, *others = pieces
    with closing(first._writer()) as writer:
        writer.rows = len(open_array(first.path))
        step = max(1, _COPY_BYTES // int(np.prod(writer.row_shape)))
        for piece in others:
            frames = open_array(piece.path)
            for start in range(0, len(frames), step):
                writer.append(frames[start : start + step])
            piece.discard()
        writer.finish()
    first.path.replace(target)
    return writer.rows
