"""The order in which a lossy field's packets are shown. It needs no PyAV."""

import numpy as np

from collector.video import Array


def shown_order(table: Array, packets: int) -> Array | None:
    """For each packet of a lossy field, its frame's number when they are played.

    None unless its steps are consecutive frames, up to the last. Frames may come before them.
    """
    own = table[:, 1]
    if np.array_equal(own, np.arange(packets)[packets - len(own) :]):
        return np.arange(packets)
    return np.argsort(own) if np.array_equal(np.sort(own), np.arange(packets)) else None


def decoding_delay(shown: Array) -> int:
    """By how many frames decoding must run ahead of showing, for this `shown_order`."""
    return int((np.arange(len(shown)) - shown).max())


def clean_cuts(table: Array) -> Array:
    """For each step, whether it is a keyframe whose packet follows those of all earlier steps."""
    keyframe, own = table.T
    is_cut: Array = (keyframe == own) & (np.maximum.accumulate(np.append(-1, own[:-1])) < own)
    return is_cut
