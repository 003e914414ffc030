"""Private copies of what passes between an actor and its environment.

An observation is recorded only once the step that acted on it has returned. By then an environment
that reuses its buffers has overwritten it, and may have clipped the action in place.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from collector.display import quoted
from collector.errors import InvalidValue
from collector.limits import MAX_NESTING
from collector.trajectory import Array
from collector.trajectory.dtypes import BY_NAME

Copier: TypeAlias = Callable[[Any], Any]

_IMMUTABLE = (int, float, str, bytes, np.number, np.bool_, type(None))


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


def copier(space: spaces.Space[Any], *, cast: bool = False) -> Copier:
    """Copies one element of `space`. With `cast`, to the space's dtype, as batching does."""
    if isinstance(space, spaces.Dict):
        named = [(key, copier(item, cast=cast)) for key, item in space.items()]
        return lambda value: {key: copy(value[key]) for key, copy in named}
    if isinstance(space, spaces.Tuple):
        listed = [copier(item, cast=cast) for item in space]
        return lambda value: tuple(copy(v) for copy, v in zip(listed, value, strict=True))
    if isinstance(space, spaces.Text):
        return str
    if cast:
        return lambda value: copy_array(value).astype(space.dtype, copy=False)
    return _copy_leaf


def has_text(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(has_text, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Text)


def batch_copier(space: spaces.Space[Any]) -> Copier:
    """Copies a vector environment's batch of `space`. Its leaves are arrays, or lists of text."""
    if isinstance(space, spaces.Dict):
        named = [(key, batch_copier(item)) for key, item in space.items()]
        return lambda batch: {key: copy(batch[key]) for key, copy in named}
    if isinstance(space, spaces.Tuple):
        listed = [batch_copier(item) for item in space]
        return lambda batch: tuple(copy(batch[i]) for i, copy in enumerate(listed))
    if isinstance(space, spaces.Text):
        return lambda batch: list(map(str, batch))
    return copy_array


def split(batch: Any, count: int) -> list[Any]:
    """A batch that has been copied, as one element for each environment."""
    if isinstance(batch, dict):
        named = {key: split(item, count) for key, item in batch.items()}
        return [{key: column[i] for key, column in named.items()} for i in range(count)]
    if isinstance(batch, tuple):
        listed = [split(item, count) for item in batch]
        return [tuple(column[i] for column in listed) for i in range(count)]
    return list(batch)


def copy_value(value: Any, name: str, depth: int = 1) -> Any:
    """A copy of a value that has no space: an info, or something that the actor attached."""
    if isinstance(value, _IMMUTABLE):
        return value
    if depth > MAX_NESTING:
        raise InvalidValue(f"field {quoted(name)} is nested more than {MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return {key: copy_value(item, f"{name}.{key}", depth + 1) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(copy_value(item, f"{name}.{i}", depth + 1) for i, item in enumerate(value))
    try:
        if (array := copy_array(value)).dtype.kind not in "OSUMm":
            return array
    except ValueError:  # lists of unequal lengths
        pass
    raise InvalidValue(
        f"field {quoted(name)} is of type {type(value).__name__}, and is not an array of numbers"
    )


def copy_batch(batch: Any, name: str, count: int) -> Any:
    """A copy of a value with no space, which has one entry for each of `count` environments."""
    if isinstance(batch, Mapping):
        return {key: copy_batch(item, f"{name}.{key}", count) for key, item in batch.items()}
    if isinstance(batch, tuple):
        return tuple(copy_batch(item, f"{name}.{i}", count) for i, item in enumerate(batch))
    if isinstance(batch, list):
        entries = [copy_value(item, name) for item in batch]
    elif not np.ndim(entries := copy_value(batch, name)):
        entries = []
    if len(entries) != count:
        raise InvalidValue(f"field {quoted(name)} needs one entry for each of {count} environments")
    return entries


def entries_of(batch: Any, count: int) -> Any:
    """An entry for each environment. A value that has no such entries is shared by them all."""
    if isinstance(batch, list | tuple):
        return batch if len(batch) == count else [batch] * count
    shape = getattr(batch, "shape", None)
    return batch if isinstance(shape, tuple) and shape[:1] == (count,) else [batch] * count
