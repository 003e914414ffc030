"""Lists into padded arrays: the lengths give each value's place, and one scatter puts it there."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from collector.errors import UsageError
from collector.stages.tensorize.events import Block, Feature
from collector.stages.tensorize.layout import Layout
from collector.trajectory import Array
from collector.trajectory.dtypes import DType, holds

Losses = Counter[tuple[str, str]]  # by object, then "events", "constituents" or "overflows"


class _Places(NamedTuple):
    lengths: Array
    taken: Array | slice  # of the values: those that are not clipped
    targets: Array  # in the flattened block, counted from the feature's origin


class _Unfit(Exception):
    """The value that a dtype cannot hold."""


def stack(
    block: Block, layout: Layout, data: Array, mask: Array, where: Callable[[Feature], str]
) -> Losses:
    """Fill `data` and `mask`, which are C-ordered and zero, and count what did not fit."""
    losses = Losses()
    flat_data, flat_mask = data.reshape(-1), mask.reshape(-1)
    longest: dict[str, Array] = {}
    places = None
    for feature, origin in layout.origins.items():
        if (lists := block.features.get(feature)) is None:  # only `--like` has it
            continue
        name = feature.object
        # The features of one object nearly always have the same lengths.
        if not places or name not in longest or not np.array_equal(places.lengths, lists.lengths):
            places = _places(lists.lengths, layout.sizes[name], layout.shape)
            longest[name] = np.maximum(longest.get(name, 0), lists.lengths)
        try:
            values, overflows = _cast(lists.values[places.taken], layout.dtype)
        except _Unfit as unfit:
            raise UsageError(
                f"{where(feature)} holds {unfit}, which {layout.dtype} cannot hold exactly: "
                "choose another --dtype"
            ) from None
        flat_data[origin:][places.targets] = values
        valid = True if lists.valid is None else lists.valid[places.taken]
        flat_mask[origin:][places.targets] = valid
        losses[name, "overflows"] += overflows
    for name, lengths in longest.items():
        excess = np.maximum(lengths - layout.sizes[name], 0)
        losses[name, "events"] += int(np.count_nonzero(excess))
        losses[name, "constituents"] += int(excess.sum())
    return losses


def _places(lengths: Array, size: int, shape: tuple[int, int]) -> _Places:
    constituents, width = shape
    kept = np.minimum(lengths, size, dtype=np.int64)
    before = np.cumsum(kept) - kept
    count = np.arange(kept.sum())
    targets = np.repeat(np.arange(len(kept)) * constituents - before, kept)
    targets += count
    targets *= width
    dropped = lengths - kept
    if not dropped.any():
        return _Places(lengths, slice(None), targets)
    count += np.repeat(np.cumsum(dropped) - dropped, kept)
    return _Places(lengths, count, targets)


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
                raise _Unfit(extreme)
        return values.astype(dtype), 0
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
    if integers:
        _check_exact(values, cast)
        return cast, 0
    infinite = np.count_nonzero(np.isinf(cast))
    return cast, int(infinite and infinite - np.count_nonzero(np.isinf(values)))


def _check_exact(integers: Array, floats: Array) -> None:
    precision = ml_dtypes.finfo(floats.dtype).nmant  # type: ignore[no-untyped-call]
    safe = 2 << precision  # every integer up to this one is a float
    if -safe <= int(integers.min()) and int(integers.max()) <= safe:
        return
    wide = floats.astype(np.float64)
    if not (holds(wide.dtype, integers) and np.array_equal(wide, integers)):
        pairs = zip(integers.tolist(), wide.tolist(), strict=True)
        raise _Unfit(next(integer for integer, rounded in pairs if integer != rounded))
