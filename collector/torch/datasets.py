"""Datasets over stored episodes. Each holds what was there when it was made."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import islice, tee
from typing import Any, TypeVar, Unpack

import numpy as np

from collector.dataset.dataset import Stored, selection_of
from collector.dataset.selection import Selection
from collector.dataset.shard_source import ShardSource
from collector.dataset.store import FileDeleted
from collector.display import quoted
from collector.errors import UsageError
from collector.limits import KIB, MIB
from collector.stages.source import Source
from collector.torch.batch import Transition
from collector.torch.epochs import DatasetItem, EpochDataset, Even, ItemRun, Order
from collector.torch.slices import HeldSlice, Slices
from collector.trajectory import Array, Trajectory, flatten
from collector.trajectory.arguments import whole_number
from collector.trajectory.parts import is_column
from collector.trajectory.tree import tuple_like

T = TypeVar("T")

SHUFFLE_BYTES = 256 * MIB


def open_episodes(path: Stored) -> Selection:
    if isinstance(path, str) and Source(path).is_live:
        raise UsageError(f"{Source(path)} is a live feed: read it with LiveDataset")
    return selection_of(path)


def _if_left(read: Callable[[int], T], numbers: Iterable[int], even: Even) -> Iterator[T | None]:
    """What `read` gives for each. One whose file has been deleted is None, with a warning."""
    for number in numbers:
        try:
            yield read(number)
        except FileDeleted as error:
            if even:  # a rank with fewer batches would leave the others waiting for ever
                raise FileDeleted(f"{error}, so ranks cannot stay even: open it again") from None
            warnings.warn(f"{error}: going on with what is left", stacklevel=1)
            yield None


class EpisodeDataset(EpochDataset[Trajectory]):
    """An iterable dataset in which each item is a whole episode, as a `Trajectory`.

    ```python
    dataset = EpisodeDataset("runs/a", shuffle=True)
    for batch in DataLoader(dataset, batch_size=16, collate_fn=collate, num_workers=2):
        returns = batch["reward"].sum(1)
    ```

    It has the episodes that were finished when it was made. It shuffles itself, and divides each
    epoch among ranks and workers, so give the loader no `shuffle` and no sampler.

    Args:
        path: Whatever `collector.Dataset` takes.
        **order: The keywords below, which set the order and each rank's share.

    Other Parameters:
        shuffle (bool): Shuffle the items. The order depends only on `seed`, `set_epoch`, and the
            numbers of ranks and workers. The default is `False`.
        seed (int): The seed of the shuffle, which must be the same in all ranks. The default is 0.
        even (str | None): With `None`, the default, ranks differ by at most one item. `"drop"`
            leaves out a few items and `"pad"` repeats a few, so that all ranks get equally many.
        rank (int | None): Which share this process takes, from 0. The default is its rank in the
            process group. Give it together with `world_size`.
        world_size (int | None): The number of shares. The default is the process group's size.
    """

    def __init__(self, path: Stored, **order: Unpack[Order]) -> None:
        self._episodes = open_episodes(path)
        super().__init__(np.ones_like(self._episodes.lengths), **order)

    def _items(self, runs: Iterator[ItemRun], random: object) -> Iterator[Trajectory]:
        positions = [run.unit for run in runs]
        return filter(None, _if_left(self._episodes.reader(positions), positions, self._even))


class GroupDataset(EpochDataset[list[Trajectory]]):
    """An iterable dataset in which each item is a list of the episodes that share a `group_id`.

    An episode with no `group_id` is a group of one. Shards give the groups that they were written
    with. From any other source, a group has at most `group_size` episodes, and a warning says how
    many episodes were left out.

    Args:
        path: Whatever `collector.Dataset` takes.
        keep_short: Keep the groups that have fewer episodes than their `group_size`.
        **order: `shuffle`, `seed`, `even`, `rank` and `world_size`, as in `EpisodeDataset`.
    """

    def __init__(self, path: Stored, *, keep_short: bool = False, **order: Unpack[Order]) -> None:
        self._episodes = open_episodes(path)
        only = self._episodes.sources[0] if self._episodes.is_whole else None
        self._shards = only.shards if isinstance(only, ShardSource) else None
        self._members = self._find_groups(keep_short) if self._shards is None else []
        groups = len(self._members) if self._shards is None else self._shards.num_groups
        super().__init__(np.ones(groups, np.int64), **order)

    def _find_groups(self, keep_short: bool) -> list[list[int]]:
        groups: dict[str | int, list[int]] = {}
        sizes: dict[str | int, int] = {}
        labels = (self._episodes.labels[name].to_pylist() for name in ("group_id", "group_size"))
        for position, (group_id, size) in enumerate(zip(*labels, strict=True)):
            groups.setdefault(position if group_id is None else group_id, []).append(position)
            if group_id is not None and size:
                sizes.setdefault(group_id, size)
        whole = [
            members[: sizes.get(key)]
            for key, members in groups.items()
            if keep_short or len(members) >= sizes.get(key, 1)
        ]
        if left := len(self._episodes) - sum(map(len, whole)):
            message = f"left out {left} episodes, in short groups or past their group's size"
            warnings.warn(f"{self._episodes.name}: {message}", stacklevel=3)
        return whole

    def _items(self, runs: Iterator[ItemRun], random: object) -> Iterator[list[Trajectory]]:
        if (reader := self._shards) is not None:
            yield from (reader.group_at(run.unit) for run in runs)
            return
        groups = [self._members[run.unit] for run in runs]
        positions = [position for group in groups for position in group]
        episodes = _if_left(self._episodes.reader(positions), positions, self._even)
        for group in groups:
            if all(members := list(islice(episodes, len(group)))):
                yield list(filter(None, members))


class _SlicedDataset(EpochDataset[DatasetItem]):
    """Several items to an episode. Shuffling mixes those of as many `Slices` as a budget holds."""

    def __init__(self, slices: Slices, shuffle_bytes: int, order: Order) -> None:
        if isinstance(shuffle_bytes, str):  # as the settings of `serve` may be
            raise UsageError(f"shuffle_bytes is a number of bytes, not {quoted(shuffle_bytes)}")
        self._slices, self._shuffle_bytes = slices, shuffle_bytes
        super().__init__(slices.counts, **order)

    def _item_at(self, held: HeldSlice, number: int) -> DatasetItem:
        """`number` counts from the start of the slice."""
        raise NotImplementedError

    def _items(
        self, runs: Iterator[ItemRun], random: np.random.Generator | None
    ) -> Iterator[DatasetItem]:
        ahead, runs = tee(runs)
        numbers = [run.unit for run in ahead]
        slices = _if_left(self._slices.reader(numbers), numbers, self._even)
        while held := self._take(runs, slices, 0 if random is None else self._shuffle_bytes):
            owners = np.repeat(np.arange(len(held)), [len(items) for _, items in held])
            places = np.concatenate([np.arange(items.start, items.stop) for _, items in held])
            for index in range(len(owners)) if random is None else random.permutation(len(owners)):
                yield self._item_at(held[owners[index]][0], int(places[index]))
            del held  # before the next are read

    def _take(
        self, runs: Iterator[ItemRun], slices: Iterator[HeldSlice | None], budget: int
    ) -> list[tuple[HeldSlice, range]]:
        held = []
        for _, items in runs:
            if (each := next(slices)) is None:
                continue
            # A copy, as the original's arrays keep its neighbours on disk in memory too.
            held.append((deepcopy(each) if budget else each, items))
            leaves = [*flatten(each.steps).values(), *flatten(each.final).values()]
            budget -= sum(getattr(leaf, "nbytes", 0) + KIB for leaf in leaves) + 24 * len(items)
            if budget <= 0:
                break
        return held


def _at(node: Any, where: int | slice) -> Any:
    """A step, or some steps, of every field."""
    if is_column(node):
        return node[where]
    if isinstance(node, dict):
        return {key: _at(child, where) for key, child in node.items()}
    return tuple_like(node, [_at(child, where) for child in node])


class TransitionDataset(_SlicedDataset[Transition]):
    """An iterable dataset in which each item is one step, with the observation that follows it.

    ```python
    dataset = TransitionDataset("runs/a", shuffle=True)
    for batch in DataLoader(dataset, batch_size=256, collate_fn=collate):
        obs, action, next_obs = batch["obs"], batch["action"], batch["next"]["obs"]
    ```

    An item is a dict of the step's fields. `item.episode` has its episode's labels, and `item.step`
    its place there. After an episode's last step, the following values come from `final`. One that
    `final` lacks is `None` in the item, and false in `batch.masks["next"]`.

    Args:
        path: Whatever `collector.Dataset` takes.
        next_fields: The top-level fields to take from the following step too.
        next_key: The key under which an item has those following values.
        shuffle_bytes: With `shuffle`, each worker holds this many bytes of episodes at a time, and
            mixes their items.
        **order: `shuffle`, `seed`, `even`, `rank` and `world_size`, as in `EpisodeDataset`.
    """

    def __init__(
        self,
        path: Stored,
        *,
        next_fields: Iterable[str] = ("obs",),
        next_key: str = "next",
        shuffle_bytes: int = SHUFFLE_BYTES,
        **order: Unpack[Order],
    ) -> None:
        self._next_fields = [next_fields] if isinstance(next_fields, str) else list(next_fields)
        self._next_key = next_key
        slices = Slices(open_episodes(path), lambda steps: steps, length=1, stride=1)
        super().__init__(slices, shuffle_bytes, order)

    def _item_at(self, held: HeldSlice, number: int) -> Transition:
        item = Transition(_at(held.steps, number))
        if missing := [name for name in self._next_fields if name not in item]:
            raise UsageError(
                f"episode {quoted(held.labels.id)} has no field {quoted(missing[0])}: "
                f"choose next_fields among {quoted(list(item))}"
            )
        if self._next_key in item:
            raise UsageError(f"{quoted(self._next_key)} is a field: choose another next_key")
        item[self._next_key] = _following(held, self._next_fields, number + 1)
        item.episode, item.step = held.labels, held.start + number
        return item


def _following(held: HeldSlice, names: Iterable[str], step: int) -> dict[str, Any]:
    if held.start + step == len(held.labels):
        return {name: held.final.get(name) for name in names}
    return {name: _at(held.steps[name], step) for name in names}


class WindowDataset(_SlicedDataset[Trajectory]):
    """An iterable dataset in which each item is a `Trajectory` of `length` consecutive steps.

    A window never crosses from one episode to the next. Its `final` has the values that follow its
    last step, for the fields that are in the episode's own `final`.

    Args:
        path: Whatever `collector.Dataset` takes.
        length: The number of steps in a window.
        stride: The number of steps from the start of one window to the start of the next. With
            `None` it is `length`, so windows do not overlap.
        keep_short: Give the steps after an episode's last full window as a shorter one. Otherwise
            they are left out.
        shuffle_bytes: With `shuffle`, each worker holds this many bytes of episodes at a time, and
            mixes their items.
        **order: `shuffle`, `seed`, `even`, `rank` and `world_size`, as in `EpisodeDataset`.
    """

    def __init__(
        self,
        path: Stored,
        length: int,
        *,
        stride: int | None = None,
        keep_short: bool = False,
        shuffle_bytes: int = SHUFFLE_BYTES,
        **order: Unpack[Order],
    ) -> None:
        self._length = length = whole_number("length", length, 1)
        self._stride = stride = length if stride is None else whole_number("stride", stride, 1)

        def count(steps: Array) -> Array:
            counts: Array = np.maximum((steps - length) // stride + 1, 0)
            if keep_short:
                covered = np.where(counts, (counts - 1) * stride + length, 0)
                counts += steps > np.maximum(covered, counts * stride)
            return counts

        slices = Slices(open_episodes(path), count, length=length, stride=stride)
        super().__init__(slices, shuffle_bytes, order)

    def _item_at(self, held: HeldSlice, number: int) -> Trajectory:
        start, left = number * self._stride, len(held.labels) - held.start
        stop = min(start + self._length, left)
        ends = stop == left
        names = [name for name in held.final if ends or name in held.steps]
        return replace(
            held.labels,
            steps=_at(held.steps, slice(start, stop)),
            final=_following(held, names, stop),
            first_step=held.labels.first_step + held.start + start,
            length=stop - start,
            last=ends,
        )
