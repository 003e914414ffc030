"""Dividing an epoch among ranks and their loaders' workers.

Items live in units (episodes, slices of them, or groups), which are read whole. Every process
computes the same order of the units from the seed and the epoch, which lines up all items. A rank
takes one share of that line and each of its workers a share of the rank's, so no process talks to
another, and ranks with equally many items have equally many batches.
"""

from collections.abc import Iterator
from typing import Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

import numpy as np
import torch
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from collector.display import quoted
from collector.errors import UsageError
from collector.trajectory import Array
from collector.trajectory.arguments import whole_number

DatasetItem = TypeVar("DatasetItem")
Even = Literal["drop", "pad"] | None


class Order(TypedDict, total=False):
    """The options that all stored datasets take."""

    shuffle: bool
    seed: int
    even: Even
    rank: int | None
    world_size: int | None


class ItemRun(NamedTuple):
    """Consecutive items of one unit."""

    unit: int
    items: range


def current_rank() -> tuple[int, int] | None:
    """The rank and the world size, in a process group."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _checked_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None or world_size is None:
        raise UsageError("give both rank and world_size, or neither")
    if isinstance(rank, str) or isinstance(world_size, str):  # as they are in `os.environ`
        raise UsageError(f"rank and world_size are numbers, not {quoted((rank, world_size))}")
    if not 0 <= rank < world_size:
        raise UsageError(f"rank {rank} is not one of a world_size of {world_size}")
    return rank, world_size


def _divide(whole: range, index: int, shares: int) -> range:
    size, larger = divmod(len(whole), shares)
    return whole[index * size + min(index, larger) : (index + 1) * size + min(index + 1, larger)]


class EpochDataset(IterableDataset[DatasetItem], Generic[DatasetItem]):
    """The base of the stored datasets. In an epoch, each item goes to one worker of one rank.

    The exception is `even`, which drops or repeats a few items so that all ranks get equally many.
    """

    def __init__(
        self,
        counts: Array,
        *,
        shuffle: bool = False,
        seed: int = 0,
        even: Even = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if even not in (None, "drop", "pad"):
            raise UsageError(f"even is None, 'drop' or 'pad', not {quoted(even)}")
        self._rank_and_size: tuple[int, int] | None = None
        if (rank, world_size) != (None, None):
            self._rank_and_size = _checked_rank(rank, world_size)
        self._counts = counts  # of items, by unit
        self._shuffle, self._seed, self._even = shuffle, whole_number("seed", seed), even
        # Shared, so that a loader's persistent workers see `set_epoch`.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffled order of the passes that follow, also in persistent workers.

        Args:
            epoch: The epoch's number. Give the same one in every rank.
        """
        self._epoch.fill_(whole_number("epoch", epoch))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group, so it is told its rank.
        return vars(self) | {"_rank_and_size": self._rank_and_size or current_rank()}

    def __len__(self) -> int:
        """The number of items that this rank gets in an epoch."""
        return len(self._rank_share())

    def __iter__(self) -> Iterator[DatasetItem]:
        """Give this rank's items for one epoch. In a loader's worker, give that worker's share."""
        share, epoch = self._rank_share(), int(self._epoch)
        if worker := get_worker_info():
            share = _divide(share, worker.id, worker.num_workers)
        if not self._shuffle:
            return self._items(self._runs(np.arange(len(self._counts)), share), None)
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._counts))
        own = np.random.default_rng([self._seed, epoch, 1 + share.start])
        return self._items(self._runs(order, share), own)

    def _rank_share(self) -> range:
        rank, ranks = self._rank_and_size or current_rank() or (0, 1)
        total = int(self._counts.sum())
        if self._even:
            total += -total % ranks if self._even == "pad" else -(total % ranks)
        return _divide(range(total), rank, ranks)

    def _runs(self, order: Array, share: range) -> Iterator[ItemRun]:
        ends = np.cumsum(self._counts[order])
        done = share.start
        while done < share.stop:
            position = done % int(ends[-1])  # padding starts over
            index = int(ends.searchsorted(position, "right"))
            unit = int(order[index])
            items = range(self._counts[unit])[position - int(ends[index]) :][: share.stop - done]
            yield ItemRun(unit, items)
            done += len(items)

    def _items(
        self, runs: Iterator[ItemRun], random: np.random.Generator | None
    ) -> Iterator[DatasetItem]:
        """`random` is for shuffling within the runs, and this worker's own."""
        raise NotImplementedError
