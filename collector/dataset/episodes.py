"""Planning the episodes in a folder's files, from the `Head` of each part.

Fields are decoded only when `fetch.py` fetches an episode, so open episodes never wait in memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from collector.dataset.packing import BatchKey, Place
from collector.dataset.places import fuller_first, scan
from collector.dataset.taken import Taken, scratch_database
from collector.dataset.waiting import PartRun, Waiting, WaitingParts
from collector.trajectory.coverage import Coverage, JoinPlan, is_episode


class StoredEpisode(NamedTuple):
    id: str
    sources: Sequence[Place | PartRun]  # of the plan's pieces
    plan: JoinPlan

    @property
    def parts(self) -> int:
        """How many stored parts it is made of."""
        used = (self.sources[n] for n in {piece.source for piece in self.plan.pieces})
        return sum(len(source.places) if isinstance(source, PartRun) else 1 for source in used)

    @property
    def policy_version(self) -> int | None:
        return self.sources[self.plan.pieces[0].source].head.policy_version

    def places(self) -> Iterator[Place]:
        for source in self.sources:
            yield from source.places if isinstance(source, PartRun) else [source]

    def rows_before_last(self) -> Iterator[tuple[BatchKey, int]]:
        """The batch and the row of each part that gives a piece, except the last piece."""
        for piece in self.plan.pieces[:-1]:
            if isinstance(source := self.sources[piece.source], PartRun):
                yield from source.places.rows()
            else:
                yield source.key, source.row


def episodes(paths: Iterable[Path], unfinished: bool) -> Iterator[StoredEpisode]:
    """Each episode as soon as all its steps are found. Those that lack some come last."""
    with closing(scratch_database()) as db:
        planner = _Planner(Taken(db), waiting := Waiting(db))
        yield from filter(None, map(planner.add, waiting.extend_runs(fuller_first(scan(paths)))))
        yield from planner.incomplete(unfinished)


class _Planner:
    def __init__(self, taken: Taken, waiting: Waiting) -> None:
        self._taken, self._waiting = taken, waiting

    def add(self, place: Place) -> StoredEpisode | None:
        """The episode that this part completes, if any."""
        head = place.head
        if (episode := self._waiting.episodes.get(head.id)) is None:
            was_taken = (coverage := self._taken.get(head.id)).known
            if not (plan := coverage.add([head])).pieces:
                return None
            if is_episode(head):
                return self._take([place], coverage, plan)
            episode = self._waiting.episodes[head.id] = WaitingParts(is_run=not was_taken)
        elif head.last and episode.is_run and head.first_step == episode.steps:  # nearly always
            return self._take_if_complete([self._waiting.run(head.id), place])
        self._waiting.add(episode, place)
        if episode.end is not None and episode.steps >= episode.end:  # else it cannot be complete
            return self._take_if_complete(list(self._waiting.places(head.id)))
        return None

    def incomplete(self, unfinished: bool) -> Iterator[StoredEpisode]:
        for id_, episode in self._waiting.episodes.items():
            coverage = self._taken.get(id_)
            if unfinished or episode.end is not None or coverage.known:
                places = list(self._waiting.places(id_))
                plan = coverage.add([place.head for place in places])
                if unfinished or plan.last:
                    yield self._take(places, coverage, plan)

    def _take_if_complete(self, sources: Sequence[Place | PartRun]) -> StoredEpisode | None:
        coverage = self._taken.get(id_ := sources[0].head.id)
        plan = coverage.add([source.head for source in sources])
        if not coverage.complete:
            return None
        self._waiting.remove(id_)
        return self._take(sources, coverage, plan)

    def _take(
        self, sources: Sequence[Place | PartRun], coverage: Coverage, plan: JoinPlan
    ) -> StoredEpisode:
        head = sources[plan.pieces[0].source].head
        self._taken.put(head.id, coverage)
        name = self._taken.name_remainder(head.id, head.part) if plan.late else head.id
        return StoredEpisode(name, sources, plan)
