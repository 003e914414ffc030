"""Which episodes make a group, and when it is whole.

These are the rules alone. The shard stage keeps the groups in its database, and a feed in memory.
"""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

GROUP_TIMEOUT = 300.0  # seconds without a member, after which no more are expected

K = TypeVar("K")
M = TypeVar("M")


class GroupState(NamedTuple):
    size: int | None = None
    members: int = 0
    status: str = "open"  # or "short", or "closed"
    solo: bool = False  # named after an episode that has no group


def _reason_to_set_aside(group: GroupState, size: int | None, solo: bool) -> str | None:
    if group.members and (solo or group.solo):  # an id that is also a group's name
        return "conflict"
    if size is not None and (size != group.size if group.size else size <= group.members):
        return "conflict"
    if group.status == "closed":
        return "surplus" if group.members == group.size else "late"
    return None


class Grouper(ABC, Generic[K, M]):
    """Gathers members `M` into groups that are named by `K`.

        open ──full, or closed with no size──▶ closed
          └──closed with too few──▶ short ──full, or admitted by `keep_short`──▶ closed

    The first size that a member states is the group's. A member that cannot join is set aside, and
    changes nothing about its group. An episode with no group is `solo`: a group of one.
    """

    keep_short = False

    def add_member(
        self, name: K, member: M, size: int | None, now: float, *, solo: bool, late: bool
    ) -> None:
        """`late` marks steps that came after their episode was handed over."""
        group, size = self._group(name), 1 if solo else size
        if reason := "late" if late else _reason_to_set_aside(group, size, solo):
            self._set_aside(name, member, reason)
            return
        group = GroupState(group.size or size, group.members + 1, group.status, solo)
        self._join(name, member, group, now)
        if group.members == group.size:
            self._admit(name, group.status)

    def close(self, name: K) -> None:
        """No more members are expected."""
        size, _, status, _ = self._group(name)
        if status != "closed" and (size is None or self.keep_short):
            self._admit(name, status)
        elif status == "open":
            self._mark_short(name)

    def close_idle(self, since: float, status: str = "open") -> None:
        """Close the groups of that status that have had no member after `since`."""
        while (name := self._silent_group(since, status)) is not None:
            self.close(name)

    @abstractmethod
    def _group(self, name: K) -> GroupState: ...

    @abstractmethod
    def _join(self, name: K, member: M, group: GroupState, now: float) -> None:
        """`group` already counts this member."""

    @abstractmethod
    def _set_aside(self, name: K, member: M, reason: str) -> None: ...

    @abstractmethod
    def _admit(self, name: K, status: str) -> None:
        """The group is closed. Until now it had that status."""

    @abstractmethod
    def _mark_short(self, name: K) -> None: ...

    @abstractmethod
    def _silent_group(self, since: float, status: str) -> K | None: ...
