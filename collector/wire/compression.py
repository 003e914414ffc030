"""zstd for the buffers that gain from it."""

import threading

import numpy as np
import zstandard

from collector.errors import BadMessage
from collector.filesystem import Buffer
from collector.limits import KIB, MIB
from collector.trajectory import Array

MIN_BYTES = 64 * KIB  # below this, sending the bytes costs less than compressing them
_PROBE_BYTES = 16 * KIB
_WORTHWHILE = 0.8  # floats and noise stay above this ratio, and are the slowest to compress
_MAX_WINDOW_BYTES = 128 * MIB


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)


_contexts = _Contexts()


def shrink(raw: Buffer) -> Buffer:
    """A zstd frame that is smaller than `raw`, or else `raw` itself."""
    compress = _contexts.compressor.compress
    middle = len(raw) // 2
    probe = memoryview(raw)[middle : middle + _PROBE_BYTES]
    if len(compress(probe)) > _WORTHWHILE * len(probe):
        return raw
    packed = compress(raw)
    return packed if len(packed) < len(raw) else raw


def inflate(packed: Buffer, size: int) -> Array:
    """Exactly `size` bytes. What the frame itself claims decides no allocation."""
    raw = np.empty(size, np.uint8)
    try:
        with _contexts.decompressor.stream_reader(packed) as reader:
            exact = reader.readinto(raw.data) == size and not reader.read(1)
    except zstandard.ZstdError as error:
        raise BadMessage(f"a buffer is not valid zstd: {error}") from None
    if not exact:
        raise BadMessage(f"a buffer does not inflate to the {size} bytes that it declares")
    return raw
