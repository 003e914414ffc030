"""Which actor a sink serves next: round robin by age and burden. The lowest rank goes first.

    rank = burden_weight * burden - min(age in ms of the actor's oldest waiting item, age_cap_ms)

Burden is what this sink lately took from the actor. It decays per unit delivered, not by the
clock, so that a flooder is remembered however slow the sink is.

Decay and ageing change every rank at once, so the heap holds ranks as of its last rebuild. That
happens once as many units have been delivered as there are actors waiting (a decay of 0.5%), or a
second has passed. Its cost, spread over those units, is constant, and a pick is O(log actors).
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from typing import Generic, Protocol, TypeVar

UNIT_BYTES = 64 * 1024
HALF_LIFE_UNITS = 128  # for each actor waiting
_REBUILD_SECONDS = 1.0
_LEAST_REBUILD_UNITS = 8  # with few actors, rebuilding for every unit would be most of the work
_FORGOTTEN_BURDEN = 0.01


@dataclass(frozen=True)
class Weights:
    burden_weight: float = 10_000
    age_cap_ms: float = 300_000


class Item(Protocol):
    actor_id: str
    size: int  # bytes on the wire
    count: int  # parts
    arrived: float  # seconds


T = TypeVar("T", bound=Item)


@dataclass(slots=True)
class _Actor(Generic[T]):
    turn: int  # when it was last served; unique, so that it settles every tie
    halvings: float  # the queue's count of them when `burden` was last brought up to date
    burden: float = 0.0
    items: deque[T] = field(default_factory=deque)


class FairQueue(Generic[T]):
    """Gives out items by their actors' ranks. One actor's leave in the order in which they came."""

    def __init__(self, weights: Weights) -> None:
        self.count = 0  # that of all its items together
        self._weights = weights
        self._actors: dict[str, _Actor[T]] = {}
        self._waiting: dict[str, _Actor[T]] = {}
        self._heap: list[tuple[float, int, _Actor[T]]] = []
        self._built: float | None = None  # None while the heap is out of date
        self._halvings = self._units = 0.0
        self._turns = self._newcomers = self._remembered = 0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def reweigh(self, weights: Weights) -> None:
        self._weights, self._built = weights, None

    def push(self, item: T) -> None:
        self.count += item.count
        if actor := self._waiting.get(item.actor_id):
            actor.items.append(item)
            return
        actor = self._wake(item.actor_id)
        actor.items.append(item)
        if self._built is not None:
            heappush(self._heap, self._ranked(actor, max(self._built, item.arrived), self._built))

    def pop(self, now: float, cut: Callable[[T], tuple[T, T | None]] | None = None) -> T:
        """`cut` may divide the item, into what leaves now and what stays first in its line."""
        if (
            self._built is None
            or abs(now - self._built) > _REBUILD_SECONDS
            or self._units >= max(len(self._waiting), _LEAST_REBUILD_UNITS)
        ):
            self._rebuild(now)
        assert self._built is not None
        actor = heappop(self._heap)[2]
        item = actor.items.popleft()
        if cut:
            item, rest = cut(item)
            if rest:
                actor.items.appendleft(rest)
        self.count -= item.count
        units = max(item.count, item.size / UNIT_BYTES)
        actor.burden += units
        self._units += units
        actor.turn = self._turns = self._turns + 1
        if actor.items:
            heappush(self._heap, self._ranked(actor, now, self._built))
        else:
            del self._waiting[item.actor_id]
        return item

    def restore(self, items: Iterable[T]) -> None:
        """Put items back in front, given in the order in which they left."""
        for item in reversed(list(items)):
            self._wake(item.actor_id).items.appendleft(item)
            self.count += item.count
            self._built = None

    def drop_while(self, actor_id: str, is_unwanted: Callable[[T], bool]) -> None:
        """Remove an actor's next items, at no burden."""
        items = actor.items if (actor := self._waiting.get(actor_id)) else deque()
        while items and is_unwanted(items[0]):
            self.count -= items.popleft().count
        if not items:
            self._waiting.pop(actor_id, None)
        self._built = None

    def charge(self, actor_id: str, units: float) -> None:
        """Add to the burden of an actor that was just served."""
        if actor := self._actors.get(actor_id):
            actor.burden = self._decayed(actor) + units
            self._built = None

    def burden(self, actor_id: str) -> float:
        return self._decayed(self._actors[actor_id]) if actor_id in self._actors else 0.0

    def _wake(self, actor_id: str) -> _Actor[T]:
        if actor_id not in self._actors:
            self._newcomers += 1  # never served: before all who were, in order of arrival
            self._actors[actor_id] = _Actor(self._newcomers - (1 << 62), self._halvings)
        actor = self._waiting[actor_id] = self._actors[actor_id]
        return actor

    def _decayed(self, actor: _Actor[T]) -> float:
        if actor.halvings != self._halvings:
            actor.burden *= 2 ** (actor.halvings - self._halvings)
            actor.halvings = self._halvings
        return actor.burden

    def _ranked(self, actor: _Actor[T], now: float, built: float) -> tuple[float, int, _Actor[T]]:
        age_ms = (built - min(actor.items[0].arrived, now)) * 1000  # the future counts as now
        weights = self._weights
        rank = weights.burden_weight * self._decayed(actor) - min(age_ms, weights.age_cap_ms)
        return rank, actor.turn, actor

    def _rebuild(self, now: float) -> None:
        self._halvings += self._units / (HALF_LIFE_UNITS * len(self._waiting))
        self._units, self._built = 0.0, now
        self._heap = [self._ranked(actor, now, now) for actor in self._waiting.values()]
        heapify(self._heap)
        if len(self._actors) > 2 * self._remembered + 1024:
            self._actors = {
                name: actor
                for name, actor in self._actors.items()
                if actor.items or self._decayed(actor) > _FORGOTTEN_BURDEN
            }
            self._remembered = len(self._actors)
