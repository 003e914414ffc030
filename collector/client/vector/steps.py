"""What a vector was given: each call checked and copied, and later a batch's calls joined.

A *row* is one step of all environments, and a *cell* is one environment's share of a row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from collector.client.values import as_fields, leaves
from collector.client.vector.device import copy_of, join_on_host, stays_on_device
from collector.display import quoted
from collector.errors import InvalidValue
from collector.limits import MAX_DIMENSIONS
from collector.trajectory import Array, FieldPath
from collector.trajectory.dtypes import DType
from collector.trajectory.tree import NAMES
from collector.trajectory.values import as_array, invalid, simplify, tensor_dtype

PART_COST_BYTES = 256  # what a part takes in memory and in a header, beyond its steps
_COPY_COST_BYTES = 160  # and an array, beyond its values


class CellForm(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Forms = dict[FieldPath, Any]  # a `CellForm` for each field, or its blank
# Keys of a header: each one value, or an array of objects, [N]. A `policy_version` here holds for
# this call's steps, in place of the batch's, and a change of it begins no new parts.
Labels = Mapping[str, Any]


def cell_bytes(forms: Forms) -> int:
    return sum([prod(form.shape) * form.dtype.itemsize for form in forms.values() if form])


@dataclass(slots=True, eq=False)
class CopiedSteps:
    """One call. Each array is a private copy, whose first axis runs over cells, row by row."""

    rows: int
    done: Any
    active: Any  # None if all are
    fields: dict[FieldPath, Any] | None  # None if these are no steps, and `done` interrupts
    final: dict[FieldPath, Any] | None  # only of the cells that are done, unless `final_is_whole`
    labels: Labels  # of the episodes that begin here
    final_is_whole: bool = False
    may_end: bool = True  # an episode
    charge: int = 0


def read_tree(what: str, tree: Any, axes: tuple[int, ...]) -> tuple[Forms, dict[FieldPath, Any]]:
    """The form of each field, and its cells, which may share the caller's memory."""
    forms: Forms = {}
    cells = {}
    for path, value in leaves(as_fields(what, tree)):
        is_array = type(value) is np.ndarray  # nearly always
        if not is_array and isinstance(value, dict | tuple):
            forms[path] = value
            continue
        named = path if what == "fields" else (what, *path)
        if not is_array and stays_on_device(value):
            dtype = tensor_dtype(named, value)
        else:
            value = as_array(named, value, batch_axes=len(axes))
            dtype = value.dtype
        shape = tuple(value.shape)
        if shape[: len(axes)] != axes:
            raise invalid(named, f"has shape {list(shape)}; it must begin with {_meaning(axes)}")
        if len(shape) - len(axes) > MAX_DIMENSIONS - (what == "next"):  # which keeps its [N]
            raise invalid(named, f"has more than {MAX_DIMENSIONS} dimensions")
        forms[path] = CellForm(dtype, shape[len(axes) :])
        cells[path] = value.reshape(prod(axes), *shape[len(axes) :]) if len(axes) > 1 else value
    return forms, cells


def _meaning(axes: tuple[int, ...]) -> str:
    return f"{list(axes)}, the number of {'steps and of ' * (len(axes) - 1)}environments"


def check_unchanged(prefix: FieldPath, forms: Forms | None, before: Forms | None) -> None:
    if forms is None or before is None or forms == before:
        return
    for path in forms | before:
        if forms.get(path) != before.get(path) and path[-1] != NAMES:  # the first names stay
            now, then = (each.get(path, "absent") for each in (forms, before))
            raise invalid((*prefix, *path), f"is {now} here, but was {then} on an earlier step")


def read_mask(name: str, mask: Any, shape: tuple[int | None, ...]) -> Any:
    """As bools. None in `shape` allows any number of steps. A mask on a device is not read."""
    if type(mask) is np.ndarray and mask.dtype == bool and mask.shape == shape:  # nearly always
        return mask
    if not (on_device := stays_on_device(mask)):
        try:
            plain = np.asarray(mask) if type(mask) in (list, tuple) else simplify((name,), mask)
            mask = as_array((name,), plain)
        except (ValueError, TypeError, RuntimeError):
            raise InvalidValue(f"{name} must be an array of bools, not {quoted(mask)}") from None
    given = tuple(mask.shape)
    if given != shape and not (shape[0] is None and given[1:] == shape[1:]):
        wanted = ", ".join("T" if size is None else str(size) for size in shape)
        raise InvalidValue(f"{name} has shape {list(given)}; it must have [{wanted}]")
    if on_device:
        return mask.bool()
    flags = mask.astype(bool, copy=False)
    if flags is not mask and (wrong := mask[mask != flags]).size:
        raise InvalidValue(f"{name} holds {wrong[0]}; it must hold bools, or only 0 and 1")
    return flags


def copy_steps(
    rows: int,
    done: Any,
    active: Any,
    fields: dict[FieldPath, Any] | None,
    final: dict[FieldPath, Any] | None,
    labels: Labels,
) -> CopiedSteps:
    """From what `read_mask` and `read_tree` gave."""
    done, active = done.reshape(-1), None if active is None else active.reshape(-1)
    steps = CopiedSteps(rows, copy_of(done), None, None, None, labels)
    kept = [done]
    if active is not None:
        steps.active = copy_of(active)
        kept.append(active)
    ended = None
    if all(isinstance(mask, np.ndarray) for mask in kept):
        ended = np.flatnonzero(done if active is None else done & active)
        steps.may_end, steps.charge = bool(len(ended)), PART_COST_BYTES * len(ended)
    if fields is not None:
        steps.fields = {path: copy_of(cells) for path, cells in fields.items()}
        kept += fields.values()
    if final is not None and steps.may_end:
        if ended is None or any(map(stays_on_device, final.values())):
            steps.final = {path: copy_of(cells) for path, cells in final.items()}
            steps.final_is_whole = True
            kept += final.values()
        else:
            steps.final = {path: cells[ended] for path, cells in final.items()}
            kept += steps.final.values()
    steps.charge += sum([array.nbytes + _COPY_COST_BYTES for array in kept])
    return steps


def interruption(where: Array, final: dict[FieldPath, Any] | None = None) -> CopiedSteps:
    """A row that has no steps, and interrupts the open episodes of those environments."""
    return copy_steps(1, where, None, None, final, {})


def join_masks(calls: Sequence[CopiedSteps], num_envs: int) -> tuple[Array, Array]:
    """`done` and `active`, as [rows, N], on the host. A cell that is not active is not done."""
    done = join_on_host([call.done for call in calls]).reshape(-1, num_envs)
    active = np.ones_like(done)
    if masks := [call.active for call in calls if call.active is not None]:
        rows = _by_row(calls, [call.active is not None for call in calls])
        active[rows] = join_on_host(masks).reshape(-1, num_envs)
    return done & active, active


def _by_row(calls: Sequence[CopiedSteps], values: Sequence[int]) -> Array:
    return np.repeat(values, [call.rows for call in calls])


class JoinedSteps:
    """A batch's calls, end to end, on the host. `fields` begin with the cells of `held`."""

    def __init__(
        self, calls: Sequence[CopiedSteps], num_envs: int, held: dict[FieldPath, Array]
    ) -> None:
        self.ends, self.active = join_masks(calls, num_envs)
        self.interrupts = _by_row(calls, [call.fields is None for call in calls])
        self.active[self.interrupts] = False
        held_cells = len(next(iter(held.values()), ()))
        self.first_cell_of_row = held_cells + (np.cumsum(~self.interrupts) - 1) * num_envs
        self.fields = _join_trees([held, *(call.fields for call in calls)])
        self.labels = list({id(call.labels): call.labels for call in calls}.values())
        places = {id(labels): place for place, labels in enumerate(self.labels)}
        self.labels_of_row = _by_row(calls, [places[id(call.labels)] for call in calls])
        # `final` has an entry for each of `final_cells`, and a part ends in one where it is done.
        self.final = _join_trees([call.final for call in calls])
        self.has_final = _by_row(calls, [call.final is not None for call in calls])
        whole = _by_row(calls, [call.final_is_whole for call in calls])
        self.final_cells = np.flatnonzero(self.ends & self.has_final[:, None] | whole[:, None])

    def label_at(self, key: str, rows: Array, env: Array) -> Array:
        """What the calls gave for that label, in each of these cells."""
        given = np.empty((len(self.labels), self.ends.shape[1]), object)
        for place, labels in enumerate(self.labels):
            given[place] = labels.get(key)
        return given[self.labels_of_row[rows], env]


def _join_trees(trees: list[dict[FieldPath, Any] | None]) -> dict[FieldPath, Array]:
    given = [tree for tree in trees if tree] or [{}]
    return {path: join_on_host([tree[path] for tree in given]) for path in given[0]}
