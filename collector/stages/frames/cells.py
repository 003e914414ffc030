"""Which frame each slot holds. No I/O.

A video's time is cut into cells of `--cell-seconds`. A sample has a slot for each of its frames:
one for each offset, counted in cells from the sample's own, and each chosen quarter of that cell.

A stored time stands for any moment that rounds to it, and its tolerance is how far that reaches.
Tolerances are cut to an eighth of a cell. A negative offset's instant is at least a quarter of a
cell before the sample's cell, so it is earlier than the sample however coarse the times are.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from collector.stages.frames.settings import VideoSettings
from collector.trajectory import Array

# Above what float64 arithmetic loses on a week of seconds, and far below any frame's duration.
EPSILON = 1e-9


@dataclass(frozen=True)
class Timeline:
    """When each frame appears, in seconds from the first, and when the last one goes."""

    starts: Array
    end: float

    def covers(self, times: Array, tolerances: Array) -> Array:
        return times - tolerances <= self.end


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


def frames_for(
    times: Array, tolerances: Array, timeline: Timeline, settings: VideoSettings
) -> Array:
    """int64 [samples, slots]: the frame on screen at each slot's instant, or else -1."""
    quarters = np.add.outer(4 * np.array(settings.offsets), settings.frame_in_cell).ravel()
    cells = cells_of(times, tolerances, settings.cell_seconds)
    instants = (4 * cells[:, None] + quarters) * (settings.cell_seconds / 4) + EPSILON
    instants = np.minimum(instants, (times + tolerances)[:, None])
    frames = np.searchsorted(timeline.starts, instants, side="right") - 1
    # The tolerance alone does not put a sample's own moment past the end.
    return np.where(np.minimum(instants, times[:, None]) < timeline.end, frames, -1)
