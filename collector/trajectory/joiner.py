"""Whole episodes, each step once, from parts that may repeat, overlap and come in any order.

These are the rules alone. A stage keeps the waiting parts in its database, and a feed in memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from collector.trajectory.coverage import Coverage, JoinPlan, Part, is_episode

P = TypeVar("P", bound=Part)
E = TypeVar("E")


class Joiner(ABC, Generic[P, E]):
    """Joins parts `P` into episodes `E`, and hands each step over once.

    An episode is *open* while some of its parts wait. Steps that come after their episode was
    handed over are not dropped: they are handed over by themselves, with a plan that is `late`.
    """

    def join(self, id: str, part: P, now: float) -> E | None:
        """The episode that this part completes, if any."""
        coverage = self._coverage(id)
        has_ending = part.last or coverage.end is not None
        if not (plan := coverage.add([part])).pieces:
            self._on_repeat(id, part)
        elif is_episode(part) and not self._is_open(id):  # nearly always
            self._note_taken(id, coverage)
            return self._episode(id, plan, [part], given_up=False)
        elif not self._hold(id, part, now):
            self._on_repeat(id, part)
        elif has_ending or self._holds_ending(id):
            return self._take(id, given_up=False)
        return None

    def overdue(self, since: float) -> Iterator[E]:
        """Give up on the episodes that have had no part after `since`."""
        while (id := self._silent_episode(since)) is not None:
            if episode := self.give_up(id):
                yield episode

    def give_up(self, id: str) -> E | None:
        """What there is of an open episode."""
        return self._take(id, given_up=True)

    def _take(self, id: str, *, given_up: bool) -> E | None:
        parts, coverage = self._held(id), self._coverage(id)
        plan = coverage.add(parts)
        if not (given_up or coverage.complete):
            return None
        self._note_taken(id, coverage)
        episode = self._episode(id, plan, parts, given_up=given_up) if plan.pieces else None
        self._release(id, used=episode is not None)
        return episode

    def _on_repeat(self, id: str, part: P) -> None:
        """The part has no step that is new."""

    @abstractmethod
    def _coverage(self, id: str) -> Coverage:
        """A copy of what has been handed over."""

    @abstractmethod
    def _note_taken(self, id: str, coverage: Coverage) -> None: ...

    @abstractmethod
    def _is_open(self, id: str) -> bool: ...

    @abstractmethod
    def _hold(self, id: str, part: P, now: float) -> bool:
        """False if a part with that very span is waiting already."""

    @abstractmethod
    def _holds_ending(self, id: str) -> bool: ...

    @abstractmethod
    def _held(self, id: str) -> Sequence[P]:
        """In the order of their arrival."""

    @abstractmethod
    def _release(self, id: str, *, used: bool) -> None:
        """The episode is no longer open. `used` says whether its parts went to `_episode`."""

    @abstractmethod
    def _silent_episode(self, since: float) -> str | None:
        """The open episode that has waited longest, if it has had no part after `since`."""

    @abstractmethod
    def _episode(self, id: str, plan: JoinPlan, parts: Sequence[P], *, given_up: bool) -> E: ...
