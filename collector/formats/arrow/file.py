"""The Arrow IPC file, with our checksums where other readers do not look.

    "ARROW1" schema | batch | batch ... | end of stream | checksums | footer, its size, "ARROW1"

Other readers find the batches through the footer, or stop at the end of the stream.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from collector.display import quoted
from collector.errors import DamagedData, UsageError
from collector.formats.arrow.parts import TableParts
from collector.formats.arrow.table import file_schema_in, to_batch
from collector.formats.base import ByteRange, Head, ReadAt
from collector.formats.block_rows import BlockRows
from collector.formats.checksums import (
    ChecksumTable,
    check_size,
    read_before,
    read_checked,
    read_checksums,
)
from collector.formats.rows import FileRow, FileSchema
from collector.limits import KIB
from collector.storage.filesystem import Buffer
from collector.trajectory.labels import ATTRIBUTES
from collector.trajectory.ragged import stored_values

COMPRESSIONS = ("auto", "zstd", "lz4", "none")

_MAGIC = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_FILE_END = struct.Struct("<I6s")
_PROBE_BYTES = 32 * KIB
_WORTHWHILE = 0.5  # images are far below; floats and token ids are above, and slow to compress
_as_head = partial(tuple.__new__, Head)  # with no Python call for each part


class ArrowFormat:
    """Parts share a file if they have the same `FileSchema`. Every field is kept."""

    kind = "arrow"
    takes_block_rows = True

    def __init__(self, compression: str = "auto") -> None:
        if compression not in COMPRESSIONS:
            known = ", ".join(COMPRESSIONS)
            raise UsageError(f"compression is one of {known}, and not {quoted(compression)}")
        self._compression = compression

    def partition(self, row: FileRow) -> FileSchema:
        return row.file_schema

    def encoder(self, partition: FileSchema) -> "ArrowEncoder":
        return ArrowEncoder(self._compression, partition.version)


class _Capture:
    """The file that pyarrow writes to. It keeps pyarrow's own buffers, and copies nothing."""

    closed = False

    def __init__(self) -> None:
        self._pieces: list[Buffer] = []

    def write(self, data: bytes | pa.Buffer) -> None:
        if len(data):
            self._pieces.append(memoryview(data).cast("B"))

    def take(self) -> list[Buffer]:
        pieces, self._pieces = self._pieces, []
        return pieces


def _compresses(row: FileRow | BlockRows) -> bool:
    """Judges parts by a sample of their largest field."""
    if isinstance(row, FileRow):
        arrays, parts = list(map(stored_values, row.columns)), 1
    else:
        arrays = [np.frombuffer(b"".join(c.pieces), c.dtype) for c in row.columns]
        parts = len(row.arrivals)
    largest = max(arrays, key=lambda array: array.nbytes, default=np.zeros(0))
    if largest.nbytes < 2 * KIB * parts:
        return False
    count = _PROBE_BYTES // largest.itemsize
    start = max(0, (largest.size - count) // 2)
    sample = largest.flat[start : start + count].tobytes()
    return len(pa.Codec("zstd", 1).compress(sample)) < _WORTHWHILE * len(sample)


class ArrowBatches:
    """The bytes of a file of any table, with its checksums."""

    def __init__(self, schema: pa.Schema, codec: pa.Codec | None, version: int) -> None:
        self._version = version
        self._capture = _Capture()
        options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False, allow_64bit=True)
        self._writer = pa.ipc.new_file(self._capture, schema, options=options)
        self._checksums = ChecksumTable()
        self._has_begun = False

    def encode(self, batch: pa.RecordBatch) -> list[Buffer]:
        self._writer.write_batch(batch)
        pieces = self._capture.take()
        cut = 0 if self._has_begun else _schema_pieces(pieces)
        if cut:
            self._checksums.add(pieces[:cut])
        self._checksums.add(pieces[cut:])
        self._has_begun = True
        return pieces

    def finish(self) -> list[Buffer]:
        self._writer.close()
        footer = b"".join(self._capture.take()).removeprefix(_END_OF_STREAM)
        self._checksums.add([_END_OF_STREAM])
        return [_END_OF_STREAM, self._checksums.pack(footer, self._version)]


class ArrowEncoder:
    def __init__(self, compression: str, version: int) -> None:
        self._compression, self._version = compression, version
        self._batches: ArrowBatches | None = None  # the first rows decide its schema and codec

    def encode(self, rows: Sequence[FileRow | BlockRows]) -> list[Buffer]:
        batch = to_batch(rows)
        if self._batches is None:
            self._batches = ArrowBatches(batch.schema, self._codec(rows), self._version)
        return self._batches.encode(batch)

    def _codec(self, rows: Sequence[FileRow | BlockRows]) -> pa.Codec | None:
        name = self._compression
        if name == "auto":
            name = "zstd" if _compresses(max(rows, key=lambda row: row.size)) else "none"
        return None if name == "none" else pa.Codec(name, 1)

    def finish(self) -> list[Buffer]:
        assert self._batches is not None
        return self._batches.finish()


def _schema_pieces(pieces: list[Buffer]) -> int:
    """pyarrow writes the schema with the first batch: after the magic, a marker and its size."""
    lead = b"".join(piece[:16] for piece in pieces[:16])
    size = 16 + int.from_bytes(lead[12:16], "little")
    return list(accumulate(map(len, pieces))).index(size) + 1


class CheckedArrow:
    """Reads what `ArrowBatches` wrote, and checks each byte before it looks at it."""

    def __init__(self, read: ReadAt, size: int) -> None:
        footer_size, magic = _FILE_END.unpack(read_before(read, size, _FILE_END.size))
        if not _MAGIC.startswith(magic):
            raise DamagedData("it does not end as an Arrow file does")
        ranges, _, start = read_checksums(read, size, footer_size + _FILE_END.size)
        check_size(ranges, start)
        first, *self.batches, end = ranges
        read_checked(read, end)
        self._read = read
        self._lead = read_checked(read, first)[len(_MAGIC) :]
        self.schema = pa.ipc.read_schema(pa.py_buffer(self._lead))

    def batch(self, where: ByteRange, columns: list[int] | None = None) -> pa.RecordBatch:
        # `read_record_batch` can neither skip columns nor do without threads, which a fork loses.
        options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
        stream = self._lead + read_checked(self._read, where)
        batch = pa.ipc.open_stream(stream, options=options).read_next_batch()
        batch.validate(full=True)
        return batch


class ArrowDecoder:
    def __init__(self, read: ReadAt, size: int) -> None:
        self._file = CheckedArrow(read, size)
        self.file_schema = file_schema_in(self._file.schema)
        self.left_out: Sequence[str] = ()

    def scan(self) -> Iterator[tuple[ByteRange, list[Head]]]:
        wanted = [self._file.schema.names.index(name) for name in Head._fields]
        for where in self._file.batches:
            yield where, _heads(self._file.batch(where, wanted))

    def outline(self, field: str) -> Iterator[tuple[ByteRange, list[Head], TableParts]]:
        kept = self.file_schema.only(field).stored
        pairs = zip(self.file_schema.stored, self.file_schema.names, strict=True)
        ends = "", ":shape", ":table"
        names = {name + end for each, name in pairs if each in kept for end in ends}
        names |= {*ATTRIBUTES, "metadata", "ragged", "arrival"}
        wanted = [n for n, name in enumerate(self._file.schema.names) if name in names]
        for where in self._file.batches:
            batch = self._file.batch(where, wanted)
            yield where, _heads(batch), TableParts(batch, only=field)

    def load(self, where: ByteRange) -> TableParts:
        return TableParts(self._file.batch(where))


def _heads(batch: pa.RecordBatch) -> list[Head]:
    columns = (batch[name].to_pylist() for name in Head._fields)
    return list(map(_as_head, zip(*columns, strict=True)))
