"""Finding the episodes in a folder's files, and fetching them.

A scan reads only the parts' heads and notes where they are. Fields are decoded when an episode is
fetched, so the parts of long, interleaved episodes never wait in memory.
"""

import heapq
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from collector.errors import UsageError
from collector.files.base import Block, Head, Parts, blaming
from collector.files.folder import Name, committed_files, is_folder
from collector.files.reader import StoredFile, is_data_file
from collector.limits import MIB
from collector.trajectory import Trajectory, join

_CACHED_BYTES = 64 * MIB
_CACHED_FILES = 256


class Place(NamedTuple):
    """A stored part, and where it is."""

    head: Head
    path: Path
    block: Block
    row: int


def files_of(path: Path) -> list[Path]:
    """The data files that a user means by `path`. They are opened later, so they are absolute."""
    if is_data_file(path):
        return [path.absolute()]
    if is_folder(path):
        return committed_files(path.absolute())
    if str(path).startswith(("tcp:/", "ipc:/", "nats:/")):  # not shown: it may hold a secret
        raise UsageError("this needs a folder, and not a URL: collector.subscribe takes those")
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder, or an .arrow or .csv file")
    inner = (child for child in sorted(path.iterdir()) if (child / "_commit").exists())
    hint = next((f": did you mean {child}?" for child in inner), "")
    raise UsageError(f"{path} is not a folder of trajectories{hint}")


def scan(paths: Iterable[Path]) -> Iterator[Place]:
    """Every part in these files, in the order in which their writer got them."""
    for _, commit in groupby(paths, commit_of):
        yield from heapq.merge(*map(_scan_file, commit), key=lambda place: place.head.arrival)


def commit_of(path: Path) -> object:
    name = Name.parse(path.name)
    return (path.parent, name.commit) if name else path


def _scan_file(path: Path) -> Iterator[Place]:
    for block, heads in StoredFile(path).scan():
        for row, head in enumerate(heads):
            yield Place(head, path, block, row)


def once(places: Iterable[Place]) -> Iterator[Place]:
    """Drops repeats of an (id, part), as an actor's resend or a replayed dead letter may cause."""
    # A nameless database stays in memory up to its cache's size, then moves to a temporary file.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("PRAGMA cache_size = -32768")
        seen.execute("CREATE TABLE seen (key BLOB PRIMARY KEY) WITHOUT ROWID")
        for place in places:
            key = xxh3_128_digest(place.head.id.encode(), seed=place.head.part)
            if seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount:
                yield place


def episodes(places: Iterable[Place], unfinished: bool) -> Iterator[list[Place]]:
    """Each episode's parts in order, as soon as all are found. Those that lack one come last."""
    waiting: dict[str, list[Place]] = {}
    totals: dict[str, int] = {}
    for place in places:
        head = place.head
        parts = waiting.setdefault(head.id, [])
        parts.append(place)
        if head.last:
            totals[head.id] = head.part + 1
        if len(parts) == totals.get(head.id):
            del waiting[head.id], totals[head.id]
            yield sorted(parts, key=_part_number)
    for id_, parts in waiting.items():
        if unfinished or id_ in totals:
            yield sorted(parts, key=_part_number)


def _part_number(place: Place) -> int:
    return place.head.part


class Fetcher:
    """Decodes parts. It keeps the latest blocks, as neighbours are often wanted next."""

    def __init__(self) -> None:
        self._files: dict[Path, StoredFile] = {}
        self._blocks: dict[tuple[Path, Block], Parts] = {}
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, ()  # a loader's worker process starts with empty caches

    def part(self, place: Place) -> Trajectory:
        parts = self._blocks.get((place.path, place.block))
        if parts is None:
            parts = self._load(place.path, place.block)
        with blaming(place.path):
            return parts[place.row]

    def episode(self, places: Sequence[Place]) -> Trajectory:
        return join([self.part(place) for place in places])

    def _load(self, path: Path, block: Block) -> Parts:
        if path not in self._files:
            if len(self._files) >= _CACHED_FILES:
                del self._files[next(iter(self._files))]
            self._files[path] = StoredFile(path)
        while self._bytes > _CACHED_BYTES:
            self._bytes -= _weight(self._blocks.pop(next(iter(self._blocks))))
        parts = self._blocks[path, block] = self._files[path].load(block)
        self._bytes += _weight(parts)
        return parts


def _weight(parts: Parts) -> int:
    return parts.nbytes + MIB // 4  # the Python objects around the arrays


class EpisodeIndex(Sequence[Trajectory]):
    """Random access to the episodes that a folder or file holds now, in the order of `read`.

    It keeps no file open, so it can be forked or sent to a loader's workers.
    """

    def __init__(self, path: str | PathLike[str], *, unfinished: bool = False) -> None:
        self._episodes = list(episodes(once(scan(files_of(Path(path)))), unfinished))
        self._fetcher = Fetcher()
        self.ids = [parts[0].head.id for parts in self._episodes]
        self.lengths = [sum(place.head.length for place in parts) for parts in self._episodes]

    def __len__(self) -> int:
        return len(self._episodes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._fetcher.episode, self._episodes[index]))
        return self._fetcher.episode(self._episodes[index])
