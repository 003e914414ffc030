"""The spool: one log for all sinks, with group commit.

Whatever arrives during one write and sync makes up the next, so there is no timer: an idle spool
answers after one sync, and a busy one spreads each sync over many records.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from collector.display import quoted
from collector.errors import CollectorError
from collector.host import Host
from collector.limits import KIB, MIB
from collector.spool import segment
from collector.spool.cache import RecordCache
from collector.spool.checkpoint import Checkpoint, Extent, SavedLane
from collector.spool.dead import DeadLetterWriter
from collector.spool.entry import Entry, Segment
from collector.spool.log import LogWriter, read_records
from collector.spool.quota import Quota
from collector.spool.recovery import Recovered, recover
from collector.spool.writers import Writers
from collector.storage.filesystem import Closable, lock_folder
from collector.tasks import Wakeup
from collector.wire.record import WireRecord

LOCK = "lock"
_BATCH_BYTES = 8 * MIB
_UNSYNCED_BYTES = 256 * MIB
_CACHE_BYTES = 48 * MIB  # of recent records, so that a sink that keeps up never reads the disk
_CUT_CACHE_BYTES = 64 * MIB  # of blocks that a slow sink takes a few parts at a time
_RETRY_SECONDS = 0.25
_FORGET_ROUNDS = 10

NewRecords = list[tuple[Entry, WireRecord]]

log = logging.getLogger(__name__)


class Spool:
    """The durable log of every record that some sink has yet to settle.

    - Records get serials in the order of `append`, and become durable in that order. `on_durable`
      hears of a record only after its bytes and its file's name are synced.
    - A record's `Entry` stays in memory until `release`, and its bytes on disk until a checkpoint
      shows that no lane needs its segment (`upkeep.py`).
    - A write that fails is tried again, with no room for actors meanwhile. A sync that fails ends
      `run`, and the process with it.
    """

    def __init__(self, directory: Path, limit: int, host: Host) -> None:
        self.directory, self.host = directory, host
        self.quota = Quota(limit)
        self.writers = Writers({}, 0.0)
        self.dead_letters = DeadLetterWriter(host, directory, lambda: self.quota.limit // 4)
        self.disk_bytes = 0
        self.appended = self.durable = 0  # serials
        self.last_routed = 0  # the serial of the latest record that is for one sink alone
        self.damaged_records = 0
        self.problem: str | None = None  # why it cannot be written now
        self.on_durable: Callable[[NewRecords, float], None] = lambda records, sync_seconds: None
        self.on_room: Callable[[], None] = lambda: None
        self.holds_actors_back: Callable[[], bool] = lambda: False
        self.is_checkpoint_awaited = False
        self._writer, self._reader = host.worker("spool"), host.worker("spool-reader")
        self._log = LogWriter(host.fs, directory)
        self._lock: Closable | None = None
        self._segments: dict[int, Segment] = {}
        self._active: Segment | None = None  # the one that grows
        self._queue: deque[tuple[Entry, WireRecord]] = deque()
        self._unsynced_bytes = self._next_segment = 0
        self._round = 0  # of upkeep
        self._changed = False  # since the last checkpoint
        self._is_writing = False
        self._work, self._upkeep_wanted, self._idle = Wakeup(), Wakeup(), asyncio.Event()
        self._recent, self._being_cut = RecordCache(_CACHE_BYTES), RecordCache(_CUT_CACHE_BYTES)
        self._copying: set[Entry] = set()

    async def open(self) -> Recovered:
        """Lock and recover. The caller hands the entries to lanes, or else `release`s them."""
        self._loop = asyncio.get_running_loop()
        state = await self._writer.run(self._recover)
        self.writers = Writers(state.writers, self._loop.time())
        self._segments = {found.number: found for found in state.segments}
        self.disk_bytes = sum(found.size for found in state.segments)
        self._next_segment = max(self._segments, default=0) + 1
        self.appended = self.durable = state.last_serial
        self.damaged_records = state.damaged_records
        for entry in state.entries:
            self.writers.hold(entry)
            self.quota.charge(entry, 0)
        self._idle.set()
        return state

    def _recover(self) -> Recovered:
        fs, taken = self.host.fs, f"the spool {self.directory} is locked by another collector"
        try:
            self._lock = lock_folder(fs, self.directory / LOCK, if_taken=taken)
            return recover(fs, self.directory)
        except OSError as error:
            raise CollectorError(
                f"cannot use the spool {self.directory}: {error.strerror}"
            ) from None

    async def close(self) -> None:
        try:
            await self._writer.run(self._log.close)
        finally:
            if self._lock:
                self._lock.close()
            self._writer.close()
            self._reader.close()
            self.dead_letters.close()

    # ---- in ----

    def set_limit(self, limit: int) -> None:
        self.quota.limit = limit
        self.on_room()

    def room(self, actor_id: str | None) -> int:
        """The bytes that an actor may add now."""
        if self.problem or self._unsynced_bytes > _UNSYNCED_BYTES:
            return 0
        return self.quota.room(actor_id, self.disk_bytes + self._unsynced_bytes)

    def admits(self, actor_id: str | None, size: int, promised: int = 0) -> bool:
        """Whether an actor may add a record, after the `promised` bytes of others have come."""
        room = self.room(actor_id)
        if max(size, self.quota.least_cost, 1) + promised <= room:
            return True
        return room > 0 and not promised and self.quota.may_overflow(actor_id)

    def append(self, record: WireRecord, route: int) -> None:
        """Queue a record with no duplicate part. It is safe once `durable` reaches `appended`."""
        self.appended += 1
        if route:
            self.last_routed = self.appended
        entry = Entry(self.appended, record, self.host.now(), route)
        self.writers.hold(entry)
        self.writers.note_appended(entry)
        self.quota.charge(entry, self.disk_bytes + self._unsynced_bytes)
        self._enqueue(entry, record)

    def _enqueue(self, entry: Entry, record: WireRecord) -> None:
        if not self._queue:
            self._idle.clear()
            self._work.set()
        self._queue.append((entry, record))
        self._unsynced_bytes += entry.size

    async def synced(self) -> None:
        await self._idle.wait()

    async def run(self) -> None:
        """Write until cancelled. Raises `SyncFailed`."""
        while True:
            await self._work.wait()
            while self._queue:
                batch, size = [], 0
                while self._queue and size < min(_BATCH_BYTES, self.segment_bytes):
                    batch.append(self._queue.popleft())
                    size += batch[-1][0].size
                await self._commit(batch)
                self._unsynced_bytes -= size
                del batch
                self.on_room()
            self._idle.set()

    @property
    def segment_bytes(self) -> int:
        return max(KIB, min(32 * MIB, self.quota.limit // 16))

    async def _commit(self, batch: NewRecords) -> None:
        while True:
            target, started = self._growing_segment(), self._loop.time()
            self._is_writing = True
            try:
                offsets, size = await self._writer.run(self._log.append, target.number, batch)
                self._is_writing = False
                break
            except OSError as error:
                self._is_writing = False
                if not self.problem:
                    log.error("cannot write the spool, so actors have to wait: %s", error)
                self.problem = f"cannot write the spool: {error.strerror or error}"
                self._upkeep_wanted.set()
                await asyncio.sleep(_RETRY_SECONDS)
        if self.problem:
            log.info("the spool can be written again")
        self.problem, self._changed = None, True
        self.disk_bytes += size - target.size
        target.size, target.written_round = size, self._round
        self.on_durable(self._place(batch, target, offsets), self._loop.time() - started)

    def _growing_segment(self) -> Segment:
        if self._active is None or (self._active.size >= self.segment_bytes and not self.problem):
            self._active = self._segments[self._next_segment] = Segment(self._next_segment)
            self._next_segment += 1
            if len(self._segments) > 2 or self.is_short:
                self._upkeep_wanted.set()
        return self._active

    def _place(self, batch: NewRecords, target: Segment, offsets: list[int]) -> NewRecords:
        """Note where each record went. Returns those that are new, as opposed to copies."""
        new = []
        for (entry, record), offset in zip(batch, offsets, strict=True):
            if entry.serial > self.durable:
                self.durable = entry.serial
                self.writers.note_synced(entry)
                target.add(entry, offset)
                self._recent.add(entry, record)
                new.append((entry, record))
                continue
            self._copying.discard(entry)
            if entry.holders:
                entry.segment.remove(entry)
                target.add(entry, offset)
        return new

    # ---- out ----

    async def load(self, entries: Sequence[Entry]) -> list[WireRecord | None]:
        """The entries' records. One that is damaged gives None, and is counted once."""
        records = [self._recent.get(entry) or self._being_cut.get(entry) for entry in entries]
        if None in records:
            missing = [index for index, record in enumerate(records) if record is None]
            places = [(e.segment.number, e.offset, e.size) for e in (entries[i] for i in missing)]
            found = await self._reader.run(read_records, self.host.fs, self.directory, places)
            for index, record in zip(missing, found, strict=True):
                records[index] = record
                if record is None:
                    self._note_damage(entries[index])
        return records

    def keep_at_hand(self, entry: Entry, record: WireRecord) -> None:
        """A lane has taken only some parts of this block, and will be back for more."""
        self._being_cut.add(entry, record)

    def _note_damage(self, entry: Entry) -> None:
        if not entry.damaged:
            entry.damaged = True
            self.damaged_records += entry.count
            self.writers.note_lost(entry)
            name, actor = segment.file_name(entry.segment.number), quoted(entry.actor_id)
            log.error("%s is damaged at byte %d: a record of %s is lost", name, entry.offset, actor)

    def release(self, entries: Iterable[Entry]) -> None:
        """Forget entries that no lane holds."""
        for entry in entries:
            entry.segment.remove(entry)
            self.quota.refund(entry)
            self.writers[entry.writer].pending -= 1
            self._recent.discard(entry)
            self._being_cut.discard(entry)
        self._changed = True
        if self.problem or self.disk_bytes > self.quota.limit // 2:  # it may hold an actor back
            self._upkeep_wanted.set()
        self.on_room()

    # ---- for upkeep ----

    @property
    def is_short(self) -> bool:
        """Whether segments must be reclaimed now, not just in due course."""
        limit, wasted = self.quota.limit, self.disk_bytes - self.quota.used
        if self.disk_bytes > limit // 2 and wasted > limit // 8:  # that is actors' room
            return True
        return self.problem is not None or self.disk_bytes > limit * 3 // 4

    async def upkeep_wanted(self, timeout: float) -> None:
        await self._upkeep_wanted.wait(timeout)

    def next_round(self, forget_seconds: float) -> None:
        """About once a second. Segments age by rounds, and writers are forgotten every few."""
        self._round += 1
        if self._round % _FORGET_ROUNDS == 0:
            self._changed |= self.writers.forget(self._loop.time(), forget_seconds)

    def is_old(self, each: Segment) -> bool:
        """Whether a whole round has passed since it last grew."""
        return self._round - each.written_round > 1

    def closed_segments(self) -> list[Segment]:
        return [each for each in self._segments.values() if each is not self._active]

    async def end_segment_if(self, is_due: Callable[[Segment], bool]) -> None:
        """Let the next write begin a new segment, unless one is under way."""
        active = self._active
        if active and active.size and not self._is_writing and is_due(active):
            self._active = None
            await self._writer.run(self._log.close)

    def note_change(self) -> None:
        """Something that a checkpoint holds has changed."""
        self._changed = True

    def ask_for_checkpoint(self) -> None:
        """The same, and someone waits until the change is durable."""
        self._changed = self.is_checkpoint_awaited = True
        self._upkeep_wanted.set()

    @property
    def has_changed(self) -> bool:
        return self._changed

    def checkpoint(self, lanes: dict[str, SavedLane]) -> Checkpoint:
        """The state as of now. If it is not written after all, call `note_change`."""
        self._changed = self.is_checkpoint_awaited = False
        extents = [  # a segment's last mark may not be synced yet
            Extent(each.number, each.size - segment.ENTRY_BYTES, each.live_parts)
            for each in self._segments.values()
            if each.entries
        ]
        return Checkpoint(self.durable, self.writers.save(self._loop.time()), lanes, extents)

    async def copy_forward(self, source: Segment) -> None:
        """Append a segment's pending records again, so that it can go."""
        entries = [e for e in source.entries if not e.damaged and e not in self._copying]
        for entry, record in zip(entries, await self.load(entries), strict=True):
            if record and entry.holders:
                self._copying.add(entry)
                self._enqueue(entry, record)
        if self.is_short:
            self._upkeep_wanted.set()

    async def unlink(self, settled: Sequence[Segment]) -> None:
        """Remove segments whose entries a durable checkpoint shows as settled."""
        for each in settled:
            # On the reader's thread, so that reads already asked for find their file.
            await self._reader.run(self._unlink, each.number)
            self.disk_bytes -= self._segments.pop(each.number).size
        self.on_room()

    def _unlink(self, number: int) -> None:
        path = self.directory / segment.file_name(number)
        if self.host.fs.exists(path):
            self.host.fs.unlink(path)
