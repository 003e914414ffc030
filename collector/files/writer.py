"""Sorts parts into a file for each layout, and commits them together."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from collector.errors import InvalidValue, UsageError
from collector.files.arrow import COMPRESSIONS, ArrowEncoder
from collector.files.base import Encoder
from collector.files.commit import Committer
from collector.files.folder import KINDS
from collector.files.layout import Layout, Row
from collector.filesystem import LOCAL, Buffer, File, FileSystem
from collector.limits import MAX_RAW_BYTES, MIB
from collector.text import quoted
from collector.trajectory import Trajectory, split
from collector.wire.metadata import pack_metadata, parse_metadata

FILE_BYTES = 64 * MIB
MAX_OPEN_FILES = 64
# Enough rows to spread the cost of a block, and few enough to fetch one of them quickly.
BLOCK_BYTES = MIB
# Steps of no bytes still take an offset each, so a tiny record can ask for a huge row.
_MAX_ROW_BYTES = 2 * MAX_RAW_BYTES


class _OpenFile:
    def __init__(self, file: File, encoder: Encoder) -> None:
        self.file = file
        self.encoder = encoder
        self.written = 0
        self.waiting = 0
        self._rows: list[Row] = []

    def add(self, row: Row) -> None:
        if row.size >= BLOCK_BYTES:
            self.flush()  # alone in its block, a large row needs no copy
        self._rows.append(row)
        self.waiting += row.size
        if self.waiting >= BLOCK_BYTES:
            self.flush()

    def flush(self) -> None:
        rows, self._rows, self.waiting = self._rows, [], 0
        if rows:
            self._write(self.encoder.encode(rows))

    def _write(self, buffers: list[Buffer]) -> None:
        self.file.write(self.written, buffers)
        self.written += sum(map(len, buffers))

    def finish(self) -> None:
        self.flush()
        self._write(self.encoder.finish())
        self.file.sync()
        self.file.close()


class Partitions:
    """The files of the next commit. After an `OSError`, `discard` them and recover the folder."""

    def __init__(
        self, committer: Committer, encoder: Callable[[], Encoder], file_bytes: int
    ) -> None:
        self._committer = committer
        self._encoder = encoder
        self._file_bytes = file_bytes
        self._open: dict[object, _OpenFile] = {}  # least recently used first
        self._finished_bytes = 0
        self.rows = 0

    @property
    def size(self) -> int:
        return self._finished_bytes + sum(f.written + f.waiting for f in self._open.values())

    def add(self, row: Row, key: object) -> None:
        """Rows with equal keys share a file. The row's arrays must not change before the commit."""
        file = self._open[key] = self._open.pop(key, None) or self._start(row.layout)
        row.arrival = self.rows
        self.rows += 1
        file.add(row)
        if file.written >= self._file_bytes:
            self._finish(key)

    def _start(self, layout: Layout) -> _OpenFile:
        if len(self._open) >= MAX_OPEN_FILES:
            self._finish(next(iter(self._open)))
        return _OpenFile(self._committer.create(layout.digest), self._encoder())

    def _finish(self, key: object) -> None:
        self._open[key].finish()
        self._finished_bytes += self._open.pop(key).written

    def commit(self, state: Any) -> None:
        for key in list(self._open):
            self._finish(key)
        self._committer.commit(state)
        self.discard()

    def discard(self) -> None:
        while self._open:
            with suppress(OSError):
                self._open.popitem()[1].file.close()
        self._finished_bytes = self.rows = 0


class FolderWriter:
    """Writes a folder that `read` takes, without a collector.

        with FolderWriter("data/arrow") as writer:
            for number, trajectory in enumerate(source(start=writer.state or 0)):
                writer.add(trajectory)
                if writer.pending_bytes > 64 << 20:
                    writer.commit(state=number + 1)

    Nothing shows before a commit. Leaving the block commits, unless by an exception.
    """

    def __init__(
        self,
        directory: str | PathLike[str],
        kind: str = "arrow",
        *,
        compression: str = "auto",
        file_bytes: int = FILE_BYTES,
        fs: FileSystem = LOCAL,
    ) -> None:
        for value, known in ((kind, KINDS), (compression, COMPRESSIONS)):
            if value not in known:
                raise UsageError(f"{quoted(value)} is not one of {', '.join(known)}")
        self._committer = Committer(fs, Path(directory), kind)
        self._partitions = Partitions(
            self._committer, lambda: ArrowEncoder(compression), file_bytes
        )
        self._committer.acquire()
        try:
            self._committer.recover()
        except BaseException:
            self.close()
            raise

    @property
    def state(self) -> Any:
        return self._committer.last.state

    @property
    def pending_bytes(self) -> int:
        return self._partitions.size

    def add(self, trajectory: Trajectory) -> None:
        from copy import deepcopy

        whole = trajectory.last and not trajectory.part
        for part in split(trajectory) if whole else [trajectory]:
            row = Row.of(deepcopy(part))
            self._partitions.add(row, row.layout)

    def commit(self, state: Any = None) -> None:
        self._partitions.commit(self.state if state is None else state)

    def close(self) -> None:
        self._partitions.discard()
        self._committer.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self._partitions.rows:
                self.commit()
        finally:
            self.close()
