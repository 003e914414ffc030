"""Between a feed's I/O thread and the learner's: what has come, what is held, and what is done.

One episode can arrive cut in different ways, so a part is a repeat only if its whole `PartKey`
matches. One that comes again while it waits or is held adds its ticket to the first one's; one that
comes again after its ack is acked at once.

There is no lock, since a signal handler or the garbage collector may close the feed between any two
instructions of any thread. Only the I/O thread changes the tables. The learner's threads look
things up in them, and pass their news through deques, whose appends and pops are atomic.
"""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from collector.transport.base import Arrival, Inlet
from collector.wire.record import WireRecord

REMEMBERED_PARTS = 200_000  # acked parts whose repeats are dropped; about 60 MB when full
# Past this, the oldest are forgotten, and come again after a restart; about 400 MB when full.
MAX_UNACKED_PARTS = 500_000
_REPORT_SECONDS = 0.005  # how long takes and acks may gather into one report

PartName: TypeAlias = tuple[str, int]  # id, part
PartKey: TypeAlias = tuple[str, int, int, int, bool]  # id, part, first_step, length, last
TakenPart: TypeAlias = tuple[PartKey, WireRecord, int]  # with its place in that record
T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class FeedStats:
    received: int = 0  # parts that `get` gave
    acked: int = 0
    duplicates: int = 0  # dropped, because they had come before
    stale: int = 0  # dropped by `max_lag`
    refused: int = 0  # could not be decoded; they are the sender's dead letters


@dataclass(slots=True, eq=False)
class _UnackedPart:
    key: PartKey
    tickets: list[Any]  # one for each time that it came; none once it is settled or forgotten
    held: bool = False  # the learner has taken it, and has not yet acked it


def _part_keys(record: WireRecord) -> Iterable[PartKey]:
    if (block := record.block) is not None:
        return zip(*map(block.values, ("id", "part", "first_step", "length", "last")), strict=True)
    header, get = record.header, record.header.get
    return [
        (header["id"], get("part", 0), get("first_step", 0), header["length"], get("last", True))
    ]


class Inbox:
    """Gives each part once, and reports a ticket as acked only after the learner has acked it."""

    def __init__(self, inlet: Inlet, loop: asyncio.AbstractEventLoop) -> None:
        self.stats = FeedStats()
        self.closed = False
        self._inlet, self._loop = inlet, loop
        self._waiting: deque[tuple[_UnackedPart, WireRecord, int, Any]] = deque()
        self._wakers: dict[Callable[[], None], None] = {}
        # The tables, oldest first.
        self._unacked: OrderedDict[PartName, tuple[_UnackedPart, ...]] = OrderedDict()
        self._done: OrderedDict[PartKey, None] = OrderedDict()
        self._ticket_count = 0  # in `_unacked`
        self._has_forgotten = False
        # The news for the next report.
        self._taken: deque[Any] = deque()
        self._acked: deque[_UnackedPart] = deque()
        self._refused: deque[tuple[_UnackedPart, str]] = deque()
        self._polling = False
        self._sleep = [True]  # a new list each time that polling stops, emptied once it is woken

    # ---- on any thread ----

    def take(self, waker: Callable[[], None] | None = None) -> TakenPart | None:
        """The next part. If there is none, `waker` is called once when that may have changed."""
        if waker and not self._waiting:
            self._wakers[waker] = None  # before the last look, so that no arrival is missed
        if self.closed:
            return None
        try:
            part, record, place, ticket = self._waiting.popleft()
        except IndexError:
            if waker and waker not in self._wakers:  # another thread was quicker
                return self.take(waker)
            if waker and self._taken:  # the sender may be waiting for this very credit
                self._loop.call_soon_threadsafe(self.report)
            return None
        self._taken.append(ticket)
        part.held = True
        self._plan_report()
        return part.key, record, place

    def forget_waker(self, waker: Callable[[], None]) -> None:
        self._wakers.pop(waker, None)

    def ack(self, which: PartKey | PartName) -> int:
        """Ack that part, or all of that name, if `take` has given them. Returns how many."""
        parts = self._release(which)
        self._acked.extend(parts)
        self._plan_report()
        return len(parts)

    def refuse(self, which: PartKey | PartName, reason: str) -> None:
        self._refused.extend([(part, reason) for part in self._release(which)])
        self.stats.refused += 1
        self._plan_report()

    def close(self) -> None:
        self.closed = True
        self._waiting.clear()
        self._wake()

    def _release(self, which: PartKey | PartName) -> list[_UnackedPart]:
        """The held parts that `which` means, which are then no longer held."""
        parts = named = self._unacked.get(which[:2], ())
        if len(which) > 2 and not (len(named) == 1 and named[0].key == which):
            parts = tuple([part for part in named if part.key == which])
            if not parts and len(named) == 1 and which not in self._done:
                parts = named  # the learner has cropped or padded it, and no other can be meant
        released = [part for part in parts if part.held]
        for part in released:
            part.held = False
        return released

    def _plan_report(self) -> None:
        if (sleep := self._sleep) and not self.closed:
            self._loop.call_soon_threadsafe(self._start_polling)
            sleep.clear()

    def _wake(self) -> None:
        for waker in self._wakers.copy():
            self.forget_waker(waker)
            waker()

    # ---- on the I/O thread ----

    def deliver(self, arrivals: Sequence[Arrival]) -> None:
        if self.closed:
            return
        for record, tickets in arrivals:
            for place, key in enumerate(_part_keys(record)):
                self._admit(key, record, place, tickets[place])
        while self._ticket_count > MAX_UNACKED_PARTS:
            self._forget_oldest()
        self._wake()

    def report(self) -> None:
        """Tell the inlet what has happened since the last report."""
        # Takes are read last, so that no ack is reported before its take.
        acked_parts, refused_parts = _drain(self._acked), _drain(self._refused)
        taken = _drain(self._taken)
        acked: list[Any] = []
        for part in acked_parts:
            self._done[part.key] = None
            acked += self._remove(part)
        while len(self._done) > REMEMBERED_PARTS:
            self._done.popitem(last=False)
        refused = [(ticket, why) for part, why in refused_parts for ticket in self._remove(part)]
        if taken or acked or refused:
            self._inlet.update(taken, acked, refused)

    def _admit(self, key: PartKey, record: WireRecord, place: int, ticket: Any) -> None:
        name = key[:2]
        named = self._unacked.get(name, ())
        self._ticket_count += 1
        for part in named:
            if part.key == key:
                part.tickets.append(ticket)
                break
        else:
            part = _UnackedPart(key, [ticket])
            self._unacked[name] = (*named, part)
            if key not in self._done:
                self._waiting.append((part, record, place, ticket))
                return
            self._acked.append(part)
        self.stats.duplicates += 1
        self._taken.append(ticket)
        self._plan_report()

    def _remove(self, part: _UnackedPart) -> list[Any]:
        """Take a part out of `_unacked`, if it is still there. Returns its tickets."""
        tickets, part.tickets = part.tickets, []
        if tickets:
            self._ticket_count -= len(tickets)
            name = part.key[:2]
            if len(named := self._unacked[name]) == 1:
                del self._unacked[name]
            else:
                self._unacked[name] = tuple(other for other in named if other is not part)
        return tickets

    def _forget_oldest(self) -> None:
        self._remove(next(iter(self._unacked.values()))[0])
        if not self._has_forgotten:
            self._has_forgotten = True
            log.warning(
                "over %d parts are not acked: the feed forgets the oldest, which come again after "
                "a restart even if they are acked later",
                MAX_UNACKED_PARTS,
            )

    def _start_polling(self) -> None:
        if not self._polling:
            self._poll()

    def _poll(self) -> None:
        """Poll while there is news, so that a busy learner need not wake this thread each time."""
        self._sleep = [True]  # before the look: whoever adds news after it starts the next poll
        self._polling = bool(self._taken or self._acked or self._refused) and not self.closed
        if self._polling:
            self._sleep.clear()
            self._loop.call_later(_REPORT_SECONDS, self._poll)
            self.report()


def _drain(news: deque[T]) -> list[T]:
    return [news.popleft() for _ in range(len(news))]
