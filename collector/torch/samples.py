"""The items of a `StepDataset`, and their batches."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map  # `default_collate` documents it

from collector.display import quoted
from collector.errors import UnknownKey, UsageError
from collector.torch.padding import (
    FILTER_ONE_KIND,
    Tree,
    clashing_rows,
    dtype_of,
    map_tensors,
    nested,
)
from collector.trajectory import Array, FieldPath, flatten, path_name
from collector.trajectory.tensors import to_tensor
from collector.trajectory.tree import NAMES, branches


def unknown_field(name: object, fields: Tree) -> UnknownKey:
    leaves = [path for path in flatten(fields) if path[-1:] != (NAMES,)]
    for path in (*leaves, *branches(leaves)):
        if len(path) > 1 and path_name(path) == name:
            keys = "".join(f"[{quoted(key)}]" for key in path)
            return UnknownKey(f"field {quoted(name)} is nested: take it with {keys}")
    return UnknownKey(f"there is no field {quoted(name)}: there are {quoted(list(fields))}")


class Fields(Tree):
    """A dict whose `KeyError` says what is there."""

    def __missing__(self, name: object) -> NoReturn:
        raise unknown_field(name, self)


class StepSample(Fields):
    """The fields at one step, as arrays. Collated, the same for B steps, as tensors [B, ...]."""

    masks: Tree  # for each field, bools of its shape: false for padding and absent values
    episode: Any  # its row in the dataset's index
    step: Any  # its place in that episode

    @classmethod
    def of(cls, fields: Tree, masks: Tree, episode: Any, step: Any) -> "StepSample":
        sample = cls(fields)
        sample.masks, sample.episode, sample.step = masks, episode, step
        return sample

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "StepSample":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "StepSample":
        """What a `DataLoader` with `pin_memory=True` calls."""
        return self._map(torch.Tensor.pin_memory)

    def _map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "StepSample":
        return self.of(*map_tensors((self, self.masks, self.episode, self.step), move))


class Masked(NamedTuple):
    """Numbers as an array; or text, bytes or JSON. Or a blank, which is its own mask."""

    value: Any
    mask: Any  # it has 1 in a dimension along which it does not change, so an image's is one byte

    @classmethod
    def of_numbers(cls, value: Any) -> "Masked":
        """None is an absent one."""
        if value is None:
            return cls(np.zeros((), bool), np.zeros((), bool))
        return cls(np.asarray(value), np.ones([1] * np.ndim(value), bool))

    @property
    def has_numbers(self) -> bool:
        return isinstance(self.value, np.ndarray | np.generic)

    @property
    def form(self) -> tuple[bool, int]:
        """Values can be stacked only if they agree on this."""
        return self.has_numbers, np.ndim(self.mask)

    def describe(self) -> str:
        """Such as `float32[3]`, as `inspect` writes a field."""
        if not self.has_numbers:
            return "text, bytes or JSON"
        return f"{self.value.dtype.name}{list(self.value.shape) or ''}"


def mixed_field(path: FieldPath, *two: tuple[str, Masked]) -> UsageError:
    """For two episodes, each with its value, that cannot be in one batch."""
    found = ", and ".join(f"{value.describe()} in episode {name}" for name, value in two)
    return UsageError(
        f"field {quoted(path_name(path))} is {found}, and no batch can hold both: name only the "
        f"other fields in fields=, or {FILTER_ONE_KIND}"
    )


def _present(rows: Sequence[Masked | None]) -> dict[int, Masked]:
    """The rows that have a value, by their numbers."""
    return {n: row for n, row in enumerate(rows) if row and np.any(row.mask)}


def stack(path: FieldPath, rows: Sequence[Masked | None], model: Masked | None = None) -> Masked:
    """A field's values on a new first axis, padded. `model` gives the form if all are absent."""
    present = _present(rows)
    forms = list(present.values()) or [model or next(filter(None, rows))]
    if len(kinds := {each.form: each for each in forms}) > 1:
        found = " and ".join(each.describe() for each in kinds.values())
        raise UsageError(f"field {quoted(path_name(path))} mixes {found}")
    shapes = {np.shape(form.value) if form.has_numbers else form.mask.shape for form in forms}
    shape = tuple(map(max, zip(*shapes, strict=True)))
    mask_shape = shape if len(shapes) > 1 else np.broadcast_shapes(*{f.mask.shape for f in forms})
    mask = np.zeros((len(rows), *mask_shape), bool)
    if not forms[0].has_numbers:
        for n, row in present.items():
            mask[n] = row.mask
        absent = [None] * shape[0] if shape else None
        return Masked(
            [present[n].value if n in present else absent for n in range(len(rows))], mask
        )
    data = np.zeros((len(rows), *shape), dtype_of(path, [form.value for form in forms]))
    for n, row in present.items():
        where: Any = (n, *map(slice, row.value.shape))
        data[where], mask[where] = row.value, row.mask
    return Masked(data, mask)


def as_sample(leaves: Mapping[FieldPath, Masked], episode: int, step: int) -> StepSample:
    masks = {
        path: np.broadcast_to(leaf.mask, leaf.value.shape) if leaf.has_numbers else leaf.mask
        for path, leaf in leaves.items()
    }
    values = {path: leaf.value for path, leaf in leaves.items()}
    return StepSample.of(nested(values), nested(masks), episode, step)


class StackedSamples(Sequence[StepSample]):
    """Samples that are a batch already, so that collating them only makes tensors of its arrays."""

    def __init__(self, leaves: dict[FieldPath, Masked], episodes: Array, steps: Array) -> None:
        self._leaves, self._episodes, self._steps = leaves, episodes, steps

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, n: Any) -> Any:
        if isinstance(n, slice):
            return [self[each] for each in range(len(self))[n]]
        leaves = {
            path: Masked(leaf.value[n], leaf.mask[n]) if leaf.has_numbers else leaf
            for path, leaf in self._leaves.items()
        }
        return as_sample(leaves, self._episodes.item(n), self._steps.item(n))

    def collated(self) -> StepSample:
        values, masks = {}, {}
        for path, (value, mask) in self._leaves.items():
            if isinstance(mask, np.ndarray):
                mask = to_tensor(mask)
            if isinstance(value, np.ndarray):
                value, mask = to_tensor(value), mask.expand(value.shape)
            values[path], masks[path] = value, mask
        labels = to_tensor(self._episodes), to_tensor(self._steps)
        return StepSample.of(nested(values), nested(masks), *labels)


def collate_samples(samples: Sequence[StepSample], collate_fn_map: object = None) -> StepSample:
    if isinstance(samples, StackedSamples):
        return samples.collated()
    rows = list(map(_leaves_of, samples))
    paths = dict.fromkeys(path for row in rows for path in row)
    above, leaves = branches(paths), {}
    for path in paths:
        column = [row.get(path) for row in rows]
        filled = [leaf if leaf and isinstance(leaf.mask, np.ndarray) else None for leaf in column]
        if path not in above or any(leaf and leaf.mask.any() for leaf in filled):
            leaves[path] = (
                _stack_samples(path, filled, samples) if any(filled) else next(filter(None, column))
            )
    labels = (np.array([getattr(each, name) for each in samples]) for name in ("episode", "step"))
    return StackedSamples(leaves, *labels).collated()


def _stack_samples(
    path: FieldPath, rows: Sequence[Masked | None], samples: Sequence[StepSample]
) -> Masked:
    try:
        return stack(path, rows)
    except UsageError:
        present = _present(rows)
        forms = {n: (row.form, row.has_numbers and row.value.dtype) for n, row in present.items()}
        if pair := clashing_rows(forms, lambda a, b: stack(path, [rows[a], rows[b]])):
            named = ((f"number {samples[n].episode}", present[n]) for n in pair)
            raise mixed_field(path, *named) from None
        raise


def _leaves_of(sample: StepSample) -> dict[FieldPath, Masked]:
    """The masks say where the leaves are, since a JSON value may look like more fields."""
    leaves = {}
    for path, mask in flatten(sample.masks).items():
        if not isinstance(mask, np.ndarray):
            leaves[path] = Masked(mask, mask)
            continue
        compact = mask[(*(slice(None if stride else 1) for stride in mask.strides), ...)]
        value: Any = reduce(getitem, path, sample)  # type: ignore[arg-type]
        leaves[path] = Masked(value, compact)
    return leaves


default_collate_fn_map[StepSample] = collate_samples
