"""zstd for the buffers that gain from it."""

import sys
import threading

import numpy as np

from collector.errors import BadMessage
from collector.limits import KIB
from collector.storage.filesystem import Buffer
from collector.trajectory import Array

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MIN_BYTES = 64 * KIB  # below this, sending the bytes costs less than compressing them
_PROBE_BYTES = 16 * KIB
_WORTHWHILE = 0.8  # floats and noise stay above this ratio, and are the slowest to compress


class _Compressor(threading.local):
    def __init__(self) -> None:
        self._context = zstd.ZstdCompressor(level=1)

    def __call__(self, raw: Buffer) -> bytes:
        return self._context.compress(raw, zstd.ZstdCompressor.FLUSH_FRAME)


_compress = _Compressor()


def shrink(raw: Buffer) -> Buffer:
    """A zstd frame that is smaller than `raw`, or else `raw` itself."""
    middle = len(raw) // 2
    probe = memoryview(raw)[middle : middle + _PROBE_BYTES]
    if len(_compress(probe)) > _WORTHWHILE * len(probe):
        return raw
    packed = _compress(raw)
    return packed if len(packed) < len(raw) else raw


def inflate(packed: Buffer, size: int) -> Array:
    """Exactly `size` bytes. What the frame itself claims decides no allocation."""
    # Arrow's codec writes straight into one buffer, in a third of the time that `zstd` takes to
    # grow and join its own. An actor never inflates, so it never loads pyarrow.
    import pyarrow as pa

    try:
        raw = pa.decompress(packed, size, "zstd", memory_pool=pa.system_memory_pool())
    except (OSError, pa.ArrowInvalid) as error:
        raise BadMessage(
            f"a buffer does not inflate to its {size} bytes of zstd: {error}"
        ) from None
    return np.frombuffer(raw, np.uint8)
