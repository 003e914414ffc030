"""What a `Dataset` needs from each folder or set of shards in it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import pyarrow as pa

from collector.dataset.batches import BatchCache
from collector.trajectory import Array, Trajectory


class EpisodeSource(Protocol):
    """Finished episodes, known by their rows. It never changes, and can be pickled."""

    name: str
    lengths: Array

    def ids(self) -> pa.ChunkedArray: ...

    def labels(self) -> pa.Table:
        """The columns of `tables.LABELS`."""

    def fingerprint(self) -> str:
        """Changes whenever the episodes may have."""

    def reader(self, rows: Sequence[int]) -> Callable[[int], Trajectory]:
        """Gives these episodes in any order, in a few passes however they are interleaved."""

    def window(self, row: int, steps: range | None, batches: BatchCache) -> Trajectory:
        """Some steps of an episode, or with None the episode. It reads only their parts."""

    def part_lengths(self, row: int) -> list[int]:
        """Windows of these lengths, one after the other, read each of the episode's parts once."""

    def in_parts(self) -> Iterable[int]:
        """The rows of the episodes that are stored in several parts."""

    def stretch_lengths(self) -> dict[int, list[int]]:
        """For each episode with gaps, how many steps lie between them."""
