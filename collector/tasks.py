"""What tasks share: a way to wake one, the pause between its tries, and its group's one error."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random


class Wakeup:
    """Wakes the one task that waits on it. A `set` with no waiter is kept for the next `wait`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        self._event.set()

    async def wait(self, timeout: float | None = None) -> bool:
        """Returns True when set, or False after `timeout` seconds."""
        if timeout is None or self._is_set:
            await self._event.wait()
        else:
            timer = asyncio.get_running_loop().call_later(timeout, self._event.set)
            try:
                await self._event.wait()
            finally:
                timer.cancel()
        was_set, self._is_set = self._is_set, False
        self._event.clear()
        return was_set


class Backoff:
    """The pause after each failure in a row: `first` seconds, doubling up to `longest`.

    Each pause is shortened by up to half at random, so that many who failed together spread out.
    """

    def __init__(self, first: float, longest: float, random: Random) -> None:
        self.failures = 0  # since the last `reset`
        self._first, self._longest, self._random = first, longest, random

    def next_pause(self) -> float:
        self.failures += 1
        full = min(self._first * 2.0 ** min(self.failures - 1, 32), self._longest)
        return full * self._random.uniform(0.5, 1.0)

    def reset(self) -> None:
        self.failures = 0


def first_error(error: BaseException) -> BaseException:
    """The failure that ended a task group. The others in the group only followed from it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


@contextmanager
def raising_first_error() -> Iterator[None]:
    """Around a task group, so that callers can catch its failure by its own type."""
    try:
        yield
    except BaseExceptionGroup as group:
        error = first_error(group)
        raise error from error.__cause__
