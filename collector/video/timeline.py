"""When each frame of a video is on screen. No I/O."""

from dataclasses import dataclass

import numpy as np

from collector.video import Array


@dataclass(frozen=True)
class Timeline:
    """When each frame appears, in seconds from the first, and when the last one goes."""

    starts: Array
    end: float

    def nearest(self, times: Array) -> Array:
        """The frame that appears nearest to each time, or the frame count if the end is nearer.

        This finds the frame that a rounded time means, whichever way it was rounded.
        """
        following = np.append(self.starts[1:], self.end)
        return np.searchsorted((self.starts + following) / 2, times)
