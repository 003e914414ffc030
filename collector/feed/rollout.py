"""A rollout, and how its arrays are filled from its mark and its parts.

The mark has `done` and `active`. One environment's parts, in the order of `seq`, fill that
environment's active steps. A *cell* is a place in the flattened [T, N]: `t * N + n`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from collector.display import format_size, quoted
from collector.errors import BadMessage, DamagedData
from collector.limits import GIB, MAX_ROLLOUT_STEPS
from collector.trajectory import Array, FieldPath, LossyImages, Ragged, flatten, nest, path_name
from collector.trajectory.dtypes import UINT8, DType
from collector.trajectory.lossy import join_lossy
from collector.trajectory.tree import blank_of, is_blank_kind
from collector.video.form import image_form
from collector.wire.block_header import shortest
from collector.wire.codec import decode, decode_buffers
from collector.wire.metadata import unpack_metadata
from collector.wire.record import WireRecord, is_count
from collector.wire.schema import LOSSY_BUFFERS

MAX_ROLLOUT_BYTES = 4 * GIB  # of `steps` and `final`

MarkKey: TypeAlias = tuple[bytes, int]  # its writer and `seq`


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Rollout:
    """The T steps of N environments that one `end_rollout` sent, as `feed.rollouts` gives them.

    Attributes:
        steps: An array of [T, N, ...] for each field, nested as it was recorded. It holds zeros
            where `active` is false. If no step is active, there are no fields.
        done: Bools of [T, N]: whether that step ended its episode.
        active: Bools of [T, N]: whether that environment took a step.
        final: The final values of the episodes that ended. Each field has a row for each true in
            `done`, in row-major order. A field that only some of those episodes have is a `Ragged`,
            with `None` for the others. A field that none of them has is left out. If no episode
            ended, it has the fields that the vector has been given as `final` so far, with no rows.
        next: The keywords that were passed to `end_rollout`, each of [N, ...].
        policy_version: The policy version of the first step.
        actor_id: The actor that recorded it.
    """

    steps: dict[str, Any]
    done: Array
    active: Array
    final: dict[str, Any]
    next: dict[str, Any]
    policy_version: int | None
    actor_id: str
    _mark: MarkKey = field(default=(b"", 0))

    def __repr__(self) -> str:
        return (
            f"Rollout(actor_id={self.actor_id!r}, shape={self.done.shape}, "
            f"fields={list(self.steps)}, policy_version={self.policy_version})"
        )


class _RowType(NamedTuple):
    """What a field holds for one step of one environment."""

    dtype: DType
    shape: tuple[int, ...]


# For each field its rows, or the blank that it is.
_RowTypes: TypeAlias = dict[FieldPath, _RowType | dict[Any, Any] | tuple[()]]


def env_indexes(record: WireRecord) -> list[int | None]:
    """Each part's environment, or None for a part that no mark will name."""
    if record.header.get("for_rollout") is not True:
        return [None] * record.count
    if record.block is not None:
        return record.values("env_index")
    metadata = record.header.get("metadata")
    index = unpack_metadata(metadata).get("env_index") if metadata else None
    return [index if is_count(index) else None]


def assemble_rollout(mark: WireRecord, records: Sequence[WireRecord]) -> Rollout:
    """`records` hold each part that the mark names, once, and no other. Raises `BadMessage`."""
    done, active, following = _open_mark(mark)
    step_types, final_types = _row_types(records)
    endings = np.flatnonzero(done)
    size = _bytes_of(step_types) * done.size + _bytes_of(final_types) * len(endings)
    if size > MAX_ROLLOUT_BYTES:
        limit = format_size(MAX_ROLLOUT_BYTES)
        raise BadMessage(f"its arrays take {format_size(size)}; the limit is {limit}", "too_large")
    places = _Places(records, active, endings)
    if not (len(endings) or final_types) and all(record.block is None for record in records):
        # Unlike a block, a plain record names its final fields only if it has them. So guess.
        final_types = step_types
    steps, final = _zeros(step_types, done.size), _zeros(final_types, len(endings))
    given = {path: np.zeros(len(endings), bool) for path in final}
    for record, (cells, rows, ends) in zip(records, places.by_record(), strict=True):
        for section, path, column in _dense_columns(record):
            if section == "steps":
                steps[path][cells] = column
            else:
                final[path][rows], given[path][rows] = column[ends], True
    return Rollout(
        steps=_nested(
            step_types, {p: a.reshape(done.shape + a.shape[1:]) for p, a in steps.items()}
        ),
        done=done,
        active=active,
        final=_nested(final_types, {p: _as_given(a, given[p]) for p, a in final.items()}),
        next=following,
        policy_version=mark.value("policy_version"),
        actor_id=mark.actor_id,
        _mark=(mark.writer, mark.seq),
    )


def _dense_columns(record: WireRecord) -> Iterator[tuple[str, FieldPath, Array]]:
    """Each field's rows in all the parts. A rollout is arrays, so lossy fields are decoded now."""
    buffers = iter(decode_buffers(record))
    parts = [decode(record, n) for n in range(record.count)] if record.schema.lossy else []
    for section, path, kind, _ in record.schema.fields:
        if kind == "dense":
            yield section, path, next(buffers)
        elif form := image_form(kind):
            list(islice(buffers, LOSSY_BUFFERS))
            column = join_lossy(form, [flatten(part.steps)[path] for part in parts])
            yield section, path, _images(path, column)


def _images(path: FieldPath, column: LossyImages) -> Array:
    try:
        if not column.present.all():
            raise DamagedData("some of its steps have no image")
        return np.asarray(column)
    except DamagedData as error:
        raise BadMessage(f"field {quoted(path_name(path))}: {error}") from None


def _open_mark(mark: WireRecord) -> tuple[Array, Array, dict[str, Any]]:
    """Its `done`, its `active`, and the keywords of `end_rollout`."""
    assert mark.block is not None
    for shape, _ in mark.block.pieces(0)[: mark.schema.step_buffers]:
        if prod(shape) > MAX_ROLLOUT_STEPS:
            reason = f"it has {prod(shape)} steps in all; the limit is {MAX_ROLLOUT_STEPS}"
            raise BadMessage(reason, "too_large")
    opened = decode(mark)
    done, active = opened.steps.get("done"), opened.steps.get("active")
    if not (_is_mask(done) and _is_mask(active) and done.shape == active.shape):
        raise BadMessage("its mark lacks done and active of one shape, as bool [T, N]")
    for path, leaf in flatten(opened.final).items():
        if not isinstance(leaf, dict | tuple) and np.shape(leaf)[:1] != done.shape[1:]:
            name, count = quoted(path_name(path)), done.shape[1]
            raise BadMessage(f"next {name} has no row for each of {count} environments")
    # On the wire any byte but 0 is true, and numpy counts on 1.
    return done.view(np.uint8) != 0, active.view(np.uint8) != 0, opened.final


def _is_mask(value: Any) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype == bool and value.ndim == 2


class _Places:
    """Where the steps and the final values of each part go. It checks that they fit the mark."""

    def __init__(self, records: Sequence[WireRecord], active: Array, endings: Array) -> None:
        def column(key: str, dtype: type) -> Array:
            return np.array(_joined(record.values(key) for record in records), dtype)

        count = active.shape[1]
        envs = np.array(_joined(map(env_indexes, records)), np.int64)
        lengths = column("length", np.int64)
        if envs.max(initial=-1) >= count:
            raise BadMessage(f"a part is of environment {envs.max()}, and the mark has {count}")
        found, wanted = np.bincount(envs, lengths, count), active.sum(axis=0)
        for env in np.flatnonzero(found != wanted)[:1]:
            raise BadMessage(
                f"environment {env} has {found[env]:.0f} steps in its parts, "
                f"and {wanted[env]} in the mark"
            )
        # The active cells, an environment at a time, and where each part starts among them.
        env_of_cell, step_of_cell = np.nonzero(active.T)
        self._cells = step_of_cell * count + env_of_cell
        order = np.lexsort((column("seq", np.int64), envs))
        self._starts = np.empty_like(lengths)
        self._starts[order] = np.cumsum(lengths[order]) - lengths[order]
        self._lengths = lengths
        self._ends = column("last", bool) & ~column("interrupted", bool) & (lengths > 0)
        last_cells = self._cells[(self._starts + lengths - 1)[self._ends]]
        if not np.array_equal(np.sort(last_cells), endings):
            raise BadMessage("its episodes do not end where the mark's done says")
        self._rows = np.zeros_like(lengths)
        self._rows[self._ends] = np.searchsorted(endings, last_cells)
        self._has_final = np.array(_joined(map(_has_final, records)), bool)
        self._counts = [record.count for record in records]

    def by_record(self) -> Iterable[tuple[Array, Array, Array]]:
        """Its steps' cells; the rows of `final` that it fills, and which of its own rows do so."""
        stop = 0
        for count in self._counts:
            own = slice(stop, stop := stop + count)
            starts, lengths = self._starts[own], self._lengths[own]
            if count == 1:
                cells = self._cells[starts[0] : starts[0] + lengths[0]]
            else:
                shifts = np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
                cells = self._cells[shifts + np.arange(len(shifts))]
            ends, has_final = self._ends[own], self._has_final[own]
            yield cells, self._rows[own][ends & has_final], ends[has_final]


def _joined(lists: Iterable[list[Any]]) -> list[Any]:
    return list(chain.from_iterable(lists))


def _has_final(record: WireRecord) -> list[bool]:
    return [True] if record.block is None else record.values("final")


def _row_types(records: Sequence[WireRecord]) -> tuple[_RowTypes, _RowTypes]:
    """Of the step fields, which all parts must share, and of the final fields that any has."""
    steps: _RowTypes | None = None
    final: _RowTypes = {}
    for record in {(r.header["schema"], _row_shapes(r)): r for r in records}.values():
        own: dict[str, _RowTypes] = {"steps": {}, "final": {}}
        buffers = zip(record.schema.buffers, _row_shapes(record), strict=True)
        for section, path, kind, _ in record.schema.fields:
            if is_blank_kind(kind):
                own[section][path] = blank_of(kind)
                continue
            if form := image_form(kind):
                own[section][path] = _RowType(UINT8, form.shape)
                list(islice(buffers, LOSSY_BUFFERS))
                continue
            (dtype, _), shape = next(buffers)
            if kind != "dense" or shape is None:
                raise BadMessage(f"field {quoted(path_name(path))} has no fixed shape")
            own[section][path] = _RowType(dtype, shape)
        steps = own["steps"] if steps is None else steps
        final = own["final"] | final
        changed = [p for p in steps | own["steps"] if steps.get(p) != own["steps"].get(p)]
        for path in changed + [p for p in own["final"] if final[p] != own["final"][p]]:
            raise BadMessage(f"field {quoted(path_name(path))} differs between its parts")
    return steps or {}, final


def _row_shapes(record: WireRecord) -> tuple[tuple[int, ...] | None, ...]:
    """Of each buffer, without the time axis. None where a block's parts differ."""
    if record.block is None:
        return tuple(tuple(entry[2:]) for entry in record.header["buffers"])
    shapes = [tuple(map(shortest, buffer.shape[1:])) for buffer in record.block.buffers]
    return tuple(None if list in map(type, shape) else shape for shape in shapes)


def _bytes_of(types: _RowTypes) -> int:
    """Of one row of each field. An empty axis counts as 1, since numpy limits that product too."""
    rows = [row for row in types.values() if isinstance(row, _RowType)]
    return sum(prod(filter(None, shape)) * dtype.itemsize for dtype, shape in rows)


def _zeros(types: _RowTypes, count: int) -> dict[FieldPath, Array]:
    rows = {path: row for path, row in types.items() if isinstance(row, _RowType)}
    return {path: np.zeros((count, *shape), dtype) for path, (dtype, shape) in rows.items()}


def _as_given(column: Array, given: Array) -> Array | Ragged | None:
    if given.all():
        return column
    shapes = np.array(column.shape[1:], np.int64) * given[:, None]
    return Ragged("array", column[given].reshape(-1), shapes, given) if given.any() else None


def _nested(types: _RowTypes, columns: dict[FieldPath, Any]) -> dict[str, Any]:
    leaves = {path: columns.get(path, empty) for path, empty in types.items()}
    try:
        return nest({path: leaf for path, leaf in leaves.items() if leaf is not None})
    except DamagedData as error:
        raise BadMessage(str(error)) from None
