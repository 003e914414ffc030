"""Random access to a folder's episodes."""

import marshal
import os
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from collector.dataset.annotations import LatestValues, latest_in
from collector.dataset.episodes import StoredEpisode, episodes
from collector.dataset.fetch import Fetcher
from collector.dataset.packing import BatchKey
from collector.dataset.places import files_of
from collector.formats.folder.annotations import annotation_files
from collector.trajectory import Trajectory

# An episode's annotations stay in memory if they take less than its entry in the index does.
_KEPT_BYTES = 256


class EpisodeIndex(Sequence[Trajectory]):
    """Random access to the episodes that a folder or file holds now, in the order of `read`.

    It can be forked or sent to a loader's workers. An episode whose file has been deleted since
    raises `FileDeleted`.
    """

    def __init__(self, path: str | PathLike[str], *, unfinished: bool = False) -> None:
        found = episodes(files_of(Path(path)), unfinished)
        self._annotation_files = annotation_files(Path(path))
        self._episodes = [entry for episode in found for entry in self._entries(episode)]
        self._own = _OwnFetcher()
        self.ids = [episode.id for episode in self._episodes]
        self.lengths = [episode.plan.length for episode in self._episodes]
        self._annotations: list[bytes | None] = []  # None stands for large ones
        if self._annotation_files:
            with closing(latest_in(self._annotation_files)) as latest:
                packed = map(marshal.dumps, map(latest.of, self.ids))
                self._annotations = [data if len(data) <= _KEPT_BYTES else None for data in packed]

    def _entries(self, episode: StoredEpisode) -> list[StoredEpisode]:
        return [episode]

    def __len__(self) -> int:
        return len(self._episodes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        return self._fetch(self._own_state().fetcher, index)

    def _own_state(self) -> "_OwnFetcher":
        if self._own.process != os.getpid():  # a forked child must not write to its parent's spill
            self._own = _OwnFetcher()
        return self._own

    def _fetch(self, fetcher: Fetcher, index: int) -> Trajectory:
        episode = fetcher.episode(self._episodes[index])
        if not self._annotations:
            return episode
        if (packed := self._annotations[index]) is not None:
            episode.annotations = marshal.loads(packed)
        else:
            own = self._own_state()
            own.latest = own.latest or latest_in(self._annotation_files)
            episode.annotations = own.latest.of(episode.id)
        return episode

    def reader(self, indexes: Iterable[int]) -> Callable[[int], Trajectory]:
        """Gives these episodes, in any order, and spills no part of any other."""
        wanted: defaultdict[BatchKey, array[int]] = defaultdict(lambda: array("I"))
        for index in indexes:
            for key, row in self._episodes[index].rows_before_last():
                wanted[key].append(row)
        fetcher = Fetcher(wanted)
        return lambda index: self._fetch(fetcher, index)


class _OwnFetcher(threading.local):
    """A fetcher for each thread. A copy in another process starts with empty caches."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.fetcher = Fetcher()
        self.latest: LatestValues | None = None  # read when a large annotation is first needed

    def __reduce__(self) -> tuple[Any, ...]:
        return _OwnFetcher, ()
