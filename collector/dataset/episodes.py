"""Planning the episodes in a folder's files, from the `Head` of each part.

Fields are decoded only when `fetch.py` fetches an episode, so open episodes never wait in memory.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from collector.dataset.packing import BatchKey, Place
from collector.dataset.places import fuller_first, scan
from collector.dataset.store import ListedFile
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


def episodes(files: Iterable[ListedFile], unfinished: bool) -> Iterator[StoredEpisode]:
    """Each episode as soon as all its steps are found. Those that lack some come last."""
    with closing(Planner()) as planner:
        yield from planner.complete(scan(files))
        yield from planner.incomplete(unfinished)


class Planner:
    """Decides which stored parts make each episode, for `read` and the index alike.

    It plans each step once, however often and in however many files it is shown it. What it plans
    for one id does not depend on the parts of any other.
    """

    def __init__(self) -> None:
        self._db = scratch_database()
        self._taken, self._waiting = Taken(self._db), Waiting(self._db)
        self._before_latest = Coverage()  # of the episode that was planned last

    def close(self) -> None:
        self._db.close()

    def complete(self, places: Iterable[Place]) -> Iterator[StoredEpisode]:
        """The episodes that these places complete. The other places wait for a later call."""
        return filter(None, map(self._add, self._waiting.extend_runs(fuller_first(places))))

    def take_back(self, episode: StoredEpisode, deleted: Container[ListedFile]) -> list[Place]:
        """Undo the latest plan, which needs deleted files. Returns the places that are left."""
        self._taken.put(episode.sources[0].head.id, self._before_latest)
        return [place for place in episode.places() if place.file not in deleted]

    def _add(self, place: Place) -> StoredEpisode | None:
        """The episode that this part completes, if any."""
        head = place.head
        if (episode := self._waiting.episodes.get(head.id)) is None:
            was_taken = (coverage := self._taken.get(head.id)).known
            if not (plan := coverage.add([head])).pieces:
                return None
            if is_episode(head):
                return self._take([place], coverage, plan)
            episode = self._waiting.episodes[head.id] = WaitingParts(was_taken, not was_taken)
        elif head.last and episode.is_run and head.first_step == episode.steps:  # nearly always
            return self._take_if_complete([self._waiting.run(head.id), place])
        self._waiting.add(episode, place)
        if episode.end is not None and episode.steps >= episode.end:  # else it cannot be complete
            return self._take_if_complete(list(self._waiting.places(head.id)))
        return None

    def with_gaps(self) -> dict[str, int]:
        """The episodes that wait although their ending has come, and the steps that each has."""
        waiting = self._waiting.episodes.items()
        return {id_: each.steps for id_, each in waiting if each.end is not None or each.is_late}

    def incomplete(
        self, unfinished: bool, ids: Iterable[str] | None = None
    ) -> Iterator[StoredEpisode]:
        """Give up waiting for the steps that episodes lack: all episodes, or these."""
        if ids is None:
            ids = list(self._waiting.episodes if unfinished else self.with_gaps())
        for id_ in ids:
            coverage, places = self._taken.get(id_), list(self._waiting.places(id_))
            plan = coverage.add([place.head for place in places])
            self._waiting.remove(id_)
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
        self._before_latest = self._taken.get(head.id) if plan.late else Coverage()
        self._taken.put(head.id, coverage)
        name = self._taken.name_remainder(head.id, head.part) if plan.late else head.id
        return StoredEpisode(name, sources, plan)
