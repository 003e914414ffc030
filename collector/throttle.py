"""Keeps a message that would come very often from filling the log."""


class Throttle:
    """Lets each kind of message through once in so many seconds, by the caller's clock."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._passed: dict[str, float] = {}  # when each kind was last let through

    def lets_through(self, now: float, kind: str = "") -> bool:
        if now - self._passed.get(kind, float("-inf")) < self._seconds:
            return False
        self._passed[kind] = now
        return True
