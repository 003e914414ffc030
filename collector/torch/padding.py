"""One field of several trajectories as one padded tensor, with its mask."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch

from collector.display import quoted
from collector.errors import DamagedData, UsageError
from collector.trajectory import Array, Column, FieldPath, Ragged, flatten, nest, path_name
from collector.trajectory.dtypes import BOOL, DType, common_dtype
from collector.trajectory.tensors import to_tensor
from collector.trajectory.tree import branches
from collector.wire.codec import as_column

Tree = dict[str, Any]
_LeavesByPath = Mapping[FieldPath, Any]


def pad_steps(trees: Sequence[Tree], steps: int) -> tuple[Tree, Tree]:
    """Time-major fields as tensors [batch, steps, ...], and their masks."""
    values, masks = _pad([flatten(tree) for tree in trees], steps)
    return _nest(values), _nest(masks)


def pad_values(trees: Sequence[Tree]) -> tuple[Tree, Tree]:
    """Fields with no time axis as tensors [batch, ...], and their masks."""
    columns = [{path: as_column(leaf) for path, leaf in flatten(tree).items()} for tree in trees]
    values, masks = ({p: _only_step(x) for p, x in leaves.items()} for leaves in _pad(columns, 1))
    return _nest(values), _nest(masks)


def _only_step(padded: Any) -> Any:
    if isinstance(padded, torch.Tensor):
        return padded[:, 0]
    return [steps[0] for steps in padded] if isinstance(padded, list) else padded


def _nest(leaves: _LeavesByPath) -> Tree:
    try:
        return nest(leaves)
    except DamagedData as error:
        raise UsageError(f"the items of a batch are nested differently: {error}") from None


def _pad(items: Sequence[_LeavesByPath], steps: int) -> tuple[_LeavesByPath, _LeavesByPath]:
    paths = dict.fromkeys(path for leaves in items for path in leaves)
    above = branches(paths)
    values: dict[FieldPath, Any] = {}
    masks: dict[FieldPath, Any] = {}
    for path in paths:
        leaves = [item.get(path) for item in items]
        columns = {row: leaf for row, leaf in enumerate(leaves) if _has_values(leaf)}
        if not columns and path in above:  # one item's `None` or `{}` is another's dict of fields
            continue
        if not columns and (empty := [x for x in leaves if isinstance(x, dict | tuple)]):
            values[path] = masks[path] = empty[0]
            continue
        # An episode of no steps decides the type only if there is no other.
        columns = {row: column for row, column in columns.items() if len(column)} or columns
        values[path], masks[path] = _pad_field(path, columns, (len(items), steps))
    return values, masks


def _has_values(leaf: object) -> TypeGuard[Column]:
    return isinstance(leaf, np.ndarray) or (isinstance(leaf, Ragged) and bool(leaf.present.any()))


def _pad_field(
    path: FieldPath, columns: Mapping[int, Column], shape: tuple[int, int]
) -> tuple[Any, torch.Tensor]:
    dense = {row: column for row, column in columns.items() if isinstance(column, np.ndarray)}
    if len(dense) == len(columns) and len({column.shape[1:] for column in dense.values()}) == 1:
        return _pad_dense(dense, shape, _dtype(path, list(dense.values())))
    ragged = {row: Ragged.of(column) for row, column in columns.items()}
    forms = {(column.kind, column.shapes.shape[1]) for column in ragged.values()}
    if len(forms) > 1:
        found = (f"{rank}-D arrays" if kind == "array" else kind for kind, rank in sorted(forms))
        raise UsageError(f"field {quoted(path_name(path))} mixes {' and '.join(found)} in a batch")
    if forms and forms.pop()[0] != "array":
        return _pad_strings(ragged, shape)
    return _pad_ragged(ragged, shape, _dtype(path, [column.values for column in ragged.values()]))


def _dtype(path: FieldPath, arrays: Sequence[Array]) -> DType:
    if not arrays:
        return BOOL
    # An empty list is often of numpy's default type, which must not make floats of token ids.
    dtype = common_dtype([array for array in arrays if array.size] or arrays)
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
