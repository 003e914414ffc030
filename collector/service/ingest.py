"""Actors' records into the spool: dedupe, credit, and the ack that follows the sync."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from collector.errors import BadMessage
from collector.limits import KIB, MIB
from collector.spool.entry import route_to
from collector.spool.store import Spool
from collector.text import quoted
from collector.transport.base import Listener
from collector.transport.receiver import Link, Receiver
from collector.wire.record import Record

# Credit bounds what senders have on its way to us, and so our memory.
_POOL_BYTES = 96 * MIB  # shared by the links that have sent lately
_LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 64 * KIB, 16 * MIB
_SLOT_BYTES = 2 * KIB  # what a record takes in memory, however small it is
_LATELY_SECONDS = 2.0


@dataclass(slots=True)
class _Run:
    """Consecutive records of one link, which are settled once the spool has synced `serial`."""

    link: Link
    first: int
    last: int
    size: int
    serial: int
    received_at: float


class Ingest(Receiver):
    def __init__(
        self,
        listeners: Sequence[Listener],
        spool: Spool,
        has_sink: Callable[[str], bool],
        on_ack: Callable[[float], None],
    ) -> None:
        """`on_ack` gets the seconds from each frame's arrival to its ack."""
        super().__init__(listeners)
        self.duplicates = 0
        self.giving_credit = self.accepting = True
        self.last_arrival = 0.0
        self._spool, self._has_sink, self._on_ack = spool, has_sink, on_ack
        self._unsynced: deque[_Run] = deque()
        self._starved: dict[Link, None] = {}
        self._relief_due = False
        self._lately: set[Link] = set()
        self._lately_since, self._busy_links = 0.0, 0

    @property
    def held_back(self) -> int:
        """The links that wait for room in the spool."""
        return len(self._starved)

    def accept(self, link: Link, record: Record) -> bool:
        spool = self._spool
        if link.sink and not self._has_sink(link.sink):
            raise BadMessage(f"this collector has no sink named {quoted(link.sink)}", "no_sink")
        if not self.accepting:
            return False
        writer = spool.writers.hear(record.writer, link.heard)
        link.actor_id = writer.actor_id if writer.pending else record.actor_id
        if spool.writers.is_duplicate(writer, record.seq):
            self.duplicates += 1
            self._on_duplicate(link, record)
        elif spool.room(link.actor_id) > 0:
            spool.append(record, route_to(link.sink) if link.sink else 0)
            self._await_sync(link, record)
        else:
            return False
        return True

    def _on_duplicate(self, link: Link, record: Record) -> None:
        """Its original may still be on its way to the disk, so it waits for the sync too."""
        self._await_sync(link, record)
        self.settle_synced()

    def _await_sync(self, link: Link, record: Record) -> None:
        number = link.received + 1
        run = self._unsynced[-1] if self._unsynced else None
        if run and run.link is link and run.last == number - 1 and run.received_at == link.heard:
            run.last, run.serial = number, self._spool.appended
            run.size += len(record.data)
        else:
            size = len(record.data)
            self._unsynced.append(
                _Run(link, number, number, size, self._spool.appended, link.heard)
            )
            self._lately.add(link)
            self.last_arrival = link.heard

    def settle_synced(self) -> None:
        unsynced, durable = self._unsynced, self._spool.durable
        while unsynced and unsynced[0].serial <= durable:
            run = unsynced.popleft()
            run.link.settle(run.first, run.last)
            run.link.freed += run.last - run.first + 1
            run.link.freed_bytes += run.size
            self.owe_ack(run.link)
            self._on_ack(self._loop.time() - run.received_at)

    def grant(self, link: Link) -> None:
        """In a drain, only a link that never had credit gets any: its sender was just too late."""
        if not (self.accepting and (self.giving_credit or not link.slots)):
            return
        window, room = self._window(), self._spool.room(link.actor_id)
        if room > 0:
            slots = max(1, room // max(self._spool.quota.least_cost, 1))
            link.grant(
                min(link.freed_bytes + window, link.received_bytes + room),
                min(link.freed + window // _SLOT_BYTES, link.received + slots),
            )
        if room <= 0 and not link.has_credit():
            self._starved[link] = None
        else:
            self._starved.pop(link, None)

    def on_room(self) -> None:
        if self._starved and not self._relief_due:
            self._relief_due = True
            self._loop.call_later(0.002, self._relieve)

    def _relieve(self) -> None:
        self._relief_due = False
        for link in self._starved:
            if self._spool.room(link.actor_id) > 0:
                self.owe_ack(link)

    def farewell(self, link: Link, writer: bytes | None) -> None:
        self._starved.pop(link, None)
        self._lately.discard(link)
        if writer:
            self._spool.writers.close(writer)

    def _window(self) -> int:
        if self._loop.time() - self._lately_since > _LATELY_SECONDS:
            self._lately_since, self._busy_links = self._loop.time(), len(self._lately)
            self._lately.clear()
        # Idle links keep their credit, so a crowd of them must not each be given the most.
        sharing = max(self._busy_links, len(self._lately), len(self.links) // 8, 1)
        return max(_LEAST_WINDOW_BYTES, min(_MOST_WINDOW_BYTES, _POOL_BYTES // sharing))
