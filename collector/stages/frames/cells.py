"""Which frame each slot holds. No I/O.

A video's time is cut into cells of `--cell-seconds`. A sample has a slot for each of its frames:
one for each offset, counted in cells from the sample's own, and each chosen quarter of that cell.

A stored time stands for any moment that rounds to it, and its tolerance is how far that reaches.
Tolerances are cut to an eighth of a cell. A negative offset's instant is at least a quarter of a
cell before the sample's cell, so it is earlier than the sample however coarse the times are.

A video may hold several episodes. No slot holds a frame from before its sample's episode.
"""

from typing import Any, NamedTuple

import numpy as np

from collector.stages.frames.settings import VideoSettings
from collector.trajectory import Array
from collector.video.timeline import Timeline

# Above what float64 arithmetic loses on a week of seconds, and far below any frame's duration.
EPSILON = 1e-9


class Moments(NamedTuple):
    """Some samples, as one video shows them."""

    times: Array
    tolerances: Array
    episode_starts: Array  # in seconds from the video's first frame

    def only(self, chosen: Array) -> "Moments":
        return Moments(*(column[chosen] for column in self))


def tolerances_of(times: Array, stored_as: type[np.floating[Any]], cell_seconds: float) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        # 0.699999988079071 is a float32 that someone widened or printed; 0.75 need not be.
        widened = np.isclose(times.astype(np.float32), times, rtol=1e-14, atol=0)
        widened &= np.round(times, 6) != times
        step = np.spacing(times.astype(stored_as)).astype(np.float64)
        step = np.fmax(step, np.where(widened, np.spacing(times.astype(np.float32)), 0))
    tolerances: Array = np.clip(step / 2, EPSILON, cell_seconds / 8)
    return tolerances


def cells_of(times: Array, tolerances: Array, cell_seconds: float) -> Array:
    cells: Array = np.floor((times + tolerances) / cell_seconds).astype(np.int64)
    return cells


def in_video(moments: Moments, timeline: Timeline, settings: VideoSettings) -> Array:
    """For each sample, whether the video lasts until its time."""
    zeros = _zeros(timeline.nearest(moments.episode_starts), timeline, settings)
    inside: Array = zeros + moments.times - moments.tolerances <= timeline.end
    return inside


def frames_for(moments: Moments, timeline: Timeline, settings: VideoSettings) -> Array:
    """int64 [samples, slots]: the frame on screen at each slot's instant, or else -1."""
    times, tolerances = moments.times[:, None], moments.tolerances[:, None]
    first_frames = timeline.nearest(moments.episode_starts)[:, None]
    zeros = _zeros(first_frames, timeline, settings)
    quarters = np.add.outer(4 * np.array(settings.offsets), settings.frame_in_cell).ravel()
    cells = cells_of(times, tolerances, settings.cell_seconds)
    instants = (4 * cells + quarters) * (settings.cell_seconds / 4) + EPSILON
    instants = np.minimum(instants, times + tolerances)
    frames = np.searchsorted(timeline.starts, zeros + instants, side="right") - 1
    # The tolerance alone does not put a sample's own moment past the end.
    before_the_end = zeros + np.minimum(instants, times) < timeline.end
    return np.where(before_the_end & (frames >= first_frames), frames, -1)


def _zeros(first_frames: Array, timeline: Timeline, settings: VideoSettings) -> Array:
    """Where in the video each sample's time is counted from."""
    if not settings.start_column:
        return np.zeros(first_frames.shape)
    zeros: Array = np.append(timeline.starts, np.inf)[first_frames]
    return zeros
