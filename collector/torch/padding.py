"""One field of several trajectories as one padded tensor, with its mask."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch

from collector.display import quoted
from collector.errors import DamagedData, UsageError
from collector.trajectory import Array, Column, FieldPath, Ragged, flatten, nest, path_name
from collector.trajectory.dtypes import BOOL, DType, common_dtype
from collector.trajectory.mixed import has_arrays, has_values, make_alike, with_empties_adapted
from collector.trajectory.ragged import as_column, decoded
from collector.trajectory.tensors import to_tensor
from collector.trajectory.tree import branches, clashes, common_blank, tuple_like

Tree = dict[str, Any]
_LeavesByPath = Mapping[FieldPath, Any]

FILTER_ONE_KIND = "filter the episodes, so that only one of these kinds is left"


def pad_steps(
    trees: Sequence[Tree], lengths: Sequence[int], ids: Sequence[str]
) -> tuple[Tree, Tree]:
    """Time-major fields as tensors [batch, steps, ...], and their masks. `ids` are for errors."""
    values, masks = _pad([_with_images(flatten(tree)) for tree in trees], lengths, ids)
    return nested(values), nested(masks)


def pad_values(trees: Sequence[Tree], ids: Sequence[str]) -> tuple[Tree, Tree]:
    """Fields with no time axis as tensors [batch, ...], and their masks."""
    columns = [{p: as_column(leaf, p) for p, leaf in flatten(tree).items()} for tree in trees]
    padded = _pad(columns, [1] * len(trees), ids)
    values, masks = ({p: _only_step(x) for p, x in leaves.items()} for leaves in padded)
    return nested(values), nested(masks)


def map_tensors(node: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The same nesting, with each tensor moved."""
    if isinstance(node, dict):
        return {key: map_tensors(child, move) for key, child in node.items()}
    if isinstance(node, tuple):
        return tuple_like(node, (map_tensors(child, move) for child in node))
    if not isinstance(node, torch.Tensor):
        return node
    # An expanded mask moves small, and expands again. torch cannot pin it otherwise.
    compact = tuple(slice(None if stride else 1) for stride in node.stride())
    return move(node[compact]).expand(node.shape)


def _with_images(leaves: _LeavesByPath) -> _LeavesByPath:
    return {path: decoded(leaf) for path, leaf in leaves.items()}


def _only_step(padded: Any) -> Any:
    if isinstance(padded, torch.Tensor):
        return padded[:, 0]
    return [steps[0] for steps in padded] if isinstance(padded, list) else padded


def nested(leaves: _LeavesByPath) -> Tree:
    try:
        return nest(leaves)
    except DamagedData as error:
        raise UsageError(f"the items of a batch are nested differently: {error}") from None


def _pad(
    items: Sequence[_LeavesByPath], lengths: Sequence[int], ids: Sequence[str]
) -> tuple[_LeavesByPath, _LeavesByPath]:
    items, steps = make_alike(items, lengths, _mixed_paths(items)), max(lengths)
    paths = dict.fromkeys(path for leaves in items for path in leaves)
    above = branches(paths)
    values: dict[FieldPath, Any] = {}
    masks: dict[FieldPath, Any] = {}
    for path in paths:
        leaves = [item.get(path) for item in items]
        columns = {row: leaf for row, leaf in enumerate(leaves) if has_values(leaf)}
        if not columns and path in above:  # one item's `None` or `{}` is another's dict of fields
            continue
        if not columns and (empty := [x for x in leaves if isinstance(x, dict | tuple)]):
            values[path] = masks[path] = common_blank(empty)
            continue
        # An episode of no steps decides the type only if there is no other.
        columns = {row: column for row, column in columns.items() if len(column)} or columns
        columns = dict(zip(columns, with_empties_adapted(list(columns.values())), strict=True))
        try:
            values[path], masks[path] = _pad_field(path, columns, (len(items), steps))
        except UsageError as error:
            raise _naming_episodes(error, path, columns, ids) from None
    return values, masks


def _naming_episodes(
    error: UsageError, path: FieldPath, columns: Mapping[int, Column], ids: Sequence[str]
) -> UsageError:
    def pad(a: int, b: int) -> object:
        steps = max(len(columns[a]), len(columns[b]))
        return _pad_field(path, {0: columns[a], 1: columns[b]}, (2, steps))

    ragged = {row: Ragged.of(column) for row, column in columns.items()}
    forms = {row: (c.kind, c.shapes.shape[1], c.values.dtype) for row, c in ragged.items()}
    pair = clashing_rows(forms, pad) or ()
    named = " and ".join(quoted(ids[row]) for row in pair)
    return UsageError(f"{error}, as in episodes {named}: {FILTER_ONE_KIND}") if pair else error


def clashing_rows(
    forms: Mapping[int, Hashable], join: Callable[[int, int], object]
) -> tuple[int, int] | None:
    """Two rows of a batch for which `join` raises `UsageError`. It tries one row of each form."""
    firsts = {form: row for row, form in reversed(list(forms.items()))}
    for pair in combinations(sorted(firsts.values()), 2):
        try:
            join(*pair)
        except UsageError:
            return pair
    return None


def _mixed_paths(items: Sequence[_LeavesByPath]) -> list[FieldPath]:
    """Where the items differ as only JSON can: a number in one, and text or a dict in another.

    Not where an item has arrays, which may be large, and must not turn into lists.
    """
    kinds: dict[FieldPath, set[str]] = {}
    with_arrays = set()
    for leaves in items:
        for path, leaf in leaves.items():
            if has_values(leaf) and len(leaf):
                kinds.setdefault(path, set()).add(leaf.kind if type(leaf) is Ragged else "array")
                if has_arrays(leaf):
                    with_arrays.add(path)
    others = {path for leaves in items for path in leaves} - kinds.keys()
    mixed = [path for path, found in kinds.items() if len(found - {"json"}) > 1]
    with_arrays |= branches(with_arrays)
    return [path for path in mixed + clashes(kinds, others) if path not in with_arrays]


def _pad_field(
    path: FieldPath, columns: Mapping[int, Column], shape: tuple[int, int]
) -> tuple[Any, torch.Tensor]:
    dense = {row: column for row, column in columns.items() if isinstance(column, np.ndarray)}
    if len(dense) == len(columns) and len({column.shape[1:] for column in dense.values()}) == 1:
        return _pad_dense(dense, shape, dtype_of(path, list(dense.values())))
    ragged = {row: Ragged.of(column) for row, column in columns.items()}
    forms = {(column.kind, column.shapes.shape[1]) for column in ragged.values()}
    if len(forms) > 1:
        found = (f"{rank}-D arrays" if kind == "array" else kind for kind, rank in sorted(forms))
        raise UsageError(f"field {quoted(path_name(path))} mixes {' and '.join(found)} in a batch")
    if forms and forms.pop()[0] != "array":
        return _pad_strings(ragged, shape)
    return _pad_ragged(ragged, shape, dtype_of(path, [column.values for column in ragged.values()]))


def dtype_of(path: FieldPath, arrays: Sequence[Array]) -> DType:
    if not arrays:
        return BOOL
    dtype = common_dtype(arrays)
    if dtype is None:
        found = " and ".join(sorted({array.dtype.name for array in arrays}))
        raise UsageError(f"field {quoted(path_name(path))} mixes {found}, and no dtype holds both")
    return dtype


def _pad_dense(
    columns: Mapping[int, Array], shape: tuple[int, int], dtype: DType
) -> tuple[torch.Tensor, torch.Tensor]:
    inner = next(iter(columns.values())).shape[1:]
    data, mask = np.zeros((*shape, *inner), dtype), np.zeros(shape, bool)
    for row, column in columns.items():
        data[row, : len(column)] = column
        mask[row, : len(column)] = True
    # Expanded, so that an image's mask costs a byte a step.
    return to_tensor(data), to_tensor(mask).view(*shape, *[1] * len(inner)).expand(data.shape)


def _pad_ragged(
    columns: Mapping[int, Ragged], shape: tuple[int, int], dtype: DType
) -> tuple[torch.Tensor, torch.Tensor]:
    largest = [column.shapes[column.present].max(0, initial=0) for column in columns.values()]
    inner = np.max(largest, 0).tolist() if largest else []
    data, mask = np.zeros((*shape, *inner), dtype), np.zeros((*shape, *inner), bool)
    by_step = (-1, *[1] * len(inner))
    for row, column in columns.items():
        filled = mask[row, : len(column)]
        filled[:] = column.present.reshape(by_step)
        for axis, index in enumerate(np.indices(inner, sparse=True)):
            filled &= index < column.shapes[:, axis].reshape(by_step)
        data[row, : len(column)][filled] = column.values  # both run in C order
    return to_tensor(data), to_tensor(mask)


def _pad_strings(
    columns: Mapping[int, Ragged], shape: tuple[int, int]
) -> tuple[list[list[Any]], torch.Tensor]:
    strings: list[list[Any]] = [[None] * shape[1] for _ in range(shape[0])]
    mask = np.zeros(shape, bool)
    for row, column in columns.items():
        strings[row][: len(column)] = column
        mask[row, : len(column)] = column.present
    return strings, to_tensor(mask)
