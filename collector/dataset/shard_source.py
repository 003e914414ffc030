"""Random access to shards, for a `Dataset`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from collector.dataset import index_cache
from collector.dataset.batches import BatchCache
from collector.dataset.shards import Shard, ShardReader
from collector.dataset.tables import LABELS, TEXT, table_of
from collector.trajectory import Trajectory
from collector.trajectory.parts import some_steps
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
        record = self.shards.record_at(row)
        return record if steps is None else some_steps(record, steps)

    def part_lengths(self, row: int) -> list[int]:
        return [int(self.lengths[row])]

    def stretch_lengths(self) -> dict[int, list[int]]:
        """Shards keep an episode joined, with no note of its gaps."""
        return {}


def _labels_of(shard: Shard) -> pa.Table:
    rows = (
        tuple(
            reward_of(record) if name == "reward" else getattr(record, name)
            for name in LABELS.names
        )
        for record in shard.records()
    )
    return table_of(rows, LABELS)
