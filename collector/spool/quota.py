"""How the spool's limit is shared among actors.

An actor may hold as much as is still free. Below half the limit that binds nobody. Above it, one
flooder stops at a half, two at a third each, and there is always room left for a quiet actor.
"""

from collector.spool.entry import Entry

# An entry costs at least this share of the limit, which bounds the memory of tiny records.
MAX_ENTRIES = 500_000


class Holding:
    __slots__ = ("cost", "entries")

    def __init__(self) -> None:
        self.cost = self.entries = 0


class Quota:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = self.entries = 0
        self.holdings: dict[str, Holding] = {}

    @property
    def least_cost(self) -> int:
        return self.limit // MAX_ENTRIES

    def room(self, actor_id: str | None) -> int:
        """The bytes that the actor may add; any room at all admits one record of any size."""
        holding = self.holdings.get(actor_id) if actor_id else None
        return (self.limit - self.used - (holding.cost if holding else 0) + 1) // 2

    def charge(self, entry: Entry) -> None:
        holding = self.holdings.get(entry.actor_id)
        if holding is None:
            holding = self.holdings[entry.actor_id] = Holding()
        entry.cost = cost = max(entry.size, self.limit // MAX_ENTRIES)
        holding.cost += cost
        holding.entries += 1
        self.used += cost
        self.entries += 1

    def refund(self, entry: Entry) -> None:
        holding = self.holdings[entry.actor_id]
        holding.cost -= entry.cost
        holding.entries -= 1
        if not holding.entries:
            del self.holdings[entry.actor_id]
        self.used -= entry.cost
        self.entries -= 1
