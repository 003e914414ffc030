"""What the stage needs from an input, whether that is Parquet files or trajectories.

An event is one row of the output, such as a step. It has objects, such as `enemies`. An object is a
list of constituents (each enemy), which all have the same features (`x`, `health`). An event's
verdict says whether it is accepted.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from collector.errors import UsageError
from collector.limits import MIB
from collector.trajectory import Array

BATCH_BYTES = 4 * MIB  # of input or output at a time: fits a CPU cache, with few numpy calls


class Feature(NamedTuple):
    object: str
    name: str

    def __str__(self) -> str:
        return f"{self.object}.{self.name}"


class Lists(NamedTuple):
    """One feature over consecutive events. A null list is an empty one."""

    lengths: Array
    values: Array  # all lists, end to end
    valid: Array | None = None  # false at each null value, where `values` holds 0


@dataclass
class EventBatch:
    """Consecutive events."""

    events: int
    features: dict[Feature, Lists]
    extras: dict[str, Array] = field(default_factory=dict)  # by file name; one value per event


class Events(Protocol):
    """An input's events, which can be read more than once and are the same each time."""

    @property
    def verdict(self) -> Feature | None:
        """What `accept.npy` is made from. It is none of the `features`."""

    @property
    def extras(self) -> Mapping[str, str]:
        """The file name and dtype of each array in `EventBatch.extras`."""

    @property
    def aliases(self) -> Mapping[str, Collection[Feature]]:
        """Further names that `--exclude` takes, each with those of the `features` that it means."""

    def objects(self) -> list[str]:
        """Those to stack when the user names none."""

    def features(self, name: str) -> list[Feature]:
        """Empty if there is no such object."""

    def where(self, feature: Feature) -> str:
        """The file and column, for an error."""

    def problem(self, feature: Feature) -> str | None:
        """Why it cannot be stacked, such as "holds text"."""

    def count(self, features: Sequence[Feature]) -> int:
        """The number of events, on which these features must agree."""

    def longest(self, features: Sequence[Feature]) -> int: ...

    def batches(self, features: Sequence[Feature], most: int) -> Iterator[EventBatch]:
        """All events in order, at most `most` at a time."""


def verdicts(lists: Lists, where: str, first_event: int) -> Array:
    """Whether each event's one value is other than 0."""
    if (wrong := lists.lengths != 1).any():
        event = int(wrong.argmax())
        found = f"{lists.lengths[event]} values"
    else:
        unknown = lists.values != lists.values
        if lists.valid is not None:
            unknown |= ~lists.valid
        if not unknown.any():
            return lists.values.astype(bool)
        event, found = int(unknown.argmax()), "a null or NaN"
    raise UsageError(f"{where} has {found} at event {first_event + event}: a verdict is one value")
