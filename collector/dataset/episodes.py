"""Putting together the episodes in a folder's files, and fetching them.

An episode is planned from the `Head` of each part. Fields are decoded when it is fetched, so the
parts of long, interleaved episodes never wait in memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from collector.dataset.places import Place, files_of, fuller_first, scan, warn_deleted
from collector.dataset.taken import Taken, scratch_database
from collector.errors import CollectorError
from collector.formats.base import ByteRange, Parts, errors_naming
from collector.formats.folder.reader import StoredFile
from collector.limits import MIB
from collector.trajectory import Trajectory
from collector.trajectory.coverage import Coverage, JoinPlan, is_episode
from collector.trajectory.parts import assemble

_CACHED_BYTES = 64 * MIB
_CACHED_FILES = 256


class FileDeleted(CollectorError):
    """A file was there when its folder was listed, and is gone."""


class StoredEpisode(NamedTuple):
    id: str
    places: Sequence[Place]  # the sources of the plan's pieces
    plan: JoinPlan


@dataclass(slots=True)
class _Waiting:
    """The parts of an episode that is not complete yet."""

    places: list[Place] = field(default_factory=list)
    steps: int = 0
    end: int | None = None  # of the first ending that came

    def add(self, place: Place) -> None:
        self.places.append(place)
        self.steps += place.head.length
        if place.head.last and self.end is None:
            self.end = place.head.first_step + place.head.length

    @property
    def may_be_complete(self) -> bool:
        """A quick test, so that the episode is not planned again at each part."""
        return self.end is not None and self.steps >= self.end


def episodes(paths: Iterable[Path], unfinished: bool) -> Iterator[StoredEpisode]:
    """Each episode as soon as all its steps are found. Those that lack some come last."""
    waiting: dict[str, _Waiting] = {}
    with closing(scratch_database()) as db:
        taken = Taken(db)

        def take(places: list[Place], coverage: Coverage, plan: JoinPlan) -> StoredEpisode:
            head = places[plan.pieces[0].source].head
            taken.put(head.id, coverage)
            name = taken.name_remainder(head.id, head.part) if plan.late else head.id
            return StoredEpisode(name, places, plan)

        for place in fuller_first(scan(paths)):
            head = place.head
            if head.id not in waiting:
                coverage = taken.get(head.id)
                if not (plan := coverage.add([head])).pieces:
                    continue
                if is_episode(head):
                    yield take([place], coverage, plan)
                    continue
            parts = waiting.setdefault(head.id, _Waiting())
            parts.add(place)
            if parts.may_be_complete:
                plan = (coverage := taken.get(head.id)).add([p.head for p in parts.places])
                if coverage.complete:
                    yield take(waiting.pop(head.id).places, coverage, plan)
        for id_, parts in waiting.items():
            plan = (coverage := taken.get(id_)).add([place.head for place in parts.places])
            if unfinished or plan.last:
                yield take(parts.places, coverage, plan)


class Fetcher:
    """Decodes parts. It keeps the latest batches, as neighbours are often wanted next."""

    def __init__(self) -> None:
        self._files: dict[Path, StoredFile] = {}
        self._batches: dict[tuple[Path, ByteRange], Parts] = {}
        self._bytes = 0
        self._deleted: set[Path] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, ()  # a loader's worker process starts with empty caches

    def part(self, place: Place) -> Trajectory:
        """Raises `FileDeleted`, as `episode` does."""
        parts = self._batches.get((place.path, place.batch))
        if parts is None:
            try:
                parts = self._load(place.path, place.batch)
            except FileNotFoundError:
                raise FileDeleted(f"{place.path} was deleted after its folder was opened") from None
        with errors_naming(place.path):
            return parts[place.row]

    def part_if_left(self, place: Place) -> Trajectory | None:
        """None if its file has been deleted."""
        try:
            return self.part(place)
        except FileDeleted:
            if place.path not in self._deleted:
                self._deleted.add(place.path)
                warn_deleted(place.path)
            return None

    def episode(self, stored: StoredEpisode) -> Trajectory:
        return _named(assemble(stored.plan, lambda n: self.part(stored.places[n])), stored.id)

    def what_is_left(self, stored: StoredEpisode) -> tuple[JoinPlan, dict[int, Trajectory]] | None:
        """The episode's plan and the parts that it uses, without those in deleted files."""
        places, plan = stored.places, stored.plan
        while True:
            parts = {p.source: self.part_if_left(places[p.source]) for p in plan.pieces}
            if all(parts.values()):
                return plan, {n: _named(part, stored.id) for n, part in parts.items() if part}
            if not (places := [place for place in places if place.path not in self._deleted]):
                return None
            plan = Coverage().add([place.head for place in places])._replace(late=plan.late)

    def _load(self, path: Path, batch: ByteRange) -> Parts:
        if path not in self._files:
            if len(self._files) >= _CACHED_FILES:
                del self._files[next(iter(self._files))]
            self._files[path] = StoredFile(path)
        while self._bytes > _CACHED_BYTES:
            self._bytes -= _memory_of(self._batches.pop(next(iter(self._batches))))
        parts = self._batches[path, batch] = self._files[path].load(batch)
        self._bytes += _memory_of(parts)
        return parts


def _named(trajectory: Trajectory, id: str) -> Trajectory:
    return trajectory if trajectory.id == id else replace(trajectory, id=id)


def _memory_of(parts: Parts) -> int:
    return parts.nbytes + MIB // 4  # the Python objects around the arrays


class EpisodeIndex(Sequence[Trajectory]):
    """Random access to the episodes that a folder or file holds now, in the order of `read`.

    It keeps no file open, so it can be forked or sent to a loader's workers. An episode whose file
    has been deleted since raises `FileDeleted`.
    """

    def __init__(self, path: str | PathLike[str], *, unfinished: bool = False) -> None:
        found = episodes(files_of(Path(path)), unfinished)
        self._episodes = [entry for episode in found for entry in self._entries(episode)]
        self._fetcher = Fetcher()
        self.ids = [episode.id for episode in self._episodes]
        self.lengths = [episode.plan.length for episode in self._episodes]

    def _entries(self, episode: StoredEpisode) -> list[StoredEpisode]:
        return [episode]

    def __len__(self) -> int:
        return len(self._episodes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._fetcher.episode, self._episodes[index]))
        return self._fetcher.episode(self._episodes[index])
