"""A client within one process: its writer, its budget and its open episodes.

Nothing here waits but `wait_for_room`. Data is always copied first, and the caller waits after
that, so the blocking and the asynchronous client differ only in how they wait.
"""

import itertools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from collector.client import whole
from collector.client.courier import Courier
from collector.client.episode import NO_PATTERN, Episode
from collector.client.ledger import Ledger
from collector.errors import BudgetFull, FlushTimeout, Refused, UsageError
from collector.text import format_size, quoted
from collector.transport.base import Denied
from collector.wire.codec import Columns

MAX_OPEN_EPISODES = 65_536


@dataclass(frozen=True)
class Options:
    destination: str
    actor_id: str
    on_full: str
    compress: bool
    part_bytes: int


class Session:
    def __init__(
        self,
        options: Options,
        ledger: Ledger,
        courier: Courier,
        wait: Callable[["Future[None]"], object],
    ) -> None:
        self.ledger, self.courier = ledger, courier
        self.actor_id, self.compress = options.actor_id, options.compress
        self.part_bytes = options.part_bytes
        self.open_episodes: dict[Episode, None] = {}
        self.first_pattern = NO_PATTERN
        self.usual_part_bytes = 0  # about the largest of those lately recorded by step
        self.closing = False
        self._options, self._wait = options, wait
        self._open_bytes = 0
        self._ids = map(f"{courier.writer.hex()}-{{}}".format, itertools.count(1))

    def episode(self, labels: dict[str, Any]) -> Episode:
        with self.ledger.lock:
            self._check_open()
            if len(self.open_episodes) >= MAX_OPEN_EPISODES:
                raise UsageError(f"{MAX_OPEN_EPISODES} episodes are open: end or interrupt some")
            episode = Episode(self, next(self._ids), labels)
            self.open_episodes[episode] = None
            return episode

    def publish(
        self,
        steps: Mapping[str, Any],
        final: Mapping[str, Any] | None,
        header: dict[str, Any],
    ) -> str:
        """`header` has the labels, and for a stored trajectory also its identity and place."""
        parts = whole.copy_parts(steps, final, self.part_bytes, header.get("length", 0))
        size = sum([part.size for _, part in parts])
        if "id" not in header:
            header["id"], header["actor_id"] = next(self._ids), self.actor_id
        header["created_ns"] = header.get("created_ns") or time.time_ns()
        with self.ledger.lock:
            self._check_open()
            if not self.admits(size):
                self.count_drop(sum(length for length, _ in parts), episodes=1)
                return str(header["id"])
            for length, part in parts[:-1]:
                self._submit(header | {"last": False, "interrupted": False}, length, part)
                header["part"] = header.get("part", 0) + 1
                header["first_step"] = header.get("first_step", 0) + length
            self._submit(header, *parts[-1])
        self.wait_for_room(size)
        return str(header["id"])

    def _submit(self, header: dict[str, Any], length: int, part: Columns) -> None:
        header["length"] = length
        self.courier.submit(header, partial(part.pack, self.compress), part.size)

    # ---- the budget ----

    def admits(self, size: int) -> bool:
        """Whether to keep `size` more bytes. Raises if they do not fit and `on_full="raise"`."""
        if self._options.on_full == "block" or self.ledger.fits(size):
            return True
        if self._options.on_full == "raise":
            raise BudgetFull(
                f"actor {quoted(self.actor_id)} has filled its budget of "
                f"{format_size(self.ledger.budget)}; {self._whereabouts()}"
            )
        return False

    def wait_for_room(self, size: int) -> None:
        """After keeping `size` bytes: wait until the budget holds them, or holds little else."""
        ledger = self.ledger
        if ledger.stats.held_bytes > ledger.budget and size and self._options.on_full == "block":
            self._wait(ledger.when(lambda: ledger.fits(0) or self._is_alone(size)))

    def _is_alone(self, size: int) -> bool:
        return self.ledger.unsettled <= 1 + 2 * (size // self.part_bytes)

    def spare_bytes(self) -> int:
        """What one episode may set aside for steps that it has yet to take."""
        return min(self._share(), self.ledger.budget - self.ledger.stats.held_bytes)

    def slab_bytes(self) -> int:
        return min(self._share(), self.usual_part_bytes)

    def _share(self) -> int:
        return self.ledger.budget // (4 * (len(self.open_episodes) + 1))

    def charge_open(self, size: int) -> None:
        self._open_bytes += size
        self.ledger.stats.held_bytes += size

    def relieve(self) -> None:
        """Only sending frees the budget, so open episodes may hold no more than half of it."""
        if self._open_bytes > self.ledger.budget // 2:
            self._send_open()

    def count_drop(self, steps: int, episodes: int) -> None:
        self.ledger.stats.dropped += episodes
        self.ledger.stats.dropped_steps += steps

    # ---- flush and close ----

    def flush(self) -> tuple["Future[None]", Callable[[float | None], None]]:
        """A future to wait on, and the function that then raises if anything is amiss."""
        ledger = self.ledger
        with ledger.lock:
            self._send_open()
            target = ledger.stats.sent

        def done() -> bool:
            return ledger.settled.through >= target

        def check(timeout: float | None) -> None:
            with ledger.lock:
                if not done():
                    raise self._unacknowledged(timeout)
                count, reasons = ledger.unreported_refusals, ledger.refusals
                ledger.unreported_refusals, ledger.refusals = 0, []
            if count:
                raise Refused(f"{self._options.destination} refused {count}: {'; '.join(reasons)}")

        return ledger.when(lambda: done() or isinstance(ledger.problem, Denied)), check

    def stop_recording(self) -> bool:
        """Interrupt the open episodes. False if that was done before."""
        with self.ledger.lock:
            first, self.closing = not self.closing, True
            for episode in list(self.open_episodes):
                episode._close({}, True, "was interrupted when its client closed")
            return first

    async def shut_down(self) -> None:
        with self.ledger.lock:
            self.ledger.closed = True
            self.ledger.notify()
        await self.courier.close()

    def disown(self) -> None:
        """In a child process: all that was recorded before the fork is the parent's to send."""
        self.ledger = Ledger(self.ledger.budget)  # the old lock may be held for ever
        for episode in self.open_episodes:
            episode._disown("belongs to the process that began it, before the fork")

    def _send_open(self) -> None:
        for episode in self.open_episodes:
            episode._send_early()

    def _check_open(self) -> None:
        if self.closing:
            raise UsageError(f"the client of actor {quoted(self.actor_id)} is closed")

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
