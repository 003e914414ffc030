"""What a client owes: the bytes that it holds, the parts not yet settled, and who waits on them."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from collector.wire.ranges import Ranges

_KEPT_REFUSALS = 5


@dataclass
class ClientStats:
    sent: int = 0  # parts handed over; a short episode is one part
    acknowledged: int = 0
    refused: int = 0
    dropped: int = 0  # episodes that `on_full="drop"` lost or cut short
    dropped_steps: int = 0
    held_bytes: int = 0  # counted against `budget_bytes`


class Ledger:
    """Shared by the actor's threads and the I/O thread. Change it under `lock`."""

    def __init__(self, budget: int) -> None:
        self.lock = threading.RLock()
        self.budget = budget
        self.stats = ClientStats()
        self.problem: str | None = "not connected yet"
        self.refusals: list[str] = []  # the first few since the last flush
        self.unreported_refusals = 0
        self.closed = False
        self.settled = Ranges()
        self._waiters: list[tuple[Callable[[], bool], Future[None]]] = []

    def fits(self, size: int) -> bool:
        """An empty budget admits anything."""
        return self.stats.held_bytes + size <= self.budget or self.unsettled == 0

    @property
    def unsettled(self) -> int:
        return self.stats.sent - self.stats.acknowledged - self.stats.refused

    def when(self, condition: Callable[[], bool]) -> "Future[None]":
        """A future that is done once `condition()` holds, or the client has closed."""
        future: Future[None] = Future()
        with self.lock:
            self._waiters.append((condition, future))
            self.notify()
        return future

    def release(self, size: int) -> None:
        with self.lock:
            self.stats.held_bytes -= size
            self.notify()

    def settle(self, numbers: Iterable[int], size: int, refusal: str | None = None) -> None:
        with self.lock:
            for number in numbers:
                self.settled.add(number, number)
                if refusal is None:
                    self.stats.acknowledged += 1
                    continue
                self.stats.refused += 1
                self.unreported_refusals += 1
                self.refusals = [*self.refusals, refusal][:_KEPT_REFUSALS]
            self.release(size)

    def notify(self) -> None:
        with self.lock:
            waiters, self._waiters = self._waiters, []
            for condition, future in waiters:
                if not (self.closed or future.cancelled() or condition()):
                    self._waiters.append((condition, future))
                elif future.set_running_or_notify_cancel():
                    future.set_result(None)
