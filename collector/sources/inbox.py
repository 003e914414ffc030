"""Between a feed's I/O thread and the learner's: what has come, what is held, and what is done.

A part is known by its id and number. One that comes again while it waits or is held adds its
ticket to the first one's; one that comes again after its ack is acked at once.
"""

import asyncio
import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from collector.transport.base import Inlet
from collector.wire.record import Record

REMEMBERED_PARTS = 200_000  # acked parts whose repeats are dropped; about 40 MB when full
_REPORT_SECONDS = 0.005  # how long takes and acks may gather into one report

PartKey = tuple[str, int]

log = logging.getLogger(__name__)


@dataclass
class FeedStats:
    received: int = 0  # parts that `get` gave
    acked: int = 0
    duplicates: int = 0  # dropped, because they had come before
    stale: int = 0  # dropped by `max_lag`
    refused: int = 0  # could not be decoded; they are the sender's dead letters


class Inbox:
    def __init__(self, inlet: Inlet, loop: asyncio.AbstractEventLoop) -> None:
        self.stats = FeedStats()
        self.closed = False
        self._inlet, self._loop = inlet, loop
        self._lock = threading.Lock()
        self._waiting: deque[tuple[PartKey, Record, Any]] = deque()
        self._tickets: dict[PartKey, list[Any]] = {}  # of the parts that wait or are held
        self._done: OrderedDict[PartKey, None] = OrderedDict()
        self._wakers: list[Callable[[], None]] = []
        self._taken: list[Any] = []
        self._acked: list[Any] = []
        self._refused: list[tuple[Any, str]] = []
        self._report_due = False

    def deliver(self, arrivals: Sequence[tuple[Record, Any]]) -> None:
        """On the I/O thread."""
        with self._lock:
            for record, ticket in arrivals:
                key = (record.header["id"], record.header.get("part", 0))
                if key not in self._tickets and key not in self._done:
                    self._tickets[key] = [ticket]
                    self._waiting.append((key, record, ticket))
                    continue
                self.stats.duplicates += 1
                self._taken.append(ticket)
                self._tickets.get(key, self._acked).append(ticket)
                self._plan_report()
        self._wake()

    def take(self, waker: Callable[[], None] | None = None) -> tuple[PartKey, Record] | None:
        """The next part. If there is none, `waker` is called once when that may have changed."""
        with self._lock:
            if self._waiting and not self.closed:
                key, record, ticket = self._waiting.popleft()
                self._taken.append(ticket)
                self._plan_report()
                return key, record
            if waker:
                self._wakers.append(waker)
                if self._taken:  # the sender may be waiting for this very credit
                    self._loop.call_soon_threadsafe(self.report)
            return None

    def forget_waker(self, waker: Callable[[], None]) -> None:
        with self._lock:
            if waker in self._wakers:
                self._wakers.remove(waker)

    def ack(self, key: PartKey) -> bool:
        """False if there is no such part to ack."""
        with self._lock:
            tickets = self._tickets.pop(key, None)
            if tickets is None:
                return False
            self._acked += tickets
            self._done[key] = None
            if len(self._done) > REMEMBERED_PARTS:
                self._done.popitem(last=False)
            self._plan_report()
            return True

    def refuse(self, key: PartKey, reason: str) -> None:
        with self._lock:
            self._refused += [(ticket, reason) for ticket in self._tickets.pop(key, ())]
            self.stats.refused += 1
            self._plan_report()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._waiting.clear()
        self._wake()

    def report(self) -> None:
        """On the I/O thread: tell the inlet what has happened since the last report."""
        with self._lock:
            news = self._taken, self._acked, self._refused
            self._taken, self._acked, self._refused = [], [], []
        if any(news):
            self._inlet.update(*news)

    def _plan_report(self) -> None:
        if not self._report_due and not self.closed:
            self._report_due = True
            self._loop.call_soon_threadsafe(self._keep_reporting)

    def _keep_reporting(self) -> None:
        """Poll while there is news, so that a busy learner need not wake this thread each time."""
        with self._lock:
            self._report_due = again = bool(self._taken or self._acked or self._refused)
        if again and not self.closed:
            self.report()
            self._loop.call_later(_REPORT_SECONDS, self._keep_reporting)

    def _wake(self) -> None:
        with self._lock:
            wakers, self._wakers = self._wakers, []
        for waker in wakers:
            waker()
