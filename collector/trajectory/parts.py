"""Cutting an episode into parts, and putting parts together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collector.display import quoted
from collector.errors import DamagedData
from collector.limits import MAX_STEPS, PART_BYTES
from collector.trajectory.coverage import Coverage, JoinPlan, Piece
from collector.trajectory.dtypes import Array, common_dtype
from collector.trajectory.lossy import LossyImages, join_lossy
from collector.trajectory.mixed import has_values, make_alike, with_empties_adapted
from collector.trajectory.model import Trajectory
from collector.trajectory.ragged import Column, Ragged, decoded
from collector.trajectory.tree import (
    NAMES,
    FieldPath,
    branches,
    common_blank,
    flatten,
    nest,
    path_name,
)


def is_column(leaf: object) -> bool:
    """False for the other kind of leaf: a blank."""
    return isinstance(leaf, np.ndarray | Ragged | LossyImages)


def cuts(columns: Sequence[Column], steps: int, part_bytes: int) -> Iterator[slice]:
    """Consecutive runs of steps, each within `part_bytes` unless a single step is larger.

    A run of a lossy column takes up to a keyframe interval more, for the packets before it.
    """
    ragged = [column for column in columns if isinstance(column, Ragged)]
    lossy = [_packet_bytes_before(c) for c in columns if isinstance(c, LossyImages)]
    fixed = sum(c[:1].nbytes for c in columns if isinstance(c, np.ndarray))
    fixed += sum(8 + 8 * column.shapes.shape[1] for column in ragged)
    most = min(MAX_STEPS, max(1, part_bytes // max(fixed, 1)))
    start = 0
    while True:
        stop = min(steps, start + most)
        if (ragged or lossy) and stop > start:
            sizes = np.arange(stop - start + 1) * fixed
            for column in ragged:
                offsets = column.offsets[start : stop + 1]
                sizes += (offsets - offsets[0]) * column.dtype.itemsize
            for before in lossy:
                sizes += before[start : stop + 1] - before[start]
            stop = start + max(1, int(np.searchsorted(sizes, part_bytes, "right")) - 1)
        yield slice(start, stop)
        if stop == steps:
            return
        start = stop


def _packet_bytes_before(column: LossyImages) -> Array:
    """The bytes that the column takes before each step, and then in all."""
    packets = np.maximum.accumulate(np.append(0, column.table[:, 1] + 1))
    before: Array = column.offsets[packets] + 8 * packets + 16 * np.arange(len(packets))
    return before


def split(whole: Trajectory, part_bytes: int = PART_BYTES) -> Iterator[Trajectory]:
    """An episode as numbered parts, which share its memory."""
    leaves = flatten(whole.steps)
    columns = [leaf for leaf in leaves.values() if is_column(leaf)]
    for number, steps in enumerate(cuts(columns, len(whole), part_bytes)):
        end = steps.stop == len(whole)
        yield replace(
            whole,
            steps=_steps(leaves, steps),
            final=whole.final if end else {},
            part=whole.part + number,
            first_step=whole.first_step + steps.start,
            last=whole.last and end,
            interrupted=whole.interrupted and end,
            length=steps.stop - steps.start,
        )


def _steps(leaves: dict[FieldPath, Any], steps: slice) -> dict[str, Any]:
    return nest({path: leaf[steps] if is_column(leaf) else leaf for path, leaf in leaves.items()})


def cut(part: Trajectory, piece: Piece) -> Trajectory:
    """A piece of a part, as a part."""
    length = piece.stop - piece.start
    if (piece.start, length, piece.last) == (part.first_step, len(part), part.last):
        return part
    return replace(
        part,
        steps=_steps(flatten(part.steps), slice(piece.skip, piece.skip + length)),
        final=part.final if piece.last else {},
        part=max(part.part, 1) if piece.start else 0,
        first_step=piece.start,
        last=piece.last,
        length=length,
    )


def some_steps(episode: Trajectory, steps: range) -> Trajectory:
    """A window on an episode, which shares its memory. Only one at the end has `final`."""
    ends = steps.stop == len(episode)
    return replace(
        episode,
        steps=_steps(flatten(episode.steps), slice(steps.start, steps.stop)),
        final=episode.final if ends else {},
        first_step=episode.first_step + steps.start,
        last=ends,
        length=len(steps),
    )


def join(parts: Sequence[Trajectory]) -> Trajectory:
    """One episode from its parts, with each step once. It is `interrupted` if some are missing."""
    return assemble(Coverage().add(parts), parts.__getitem__)


def assemble(plan: JoinPlan, part_at: Callable[[int], Trajectory]) -> Trajectory:
    """The episode that a plan describes. Its `first_step` is 0 unless its start is missing."""
    return join_pieces(plan, [cut(part_at(piece.source), piece) for piece in plan.pieces])


def join_pieces(plan: JoinPlan, pieces: Sequence[Trajectory]) -> Trajectory:
    """As `assemble`, from parts that are already cut to the plan."""
    whole = concatenate(pieces)
    last, interrupted = plan.last, plan.interrupted
    if (whole.part, whole.last, whole.interrupted) == (0, last, interrupted):
        return whole
    return replace(whole, part=0, last=last, interrupted=interrupted)


def concatenate(parts: Sequence[Trajectory]) -> Trajectory:
    """These parts end to end, as one that starts where the first does.

    It has the `policy_version` of its first step, and the other labels of its last part.
    """
    if len(parts) == 1:
        return parts[0]
    lengths = [len(part) for part in parts]
    flat = make_alike([flatten(part.steps) for part in parts], lengths)
    paths = dict.fromkeys(path for leaves in flat for path in leaves)
    above = branches(paths)
    joined: dict[FieldPath, Any] = {}
    for path in paths:
        pieces = [leaves.get(path) for leaves in flat]
        if any(map(has_values, pieces)):
            joined[path] = _concatenate(path, pieces, lengths)
        elif path[-1] == NAMES and pieces[-1] is None and path[:-1] in branches(flat[-1]):
            continue  # the tuple's names changed from step to step, so its last part has none
        elif path not in above:  # an early `None` or `{}` gives way to the fields that follow
            empty = [piece for piece in pieces if isinstance(piece, dict | tuple)]
            joined[path] = common_blank(empty) if empty else Ragged.absent(sum(lengths))
    first, last = next(filter(len, parts), parts[0]).policy_version, parts[-1].last_policy_version
    return replace(
        parts[-1],
        steps=nest(joined),
        policy_version=first,
        _last_version=None if last == first else last,
        part=parts[0].part,
        first_step=parts[0].first_step,
        interrupted=any(part.interrupted for part in parts),
        length=sum(lengths),
    )


def _concatenate(path: FieldPath, pieces: list[Any], lengths: list[int]) -> Column:
    given = [piece for piece in pieces if has_values(piece)]
    given = [piece for piece in given if len(piece)] or given[:1]
    if LossyImages in map(type, given):
        forms = {piece.form if isinstance(piece, LossyImages) else None for piece in given}
        if len(forms) == 1 and (form := forms.pop()):
            pairs = zip(pieces, lengths, strict=True)
            return join_lossy(form, [p if type(p) is LossyImages and n else n for p, n in pairs])
        given = list(map(decoded, given))  # copies of the episode were stored in different ways
    return _concatenate_values(path, pieces, lengths, with_empties_adapted(given))


def _concatenate_values(
    path: FieldPath, pieces: list[Any], lengths: list[int], typed: Sequence[Any]
) -> Column:
    """`typed` stands for those of the pieces that have values."""
    dtype = common_dtype([p.values if isinstance(p, Ragged) else p for p in typed])
    if (
        dtype is not None
        and sum(map(len, typed)) == sum(lengths)
        and all(isinstance(p, np.ndarray) and p.shape[1:] == typed[0].shape[1:] for p in typed)
    ):
        return np.concatenate([piece.astype(dtype, copy=False) for piece in typed])
    ragged = [Ragged.of(piece) for piece in typed]
    forms = {(piece.kind, piece.shapes.shape[1]) for piece in ragged}
    if dtype is None or len(forms) > 1:
        raise DamagedData(f"the parts disagree on the type of field {quoted(path_name(path))}")
    kind, dimensions = forms.pop()
    shapes = np.zeros((sum(lengths), dimensions), np.int64)
    present = np.zeros(sum(lengths), bool)
    filled = np.repeat([has_values(piece) for piece in pieces], lengths)
    shapes[filled] = np.concatenate([piece.shapes for piece in ragged])
    present[filled] = np.concatenate([piece.present for piece in ragged])
    values = np.concatenate([piece.values.astype(dtype, copy=False) for piece in ragged])
    return Ragged(kind, values, shapes, present)
