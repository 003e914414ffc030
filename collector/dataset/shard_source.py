"""Random access to shards, for a `Dataset`."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from collector.dataset import index_cache
from collector.dataset.batches import BatchCache
from collector.dataset.shard_files import Shard
from collector.dataset.shards import ShardReader
from collector.dataset.tables import LABELS, TEXT, table_of
from collector.trajectory import Trajectory
from collector.trajectory.large import outline, whole_episodes
from collector.trajectory.parts import concatenate, some_steps
from collector.trajectory.reward import reward_of


class ShardSource:
    """The `EpisodeSource` of shards. Their own indexes find a record, and have its id and length.

    They lack some labels. So when those are first needed each shard is read once, and its labels
    are kept under its checksum.
    """

    def __init__(self, path: Path) -> None:
        self.shards = ShardReader(path)
        self.name, self._key = str(path.absolute()), f"shards:{path.resolve()}"
        self.lengths = self.shards.record_lengths()

    def ids(self) -> pa.ChunkedArray:
        return pa.chunked_array([shard.ids() for shard in self.shards._shards], TEXT)

    def labels(self) -> pa.Table:
        return self._labels

    @cached_property
    def _labels(self) -> pa.Table:
        shards = {each.checksum + each.annotations_checksum: each for each in self.shards._shards}
        kept = index_cache.load(self._key) or {}
        packed = {
            key: kept.get(key) or index_cache.pack_table(_labels_of(shard))
            for key, shard in shards.items()
        }
        if packed.keys() != kept.keys():
            index_cache.save(self._key, packed)
        tables = map(index_cache.unpack_table, packed.values())
        return pa.concat_tables([LABELS.empty_table(), *tables]).combine_chunks()

    def fingerprint(self) -> str:
        return self.shards.fingerprint

    def reader(self, rows: Sequence[int]) -> Callable[[int], Trajectory]:
        return self.shards.record_at

    def window(self, row: int, steps: range | None, batches: BatchCache) -> Trajectory:
        if steps is None:
            return self.shards.record_at(row)
        if len(lengths := self.part_lengths(row)) == 1:
            return some_steps(self.shards.record_at(row), steps)
        shard, group, member = self.shards._find_record(row)
        edges = list(accumulate(lengths, initial=0))
        first = min(bisect_right(edges, steps.start), len(lengths)) - 1
        pieces = []
        for number in range(first, max(first + 1, bisect_left(edges, steps.stop))):
            start = edges[number]
            own = range(max(steps.start - start, 0), min(steps.stop - start, lengths[number]))
            pieces.append(some_steps(shard.part(group, member, number), own))
        return replace(concatenate(pieces), part=0, last=steps.stop == edges[-1])

    def part_lengths(self, row: int) -> list[int]:
        shard, number = self.shards._locate("record", self.shards._first_records, row)
        large = shard.large.get(number)
        return large.num_steps if large else [int(self.lengths[row])]

    def in_parts(self) -> Iterable[int]:
        firsts = zip(self.shards._shards, self.shards._first_records, strict=False)
        return [first + row for shard, first in firsts for row in shard.large]

    def stretch_lengths(self) -> dict[int, list[int]]:
        """Shards keep an episode joined, with no note of its gaps."""
        return {}


def _labels_of(shard: Shard) -> pa.Table:
    rows = (
        tuple(
            reward_of(record) if name == "reward" else getattr(record, name)
            for name in LABELS.names
        )
        for record in whole_episodes(map(outline, shard.parts()))
    )
    return table_of(rows, LABELS)
