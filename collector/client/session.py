"""A client within one process: its writer, its budget and its open episodes.

Nothing here waits but `wait_for_room`. Data is always copied first, and the caller waits after
that, so the blocking and the asynchronous client differ only in how they wait.

Any call may be interrupted at any instruction, or run inside another: `lockfree.py` has the rules.
"""

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import setitem
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from collector.client import whole
from collector.client.budget import Budget, Wait
from collector.client.courier import Courier, RawPart
from collector.client.lockfree import apply_at_once
from collector.client.shortcut import NO_PATTERN
from collector.display import counted, format_size, quoted
from collector.errors import BudgetFull, FlushTimeout, Refused, UsageError
from collector.transport.base import Denied, Ended
from collector.wire.codec import Columns

if TYPE_CHECKING:
    from collector.client.lossy import LossyFields

MAX_OPEN_EPISODES = 65_536
_TICKS = 4  # in a `flush_interval`; an episode that lasts under three of them is never cut


@dataclass(frozen=True)
class ClientOptions:
    destination: str
    actor_id: str
    on_full: str
    compress: bool
    part_bytes: int
    flush_interval: float | None = None
    lossy: "LossyFields | None" = None


class OpenEpisode(Protocol):
    """What a session does to its episodes, from any thread."""

    def _send_early(self) -> None: ...

    def _close(self, final: whole.Leaves, size: int, interrupted: bool, reason: str) -> bool: ...

    def _disown(self, reason: str) -> None: ...


class Session:
    """All that one client has in one process. A forked child gets a new one, with a new writer.

    A part is charged to the budget before it is queued, and stays charged until it is settled.
    """

    def __init__(
        self,
        options: ClientOptions,
        budget: Budget,
        courier: Courier,
        wait: Callable[[Wait], object],
    ) -> None:
        self.budget, self.courier = budget, courier
        self.actor_id, self.compress = options.actor_id, options.compress
        self.part_bytes, self.lossy = options.part_bytes, options.lossy
        self.open_episodes: dict[OpenEpisode, None] = {}
        self.first_pattern = NO_PATTERN
        self.usual_part_bytes = 0  # about the largest of those lately recorded by step
        self.closing = self.process_is_ending = False
        self._options, self._wait = options, wait
        self._annotated_ns = 0
        self._unless_closing = getattr, self, "closing"  # a condition for `apply_at_once`
        self._ids = map(f"{courier.writer.hex()}-{{}}".format, itertools.count(1))
        if options.flush_interval is not None:
            self._tick(options.flush_interval / _TICKS, {})

    def new_id(self) -> str:
        return next(self._ids)

    def add_episode(self, episode: OpenEpisode) -> None:
        if len(self.open_episodes) >= MAX_OPEN_EPISODES:
            raise UsageError(f"{MAX_OPEN_EPISODES} episodes are open: end or interrupt some")
        if not apply_at_once((self._unless_closing, (setitem, self.open_episodes, episode, None))):
            self.refuse_closed()

    def publish(
        self,
        steps: Mapping[str, Any],
        final: Mapping[str, Any] | None,
        header: dict[str, Any],
    ) -> str:
        """`header` has the labels, and for a stored trajectory also its identity and place."""
        length = header.get("length", 0)
        copies: Sequence[tuple[int, Columns | whole.UnencodedColumns]]
        if self.lossy:
            copies = whole.copy_lossy_parts(steps, final, self.part_bytes, length, self.lossy)
        else:
            copies = whole.copy_parts(steps, final, self.part_bytes, length, self.compress)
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
            parts.append((header, columns, columns.size))
            size += columns.size
        self._submit(parts, size)
        return id

    def annotate(self, header: dict[str, Any], created_ns: int | None = None) -> None:
        """`header` has the episode's id and group, and the values as its metadata."""
        if created_ns is None:  # a clock that is set back must not let an earlier value win
            created_ns = self._annotated_ns = max(self._annotated_ns + 1, time.time_ns())
        header |= {"actor_id": self.actor_id, "created_ns": created_ns, "length": 0}
        self._submit([(header | {"annotation": True}, Columns(), 0)], len(header["metadata"]))

    def _submit(self, parts: list[RawPart], size: int) -> None:
        if self.closing:
            self.refuse_closed()
        if not self.admits(size):
            self.budget.add((), dropped=1, dropped_steps=sum(p[0]["length"] for p in parts))
        elif self.courier.submit(parts, (self._unless_closing,)):
            self.wait_for_room(size, len(parts))
        else:
            self.refuse_closed()

    def refuse_call(self, reason: str) -> NoReturn:
        """For a call that came after its episode or its client had closed."""
        if self.process_is_ending:  # an error could end it sooner, with its data not yet stored
            threading.Event().wait()
        raise UsageError(reason)

    def refuse_closed(self) -> NoReturn:
        self.refuse_call(f"the client of actor {quoted(self.actor_id)} is closed")

    # ---- the budget ----

    def admits(self, size: int) -> bool:
        """Whether to keep `size` more bytes. Raises if they do not fit and `on_full="raise"`."""
        if isinstance(self.budget.problem, Ended):
            actor = quoted(self.actor_id)
            raise Refused(f"actor {actor} cannot record; {self._describe_destination()}")
        if self._options.on_full == "block" or self.budget.fits(size):
            return True
        self.courier.wake()
        if self._options.on_full == "raise":
            raise BudgetFull(
                f"actor {quoted(self.actor_id)} has filled its budget of "
                f"{format_size(self.budget.limit)}; {self._describe_destination()}"
            )
        return False

    def wait_for_room(self, size: int, parts: int = 1) -> None:
        """After keeping `size` bytes in `parts` parts: wait until they fit, or are all it holds."""
        budget = self.budget
        if budget.free_bytes() < 0 and size and self._options.on_full == "block":
            self.courier.wake()
            self._wait(budget.when(lambda: budget.fits(0) or self._waits_in_vain(parts)))

    def _waits_in_vain(self, own_parts: int) -> bool:
        """Whether only this call's own parts are waiting, or their collector is gone for good."""
        return self.budget.unsettled <= own_parts or isinstance(self.budget.problem, Ended)

    def spare_bytes(self) -> int:
        """What one episode may set aside for steps that it has yet to take."""
        return min(self._share(), self.budget.free_bytes())

    def slab_bytes(self) -> int:
        """What an episode sets aside at a time for its large arrays: see `large.py`."""
        return min(self._share(), self.usual_part_bytes)

    def _share(self) -> int:
        return self.budget.limit // (4 * (len(self.open_episodes) + 1))

    def after_step(self, size: int) -> None:
        """Only sending frees the budget, so open episodes may hold no more than half of it."""
        if self.budget.totals.open_bytes > self.budget.limit // 2:
            self._send_open()
        self.wait_for_room(size)

    # ---- flush and close ----

    def flush(self, open_episodes: bool = True) -> tuple[Wait, Callable[[float | None], None]]:
        """What to wait for, and the function that then raises if a part is late or refused."""
        budget = self.budget
        if open_episodes:
            self._send_open()
        target = budget.totals.sent
        self.courier.wake()

        def done() -> bool:
            return budget.settled_through >= target

        def check(timeout: float | None) -> None:
            if not done():
                raise self._unacknowledged(timeout)
            count, reasons = budget.take_refusals()
            if count:
                where, what = self._options.destination, counted(count, "part")
                raise Refused(f"{where} refused {what}: {'; '.join(reasons)}")

        return budget.when(lambda: done() or isinstance(budget.problem, Denied)), check

    def stop_recording(self) -> None:
        """Interrupt the open episodes, and let no other begin."""
        self.closing = True
        for episode in list(self.open_episodes):
            episode._close({}, 0, True, "was interrupted when its client closed")

    async def shut_down(self) -> None:
        """On the I/O thread. Only the first call does anything."""
        budget = self.budget
        if not budget.closed:
            budget.closed = True
            budget.notify()
            try:
                await self.courier.close()
            finally:
                budget.disconnected = True
                budget.notify()

    def disown(self) -> None:
        """In a child process: all that was recorded before the fork is the parent's to send."""
        self.process_is_ending = False
        self.closing = self.budget.closed = self.budget.disconnected = True
        while self.open_episodes:
            episode, _ = self.open_episodes.popitem()
            episode._disown("belongs to the process that began it, before the fork")

    def _send_open(self) -> None:
        for episode in list(self.open_episodes):
            episode._send_early()

    def _tick(self, seconds: float, ticks: dict[OpenEpisode, int]) -> None:
        """Send the steps of each episode that has been open for a whole `flush_interval` more."""
        if self.closing:
            return
        ticks = {episode: ticks.get(episode, 0) + 1 for episode in list(self.open_episodes)}
        self.courier.call_later(seconds, partial(self._tick, seconds, ticks))
        for episode, count in ticks.items():
            if count % _TICKS == 0:
                episode._send_early()

    def _describe_destination(self) -> str:
        problem = self.budget.problem or "connected, but it is behind or its spool is full"
        return f"{self._options.destination}: {problem}"

    def _unacknowledged(self, timeout: float | None) -> Exception:
        count = self.budget.unsettled
        what = f"actor {quoted(self.actor_id)} has {count} unacknowledged trajector"
        what += "y" if count == 1 else "ies"
        if isinstance(self.budget.problem, Denied):
            return Refused(f"{what}; {self._describe_destination()}")
        waited = "" if timeout is None or self.budget.closed else f" after {timeout:g} s"
        return FlushTimeout(f"{what}{waited}; {self._describe_destination()}")


def _split_off(header: dict[str, Any]) -> dict[str, Any]:
    """Mark `header` as that of an early part, and return the header for the part after it."""
    following = header | {
        "part": header.get("part", 0) + 1,
        "first_step": header.get("first_step", 0) + header["length"],
    }
    header["last"] = header["interrupted"] = False
    return following
