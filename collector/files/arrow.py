"""The Arrow IPC file, with checksums where other readers do not look.

    "ARROW1" schema | batch | batch ... | end of stream | seal | footer, its size, "ARROW1"

    seal:  (size u64, xxh3-64 u64) for the schema and for each batch,
           "RLSL", version u32, the number of those pairs u64, xxh3-64 u64

Arrow has no checksum of its own. Its readers find the batches through the footer, or stop at the
end of the stream, so none meets the seal. The last checksum covers all after the last batch.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64, xxh3_64_intdigest

from collector.errors import DamagedData, NewerFormat
from collector.files.base import Block, Head, ReadAt
from collector.files.layout import Row
from collector.files.table import Rows, layout_in, to_batch
from collector.filesystem import Buffer
from collector.limits import KIB, MIB
from collector.trajectory import Ragged

VERSION = 1
COMPRESSIONS = ("auto", "zstd", "lz4", "none")

_MAGIC = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SEAL_MAGIC = b"RLSL"
_PAIR = struct.Struct("<QQ")
_SEAL = struct.Struct("<4sIQ")
_CHECKSUM = struct.Struct("<Q")
_FILE_END = struct.Struct("<I6s")
_MAX_TAIL_BYTES = 512 * MIB
_PROBE_BYTES = 32 * KIB
_WORTHWHILE = 0.5  # images are far below; floats and token ids are above, and slow to compress


class _Capture:
    """The file that pyarrow writes to. It keeps pyarrow's own buffers, and copies nothing."""

    closed = False

    def __init__(self) -> None:
        self.pieces: list[Buffer] = []

    def write(self, data: bytes | pa.Buffer) -> None:
        self.pieces.append(memoryview(data).cast("B") if len(data) else b"")

    def take(self) -> list[Buffer]:
        pieces, self.pieces = self.pieces, []
        return pieces


def _compresses(row: Row) -> bool:
    """Judges a part by a sample of its largest field."""
    arrays = [c.values if isinstance(c, Ragged) else c for c in row.columns]
    largest = max(arrays, key=lambda array: array.nbytes, default=np.zeros(0))
    if largest.nbytes < 2 * KIB:
        return False
    count = _PROBE_BYTES // largest.itemsize
    start = max(0, (largest.size - count) // 2)
    sample = largest.flat[start : start + count].tobytes()
    return len(pa.Codec("zstd", 1).compress(sample)) < _WORTHWHILE * len(sample)


class ArrowEncoder:
    def __init__(self, compression: str) -> None:
        self._compression = compression
        self._capture = _Capture()
        self._writer: pa.RecordBatchFileWriter = None
        self._pairs = bytearray()

    def encode(self, rows: Sequence[Row]) -> list[Buffer]:
        batch = to_batch(rows)
        if self._writer is not None:
            self._writer.write_batch(batch)
            return self._block(self._capture.take())
        options = pa.ipc.IpcWriteOptions(
            compression=self._codec(rows), use_threads=False, allow_64bit=True
        )
        self._writer = pa.ipc.new_file(self._capture, batch.schema, options=options)
        self._writer.write_batch(batch)
        # pyarrow writes the schema with the first batch: a marker, a size, and that many bytes.
        pieces = self._capture.take()
        lead = b"".join(piece[:16] for piece in pieces[:16])
        size = 16 + int.from_bytes(lead[12:16], "little")
        cut = list(accumulate(map(len, pieces))).index(size) + 1
        return self._block(pieces[:cut]) + self._block(pieces[cut:])

    def _codec(self, rows: Sequence[Row]) -> pa.Codec | None:
        name = self._compression
        if name == "auto":
            name = "zstd" if _compresses(max(rows, key=lambda row: row.size)) else "none"
        return None if name == "none" else pa.Codec(name, 1)

    def _block(self, pieces: list[Buffer]) -> list[Buffer]:
        checksum = xxh3_64()
        for piece in pieces:
            checksum.update(piece)
        self._pairs += _PAIR.pack(sum(map(len, pieces)), checksum.intdigest())
        return pieces

    def finish(self) -> list[Buffer]:
        self._writer.close()
        footer = b"".join(self._capture.take()).removeprefix(_END_OF_STREAM)
        count = len(self._pairs) // _PAIR.size
        seal = _END_OF_STREAM + self._pairs + _SEAL.pack(_SEAL_MAGIC, VERSION, count)
        return [seal, _CHECKSUM.pack(xxh3_64_intdigest(seal + footer)), footer]


def _read_seal(read: ReadAt, size: int) -> list[Block]:
    def before(end: int, count: int) -> bytes:
        if count > min(end, _MAX_TAIL_BYTES):
            raise DamagedData("it is cut short, or its footer is broken")
        return read(end - count, count)

    footer_size, magic = _FILE_END.unpack(before(size, _FILE_END.size))
    if not _MAGIC.startswith(magic):
        raise DamagedData("it does not end as an Arrow file does")
    footer = before(size, footer_size + _FILE_END.size)
    (checksum,) = _CHECKSUM.unpack(before(size - len(footer), _CHECKSUM.size))
    seal_end = size - len(footer) - _CHECKSUM.size
    magic, version, count = _SEAL.unpack(before(seal_end, _SEAL.size))
    if magic != _SEAL_MAGIC:
        raise DamagedData("it has no checksums, so another program may have written it")
    seal = before(seal_end, len(_END_OF_STREAM) + count * _PAIR.size + _SEAL.size)
    if xxh3_64_intdigest(seal + footer) != checksum:
        raise DamagedData("its footer does not match its checksum")
    if version > VERSION:
        raise NewerFormat("this Arrow file", version, VERSION)
    blocks, offset = [], 0
    for length, digest in _PAIR.iter_unpack(seal[len(_END_OF_STREAM) : -_SEAL.size]):
        blocks.append((offset, length, digest))
        offset += length
    if offset != seal_end - len(seal):
        raise DamagedData("it is not of the size that was written")
    return blocks


class ArrowDecoder:
    left_out: Sequence[str] = ()

    def __init__(self, read: ReadAt, size: int) -> None:
        self._read = read
        first, *self._blocks = _read_seal(read, size)
        self._lead = self._checked(first)[len(_MAGIC) :]
        self._schema = pa.ipc.read_schema(pa.py_buffer(self._lead))
        self.layout = layout_in(self._schema)

    def _checked(self, block: Block) -> bytes:
        offset, size, checksum = block
        data = self._read(offset, size)
        if xxh3_64_intdigest(data) != checksum:
            raise DamagedData(f"bytes {offset} to {offset + size} do not match their checksum")
        return data

    def scan(self) -> Iterator[tuple[Block, list[Head]]]:
        wanted = [self._schema.names.index(name) for name in Head._fields]
        options = pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
        for block in self._blocks:
            stream = pa.ipc.open_stream(self._lead + self._checked(block), options=options)
            batch = stream.read_next_batch()
            batch.validate(full=True)
            yield block, list(map(Head, *(batch[name].to_pylist() for name in Head._fields)))

    def load(self, block: Block) -> Rows:
        # Not `read_record_batch`: it would start threads, which a forked loader cannot use.
        options = pa.ipc.IpcReadOptions(use_threads=False)
        stream = pa.ipc.open_stream(self._lead + self._checked(block), options=options)
        batch = stream.read_next_batch()
        batch.validate(full=True)
        return Rows(batch)
