"""Actors' records into the spool: dedupe, credit, and the ack that follows the sync.

A record needs room in two places: in memory until it is synced (`memory.py`), and in the spool
(`spool/quota.py`). Links whose next record lacks either wait in one line, in the order in which
they asked, so that a large record is not passed over for ever.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from collector.display import quoted
from collector.errors import BadMessage
from collector.service.memory import IncomingMemory
from collector.spool.cache import PART_OVERHEAD, RECORD_OVERHEAD
from collector.spool.entry import route_to
from collector.spool.store import Spool
from collector.transport.base import Listener
from collector.transport.receiver import Link, Receiver
from collector.wire.record import WireRecord, parse
from collector.wire.subsets import subset

# Other actors wait while one link's records are checked, so a flood of tiny ones comes in turns.
# A link that is alone holds nobody up, and needs more to keep the disk busy.
_MOST_RECORDS = 512
_BLOCKS_IN_SPOOL = 64  # at least, so that a block is small beside an actor's share
_GATHER_SECONDS = 0.002  # so that one walk of the line serves many changes
_SHORTAGE_SECONDS = 1.0  # a wait for the spool that is longer than its reclaiming takes


@dataclass(slots=True)
class _UnsyncedRun:
    """Consecutive parts of one link, which are settled once the spool has synced `serial`."""

    link: Link
    first: int
    last: int
    records: int
    size: int
    serial: int
    received_at: float


class Ingest(Receiver):
    """The collector's end of every link.

    A record is settled only once the spool has synced it, or the original that it repeats.
    """

    hears_announcements = True

    def __init__(
        self,
        listeners: Sequence[Listener],
        spool: Spool,
        has_sink: Callable[[str], bool],
        on_ack: Callable[[float], None],
        on_shortage: Callable[[], None],
    ) -> None:
        """`on_ack` gets the seconds from each frame's arrival to its ack. `on_shortage` is called
        about once a second while some actor keeps waiting for room in the spool."""
        super().__init__(listeners)
        self.duplicates = 0
        self.accepting = True
        self.last_arrival = 0.0
        self._spool, self._has_sink, self._on_ack = spool, has_sink, on_ack
        self._unsynced: deque[_UnsyncedRun] = deque()
        self._on_shortage = on_shortage
        self._memory = IncomingMemory(self._reset)
        self._line: dict[Link, float] = {}  # since when each has waited
        self._walk_due = False
        self._last_shortage = float("-inf")

    def held_back(self) -> list[Link]:
        """The links that wait for room in the spool."""
        return [link for link in self._line if not self._fits_spool(link)]

    def accept(self, link: Link, record: WireRecord) -> bool:
        spool = self._spool
        if link.sink and not self._has_sink(link.sink):
            raise BadMessage(f"this collector has no sink named {quoted(link.sink)}", "no_sink")
        if not self.accepting:
            return False
        writer = spool.writers.hear(record.writer, link.heard)
        link.actor_id = writer.actor_id if writer.pending else record.actor_id
        if not (places := spool.writers.new_parts(writer, record.seqs)):
            self.duplicates += record.count
            self._on_duplicate(link, record)
        elif spool.admits(link.actor_id, len(record.data)):
            if (new := subset(record, places)) is not record:
                new = parse(new.data)  # as recovery will
            self.duplicates += record.count - new.count
            spool.append(new, route_to(link.sink) if link.sink else 0)
            self._await_sync(link, record)
        else:
            link.expect(len(record.data))
            return False
        return True

    def _on_duplicate(self, link: Link, record: WireRecord) -> None:
        """Its original may still be on its way to the disk, so it waits for the sync too."""
        self._await_sync(link, record)
        self.settle_synced()

    def _await_sync(self, link: Link, record: WireRecord) -> None:
        first, last = link.received + 1, link.received + record.count
        link.records_held += 1
        run = self._unsynced[-1] if self._unsynced else None
        if run and run.link is link and run.last == first - 1 and run.received_at == link.heard:
            run.last, run.serial = last, self._spool.appended
            run.records += 1
            run.size += len(record.data)
        else:
            size, serial = len(record.data), self._spool.appended
            self._unsynced.append(_UnsyncedRun(link, first, last, 1, size, serial, link.heard))
            self._memory.note_busy(link)
            self.last_arrival = link.heard

    def settle_synced(self) -> None:
        unsynced, durable = self._unsynced, self._spool.durable
        while unsynced and unsynced[0].serial <= durable:
            run = unsynced.popleft()
            run.link.settle(run.first, run.last)
            run.link.freed += run.last - run.first + 1
            run.link.freed_bytes += run.size
            run.link.records_held -= run.records
            self.owe_ack(run.link)
            self._on_ack(self._loop.time() - run.received_at)

    def on_link_closed(self, link: Link, writer: bytes | None) -> None:
        self._line.pop(link, None)
        self._memory.forget(link)
        self.on_room()
        if writer:
            self._spool.writers.close(writer)

    # ---- credit ----

    def grant(self, link: Link) -> None:
        link.terms["block_bytes"] = self._spool.quota.limit // _BLOCKS_IN_SPOOL
        if self.accepting and not link.reset and not self._fill_window(link):
            self._line.setdefault(link, self._loop.time())
            self.on_room()
        else:
            self._line.pop(link, None)

    def _fill_window(self, link: Link) -> bool:
        """Give a link the credit of its window. False if that will not let it send."""
        spool, fits = self._spool, self._fits_spool(link)
        if link.announces:
            window = self._memory.window(link, may_grow=fits)
        else:
            window = self._memory.old_window(len(self.links))
        if not fits:
            return not link.is_blocked
        if link.next_size:
            self.last_arrival = self._loop.time()  # it is on its way, as far as a drain goes
        room = spool.room(link.actor_id)
        if link.announces:  # half, since other actors take some of that room before it is used
            room //= 2
        slots = min(self._free_slots(link, window), max(1, room // max(spool.quota.least_cost, 1)))
        link.grant(
            min(link.freed_bytes + window, link.received_bytes + room), link.received + slots
        )
        # One that is blocked by its own records gets more with their ack. But if its window holds
        # only one of them, it borrows, so that the next is sent while the last is synced.
        return not (link.announces and link.is_blocked and link.next_size > min(window // 2, room))

    def _free_slots(self, link: Link, window: int) -> int:
        """Each may be used for a record of its own. Those of a block come back when it arrives."""
        further_parts = link.received - link.freed - link.records_held
        records = (window - further_parts * PART_OVERHEAD) // RECORD_OVERHEAD
        if link.announces and len(self.links) > 1:
            records = min(records, _MOST_RECORDS)
        return records - link.records_held

    def _fits_spool(self, link: Link, promised: int = 0) -> bool:
        return self._spool.admits(link.actor_id, link.next_size, promised)

    def on_room(self) -> None:
        if self._line and not self._walk_due:
            self._walk_due = True
            self._loop.call_later(_GATHER_SECONDS, self._walk_line)

    def _walk_line(self) -> None:
        self._walk_due = False
        loans, lending = self._memory.loans(), True
        for link, since in list(self._line.items()) if self.accepting else ():
            if not self._fits_spool(link):
                self._note_shortage(since)
                continue
            if not self._fill_window(link):
                fits = loans.has_room_for(link.next_size) and self._fits_spool(link, loans.expected)
                if not (lending := lending and fits):  # nor may those behind it borrow
                    continue
                self._memory.lend(link, loans)
            del self._line[link]
            self.owe_ack(link)

    def _note_shortage(self, since: float) -> None:
        now = self._loop.time()
        if now - max(since, self._last_shortage) > _SHORTAGE_SECONDS and not self._spool.problem:
            self._last_shortage = now
            self._on_shortage()

    def _reset(self, link: Link) -> None:
        link.reset = True
        self.owe_ack(link)
