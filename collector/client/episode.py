"""An episode that is recorded step by step.

An episode takes its share of the budget in *leases* of several steps, so that most steps only check
their types, copy their arrays, and append one row. Every other change replaces its `OpenPart`, all
at once. A method named `_try_...` returns False if that has failed, and its caller starts over.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import delitem, ne, setitem
from types import MethodType
from typing import Any, Self

from collector.client.columns import Row
from collector.client.large import LargeArrays
from collector.client.lockfree import Call, apply_at_once
from collector.client.session import Session
from collector.client.shortcut import NO_PATTERN, Pattern
from collector.client.values import check_version
from collector.client.whole import Leaves, check_totals, final_columns, part_columns, size_of
from collector.display import quoted
from collector.limits import KIB, MAX_RAW_BYTES, MAX_STEPS, MIB
from collector.trajectory.labels import LAST_VERSION

_FIRST_LEASE_BYTES, _LONGEST_LEASE_BYTES = 128 * KIB, MIB
_CAMERA_LEASE_STEPS = 8


@dataclass(slots=True, eq=False)
class OpenPart:
    """All about an episode that changes, but for its rows. It is a version: see `lockfree.py`."""

    pattern: Pattern
    number: int = 0
    first_step: int = 0
    paid: int = 0  # the rows that `size` and `charge` cover; those yet to come are the lease
    size: int = 0  # raw bytes
    charge: int = 0  # bytes in memory, which count against the budget
    uniform: bool = True  # every row but the episode's first took the shortcut
    dropped: bool = False  # a step did not fit the budget, so no later one may be kept
    closed: str | None = None  # why the episode takes no more steps
    replaced: bool = False

    def without_lease(self, rows: int) -> tuple[int, int]:
        """The size and the charge of the part when it has that many rows."""
        unused, pattern = self.paid - rows, self.pattern
        size = unused * pattern.step_bytes
        return self.size - size, self.charge - size - unused * pattern.overhead


class WarnsOfNewAttributes:
    """`episode.group_id = ...` is not recorded, and would otherwise go unnoticed."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or name in vars(self) or hasattr(type(self), name)):
            warnings.warn(
                f"the attribute {quoted(name)} of an episode is not recorded. Only policy_version "
                "can be set; give other labels to client.episode(), and other values to end()",
                stacklevel=2,
            )
        super().__setattr__(name, value)


class Episode(WarnsOfNewAttributes):
    """An episode that is being recorded. `Client.episode` makes one.

    ```python
    with client.episode(task_id="walk") as episode:
        episode.step(obs=obs, action=action, reward=reward)
    ```

    Leaving a `with` block calls `end`, or `interrupt` if there was an exception, unless the episode
    is closed already.

    Attributes:
        id: The episode's unique id, which readers see as `Trajectory.id`.
    """

    id: str
    _session: Session
    _labels: dict[str, Any]
    _part: OpenPart
    _rows: list[Row]
    _large: LargeArrays
    _due = 0  # the steps before this one are to leave now
    # Once `policy_version` has been set: some of its values, each after the step that it starts at.
    _versions: tuple[tuple[int, int | None], ...] = ()

    def __init__(self, session: Session, labels: dict[str, Any]) -> None:
        pattern = session.first_pattern  # a guess, until a step has been recorded
        vars(self).update(  # past `__setattr__`, which is slow
            id=session.new_id(),
            step=self._step_for(pattern),
            _session=session,
            _labels=labels,
            _part=OpenPart(pattern),
            _rows=[],
            _large=LargeArrays(session.slab_bytes(), session.compress),
        )
        session.add_episode(self)

    @property
    def policy_version(self) -> int | None:
        """The version of the policy that takes the next step. Set it when the weights change."""
        return self._version_at(len(self))

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        version, length = check_version(version), len(self)
        # A part names the versions of its first step and its last, so no others need be kept.
        kept = (step for step in (self._part.first_step, length - 1) if 0 <= step < length)
        self._versions = (*((step, self._version_at(step)) for step in kept), (length, version))

    def _version_at(self, step: int) -> int | None:
        for start, version in reversed(self._versions):
            if start <= step:
                return version
        return self._labels.get("policy_version")

    def __len__(self) -> int:
        """The number of steps that have been recorded."""
        while True:
            part = self._part
            length = part.first_step + len(self._rows)
            if not part.replaced:
                return length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._finish({}, interrupted=error is not None)

    def step(self, /, **fields: Any) -> None:
        """Record one step. The values are copied, so you may overwrite them afterwards.

        Args:
            **fields: The step's values, under names of your choice: numbers, arrays, tensors, text,
                bytes, lists, or dicts and tuples of these.

        Raises:
            InvalidValue: A value cannot be recorded. Nothing of this step was kept, and the episode
                can go on.
            BudgetFull: The budget is full, and `on_full` is `"raise"`.
            UsageError: The episode is closed.
        """
        self._step_slowly(fields)

    def end(self, /, **final: Any) -> str:
        """Close the episode, and send it.

        Args:
            **final: The values that follow the last step, such as the last observation. Readers
                find them in `Trajectory.final`.

        Returns:
            The episode's id.

        Raises:
            InvalidValue: A value cannot be recorded. The episode stays open.
            UsageError: The episode is closed already.
        """
        if not self._finish(final, interrupted=False):
            self._open_part()  # raises
        return self.id

    def interrupt(self, /, **final: Any) -> str:
        """Close an episode that did not reach its end. It is stored, marked `interrupted`.

        This does nothing to an episode that is closed already, so it is safe in a clean-up. An
        episode with no step and no final value is not stored.

        Args:
            **final: As in `end`.

        Returns:
            The episode's id.
        """
        self._finish(final, interrupted=True)
        return self.id

    def _open_part(self) -> OpenPart:
        part = self._part
        if part.closed:
            self._session.refuse_call(f"episode {self.id} {part.closed}")
        return part

    def _step_for(self, pattern: Pattern) -> Callable[..., None]:
        return MethodType(pattern.step or Episode.step, self)

    def _replacing(self, old: OpenPart, new: OpenPart) -> tuple[Call, ...]:
        """The calls that put `new` in place. The first is their condition."""
        attributes = vars(self)  # `setattr` would run Python code
        calls: tuple[Call, ...] = (
            (getattr, old, "replaced"),
            (setattr, old, "replaced", True),
            (setitem, attributes, "_part", new),
        )
        if new.closed:
            forget = delitem, self._session.open_episodes, self
            return *calls, forget, (delitem, attributes, "step")  # which refers back to us
        if new.pattern is not old.pattern:
            return *calls, (setitem, attributes, "step", self._step_for(new.pattern))
        return calls

    def _replacing_all(self, old: OpenPart, rows: list[Row], new: OpenPart) -> tuple[Call, ...]:
        """As `_replacing`, and takes the rows out, unless one has come in since this copy of them.

        One that is left behind would be lost, or be parted from the row that it depends on.
        """
        condition, *changes = self._replacing(old, new)
        return condition, (ne, self._rows, rows), *changes, (self._rows.clear,)

    # ---- steps ----

    def _step_slowly(self, fields: dict[str, Any]) -> None:
        while True:
            part = self._open_part()
            first = not (part.first_step or self._rows)
            pattern = NO_PATTERN if first else part.pattern
            layout, row, size = pattern.layout.admit(fields, self._rows)
            if lossy := self._session.lossy:  # the shortcut takes only what has passed here
                lossy.check_step(layout, row)
            if layout is not pattern.layout:
                pattern = Pattern(layout)
                if first:
                    self._session.first_pattern = pattern
            elif not first:
                self._record(row, size, False)
                return
            if self._try_append(part, pattern, row, size, uniform=first, lease=False):
                return

    def _record(self, row: Row, size: int, shortcut: bool) -> None:
        """Add a row that fits the layout as it is."""
        while True:
            part = self._open_part()
            usual = size == part.pattern.step_bytes
            if usual and not part.uniform and len(self._rows) < part.paid:
                self._rows.append(row)  # as the shortcut does
                self._open_part()
                return
            uniform = part.uniform and shortcut
            if self._try_append(part, part.pattern, row, size, uniform=uniform, lease=usual):
                return

    def _record_large(self, given: Row, places: tuple[int, ...]) -> None:
        """For the shortcut. At these places, the row still has the caller's own arrays.

        Their cells may depend on the row before, so they are made anew if that has left.
        """
        while True:
            part, rows, cells = self._open_part(), self._rows, list(given)
            size = part.pattern.step_bytes
            for place in places:
                cells[place] = self._large.keep(place, given[place], rows, size)
            row = tuple(cells)
            if len(rows) < part.paid:
                if apply_at_once(((getattr, part, "replaced"), (rows.append, row))):
                    return
            elif self._try_append(part, part.pattern, row, size, uniform=part.uniform, lease=True):
                return

    def _try_append(
        self, part: OpenPart, pattern: Pattern, row: Row, size: int, *, uniform: bool, lease: bool
    ) -> bool:
        session, rows = self._session, len(self._rows)
        part_size, charge = part.without_lease(rows)
        part_size += size
        if pattern is not part.pattern:  # a wider layout makes the earlier rows larger too
            wider = max(0, pattern.step_bytes - part.pattern.step_bytes)
            part_size += rows * (wider + 16 * len(pattern.layout.fields))
        if rows and (
            part_size > session.part_bytes or rows >= MAX_STEPS or part.first_step < self._due
        ):
            self._send_early()
            return False
        cost = size + pattern.overhead
        extra = charge + cost - part.charge
        if part.dropped or not session.admits(extra):
            return self._try_drop(part, rows)
        steps = self._lease_steps(part_size, charge, size, cost, extra) if lease else 0
        extra += steps * cost
        new = OpenPart(
            pattern,
            part.number,
            part.first_step,
            rows + 1 + steps,
            part_size + steps * size,
            part.charge + extra,
            uniform,
        )
        calls = *self._replacing(part, new), (self._rows.append, row)
        if not session.budget.add(calls, 0, extra, extra):
            return False
        session.after_step(cost)
        return True

    def _lease_steps(self, part_size: int, charge: int, size: int, cost: int, extra: int) -> int:
        session = self._session
        wanted = min(max(_FIRST_LEASE_BYTES, charge), _LONGEST_LEASE_BYTES)
        if session.lossy:  # one step of a camera may be larger than that
            wanted = max(wanted, _CAMERA_LEASE_STEPS * cost)
        steps = min(
            min(wanted, session.spare_bytes() - extra) // cost,
            (session.part_bytes - part_size) // max(size, 1),
            MAX_STEPS - len(self._rows) - 1,
        )
        return max(0, steps)

    def _try_drop(self, part: OpenPart, rows: int) -> bool:
        size, charge = part.without_lease(rows)
        new = replace(part, paid=rows, size=size, charge=charge, dropped=True, replaced=False)
        extra = charge - part.charge
        calls = self._replacing(part, new)
        return self._session.budget.add(calls, 0, extra, extra, int(not part.dropped), 1)

    # ---- parts; the session calls these too, from any thread ----

    def _finish(self, final: dict[str, Any], *, interrupted: bool) -> bool:
        """False if the episode was closed already."""
        if self._part.closed:
            return False
        columns = final_columns(final)
        size, part = size_of(columns), self._part
        fields = len(part.pattern.layout.paths()) if part.first_step or self._rows else 0
        check_totals(fields + len(columns), size)
        if part.size + size > MAX_RAW_BYTES:
            self._send_early()
        closed = self._close(columns, size, interrupted, "has ended")
        self._session.wait_for_room(part.charge + size)
        return closed

    def _close(self, final: Leaves, size: int, interrupted: bool, reason: str) -> bool:
        """Send the last part, with `final` of that size. False if it was closed already."""
        while not (part := self._part).closed:
            rows = self._rows[:]
            length = part.first_step + len(rows)
            if part.dropped:
                final, size, interrupted = {}, 0, True
            new = OpenPart(part.pattern, part.number + 1, length, 0, 0, 0, False, False, reason)
            calls = self._replacing_all(part, rows, new)
            if length or final or not interrupted:
                marks = {"interrupted": True} if interrupted else {}
                done = self._try_send(part, rows, final, size, marks, calls)
            else:  # nothing was ever recorded
                done = self._session.budget.add(calls, 0, -part.charge, -part.charge)
            if done:
                self._large.clear()
                return True
        return False

    def _send_early(self) -> None:
        """Send every step so far."""
        due = len(self)
        while (part := self._part).first_step < due and not part.closed:
            # A thread that records could replace the part before each try, so it is told to help.
            self._due = due
            rows = self._rows[:]
            if part.replaced:
                continue
            layout = part.pattern.layout.after(rows)
            pattern = part.pattern if layout is part.pattern.layout else Pattern(layout)
            new = OpenPart(pattern, part.number + 1, part.first_step + len(rows))
            new.uniform, new.dropped = part.uniform, part.dropped
            calls = self._replacing_all(part, rows, new)
            if self._try_send(part, rows, {}, 0, {"last": False}, calls):
                self._large = LargeArrays(self._session.slab_bytes(), self._session.compress)

    def _try_send(
        self,
        part: OpenPart,
        rows: list[Row],
        final: Leaves,
        final_size: int,
        marks: dict[str, Any],
        calls: tuple[Call, ...],
    ) -> bool:
        session = self._session
        header = {"id": self.id, "actor_id": session.actor_id, "created_ns": time.time_ns()}
        header["length"] = len(rows)
        header |= self._labels
        header |= marks
        if self._versions:
            self._note_versions(header, part.first_step, len(rows))
        if part.number:
            header |= {"part": part.number, "first_step": part.first_step}
        pattern = part.pattern if rows or part.first_step else NO_PATTERN
        uniform = bool(part.uniform and rows and pattern.step)
        steps = partial(pattern.layout.columns, rows, uniform=uniform)
        if session.lossy:
            steps = partial(session.lossy.encode, steps)
        size, charge = part.without_lease(len(rows))
        session.usual_part_bytes = max(size, session.usual_part_bytes * 7 // 8)
        raw = header, partial(part_columns, steps, final), charge + final_size
        return session.courier.submit([raw], calls, part.charge)

    def _note_versions(self, header: dict[str, Any], first_step: int, steps: int) -> None:
        """A last part with no steps has the version of the step before it."""
        last_step = max(0, first_step + steps - 1)
        first, last = self._version_at(min(first_step, last_step)), self._version_at(last_step)
        header.pop("policy_version", None)
        if first is not None:
            header["policy_version"] = first
        if last not in (None, first):
            header[LAST_VERSION.name] = last

    def _disown(self, reason: str) -> None:
        """In a forked child, which has one thread."""
        self._part = replace(self._part, paid=0, closed=reason)
        del self.step
