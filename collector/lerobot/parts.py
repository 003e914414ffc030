"""Where an imported episode is cut. Fetching a step reads its whole part, so parts are small."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from collector.limits import KIB, PART_BYTES
from collector.trajectory import LossyImages, Trajectory
from collector.trajectory.parts import cuts, some_steps
from collector.video.order import clean_cuts

_LEAST_BYTES = 256 * KIB
_KEYFRAMES_IN_PART = 8


def small_parts(episode: Trajectory) -> list[Trajectory]:
    """Cut an episode whose fields are not nested. One without video stays whole."""
    videos = [field for field in episode.steps.values() if isinstance(field, LossyImages)]
    if not videos:
        return [episode]
    # A part repeats the packets from the keyframe before it, which must be a small share of it.
    repeated = sum(
        int((video.offsets[video.table[:, 1] + 1] - video.offsets[video.table[:, 0]]).max())
        for video in videos
    )
    part_bytes = min(PART_BYTES, max(_LEAST_BYTES, _KEYFRAMES_IN_PART * repeated))
    wanted = [steps.stop for steps in cuts(list(episode.steps.values()), len(episode), part_bytes)]
    # Reordered video that was cut between keyframes could not be exported as it is.
    may_cut = np.ones(len(episode) + 1, bool)
    for video in videos:
        if (np.diff(video.table[:, 1]) < 0).any():
            may_cut[:-1] &= clean_cuts(video.table)
    allowed = np.flatnonzero(may_cut)
    edges = np.union1d([0], allowed[allowed.searchsorted(wanted)]).tolist()
    windows = (some_steps(episode, range(*steps)) for steps in pairwise(edges))
    return [replace(window, part=number) for number, window in enumerate(windows)]
