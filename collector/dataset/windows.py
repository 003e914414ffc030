"""Every step of some episodes, in memory that does not follow an episode's size."""

from collections.abc import Iterator

import numpy as np

from collector.dataset.batches import BatchCache
from collector.dataset.selection import Selection
from collector.limits import MIB
from collector.trajectory import Trajectory, flatten

_WHOLE_BYTES = 16 * MIB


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
            leaves = flatten(self._episodes.window(position, steps, batches).steps).values()
            step_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in leaves) / len(steps)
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
