"""The way between a feed's I/O thread and the learner's threads, however the feed is read.

There is no lock, since a signal handler or the garbage collector may close the feed between any two
instructions of any thread. Only the I/O thread changes an inbox's tables. The learner's threads
look things up in them, and pass their news through deques, whose appends and pops are atomic.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Generic, TypeAlias, TypeVar

from collector.feed.inlet import Arrival, Inlet

_REPORT_SECONDS = 0.005  # how long takes and acks may gather into one report

Waker: TypeAlias = Callable[[], None]
T = TypeVar("T")


class Handover(ABC, Generic[T]):
    """Holds what waits for the learner, wakes the learner, and has its news reported to the inlet.

    It reports nothing before `start`, so nothing is settled before a feed's first read.
    """

    def __init__(self, inlet: Inlet, loop: asyncio.AbstractEventLoop) -> None:
        self.closed = False
        self._inlet, self._loop = inlet, loop
        self._waiting: deque[T] = deque()
        self._wakers: dict[Waker, None] = {}
        self._polling = False
        self._sleep: list[bool] = []  # a new list each time that polling stops, emptied when woken

    @abstractmethod
    def deliver(self, arrivals: Sequence[Arrival]) -> None:
        """Take records from the inlet, on the I/O thread."""

    @abstractmethod
    def report(self) -> None:
        """Tell the inlet what has happened since the last report, on the I/O thread."""

    @abstractmethod
    def _has_news(self) -> bool: ...

    # ---- on any thread ----

    @property
    def has_ready(self) -> bool:
        return bool(self._waiting)

    def forget_waker(self, waker: Waker) -> None:
        self._wakers.pop(waker, None)

    def close(self) -> None:
        self.closed = True
        self._waiting.clear()
        self.wake()

    def _pop(self, waker: Waker | None) -> T | None:
        """What waits first. If nothing does, `waker` is called once when that may have changed."""
        if waker and not self._waiting:
            self._wakers[waker] = None  # before the last look, so that no arrival is missed
        if self.closed:
            return None
        try:
            return self._waiting.popleft()
        except IndexError:
            if waker and waker not in self._wakers:  # another thread was quicker
                return self._pop(waker)
            if waker and self._has_news():  # the sender may be waiting for this very credit
                self._loop.call_soon_threadsafe(self.report)
            return None

    def _plan_report(self) -> None:
        if (sleep := self._sleep) and not self.closed:
            self._loop.call_soon_threadsafe(self.start)
            sleep.clear()

    def wake(self) -> None:
        for waker in self._wakers.copy():
            self.forget_waker(waker)
            waker()

    # ---- on the I/O thread ----

    def start(self) -> None:
        if not self._polling:
            self._poll()

    def _poll(self) -> None:
        """Poll while there is news, so that a busy learner need not wake this thread each time."""
        self._sleep = [True]  # before the look: whoever adds news after it starts the next poll
        self._polling = self._has_news() and not self.closed
        if self._polling:
            self._sleep.clear()
            self._loop.call_later(_REPORT_SECONDS, self._poll)
            self.report()


def drain(news: deque[T]) -> list[T]:
    return list(map(deque.popleft, repeat(news, len(news))))
