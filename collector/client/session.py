"""A client within one process: its writer, its budget and its open episodes.

Nothing here waits but `wait_for_room`. Data is always copied first, and the caller waits after
that, so the blocking and the asynchronous client differ only in how they wait.

Any call may be interrupted at any instruction, or run inside another: `atomic` has the rules.
"""

import itertools
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import setitem
from typing import Any, NoReturn

from collector.client import whole
from collector.client.atomic import commit
from collector.client.budget import Budget, Wait
from collector.client.courier import Courier, RawPart
from collector.client.episode import NO_PATTERN, Episode
from collector.display import format_size, quoted
from collector.errors import BudgetFull, FlushTimeout, Refused, UsageError
from collector.transport.base import Denied

MAX_OPEN_EPISODES = 65_536


@dataclass(frozen=True)
class ClientOptions:
    destination: str
    actor_id: str
    on_full: str
    compress: bool
    part_bytes: int


class Session:
    def __init__(
        self,
        options: ClientOptions,
        ledger: Budget,
        courier: Courier,
        wait: Callable[[Wait], object],
    ) -> None:
        self.ledger, self.courier = ledger, courier
        self.actor_id, self.compress = options.actor_id, options.compress
        self.part_bytes = options.part_bytes
        self.open_episodes: dict[Episode, None] = {}
        self.first_pattern = NO_PATTERN
        self.usual_part_bytes = 0  # about the largest of those lately recorded by step
        self.closing = self.process_is_ending = False
        self._options, self._wait = options, wait
        self._unless_closing = getattr, self, "closing"  # a condition for a commit
        self._ids = map(f"{courier.writer.hex()}-{{}}".format, itertools.count(1))

    def episode(self, labels: dict[str, Any]) -> Episode:
        if len(self.open_episodes) >= MAX_OPEN_EPISODES:
            raise UsageError(f"{MAX_OPEN_EPISODES} episodes are open: end or interrupt some")
        episode = Episode(self, next(self._ids), labels)
        if not commit((self._unless_closing, (setitem, self.open_episodes, episode, None))):
            self._refuse_closed()
        return episode

    def publish(
        self,
        steps: Mapping[str, Any],
        final: Mapping[str, Any] | None,
        header: dict[str, Any],
    ) -> str:
        """`header` has the labels, and for a stored trajectory also its identity and place."""
        copies = whole.copy_parts(steps, final, self.part_bytes, header.get("length", 0))
        if "id" not in header:
            header["id"], header["actor_id"] = next(self._ids), self.actor_id
        header["created_ns"] = header.get("created_ns") or time.time_ns()
        id: str = header["id"]
        parts: list[RawPart] = []
        size = 0
        for length, columns in copies:
            if parts:
                header = _split_off(header)
            header["length"] = length
            parts.append((header, partial(columns.pack, self.compress), columns.size))
            size += columns.size
        if self.closing:
            self._refuse_closed()
        if not self.admits(size):
            self.ledger.add((), dropped=1, dropped_steps=sum(length for length, _ in copies))
        elif self.courier.submit_all(parts, (self._unless_closing,)):
            self.wait_for_room(size)
        else:
            self._refuse_closed()
        return id

    def refuse_call(self, reason: str) -> NoReturn:
        """For a call that came after its episode or its client had closed."""
        if self.process_is_ending:  # an error could end it sooner, with its data not yet stored
            threading.Event().wait()
        raise UsageError(reason)

    def _refuse_closed(self) -> NoReturn:
        self.refuse_call(f"the client of actor {quoted(self.actor_id)} is closed")

    # ---- the budget ----

    def admits(self, size: int) -> bool:
        """Whether to keep `size` more bytes. Raises if they do not fit and `on_full="raise"`."""
        if self._options.on_full == "block" or self.ledger.fits(size):
            return True
        self.courier.wake()
        if self._options.on_full == "raise":
            raise BudgetFull(
                f"actor {quoted(self.actor_id)} has filled its budget of "
                f"{format_size(self.ledger.budget)}; {self._whereabouts()}"
            )
        return False

    def wait_for_room(self, size: int) -> None:
        """After keeping `size` bytes: wait until the budget holds them, or holds little else."""
        ledger = self.ledger
        if ledger.free_bytes() < 0 and size and self._options.on_full == "block":
            self.courier.wake()
            self._wait(ledger.when(lambda: ledger.fits(0) or self._is_alone(size)))

    def _is_alone(self, size: int) -> bool:
        return self.ledger.unsettled <= 1 + 2 * (size // self.part_bytes)

    def spare_bytes(self) -> int:
        """What one episode may set aside for steps that it has yet to take."""
        return min(self._share(), self.ledger.free_bytes())

    def slab_bytes(self) -> int:
        return min(self._share(), self.usual_part_bytes)

    def _share(self) -> int:
        return self.ledger.budget // (4 * (len(self.open_episodes) + 1))

    def after_step(self, size: int) -> None:
        """Only sending frees the budget, so open episodes may hold no more than half of it."""
        if self.ledger.totals.open_bytes > self.ledger.budget // 2:
            self._send_open()
        self.wait_for_room(size)

    # ---- flush and close ----

    def flush(self) -> tuple[Wait, Callable[[float | None], None]]:
        """What to wait for, and the function that then raises if anything is amiss."""
        ledger = self.ledger
        self._send_open()
        target = ledger.totals.sent
        self.courier.wake()

        def done() -> bool:
            return ledger.settled_through >= target

        def check(timeout: float | None) -> None:
            if not done():
                raise self._unacknowledged(timeout)
            count, reasons = ledger.take_refusals()
            if count:
                raise Refused(f"{self._options.destination} refused {count}: {'; '.join(reasons)}")

        return ledger.when(lambda: done() or isinstance(ledger.problem, Denied)), check

    def stop_recording(self) -> None:
        """Interrupt the open episodes, and let no other begin."""
        self.closing = True
        for episode in list(self.open_episodes):
            episode._close({}, 0, True, "was interrupted when its client closed")

    async def shut_down(self) -> None:
        """On the I/O thread. Only the first call does anything."""
        ledger = self.ledger
        if not ledger.closed:
            ledger.closed = True
            ledger.notify()
            try:
                await self.courier.close()
            finally:
                ledger.disconnected = True
                ledger.notify()

    def disown(self) -> None:
        """In a child process: all that was recorded before the fork is the parent's to send."""
        self.process_is_ending = False
        self.closing = self.ledger.closed = self.ledger.disconnected = True
        while self.open_episodes:
            episode, _ = self.open_episodes.popitem()
            episode._disown("belongs to the process that began it, before the fork")

    def _send_open(self) -> None:
        for episode in list(self.open_episodes):
            episode._send_early()

    def _whereabouts(self) -> str:
        problem = self.ledger.problem or "connected, but it is behind or its spool is full"
        return f"{self._options.destination}: {problem}"

    def _unacknowledged(self, timeout: float | None) -> Exception:
        count = self.ledger.unsettled
        what = f"actor {quoted(self.actor_id)} has {count} unacknowledged trajector"
        what += "y" if count == 1 else "ies"
        if isinstance(self.ledger.problem, Denied):
            return Refused(f"{what}; {self._whereabouts()}")
        waited = "" if timeout is None or self.ledger.closed else f" after {timeout:g} s"
        return FlushTimeout(f"{what}{waited}; {self._whereabouts()}")


def _split_off(header: dict[str, Any]) -> dict[str, Any]:
    """Mark `header` as that of an early part, and return the header for the part after it."""
    following = header | {
        "part": header.get("part", 0) + 1,
        "first_step": header.get("first_step", 0) + header["length"],
    }
    header["last"] = header["interrupted"] = False
    return following
