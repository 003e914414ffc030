"""What `collector show` reads of an episode: the parts with the chosen steps, and its ending."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from collector.dataset.batches import BatchCache
from collector.dataset.dataset import Dataset, selection_of
from collector.display import counted, quoted
from collector.errors import UsageError
from collector.trajectory import FieldPath, Trajectory, flatten
from collector.trajectory.name_choice import NameChoice


class ShownEpisode:
    """`data` has just this episode. `steps` counts the steps that are stored, as `window` does."""

    def __init__(self, data: Dataset, steps: slice | None, fields: Sequence[str]) -> None:
        self._episodes, self._batches = selection_of(data), BatchCache()
        [row] = self._episodes.labels.to_pylist()
        self.length: int = row["length"]
        self.has_chosen_steps, self.has_chosen_fields = steps is not None, bool(fields)
        self.steps = range(self.length)[steps or slice(None)]
        if not self.steps and steps not in (None, slice(None)):
            length = counted(self.length, "step")
            raise UsageError(f"--steps chooses none of the {length} of {quoted(row['id'])}")
        self.ending = self._episodes.window(0, range(self.length, self.length), self._batches)
        self.labels: dict[str, Any] = row | {"last_policy_version": self.ending.last_policy_version}
        self._fields = NameChoice("--field", fields) if fields else None
        self._check_fields()

    def _check_fields(self) -> None:
        if self._fields is None:
            return
        for window in chain([self.ending], self.windows(range(self.length))):
            self.leaves(window)
            if not self._fields.unused:  # nearly always at once
                return
        self._fields.refuse_unused()

    def windows(self, steps: range) -> Iterator[Trajectory]:
        """These steps, a stored part at a time."""
        for part in self._episodes.part_windows(0):
            if shared := range(max(part.start, steps.start), min(part.stop, steps.stop)):
                yield self._episodes.window(0, shared, self._batches)

    def leaves(self, window: Trajectory) -> dict[FieldPath, Any]:
        """Its chosen fields."""
        leaves = flatten(window.steps).items()
        return {p: leaf for p, leaf in leaves if self._fields is None or p in self._fields}
