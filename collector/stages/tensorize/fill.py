"""Filling the arrays in one pass: this thread reads batches of events, and workers pad them.

An event's row is a copy of the `size` values from its offset on. Those past its own list belong to
later events, and are then set to zero. That is several times faster than placing each value.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from collector.display import Progress, quoted
from collector.errors import UsageError
from collector.stages.tensorize.check import ACCEPT, DATA, MASK
from collector.stages.tensorize.events import (
    BATCH_BYTES,
    EventBatch,
    Events,
    Feature,
    Lists,
    verdicts,
)
from collector.stages.tensorize.layout import TensorLayout, TensorPlan
from collector.trajectory import Array
from collector.trajectory.dtypes import BOOL, DType, holds

Losses = Counter[tuple[str, str]]  # by object, then "events", "constituents" or "overflows"


class ArrayTarget(Protocol):
    """Where the arrays go. Threads call it at once, for different events."""

    def zeros(self, name: str, first: int, events: int) -> Array:
        """Rows to fill, and then to `store`."""

    def store(self, name: str, first: int, rows: Array) -> None: ...


class ArrayFiller:
    """Reads every event once, and writes its rows. The result is the same for any `workers`."""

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

    def run(self, target: ArrayTarget, workers: int, progress: Progress) -> dict[str, Any]:
        """Fill the target, and return the report."""
        losses, accepted = Losses(), 0
        for done, lost, batch_accepted in self._outcomes(target, workers):
            losses += lost
            accepted += batch_accepted
            progress(done, self.count)
        return self._report(losses, accepted)

    def _outcomes(self, target: ArrayTarget, workers: int) -> Iterator[tuple[int, Losses, int]]:
        """In the order of the events, so that the error raised is the same for any `workers`."""
        first = 0
        running: deque[Future[tuple[int, Losses, int]]] = deque()
        with ThreadPoolExecutor(workers, "collector-tensorize") as pool:
            for batch in self._events.batches(self._wanted, BATCH_BYTES // self.event_bytes or 1):
                running.append(pool.submit(self._fill, target, first, batch))
                first += batch.events
                # With one worker, nothing overlaps: one core is all that was asked for.
                while len(running) > 2 * (workers - 1):
                    yield running.popleft().result()
            for future in running:
                yield future.result()

    def _fill(self, target: ArrayTarget, first: int, batch: EventBatch) -> tuple[int, Losses, int]:
        events = self._events
        rows = {name: target.zeros(name, first, batch.events) for name in self.arrays}
        if verdict := events.verdict:
            rows[ACCEPT][:] = verdicts(batch.features.pop(verdict), events.where(verdict), first)
        else:
            rows[ACCEPT][:] = True
        losses = stack(batch, self._plan.layout, rows[DATA], rows[MASK], events.where)
        for name, values in batch.extras.items():
            rows[name][:] = values
        for name, filled in rows.items():
            target.store(name, first, filled)
        return first + batch.events, losses, int(np.count_nonzero(rows[ACCEPT]))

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


class _DoesNotFitDtype(Exception):
    """Its argument is the value that the dtype cannot hold."""


def stack(
    batch: EventBatch,
    layout: TensorLayout,
    data: Array,
    mask: Array,
    where: Callable[[Feature], str],
) -> Losses:
    """Fill `data` and `mask`, which are zero, and count what did not fit."""
    losses = Losses()
    longest: dict[str, Array] = {}
    for features in _with_equal_lengths(batch.features):
        name, lists = features[0].object, [batch.features[feature] for feature in features]
        size, lengths = layout.sizes[name], lists[0].lengths.astype(np.int64)
        columns = []
        for feature, own in zip(features, lists, strict=True):
            try:
                values, overflows = _cast_kept(own, size, layout.dtype)
            except _DoesNotFitDtype as unfit:
                raise UsageError(
                    f"{where(feature)} holds {unfit}, which {layout.dtype} cannot hold exactly: "
                    "choose another --dtype"
                ) from None
            columns.append(values)
            losses[name, "overflows"] += overflows
        place = _place([layout.origins[feature] for feature in features], size)
        data[place], mask[place] = _pad(lengths, columns, [own.valid for own in lists], size)
        longest[name] = np.maximum(longest.get(name, 0), lengths)
    for name, lengths in longest.items():
        excess = np.maximum(lengths - layout.sizes[name], 0)
        losses[name, "events"] += int(np.count_nonzero(excess))
        losses[name, "constituents"] += int(excess.sum())
    return losses


def _with_equal_lengths(features: Mapping[Feature, Lists]) -> list[list[Feature]]:
    """Runs of one object's features with equal lengths. Most objects are a single run."""
    runs: list[list[Feature]] = []
    for feature, lists in features.items():
        same_object = runs and runs[-1][0].object == feature.object
        if same_object and np.array_equal(features[runs[-1][0]].lengths, lists.lengths):
            runs[-1].append(feature)
        else:
            runs.append([feature])
    return runs


def _place(origins: Sequence[tuple[int, int]], size: int) -> tuple[slice, slice, slice | list[int]]:
    row, columns = origins[0][0], [column for _, column in origins]
    adjacent = columns == list(range(columns[0], columns[-1] + 1))  # a slice is the faster index
    across = slice(columns[0], columns[-1] + 1) if adjacent else columns
    return slice(None), slice(row, row + size), across


def _pad(
    lengths: Array, columns: Sequence[Array], valid: Sequence[Array | None], size: int
) -> tuple[Array, Array]:
    """The values and the mask, each [events, size, columns]."""
    starts = np.cumsum(lengths) - lengths
    # The window that starts n before the end of `size` ones has n ones, then zeros.
    real = _windows([np.ones(size, bool)] * len(columns), size - np.minimum(lengths, size), size)
    if any(flags is not None for flags in valid):
        ones = np.ones(len(columns[0]), bool)
        real &= _windows([ones if flags is None else flags for flags in valid], starts, size)
    values = _windows(columns, starts, size)
    bits = values.view(f"u{values.itemsize}")  # as integers, since NaN times 0 is not 0
    bits *= real
    return values, real


def _windows(columns: Sequence[Array], starts: Array, size: int) -> Array:
    """With the columns side by side, `size` rows from each start, and zeros past the end."""
    count = len(columns[0])
    rows = np.empty((count + size, len(columns)), columns[0].dtype)
    for index, column in enumerate(columns):
        rows[:count, index] = column
    rows[count:] = 0
    # Each window is one opaque element, which overlaps its neighbours, so numpy copies it whole.
    stride = rows[0].nbytes
    windows: Array = np.ndarray(count + 1, f"V{size * stride}", rows.view(np.uint8), 0, stride)
    return windows[starts].view(rows.dtype).reshape(-1, size, len(columns))


def _cast_kept(lists: Lists, size: int, dtype: DType) -> tuple[Array, int]:
    """Like `_cast`, but a value that is clipped away need not fit the dtype."""
    with suppress(_DoesNotFitDtype):
        if not (result := _cast(lists.values, dtype))[1]:
            return result
    starts = np.repeat(np.cumsum(lists.lengths) - lists.lengths, lists.lengths)
    values = lists.values.copy()
    values[np.arange(len(values)) - starts >= size] = 0
    return _cast(values, dtype)


def _cast(values: Array, dtype: DType) -> tuple[Array, int]:
    """The values as `dtype`, and how many finite ones became infinite."""
    if values.dtype == dtype or values.dtype.kind == "b" or not values.size:
        return values.astype(dtype, copy=False), 0
    integers = values.dtype.kind in "iu"
    if dtype.kind in "iu":
        values = values if integers else np.rint(values.astype(np.float64))
        bounds = np.iinfo(dtype)
        for extreme in (values.min().item(), values.max().item()):
            if not bounds.min <= extreme <= bounds.max:  # in Python, which compares exactly
                raise _DoesNotFitDtype(extreme)
        return values.astype(dtype), 0
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
    if integers:
        _check_exact(values, cast)
        return cast, 0
    infinite = np.count_nonzero(np.isinf(cast))
    return cast, int(infinite and infinite - np.count_nonzero(np.isinf(values)))


def _check_exact(integers: Array, floats: Array) -> None:
    precision = 7 if floats.dtype.name == "bfloat16" else np.finfo(floats.dtype).nmant
    safe = 2 << precision  # every integer up to this one is a float
    if -safe <= int(integers.min()) and int(integers.max()) <= safe:
        return
    wide = floats.astype(np.float64)
    if not (holds(wide.dtype, integers) and np.array_equal(wide, integers)):
        pairs = zip(integers.tolist(), wide.tolist(), strict=True)
        raise _DoesNotFitDtype(next(integer for integer, rounded in pairs if integer != rounded))
