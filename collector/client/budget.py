"""A client's budget: the bytes that it holds, the parts not yet settled, and who waits on them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from collector.client.lockfree import Call, apply_at_once
from collector.trajectory.ranges import Ranges

_KEPT_REFUSALS = 5


@dataclass
class ClientStats:
    """A client's counts at one moment, from `client.stats`.

    Episodes travel as parts. A short episode is one part, and so is each annotation and each end of
    a rollout.

    Attributes:
        sent: Parts that were handed to the background thread. They may not have left yet.
        acknowledged: Parts that the collector has on disk, or has skipped.
        refused: Parts that the collector refused for good, or that could not be encoded.
        dropped: Episodes that `on_full="drop"` dropped or cut short, and annotations that it
            dropped.
        dropped_steps: Steps that `on_full="drop"` dropped.
        held_bytes: Bytes that count against `budget_bytes` now.
        skipped: Ends of rollouts that `on_full="drop"` dropped. Also annotations and ends of
            rollouts that a collector of release 0.1.0 could not take.
    """

    sent: int = 0
    acknowledged: int = 0
    refused: int = 0
    dropped: int = 0
    dropped_steps: int = 0
    held_bytes: int = 0
    skipped: int = 0


@dataclass(slots=True, eq=False)
class Totals:
    """What the actor's threads have added to the budget. It is a version: see `lockfree.py`."""

    sent: int = 0  # parts and batches, which are numbered in this order
    charged_bytes: int = 0
    open_bytes: int = 0  # of those charged, the ones that open episodes hold
    dropped: int = 0
    dropped_steps: int = 0
    replaced: bool = False


class Wait:
    """A wait for a condition, by one caller.

    A `Future` would not do: it has a lock, and an actor that was interrupted while it held that
    lock would stop the I/O thread for good.
    """

    def __init__(self, waits: "_Waits", done: Callable[[], bool]) -> None:
        self._waits, self.done = waits, done

    def add_done_callback(self, callback: Callable[["Wait"], object]) -> None:
        self._waits[self] = callback
        self.check()

    def check(self) -> None:
        if self.done() and (callback := self._waits.pop(self, None)):
            callback(self)

    def cancel(self) -> None:
        self._waits.pop(self, None)

    def block(self, timeout: float | None = None) -> bool:
        """Wait for up to `timeout` seconds. Returns whether the wait is over."""
        woken: SimpleQueue[Wait] = SimpleQueue()
        try:
            self.add_done_callback(woken.put)
            with suppress(Empty):
                woken.get(timeout=timeout and min(max(timeout, 0), threading.TIMEOUT_MAX))
        finally:
            self.cancel()
        return self.done()


_Waits = dict[Wait, Callable[[Wait], object]]


class Budget:
    """The bytes that a client holds against its limit, and the parts that are not yet settled.

    Any thread may read it. The actor's threads add to `totals`; the I/O thread owns the rest.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.totals = Totals()
        self.problem: str | None = "not connected yet"
        self.refusals: list[str] = []  # the first few since the last flush
        self.settled_through = 0  # this many of `totals.sent` are settled, with no gap
        self.skipped = 0
        self.closed = False  # nothing more will be sent
        self.disconnected = False
        self._acknowledged = self._refused = self._reported = self._freed_bytes = 0
        self._settled = Ranges()  # of `seq`
        # A batch counts as one in `totals.sent`, so `seq` runs ahead of that by its other parts.
        self._extra_parts = self._settled_extra_parts = 0
        self._batches: deque[tuple[int, int]] = deque()  # the last `seq`, and `_extra_parts` then
        self._waits: _Waits = {}

    @property
    def stats(self) -> ClientStats:
        acknowledged, refused, freed = self._acknowledged, self._refused, self._freed_bytes
        totals = self.totals  # read last, so that it has all that the others count
        held = totals.charged_bytes - freed
        sent, dropped = totals.sent + self._extra_parts, (totals.dropped, totals.dropped_steps)
        return ClientStats(sent, acknowledged, refused, *dropped, held, self.skipped)

    @property
    def unsettled(self) -> int:
        settled = self._acknowledged + self._refused  # read first, so that this never errs low
        return self.totals.sent + self._extra_parts - settled

    def free_bytes(self) -> int:
        """Negative if more than the budget is held."""
        return self.limit - self.totals.charged_bytes + self._freed_bytes

    def fits(self, size: int) -> bool:
        """A part that is larger than the whole budget still fits, once nothing else waits."""
        return size <= self.free_bytes() or self.unsettled == 0

    def when(self, condition: Callable[[], bool]) -> Wait:
        """A wait that is over once `condition()` holds, or the client has closed."""
        return Wait(self._waits, lambda: self.closed or condition())

    def when_disconnected(self) -> Wait:
        return Wait(self._waits, lambda: self.disconnected)

    # ---- for the actor's threads ----

    def add(
        self,
        calls: tuple[Call, ...],
        sent: int = 0,
        charge: int = 0,
        open_bytes: int = 0,
        dropped: int = 0,
        dropped_steps: int = 0,
    ) -> bool:
        """Add to the totals at once with `calls`. False if a condition among those failed."""
        while True:
            old = self.totals
            new = Totals(
                old.sent + sent,
                old.charged_bytes + charge,
                old.open_bytes + open_bytes,
                old.dropped + dropped,
                old.dropped_steps + dropped_steps,
            )
            retire, install = (setattr, old, "replaced", True), (setattr, self, "totals", new)
            if apply_at_once(((getattr, old, "replaced"), *calls, retire, install)):
                return True
            if not old.replaced:
                return False

    def take_refusals(self) -> tuple[int, list[str]]:
        """How many parts were refused since the last call, and the first few reasons."""
        refused, reasons = self._refused, self.refusals[:]
        if (count := refused - self._reported) > 0:
            forget = self.refusals.__delitem__, slice(min(count, len(reasons)))
            apply_at_once((forget, (setattr, self, "_reported", refused)))
        return max(count, 0), reasons

    # ---- for the I/O thread ----

    def release(self, size: int) -> None:
        self._freed_bytes += size
        self.notify()

    def note_batch(self, last_seq: int, parts: int) -> None:
        """A batch has been encoded as that many parts, which may be none."""
        self._extra_parts += parts - 1
        self._batches.append((last_seq, self._extra_parts))
        self.settle((), 0)

    def settle(self, runs: Iterable[range], size: int, refusal: str | None = None) -> None:
        self._freed_bytes += size
        for run in runs:
            self._settled.add(run.start, run.stop - 1)
            if refusal is None:
                self._acknowledged += len(run)
                continue
            if len(self.refusals) < _KEPT_REFUSALS:
                self.refusals.append(refusal)
            self._refused += len(run)
        self.settled_through = self._count_settled()  # last: a flush returns on seeing it
        self.notify()

    def _count_settled(self) -> int:
        through, batches = self._settled.through, self._batches
        while batches and batches[0][0] <= through:
            self._settled_extra_parts = batches.popleft()[1]
        count = through - self._settled_extra_parts
        if not batches:
            return count
        last_seq, extra_parts = batches[0]
        return min(count, last_seq - extra_parts - 1)  # not that batch, however many of its parts

    def notify(self) -> None:
        for wait in list(self._waits):
            wait.check()
