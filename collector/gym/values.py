"""Private copies of what passes between an actor and its environment.

An observation is recorded only once the step that acted on it has returned. By then an environment
that reuses its buffers has overwritten it, and may have clipped the action in place.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from collector.client.values import check_name
from collector.display import quoted
from collector.errors import InvalidValue
from collector.limits import MAX_NESTING
from collector.trajectory import Array, FieldPath
from collector.trajectory.dtypes import BY_NAME, name_of
from collector.trajectory.tree import named_tuple, tuple_like
from collector.trajectory.values import invalid, key_text, plain_copy, simplify

Copier: TypeAlias = Callable[[Any], Any]

_IMMUTABLE = (int, float, str, bytes, np.number, np.bool_, type(None))
_MAPPINGS, _NESTED = (dict, Mapping), (dict, tuple, Mapping)  # a dict is found soonest
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_PYTHON_DTYPES = frozenset(map(np.dtype, (bool, int, float)))


def copy_array(value: Any) -> Array:
    """From numpy, a list, or a tensor on any device."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # which torch does not hand to numpy
            return np.asarray(value.float()).astype(BY_NAME["bfloat16"])
    return np.asarray(value).copy()


def _copy_leaf(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.copy()
    return value if isinstance(value, _IMMUTABLE) else copy_array(value)


# ---- the elements of a space ----


def copier(space: spaces.Space[Any], *, cast: bool = False) -> Copier:
    """Copies one element of `space`. With `cast`, to the space's dtype, as batching does."""
    match space:
        case spaces.Dict():
            return _dict_copier(space, partial(copier, cast=cast), _copy_if_recordable)
        case spaces.Tuple():
            listed = [copier(item, cast=cast) for item in space]
            return lambda value: tuple(copy(v) for copy, v in zip(listed, value, strict=True))
        case spaces.Text():
            return str
        case spaces.Sequence():
            return _sequence_copier(space)
        case spaces.Graph():
            return _graph_copier(space)
        case spaces.OneOf():
            return _one_of_copier(space)
    if not isinstance(space, _ARRAY_SPACES):
        return _copy_if_recordable
    if cast:
        return lambda value: copy_array(value).astype(space.dtype, copy=False)
    return _copy_leaf


def _dict_copier(
    space: spaces.Dict, copier_of: Callable[[spaces.Space[Any]], Copier], copy_other: Copier
) -> Copier:
    """The space's keys come first, in its order, and then any others that the value has."""
    named = [(key, key_text(key), copier_of(item)) for key, item in space.items()]
    keys = space.spaces.keys()

    def copy_dict(value: Any) -> dict[Any, Any]:
        if not isinstance(value, _MAPPINGS) or value.keys() == keys:
            copied = {}
            for key, name, copy in named:  # a comprehension costs a call, in every step
                copied[name] = copy(value[key])
            return copied
        given = {key_text(key) or quoted(key): value[key] for key in value.keys()}  # noqa: SIM118
        known = {name: copy(given.pop(name)) for _, name, copy in named if name in given}
        return known | {name: copy_other(item) for name, item in given.items()}

    return copy_dict


def _sequence_copier(space: spaces.Sequence) -> Copier:
    """Unless it is stacked, as a list: a tuple would take a field for each of its places."""
    feature = space.feature_space
    if space.stack:
        return batch_copier(feature)
    if not isinstance(feature, _ARRAY_SPACES):
        return lambda value: _copy_if_recordable(list(value))
    empty = np.zeros((0, *(feature.shape or ())), feature.dtype)
    return lambda value: np.array(list(map(_copy_leaf, value))) if len(value) else empty


def _graph_copier(space: spaces.Graph) -> Copier:
    edges = _copy_if_recordable if space.edge_space is None else batch_copier(space.edge_space)
    copiers = batch_copier(space.node_space), edges, copy_array

    def copy_graph(graph: Any) -> tuple[Any, ...]:
        parts = (None if v is None else copy(v) for copy, v in zip(copiers, graph, strict=True))
        return named_tuple(spaces.GraphInstance._fields, parts)

    return copy_graph


def _one_of_copier(space: "spaces.OneOf[Any]") -> Copier:
    """The choices differ in type, so each has its own field, which is None unless it was chosen."""
    copiers = [copier(item) for item in space.spaces]

    def copy_choice(value: Any) -> tuple[Any, ...]:
        index, chosen = value
        choices = [None] * len(copiers)
        choices[index] = copiers[index](chosen)
        return int(index), tuple(choices)

    return copy_choice


def _copy_if_recordable(value: Any) -> Any:
    """Otherwise the value itself, which its episode will refuse by the name of its field."""
    try:
        return plain_copy((), value)
    except InvalidValue:
        return value


# ---- the batches of a vector ----


def has_only_arrays(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.values() if isinstance(space, spaces.Dict) else space
        return all(map(has_only_arrays, inner))
    return isinstance(space, _ARRAY_SPACES)


def batch_copier(space: spaces.Space[Any], count: int | None = None) -> Copier:
    """Copies a batch of `space`. Its leaves are arrays, or lists of elements of other spaces.

    Given the `count` of elements, a key outside the space may hold one value for them all.
    """
    if isinstance(space, spaces.Dict):
        copy_other = _copy_if_recordable if count is None else partial(_copy_for_each, count=count)
        return _dict_copier(space, partial(batch_copier, count=count), copy_other)
    if isinstance(space, spaces.Tuple):
        listed = [batch_copier(item, count) for item in space]
        return lambda batch: tuple(copy(batch[i]) for i, copy in enumerate(listed))
    if isinstance(space, _ARRAY_SPACES):
        return copy_array
    copy = copier(space)
    # Gymnasium gives a tuple of elements. A custom space may have a way of its own.
    return lambda batch: copy(batch) if isinstance(batch, Mapping) else list(map(copy, batch))


def _copy_for_each(batch: Any, count: int) -> Any:
    try:
        return _for_each(plain_copy((), batch), count)
    except InvalidValue:
        return list(entries_of(batch, count))


def _for_each(batch: Any, count: int) -> Any:
    if isinstance(batch, dict):
        return {key: _for_each(item, count) for key, item in batch.items()}
    entries = entries_of(batch, count)
    return entries if isinstance(entries, np.ndarray) else list(entries)


def entries_of(batch: Any, count: int) -> Any:
    """An entry for each environment. A value that has no such entries is shared by them all."""
    if isinstance(batch, list | tuple):
        return batch if len(batch) == count else [batch] * count
    shape = getattr(batch, "shape", None)
    return batch if isinstance(shape, tuple) and shape[:1] == (count,) else [batch] * count


def split(batch: Any, count: int) -> list[Any]:
    """A batch that has been copied, as one element for each environment."""
    if isinstance(batch, dict):
        named = {key: split(item, count) for key, item in batch.items()}
        return [{key: column[i] for key, column in named.items()} for i in range(count)]
    if isinstance(batch, tuple):
        listed = [split(item, count) for item in batch]
        return [tuple_like(batch, [column[i] for column in listed]) for i in range(count)]
    return list(batch)


def with_keys_of(batch: Any, element: Any) -> Any:
    """`element`, without the keys that batching has dropped from the other observations."""
    if type(batch) is dict is type(element):
        return {key: with_keys_of(batch[key], v) for key, v in element.items() if key in batch}
    if type(batch) is tuple is type(element):
        return tuple(map(with_keys_of, batch, element))
    return element


# ---- values that have no space ----


def copy_value(value: Any, name: str) -> Any:
    """A copy of something that the actor attached. Raises `InvalidValue`."""
    return copy_tree((name,), value, None)


def copy_reward(reward: Any) -> Any:
    """A number becomes a float, since many environments mix 0 with 0.5."""
    try:
        return copy_array(reward) if np.ndim(reward) else float(reward)
    except (TypeError, ValueError):  # such as None, or a dict of several objectives
        return copy_value(reward, "reward")


def copy_tree(
    path: FieldPath, value: Any, leave_out: Callable[[FieldPath, object], None] | None
) -> Any:
    """With `leave_out`, a dict's item that cannot be recorded is reported there, and skipped."""
    if isinstance(value, _IMMUTABLE):
        return value
    if type(value) is np.ndarray and name_of(value.dtype):
        return value.copy()
    if not isinstance(value, _NESTED):
        if (numbers := _copy_numbers(value)) is not None:
            return numbers
        if not isinstance(value := simplify(path, value), dict):
            return plain_copy(path, value)
    if len(path) > MAX_NESTING:
        raise invalid(path, f"is nested more than {MAX_NESTING} deep, or holds itself")
    if isinstance(value, tuple):
        return tuple_like(value, [copy_tree((*path, i), v, None) for i, v in enumerate(value)])
    copied = {}
    for key, item in (value if type(value) is dict else simplify(path, value)).items():
        name = None
        try:
            if (name := check_name("a key", key)) in copied:
                raise invalid(path, f"has two keys that both stand for {quoted(name)}")
            is_immutable = isinstance(item, _IMMUTABLE)
            copied[name] = item if is_immutable else copy_tree((*path, name), item, leave_out)
        except InvalidValue as error:
            # What holds itself is left out from its top, or it would be copied many times over.
            if leave_out is None or (len(path) > 1 and len(error.path) > MAX_NESTING):
                raise
            leave_out((*path, name or quoted(key)), error)
    return copied


def _copy_numbers(value: Any) -> Any:
    """None unless numpy makes an array of numbers of it."""
    try:
        array = copy_array(value)
    except Exception:  # the value's own code ran, and `simplify` will say what it raised
        return None
    if not name_of(array.dtype):
        return None
    if type(value) is not list or not array.size:
        return array
    # As a list it is stored as this same array, and its field can still turn into JSON.
    has_python_numbers = array.dtype in _PYTHON_DTYPES and not hasattr(value[0], "shape")
    return array.tolist() if has_python_numbers else list(array)


def copy_batch(batch: Any, name: str, count: int) -> Any:
    """A copy of a value with no space, which has one entry for each of `count` environments."""
    if not (isinstance(batch, np.ndarray) and name_of(batch.dtype)):
        batch = simplify((name,), batch)
    if isinstance(batch, dict):
        return {key: copy_batch(item, f"{name}.{key}", count) for key, item in batch.items()}
    if isinstance(batch, tuple):
        copies = [copy_batch(item, f"{name}.{i}", count) for i, item in enumerate(batch)]
        return tuple_like(batch, copies)
    if isinstance(batch, list):
        entries = [copy_value(item, name) for item in batch]
    elif not np.ndim(entries := copy_value(batch, name)):
        entries = []
    if len(entries) != count:
        raise InvalidValue(f"field {quoted(name)} needs one entry for each of {count} environments")
    return entries
