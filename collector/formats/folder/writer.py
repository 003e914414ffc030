"""Sorts parts into a file for each partition, and commits the files together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Self

from collector.display import quoted
from collector.errors import BadMessage, InvalidValue, UsageError
from collector.formats.arrow.file import ArrowFormat
from collector.formats.base import Encoder, Format, Partition
from collector.formats.csv.file import CsvFormat
from collector.formats.folder.commit import Committer
from collector.formats.rows import FileRow
from collector.limits import MAX_RAW_BYTES, MIB
from collector.storage.filesystem import LOCAL, Buffer, File, FileSystem
from collector.trajectory import Trajectory, split
from collector.wire.codec import checked_copy
from collector.wire.record import WireRecord

FILE_BYTES = 64 * MIB
MAX_OPEN_FILES = 64
# Enough rows to spread the cost of a batch, and few enough to fetch one of them quickly.
BATCH_BYTES = MIB
# Steps of no bytes still take an offset each, so a tiny record can ask for a huge row.
MAX_ROW_BYTES = 2 * MAX_RAW_BYTES


class _OpenFile:
    def __init__(self, file: File, encoder: Encoder) -> None:
        self.file = file
        self.written = 0
        self.waiting = 0
        self._encoder = encoder
        self._rows: list[FileRow] = []

    def add(self, row: FileRow) -> None:
        if row.size >= BATCH_BYTES:
            self._flush()  # alone in its batch, a large row needs no copy
        self._rows.append(row)
        self.waiting += row.size
        if self.waiting >= BATCH_BYTES:
            self._flush()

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


class Partitions:
    """The open files of the next commit: one for each set of parts that can share a file.

    After an `OSError`, `discard` them and recover the folder.
    """

    def __init__(self, committer: Committer, format_: Format, file_bytes: int) -> None:
        self._committer = committer
        self._format = format_
        self._file_bytes = file_bytes
        self._open: dict[Partition, _OpenFile] = {}  # least recently used first
        self._finished_bytes = 0
        self.rows = 0
        self.left_out: Counter[str] = Counter()  # parts, by the column that they lack

    @property
    def size(self) -> int:
        return self._finished_bytes + sum(f.written + f.waiting for f in self._open.values())

    def add(self, record: WireRecord, places: Sequence[range]) -> dict[int, str]:
        """Add a record's parts at these places. Returns those that cannot be stored, and why."""
        refused = {}
        for place in chain.from_iterable(places):
            try:
                self.add_row(FileRow.of_record(record, place))
            except (BadMessage, InvalidValue) as error:
                refused[place] = str(error)
        return refused

    def add_row(self, row: FileRow) -> None:
        """Raises `InvalidValue`, with no effect. Nothing may change the row's arrays afterwards."""
        if row.size > MAX_ROW_BYTES:
            raise InvalidValue(f"as a row this part takes over {MAX_ROW_BYTES} bytes")
        partition = self._format.partition(row)
        file = self._open.pop(partition, None)
        file = self._open[partition] = file or self._start(partition)
        row.arrival = self.rows
        self.rows += 1
        if partition.left_out:
            self.left_out.update(partition.left_out)
        file.add(row)
        if file.written >= self._file_bytes:
            self._finish(partition)

    def _start(self, partition: Partition) -> _OpenFile:
        if len(self._open) >= MAX_OPEN_FILES:
            self._finish(next(iter(self._open)))
        encoder = self._format.encoder(partition)
        return _OpenFile(self._committer.create(partition.digest), encoder)

    def _finish(self, partition: Partition) -> None:
        self._open[partition].finish()
        self._finished_bytes += self._open.pop(partition).written

    def commit(self, state: Any) -> None:
        for partition in list(self._open):
            self._finish(partition)
        self._committer.commit(state)
        self.discard()

    def discard(self) -> None:
        while self._open:
            with suppress(OSError):
                self._open.popitem()[1].file.close()
        self._finished_bytes = self.rows = 0
        self.left_out = Counter()


class FolderWriter:
    """Writes a folder that `read` takes, without a collector.

        with FolderWriter("data/arrow") as writer:
            for number, trajectory in source(start=writer.state or 0):
                writer.add(trajectory)
                if writer.pending_bytes > 64 << 20:
                    writer.commit(state=number + 1)

    Nothing shows before a commit. Leaving the `with` commits, unless by an exception. A failure
    of the disk closes the writer, and a new one carries on from the last commit.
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
        if kind not in ("arrow", "csv"):
            raise UsageError(f"a folder holds arrow or csv files, and not {quoted(kind)}")
        format_: Format = ArrowFormat(compression) if kind == "arrow" else CsvFormat()
        self._committer = Committer(fs, Path(directory), kind)
        self._partitions = Partitions(self._committer, format_, file_bytes)
        self._closed = False
        self._committer.acquire()
        with self._writing():
            self._committer.recover()

    @property
    def state(self) -> Any:
        """What the last commit was given, also in an earlier run."""
        return self._committer.last.state

    @property
    def pending_bytes(self) -> int:
        return self._partitions.size

    def add(self, trajectory: Trajectory) -> None:
        """Add a copy of an episode, in parts if it is long, or of one part as it is."""
        whole = trajectory.last and not trajectory.part
        for part in split(trajectory) if whole else [trajectory]:
            with self._writing():
                copy, _ = checked_copy(part)
                self._partitions.add_row(FileRow.of(copy))

    def commit(self, state: Any = None) -> None:
        """Durably store what was added, together with `state`: a small value that msgpack takes."""
        with self._writing():
            self._partitions.commit(self.state if state is None else state)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._closed:
            raise UsageError(f"the writer of {self._committer.directory} is closed")
        try:
            yield
        except InvalidValue:
            raise
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Give up the folder, and whatever is not committed."""
        self._closed = True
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
