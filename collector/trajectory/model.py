"""The trajectory that readers and learners get."""

import time
from dataclasses import dataclass, field
from typing import Any

from collector.trajectory.tree import flatten


@dataclass(slots=True, kw_only=True, eq=False, repr=False, weakref_slot=True)
class Trajectory:
    """An episode, or one part of a long one.

    `steps` maps field names to time-major arrays, or to `Ragged` or `LossyImages` columns,
    nested as they were recorded. `final` holds what was passed to `end`, with no time axis.
    """

    id: str
    actor_id: str
    steps: dict[str, Any]
    final: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    policy_version: int | None = None  # of the first step
    group_id: str | None = None
    group_size: int | None = None
    task_id: str | None = None
    part: int = 0
    first_step: int = 0  # this part's place in its episode
    last: bool = True  # no part follows
    interrupted: bool = False  # closed without `end`
    created_ns: int = 0  # when the actor closed this part, by its own clock, since the Unix epoch
    length: int = -1  # taken from `steps` unless given
    annotations: dict[str, Any] = field(default_factory=dict)  # what `annotate` has added
    _last_version: int | None = None  # only if it is not `policy_version`

    def __post_init__(self) -> None:
        if self.length < 0:
            self.length = max(map(len, flatten(self.steps).values()), default=0)

    def __len__(self) -> int:
        return self.length

    def __bool__(self) -> bool:
        """True even with no steps, so that `if feed.get():` drops nothing."""
        return True

    @property
    def last_policy_version(self) -> int | None:
        """Of the last step. It differs from `policy_version` if the policy changed meanwhile."""
        return self.policy_version if self._last_version is None else self._last_version

    @property
    def age(self) -> float:
        """Seconds since the actor closed it; 0 if the actor's clock is ahead of ours."""
        return max(0.0, (time.time_ns() - self.created_ns) / 1e9)

    def __repr__(self) -> str:
        part = "" if self.last and not self.part else f", part={self.part}, last={self.last}"
        return (
            f"Trajectory(id={self.id!r}, actor_id={self.actor_id!r}, length={self.length}, "
            f"fields={list(self.steps)}{part}{', interrupted' if self.interrupted else ''})"
        )
