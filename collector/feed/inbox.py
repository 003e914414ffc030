"""The parts that `get` gives: what has come, what is held, and what is done.

One episode can arrive cut in different ways, so a part is a repeat only if its whole `PartKey`
matches. One that comes again while it waits or is held adds its ticket to the first one's; one that
comes again after its ack is acked at once.
"""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from collector.feed.handover import Handover, Waker, drain
from collector.feed.inlet import Arrival, Inlet
from collector.feed.stats import FeedStats
from collector.wire.record import WireRecord

REMEMBERED_PARTS = 200_000  # acked parts whose repeats are dropped; about 60 MB when full
# Past this, the oldest are forgotten, and come again after a restart; about 400 MB when full.
MAX_UNACKED_PARTS = 500_000

PartName: TypeAlias = tuple[str, int]  # id, part
PartKey: TypeAlias = tuple[str, int, int, int, bool]  # id, part, first_step, length, last
TakenPart: TypeAlias = tuple[PartKey, WireRecord, int]  # with its place in that record

log = logging.getLogger(__name__)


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


class Inbox(Handover[tuple[_UnackedPart, WireRecord, int, Any]]):
    """Gives each part once, and reports a ticket as acked only after the learner has acked it."""

    def __init__(self, inlet: Inlet, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(inlet, loop)
        self.stats = FeedStats()
        # The tables, oldest first.
        self._unacked: OrderedDict[PartName, tuple[_UnackedPart, ...]] = OrderedDict()
        self._done: OrderedDict[PartKey, None] = OrderedDict()
        self._later_parts: dict[str, set[int]] = {}  # the numbers above 0 in `_unacked`
        self._ticket_count = 0  # in `_unacked`
        self._has_forgotten = False
        # The news for the next report.
        self._taken: deque[Any] = deque()
        self._acked: deque[_UnackedPart] = deque()
        self._refused: deque[tuple[_UnackedPart, str]] = deque()
        self._annotations: deque[Arrival] = deque()
        self._acked_annotations: deque[Any] = deque()  # tickets
        self.keeps_annotations = False  # for `take_annotations`; else they are settled unseen

    # ---- on any thread ----

    def take(self, waker: Waker | None = None) -> TakenPart | None:
        """The next part. If there is none, `waker` is called once when that may have changed."""
        if (waiting := self._pop(waker)) is None:
            return None
        part, record, place, ticket = waiting
        self._taken.append(ticket)
        part.held = True
        if self._sleep:  # saves the call, for each part
            self._plan_report()
        return part.key, record, place

    def take_annotations(self) -> Iterator[tuple[WireRecord, Callable[[], None]]]:
        """The records of annotations that have come, each with a function that acks it."""
        while self._annotations:
            record, tickets = self._annotations.popleft()
            self._taken += tickets
            self._plan_report()
            yield record, partial(self._ack_annotations, list(tickets))

    def _ack_annotations(self, tickets: list[Any]) -> None:
        self._acked_annotations += tickets
        tickets.clear()
        self._plan_report()

    def ack(self, which: PartKey | PartName) -> int:
        """Ack that part, or all of that name, if `take` has given them. Returns how many."""
        parts = self._release(which)
        self._acked.extend(parts)
        if self._sleep:
            self._plan_report()
        return len(parts)

    def ack_id(self, id: str) -> bool:
        """Ack and count all parts of an episode that `take` has given. False if there are none."""
        count = sum([self.ack((id, part)) for part in (0, *self._later_parts.get(id, ()))])
        self.stats.acked += count
        return count > 0

    def refuse(self, which: PartKey | PartName, reason: str) -> None:
        self._refused.extend([(part, reason) for part in self._release(which)])
        self.stats.refused += 1
        self._plan_report()

    def _release(self, which: PartKey | PartName) -> list[_UnackedPart]:
        """The held parts that `which` means, which are then no longer held."""
        parts = named = self._unacked.get(which[:2], ())
        if len(named) == 1 and (part := named[0]).key == which and part.held:  # nearly always
            part.held = False
            return [part]
        if len(which) > 2:
            parts = tuple([part for part in named if part.key == which])
            if not parts and len(named) == 1 and which not in self._done:
                parts = named  # the learner has cropped or padded it, and no other can be meant
        released = [part for part in parts if part.held]
        for part in released:
            part.held = False
        return released

    # ---- on the I/O thread ----

    def deliver(self, arrivals: Sequence[Arrival]) -> None:
        if self.closed:
            return
        for record, tickets in arrivals:
            if record.is_annotation:  # `get` never shows one
                self._annotations.append((record, tickets))
                self._plan_report()
                continue
            for place, key in enumerate(_part_keys(record)):
                self._admit(key, record, place, tickets[place])
        while self._ticket_count > MAX_UNACKED_PARTS:
            self._forget_oldest()
        self.wake()

    def clear(self) -> None:
        """Forget all that has come, unreported, for a feed that is read in another way."""
        for table in (self._waiting, self._unacked, self._taken, self._annotations):
            table.clear()
        self._later_parts.clear()

    def report(self) -> None:
        if not self.keeps_annotations:
            for _, ack in self.take_annotations():
                ack()
        # Takes are read last, so that no ack is reported before its take.
        acked_parts, refused_parts = drain(self._acked), drain(self._refused)
        acked = drain(self._acked_annotations)
        taken = drain(self._taken)
        for part in acked_parts:
            self._done[part.key] = None
            acked += self._remove(part)
        for _ in range(len(self._done) - REMEMBERED_PARTS):
            self._done.popitem(last=False)
        refused = [(ticket, why) for part, why in refused_parts for ticket in self._remove(part)]
        if taken or acked or refused:
            self._inlet.update(taken, acked, refused)

    def _has_news(self) -> bool:
        unseen = self._annotations and not self.keeps_annotations
        return any((self._taken, self._acked, self._refused, self._acked_annotations, unseen))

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
            if key[1]:
                self._later_parts.setdefault(key[0], set()).add(key[1])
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
                if name[1]:
                    self._forget_later_part(*name)
            else:
                self._unacked[name] = tuple(other for other in named if other is not part)
        return tickets

    def _forget_later_part(self, id: str, part: int) -> None:
        (numbers := self._later_parts[id]).remove(part)
        if not numbers:
            del self._later_parts[id]

    def _forget_oldest(self) -> None:
        self._remove(next(iter(self._unacked.values()))[0])
        if not self._has_forgotten:
            self._has_forgotten = True
            log.warning(
                "over %d parts are not acked: the feed forgets the oldest, which come again after "
                "a restart even if they are acked later",
                MAX_UNACKED_PARTS,
            )
