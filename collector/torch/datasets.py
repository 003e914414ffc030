"""Datasets over a folder or shards. Each holds what was there when it was made."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice, tee
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from collector.dataset import shards
from collector.dataset.batches import FileDeleted
from collector.dataset.episodes import StoredEpisode
from collector.dataset.index import EpisodeIndex
from collector.display import quoted
from collector.errors import UsageError
from collector.limits import KIB, MIB
from collector.stages.source import Source
from collector.torch.batch import Transition
from collector.torch.epochs import DatasetItem, EpochDataset, Even, ItemRun, Order, whole_number
from collector.trajectory import Array, Ragged, Trajectory, flatten
from collector.trajectory.tree import tuple_like

SHUFFLE_BYTES = 256 * MIB


class _GaplessIndex(EpisodeIndex):
    """An episode that lost a part is cut there, since the steps on its two sides do not follow
    one another. Each stretch is `interrupted`."""

    def _entries(self, episode: StoredEpisode) -> list[StoredEpisode]:
        if len(stretches := episode.plan.stretches()) == 1:
            return [episode]
        return [episode._replace(plan=plan._replace(late=True)) for plan in stretches]


class _EpisodeStore:
    """Random access to either kind of store."""

    def __init__(self, path: str | PathLike[str], kind: type[EpisodeIndex] = EpisodeIndex) -> None:
        if Source(path).is_live:
            raise UsageError(f"{Source(path)} is a live feed: read it with LiveDataset")
        self.shards = shards.ShardReader(path) if shards.is_dataset(Path(path)) else None
        if self.shards is None:
            self._index = kind(path)
            self.lengths = np.array(self._index.lengths, np.int64)
        else:
            self.lengths = self.shards.record_lengths()

    def read(self, indexes: Sequence[int], even: Even = None) -> Iterator[Trajectory | None]:
        """These episodes. One whose file has been deleted is None, with a warning."""
        at = self._index.reader(indexes) if self.shards is None else self.shards.record_at
        for index in indexes:
            try:
                yield at(index)
            except FileDeleted as error:
                if even:  # a rank with fewer batches would leave the others waiting for ever
                    message = f"{error}, so ranks cannot stay even: open it again"
                    raise FileDeleted(message) from None
                warnings.warn(f"{error}: its episodes are left out", stacklevel=1)
                yield None


class EpisodeDataset(EpochDataset[Trajectory]):
    """Whole episodes."""

    def __init__(self, path: str | PathLike[str], **order: Unpack[Order]) -> None:
        self._episodes = _EpisodeStore(path)
        super().__init__(np.ones_like(self._episodes.lengths), **order)

    def _items(self, runs: Iterator[ItemRun], random: object) -> Iterator[Trajectory]:
        return filter(None, self._episodes.read([run.unit for run in runs], self._even))


class GroupDataset(EpochDataset[list[Trajectory]]):
    """Whole groups, each a list of episodes. An episode with no `group_id` is a group of one.

    Shards have their groups assembled. A folder is read once here to find them: groups short of
    their `group_size` (unless `keep_short`) and members past it are left out, with a warning.
    """

    def __init__(
        self, path: str | PathLike[str], *, keep_short: bool = False, **order: Unpack[Order]
    ) -> None:
        self._episodes = _EpisodeStore(path)
        reader = self._episodes.shards
        self._members = self._find_groups(path, keep_short) if reader is None else []
        groups = len(self._members) if reader is None else reader.num_groups
        super().__init__(np.ones(groups, np.int64), **order)

    def _find_groups(self, path: object, keep_short: bool) -> list[list[int]]:
        groups: dict[str | int, list[int]] = {}
        sizes: dict[str | int, int] = {}
        for index, episode in enumerate(self._episodes.read(range(len(self._episodes.lengths)))):
            if episode is None:
                continue
            key = index if episode.group_id is None else episode.group_id
            groups.setdefault(key, []).append(index)
            if episode.group_id is not None and episode.group_size:
                sizes.setdefault(key, episode.group_size)
        whole = [
            members[: sizes.get(key)]
            for key, members in groups.items()
            if keep_short or len(members) >= sizes.get(key, 1)
        ]
        if left := len(self._episodes.lengths) - sum(map(len, whole)):
            message = (
                f"{path}: left out {left} episodes, in short groups or past their group's size"
            )
            warnings.warn(message, stacklevel=3)
        return whole

    def _items(self, runs: Iterator[ItemRun], random: object) -> Iterator[list[Trajectory]]:
        if (reader := self._episodes.shards) is not None:
            yield from (reader.group_at(run.unit) for run in runs)
            return
        groups = [self._members[run.unit] for run in runs]
        episodes = self._episodes.read([index for group in groups for index in group], self._even)
        for group in groups:
            if all(members := list(islice(episodes, len(group)))):
                yield list(filter(None, members))


class _SlicedDataset(EpochDataset[DatasetItem]):
    """Several items to an episode. Shuffling mixes those of as many episodes as a budget holds."""

    def __init__(
        self, episodes: _EpisodeStore, counts: Array, shuffle_bytes: int, order: Order
    ) -> None:
        self._episodes, self._shuffle_bytes = episodes, shuffle_bytes
        super().__init__(counts, **order)

    def _item_at(self, episode: Trajectory, labels: Trajectory, number: int) -> DatasetItem:
        """`labels` is the episode without its fields."""
        raise NotImplementedError

    def _items(
        self, runs: Iterator[ItemRun], random: np.random.Generator | None
    ) -> Iterator[DatasetItem]:
        ahead, runs = tee(runs)
        episodes = self._episodes.read([run.unit for run in ahead], self._even)
        while held := self._take(runs, episodes, 0 if random is None else self._shuffle_bytes):
            owners = np.repeat(np.arange(len(held)), [len(items) for _, items in held])
            numbers = np.concatenate([np.arange(items.start, items.stop) for _, items in held])
            labels = [replace(episode, steps={}, final={}) for episode, _ in held]
            for index in range(len(owners)) if random is None else random.permutation(len(owners)):
                owner = owners[index]
                yield self._item_at(held[owner][0], labels[owner], int(numbers[index]))
            del held  # before the next are read

    def _take(
        self, runs: Iterator[ItemRun], episodes: Iterator[Trajectory | None], budget: int
    ) -> list[tuple[Trajectory, range]]:
        held = []
        for _, items in runs:
            if (episode := next(episodes)) is None:
                continue
            # A copy, as the original's arrays keep its neighbours on disk in memory too.
            held.append((deepcopy(episode) if budget else episode, items))
            leaves = [*flatten(episode.steps).values(), *flatten(episode.final).values()]
            budget -= sum(getattr(leaf, "nbytes", 0) + KIB for leaf in leaves) + 24 * len(items)
            if budget <= 0:
                break
        return held


def _at(node: Any, where: int | slice) -> Any:
    """A step, or some steps, of every field."""
    if isinstance(node, np.ndarray | Ragged):
        return node[where]
    if isinstance(node, dict):
        return {key: _at(child, where) for key, child in node.items()}
    return tuple_like(node, [_at(child, where) for child in node])


class TransitionDataset(_SlicedDataset[Transition]):
    """Single steps: a dict of the step's fields, with the following `next_fields` under `next_key`.

    After an episode's last step those come from its `final`, and are `None` if it has none.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        next_fields: Iterable[str] = ("obs",),
        next_key: str = "next",
        shuffle_bytes: int = SHUFFLE_BYTES,
        **order: Unpack[Order],
    ) -> None:
        self._next_fields = [next_fields] if isinstance(next_fields, str) else list(next_fields)
        self._next_key = next_key
        episodes = _EpisodeStore(path, _GaplessIndex)
        super().__init__(episodes, episodes.lengths, shuffle_bytes, order)

    def _item_at(self, episode: Trajectory, labels: Trajectory, number: int) -> Transition:
        item = Transition(_at(episode.steps, number))
        if missing := [name for name in self._next_fields if name not in item]:
            raise UsageError(
                f"episode {quoted(episode.id)} has no field {quoted(missing[0])}: "
                f"choose next_fields among {quoted(list(item))}"
            )
        if self._next_key in item:
            raise UsageError(f"{quoted(self._next_key)} is a field: choose another next_key")
        item[self._next_key] = _following(episode, self._next_fields, number + 1)
        item.episode, item.step = labels, number
        return item


def _following(episode: Trajectory, names: Iterable[str], step: int) -> dict[str, Any]:
    if step == len(episode):
        return {name: episode.final.get(name) for name in names}
    return {name: _at(episode.steps[name], step) for name in names}


class WindowDataset(_SlicedDataset[Trajectory]):
    """Runs of `length` steps, which start every `stride` steps and never cross episodes.

    Steps after the last full window are left out, unless `keep_short`. Before the episode's end,
    a window's `final` has the following step's values of the fields that the episode's has.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        length: int,
        *,
        stride: int | None = None,
        keep_short: bool = False,
        shuffle_bytes: int = SHUFFLE_BYTES,
        **order: Unpack[Order],
    ) -> None:
        self._length = length = whole_number("length", length, 1)
        self._stride = stride = length if stride is None else whole_number("stride", stride, 1)
        episodes = _EpisodeStore(path, _GaplessIndex)
        steps = episodes.lengths
        counts = np.maximum((steps - length) // stride + 1, 0)
        if keep_short:
            covered = np.where(counts, (counts - 1) * stride + length, 0)
            counts += steps > np.maximum(covered, counts * stride)
        super().__init__(episodes, counts, shuffle_bytes, order)

    def _item_at(self, episode: Trajectory, labels: Trajectory, number: int) -> Trajectory:
        start = number * self._stride
        stop = min(start + self._length, len(episode))
        ends = stop == len(episode)
        names = [name for name in episode.final if ends or name in episode.steps]
        return replace(
            labels,
            steps=_at(episode.steps, slice(start, stop)),
            final=_following(episode, names, stop),
            first_step=episode.first_step + start,
            length=stop - start,
            last=ends,
        )
