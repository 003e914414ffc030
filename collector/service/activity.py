"""What has been acknowledged, in all and by actor."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from collector.wire.record import WireRecord

_REMEMBERED_ACTORS = 10_000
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
    def __init__(self) -> None:
        self.trajectories = self.parts = self.steps = self.bytes = 0
        self.actors: OrderedDict[str, ActorActivity] = OrderedDict()  # the latest last

    def add(self, records: Iterable[WireRecord], now: float) -> None:
        for record in records:
            steps, ended = record.header["length"], record.header.get("last", True)
            self.trajectories += ended
            self.parts += 1
            self.steps += steps
            self.bytes += len(record.data)
            actor = self.actors.get(record.actor_id)
            if actor is None or actor.seen != now:
                actor = self._touch(record.actor_id, now)
            actor.trajectories += ended
            actor.steps += steps
            actor.recent_steps += steps

    def _touch(self, actor_id: str, now: float) -> ActorActivity:
        actor = self.actors.setdefault(actor_id, ActorActivity(now))
        self.actors.move_to_end(actor_id)
        actor.recent_steps, actor.seen = actor.steps_per_second(now) * _RATE_SECONDS, now
        if len(self.actors) > _REMEMBERED_ACTORS:
            self.actors.popitem(last=False)
        return actor
