"""The steps of a large array as the first, and the 8-byte words that differ from the step before.

Most of a game's screen stays as it was. Finding the rest takes less time than a copy, and leaves
zstd little to do. `proto/changed-words.md` is the specification.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from collector.errors import BadMessage
from collector.limits import KIB
from collector.storage.filesystem import Buffer
from collector.trajectory import Array

MIN_STEP_BYTES = 4 * KIB  # part of the format: it bounds the turns of a decoder's loop
WORD = np.dtype("<u8")
_GAP = np.dtype("<u4")
_MOST_CHANGED = 1 / 8  # of the words; beyond this, zstd alone is quicker
_SAMPLED_STEPS, _SAMPLED_WORDS = 4, 61  # a prime, so as not to follow one column of an image
# For more items than this, numpy lets go of the GIL. Beside a busy thread, getting it back takes
# 5 ms, which is too long to pay for each step. For that reason, steps are copied as memoryviews.
_MOST_UNDER_GIL = 500


class ChangedWords(NamedTuple):
    """Two or more steps. Each is padded to whole words."""

    steps: int
    step_bytes: int
    first: Array  # the words of the first step
    positions: Array  # rising, and counted in words from the start of the second step
    words: Array  # one for each position

    def to_bytes(self) -> bytes:
        gaps = np.diff(self.positions, prepend=-1) - 1
        return b"".join((self.first.data, self.words.data, gaps.astype(_GAP).data))


def are_few(changes: int, words: int) -> bool:
    """Whether it pays to keep only the changes."""
    return changes <= words * _MOST_CHANGED


def as_words(steps: Array) -> Array:
    """Bytes, with a step along the last axis, as words. It is a copy only if they need padding."""
    size = steps.shape[-1]
    if size % WORD.itemsize == 0:
        return steps.view(WORD)
    words = np.empty((*steps.shape[:-1], size // WORD.itemsize + 1), WORD)
    words[..., -1] = 0
    words.view(np.uint8)[..., :size] = steps
    return words


def look_alike(before: Array, after: Array) -> bool:
    """Whether few words differ in a small sample. Each has the bytes of a step on its last axis."""
    count = before.shape[-1] // WORD.itemsize
    ours, theirs = (
        steps[..., : count * WORD.itemsize].view(WORD)[..., :: count // _SAMPLED_WORDS | 1]
        for steps in (before, after)
    )
    return are_few(int(np.count_nonzero(ours != theirs)), ours.size)


def may_pay(steps: Array) -> bool:
    """For bytes with a row for each step."""
    if len(steps) < 2 or steps.shape[1] < MIN_STEP_BYTES:
        return False
    stride = len(steps) // _SAMPLED_STEPS + 1
    return look_alike(steps[:-1:stride], steps[1::stride])


def find(steps: Array) -> ChangedWords | None:
    """From bytes with a row for each step, which it does not refer to. None if it does not pay."""
    if not may_pay(steps):
        return None
    words = as_words(steps)
    differs = words[1:] != words[:-1]
    if not are_few(int(np.count_nonzero(differs)), differs.size):
        return None
    positions = np.flatnonzero(differs)
    count, step_bytes = steps.shape
    return ChangedWords(count, step_bytes, words[0].copy(), positions, words[1:].flat[positions])


def put(step: Array, places: Array, words: Array) -> None:
    """Change these words of a step."""
    if len(places) <= _MOST_UNDER_GIL:
        step[places] = words
        return
    for start in range(0, len(places), _MOST_UNDER_GIL):
        step[places[start : start + _MOST_UNDER_GIL]] = words[start : start + _MOST_UNDER_GIL]


def parse(data: Buffer, step_bytes: int, size: int) -> ChangedWords:
    """The reverse of `to_bytes`, for steps of `size` bytes in all. Raises `BadMessage`."""
    if not MIN_STEP_BYTES <= step_bytes < size or size % step_bytes:
        raise BadMessage(f"changed words have steps of {step_bytes} bytes in a piece of {size}")
    steps, width = size // step_bytes, -(-step_bytes // WORD.itemsize)
    count, rest = divmod(len(data) - width * WORD.itemsize, WORD.itemsize + _GAP.itemsize)
    if count < 0 or rest:
        raise BadMessage(f"{len(data)} bytes are not a step of {step_bytes} and its changed words")
    words = np.frombuffer(data, WORD, width + count)
    positions = np.frombuffer(data, _GAP, count, words.nbytes).cumsum(dtype=np.int64)
    positions += np.arange(count)
    if count and positions[-1] >= (steps - 1) * width:
        raise BadMessage(f"a changed word lies beyond the last of {steps} steps")
    return ChangedWords(steps, step_bytes, words[:width], positions, words[width:])


def restore(changes: ChangedWords) -> Array:
    """The bytes of all the steps, end to end."""
    count, step_bytes, first, positions, words = changes
    step_starts = np.arange(count) * len(first)
    bounds = positions.searchsorted(step_starts)
    places = positions - step_starts[:-1].repeat(np.diff(bounds))
    steps = np.empty(count * step_bytes, np.uint8)
    current = first.copy()  # it stays in the cache, so `steps` is only written
    source, target = current.view(np.uint8)[:step_bytes].data, steps.data
    for step, (start, stop) in enumerate(pairwise([0, *bounds.tolist()])):
        put(current, places[start:stop], words[start:stop])
        target[step * step_bytes : (step + 1) * step_bytes] = source
    return steps
