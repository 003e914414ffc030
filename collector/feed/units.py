"""A *unit* is what `episodes` or `groups` gives at a time, from its first part to its ack."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from collector.feed.payloads import Payload
from collector.feed.staleness import newest_versions
from collector.trajectory import Trajectory
from collector.trajectory.annotations import Annotation, merged
from collector.trajectory.coverage import JoinPlan
from collector.trajectory.grouper import GroupState
from collector.trajectory.parts import assemble
from collector.wire.codec import decode
from collector.wire.record import WireRecord

PartId: TypeAlias = tuple[bytes, int]  # a writer and a `seq`
UnitKey: TypeAlias = tuple[bool, str]  # whether it is an episode with no group, and the id


class Group(list[Trajectory]):
    """A list of the whole episodes that share a `group_id`, as `feed.groups` gives it.

    The episodes are in the order in which the feed had each one whole.

    Attributes:
        id: The `group_id`. An episode that has none is a group of one, with the episode's id.
        size: The `group_size`, or `None` if no member stated one.
        short: Whether members are missing, which happens only with `keep_short=True`.
    """

    id: str
    size: int | None
    short: bool

    def __init__(self, episodes: Iterable[Trajectory], id: str, state: GroupState) -> None:
        super().__init__(episodes)
        self.id, self.size = id, state.size
        self.short = len(self) < (state.size or state.members)
        self._ids = [episode.id for episode in self]  # so that a changed group is acked whole

    def __repr__(self) -> str:
        return f"Group(id={self.id!r}, episodes={len(self)}{', short' if self.short else ''})"


class HeldPart(NamedTuple):
    """A part that waits, with what its header says."""

    id: str
    part: int
    first_step: int
    length: int
    last: bool
    interrupted: bool
    group_id: str | None
    group_size: int | None
    created_ns: int
    version: int | None  # the policy version of its last step
    name: PartId
    payload: Payload
    place: int


def held_parts(record: WireRecord, payload: Payload) -> Iterator[HeldPart]:
    labels = map(record.values, HeldPart._fields[:9])
    rows = zip(*labels, newest_versions(record), record.seqs, strict=True)
    for place, (*row, seq) in enumerate(rows):
        yield HeldPart._make((*row, (record.writer, seq), payload, place))


@dataclass(slots=True, eq=False)
class HeldEpisode:
    """An episode that gets no more parts. They are decoded only when the learner takes it."""

    id: str
    parts: list[HeldPart]
    plan: JoinPlan | None = None  # None if its one part is all of it
    given_up: bool = False
    annotations: list[Annotation] = field(default_factory=list)

    def decoded(self, load: Callable[[Payload], WireRecord]) -> Trajectory:
        """Raises `DamagedData`."""

        def part_at(index: int) -> Trajectory:
            return decode(load(self.parts[index].payload), self.parts[index].place)

        episode = assemble(self.plan, part_at) if self.plan else part_at(0)
        episode.annotations = merged(self.annotations)
        return episode if episode.id == self.id else replace(episode, id=self.id)


@dataclass(slots=True, eq=False)
class Unit:
    """A group, or an episode by itself, with all that its ack will settle."""

    id: str
    since: float  # when something last came for it
    state: GroupState = GroupState()  # noqa: RUF009 (it is a tuple)
    episodes: list[HeldEpisode] = field(default_factory=list)  # emptied once they are decoded
    ids: list[str] = field(default_factory=list)  # of all its members
    names: list[PartId] = field(default_factory=list)  # of all its parts and annotations
    unscored: set[str] = field(default_factory=set)  # the members that lack what is required
    missing_keys: frozenset[str] = frozenset()  # what those still lacked when it became ready
    skip: str | None = None  # "incomplete" or "unscored", if it is not to be given

    @property
    def is_cut_short(self) -> bool:
        """Whether the feed has given up on a member, or on some steps of one."""
        size, members, *_ = self.state
        return members < (size or 0) or any(episode.given_up for episode in self.episodes)

    def newest(self) -> tuple[int | None, int]:
        """The highest policy version of its steps, and when its last part was made."""
        parts = [part for episode in self.episodes for part in episode.parts]
        versions = [part.version for part in parts if part.version is not None]
        return max(versions, default=None), max(part.created_ns for part in parts)
