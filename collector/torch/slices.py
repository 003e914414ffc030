"""The runs of steps that `TransitionDataset` and `WindowDataset` read, and shuffle, as one.

A *slice* is a whole episode, as a rule. An episode that lost a part is cut there, and each stretch
counts as an `interrupted` episode. A large episode gives many slices, of about a part each, so that
memory does not follow its size and a shuffle buffer holds steps of many episodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from collector.dataset.selection import Selection
from collector.dataset.windows import labels_between, sampled_step_bytes
from collector.limits import PART_BYTES
from collector.trajectory import Array, Trajectory, large

_REMEMBERED_ENDINGS = 1024  # by each worker. Forgetting one costs the reading of two parts


class HeldSlice(NamedTuple):
    labels: Trajectory  # the episode without its fields
    final: dict[str, Any]  # the episode's. Only its names, if the slice does not reach it
    start: int  # the place of `steps` in the episode
    steps: dict[str, Any]  # those of its items, and the step after them


class Slices:
    """Slices are known by their numbers, which are the same in every process.

    Item `i` of an episode has `length` steps from `i * stride` on, and belongs to one slice.
    """

    def __init__(
        self, episodes: Selection, count: Callable[[Array], Array], *, length: int, stride: int
    ) -> None:
        """`count` says how many items there are in episodes of some lengths."""
        self._episodes, self._length, self._stride = episodes, length, stride
        self._stretches = episodes.stretches()
        totals = count(self._stretches.lengths)
        firsts = self._first_items(totals)
        repeats = np.ones(len(totals), np.int64)
        repeats[list(firsts)] = list(map(len, firsts.values()))
        self._stretch_of = np.repeat(np.arange(len(totals)), repeats)
        self._is_cut = repeats[self._stretch_of] > 1
        self._firsts = np.zeros(len(self._stretch_of), np.int64)
        self.counts = totals[self._stretch_of]  # of each slice's items
        for stretch, own in firsts.items():
            at = slice(*self._stretch_of.searchsorted([stretch, stretch + 1]))
            self._firsts[at], self.counts[at] = own, np.diff(own, append=totals[stretch])

    def _first_items(self, totals: Array) -> dict[int, Array]:
        """For each large stretch, the first item of each of its slices."""
        step_bytes, stretches, firsts = sampled_step_bytes(self._episodes), self._stretches, {}
        is_large = (stretches.lengths * step_bytes > large.LARGE_BYTES) & (totals > 0)
        for stretch in np.flatnonzero(is_large).tolist():
            position, start, _, _ = (column.item(stretch) for column in stretches)
            # Windows may overlap. A slice is no shorter than one, so it is at least half new steps.
            edges = [0]
            for part in self._episodes.part_windows(position):
                taken = part.start - start - edges[-1]
                if taken >= self._length and (taken + len(part)) * step_bytes > PART_BYTES:
                    edges.append(part.start - start)
            items = np.unique(-(-np.array(edges) // self._stride))
            firsts[stretch] = items[items < totals[stretch]]
        return firsts

    def reader(self, numbers: Sequence[int]) -> Callable[[int], HeldSlice]:
        """For one thread to go through these slices, in any order."""
        episodes, stretches = self._episodes, self._stretches
        positions = stretches.episodes[self._stretch_of]
        is_whole = np.bincount(positions)[positions] == 1
        whole = episodes.reader(positions[n] for n in numbers if is_whole[n])
        labels_of = lru_cache(_REMEMBERED_ENDINGS)(self._labels)

        def read(number: int) -> HeldSlice:
            if is_whole[number]:
                episode = whole(positions.item(number))
                return HeldSlice(
                    replace(episode, steps={}, final={}), episode.final, 0, episode.steps
                )
            stretch = self._stretch_of.item(number)
            position, start, length, ends = (column.item(stretch) for column in stretches)
            steps = range(start, start + length)
            if self._is_cut[number]:
                first, count = self._firsts.item(number), self.counts.item(number)
                steps = steps[first * self._stride :][
                    : (count - 1) * self._stride + self._length + 1
                ]
            window = episodes.window(position, steps)
            ending = labels_of(stretch) if self._is_cut[number] else window
            final = (window if window.last else ending).final if ends else {}
            labels = replace(ending, steps={}, final={}, last=True)
            return HeldSlice(labels, final, steps.start - start, window.steps)

        return read

    def _labels(self, stretch: int) -> Trajectory:
        position, start, length, _ = (column.item(stretch) for column in self._stretches)
        labels = labels_between(self._episodes, position, range(start, start + length))
        return replace(labels, final=dict.fromkeys(labels.final))
