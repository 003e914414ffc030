"""One sink's share of the spool: the entries that it has yet to settle, and their order."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable

from collector.ranking import FairQueue, Weights
from collector.sinks.base import Key
from collector.spool.entry import Entry
from collector.spool.store import Spool


class Backlog:
    """The entries that one sink has yet to settle.

    Each is either in the ranking or taken by the sink, never both. The backlog holds each of them
    in the spool, and the last backlog to let go of an entry releases it there.
    """

    def __init__(self, spool: Spool, weights: Weights) -> None:
        self.ranking: FairQueue[Entry] = FairQueue(weights)
        self.pending: OrderedDict[Entry, None] = OrderedDict()  # oldest first
        self.taken: dict[Key, Entry] = {}
        self.cost = 0
        self._spool = spool
        # The same entries again, so that a checkpoint need not walk them all.
        self._by_writer: defaultdict[bytes, OrderedDict[Entry, None]] = defaultdict(OrderedDict)

    def __len__(self) -> int:
        return len(self.pending)

    @property
    def oldest(self) -> Entry | None:
        return next(iter(self.pending), None)

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.holders += 1
            self.pending[entry] = self._by_writer[entry.writer][entry] = None
            self.ranking.push(entry)
            self.cost += entry.cost

    def take(self, count: int, size: int, now: float) -> list[Entry]:
        chosen: list[Entry] = []
        while self.ranking and len(chosen) < count and (size > 0 or not chosen):
            entry = self.ranking.pop(now)
            if self.taken.setdefault((entry.writer, entry.seq), entry) is entry:
                chosen.append(entry)
                size -= entry.size
            else:  # a forgotten writer sent it again, and the original is on its way
                self._forget([entry])
        return chosen

    def give_back(self, entries: Iterable[Entry]) -> None:
        """Entries that are no longer taken are passed over."""
        taken = self.taken
        self.ranking.restore([e for e in list(entries) if taken.pop((e.writer, e.seq), None)])

    def settle(self, keys: Iterable[Key]) -> list[Entry]:
        taken = self.taken
        entries = [taken.pop(key) for key in keys if key in taken]
        self._forget(entries)
        return entries

    def skip_down_to(self, cost: int, keep: int) -> int:
        """Drop the oldest entries, but leave `keep`. Returns how many."""
        skipped = 0
        while self.cost > cost and len(self.pending) > keep:
            entry = next(iter(self.pending))
            if self.taken.get((entry.writer, entry.seq)) is entry:
                del self.taken[entry.writer, entry.seq]
            else:
                self.ranking.drop_oldest(entry.actor_id)
            self._forget([entry])
            skipped += 1
        return skipped

    def first_pending(self) -> dict[bytes, int]:
        return {writer: next(iter(own)).serial for writer, own in self._by_writer.items()}

    def has_writer(self, writer: bytes) -> bool:
        return writer in self._by_writer

    def _forget(self, entries: list[Entry]) -> None:
        for entry in entries:
            own = self._by_writer[entry.writer]
            del self.pending[entry], own[entry]
            if not own:
                del self._by_writer[entry.writer]
            self.cost -= entry.cost
            entry.holders -= 1
        if entries:
            self._spool.release([entry for entry in entries if not entry.holders])
