"""Fields whose type differs between the parts of an episode, or the episodes of a batch.

A field that is JSON in one of them is JSON in all. An empty value decides nothing: it takes the
dtype and the number of dimensions of the field's other values.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from collector.trajectory.dtypes import DType
from collector.trajectory.json_values import EMPTY_LIST, pack_json
from collector.trajectory.lossy import LossyImages
from collector.trajectory.ragged import Column, Ragged
from collector.trajectory.tree import NAMES, FieldPath, branches, nest

Leaves = Mapping[FieldPath, Any]

_OF_PYTHON_NUMBERS = frozenset(map(np.dtype, (np.bool_, np.int64, np.float64)))


def has_values(leaf: object) -> TypeGuard[Column]:
    """False for a blank, and for a column that is None on every step."""
    if isinstance(leaf, Ragged):
        return bool(leaf.present.any())
    return isinstance(leaf, np.ndarray | LossyImages)


def is_json(leaf: object) -> TypeGuard[Ragged]:
    return type(leaf) is Ragged and leaf.kind == "json"


def empty_shape(shape: Sequence[int], model: Sequence[int]) -> tuple[int, ...]:
    """The shape of an empty value, in a field that has a value of the shape `model`."""
    return tuple(shape) if len(shape) == len(model) else (0, *model[1:])


def plain_value(path: FieldPath, leaves: Leaves) -> Any:
    """One step's value at `path`, from the leaves that it has there and below, if any."""
    items = {("", *p[len(path) :]): _as_given(leaf) for p, leaf in leaves.items()}
    for place in [p for p in (*items, *branches(items)) if type(p[-1]) is int]:
        for before in range(place[-1]):  # type: ignore[arg-type]
            items.setdefault((*place[:-1], before), None)  # a tuple has no holes
    above = branches(items)
    return nest({p: item for p, item in items.items() if p not in above}).get("")


def _as_given(leaf: Any) -> Any:
    """An episode's field turns into JSON only if it was given no array, so its arrays were lists.

    A dtype that Python's numbers do not have shows that the list held numpy's, and must survive.
    """
    if not isinstance(leaf, np.ndarray):
        return leaf.tolist() if isinstance(leaf, np.generic) else leaf
    if leaf.dtype in _OF_PYTHON_NUMBERS or not leaf.ndim or not leaf.size:
        return leaf.tolist()
    return list(leaf) if leaf.ndim > 1 else leaf


def make_alike(
    items: Sequence[Leaves], lengths: Sequence[int], as_json: Iterable[FieldPath] = ()
) -> Sequence[Leaves]:
    """These items, of that many steps, with a field as JSON in all if it is so in one.

    It is JSON at `as_json` too.
    """
    found = {path for leaves in items for path, leaf in leaves.items() if is_json(leaf)}
    forced = set(as_json)
    for path in sorted(found | forced, key=len):
        if path in forced or not _is_only_empty_lists(path, items):
            items = [_with_json(path, *item) for item in zip(items, lengths, strict=True)]
    return items


def _is_only_empty_lists(path: FieldPath, items: Sequence[Leaves]) -> bool:
    """Whether the field is JSON only where it has nothing but `[]`, and elsewhere has arrays."""
    if any(path == p[: len(path)] != p for leaves in items for p in leaves):
        return False
    given = [leaves.get(path) for leaves in items]
    if any(isinstance(leaf, dict | tuple) for leaf in given):
        return False
    columns = filter(has_values, given)
    return all(is_empty(column) or has_arrays(column) for column in columns)


def _with_json(path: FieldPath, leaves: Leaves, steps: int) -> Leaves:
    inside = {p: leaf for p, leaf in leaves.items() if p[: len(path)] == path}
    columns = {p: leaf for p, leaf in inside.items() if not isinstance(leaf, dict | tuple)}
    if not inside or is_json(inside.get(path)):
        return leaves
    blanks = {p: leaf for p, leaf in inside.items() if p not in columns}
    texts = []
    for step in range(steps):
        own = {p: value for p, column in columns.items() if (value := column[step]) is not None}
        if own or not columns:  # names go only with a tuple that is there
            there = branches(own)
            own |= {p: b for p, b in blanks.items() if p[-1] != NAMES or p[:-1] in there}
        value = plain_value(path, own)
        texts.append(None if value is None else pack_json(path, value))
    column = Ragged.of_strings("json", texts)
    return {path if p in inside else p: column if p in inside else x for p, x in leaves.items()}


def has_arrays(column: Column) -> bool:
    """Whether each step's value is an array of one dimension or more."""
    if not isinstance(column, Ragged):
        return column.ndim > 1
    return column.kind == "array" and column.shapes.shape[1] > 0


def is_empty(column: Column) -> bool:
    """Whether each of its values is `[]`, or an array with no elements."""
    if is_json(column):
        return column.values.tobytes() == EMPTY_LIST * int(column.present.sum())
    shape = column.values.shape if isinstance(column, Ragged) else column.shape
    return has_arrays(column) and 0 in shape


def with_empties_adapted(columns: Sequence[Column]) -> Sequence[Column]:
    """One field's columns. Those with only empty values take the type of the first other one."""
    if all(type(column) is np.ndarray and column.size for column in columns):  # nearly always
        return columns
    arrays = [column for column in columns if has_arrays(column)]
    if not arrays:
        return columns
    model = next((column for column in arrays if not is_empty(column)), arrays[0])
    ragged = Ragged.of(model)
    shape = ragged.shapes[ragged.present][0] if len(model) else ragged.shapes.sum(axis=0)
    return [
        _empty_like(column, model.dtype, shape.tolist()) if is_empty(column) else column
        for column in columns
    ]


def _empty_like(column: Column, dtype: DType, model: list[int]) -> Column:
    if not isinstance(column, Ragged):
        return np.zeros((len(column), *empty_shape(column.shape[1:], model)), dtype)
    shapes = column.shapes
    if is_json(column) or shapes.shape[1] != len(model):
        shapes = np.array([0, *model[1:]], np.int64) * column.present[:, None]
    return Ragged("array", np.zeros(0, dtype), shapes, column.present)
