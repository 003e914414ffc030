"""Nested fields as a flat map, and back.

A path holds a `str` for each dict key and an `int` for each place in a tuple. An empty dict or
tuple is a leaf, so that it survives the round trip.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from collector.display import quoted
from collector.errors import DamagedData

FieldPath: TypeAlias = tuple[str | int, ...]


def path_name(path: FieldPath) -> str:
    """`obs.enemies.0`, for people. Two paths may share a name, as keys may hold dots."""
    return ".".join(map(str, path))


def flatten(tree: Mapping[str, Any]) -> dict[FieldPath, Any]:
    leaves: dict[FieldPath, Any] = {}
    _walk((), tree.items(), leaves)
    return leaves


def _walk(
    prefix: FieldPath, children: Iterable[tuple[str | int, Any]], leaves: dict[FieldPath, Any]
) -> None:
    for key, value in children:
        if isinstance(value, dict) and value:
            _walk((*prefix, key), value.items(), leaves)
        elif isinstance(value, tuple) and value:
            _walk((*prefix, key), enumerate(value), leaves)
        else:
            leaves[(*prefix, key)] = value


def branches(paths: Iterable[FieldPath]) -> set[FieldPath]:
    """The paths of all the dicts and tuples above these leaves."""
    return {path[:depth] for path in paths for depth in range(1, len(path))}


class _Branch(dict[Any, Any]):
    """A container under construction, as opposed to a leaf that is an empty dict."""


def nest(leaves: Mapping[FieldPath, Any]) -> dict[str, Any]:
    """The inverse of `flatten`. Raises `DamagedData` if the paths do not form a tree."""
    root = _Branch()
    for path, value in leaves.items():
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, _Branch())
            if type(node) is not _Branch:
                break
        if type(node) is not _Branch or path[-1] in node:
            raise DamagedData(f"field {quoted(path_name(path))} overlaps another field")
        node[path[-1]] = value
    return {key: _finish((key,), child) for key, child in root.items()}


def _finish(path: FieldPath, node: Any) -> Any:
    if type(node) is not _Branch:
        return node
    if all(type(key) is str for key in node):
        return {key: _finish((*path, key), child) for key, child in node.items()}
    if node.keys() != set(range(len(node))):
        raise DamagedData(f"field {quoted(path_name(path))} is neither a dict nor a whole tuple")
    return tuple(_finish((*path, index), node[index]) for index in range(len(node)))
