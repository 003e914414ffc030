"""Nested fields as a flat map, and back.

A path holds a `str` for each dict key and an `int` for each place in a tuple. A *blank* is a leaf
with no values, which is there so that the nesting survives the round trip: an empty dict, an empty
tuple, or the `TupleNames` of a named tuple, which stands at the place `NAMES`.
"""

from collections import namedtuple
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Self, TypeAlias

from collector.display import quoted
from collector.errors import DamagedData

FieldPath: TypeAlias = tuple[str | int, ...]

NAMES = -1
_NAMES_KIND = "names:"


def path_name(path: FieldPath) -> str:
    """`obs.enemies.0`, for people. Two paths may share a name, as keys may hold dots."""
    return ".".join(map(str, path))


# ---- named tuples ----


def names_of(value: tuple[Any, ...]) -> tuple[str, ...]:
    """The names of a named tuple's places. Any other tuple has none."""
    names = getattr(value, "_fields", ())
    is_usual = type(names) is tuple and all(type(n) is str and n.isidentifier() for n in names)
    return names if is_usual and len(names) == len(value) else ()


def named_tuple(names: Iterable[str], values: Iterable[Any]) -> tuple[Any, ...]:
    """A named tuple that can be pickled, or a plain one unless there is a name for each value."""
    names, values = tuple(names), tuple(values)
    if not names or len(names) != len(values):
        return values
    return tuple.__new__(_tuple_type(names), values)


def tuple_like(model: tuple[Any, ...], values: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of these values, with the names of `model` if it has any."""
    return tuple(values) if type(model) is tuple else named_tuple(names_of(model), values)


@lru_cache(maxsize=1024)
def _tuple_type(names: tuple[str, ...]) -> type[tuple[Any, ...]]:
    def reduce(self: tuple[Any, ...]) -> Any:
        return named_tuple, (names, tuple(self))

    base = namedtuple("NamedTuple", names, rename=True)  # type: ignore[misc]
    return type("NamedTuple", (base,), {"__slots__": (), "__reduce__": reduce})


class TupleNames(tuple[()]):
    """The names of a named tuple, as a blank. To other code it is an empty tuple."""

    names: tuple[str, ...]

    def __new__(cls, names: Iterable[str] = ()) -> Self:
        blank = super().__new__(cls)
        blank.names = tuple(names)
        return blank


# ---- blanks ----


def is_blank(leaf: object) -> bool:
    return isinstance(leaf, dict | tuple) and not leaf


def blank_kind(blank: Any) -> str:
    """How schemas spell a blank: `dict`, `tuple`, or `names:x,y`."""
    if isinstance(blank, TupleNames):
        return _NAMES_KIND + ",".join(blank.names)
    return "dict" if isinstance(blank, dict) else "tuple"


def is_blank_kind(kind: str) -> bool:
    return kind in ("dict", "tuple") or kind.startswith(_NAMES_KIND)


def blank_of(kind: str) -> Any:
    if kind.startswith(_NAMES_KIND):
        return TupleNames(filter(None, kind.removeprefix(_NAMES_KIND).split(",")))
    return {} if kind == "dict" else ()


def common_blank(blanks: Sequence[Any]) -> Any:
    """What stands for several blanks at one path. Tuples that differ in their names have none."""
    if isinstance(blanks[0], TupleNames) and len(set(map(blank_kind, blanks))) > 1:
        return TupleNames()
    return blanks[0]


# ---- trees ----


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
            _walk((*prefix, key), places_of(value), leaves)
        else:
            leaves[(*prefix, key)] = value


def places_of(value: tuple[Any, ...]) -> Iterable[tuple[int, Any]]:
    """A tuple's items by their places, and then its names if it has any."""
    if type(value) is not tuple and (names := names_of(value)):
        return [*enumerate(value), (NAMES, TupleNames(names))]
    return enumerate(value)


def branches(paths: Iterable[FieldPath]) -> set[FieldPath]:
    """The paths of all the dicts and tuples above these leaves."""
    return {path[:depth] for path in paths for depth in range(1, len(path))}


def clashes(columns: Collection[FieldPath], blanks: Iterable[FieldPath]) -> list[FieldPath]:
    """Where these do not form a tree, from the top: a column with leaves below it, or a branch
    that is both a dict and a tuple. A blank gives way to leaves below it."""
    key_types: dict[FieldPath, set[bool]] = {}
    for path in (*columns, *blanks):
        for depth in range(1, len(path)):
            key_types.setdefault(path[:depth], set()).add(type(path[depth]) is int)
    return sorted((p for p, types in key_types.items() if len(types) > 1 or p in columns), key=len)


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
    if not any(type(key) is int for key in node):
        return {key: _finish((*path, key), child) for key, child in node.items()}
    names = node.pop(NAMES).names if isinstance(node.get(NAMES), TupleNames) else ()
    if node.keys() != set(range(len(node))):
        raise DamagedData(f"field {quoted(path_name(path))} is neither a dict nor a whole tuple")
    return named_tuple(names, [_finish((*path, index), node[index]) for index in range(len(node))])
