"""Recorded images: their layout, and exact area resampling.

FFmpeg's scaler would take RGB through YUV, and blur the colours of small game frames.
"""

from functools import lru_cache

import numpy as np

from collector.errors import UsageError
from collector.stages.frames.settings import CHANNEL_AXES
from collector.trajectory import Array


def channel_axis(image: Array, channels: str | None, what: str) -> int | None:
    """Where one step's image has its channels, or None if it is plain grey."""
    described = f"{what} is {image.dtype}{list(image.shape)} on each step"
    if image.dtype != np.uint8 or image.ndim not in (2, 3) or not image.size:
        raise UsageError(f"{described}, and an image is uint8 [H, W], [H, W, C] or [C, H, W]")
    if image.ndim == 2:
        return None
    axes = [CHANNEL_AXES[channels]] if channels else CHANNEL_AXES.values()
    fitting = [axis for axis in axes if image.shape[axis] in (1, 3)]
    if not fitting:
        raise UsageError(f"{described}, without 1 or 3 channels {channels or 'first or last'}")
    if len(fitting) > 1:
        raise UsageError(
            f"{described}, which is ambiguous: pass --channels first or --channels last"
        )
    return fitting[0]


def as_frame(image: Array, axis: int | None, size: tuple[int, int]) -> Array:
    """uint8 [3, height, width]."""
    planes = image[None] if axis is None else np.moveaxis(image, axis, 0)
    return np.broadcast_to(resized(planes, size), (3, *size))


def resized(planes: Array, size: tuple[int, int]) -> Array:
    """uint8 [C, H, W] at another size. Each pixel is the mean of the area that it covers."""
    if planes.shape[1:] == size:
        return planes
    # Whole rows are the fast thing to gather, so the width is resampled while transposed.
    narrow = _resample_rows(np.ascontiguousarray(planes.transpose(0, 2, 1)), size[1])
    result = _resample_rows(np.ascontiguousarray(narrow.transpose(0, 2, 1)), size[0])
    result += 0.5
    return result.astype(np.uint8)


def _resample_rows(planes: Array, rows: int) -> Array:
    result = np.zeros((len(planes), rows, planes.shape[2]), np.float32)
    for sources, weights in _taps(planes.shape[1], rows):
        result += planes.take(sources, axis=1) * weights
    return result


@lru_cache(16)
def _taps(old: int, new: int) -> list[tuple[Array, Array]]:
    """For each new row: the first old row that it overlaps and by what share, the second..."""
    starts = np.arange(new) * old  # in units that make an old row `new` long, and a new row `old`
    taps = []
    for tap in range(-(-old // new) + 1):
        sources = starts // new + tap
        overlap = np.minimum(starts + old, (sources + 1) * new) - np.maximum(starts, sources * new)
        if overlap.max() > 0:
            weights = (overlap.clip(0) / old).astype(np.float32)
            taps.append((np.minimum(sources, old - 1), weights[:, None]))
    return taps
