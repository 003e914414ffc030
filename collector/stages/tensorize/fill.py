"""One pass over the events: this thread reads blocks, and workers stack and store them."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from collector.display import quoted
from collector.errors import UsageError
from collector.stages.tensorize.check import ACCEPT, DATA, MASK
from collector.stages.tensorize.events import BLOCK_BYTES, EventBatch, Events, verdicts
from collector.stages.tensorize.layout import TensorPlan
from collector.stages.tensorize.stack import Losses, stack
from collector.trajectory import Array
from collector.trajectory.dtypes import BOOL, DType

Progress = Callable[[int, int | None], None]


class Target(Protocol):
    """Where the arrays go. Threads call it at once, for different events."""

    def zeros(self, name: str, first: int, events: int) -> Array:
        """Rows to fill, and then to `store`."""

    def store(self, name: str, first: int, rows: Array) -> None: ...


class Pass:
    def __init__(self, events: Events, plan: TensorPlan) -> None:
        self._events, self._plan = events, plan
        self._wanted = list(plan.present)
        if verdict := events.verdict:
            if problem := events.problem(verdict):
                raise UsageError(f"{events.where(verdict)} {problem}, not verdicts")
            self._wanted.append(verdict)
        self.count = events.count(self._wanted)
        self.arrays: dict[str, tuple[DType, tuple[int, ...]]] = {  # dtype, and one event's shape
            DATA: (plan.layout.dtype, plan.layout.shape),
            MASK: (BOOL, plan.layout.shape),
            ACCEPT: (BOOL, ()),
        } | {name: (np.dtype(dtype), ()) for name, dtype in events.extras.items()}
        self.event_bytes = sum(d.itemsize * math.prod(s) for d, s in self.arrays.values())

    def run(self, target: Target, workers: int, progress: Progress) -> dict[str, Any]:
        """Fill the target, and return the report."""
        losses, accepted = Losses(), 0
        for done, lost, passed in self._outcomes(target, workers):
            losses += lost
            accepted += passed
            progress(done, self.count)
        return self._report(losses, accepted)

    def _outcomes(self, target: Target, workers: int) -> Iterator[tuple[int, Losses, int]]:
        """In the order of the events, so that the error raised is the same for any `workers`."""
        first = 0
        running: deque[Future[tuple[int, Losses, int]]] = deque()
        with ThreadPoolExecutor(workers, "collector-tensorize") as pool:
            for block in self._events.blocks(self._wanted, BLOCK_BYTES // self.event_bytes or 1):
                running.append(pool.submit(self._fill, target, first, block))
                first += block.events
                # With one worker, nothing overlaps: one core is all that was asked for.
                while len(running) > 2 * (workers - 1):
                    yield running.popleft().result()
            for future in running:
                yield future.result()

    def _fill(self, target: Target, first: int, block: EventBatch) -> tuple[int, Losses, int]:
        events = self._events
        rows = {name: target.zeros(name, first, block.events) for name in self.arrays}
        if verdict := events.verdict:
            rows[ACCEPT][:] = verdicts(block.features.pop(verdict), events.where(verdict), first)
        else:
            rows[ACCEPT][:] = True
        losses = stack(block, self._plan.layout, rows[DATA], rows[MASK], events.where)
        for name, values in block.extras.items():
            rows[name][:] = values
        for name, filled in rows.items():
            target.store(name, first, filled)
        return first + block.events, losses, int(np.count_nonzero(rows[ACCEPT]))

    def _report(self, losses: Losses, accepted: int) -> dict[str, Any]:
        layout, warnings, objects = self._plan.layout, list(self._plan.warnings), {}
        for name, size in layout.sizes.items():
            events, constituents = losses[name, "events"], losses[name, "constituents"]
            objects[name] = {"clipped_events": events, "clipped_constituents": constituents}
            if events:
                warnings.append(
                    f"{quoted(name)} is clipped to {size} in {events:,} of {self.count:,} events, "
                    f"which leaves out {constituents:,} constituents"
                )
            if overflows := losses[name, "overflows"]:
                warnings.append(
                    f"{overflows:,} values of {quoted(name)} are too large for {layout.dtype}, "
                    "and are infinite: choose another --dtype"
                )
        return {
            "events": self.count,
            "accepted": accepted,
            "shape": [self.count, *layout.shape],
            "objects": objects,
            "warnings": warnings,
        }
