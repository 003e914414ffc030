"""One sink's share of the spool: the parts that it has yet to settle, and their order."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import pairwise

from collector.ranking import FairQueue, Weights
from collector.sinks.base import Key
from collector.spool.entry import Entry
from collector.spool.store import Spool
from collector.trajectory.ranges import Ranges
from collector.wire.part_set import PartSet


class Portion:
    """Consecutive parts of one entry: what is ranked, and what a sink takes as one record."""

    __slots__ = ("actor_id", "arrived", "count", "entry", "size", "start")

    def __init__(self, entry: Entry, start: int, stop: int) -> None:
        self.entry, self.start, self.count = entry, start, stop - start
        self.actor_id, self.arrived = entry.actor_id, entry.arrived
        self.size = (
            entry.size if self.count == entry.count else entry.size * self.count // entry.count
        )

    @property
    def places(self) -> range:
        return range(self.start, self.start + self.count)

    @property
    def key(self) -> Key:
        entry = self.entry
        return entry.writer, entry.seqs[self.start] if self.start else entry.seq


def _cut(portion: Portion, most: int) -> tuple[Portion, Portion | None]:
    if portion.count <= most:
        return portion, None
    entry, start = portion.entry, portion.start
    return Portion(entry, start, start + most), Portion(entry, start + most, start + portion.count)


class Backlog:
    """The parts that one sink has yet to settle. Its length counts them.

    Each is in one portion, which is either in the ranking or taken by the sink. The backlog holds
    an entry in the spool until all its parts are settled, and the last backlog to let go releases
    it.
    """

    def __init__(self, spool: Spool, weights: Weights, committed: PartSet | None = None) -> None:
        """Parts in `committed`, which may grow, are settled instead of being taken."""
        self._committed = PartSet() if committed is None else committed
        self.ranking: FairQueue[Portion] = FairQueue(weights)
        self.taken: dict[Key, Portion] = {}
        self.cost = 0
        self._spool = spool
        self._parts = 0
        self._pending: OrderedDict[Entry, None] = OrderedDict()  # oldest first
        # The same entries again, so that a checkpoint need not walk them all.
        self._by_writer: defaultdict[bytes, OrderedDict[Entry, None]] = defaultdict(OrderedDict)
        self._settled: dict[Entry, Ranges] = {}  # of blocks that are settled in part; from 1

    def __len__(self) -> int:
        return self._parts

    @property
    def oldest(self) -> Entry | None:
        return next(iter(self._pending), None)

    def add(self, entry: Entry, first_part: int = 0) -> None:
        entry.holders += 1
        self._pending[entry] = self._by_writer[entry.writer][entry] = None
        self.cost += entry.cost
        self._parts += entry.count - first_part
        self.ranking.push(Portion(entry, first_part, entry.count))
        if first_part:
            self._settled[entry] = Ranges([(1, first_part)])

    def take(self, count: int, size: int, now: float, *, cut: bool) -> list[Portion]:
        """Up to `count` portions; or, with `cut`, portions of up to `count` parts in all."""
        chosen: list[Portion] = []
        while self.ranking and count > 0 and (size > 0 or not chosen):
            portion = self.ranking.pop(now, partial(_cut, most=count) if cut else None)
            if self._committed.by_writer and self._settle_committed(portion):
                self._restore([portion])
            elif self.taken.setdefault(portion.key, portion) is portion:
                chosen.append(portion)
                count -= portion.count if cut else 1
                size -= portion.size
            else:  # a forgotten writer sent its first part again, and the original is on its way
                self._settle_places(portion.entry, portion.places[:1])
                self._restore([portion])
        return chosen

    def give_back(self, portions: Iterable[Portion]) -> None:
        """Portions that are no longer taken are passed over."""
        self._restore([p for p in list(portions) if self.is_taken(p) and self.taken.pop(p.key)])

    def is_taken(self, portion: Portion) -> bool:
        return self.taken.get(portion.key) is portion

    def settle(self, key: Key, parts: range | None = None) -> int:
        """Settle a taken portion, or the parts at these places in it. Returns how many that was."""
        if (portion := self.taken.get(key)) is None:
            return 0
        before, places = self._parts, portion.places
        if chosen := places if parts is None else places[parts.start : parts.stop]:
            self._settle_places(portion.entry, chosen)
        settled = self._settled.get(portion.entry)
        if portion.entry not in self._pending or (
            settled and settled.next_gap(places.start + 1) > places.stop
        ):
            del self.taken[key]
        return before - self._parts

    def skip_down_to(self, cost: int, keep: int) -> int:
        """Drop the oldest entries, but leave `keep`. Returns how many parts that was."""
        before = self._parts
        while self.cost > cost and len(self._pending) > keep:
            self._skip(next(iter(self._pending)))
        return before - self._parts

    def first_pending(self) -> tuple[dict[bytes, int], dict[bytes, int]]:
        """For each writer, the serial of its first entry; and how many parts that has settled."""
        firsts = {writer: next(iter(own)) for writer, own in self._by_writer.items()}
        settled = {w: self._settled[e].through for w, e in firsts.items() if e in self._settled}
        return {writer: entry.serial for writer, entry in firsts.items()}, settled

    def has_writer(self, writer: bytes) -> bool:
        return writer in self._by_writer

    def _settle_committed(self, portion: Portion) -> bool:
        """False if it has no such part."""
        entry, start = portion.entry, portion.start
        seqs = entry.seqs[start : start + portion.count]
        rest = self._committed.places_missing(entry.writer, seqs)
        edges = [range(0), *rest, range(portion.count, portion.count)]
        runs = [range(start + a.stop, start + b.start) for a, b in pairwise(edges)]
        for run in filter(None, runs):
            self._settle_places(entry, run)
        return any(runs)

    def _skip(self, entry: Entry) -> None:
        for seq in entry.seqs:
            if (taken := self.taken.get((entry.writer, seq))) and taken.entry is entry:
                del self.taken[entry.writer, seq]
        self.ranking.drop_while(entry.actor_id, lambda portion: portion.entry is entry)
        self._settle_places(entry, range(entry.count))

    def _restore(self, portions: list[Portion]) -> None:
        self.ranking.restore([rest for portion in portions for rest in self._unsettled(portion)])

    def _unsettled(self, portion: Portion) -> list[Portion]:
        entry = portion.entry
        if (settled := self._settled.get(entry)) is None:
            return [portion] if entry in self._pending else []
        runs = settled.missing(portion.start + 1, portion.start + portion.count)
        return [Portion(entry, run.start - 1, run.stop - 1) for run in runs]

    def _settle_places(self, entry: Entry, places: range) -> None:
        if len(places) == entry.count and entry not in self._settled:  # nearly always
            self._parts -= entry.count
        else:
            settled = self._settled.setdefault(entry, Ranges())
            self._parts -= sum(map(len, settled.add(places.start + 1, places.stop)))
            if settled.through < entry.count:
                self._spool.note_change()
                return
            del self._settled[entry]
        own = self._by_writer[entry.writer]
        del self._pending[entry], own[entry]
        if not own:
            del self._by_writer[entry.writer]
        self.cost -= entry.cost
        entry.holders -= 1
        self._spool.release([] if entry.holders else [entry])
