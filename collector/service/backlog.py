"""One sink's share of the spool: the entries that it has yet to settle, and their order."""

from collections import OrderedDict
from collections.abc import Iterable

from collector.ranking import FairQueue, Weights
from collector.sinks.base import Key, Progress
from collector.spool.entry import Entry
from collector.spool.store import Spool


class Backlog:
    """Every pending entry is either in the ranking or taken."""

    def __init__(self, spool: Spool, weights: Weights) -> None:
        self.ranking: FairQueue[Entry] = FairQueue(weights)
        self.pending: OrderedDict[Entry, None] = OrderedDict()  # oldest first
        self.taken: dict[Key, Entry] = {}
        self.cost = 0
        self._spool = spool

    def __len__(self) -> int:
        return len(self.pending)

    @property
    def oldest(self) -> Entry | None:
        return next(iter(self.pending), None)

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.holders += 1
            self.pending[entry] = None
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

    def settle_through(self, progress: Progress) -> int:
        """Settle all that a destination already holds. Nothing may be taken."""
        held = [e for e in self.pending if e.seq <= progress.get(e.writer, 0)] if progress else []
        if held:
            self._forget(held)
            self.ranking.clear()
            for entry in self.pending:
                self.ranking.push(entry)
        return len(held)

    def skip_down_to(self, cost: int) -> int:
        """Drop the oldest entries, but never the only one. Returns how many."""
        skipped = 0
        while self.cost > cost and len(self.pending) > 1:
            entry = next(iter(self.pending))
            if self.taken.get((entry.writer, entry.seq)) is entry:
                del self.taken[entry.writer, entry.seq]
            else:
                self.ranking.drop_oldest(entry.actor_id)
            self._forget([entry])
            skipped += 1
        return skipped

    def first_pending(self) -> dict[bytes, int]:
        return {entry.writer: entry.serial for entry in reversed(self.pending)}

    def _forget(self, entries: list[Entry]) -> None:
        for entry in entries:
            del self.pending[entry]
            self.cost -= entry.cost
            entry.holders -= 1
        if entries:
            self._spool.release([entry for entry in entries if not entry.holders])
