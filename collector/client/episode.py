"""An episode that is recorded step by step."""

import time
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any, Self

from collector.client.layout import Layout, Row
from collector.client.shortcut import write_step
from collector.client.slabs import Slabs
from collector.client.whole import Leaves, check_totals, final_columns, size_of
from collector.errors import UsageError
from collector.limits import KIB, MAX_RAW_BYTES, MAX_STEPS, MIB
from collector.wire.codec import Columns

if TYPE_CHECKING:
    from collector.client.session import Session

_ROW_BYTES, _CELL_BYTES = 64, 40  # what a row costs in memory, beyond its values' bytes
_FIRST_LEASE_BYTES, _LONGEST_LEASE_BYTES = 128 * KIB, MIB


class Pattern:
    """A layout with what follows from it. An actor's episodes mostly begin with the same one."""

    __slots__ = ("layout", "overhead", "step", "step_bytes")

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.step = write_step(layout, self)
        self.step_bytes = layout.step_bytes()
        self.overhead = _ROW_BYTES + _CELL_BYTES * len(layout.fields)


NO_PATTERN = Pattern(Layout())


class Episode:
    """Made by `Client.episode`. As a context manager, it ends or interrupts itself on leaving.

    The budget is drawn in leases of several steps, so that most steps take no lock: they check
    their types, copy their arrays, and append one row, which no other thread can see half done.
    """

    def __init__(self, session: "Session", id: str, labels: dict[str, Any]) -> None:
        self.id = id
        self._session, self._labels = session, labels
        self._adopt(session.first_pattern)  # a guess, until a step has been recorded
        self._rows: list[Row] = []
        self._slabs = Slabs(session.slab_bytes())
        self._lease = 0  # steps that are paid for and not yet taken
        self._size = self._charge = 0  # of the open part, its lease included: raw, and in memory
        self._part = self._first_step = self._dropped = 0
        self._uniform = True  # every row but the episode's first took the shortcut
        self._closed: str | None = None

    def __len__(self) -> int:
        return self._first_step + len(self._rows)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not self._closed:
            self._finish({}, interrupted=error is not None)

    def step(self, /, **fields: Any) -> None:
        """Record one step, by copy. If a value is refused, nothing is recorded."""
        self._step_slowly(fields)

    def end(self, /, **final: Any) -> str:
        """Close the episode, and return its id. The keywords become `final`."""
        return self._finish(final, interrupted=False)

    def interrupt(self, /, **final: Any) -> str:
        """Close an episode that did not reach its end. It is stored, marked `interrupted`.

        It does nothing to an episode that is closed already, so it is safe in a clean-up.
        """
        return self.id if self._closed else self._finish(final, interrupted=True)

    def _adopt(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self.step = MethodType(pattern.step or Episode.step, self)  # type: ignore[method-assign]

    def _step_slowly(self, fields: dict[str, Any]) -> None:
        session = self._session
        with session.ledger.lock:
            self._check_open()
            first = len(self) == 0
            pattern = NO_PATTERN if first else self._pattern
            layout, row, size = pattern.layout.admit(fields, self._rows)
            self._uniform = first
            if layout is not pattern.layout:
                pattern = Pattern(layout)
                if first:
                    session.first_pattern = pattern
            charge = self._append(pattern, row, size, lease=False)
        session.wait_for_room(charge)

    def _record(self, pattern: Pattern, row: Row) -> None:
        """A step that took the shortcut, but found its lease spent."""
        with self._session.ledger.lock:
            self._check_open()
            charge = self._append(self._pattern, row, pattern.step_bytes, lease=True)
        self._session.wait_for_room(charge)

    def _append(self, pattern: Pattern, row: Row, size: int, *, lease: bool) -> int:
        session = self._session
        self._return_lease()
        # A wider layout makes the earlier rows larger too.
        grown = pattern.step_bytes - self._pattern.step_bytes
        if pattern is not self._pattern:
            grown = max(0, grown) + 16 * len(pattern.layout.fields)
        grown *= len(self._rows)
        if self._size + grown + size > session.part_bytes or len(self._rows) >= MAX_STEPS:
            same = pattern is self._pattern
            widened = pattern.layout if same else pattern.layout.after(self._rows)
            self._send_early()
            pattern, grown = self._pattern if same else Pattern(widened), 0
        cost = size + pattern.overhead
        if self._dropped or not session.admits(cost):
            session.count_drop(1, episodes=int(not self._dropped))
            self._dropped += 1
            return 0
        if pattern is not self._pattern:
            self._adopt(pattern)
        self._rows.append(row)
        self._lease = self._lease_steps(size, cost) if lease else 0
        self._account(grown + size * (1 + self._lease), cost * (1 + self._lease))
        session.relieve()
        return cost

    def _lease_steps(self, size: int, cost: int) -> int:
        session = self._session
        wanted = min(max(_FIRST_LEASE_BYTES, self._charge), _LONGEST_LEASE_BYTES)
        steps = min(
            min(wanted, session.spare_bytes() - cost) // cost,
            (session.part_bytes - self._size - size) // max(size, 1),
            MAX_STEPS - len(self._rows),
        )
        return max(0, steps)

    def _return_lease(self) -> None:
        steps, self._lease = max(0, self._lease), 0
        if steps:
            size = self._pattern.step_bytes
            self._account(-steps * size, -steps * (size + self._pattern.overhead))

    def _account(self, size: int, charge: int) -> None:
        self._size += size
        self._charge += charge
        self._session.charge_open(charge)

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(f"episode {self.id} {self._closed}")

    def _finish(self, final: dict[str, Any], *, interrupted: bool) -> str:
        columns = final_columns(final)
        size, session = size_of(columns), self._session
        with session.ledger.lock:
            self._check_open()
            fields = len(self._pattern.layout.paths()) if len(self) else 0
            check_totals(fields + len(columns), size)
            if self._size + size > MAX_RAW_BYTES:
                self._send_early()
            charge = self._close({} if self._dropped else columns, interrupted, "has ended")
        session.wait_for_room(charge)
        return self.id

    # The session calls the rest too, with the lock held.

    def _close(self, final: Leaves, interrupted: bool, reason: str) -> int:
        self._disown(reason)
        del self._session.open_episodes[self]
        if not len(self) and (self._dropped or (interrupted and not final)):
            return 0  # nothing was ever recorded
        marks = {"interrupted": True} if interrupted or self._dropped else {}
        return self._send(self._rows[:], final, marks)

    def _disown(self, reason: str) -> None:
        self._closed = reason
        self._return_lease()  # from here on, no thread can add a row
        del self.step  # it refers back to this episode

    def _send_early(self) -> None:
        if rows := self._rows[:]:
            self._send(rows, {}, {"last": False})
            layout = self._pattern.layout.after(rows)
            if layout is not self._pattern.layout:
                self._adopt(Pattern(layout))

    def _send(self, rows: list[Row], final: Leaves, marks: dict[str, Any]) -> int:
        session = self._session
        layout = self._pattern.layout if len(self) else NO_PATTERN.layout
        self._return_lease()
        charge = self._charge + size_of(final)
        session.usual_part_bytes = max(self._size, session.usual_part_bytes * 7 // 8)
        self._slabs = Slabs(0 if self._closed else session.slab_bytes())
        self._account(-self._size, -self._charge)
        del self._rows[: len(rows)]  # not all: the episode's own thread may just have added one
        header = {"id": self.id, "actor_id": session.actor_id, "created_ns": time.time_ns()}
        header |= {"length": len(rows)} | self._labels | marks
        if self._part:
            header |= {"part": self._part, "first_step": self._first_step}
        self._part += 1
        self._first_step += len(rows)
        uniform = bool(self._uniform and rows and self._pattern.step)
        steps = partial(layout.columns, rows, uniform=uniform)
        session.courier.submit(header, partial(_encode, steps, final, session.compress), charge)
        return charge


def _encode(
    steps: Callable[[], Leaves], final: Leaves, compress: bool, header: dict[str, Any]
) -> bytes:
    columns = Columns()
    columns.add("steps", steps())
    columns.add("final", final)
    return columns.pack(compress, header)
