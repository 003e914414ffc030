"""What has been acknowledged, in all and by actor."""

import asyncio
import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from collector.service.lanes import Lanes
from collector.spool.quota import Quota
from collector.spool.store import Spool
from collector.transport.receiver import Link
from collector.wire.record import WireRecord

_REMEMBERED_ACTORS = 10_000
_LISTED_ACTORS = 1000
_RATE_SECONDS = 5.0  # the time constant of an actor's rate


@dataclass(slots=True)
class ActorActivity:
    seen: float
    trajectories: int = 0
    steps: int = 0
    recent_steps: float = 0.0

    def steps_per_second(self, now: float) -> float:
        return self.recent_steps * math.exp((self.seen - now) / _RATE_SECONDS) / _RATE_SECONDS


class Activity:
    """Counts for `/status` and the metrics. Nothing is decided by them."""

    def __init__(self) -> None:
        self.trajectories = self.parts = self.steps = self.bytes = 0
        self.actors: OrderedDict[str, ActorActivity] = OrderedDict()  # the latest last

    def add(self, records: Iterable[WireRecord], now: float) -> None:
        for record in records:
            steps, ended = (record.steps, record.endings) if record.has_episodes else (0, 0)
            self.trajectories += ended
            self.parts += record.count
            self.steps += steps
            self.bytes += len(record.data)
            actor = self.actors.get(record.actor_id)
            if actor is None or actor.seen != now:
                actor = self._touch(record.actor_id, now)
            actor.trajectories += ended
            actor.steps += steps
            actor.recent_steps += steps

    def by_actor(self, spool: Spool, lanes: Lanes, waiting: list[Link]) -> list[dict[str, Any]]:
        """Rows for `/status`: the actors with the largest backlogs, and then the most recent."""
        now = asyncio.get_running_loop().time()
        seen, (costs, parts) = self.actors, _backlogs(spool.quota)
        ranked_as = {recorder: holder for holder, recorder in spool.quota.forwarded}
        rankings = [lane.backlog.ranking for lane in lanes]
        names = dict.fromkeys([*reversed(seen), *parts])
        held_back = {link.actor_id for link in waiting}
        rows = []
        for name in heapq.nlargest(_LISTED_ACTORS, names, lambda n: (costs[n], parts[n])):
            actor, holder = seen.get(name), ranked_as.get(name, name)
            rows.append(
                {
                    "actor_id": name,
                    "trajectories": actor.trajectories if actor else 0,
                    "steps": actor.steps if actor else 0,
                    "steps_per_second": actor.steps_per_second(now) if actor else 0.0,
                    "backlog": parts[name],
                    "backlog_bytes": costs[name],
                    "burden": max((ranking.burden(holder) for ranking in rankings), default=0.0),
                    "held_back": holder in held_back or spool.room(holder) <= 0,
                    "last_seen": now - actor.seen if actor else None,
                    "ranked_as": holder,
                }
            )
        return rows

    def actor_count(self, quota: Quota) -> int:
        return len({*self.actors, *quota.holdings, *(recorder for _, recorder in quota.forwarded)})

    def _touch(self, actor_id: str, now: float) -> ActorActivity:
        actor = self.actors.setdefault(actor_id, ActorActivity(now))
        self.actors.move_to_end(actor_id)
        actor.recent_steps, actor.seen = actor.steps_per_second(now) * _RATE_SECONDS, now
        if len(self.actors) > _REMEMBERED_ACTORS:
            self.actors.popitem(last=False)
        return actor


def _backlogs(quota: Quota) -> tuple[Counter[str], Counter[str]]:
    """The cost and the parts of what each actor has recorded, whoever has sent it."""
    costs = Counter({name: holding.cost for name, holding in quota.holdings.items()})
    parts = Counter({name: holding.parts for name, holding in quota.holdings.items()})
    for (holder, recorder), share in quota.forwarded.items():
        for counts, amount in ((costs, share.cost), (parts, share.parts)):
            counts[holder] -= amount
            counts[recorder] += amount
    return costs, parts
