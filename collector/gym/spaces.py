"""Spaces as JSON-like descriptions for an episode's metadata, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from collector.display import quoted
from collector.errors import DamagedData, UsageError
from collector.limits import MAX_NAME_CHARS, MAX_NESTING
from collector.trajectory import Array
from collector.trajectory.dtypes import name_of

# Every episode carries its spaces, so a Box with more distinct bounds than this gives their hull.
MAX_BOUNDS = 4096
_SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict and Tuple"


def describe(space: spaces.Space[Any], name: str, depth: int = 1) -> dict[str, Any]:
    """Raises `UsageError`, with `name` and the place within it, if `space` cannot be recorded."""
    if depth > MAX_NESTING:
        raise UsageError(f"the space of {quoted(name)} is nested more than {MAX_NESTING} deep")
    match space:
        case spaces.Dict():
            for key in space:
                if not isinstance(key, str) or not 0 < len(key) <= MAX_NAME_CHARS:
                    raise UsageError(
                        f"the space of {quoted(name)} has the key {quoted(key)}; "
                        f"a key is text of 1 to {MAX_NAME_CHARS} characters"
                    )
            named = {k: describe(s, f"{name}.{k}", depth + 1) for k, s in space.items()}
            return {"type": "Dict", "spaces": named}
        case spaces.Tuple():
            listed = [describe(s, f"{name}.{i}", depth + 1) for i, s in enumerate(space)]
            return {"type": "Tuple", "spaces": listed}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", **lengths, "charset": space.characters}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Discrete():
            numbers = {"n": int(space.n), "start": int(space.start)}
            return {"type": "Discrete", **numbers, "dtype": str(space.dtype)}
        case spaces.MultiDiscrete():
            vectors = {
                "nvec": _listed(_squeezed(space.nvec)),
                "start": _listed(_squeezed(space.start)),
            }
            return {"type": "MultiDiscrete", **_form(space), **vectors}
        case spaces.Box() if space.dtype and name_of(space.dtype):
            return {"type": "Box", **_form(space), **_bounds(space)}
    raise UsageError(
        f"cannot record {quoted(name)}, whose space is {quoted(space)}: the spaces are {_SUPPORTED}"
    )


def _form(space: spaces.Box | spaces.MultiDiscrete) -> dict[str, Any]:
    return {"shape": list(space.shape), "dtype": str(space.dtype)}


def _bounds(box: spaces.Box) -> dict[str, Any]:
    low, high = _squeezed(box.low), _squeezed(box.high)
    if max(low.size, high.size) > MAX_BOUNDS:
        return {"low": _listed(low.min()), "high": _listed(high.max()), "widened": True}
    return {"low": _listed(low), "high": _listed(high)}


def _squeezed(array: Array) -> Array:
    """The smallest array that broadcasts to this one: an image's bounds are two numbers."""
    if not array.size:
        return np.zeros((), array.dtype)
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array.reshape(()) if array.size == 1 else array


def _listed(array: Array) -> Any:
    """Infinities are "inf" and "-inf", since JSON has no such numbers."""
    items = np.array(array, object)
    items[np.isposinf(array)], items[np.isneginf(array)] = "inf", "-inf"
    return items.tolist()


def restore(description: Mapping[str, Any]) -> spaces.Space[Any]:
    """The space that `describe` was given."""
    try:
        return _restore(description)
    except (
        AssertionError,
        AttributeError,
        KeyError,
        OverflowError,
        TypeError,
        ValueError,
    ) as error:
        raise DamagedData(f"{quoted(description)} does not describe a space") from error


def _restore(description: Mapping[str, Any]) -> spaces.Space[Any]:
    def array(key: str) -> Array:
        values = np.array(description[key], object).astype(description["dtype"])
        return np.broadcast_to(values, description["shape"]).copy()

    match description:
        case {"type": "Dict", "spaces": named}:
            # Pairs keep their order, where a dict would be sorted.
            return spaces.Dict([(key, _restore(item)) for key, item in named.items()])
        case {"type": "Tuple", "spaces": listed}:
            return spaces.Tuple(map(_restore, listed))
        case {"type": "Text", "min_length": least, "max_length": most, "charset": charset}:
            return spaces.Text(most, min_length=least, charset=charset)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Discrete", "n": n, "start": start, "dtype": dtype}:
            # Early releases of Gymnasium 1 take no dtype here.
            options = {} if dtype == "int64" else {"dtype": dtype}
            return spaces.Discrete(n, start=start, **options)
        case {"type": "MultiDiscrete", "dtype": dtype}:
            return spaces.MultiDiscrete(array("nvec"), dtype, start=array("start"))
        case {"type": "Box", "shape": shape, "dtype": dtype}:
            return spaces.Box(array("low"), array("high"), shape, dtype)
    raise ValueError("unknown type")
