"""Random access to a sink's folder, through its index."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from collector.dataset.batches import BatchCache
from collector.dataset.episode_index import count_parts
from collector.dataset.fetch import Fetcher
from collector.dataset.index import FolderIndex, as_pieces, current_tables
from collector.dataset.packing import BatchKey
from collector.dataset.store import FileDeleted, Store, digest_of, was_merged
from collector.display import quoted
from collector.formats.arrow.elements import offsets
from collector.trajectory import Trajectory
from collector.trajectory.coverage import JoinPlan
from collector.trajectory.parts import assemble, concatenate, cut

T = TypeVar("T")

_EPISODE_LABELS = (
    "id", "actor_id", "task_id", "group_id", "group_size", "policy_version", "interrupted",
    "created_ns",
)  # fmt: skip


class FolderSource:
    """The `EpisodeSource` of the episodes that a folder had when this was made.

    If a file has vanished since, its episodes are looked for by their ids in a newer index. One
    that is not there with all its steps raises `FileDeleted`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._index = self._newest = FolderIndex(current_tables(store))
        self.name, self.lengths = store.location, self._index.lengths

    def ids(self) -> pa.ChunkedArray:
        return self._index.episodes["id"]

    def labels(self) -> pa.Table:
        return self._index.labels()

    def count_unfinished(self) -> int:
        tables = current_tables(self._store)
        return count_parts(tables.parts, tables.episodes)[1]

    def fingerprint(self) -> str:
        return digest_of(self._index.listing.episodes)

    def reader(self, rows: Sequence[int]) -> Callable[[int], Trajectory]:
        wanted: defaultdict[BatchKey, array[int]] = defaultdict(lambda: array("I"))
        for row in self._index.with_several_parts(rows):
            for key, place in self._index.stored(row).rows_before_last():
                wanted[key].append(place)
        fetcher = Fetcher(BatchCache(), wanted)
        return lambda row: self._fetch(row, lambda index, at: fetcher.episode(index.stored(at)))

    def window(self, row: int, steps: range | None, batches: BatchCache) -> Trajectory:
        if steps is None:
            return self._fetch(row, lambda index, at: _episode(index, at, batches))
        return self._fetch(row, lambda index, at: _window(index, at, steps, batches))

    def part_lengths(self, row: int) -> list[int]:
        return [piece.stop - piece.start for piece in as_pieces(self._index.pieces(row))]

    def in_parts(self) -> Iterable[int]:
        return self._index.with_several_parts(range(len(self.lengths)))

    def stretch_lengths(self) -> dict[int, list[int]]:
        plans = ((row, self._index.stored(row).plan) for row in self._index.irregular())
        lengths = ((row, [each.length for each in plan.stretches()]) for row, plan in plans)
        return {row: each for row, each in lengths if len(each) > 1}

    def _fetch(self, row: int, fetch: Callable[[FolderIndex, int], Trajectory]) -> Trajectory:
        episode = self._wherever(row, fetch)
        episode.annotations = self._wherever(row, lambda index, at: index.annotations.of(at))
        return episode

    def _wherever(self, row: int, read: Callable[[FolderIndex, int], T]) -> T:
        index, at = self._index, row
        while True:
            try:
                return read(index, at)
            except FileDeleted:
                if index is self._newest:
                    self._newest = FolderIndex(current_tables(self._store))
                tried, index = index, self._newest
                found = index.find(id_ := self._index.value(row, "id"))
                if found is None and was_merged(tried.places(at, slice(-1, None))[0].file):
                    raise FileDeleted(
                        f"episode {quoted(id_)} was removed from {self.name} after it was opened"
                    ) from None
                if found is None or index.lengths[found] != self.lengths[row]:
                    raise
                if index.listing == tried.listing:  # it is listed, and yet cannot be read
                    raise
                at = found


def _episode(index: FolderIndex, row: int, batches: BatchCache) -> Trajectory:
    places = index.places(row, slice(None))
    batches.expect(places)
    plan = JoinPlan(as_pieces(index.pieces(row)), index.value(row, "is_late"))
    episode = assemble(plan, lambda source: batches.part(places[source]))
    episode.id = places[0].head.id
    return episode


def _window(index: FolderIndex, row: int, steps: range, batches: BatchCache) -> Trajectory:
    all_pieces = index.pieces(row)
    positions = offsets(all_pieces[:, 1] - all_pieces[:, 0])  # among the steps that are there
    ends = bool(steps.stop == positions[-1])
    first = min(int(positions.searchsorted(steps.start, "right")), len(all_pieces)) - 1
    stop = len(all_pieces) if ends else max(first + 1, int(positions.searchsorted(steps.stop)))
    pieces = as_pieces(all_pieces[first:stop])
    places = index.places(row, np.array([piece.source for piece in pieces]))
    batches.expect(places)
    parts = []
    for piece, place, position in zip(pieces, places, positions[first:].tolist(), strict=False):
        skipped = max(0, steps.start - position)
        own = piece._replace(
            start=piece.start + skipped,
            stop=min(piece.stop, piece.start + steps.stop - position),
            skip=piece.skip + skipped,
            last=piece.last and ends,
        )
        parts.append(cut(batches.part(place), own))
    labels = {name: index.value(row, name) for name in _EPISODE_LABELS}
    version = index.value(row, "last_policy_version")
    last_version = None if version == labels["policy_version"] else version
    return replace(concatenate(parts), **labels, part=0, last=ends, _last_version=last_version)
