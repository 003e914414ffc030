"""A vector of environments that is recorded a step of all of them at a time.

A call only checks and copies. The copies leave as a *batch* when they fill `part_bytes`, or soon
after an episode has ended, and the I/O thread cuts that into each environment's parts. A batch has
one `policy_version`.

Every change replaces the vector's `OpenBatch`, all at once. A method named `_try_...` returns False
if that has failed, and its caller starts over.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import delitem
from typing import Any, Self

import numpy as np

from collector.client.courier import RawBatch
from collector.client.lockfree import Call
from collector.client.session import Session
from collector.client.vector.blocks import VectorBatch, VectorEncoder
from collector.client.vector.device import copy_of
from collector.client.vector.labels import LabelValues, WithLabels
from collector.client.vector.marks import longest_rollout
from collector.client.vector.steps import (
    PART_COST_BYTES,
    CopiedSteps,
    Forms,
    Labels,
    cell_bytes,
    check_unchanged,
    copy_steps,
    interruption,
    read_mask,
    read_tree,
)
from collector.client.whole import Leaves, check_totals
from collector.display import quoted
from collector.errors import UsageError
from collector.limits import MIB
from collector.trajectory import Array

MAX_ENVS = 1 << 20
# An episode that has ended waits only so long for its batch to fill. A batch costs a copy of the
# open episodes, or else cuts them short, so the wait grows with their size.
_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.05, 1.0
_WAIT_SECONDS_A_BYTE = 1 / (32 * MIB)


@dataclass(slots=True, eq=False)
class OpenBatch:
    """All about a vector that changes. It is a version: see `lockfree.py`."""

    number: int = 0  # of batches that have left
    calls: tuple[Any, ...] = ()  # a chain: the latest `CopiedSteps`, and the chain before it
    charge: int = 0
    may_end: bool = False  # an episode
    follows_held: bool = False  # the encoder may be holding earlier steps back
    policy_version: int | None = None  # of the latest step
    forms: Forms | None = None  # set for good by the first call that has them
    final_forms: Forms | None = None
    rollout_rows: int = 0
    closed: str | None = None  # why the vector takes no more steps
    replaced: bool = False

    @property
    def has_steps(self) -> bool:
        return bool(self.calls) or self.follows_held


class Vector(WithLabels):
    """Records N environments that step together. `Client.vector` makes one.

    ```python
    with client.vector(num_envs=4096) as envs:
        envs.policy_version = 7
        envs.step({"obs": obs, "action": action}, done=done, final={"obs": final_obs})
    ```

    Each environment's steps become ordinary episodes, with `metadata["env_index"]`. The labels are
    attributes, which you may set at any time. Leaving the `with` block calls `close`.
    """

    __slots__ = ("_batch", "_encoder", "_num_envs", "_session", "_timed_batch")

    def __init__(self, session: Session, num_envs: int, labels: LabelValues) -> None:
        is_integer = type(num_envs) is int or isinstance(num_envs, np.integer)
        if not (is_integer and 0 < num_envs <= MAX_ENVS):
            raise UsageError(f"num_envs must be from 1 to {MAX_ENVS}, not {quoted(num_envs)}")
        self._num_envs = int(num_envs)
        self._labels = labels
        self._session, self._batch = session, OpenBatch()
        self._encoder = VectorEncoder(session, self.num_envs)
        self._timed_batch: int | None = None  # the number of the latest that has a timer
        session.add_episode(self)

    @property
    def num_envs(self) -> int:
        """The number of environments, N."""
        return self._num_envs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def step(
        self,
        fields: Mapping[str, Any],
        *,
        done: Any,
        final: Mapping[str, Any] | None = None,
        active: Any = None,
    ) -> None:
        """Record one step of each environment. The arrays are copied, so you may overwrite them.

        Args:
            fields: The step's arrays or tensors by name, each of shape `[N, ...]`. They may be
                nested in dicts and tuples. The first call fixes their names, dtypes and shapes.
            done: For each environment, whether this step ends its episode: `[N]` bools, or numbers
                that are all 0 or 1. That environment's next step begins a new episode.
            final: Arrays of `[N, ...]` that follow an episode's last step, such as its last
                observation. They are read only where `done` is true. Without them, an episode that
                ends in this call has no `final`.
            active: Like `done`. Where it is false, the environment took no step, and its row of the
                other arguments is ignored. None means that all took one.

        Raises:
            InvalidValue: An array has the wrong shape, or differs from earlier calls. Nothing of
                this call was kept, and the vector can go on.
            BudgetFull: The budget is full, and `on_full` is `"raise"`.
        """
        self._record(fields, done, final, active, (self.num_envs,), *self._labels.current)

    def extend(
        self,
        fields: Mapping[str, Any],
        *,
        done: Any,
        final: Mapping[str, Any] | None = None,
        active: Any = None,
    ) -> None:
        """Record T steps of each environment at once, as a JAX `scan` gives them.

        It does the same as T calls of `step`.

        Args:
            fields: Arrays of `[T, N, ...]`.
            done: `[T, N]`.
            final: Arrays of `[T, N, ...]`, read only where `done` is true.
            active: `[T, N]`.
        """
        self._record(fields, done, final, active, (None, self.num_envs), *self._labels.current)

    def end_rollout(self, /, **following: Any) -> None:
        """Send the steps since the last `end_rollout` as one rollout. The episodes stay open.

        A learner gets it from `feed.rollouts()`. With no step since the last call, there is no
        rollout.

        Args:
            **following: Arrays of `[N, ...]` that follow the last step, such as the observation to
                bootstrap from. The learner finds them in `rollout.next`.

        Raises:
            UsageError: The rollout has over 262,144 steps, or `T * N` is over `2**26`. Its steps
                are still stored, in no rollout.
        """
        forms, cells = read_tree("next", following, (self.num_envs,))
        rows, longest = self._open_batch().rollout_rows, longest_rollout(self.num_envs)
        size = (cell_bytes(forms) + 2 * min(rows, longest)) * self.num_envs
        check_totals(len(forms) + 2, size)
        if self._session.admits(size):
            copies = forms | {path: copy_of(array) for path, array in cells.items()}
        else:
            copies, size = None, 0
        while True:
            batch = self._open_batch()
            ended = replace(batch, rollout_rows=0)
            if self._try_send(batch, ended, size, ends_rollout=True, following=copies):
                break
        self._session.wait_for_room(size)
        if rows > longest:
            raise UsageError(
                f"a rollout of {self.num_envs} environments has at most {longest} steps, "
                f"so these {rows} were sent as part of none"
            )

    def close(self) -> None:
        """Store the open episodes, marked `interrupted` and with no `final`.

        Closing the client does this too. A second call does nothing.
        """
        charge = self._batch.charge
        self._close({}, 0, True, "is closed")
        self._session.wait_for_room(charge)

    # ---- steps ----

    def _record(
        self,
        fields: Any,
        done: Any,
        final: Any,
        active: Any,
        shape: tuple[int | None, ...],
        policy_version: int | None,
        labels: Labels,
    ) -> None:
        self._open_batch()
        done = read_mask("done", done, shape)
        axes = tuple(done.shape)
        active = None if active is None else read_mask("active", active, axes)
        forms, cells = read_tree("fields", fields, axes)
        final_forms, finals = (None, None) if final is None else read_tree("final", final, axes)
        if rows := axes[0] if len(axes) > 1 else 1:
            steps = copy_steps(rows, done, active, cells, finals or None, labels)
            self._add(steps, forms, final_forms or None, policy_version)

    def _interrupt(self, where: Array, final: Mapping[str, Any] | None) -> None:
        """Interrupt the open episodes of some environments. Their next steps begin new ones."""
        forms, finals = (None, None) if final is None else read_tree("final", final, where.shape)
        self._add(
            interruption(where, finals or None), None, forms or None, self._batch.policy_version
        )

    def _add(
        self, steps: CopiedSteps, forms: Forms | None, final: Forms | None, version: int | None
    ) -> None:
        while not self._try_add(steps, forms, final, version):
            pass
        if (batch := self._batch).charge + steps.charge > self._session.part_bytes:
            self._send_if_due(batch.number)  # now, since the next call would not fit
        elif batch.may_end and batch.number != self._timed_batch:
            wait = max(_SHORTEST_WAIT_SECONDS, self._encoder.open_bytes * _WAIT_SECONDS_A_BYTE)
            send = partial(self._send_if_due, batch.number)
            self._session.courier.call_later(min(wait, _LONGEST_WAIT_SECONDS), send)
            self._timed_batch = batch.number
        self._session.after_step(steps.charge)

    def _try_add(
        self, steps: CopiedSteps, forms: Forms | None, final: Forms | None, version: int | None
    ) -> bool:
        session, batch = self._session, self._open_batch()
        new = self._with_forms(batch, forms, final)
        if version != batch.policy_version and batch.has_steps:
            self._send_early()
            return False
        if batch.calls and batch.charge + steps.charge > session.part_bytes:
            self._send_if_due(batch.number)
            return False
        new.policy_version = version
        if steps.fields is not None:
            new.rollout_rows += steps.rows
            if not session.admits(steps.charge):
                return self._try_drop(batch, new, steps)
        new.may_end |= steps.may_end
        new.calls, new.charge = (steps, batch.calls), batch.charge + steps.charge
        return session.budget.add(self._replacing(batch, new), 0, steps.charge, steps.charge)

    def _with_forms(self, batch: OpenBatch, forms: Forms | None, final: Forms | None) -> OpenBatch:
        """The next version of `batch`. Raises `InvalidValue` unless the forms fit."""
        new = replace(batch, replaced=False)
        check_unchanged((), forms, batch.forms)
        check_unchanged(("final",), final, batch.final_forms)
        if batch.forms is None:
            new.forms = forms
        if batch.final_forms is None:
            new.final_forms = final
        if new.forms is not batch.forms or new.final_forms is not batch.final_forms:
            both = new.forms or {}, new.final_forms or {}
            check_totals(sum(map(len, both)), sum(map(cell_bytes, both)))
            if self._session.lossy and new.forms is not None:
                self._session.lossy.check_forms(new.forms)
        return new

    def _try_drop(self, batch: OpenBatch, new: OpenBatch, steps: CopiedSteps) -> bool:
        """Only the masks leave, since they say which episodes are cut short, and until when."""
        if batch.has_steps:
            self._send_early()
            return False
        new.calls = replace(steps, fields={}, final=None), ()
        return self._try_send(batch, new, 2 * steps.rows * self.num_envs, dropped=True)

    # ---- batches; the session calls these too, from any thread ----

    def _open_batch(self) -> OpenBatch:
        batch = self._batch
        if batch.closed:
            self._session.refuse_call(f"the vector of {self.num_envs} environments {batch.closed}")
        return batch

    def _replacing(self, old: OpenBatch, new: OpenBatch) -> tuple[Call, ...]:
        """The calls that put `new` in place. The first is their condition."""
        calls: tuple[Call, ...] = (
            (getattr, old, "replaced"),
            (setattr, old, "replaced", True),
            (setattr, self, "_batch", new),
        )
        return (*calls, (delitem, self._session.open_episodes, self)) if new.closed else calls

    def _send_early(self) -> None:
        """Send every step so far."""
        while (batch := self._batch).has_steps and not self._try_send(batch, batch):
            pass

    def _send_if_due(self, number: int) -> None:
        """Send that batch, unless it has left. The steps of open episodes may be held back."""
        while (batch := self._batch).number == number and batch.calls:
            self._try_send(batch, batch, may_hold_back=True)

    def _close(self, final: Leaves, size: int, interrupted: bool, reason: str) -> bool:
        """Interrupt every episode, with no `final`. False if the vector was closed already."""
        while not (batch := self._batch).closed:
            ending = interruption(np.ones(self.num_envs, bool))
            if self._try_send(batch, replace(batch, calls=(ending, batch.calls), closed=reason)):
                return True
        return False

    def _try_send(self, old: OpenBatch, batch: OpenBatch, extra: int = 0, **what: Any) -> bool:
        """Send the calls of `batch`, which stands for `old`, with `extra` bytes besides."""
        leaving = VectorBatch(
            batch.calls,
            batch.forms or {},
            batch.final_forms or {},
            batch.policy_version,
            time.time_ns(),
            closes=bool(batch.closed),
            **what,
        )
        new = replace(batch, number=old.number + 1, calls=(), charge=0, replaced=False)
        new.may_end, new.follows_held = False, leaving.may_hold_back
        charge = old.charge + extra + PART_COST_BYTES * self.num_envs
        raw = RawBatch(partial(self._encoder.encode, leaving), charge)
        return self._session.courier.submit_batch(raw, self._replacing(old, new), old.charge)

    def _disown(self, reason: str) -> None:
        """In a forked child, which has one thread."""
        self._batch = OpenBatch(closed=reason)
