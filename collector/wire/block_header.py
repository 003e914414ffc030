"""The header of a block. It has a plain record's keys, and each holds a value for every part.

Such a *per-part value* is written in one of three ways:

    7                                            the same for all parts
    [7, 8, None]                                 one for each; None leaves the key out for that part
    {"values": ["a", "b"], "indexes": [0, 0, 1]} one for each, with long values written once

In memory only the first two are used. The checks run in C, a list at a time.
"""

from collections.abc import Sequence
from operator import length_hint, lt
from typing import Any, TypeAlias

from collector.display import quoted
from collector.errors import BadMessage
from collector.limits import (
    MAX_BLOCK_PARTS,
    MAX_INTEGER,
    MAX_METADATA_BYTES,
    MAX_NAME_CHARS,
    MAX_STEPS,
)
from collector.trajectory.labels import LABELS, LAST_VERSION
from collector.wire.metadata import parse_metadata
from collector.wire.schema import is_name

PerPart: TypeAlias = Any  # one value for all parts, or a list with one for each

WRITER_BYTES = 16
OF_THE_BLOCK = frozenset(
    ("writer", "actor_id", "count", "schema", "buffers", "rollout", "annotation")
)
# What a part has when its header leaves the key out. For any other key that is None.
DEFAULTS = {"part": 0, "first_step": 0, "last": True, "interrupted": False, "final": True}

_REQUIRED = ("seq", "id", "created_ns", "length")
_LEAST = {  # of each integer
    **dict.fromkeys(("created_ns", "length", "part", "first_step", "env_index"), 0),
    **{label.name: label.least for label in (*LABELS, LAST_VERSION) if label.type is int},
    "seq": 1,
}
_TYPES = {
    **dict.fromkeys(_LEAST, int),
    **dict.fromkeys(("last", "interrupted", "final"), bool),
    **dict.fromkeys(("id", *(label.name for label in LABELS if label.type is str)), str),
    **dict.fromkeys(("metadata", "own_metadata"), bytes),
}
_SHORT_TEXT = 64  # up to this length on average, repeats are not worth looking for
_INDEX_BYTES = 3
ENV_INDEX_BYTES = 24  # what that key and its value add to a part's metadata, at most
_RUN_BYTES = 16


def each(value: PerPart, count: int) -> list[Any]:
    """A list with one value for each part."""
    return value if type(value) is list else [value] * count


def total(value: PerPart, count: int) -> int:
    return sum(value) if type(value) is list else int(value * count)


def shortest(value: PerPart) -> PerPart:
    """The one value of a list that has no other, or else the list."""
    is_uniform = (
        type(value) is list and value[0] == value[-1] and value.count(value[0]) == len(value)
    )
    return value[0] if is_uniform else value


def written(key: str, value: PerPart) -> Any:
    """The value of a key as a block's header has it."""
    if type(value) is not list:
        return value
    if key == "seq":
        return value[0] if value[-1] - value[0] == len(value) - 1 else value
    if key != "id" and type(value := shortest(value)) is not list:
        return value
    if _TYPES.get(key) in (int, bool) or _text_size(value) <= _SHORT_TEXT * len(value):
        return value
    places = {item: place for place, item in enumerate(dict.fromkeys(value))}
    if _text_size(value) <= _text_size(list(places)) + _INDEX_BYTES * len(value):
        return value
    return {"values": list(places), "indexes": list(map(places.__getitem__, value))}


def _text_size(values: list[Any]) -> int:
    return sum(map(length_hint, values))  # which is 0 for what has no length


def check_block_header(header: Any) -> None:
    """Check all but the buffers, and expand the values in place. Raises `BadMessage`."""
    if type(header) is not dict:
        raise BadMessage("a block's header is not a map")
    count = _check_shared(header)
    for key in header.keys() - OF_THE_BLOCK:
        header[key] = _read(key, header[key], count)
    for key in _REQUIRED:
        if header.get(key) is None:
            raise BadMessage(f"a block's header lacks {key!r}")
    for key, value in list(header.items()):
        if value is None:
            del header[key]
        elif key not in OF_THE_BLOCK and not _is_valid(key, each(value, 1)):
            raise _invalid(key, value)
    _check_places(header, count)
    _check_metadata(header)


def _check_shared(header: dict[str, Any]) -> int:
    """Returns the number of parts."""
    count, writer, runs = header.get("count"), header.get("writer"), header.get("rollout")
    valid = {
        "count": type(count) is int and count > 0,
        "writer": type(writer) is bytes and len(writer) == WRITER_BYTES,
        "actor_id": is_name(header.get("actor_id")),
        "schema": type(header.get("schema")) is bytes,
        "buffers": type(header.get("buffers")) is list,
        "rollout": runs is None
        or (type(runs) is bytes and count == 1 and not len(runs) % _RUN_BYTES),
        "annotation": "annotation" not in header
        or (header["annotation"] is True and runs is None and header.get("buffers") == []),
    }
    for key, is_valid in valid.items():
        if not is_valid:
            raise _invalid(key, header.get(key))
    assert isinstance(count, int)
    if count > MAX_BLOCK_PARTS:
        raise BadMessage(f"a block has {count} parts; the limit is {MAX_BLOCK_PARTS}", "too_large")
    return count


def _read(key: str, value: Any, count: int) -> PerPart:
    if type(value) is dict:
        values, indexes = value.get("values"), value.get("indexes", ())
        if type(values) is not list or not are_counts(indexes, len(values) - 1):
            raise _invalid(key, value)
        value = list(map(values.__getitem__, indexes))
    if type(value) is not list:
        return value
    if len(value) != count:
        raise BadMessage(f"a block of {count} parts has {len(value)} values of {quoted(key)}")
    return value[0] if count == 1 and type(value[0]) not in (list, dict) else value


def are_counts(values: Any, most: int = MAX_INTEGER) -> bool:
    """Whether it is a list of integers from 0 to `most`."""
    if type(values) is not list or not set(map(type, values)) <= {int}:
        return False
    return not values or (min(values) >= 0 and max(values) <= most)


def _is_valid(key: str, values: list[Any]) -> bool:
    types = set(map(type, values))
    if (wanted := _TYPES.get(key)) is None:
        return types.isdisjoint((list, dict))
    if not types <= ({wanted} if key in _REQUIRED else {wanted, type(None)}):
        return False
    if wanted is int and (numbers := set(values) - {None}):  # mostly few, and quicker to compare
        return bool(_LEAST[key] <= min(numbers) and max(numbers) <= MAX_INTEGER)
    if wanted is str:
        lengths = set(
            map(len, values if len(types) == 1 and str in types else set(values) - {None})
        )
        return 0 not in lengths and max(lengths, default=0) <= MAX_NAME_CHARS
    return True


def _check_places(header: dict[str, Any], count: int) -> None:
    seq, length = header["seq"], header["length"]
    if count > 1 and type(header["id"]) is not list:  # so a few bytes never stand for many parts
        raise BadMessage(f"a block of {count} parts does not list an id for each")
    if not (all(map(lt, seq, seq[1:])) if type(seq) is list else seq + count - 1 <= MAX_INTEGER):
        raise BadMessage(f"a block's values of seq do not rise: {quoted(seq)}")
    if (longest := max(set(each(length, 1)))) > MAX_STEPS:
        raise BadMessage(f"a part has {longest} steps; the limit is {MAX_STEPS}", "too_large")


def _check_metadata(header: dict[str, Any]) -> None:
    """However its layers combine, a part's metadata must fit a plain record."""
    size = ENV_INDEX_BYTES * ("env_index" in header)
    for key in ("metadata", "own_metadata"):
        documents: Sequence[bytes] = [d for d in set(each(header.get(key), 1)) if d is not None]
        for document in documents:
            parse_metadata(document)
        size += max(map(len, documents), default=0)
    if size > MAX_METADATA_BYTES:
        raise BadMessage(f"metadata is over {MAX_METADATA_BYTES} bytes", "too_large")


def _invalid(key: str, value: Any) -> BadMessage:
    return BadMessage(f"a block's header has an invalid {quoted(key)}: {quoted(value)}")
