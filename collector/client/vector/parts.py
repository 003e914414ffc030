"""Where a vector's episodes begin and end. It works on arrays with an entry for each part."""

from typing import NamedTuple

import numpy as np

from collector.client.vector.steps import JoinedSteps
from collector.trajectory import Array, FieldPath
from collector.trajectory.labels import LAST_VERSION


class VectorParts(NamedTuple):
    """First those that end an episode, in order of time, and then one for each that goes on."""

    header: dict[str, Array]  # what each part has for these keys
    cells: Array  # the place in `JoinedSteps.fields` of each step, part after part
    finals: Array  # each part's place in `JoinedSteps.final`, if the header says that it has one


def _spread(starts: Array, lengths: Array) -> Array:
    """The numbers of these ranges, one range after another."""
    starts, lengths = starts.ravel(), lengths.ravel()
    numbers = np.arange(lengths.sum())
    numbers += np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return numbers


class OpenEpisodes:
    """Each environment's episode, as far as it has been cut into parts.

    An episode begins at its first active step, so one without steps is never stored.
    """

    def __init__(self, num_envs: int, id: str) -> None:
        self.steps = np.zeros(num_envs, np.int64)  # 0 where none is open
        self.parts = np.zeros(num_envs, np.int64)
        self.ids = np.empty(num_envs, object)
        self.labels: dict[str, Array] = {}  # of its latest part
        self.latest_versions = np.empty(num_envs, object)  # of the policy, at its latest step
        # An episode's latest steps may be held back, so that it can leave as one part.
        self.held_steps = np.zeros(num_envs, np.int64)
        self.held: dict[FieldPath, Array] = {}  # their cells, environment by environment
        self.broken = np.zeros(num_envs, bool)  # a step was lost, so the rest may not be kept
        self._id_of, self._begun = f"{id}-{{}}".format, 0

    def cut(self, joined: JoinedSteps, start: int, stop: int) -> VectorParts:
        """The parts that the held steps make with those rows. Rows must come in order."""
        ends, active = joined.ends[start:stop], joined.active[start:stop]
        rows, num_envs = ends.shape
        # Environment by environment: a part runs up to each end, and another up to the last row.
        env, end = np.nonzero(np.vstack([ends, np.ones(num_envs, bool)]).T)
        step_env, step_row = np.nonzero(active.T)
        after = np.searchsorted(step_env * (rows + 1) + step_row, env * (rows + 1) + end, "right")
        length = np.diff(after, prepend=0)
        goes_on = (np.diff(env, prepend=-1) > 0) & (self.steps[env] > 0)
        held = self.held_steps[env] * goes_on
        kept = np.flatnonzero((held + length > 0) | goes_on & (end < rows))
        kept = kept[np.argsort(end[kept], kind="stable")]
        env, end, goes_on = env[kept], end[kept], goes_on[kept]
        held, length = held[kept], length[kept]
        first, last = after[kept] - length, end < rows
        end_row, step_row = start + np.minimum(end, rows - 1), start + step_row
        header = {
            "env_index": env,
            "length": held + length,
            "part": self.parts[env] * goes_on,
            "first_step": self.steps[env] * goes_on - held,
            "last": last,
            "interrupted": last & joined.interrupts[end_row],
            "final": last & joined.has_final[end_row],
            **self._names(joined, env, ~goes_on, step_row[first[~goes_on]]),
        }
        if "policy_version" in self.labels:
            own = length > 0
            rows_of_ends = step_row[np.stack([first[own], (first + length - 1)[own]])]
            self._note_versions(header, own, held > 0, joined, rows_of_ends)
        held_count, held_first = self.held_steps.sum(), np.cumsum(self.held_steps)[env] - held
        cells = np.concatenate(
            [np.arange(held_count), joined.first_cell_of_row[step_row] + step_env]
        )
        order = _spread(np.stack([held_first, held_count + first], 1), np.stack([held, length], 1))
        self._advance(header)
        finals = np.searchsorted(joined.final_cells, end_row * num_envs + env)
        return VectorParts(header, cells[order], finals)

    def hold_back(self, parts: VectorParts, joined: JoinedSteps) -> VectorParts:
        """After `cut`: keep the steps of the episodes that go on. Returns the other parts."""
        header = parts.header
        ended = np.count_nonzero(header["last"])
        env, split = header["env_index"][ended:], header["length"][:ended].sum()
        self.parts[env] -= 1
        self.held_steps[env] = header["length"][ended:]
        if len(env):
            self.held = {p: a.take(parts.cells[split:], axis=0) for p, a in joined.fields.items()}
        header = {key: values[:ended] for key, values in header.items()}
        return VectorParts(header, parts.cells[:split], parts.finals[:ended])

    def _names(
        self, joined: JoinedSteps, env: Array, is_new: Array, first_rows: Array
    ) -> dict[str, Array]:
        """Each part's id and labels. A new episode takes those that held at its first step."""
        ids, number = self.ids[env], self._begun + 1
        self._begun += len(first_rows)
        ids[is_new] = list(map(self._id_of, range(number, self._begun + 1)))
        names = {"id": ids}
        for key in {key for labels in joined.labels for key in labels} - self.labels.keys():
            self.labels[key] = np.empty(len(self.ids), object)
        for key, held in self.labels.items():
            names[key] = held[env]
            names[key][is_new] = joined.label_at(key, first_rows, env[is_new])
        return names

    def _note_versions(
        self,
        header: dict[str, Array],
        has_new: Array,
        has_held: Array,
        joined: JoinedSteps,
        first_and_last_rows: Array,
    ) -> None:
        """Give each part the versions of its first step and its last, as an `Episode` does.

        The rows are those of the parts that have new steps. A part with no steps at all has the
        version of the step before it.
        """
        env, goes_on = header["env_index"], ~header["last"]
        first, last = self.latest_versions[env], self.latest_versions[env]
        versions = joined.label_at("policy_version", first_and_last_rows, env[has_new])
        first[has_new], last[has_new] = versions
        first[has_held] = header["policy_version"][has_held]
        self.latest_versions[env[goes_on]] = last[goes_on]
        last[last == first] = None
        header["policy_version"] = first
        header[LAST_VERSION.name] = last

    def _advance(self, header: dict[str, Array]) -> None:
        self.steps[header["env_index"]] = 0
        self.held_steps[:], self.held = 0, {}
        still_open = ~header["last"]
        env = header["env_index"][still_open]
        self.steps[env] = (header["first_step"] + header["length"])[still_open]
        self.parts[env] = header["part"][still_open] + 1
        for key, held in (("id", self.ids), *self.labels.items()):
            held[env] = header[key][still_open]

    # ---- steps that are lost ----

    def lose(self, done: Array, active: Array) -> int:
        """Note rows that were not kept. Returns how many more episodes are lost or cut short."""
        env = np.flatnonzero(active.any(axis=0))
        last_row = len(active) - 1 - active[::-1].argmax(axis=0)[env]
        goes_on = ~done[last_row, env]
        count = done.sum() + goes_on.sum() - self.broken[env].sum()
        self.broken[env] = goes_on
        return int(count)

    def lose_all(self) -> None:
        """For when it is not even known which steps were lost."""
        self.steps[:], self.held_steps[:], self.held, self.broken[:] = 0, 0, {}, True

    def skip_broken(self, joined: JoinedSteps) -> int:
        """Take the rest of each episode that has lost a step out of `joined`. Returns its steps."""
        if not self.broken.any():
            return 0
        lost = self.broken & (np.cumsum(joined.ends, axis=0) == joined.ends)
        self.broken &= ~joined.ends.any(axis=0)
        count = int((joined.active & lost).sum())
        joined.active &= ~lost
        joined.ends &= ~lost
        return count
