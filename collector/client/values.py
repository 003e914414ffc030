"""The names, labels and trees of fields that an actor passes, checked in that very call."""

from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from collector.display import quoted
from collector.errors import InvalidValue
from collector.limits import MAX_INTEGER, MAX_NAME_CHARS, MAX_NESTING
from collector.trajectory import FieldPath, LossyImages, Ragged, path_name
from collector.trajectory.tree import NAMES, names_of, places_of
from collector.trajectory.values import invalid, key_text, simplify
from collector.wire.metadata import pack_metadata

_NEVER_NESTED = frozenset(
    (float, int, bool, str, list, Ragged, LossyImages, np.float32, np.int64, np.bool_)
)


def check_name(what: str, name: object) -> str:
    """The text that stands for a name or an id."""
    if not (text := name if type(name) is str else key_text(name)):
        raise InvalidValue(f"{what} must be non-empty text or an integer, not {quoted(name)}")
    if len(text) > MAX_NAME_CHARS:
        raise InvalidValue(f"{what} {quoted(text)} is over {MAX_NAME_CHARS} characters")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidValue(f"{what} {quoted(text)} is not valid Unicode") from None
    return text


def _check_integer(what: str, value: object, least: int) -> int:
    if isinstance(value, int | np.integer) and least <= int(value) <= MAX_INTEGER:
        return int(value)
    kind = "positive" if least > 0 else "64-bit"
    raise InvalidValue(f"{what} must be a {kind} integer, not {quoted(value)}")


def check_version(version: object) -> int | None:
    return None if version is None else _check_integer("policy_version", version, ~MAX_INTEGER)


def labels(
    policy_version: object, group_id: object, group_size: object, task_id: object, metadata: Any
) -> dict[str, Any]:
    """An episode's options, as the keys of a record's header."""
    header: dict[str, Any] = {}
    if policy_version is not None:
        header["policy_version"] = check_version(policy_version)
    if group_id is not None:
        header["group_id"] = check_name("group_id", group_id)
    if group_size is not None:
        header["group_size"] = _check_integer("group_size", group_size, 1)
    if task_id is not None:
        header["task_id"] = check_name("task_id", task_id)
    if metadata is not None:
        header["metadata"] = pack_metadata(metadata)
    return header


def as_fields(what: str, tree: Any) -> dict[Any, Any]:
    """An argument that holds fields by name: any mapping, a dataclass or a named tuple."""
    if type(tree) is dict:
        return tree
    if isinstance(tree, tuple) and (names := names_of(tree)):
        return dict(zip(names, tree, strict=True))
    try:
        fields = simplify((), tree)
    except InvalidValue:
        fields = None
    if not isinstance(fields, dict):
        raise InvalidValue(f"{what} must be a dict of fields, not {type(tree).__name__}")
    return fields


def leaves(
    tree: Any, prefix: FieldPath = (), whole: Container[FieldPath] = ()
) -> Iterator[tuple[FieldPath, Any]]:
    """Like `flatten`, for a tree that has not been checked. Each leaf is of a plain kind.

    A leaf that is a dict or a tuple is a blank, unless it stands at one of the paths in `whole`.
    """
    named, names = isinstance(tree, dict), None
    for given, value in tree.items() if named else places_of(tree):
        key = given
        if named and not (type(key) is str and key.isascii() and 0 < len(key) <= MAX_NAME_CHARS):
            names = names or _field_names(tree, prefix)
            key = names[given]
        path, kind = (*prefix, key), type(value)
        if kind in _NEVER_NESTED or (kind is np.ndarray and value.dtype.kind in "biuf"):
            yield path, value
            continue
        value = simplify(path, value)
        if not isinstance(value, dict | tuple) or key == NAMES or path in whole:
            yield path, value
        elif not value:
            yield path, () if isinstance(value, tuple) else {}
        elif len(path) < MAX_NESTING:
            yield from leaves(value, path, whole)
        else:
            raise invalid(path, f"is nested more than {MAX_NESTING} deep")


def _field_names(tree: dict[Any, Any], prefix: FieldPath) -> dict[Any, str]:
    """The name for each key of a dict."""
    what = f"a key in field {quoted(path_name(prefix))}" if prefix else "a field name"
    try:
        names = {key: check_name(what, key) for key in tree}
        if len(set(names.values())) < len(names):
            raise InvalidValue(f"{what} stands twice, as a number and as text")
    except InvalidValue as error:
        error.path = prefix
        raise
    return names
