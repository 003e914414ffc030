"""How the spool's limit is shared among actors.

An actor may hold as much as is still free, counting the record that it adds. Below half the limit
that binds nobody. Above it, one flooder stops at a half, two at a third each, and there is always
room left for a quiet actor.

A record may be larger than any room that its actor will ever have. So an actor that holds nothing
may overflow with one record, if no other overflows just then. What does not fit lies on top of the
limit, and takes nobody's room.
"""

from collector.spool.entry import Entry

# An entry costs at least this share of the limit, which bounds the memory of tiny records.
MAX_ENTRIES = 500_000
_SEQS_PER_ENTRY = 32  # a block that lists each `seq` takes the memory of more entries


class Holding:
    __slots__ = ("cost", "parts")

    def __init__(self) -> None:
        self.cost = self.parts = 0


class Quota:
    """What each actor holds in the spool, and so how much it may add."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = self.parts = 0
        self.holdings: dict[str, Holding] = {}
        # For status: the shares of those that others recorded, by the holder and the recorder.
        self.forwarded: dict[tuple[str, str], Holding] = {}
        self._overflowing: Entry | None = None
        self._overflow_bytes = 0

    @property
    def least_cost(self) -> int:
        return self.limit // MAX_ENTRIES

    def room(self, actor_id: str | None, on_disk: int) -> int:
        """The bytes that the actor may add. `on_disk` counts what is not yet reclaimed, too."""
        holding = self.holdings.get(actor_id) if actor_id else None
        free = self.limit + self._overflow_bytes - max(self.used, on_disk)
        return (free - (holding.cost if holding else 0) + 1) // 2

    def may_overflow(self, actor_id: str | None) -> bool:
        return self._overflowing is None and actor_id not in self.holdings

    def charge(self, entry: Entry, on_disk: int) -> None:
        entries = 1 + len(entry.seqs_with_gaps or ()) // _SEQS_PER_ENTRY
        entry.cost = cost = max(entry.size, entries * self.least_cost)
        holding = self.holdings.get(entry.actor_id)
        if holding is None:
            if self._overflowing is None and cost > (room := self.room(None, on_disk)):
                self._overflowing, self._overflow_bytes = entry, cost - max(room, 0)
            holding = self.holdings[entry.actor_id] = Holding()
        holding.cost += cost
        holding.parts += entry.count
        self.used += cost
        self.parts += entry.count
        if entry.recorded_by:
            self._count_forwarded((entry.actor_id, entry.recorded_by), cost, entry.count)

    def refund(self, entry: Entry) -> None:
        if entry is self._overflowing:
            self._overflowing, self._overflow_bytes = None, 0
        holding = self.holdings[entry.actor_id]
        holding.cost -= entry.cost
        holding.parts -= entry.count
        if not holding.parts:
            del self.holdings[entry.actor_id]
        self.used -= entry.cost
        self.parts -= entry.count
        if entry.recorded_by:
            self._count_forwarded((entry.actor_id, entry.recorded_by), -entry.cost, -entry.count)

    def _count_forwarded(self, key: tuple[str, str], cost: int, parts: int) -> None:
        share = self.forwarded.setdefault(key, Holding())
        share.cost += cost
        share.parts += parts
        if not share.parts:
            del self.forwarded[key]
