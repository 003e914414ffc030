"""Where a feed keeps the records of episodes and groups that are not whole yet.

Pushing back on the senders could deadlock, since what is missing is behind what waits. So past a
limit the records go to temporary files, which have no name and vanish with the process. Nothing in
them is acked, so nothing is lost with them.
"""

import os
import weakref
from dataclasses import dataclass
from functools import lru_cache
from tempfile import TemporaryFile

from collector.limits import KIB, MIB
from collector.wire.record import WireRecord, parse

MAX_MEMORY_BYTES = 256 * MIB
RECORD_OVERHEAD_BYTES = 2 * KIB
_FILE_BYTES = 64 * MIB


class _SpillFile:
    """It is closed once no payload is in it."""

    def __init__(self) -> None:
        self.file = TemporaryFile(prefix="collector-feed-")  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self.file.close)


@dataclass(slots=True, eq=False)
class Payload:
    """One record, in memory or in a file. Where it is never changes, so any thread may load it."""

    place: WireRecord | tuple[_SpillFile, int, int]  # with its offset and size
    parts: int  # of its own that wait
    cost: int = 0  # in memory


class Payloads:
    """Keeps records in memory up to a limit, and the rest in temporary files."""

    def __init__(self) -> None:
        self.memory_bytes = 0
        self.problem: str | None = None  # why the last record could not be spilled
        self._file: _SpillFile | None = None
        self._read = lru_cache(maxsize=4)(_read)  # a block's parts are loaded one by one

    @property
    def is_over_limit(self) -> bool:
        return self.problem is not None and self.memory_bytes > MAX_MEMORY_BYTES

    def keep(self, record: WireRecord, parts: int) -> Payload:
        cost = len(record.data) + RECORD_OVERHEAD_BYTES
        if self.memory_bytes and self.memory_bytes + cost > MAX_MEMORY_BYTES:
            try:
                return Payload(self._spill(record), parts)
            except OSError as error:
                self._file, self.problem = None, f"cannot write a temporary file: {error}"
        self.memory_bytes += cost
        return Payload(own_copy(record), parts, cost)

    def release(self, payload: Payload) -> None:
        """One of its parts waits no longer. It can still be loaded."""
        payload.parts -= 1
        if not payload.parts:
            self.memory_bytes -= payload.cost

    def load(self, payload: Payload) -> WireRecord:
        place = payload.place
        return place if isinstance(place, WireRecord) else self._read(*place)

    def _spill(self, record: WireRecord) -> tuple[_SpillFile, int, int]:
        if (spill := self._file) is None or spill.size >= _FILE_BYTES:
            spill = self._file = _SpillFile()
        spill.file.write(record.data)
        spill.file.flush()
        offset, spill.size, self.problem = spill.size, spill.size + len(record.data), None
        return spill, offset, len(record.data)


def _read(spill: _SpillFile, offset: int, size: int) -> WireRecord:
    return parse(os.pread(spill.file.fileno(), size, offset), is_ours=True)


def own_copy(record: WireRecord) -> WireRecord:
    """A small record that waits must not keep in memory the large frame that it came in."""
    data = record.data
    is_small = isinstance(data, memoryview) and 2 * len(data) < memoryview(data.obj).nbytes
    return parse(bytes(data), is_ours=True) if is_small else record
