"""What a learner may pass to `ack`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

from collector.display import quoted
from collector.errors import InvalidValue
from collector.feed.inbox import PartKey, PartName
from collector.feed.rollout import Rollout
from collector.feed.units import Group
from collector.trajectory import Trajectory

Given: TypeAlias = Trajectory | Group | Rollout | str | PartName | PartKey
Ackable: TypeAlias = Given | Sequence[Given]


def key_of(given: Trajectory | PartName | PartKey) -> PartName | PartKey:
    if isinstance(given, Trajectory):
        return given.id, given.part, given.first_step, given.length, given.last
    return given


def each_given(argument: Any) -> list[Given]:
    """Checks all of a list before any of it is acked."""
    if _is_given(argument):
        return [argument]
    items = list(argument) if isinstance(argument, list | tuple | set) else [argument]
    for item in items:
        if not _is_given(item):
            raise InvalidValue(
                "ack takes what the feed gave, an id, an (id, part), or a list of those; "
                f"not {type(item).__name__} {quoted(item)}"
            )
    return items


def _is_given(value: object) -> bool:
    if isinstance(value, tuple):
        is_key = len(value) in (2, 5) and isinstance(value[0], str)
        return is_key and isinstance(value[1], Integral)
    return isinstance(value, Trajectory | Group | Rollout | str)
