"""How fast a learner takes what it is given, so that only a little waits for it."""

import math

_SECONDS = 0.1


class Pace:
    """Counts what the learner took in about the last 100 ms.

    A feed lets only that much wait, since the collector can no longer rank what it has sent.
    """

    def __init__(self) -> None:
        self.count = 0.0  # taken in about the last `_SECONDS`
        self._counted_at = 0.0

    def add(self, count: int, now: float) -> None:
        self.count = self.count * math.exp((self._counted_at - now) / _SECONDS) + count
        self._counted_at = now

    def skip_to(self, now: float) -> None:
        """The time since the last `add` does not count: the learner had nothing to take."""
        self._counted_at = now
