"""The smaller forms of a piece, which is one part's bytes of one buffer.

A piece that is smaller than its shape is a zstd frame. In a block it may also be changed words:

    0  "RLCW"  |  4  the size of one step, u32  |  8  a zstd frame of `ChangedWords.to_bytes`
"""

import struct
import sys
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from collector.errors import BadMessage
from collector.limits import KIB
from collector.storage.filesystem import Buffer
from collector.trajectory import Array
from collector.wire import changed_words
from collector.wire.changed_words import ChangedWords

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MIN_BYTES = 64 * KIB  # below this, sending the bytes costs less than compressing them
_MIN_PIECE_BYTES = KIB  # likewise, for each of a buffer's many pieces
_PROBE_BYTES = 16 * KIB
_WORTHWHILE = 0.8  # floats and noise stay above this ratio, and are the slowest to compress
_MAGIC = b"RLCW"
_PREFIX = struct.Struct("<4sI")
_WINDOW_LOG = 23  # the 8 MiB that RFC 8878 asks of every decoder


class _Compressor(threading.local):
    def __init__(self) -> None:
        self._context = zstd.ZstdCompressor(level=1)

    def __call__(self, raw: Buffer) -> bytes:
        return self._context.compress(raw, zstd.ZstdCompressor.FLUSH_FRAME)


_compress = _Compressor()


def pack_piece(raw: Buffer, step_bytes: int) -> Buffer:
    """A piece for a block: changed words or zstd, if that pays, or else `raw` itself."""
    pack = packer_for(raw, step_bytes)
    return pack(raw) if pack else raw


def packer_for(raw: Buffer, step_bytes: int, pieces: int = 1) -> Callable[[Buffer], Buffer] | None:
    """Decides once, from a sample, for a buffer that has that many pieces end to end.

    None says to leave them all plain. The function gives a piece's smaller form, or the piece.
    Where steps differ in size, give `len(raw)` as `step_bytes`.
    """
    if len(raw) < max(MIN_BYTES, pieces * _MIN_PIECE_BYTES):
        return None
    if len(raw) > pieces * step_bytes and changed_words.may_pay(_steps(raw, step_bytes)):
        return partial(_changes_or_zstd, step_bytes=step_bytes)
    return _zstd if _sample_shrinks(raw, min(_PROBE_BYTES, len(raw) // pieces)) else None


def pack_changes(changes: ChangedWords) -> bytes:
    """A piece for a block. It is smaller than the steps, provided that the changes `are_few`."""
    return _PREFIX.pack(_MAGIC, changes.step_bytes) + _compress(changes.to_bytes())


def shrink(raw: Buffer) -> Buffer:
    """A zstd frame that is smaller than `raw`, or else `raw` itself."""
    return _zstd(raw) if _sample_shrinks(raw, _PROBE_BYTES) else raw


def _steps(raw: Buffer, step_bytes: int) -> Array:
    return np.frombuffer(raw, np.uint8).reshape(-1, step_bytes)


def _changes_or_zstd(raw: Buffer, step_bytes: int) -> Buffer:
    changes = changed_words.find(_steps(raw, step_bytes))
    return pack_changes(changes) if changes else shrink(raw)


def _sample_shrinks(raw: Buffer, size: int) -> bool:
    middle = len(raw) // 2
    probe = memoryview(raw)[middle : middle + size]
    return len(_compress(probe)) <= _WORTHWHILE * len(probe)


def _zstd(raw: Buffer) -> Buffer:
    packed = _compress(raw)
    return packed if len(packed) < len(raw) else raw


def is_changed_words(piece: Buffer, size: int) -> bool:
    """For a block's piece whose shape has `size` bytes."""
    return len(piece) < size and piece[: len(_MAGIC)] == _MAGIC


def without_changed_words(piece: Buffer, size: int) -> Buffer:
    """A block's piece in a form that version 1 has. Raises `BadMessage`."""
    return shrink(inflate(piece, size).data) if is_changed_words(piece, size) else piece


def inflate(piece: Buffer, size: int) -> Array:
    """Exactly `size` bytes, from a block's piece that is smaller. Raises `BadMessage`."""
    if not is_changed_words(piece, size):
        return inflate_zstd(piece, size)
    if len(piece) < _PREFIX.size:
        raise BadMessage(f"changed words of {len(piece)} bytes are shorter than their prefix")
    _, step_bytes = _PREFIX.unpack_from(piece)
    data = _inflate_up_to(memoryview(piece)[_PREFIX.size :], size)
    return changed_words.restore(changed_words.parse(data, step_bytes, size))


def _inflate_up_to(frame: Buffer, most: int) -> bytes:
    """Without pyarrow, since an actor does this for a collector that takes no blocks."""
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _WINDOW_LOG}
    decompressor = zstd.ZstdDecompressor(options=options)
    try:
        data = decompressor.decompress(frame, most + 1)
    except zstd.ZstdError as error:
        raise BadMessage(f"changed words have invalid zstd: {error}") from None
    if len(data) > most:
        raise BadMessage(f"changed words inflate to more than the {most} bytes of their steps")
    if not decompressor.eof or decompressor.unused_data:
        raise BadMessage("changed words do not end where their zstd frame does")
    return data


def inflate_zstd(packed: Buffer, size: int) -> Array:
    """Exactly `size` bytes. What the frame itself claims decides no allocation."""
    # Arrow's codec writes straight into one buffer, in a third of the time that `zstd` takes to
    # grow and join its own. An actor never calls this, so it never loads pyarrow.
    import pyarrow as pa

    try:
        raw = pa.decompress(packed, size, "zstd", memory_pool=pa.system_memory_pool())
    except (OSError, pa.ArrowInvalid) as error:
        raise BadMessage(
            f"a buffer does not inflate to its {size} bytes of zstd: {error}"
        ) from None
    return np.frombuffer(raw, np.uint8)
