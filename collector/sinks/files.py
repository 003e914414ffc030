"""The `arrow:` and `csv:` sinks. They settle records only once a commit has made them durable."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from pydantic import Field

from collector.display import printable, quoted
from collector.errors import DamagedData
from collector.formats.arrow.file import ArrowFormat
from collector.formats.base import Format
from collector.formats.csv.file import FIELD_VALUES, CsvFormat
from collector.formats.folder.commit import Committer
from collector.formats.folder.writer import FILE_BYTES, FILE_EFFORT, MAX_OPEN_FILES, Partitions
from collector.host import Host, T, Ts, Worker
from collector.limits import MIB
from collector.sinks.base import Key, Outbox, key_of
from collector.sinks.stored import StoredRecords
from collector.transport.options import ByteCount, Options
from collector.wire.record import WireRecord

# One call to the worker: large enough to be worth the switch of threads, and quick in a drain.
_BATCH_RECORDS = 1024
_BATCH_BYTES = 2 * MIB
# A call also ends after this much work, since a small block can stand for any amount of it.
_CALL_EFFORT = 8 * FILE_EFFORT
_MAX_UNSETTLED = 1 << 16  # parts; the lane and the sink both keep a key for each record
# Each new schema starts a file, whose sync takes as long as hundreds of records do. So a call ends
# after a few new files, and each adds to its actor's burden: an actor whose schema keeps changing
# slows only itself.
_FILE_BURDEN = 256
_MAX_WARNINGS = 32

_log = logging.getLogger(__name__)


class FileOptions(Options):
    """A commit is due after `roll_seconds`, or at `roll_bytes` if that comes first."""

    roll_seconds: float = Field(5.0, gt=0, description="a number above 0")
    roll_bytes: ByteCount = Field(FILE_BYTES, gt=0)


class ArrowOptions(FileOptions):
    compression: str = "auto"  # `ArrowFormat` checks it


class CsvOptions(FileOptions):
    max_field_values: ByteCount = Field(FIELD_VALUES, gt=0)


class _DiskWorker:
    """One worker for all runs, so a call that outlives a cancelled run ends before the next starts.

    For the same reason `release` waits for the last call: until then the folder must stay locked.
    """

    def __init__(self, start: Callable[[], Worker], release: Callable[[], None]) -> None:
        self._start = start
        self._release = release
        self._worker: Worker | None = None
        self._holders = 1  # the sink until it closes, and each call until it ends
        self._lock = threading.Lock()

    async def run(self, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        def call() -> T:
            try:
                return function(*arguments)
            finally:
                self._hold(-1)

        self._worker = self._worker or self._start()
        self._hold(1)
        return await self._worker.run(call)

    def _hold(self, change: int) -> None:
        with self._lock:
            self._holders += change
            if not self._holders:
                self._release()

    def close(self) -> None:
        self._hold(-1)
        if self._worker is not None:
            self._worker.close()


@dataclass(slots=True)
class _OpenRecord:
    """A record whose parts are being written. A block may take several calls to the worker."""

    record: WireRecord
    places: Sequence[int]  # of the new parts that are still to write
    has_rows: bool = False  # in the next commit


@dataclass
class _WriteResult:
    """What became of the records of one call to the worker."""

    written: list[Key] = field(default_factory=list)
    began_files: list[Key] = field(default_factory=list)
    repeats: list[Key] = field(default_factory=list)  # the folder has no need of them
    refused: list[tuple[Key, str, range]] = field(default_factory=list)
    unfinished: _OpenRecord | None = None  # the call ended within this one
    not_reached: list[Key] = field(default_factory=list)  # and before these


@dataclass(frozen=True)
class CommittedRecords:
    """The records of one commit: those that it holds whole, and one that it may hold in part."""

    written: list[Key]
    unfinished: _OpenRecord | None

    def settle(self, outbox: Outbox) -> None:
        outbox.delivered(self.written)
        if self.unfinished:  # its other parts go back, so that other actors get their turn
            key = key_of(self.unfinished.record)
            outbox.delivered_parts([(key, range(self.unfinished.places[0]))])
            outbox.give_back([key])


async def _settle_unwritten(outbox: Outbox, result: _WriteResult) -> None:
    """Deal with the records that do not wait for the commit."""
    if result.not_reached:
        outbox.give_back(result.not_reached)
        for key in result.began_files:
            outbox.charge(key, _FILE_BURDEN)
    for key, reason, parts in result.refused:
        await outbox.reject(key, reason, parts)
    if result.repeats:  # last, as this settles all that is left of a record
        outbox.delivered(result.repeats)


class FileSink:
    """Writes parts and annotations to a folder, each exactly once. It keeps no rollout marks.

    A part is settled only after the commit that holds it. Each commit also stores which parts
    the folder has, so one that comes again after a crash is recognised. All disk work of a run is
    done by one worker thread, never by the event loop.
    """

    def __init__(
        self, kind: str, directory: Path, options: Mapping[str, str] | ArrowOptions, host: Host
    ) -> None:
        owner = f"the sink {kind}:{directory}"
        model = ArrowOptions if kind == "arrow" else CsvOptions
        self._options = model.parse(owner, options) if isinstance(options, Mapping) else options
        format_: Format
        if isinstance(self._options, ArrowOptions):
            format_ = ArrowFormat(self._options.compression)
        else:
            format_ = CsvFormat(self._options.max_field_values)
        self._batch_bytes = min(_BATCH_BYTES, self._options.roll_bytes)
        self._warned: set[str] = set()
        self._disk = _DiskWorker(lambda: host.worker(kind), self._release)
        # Once a run has begun, only the worker changes these two.
        self._committer = Committer(host.fs, directory, kind)
        self._partitions = Partitions(self._committer, format_, self._options.roll_bytes)

    def prepare(self) -> None:
        self._committer.acquire()

    async def run(self, outbox: Outbox) -> None:
        stored = await self._resume(outbox)
        outbox.report(None)
        while not outbox.finished:
            (await self._next_commit(outbox, stored)).settle(outbox)

    async def _resume(self, outbox: Outbox) -> StoredRecords:
        stored, damage = await self._disk.run(self._recover)
        if damage:
            _log.warning("%s; trajectories of its last commit may be stored twice", damage)
            outbox.count("damaged_commit_records")
        return stored

    async def _next_commit(self, outbox: Outbox, stored: StoredRecords) -> CommittedRecords:
        written, unfinished = await self._fill(outbox, stored)
        left_out = self._partitions.left_out
        if self._partitions.rows:
            # If the commit fails, the next run reads what is stored from the folder again.
            stored.forget_old(outbox.may_come_again)
            await self._disk.run(self._commit, stored)
        if left_out:
            outbox.count("fields_left_out", left_out.total())
            self._warn_of_left_out(left_out)
        return CommittedRecords(written, unfinished)

    def _warn_of_left_out(self, left_out: Iterable[str]) -> None:
        for name in left_out:
            if name not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(name)
                _log.warning(
                    "%s leaves out the large field %s: raise max-field-values, or write Arrow",
                    self._committer.directory,
                    quoted(name),
                )

    async def _fill(
        self, outbox: Outbox, stored: StoredRecords
    ) -> tuple[list[Key], _OpenRecord | None]:
        """Write until it is time to commit. Returns the records written whole, and one in part."""
        now = asyncio.get_running_loop().time
        written: list[Key] = []
        unfinished = None
        records = await outbox.take(_BATCH_RECORDS, self._batch_bytes)
        deadline = now() + self._options.roll_seconds
        while True:
            due = now() >= deadline if unfinished else await self._gather(outbox, records, deadline)
            result = await self._disk.run(self._write, unfinished, records, stored)
            written += result.written
            unfinished = result.unfinished
            await _settle_unwritten(outbox, result)
            if due or self._is_full():
                return written, unfinished
            records = []

    async def _gather(self, outbox: Outbox, records: list[WireRecord], deadline: float) -> bool:
        """Add to `records` until they are worth a call to the worker. True if a commit is due."""
        now = asyncio.get_running_loop().time
        room = self._batch_bytes - sum(map(_size_of, records))
        while room > 0 and len(records) < _BATCH_RECORDS:
            if (timeout := deadline - now()) <= 0:
                return True
            # An empty list may come early: the lane has finished, or needs the commit now.
            if not (more := await outbox.take(_BATCH_RECORDS - len(records), room, timeout)):
                return True
            records += more
            room -= sum(map(_size_of, more))
        return False

    def _is_full(self) -> bool:
        return (
            self._partitions.size >= self._options.roll_bytes
            or self._partitions.rows >= _MAX_UNSETTLED
            or self._committer.pending_files > MAX_OPEN_FILES
        )

    def _recover(self) -> tuple[StoredRecords, str | None]:
        damage = None
        try:
            self._partitions.recover()
        except DamagedData as error:
            # Nothing is lost: a record is settled only when its file has its final name.
            damage = printable(error)
            self._partitions.recover(forget_damaged=True)
        states = self._committer.last.state, self._partitions.annotations.last.state
        return StoredRecords(*states), damage

    def _write(
        self, unfinished: _OpenRecord | None, records: list[WireRecord], stored: StoredRecords
    ) -> _WriteResult:
        result, effort = _WriteResult(), _CALL_EFFORT
        if unfinished:
            effort -= self._write_parts(unfinished, effort, stored, result)
        for record in records:
            if effort <= 0 or result.unfinished:
                result.not_reached.append(key_of(record))
            elif record.is_mark or not (runs := stored.new_parts(record.writer, record.seqs)):
                result.repeats.append(key_of(record))
            else:
                writing = _OpenRecord(record, list(chain.from_iterable(runs)))
                effort -= self._write_parts(writing, effort, stored, result)
        return result

    def _write_parts(
        self, writing: _OpenRecord, effort: int, stored: StoredRecords, result: _WriteResult
    ) -> int:
        """Returns the effort that it took."""
        record, files = writing.record, self._committer.pending_files
        key, seqs = key_of(record), record.seqs
        count, spent, refused = self._partitions.add(record, writing.places, effort)
        if refused or count < record.count:
            seqs = [seqs[place] for place in writing.places[:count] if place not in refused]
            result.refused += [(key, why, range(at, at + 1)) for at, why in refused.items()]
        if seqs:
            stored.add(record.writer, seqs, are_annotations=record.is_annotation)
            writing.has_rows = True
        if self._committer.pending_files > files:
            result.began_files.append(key)
        writing.places = writing.places[count:]
        if writing.places:
            result.unfinished = writing
        else:
            (result.written if writing.has_rows else result.repeats).append(key)
        return spent

    def _commit(self, stored: StoredRecords) -> None:
        self._partitions.commit(*stored.take_states())

    def close(self) -> None:
        self._disk.close()

    def _release(self) -> None:
        self._partitions.release()


def _size_of(record: WireRecord) -> int:
    """On the wire or uncompressed, whichever is larger."""
    return max(len(record.data), record.raw_bytes)
