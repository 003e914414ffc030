"""`StepDataset`: any step of any episode, by its number."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from collector.dataset.batches import ThreadBatches
from collector.dataset.dataset import Stored
from collector.dataset.windows import EpisodeWindows, sampled_step_bytes
from collector.display import format_size, printable, quoted
from collector.errors import UsageError
from collector.formats.arrow.elements import offsets as starts_of
from collector.limits import GIB
from collector.torch.datasets import open_episodes
from collector.torch.samples import (
    Masked,
    StackedSamples,
    StepSample,
    as_sample,
    collate_samples,
    mixed_field,
    stack,
)
from collector.torch.step_table import Leaves, StepTable
from collector.trajectory import (
    Array,
    FieldPath,
    LossyImages,
    Ragged,
    Trajectory,
    flatten,
    large,
    path_name,
)
from collector.trajectory.arguments import whole_number
from collector.trajectory.name_choice import covering_names, nearest_hint
from collector.trajectory.tree import NAMES, is_blank

log = logging.getLogger("collector")

CACHE_BYTES = 4 * GIB
MAX_OFFSETS = 65_536  # of one field
_MAX_OFFSET = 1 << 40
_SEARCHED_EPISODES = 100  # for a field that is named, before all are searched


class StepDataset(torch.utils.data.Dataset[StepSample]):
    """A map-style dataset with an item for each step, so torch's samplers draw steps uniformly.

    ```python
    steps = StepDataset("runs/a", offsets={"obs": [0, 1], "action": range(8)})
    for batch in DataLoader(steps, batch_size=256, shuffle=True):
        obs, next_obs = batch["obs"].unbind(1)
        actions, exist = batch["action"], batch.masks["action"]
    ```

    An item is a dict of arrays, and a batch is a dict of tensors, both nested as recorded. Text,
    bytes and JSON are lists. The loader needs no `collate_fn`. Items and batches also have:

    - `masks`: for each field, bools of the same shape, false for padding and absent values.
    - `episode`: the position of the step's episode in the dataset.
    - `step`: the step's place in that episode.

    `batch.to(device)` moves all of these.

    Args:
        path: Whatever `collector.Dataset` takes.
        offsets: For some fields, the distances in steps at which to take their values. Such a field
            gains an axis. `"obs"` covers all that is nested in it, and `"obs.front"` one field.
            Outside the episode a value is zero and its mask is false, except that the place just
            after the last step has the field's value in `final`, if there is one.
        fields: The fields to give besides those in `offsets`. With `None`, all are given.
        cache_bytes: The most bytes for the temporary file that makes random steps fast. If the
            steps do not fit, each item is read from the stored files, and a warning says so. With
            0 there is no file and no warning.

    Raises:
        UsageError: No episode has a field that is named, or some offsets are not whole numbers.
            Or two episodes differ in a field so much that no batch can hold both. Without the
            temporary file, only a batch that has both raises this.
    """

    def __init__(
        self,
        path: Stored,
        offsets: Mapping[str, Iterable[int]] | None = None,
        *,
        fields: Iterable[str] | None = None,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self._choice = _FieldChoice(offsets or {}, fields)
        self._cache_bytes = whole_number("cache_bytes", cache_bytes)
        self._episodes = open_episodes(path)
        self._stretches = self._episodes.stretches()
        self._firsts = starts_of(self._stretches.lengths)
        self._own = ThreadBatches(only_expected=False)
        self._check_names()
        self._table  # noqa: B018  # now, so that workers share it

    def __len__(self) -> int:
        """The number of steps in all the episodes."""
        return int(self._firsts[-1])

    def __getitem__(self, number: Any) -> StepSample:
        """Fetch one item, or a whole batch.

        Args:
            number: A step's number, counted through all the episodes. A list of numbers, as a
                `BatchSampler` gives, fetches their batch.
        """
        if np.ndim(number):
            return collate_samples(self.__getitems__(number))
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> Sequence[StepSample]:
        """What a `DataLoader` calls for each batch."""
        wanted = np.asarray(numbers)
        if wanted.dtype.kind not in "iu" or wanted.ndim != 1:
            raise UsageError(f"steps are taken by whole numbers, and not by {quoted(numbers)}")
        if wanted.min() < -len(self) or wanted.max() >= len(self):
            raise IndexError(f"there are {len(self)} steps, and so not {quoted(numbers)}")
        wanted = wanted.astype(np.int64) % len(self)
        stretches = self._firsts.searchsorted(wanted, "right") - 1
        steps = wanted - self._firsts[stretches]
        held = self._table.holds[stretches] if self._table else np.zeros(len(steps), bool)
        if held.all():
            return self._from_table(stretches, steps)
        samples: dict[int, StepSample] = {}
        if held.any():
            from_table = self._from_table(stretches[held], steps[held])
            samples.update(zip(np.flatnonzero(held).tolist(), from_table, strict=True))
        for n in np.argsort(wanted).tolist():  # neighbours may share a batch
            if not held[n]:
                samples[n] = self._from_files(stretches.item(n), steps.item(n))
        return [samples[n] for n in range(len(steps))]

    def _from_table(self, stretches: Array, steps: Array) -> StackedSamples:
        assert self._table
        episodes, starts = self._stretches.episodes[stretches], self._stretches.starts[stretches]
        return StackedSamples(self._table.take(stretches, steps), episodes, starts + steps)

    def _from_files(self, stretch: int, step: int) -> StepSample:
        episode, start, length, _ = (column.item(stretch) for column in self._stretches)
        low, high = max(0, step + self._choice.least), min(length, step + self._choice.most + 1)
        window = self._window(stretch, range(low, high))
        final, leaves = flatten(window.final), {}
        for path, column in self._choice.of(window).items():
            if is_blank(column):
                leaves[path] = Masked(column, column)
                continue
            offsets = self._choice.offsets(path)
            if offsets is not None and isinstance(column, LossyImages):
                column = _images_at(column, np.union1d(offsets, [0]) + step - low)
            leaves[path] = here = _masked(column, column[step - low])
            if offsets is not None:
                ending = final.get(path)
                values = [
                    _masked(column, column[at - low] if at < high else ending)
                    if low <= at < high or (at == length and ending is not None)
                    else None
                    for at in (offsets + step).tolist()
                ]
                try:
                    leaves[path] = stack(path, values, here)
                except UsageError as error:
                    where = f"in episode {quoted(window.id)}, with its steps and its final values"
                    raise UsageError(f"{where}, {error}: take it without offsets") from None
        return as_sample(leaves, episode, start + step)

    def _window(self, stretch: int, steps: range) -> Trajectory:
        episode, start, length, ends = (column.item(stretch) for column in self._stretches)
        within = range(start + steps.start, start + steps.stop)
        window = self._episodes.window(episode, within, self._own.batches)
        return window if ends else replace(window, final={}, last=steps.stop == length)

    def _first_steps(self) -> Iterator[Trajectory]:
        """Of some episodes from all over the dataset."""
        filled = np.flatnonzero(self._stretches.lengths)
        spread = filled[:: len(filled) // _SEARCHED_EPISODES + 1].tolist()
        return (self._window(stretch, range(1)) for stretch in spread)

    def _check_names(self) -> None:
        unseen = set(self._choice.names)
        seen: set[FieldPath] = set()
        for window in self._searched(unseen) if unseen else ():
            seen.update(flatten(window.steps))
            unseen -= {name for path in seen for name in covering_names(path)}
            if not unseen:
                return
        if unseen and seen:
            names = sorted(path_name(path) for path in seen if path[-1] != NAMES)
            name = min(unseen)
            hint = nearest_hint(name, (path for path in seen if path[-1] != NAMES))
            raise UsageError(f"there is no field {quoted(name)}: there are {quoted(names)}{hint}")

    def _searched(self, unseen: set[str]) -> Iterator[Trajectory]:
        """Where most fields are found at once, and then everywhere, since a field may be rare."""
        yield from self._first_steps()
        if len(self._episodes) > _SEARCHED_EPISODES:
            log.warning("no field %s so far: looking through all the steps", quoted(min(unseen)))
        yield from EpisodeWindows(self._episodes)

    @cached_property
    def _table(self) -> StepTable | None:
        if not self._cache_bytes or (first := next(self._first_steps(), None)) is None:
            return None
        if paths := StepTable.unsuitable(model := self._choice.of(first)):
            # Whoever trains on video means to decode it, and would gain nothing by the advice.
            if not any(isinstance(model[path], LossyImages) for path in paths):
                _warn_of_slow_batches(
                    f"the temporary file cannot hold {_listed(paths)}: it takes no text, bytes, "
                    "JSON, or arrays that vary in shape or are sometimes absent"
                )
            return None
        table = StepTable(model, self._choice.offsets, self._stretches.lengths)
        if table.size > self._cache_bytes:
            _warn_of_slow_batches(
                f"the temporary file would take {format_size(table.size)}, so raise cache_bytes "
                f"from {format_size(self._cache_bytes)} if TMPDIR has room"
            )
            return None
        if not (table.size and table.fill(self._every_window())):
            return None
        if slow := len(np.unique(self._stretches.episodes[~table.holds])):
            _warn_of_slow_batches(
                f"{slow:,} of {len(self._episodes):,} episodes are not in the temporary file, as "
                f"they differ from episode {quoted(first.id)} in {_listed(table.differing)}"
            )
        return table

    def _every_window(self) -> Iterator[Iterator[tuple[Leaves, Trajectory]]]:
        """For each stretch, the windows that go through it. A large one comes a part at a time."""
        episodes, _, lengths, _ = self._stretches
        is_small = lengths * sampled_step_bytes(self._episodes) <= large.LARGE_BYTES
        is_whole = is_small & (np.bincount(episodes)[episodes] == 1)
        read, forms = self._episodes.reader(episodes[is_whole]), _FieldForms()
        for stretch, episode in enumerate(episodes.tolist()):
            windows = [read(episode)] if is_whole[stretch] else self._by_parts(stretch)
            yield (
                (forms.checked(window.id, self._choice.of(window)), window) for window in windows
            )

    def _by_parts(self, stretch: int) -> Iterator[Trajectory]:
        episode, start, length, _ = (column.item(stretch) for column in self._stretches)
        for part in self._episodes.part_windows(episode):
            if part and start <= part.start < start + length:
                yield self._window(stretch, range(part.start - start, part.stop - start))

    def __getstate__(self) -> dict[str, Any]:
        """A copy that cannot share the table makes its own, when it needs it."""
        state = dict(vars(self))
        if state.get("_table") and not StepTable.can_be_sent():
            del state["_table"]
        return state


def _warn_of_slow_batches(cause: str) -> None:
    cure = "Name only the fields that you need in fields=, or pass cache_bytes=0 to accept this"
    log.warning("batches will be many times slower: %s. %s", cause, cure)


def _listed(paths: Iterable[FieldPath]) -> str:
    return printable(", ".join(f"field {quoted(path_name(path))}" for path in paths), 200)


class _FieldForms:
    """Refuses two episodes that no batch can hold, so that this does not come in mid-epoch."""

    def __init__(self) -> None:
        self._first: dict[FieldPath, tuple[str, Masked]] = {}

    def checked(self, id: str, leaves: Leaves) -> Leaves:
        for path, column in leaves.items():
            if (value := _first_value(column)) is None:
                continue
            if path not in self._first:  # a copy, or it would keep its episode in memory
                self._first[path] = quoted(id), deepcopy(value)
            elif value.form != self._first[path][1].form:
                raise mixed_field(path, self._first[path], (quoted(id), value))
        return leaves


def _first_value(column: Any) -> Masked | None:
    """None if it has none, or if they are empty arrays, which fit any batch."""
    if isinstance(column, np.ndarray):
        return Masked.of_numbers(column[0, ...]) if column.size else None
    if not isinstance(column, Ragged) or not column.present.any():
        return None
    value = _masked(column, column[int(column.present.argmax())])
    return None if value.has_numbers and not value.value.size else value


def _images_at(column: LossyImages, steps: Array) -> dict[int, Any]:
    """All in one pass, since neighbours depend on the same packets."""
    steps = steps[(steps >= 0) & (steps < len(column))]
    return dict(zip(steps.tolist(), column.at(steps), strict=True))


def _masked(column: Any, value: Any) -> Masked:
    if isinstance(column, Ragged) and column.kind != "array":
        return Masked(value, np.array(value is not None))
    return Masked.of_numbers(value)


class _FieldChoice:
    """Which fields are wanted, and at which offsets. A name covers all the fields below it."""

    def __init__(self, offsets: Mapping[str, Iterable[int]], fields: Iterable[str] | None) -> None:
        if not isinstance(offsets, Mapping):
            raise UsageError(f'offsets is like {{"obs": [-1, 0]}}, and not {quoted(offsets)}')
        self._offsets = {name: _checked_offsets(name, each) for name, each in offsets.items()}
        listed = [fields] if isinstance(fields, str) else fields
        self.names = {*self._offsets, *(listed or ())}
        self._takes_all = fields is None
        self.least = min([0, *(int(each.min()) for each in self._offsets.values())])
        self.most = max([0, *(int(each.max()) for each in self._offsets.values())])

    def of(self, window: Trajectory) -> Leaves:
        leaves = flatten(window.steps)
        if self._takes_all:
            return leaves
        # A place in a tuple cannot be left out, so the whole tuple comes.
        tuples = {_above_places(p) for p in leaves if self.names.intersection(covering_names(p))}
        return {path: leaf for path, leaf in leaves.items() if _above_places(path) in tuples}

    def offsets(self, path: FieldPath) -> Array | None:
        return next((self._offsets[n] for n in covering_names(path) if n in self._offsets), None)


def _above_places(path: FieldPath) -> FieldPath:
    return path[: next((n for n, key in enumerate(path) if type(key) is int), len(path))]


def _checked_offsets(name: str, given: Any) -> Array:
    given = given.tolist() if isinstance(given, torch.Tensor) else given
    fits = isinstance(given, Iterable) and len(given := list(islice(given, MAX_OFFSETS + 1))) > 0
    if not fits or len(given) > MAX_OFFSETS or not all(map(_is_offset, given)):
        raise UsageError(
            f"the offsets of {quoted(name)} must be 1 to {MAX_OFFSETS} whole numbers, "
            f"such as [-1, 0] or range(8), and not {quoted(given)}"
        )
    return np.array(given, np.int64)


def _is_offset(value: Any) -> bool:
    return isinstance(value, int | np.integer) and abs(int(value)) < _MAX_OFFSET
