"""The tickets of parts that a feed gathers into something larger, by writer and `seq`."""

import logging
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

from collector.feed.stats import FeedStats
from collector.trajectory.ranges import Ranges
from collector.wire.record import WireRecord

log = logging.getLogger(__name__)


class Tally:
    """The counts of one inbox, and the tickets that it has yet to pass to its inlet."""

    def __init__(self) -> None:
        self.stats = FeedStats()
        self.tickets = 0  # one for each time that an unsettled part came
        self.acked: list[Any] = []
        self.refused: list[tuple[Any, str]] = []
        self._topics: set[str] = set()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            log.warning("%s", message)


class WriterTickets:
    """A part that comes again adds its ticket to the first one's, or is acked if that one is."""

    def __init__(self, tally: Tally) -> None:
        self.settled = Ranges()
        self.last_message = 0  # its number in a stream
        self.heard_at = 0  # the bytes that the feed had gathered by then, from all writers
        self._tally = tally
        self._tickets: dict[int, Any] = {}  # of the unsettled
        self._repeats: dict[int, list[Any]] = {}  # the further tickets of those

    @property
    def is_idle(self) -> bool:
        return not self._tickets

    def ticket(self, seq: int) -> Any:
        """The first that an unsettled part came with."""
        return self._tickets[seq]

    def note_arrival(self, record: WireRecord, tickets: Sequence[Any]) -> dict[int, Any]:
        """Deals with the repeats. Returns the other parts."""
        tally, new = self._tally, dict(zip(record.seqs, tickets, strict=True))
        for seq in self._tickets.keys() & new.keys():
            self._repeats.setdefault(seq, []).append(new.pop(seq))
            tally.tickets += 1
        tally.acked += map(new.pop, among(self.settled, new))
        tally.stats.duplicates += record.count - len(new)
        tally.tickets += len(new)
        self._tickets |= new
        return new

    def settle(self, seqs: Collection[int]) -> None:
        self._tally.acked += self.forget(seqs)
        self.settled.add_all(sorted(seqs))

    def forget(self, seqs: Collection[int]) -> list[Any]:
        """Returns the tickets of these parts, which are unsettled."""
        tickets = list(map(self._tickets.pop, seqs))
        if self._repeats:
            tickets += chain.from_iterable(map(self._repeats.pop, self._repeats.keys() & seqs))
        self._tally.tickets -= len(tickets)
        return tickets


def among(runs: Ranges, seqs: Collection[int]) -> list[int]:
    """Those of some rising numbers that are in the set."""
    if next(iter(seqs), 0) > runs.highest:  # nearly always
        return []
    return list(filter(runs.__contains__, seqs))
