"""The trajectory that readers and learners get."""

import time
from dataclasses import dataclass, field
from typing import Any

from collector.trajectory.tree import flatten


@dataclass(slots=True, kw_only=True, eq=False, repr=False, weakref_slot=True)
class Trajectory:
    """An episode that you read, or one part of a long one.

    ```python
    for episode in collector.read("runs/a"):
        print(len(episode), episode.steps["obs"].shape, episode.final["obs"])
    ```

    `read`, a `Dataset` and `feed.episodes` give whole episodes. `feed.get` gives parts as they
    arrive. To make a trajectory yourself, pass the attributes as keywords.

    Attributes:
        id: The episode's unique id. All its parts have the same one.
        actor_id: The actor that recorded it.
        steps: The fields by name, nested as they were recorded. A field is a numpy array whose
            first axis is time; or a `Ragged`, if one array cannot hold it; or, if it was stored as
            video, a sequence of images that decodes on demand.
        final: The values that were passed to `end`, with no time axis. Only the last part has them.
        metadata: The JSON-like values that the actor gave for the episode.
        policy_version: The version of the policy that took the first step.
        group_id: The name of the episode's group.
        group_size: How many episodes that group has, as the actor stated.
        task_id: The name of the task or prompt.
        part: The number of this part, from 0. It is 0 for a whole episode.
        first_step: How many of the episode's steps come before this part.
        last: Whether this holds the episode's end, so that no part follows.
        interrupted: Whether the episode was closed before its end, or lacks some steps.
        created_ns: When the actor closed this part, by the actor's clock, in nanoseconds since the
            Unix epoch.
        length: The number of steps. If you leave it out, it is taken from `steps`.
        annotations: The values that `Client.annotate` has added to the episode.
    """

    id: str
    actor_id: str
    steps: dict[str, Any]
    final: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    policy_version: int | None = None
    group_id: str | None = None
    group_size: int | None = None
    task_id: str | None = None
    part: int = 0
    first_step: int = 0
    last: bool = True
    interrupted: bool = False
    created_ns: int = 0
    length: int = -1
    annotations: dict[str, Any] = field(default_factory=dict)
    _last_version: int | None = None  # only if it is not `policy_version`

    def __post_init__(self) -> None:
        if self.length < 0:
            self.length = max(map(len, flatten(self.steps).values()), default=0)

    def __len__(self) -> int:
        """The number of steps."""
        return self.length

    def __bool__(self) -> bool:
        """True even with no steps, so that `if feed.get():` drops nothing."""
        return True

    @property
    def last_policy_version(self) -> int | None:
        """The version of the policy that took the last step."""
        return self.policy_version if self._last_version is None else self._last_version

    @property
    def age(self) -> float:
        """Seconds since the actor closed this part. It is 0 if the actor's clock is ahead."""
        return max(0.0, (time.time_ns() - self.created_ns) / 1e9)

    def __repr__(self) -> str:
        part = "" if self.last and not self.part else f", part={self.part}, last={self.last}"
        return (
            f"Trajectory(id={self.id!r}, actor_id={self.actor_id!r}, length={self.length}, "
            f"fields={list(self.steps)}{part}{', interrupted' if self.interrupted else ''})"
        )
