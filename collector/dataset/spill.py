"""Where the steps of a decoded batch wait for their episodes: in memory, then in a temporary file.

A batch may hold a part of each of hundreds of episodes. So it is decoded once, and *spilled* in a
form from which one part can be read alone:

    where each row starts, and where the last ends: int64 each | the rows

A row of a dense batch is its steps, as `StepForm` lays them out. Any other row is its `steps`,
pickled. These bytes never leave the process, and they are only a cache of the stored files.
"""

import logging
import os
import pickle
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from io import FileIO
from typing import Any, NamedTuple

import numpy as np

from collector.errors import DamagedData
from collector.formats.arrow.elements import offsets
from collector.formats.base import DenseSteps, Parts, errors_naming
from collector.formats.rows import FileSchema
from collector.limits import MIB
from collector.trajectory import Array
from collector.trajectory.dtypes import DType

log = logging.getLogger("collector")

_MEMORY_BYTES = 32 * MIB  # for whole batches
_STARTS_BYTES = 16 * MIB  # for the starts of those in the file, which save a read for each part


class StepForm(NamedTuple):
    """How the fields of one step lie side by side, so that steps are one range of bytes."""

    file_schema: FileSchema
    dtype: DType  # structured, with a member for each stored field

    def steps(self, data: bytes) -> dict[str, Any]:
        """The fields, as read-only views."""
        steps = np.frombuffer(data, self.dtype)
        return self.file_schema.contents(steps[name] for name in self.dtype.names or ())["steps"]  # type: ignore[no-any-return]


@dataclass(slots=True)
class SpilledBatch:
    form: StepForm | None  # None unless the batch is dense
    unread: int  # a bit for each row that is here, and has not been read yet
    size: int
    starts: Sequence[int] = ()  # empty if they are only in the file
    data: bytes | None = None  # None if it is in the file
    descriptor: int = -1
    offset: int = 0

    def take(self, row: int) -> bytes:
        """Reads a row, and notes that. There is nothing if the row was left out."""
        self.unread &= ~(1 << row)
        if starts := self.starts:
            start, stop = starts[row], starts[row + 1]
        else:
            start, stop = memoryview(os.pread(self.descriptor, 16, self.offset + 8 * row)).cast("q")
        if self.data is None:
            return os.pread(self.descriptor, stop - start, self.offset + start)
        return self.data[start:stop]

    def steps(self, data: bytes) -> dict[str, Any]:
        """From a row. If the batch is dense, also from several rows of its form, end to end."""
        return self.form.steps(data) if self.form else pickle.loads(data)


class Spill:
    """Holds spilled batches, and uses the room of each again once it is removed.

    The file takes no more than is still free on its disk. Without room, `add` gives None.
    """

    def __init__(self) -> None:
        self._memory_bytes = self._starts_bytes = self._file_bytes = 0
        self._file: FileIO | None = None
        self._end = 0
        # The file is divided into slots whose sizes are powers of two. Their unused ends are holes.
        self._free_slots: defaultdict[int, list[int]] = defaultdict(list)
        self._has_warned = self._has_failed = False
        self.close: Callable[[], object] = lambda: None

    def add(self, parts: Parts, kept: Array) -> SpilledBatch | None:
        """Spill the rows for which `kept` is true."""
        if self._memory_bytes + parts.nbytes > _MEMORY_BYTES and not self._file_has_room(parts):
            return None
        dense = parts.dense()
        form, rows, sizes = _dense_rows(dense, kept) if dense else _pickled_rows(parts, kept)
        starts = offsets(sizes) + 8 * (len(sizes) + 1)
        unread = int.from_bytes(np.packbits(sizes > 0, bitorder="little").tobytes(), "little")
        batch, table = SpilledBatch(form, unread, int(starts[-1])), starts.tobytes()
        if self._memory_bytes + batch.size <= _MEMORY_BYTES:
            batch.data = table + rows
            batch.starts = memoryview(batch.data)[: len(table)].cast("q")
            self._memory_bytes += batch.size
            return batch
        try:
            self._write(batch, [memoryview(table), rows])
        except OSError as error:
            self._fail(error)
            return None
        if self._starts_bytes + len(table) <= _STARTS_BYTES:
            batch.starts = memoryview(table).cast("q")
            self._starts_bytes += len(table)
        return batch

    def remove(self, batch: SpilledBatch) -> None:
        if batch.data is None:
            self._free_slots[_slot_bytes(batch.size)].append(batch.offset)
            self._file_bytes -= batch.size
            self._starts_bytes -= 8 * len(batch.starts)
        else:
            self._memory_bytes -= batch.size

    def _file_has_room(self, parts: Parts) -> bool:
        if self._has_failed:
            return False
        try:
            free = shutil.disk_usage(folder := tempfile.gettempdir()).free
        except OSError as error:
            self._fail(error)
            return False
        if not (fits := self._file_bytes + parts.nbytes <= free):
            self._warn(f"{folder} is short of space")
        return fits

    def _write(self, batch: SpilledBatch, pieces: list[memoryview]) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self.close = weakref.finalize(self, self._file.close)
        batch.descriptor = self._file.fileno()
        if free := self._free_slots[slot := _slot_bytes(batch.size)]:
            batch.offset = free.pop()
        else:
            batch.offset, self._end = self._end, self._end + slot
        at = batch.offset
        for rest in pieces:
            while rest:
                done = os.pwrite(batch.descriptor, rest, at)
                rest, at = rest[done:], at + done
        self._file_bytes += batch.size

    def _fail(self, error: OSError) -> None:
        self._has_failed = True
        self._warn(f"a temporary file cannot be written ({error.strerror})")

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s, so interleaved episodes are read slowly: set TMPDIR", cause)


def _slot_bytes(size: int) -> int:
    return 1 << (size - 1).bit_length()


@lru_cache(maxsize=256)
def _form(file_schema: FileSchema, cells: tuple[tuple[DType, tuple[int, ...]], ...]) -> StepForm:
    """Batches of one form share the object, so that `is` tells."""
    return StepForm(file_schema, np.dtype([(f"f{n}", *cell) for n, cell in enumerate(cells)]))


def _dense_rows(dense: DenseSteps, kept: Array) -> tuple[StepForm, memoryview, Array]:
    form = _form(dense.file_schema, tuple((c.dtype, c.shape[1:]) for c in dense.columns))
    chosen = slice(None) if kept.all() else np.repeat(kept, dense.lengths)
    lengths = dense.lengths * kept
    steps = np.empty(lengths.sum(), form.dtype)
    for n, column in enumerate(dense.columns):
        steps[f"f{n}"] = column[chosen]
    return form, steps.view(np.uint8).data, lengths * steps.itemsize


def _pickled_rows(parts: Parts, kept: Array) -> tuple[None, memoryview, Array]:
    rows = [b""] * len(kept)
    for row in np.flatnonzero(kept).tolist():
        # A row that does not decode is left out, and so is reported in its own episode's turn.
        with suppress(DamagedData), errors_naming(row):
            rows[row] = pickle.dumps(parts[row].steps, pickle.HIGHEST_PROTOCOL)
    return None, memoryview(b"".join(rows)), np.array(list(map(len, rows)))
