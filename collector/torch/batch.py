"""The batch that a training loop gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, overload

import torch

from collector.errors import UsageError
from collector.torch.padding import Tree, map_tensors, pad_steps, pad_values
from collector.torch.samples import Fields, StepSample, collate_samples, unknown_field
from collector.trajectory import Trajectory


class Transition(Fields):
    """One step's fields. `episode` has the labels of its episode, and no fields."""

    episode: Trajectory
    step: int


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Batch:
    """B trajectories as tensors, padded with zeros to the T steps of the longest.

    `collate` makes it. In a batch of transitions each row is one step, and there is no T axis.

    Attributes:
        steps: The fields as tensors `[B, T, ...]`, nested as they were recorded. Text, bytes and
            JSON are lists of lists.
        masks: For each field, a bool tensor of the same shape. It is false for padding, and where
            a step lacks the field.
        mask: Bools `[B, T]`, true for the steps that exist.
        lengths: The number of steps in each row, as int64 `[B]`.
        final: The values after each row's last step, as tensors `[B, ...]`.
        final_masks: The same as `masks`, for `final`.
        group_index: For each row, the position of the item that it came from, as int64 `[B]`. The
            episodes of one group have the same number.
        ids: Each row's episode id.
        parts: Each row's part number. It is 0 for a whole episode.
        first_steps: The step of its episode at which each row starts.
        last: Whether each row reaches the end of its episode.
        interrupted: Whether each row's episode was closed before its end, or lacks steps.
        actor_ids: Each row's `actor_id`.
        group_ids: Each row's `group_id`.
        task_ids: Each row's `task_id`.
        policy_versions: Each row's `policy_version`.
        metadata: Each row's `metadata`.
        annotations: Each row's `annotations`.
    """

    steps: Tree
    masks: Tree
    mask: torch.Tensor
    lengths: torch.Tensor
    final: Tree
    final_masks: Tree
    group_index: torch.Tensor
    ids: list[str]
    parts: list[int]
    first_steps: list[int]
    last: list[bool]
    interrupted: list[bool]
    actor_ids: list[str]
    group_ids: list[str | None]
    task_ids: list[str | None]
    policy_versions: list[int | None]
    metadata: list[dict[str, Any]]
    annotations: list[dict[str, Any]] = field(default_factory=list)

    def __len__(self) -> int:
        """The number of rows, B."""
        return len(self.ids)

    def __getitem__(self, name: str) -> Any:
        """Take a field: `batch["obs"]` is short for `batch.steps["obs"]`.

        Args:
            name: The name of a top-level field. Take a nested one as in `batch["obs"]["front"]`.
        """
        if name not in self.steps:
            raise unknown_field(name, self.steps)
        return self.steps[name]

    def __contains__(self, name: str) -> bool:
        return name in self.steps

    def __repr__(self) -> str:
        return f"Batch(shape={list(self.mask.shape)}, fields={list(self.steps)})"

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        """Make a batch with every tensor on a device.

        Args:
            device: Where to put the tensors, such as `"cuda"`.
            non_blocking: Do not wait for the copies, as in `torch.Tensor.to`.
        """
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Make a batch in pinned memory. A `DataLoader` with `pin_memory=True` calls this."""
        return self._map(torch.Tensor.pin_memory)

    def _map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        moved = {each.name: map_tensors(getattr(self, each.name), move) for each in fields(self)}
        return replace(self, **moved)


@overload
def collate(items: Sequence[StepSample]) -> StepSample: ...
@overload
def collate(items: Sequence[Trajectory | Sequence[Trajectory] | Transition]) -> Batch: ...
def collate(items: Sequence[Any]) -> Batch | StepSample:
    """Pad a dataset's items into one `Batch`. Give it to a `DataLoader` as `collate_fn`.

    ```python
    loader = DataLoader(EpisodeDataset("runs/a"), batch_size=16, collate_fn=collate)
    ```

    Fields keep their dtypes and their nesting. A field whose shape varies is padded in each
    dimension. If the items differ in a field's dtype, it gets one that holds every value exactly.

    Args:
        items: Trajectories, groups of trajectories, or transitions. A group's episodes become
            consecutive rows. The items of a `StepDataset` work too, and give that dataset's batch.

    Raises:
        UsageError: The items disagree on a field so much that no tensor can hold it.
    """
    if len(items) and isinstance(items[0], StepSample):
        return collate_samples(items)
    transitions = [item for item in items if isinstance(item, Transition)]
    if transitions and len(transitions) == len(items):
        return _of_transitions(transitions)
    groups = [item if isinstance(item, list | tuple) else [item] for item in items]
    rows = [row for group in groups for row in group if isinstance(row, Trajectory)]
    if not rows or len(rows) < sum(map(len, groups)):
        found = ", ".join(sorted({type(row).__name__ for group in groups for row in group}))
        raise UsageError(
            f"collate takes trajectories, lists of them, or transitions, not {found or 'nothing'}"
        )
    lengths = torch.tensor([len(row) for row in rows])
    longest, labels = int(lengths.max()), _labels(rows)
    steps, masks = pad_steps([row.steps for row in rows], lengths.tolist(), labels["ids"])
    final, final_masks = pad_values([row.final for row in rows], labels["ids"])
    return Batch(
        steps=steps,
        masks=masks,
        mask=torch.arange(longest) < lengths[:, None],
        lengths=lengths,
        final=final,
        final_masks=final_masks,
        group_index=torch.tensor([index for index, group in enumerate(groups) for _ in group]),
        first_steps=[row.first_step for row in rows],
        last=[row.last for row in rows],
        **labels,
    )


def _of_transitions(items: Sequence[Transition]) -> Batch:
    labels = _labels([item.episode for item in items])
    steps, masks = pad_values(items, labels["ids"])
    return Batch(
        steps=steps,
        masks=masks,
        mask=torch.ones(len(items), dtype=torch.bool),
        lengths=torch.ones(len(items), dtype=torch.int64),
        final={},
        final_masks={},
        group_index=torch.arange(len(items)),
        first_steps=[item.episode.first_step + item.step for item in items],
        last=[item.step == len(item.episode) - 1 for item in items],
        **labels,
    )


def _labels(rows: Sequence[Trajectory]) -> dict[str, Any]:
    return {
        "ids": [row.id for row in rows],
        "parts": [row.part for row in rows],
        "interrupted": [row.interrupted for row in rows],
        "actor_ids": [row.actor_id for row in rows],
        "group_ids": [row.group_id for row in rows],
        "task_ids": [row.task_id for row in rows],
        "policy_versions": [row.policy_version for row in rows],
        "metadata": [row.metadata for row in rows],
        "annotations": [row.annotations for row in rows],
    }
