"""Going through a folder in order, with no index: what it holds, and perhaps what it gains.

Files may vanish on the way, and their parts come back in others. An episode that needs such a file
waits again, until the next round of files has been read.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain
from typing import Generic, TypeVar

from collector.dataset.annotations import LatestValues, rows_in
from collector.dataset.batches import BatchCache
from collector.dataset.episodes import Planner, StoredEpisode
from collector.dataset.fetch import Fetcher
from collector.dataset.packing import Place
from collector.dataset.places import fuller_first, scan
from collector.dataset.store import FileDeleted, ListedFile, Listing, UnreadFiles
from collector.dataset.taken import Taken, scratch_database
from collector.trajectory import Trajectory
from collector.trajectory.parts import cut

T = TypeVar("T")

POLL_SECONDS = 0.1
GAP_SECONDS = 300.0  # for which a follower waits for the missing steps of an episode that has ended
_LISTING_SHARE = 0.1  # of a follower's time, since a huge folder lists slowly


class FolderStream(Generic[T]):
    """Gives `fetch` of each episode, once. Run `present` or `follow`, and only one time."""

    def __init__(
        self,
        files: UnreadFiles,
        fetch: Callable[[Fetcher, StoredEpisode], T],
        on_round: Callable[[Listing], None] = lambda listing: None,
    ) -> None:
        self._files, self._fetch, self._on_round = files, fetch, on_round
        self._batches = BatchCache(files.miss)
        self._fetcher, self._planner = Fetcher(self._batches), Planner()
        self._has_taken_back = False
        self._put_off: list[Place] = []  # until the next round

    def present(self, unfinished: bool = False) -> Iterator[T]:
        """Each episode as soon as all its steps are found. Those that lack some come last."""
        with closing(self._fetcher), closing(self._planner):
            yield from self._complete()
            yield from self._incomplete(unfinished)

    def follow(self, timeout: float | None) -> Iterator[T]:
        """Ends after `timeout` seconds with nothing to give."""
        patience = math.inf if timeout is None else timeout
        since: dict[tuple[str, int], float] = {}  # for each episode with a gap, and its steps
        with closing(self._fetcher), closing(self._planner):
            active, pause = time.monotonic(), POLL_SECONDS
            while True:
                for episode in self._complete():
                    yield episode
                    active, pause = time.monotonic(), 0  # more may have come meanwhile
                now = time.monotonic()
                since = {key: since.get(key, now) for key in self._planner.with_gaps().items()}
                late = [id_ for (id_, _), began in since.items() if now - began >= GAP_SECONDS]
                yield from self._fetched(self._planner.incomplete(False, late))
                if now - active >= patience and not late and pause:
                    break
                time.sleep(max(0, min(pause, active + patience - now)))
                started = time.monotonic()
                self._files.list_again()
                pause = max(POLL_SECONDS, (time.monotonic() - started) / _LISTING_SHARE)
            yield from self._incomplete(False)

    def _complete(self) -> Iterator[T]:
        unread: list[ListedFile] = []
        for listing in self._files.rounds():
            self._on_round(listing)
            unread += listing.episodes
            if self._files.has_missed:  # some annotations: find those before their episodes
                continue
            places = chain(self._put_off, scan(unread, self._files.miss))
            self._put_off, unread = [], []
            yield from self._fetched(self._planner.complete(places))

    def _incomplete(self, unfinished: bool) -> Iterator[T]:
        while True:
            self._has_taken_back = False
            yield from self._fetched(self._planner.incomplete(unfinished))
            if not self._has_taken_back:
                return
            yield from self._complete()

    def _fetched(self, planned: Iterator[StoredEpisode]) -> Iterator[T]:
        for stored in planned:
            if self._files.has_missed and stored.plan.interrupted:  # a fuller copy may come back
                self._has_taken_back = True
                self._put_off += self._planner.take_back(stored, self._batches.deleted)
                continue
            try:
                fetched = self._fetch(self._fetcher, stored)
            except FileDeleted:
                self._has_taken_back = True
                left = self._planner.take_back(stored, self._batches.deleted)
                yield from self._fetched(self._planner.complete(left))
            else:
                yield fetched


def annotated_episodes(
    files: UnreadFiles, run: Callable[[FolderStream[Trajectory]], Iterator[Trajectory]]
) -> Iterator[Trajectory]:
    """The episodes of a `FolderStream`, each with the annotations that have been read by then."""

    def on_round(listing: Listing) -> None:
        latest.add(rows_in(listing.annotations, files.miss))

    with closing(LatestValues(scratch_database())) as latest:
        for episode in run(FolderStream(files, Fetcher.episode, on_round)):
            if not latest.is_empty:
                episode.annotations = latest.of(episode.id)
            yield episode


def new_steps(files: UnreadFiles) -> Iterator[Trajectory]:
    """Each part as it was stored, less the steps that came before."""
    batches = BatchCache(files.miss)
    with closing(scratch_database()) as db:
        taken = Taken(db)
        for listing in files.rounds():
            for place in fuller_first(scan(listing.episodes, files.miss)):
                coverage = taken.get(place.head.id)
                if (pieces := coverage.add([place.head]).pieces) and (
                    part := batches.part_if_left(place)
                ):
                    taken.put(part.id, coverage)
                    yield from (cut(part, piece) for piece in pieces)
