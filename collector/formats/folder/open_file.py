"""A file of the next commit, which is written a batch at a time."""

from collector.formats.annotations import ValueRow
from collector.formats.base import Encoder
from collector.formats.block_rows import BlockRows
from collector.formats.rows import FileRow
from collector.limits import MIB
from collector.storage.filesystem import Buffer, File

# Enough rows to spread the cost of a batch, and few enough to fetch one of them quickly.
BATCH_BYTES = MIB


class OpenFile:
    def __init__(self, file: File, encoder: Encoder) -> None:
        self.file = file
        self.written = 0
        self.waiting = 0
        self._encoder = encoder
        self._rows: list[FileRow | BlockRows | ValueRow] = []

    @property
    def size(self) -> int:
        return self.written + self.waiting

    def add(self, row: FileRow | BlockRows | ValueRow) -> None:
        size = row.size
        if size >= BATCH_BYTES and isinstance(row, FileRow):
            self._flush()  # alone in its batch, a large row needs no copy
        self._rows.append(row)
        self.waiting += size
        if self.waiting >= BATCH_BYTES:
            self._flush()
        elif isinstance(row, BlockRows):
            row.copy_values()

    def _flush(self) -> None:
        rows, self._rows, self.waiting = self._rows, [], 0
        if rows:
            self._write(self._encoder.encode(rows))

    def _write(self, buffers: list[Buffer]) -> None:
        self.file.write(self.written, buffers)
        self.written += sum(map(len, buffers))

    def finish(self) -> None:
        self._flush()
        self._write(self._encoder.finish())
        self.file.sync()
        self.file.close()
