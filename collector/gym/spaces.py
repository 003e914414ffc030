"""Spaces as JSON-like descriptions for an episode's metadata, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from collector.display import quoted
from collector.errors import DamagedData, UsageError
from collector.limits import MAX_NAME_CHARS, MAX_NESTING
from collector.trajectory import Array, FieldPath
from collector.trajectory.dtypes import name_of
from collector.trajectory.values import key_text

# Every episode carries its spaces, so a Box with more distinct bounds than this gives their hull.
MAX_BOUNDS = 4096
_DESCRIBED_AS = {"obs": "observation_space", "action": "action_space"}


def describe(space: spaces.Space[Any], name: str, depth: int = 1) -> dict[str, Any]:
    """Raises `UsageError`, with `name` and the place within it, if `space` cannot be recorded."""
    if depth > MAX_NESTING:
        raise UsageError(f"the space of {quoted(name)} is nested more than {MAX_NESTING} deep")
    match space:
        case spaces.Dict():
            return _describe_dict(space, name, depth)
        case spaces.Tuple() | spaces.OneOf():
            listed = [describe(s, f"{name}.{i}", depth + 1) for i, s in enumerate(space.spaces)]
            kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return {"type": kind, "spaces": listed}
        case spaces.Sequence():
            feature = describe(space.feature_space, name, depth + 1)
            return {"type": "Sequence", "feature_space": feature, "stack": bool(space.stack)}
        case spaces.Graph():
            nodes, edges = describe(space.node_space, f"{name}.nodes", depth + 1), None
            if space.edge_space is not None:
                edges = describe(space.edge_space, f"{name}.edges", depth + 1)
            return {"type": "Graph", "node_space": nodes, "edge_space": edges}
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
        case spaces.Box():
            raise UsageError(f"cannot record {quoted(name)}, a Box of dtype {space.dtype}")
        case spaces.Space():  # not its repr, which may hold an address that differs in each run
            return {"type": "Custom", "class": f"{type(space).__module__}.{type(space).__name__}"}
    raise UsageError(f"the space of {quoted(name)} is {quoted(space)}, not a Gymnasium space")


def _describe_dict(space: spaces.Dict, name: str, depth: int) -> dict[str, Any]:
    named: dict[str, Any] = {}
    integer_keys: list[str] = []
    for key, item in space.items():
        text = key_text(key)
        if not text or len(text) > MAX_NAME_CHARS or text in named:
            raise UsageError(
                f"the space of {quoted(name)} has the key {quoted(key)}; a key is an integer, "
                f"or text of 1 to {MAX_NAME_CHARS} characters that no other key reads as"
            )
        named[text] = describe(item, f"{name}.{text}", depth + 1)
        if isinstance(key, int | np.integer):
            integer_keys.append(text)
    described = {"type": "Dict", "spaces": named}
    return described | {"integer_keys": integer_keys} if integer_keys else described


def key_outside_space(path: FieldPath, metadata: Mapping[str, Any]) -> FieldPath:
    """`path` up to a key of `obs` or `action` that its Dict space lacks. Empty if there is none."""
    description = metadata.get(_DESCRIBED_AS.get(str(path[0]), ""))
    for depth, key in enumerate(path[1:], 2):
        match description:
            case {"type": "Dict", "spaces": dict(named)}:
                if key not in named:
                    return path[:depth]
                description = named[key]
            case {"type": "Tuple", "spaces": list(listed)} if key in range(len(listed)):
                description = listed[int(key)]
            case _:
                break
    return ()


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
    """The space that `describe` was given. A custom one has left too little to be made again."""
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
            keys: dict[str, Any] = {key: int(key) for key in description.get("integer_keys", ())}
            # Pairs keep their order, where a dict would be sorted.
            return spaces.Dict([(keys.get(k, k), _restore(item)) for k, item in named.items()])
        case {"type": "OneOf", "spaces": listed}:
            return spaces.OneOf(map(_restore, listed))
        case {"type": "Sequence", "feature_space": feature, "stack": stack}:
            return spaces.Sequence(_restore(feature), stack=stack)
        case {"type": "Graph", "node_space": nodes, "edge_space": edges}:
            return spaces.Graph(_restore(nodes), edges and _restore(edges))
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
