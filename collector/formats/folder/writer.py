"""Sorts parts into a file for each partition, and commits the files together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from collector.display import quoted
from collector.errors import BadMessage, InvalidValue, UsageError
from collector.formats.annotations import copy_of_annotations
from collector.formats.arrow.file import ArrowFormat
from collector.formats.base import Format, Partition
from collector.formats.block_rows import BlockRows, DenseBlock, is_dense
from collector.formats.csv.file import CsvFormat
from collector.formats.folder.annotations import AnnotationWriter
from collector.formats.folder.commit import Committer
from collector.formats.folder.listing import KINDS
from collector.formats.folder.open_file import BATCH_BYTES, OpenFile
from collector.formats.rows import FileRow
from collector.limits import KIB, MAX_RAW_BYTES, MIB
from collector.storage.filesystem import LOCAL, FileSystem
from collector.trajectory import Array, Trajectory, split
from collector.trajectory.annotations import Annotation
from collector.wire.codec import checked_copy, decode_annotation
from collector.wire.record import WireRecord

FILE_BYTES = 64 * MIB
MAX_OPEN_FILES = 64
# Steps of no bytes still take an offset each, so a tiny record can ask for a huge row.
MAX_ROW_BYTES = 2 * MAX_RAW_BYTES

# *Effort* stands for time. It counts the bytes of rows, and other work as the bytes that could be
# written meanwhile.
_ROW_EFFORT = 16 * KIB  # for a part that is decoded by itself
_ANNOTATION_EFFORT = 4 * KIB
FILE_EFFORT = 4 * MIB  # for a new file, which needs a sync


class Added(NamedTuple):
    """What one call of `Partitions.add` has done."""

    parts: int  # that it has dealt with, which is at least one
    effort: int
    refused: dict[int, str]  # the places of those that cannot be stored, and why


def _count_that_reaches(sizes: Array, total: int) -> int:
    """How many sizes, from the first on, add up to `total`; or all, if they do not."""
    return min(len(sizes), int(np.cumsum(sizes).searchsorted(total)) + 1)


class Partitions:
    """The open files of the next commit: one for each set of parts that can share a file.

    Call `recover` first, and after an `OSError`.
    """

    def __init__(self, committer: Committer, format_: Format, file_bytes: int) -> None:
        self._committer = committer
        self._format = format_
        self._file_bytes = file_bytes
        self._open: dict[Partition, OpenFile] = {}  # least recently used first
        self._finished_bytes = 0
        self._effort = 0  # spent so far
        self.annotations = AnnotationWriter(committer.fs, committer.directory)
        self.rows = 0  # parts and annotations
        self.left_out: Counter[str] = Counter()  # parts, by the column that they lack

    @property
    def size(self) -> int:
        open_bytes = sum(file.size for file in self._open.values())
        return self._finished_bytes + open_bytes + self.annotations.size

    def recover(self, *, forget_damaged: bool = False) -> None:
        self.discard()
        self._committer.recover(forget_damaged=forget_damaged)
        self.annotations.recover(forget_damaged=forget_damaged)

    def add(self, record: WireRecord, places: Sequence[int], effort: int) -> Added:
        """Add a record's parts at these places, in order, until about `effort` is spent."""
        block = record.block
        if block and record.has_episodes and self._format.takes_block_rows and is_dense(block):
            dense = DenseBlock(block)
            # A large row is alone in its batch, and may be too large for any.
            if dense.sizes.max() < BATCH_BYTES:
                return self._add_columns(dense, np.array(places), effort)
        return self._add_one_by_one(record, places, effort)

    def _add_one_by_one(self, record: WireRecord, places: Sequence[int], effort: int) -> Added:
        count, start, refused = 0, self._effort, {}
        for place in places:
            try:
                if record.is_annotation:
                    self.add_annotation(decode_annotation(record, place))
                else:
                    self.add_row(FileRow.of_record(record, place))
            except (BadMessage, InvalidValue) as error:
                refused[place] = str(error)
                self._effort += _ROW_EFFORT + record.raw_bytes // record.count
            count += 1
            if self._effort - start >= effort:
                break
        return Added(count, self._effort - start, refused)

    def _add_columns(self, block: DenseBlock, places: Array, effort: int) -> Added:
        start = self._effort
        places = places[: _count_that_reaches(block.sizes[places], effort)]
        for form, chosen in block.forms(places):
            while len(chosen):
                file = self._file_of(form.file_schema)
                count = _count_that_reaches(block.sizes[places[chosen]], BATCH_BYTES - file.waiting)
                rows = block.rows(form, places[chosen[:count]], chosen[:count] + self.rows)
                self._put(form.file_schema, rows)
                chosen = chosen[count:]
        self.rows += len(places)
        return Added(len(places), self._effort - start, {})

    def add_row(self, row: FileRow) -> None:
        """Raises `InvalidValue`, with no effect. Nothing may change the row's arrays afterwards."""
        if row.size > MAX_ROW_BYTES:
            raise InvalidValue(f"as a row this part takes over {MAX_ROW_BYTES} bytes")
        partition = self._format.partition(row)
        row.arrival = self.rows
        self.rows += 1
        self._effort += _ROW_EFFORT
        if partition.left_out:
            self.left_out.update(partition.left_out)
        self._put(partition, row)

    def add_annotation(self, annotation: Annotation) -> None:
        self._effort += _ANNOTATION_EFFORT + self.annotations.add(annotation)
        self.rows += 1

    def _put(self, partition: Partition, rows: FileRow | BlockRows) -> None:
        file = self._file_of(partition)
        file.add(rows)
        self._effort += rows.size
        if file.written >= self._file_bytes:
            self._finish(partition)

    def _file_of(self, partition: Partition) -> OpenFile:
        file = self._open.pop(partition, None)
        file = self._open[partition] = file or self._start(partition)
        return file

    def _start(self, partition: Partition) -> OpenFile:
        if len(self._open) >= MAX_OPEN_FILES:
            self._finish(next(iter(self._open)))
        self._effort += FILE_EFFORT
        encoder = self._format.encoder(partition)
        return OpenFile(self._committer.create(partition.digest), encoder)

    def _finish(self, partition: Partition) -> None:
        self._open[partition].finish()
        self._finished_bytes += self._open.pop(partition).written

    def commit(self, state: Any, annotations_state: Any = None) -> None:
        """A crash may come between the two commits, so each stores a state."""
        for partition in list(self._open):
            self._finish(partition)
        self.annotations.commit(annotations_state)
        self._committer.commit(state)
        self.discard()

    def discard(self) -> None:
        while self._open:
            with suppress(OSError):
                self._open.popitem()[1].file.close()
        self.annotations.discard()
        self._finished_bytes = self.rows = 0
        self.left_out = Counter()

    def release(self) -> None:
        """Give up the folder, and whatever is not committed."""
        self.discard()
        self.annotations.release()
        self._committer.release()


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
        if kind not in KINDS:
            raise UsageError(f"a folder holds arrow or csv files, and not {quoted(kind)}")
        format_: Format = ArrowFormat(compression) if kind == "arrow" else CsvFormat()
        self._committer = Committer(fs, Path(directory), kind)
        self._partitions = Partitions(self._committer, format_, file_bytes)
        self._closed = False
        self._committer.acquire()
        with self._writing():
            self._partitions.recover()

    @property
    def state(self) -> Any:
        """What the last commit was given, also in an earlier run."""
        return self._committer.last.state

    @property
    def pending_bytes(self) -> int:
        return self._partitions.size

    def add(self, trajectory: Trajectory) -> None:
        """Add a copy of an episode, in parts if it is long, or of one part as it is.

        Its annotations are dated as it is, so they replace none that were made afterwards.
        """
        # It rises from one to the next, also across runs: of two with one date, the later wins.
        seq = (self._partitions.annotations.last.number << 32) + self._partitions.rows
        annotation = copy_of_annotations(trajectory, seq)
        whole = trajectory.last and not trajectory.part
        for part in split(trajectory) if whole else [trajectory]:
            with self._writing():
                copy, _ = checked_copy(part)
                self._partitions.add_row(FileRow.of(copy))
        if annotation:
            self.annotate(annotation)

    def annotate(self, annotation: Annotation) -> None:
        """Add one that a feed or another folder gave, as it is."""
        with self._writing():
            self._partitions.add_annotation(annotation)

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
        self._partitions.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self._partitions.rows:
                self.commit()
        finally:
            self.close()
