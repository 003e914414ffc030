"""Going through every step of some episodes, without holding a large episode in memory.

The index has no sizes, so a reader must find out which episodes are large. `EpisodeWindows` reads
two parts of each. The torch datasets must open quickly, and estimate with `sampled_step_bytes`.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np

from collector.dataset.batches import BatchCache
from collector.dataset.selection import Selection
from collector.limits import MIB
from collector.trajectory import Trajectory
from collector.trajectory.large import AnyEpisode, LargeEpisode, steps_bytes

_WHOLE_BYTES = 16 * MIB
_SAMPLED_EPISODES = 8


class EpisodeWindows:
    """Gives the episodes in their order, as often as it is asked. Only an ending has `last`.

    A small episode comes whole, which is much quicker if its parts lie among those of others. A
    large one comes a stored part at a time. So does one with a gap, so that in every window the
    steps are those from `first_step` on.
    """

    def __init__(self, episodes: Selection) -> None:
        self._episodes = episodes
        self._is_whole = np.bincount(episodes.stretches().episodes, minlength=len(episodes)) <= 1
        batches = BatchCache()
        for position in np.flatnonzero(self._is_whole).tolist():
            self._is_whole[position] = self._is_small(position, batches)

    def _is_small(self, position: int, batches: BatchCache) -> bool:
        """The index has no sizes, so this goes by the first part and the last."""
        parts = self._episodes.part_windows(position)
        if len(parts) == 1:  # there is no smaller way to read it
            return True
        for steps in (parts[0], parts[-1]):
            step_bytes = steps_bytes(self._episodes.window(position, steps, batches)) / len(steps)
            if step_bytes * parts[-1].stop > _WHOLE_BYTES:
                return False
        return True

    def __iter__(self) -> Iterator[Trajectory]:
        read = self._episodes.reader(np.flatnonzero(self._is_whole))
        for position, is_whole in enumerate(self._is_whole.tolist()):
            if is_whole:
                yield read(position)
            else:
                for steps in self._episodes.part_windows(position):
                    yield self._episodes.window(position, steps)

    def episodes(self) -> Iterator[AnyEpisode]:
        """The same steps by episode, for a reader that needs the labels first and ignores gaps."""
        read = self._episodes.reader(np.flatnonzero(self._is_whole))
        for position, is_whole in enumerate(self._is_whole.tolist()):
            yield read(position) if is_whole else self._large(position)

    def _large(self, position: int) -> LargeEpisode:
        window = partial(self._episodes.window, position)
        parts = self._episodes.part_windows(position)
        labels = labels_between(self._episodes, position, range(parts[-1].stop))
        return LargeEpisode(labels, lambda: map(window, parts))


def labels_between(episodes: Selection, position: int, steps: range) -> Trajectory:
    """The window of these steps without its `steps`. It reads only the first part and the last."""
    first_step = episodes.window(position, steps[:1]).first_step
    ending = episodes.window(position, steps[-1:])
    final = deepcopy(ending.final)  # or it might keep its part in memory
    return replace(ending, steps={}, final=final, first_step=first_step, length=len(steps))


def sampled_step_bytes(episodes: Selection) -> float:
    """The largest step among a few episodes that are stored in parts, or 0 if none is.

    It is for a reader that cannot look at each episode before it starts. The sample is the same in
    every process, and goes from the longest such episode to the shortest.
    """
    in_parts = episodes.in_parts()
    in_parts = in_parts[np.argsort(-episodes.lengths[in_parts], kind="stable")]
    most, batches = 0.0, BatchCache(only_expected=True)
    for position in in_parts[:: len(in_parts) // _SAMPLED_EPISODES + 1].tolist():
        steps = episodes.part_windows(position)[0]
        most = max(most, steps_bytes(episodes.window(position, steps, batches)) / (len(steps) or 1))
    return most
