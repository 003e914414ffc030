"""Values that are added to an episode afterwards, such as a judge's score."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Annotation(NamedTuple):
    """One call of `annotate`. The first three items decide which of two is the later."""

    created_ns: int
    writer: bytes
    seq: int
    id: str  # of the episode
    values: dict[str, Any]
    group_id: str | None = None  # of the episode
    actor_id: str | None = None  # who annotated


def merged(annotations: Iterable[Annotation]) -> dict[str, Any]:
    """One episode's values. For each key the latest wins, in whatever order they came."""
    values: dict[str, Any] = {}
    for annotation in sorted(annotations, key=lambda each: each[:3]):
        values |= annotation.values
    return values
