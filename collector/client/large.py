"""How an open episode keeps large arrays: as the words that changed, or else whole, in slabs.

A `StepChanges` is a cell that means nothing without the row before it. So its row may go in only
right after that one, in the same part. `Episode` sees to that; all else is checked here, by looking
at the rows, so a step that was refused or interrupted does no harm.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from collector.limits import KIB
from collector.trajectory import Array
from collector.trajectory.dtypes import DType
from collector.wire.changed_words import WORD, ChangedWords, are_few, as_words, look_alike, put

LARGE_BYTES = 16 * KIB  # of one step
_SAMPLE_EVERY = 16  # steps, while they are kept whole


class StepChanges(NamedTuple):
    places: Array  # in the step, counted in words
    words: Array


class LargeArrays:
    """Makes the cells for the large arrays of one part.

    Whole copies are laid side by side, so that they already are a column: copying each into memory
    of its own, and joining those later, would move every byte twice. `room` is the bytes to set
    aside for them at a time.
    """

    __slots__ = ("_compress", "_free", "_latest", "_room")

    def __init__(self, room: int, compress: bool) -> None:
        self._room, self._compress = room, compress
        # Both by a field's place in a row.
        self._free: dict[int, Array] = {}  # the rest of its slab
        self._latest: dict[int, tuple[StepChanges, Array]] = {}  # a cell, and its step's words

    def keep(self, place: int, array: Array, rows: Sequence[Any], step_bytes: int) -> Any:
        """The cell for `array` in the row that follows `rows`."""
        # Taken out first, so that an interruption cannot leave the words half changed.
        latest = self._latest.pop(place, None)
        last = rows[-1:]  # a flush may take the rows meanwhile
        before = last[0][place] if last and place < len(last[0]) else None
        words = None
        if latest and latest[0] is before:
            words = latest[1]
        elif self._is_time_to_sample(rows) and is_whole(before, array.dtype, array.shape):
            array = np.ascontiguousarray(array)
            if look_alike(_bytes_of(before), _bytes_of(array)):
                words = _words_of(before).copy()
        if words is not None:
            changes = _advance(words, array)
            if are_few(len(changes.places), len(words)):
                self._latest[place] = changes, words
                return changes
        return self._copy(place, array, step_bytes)

    def _is_time_to_sample(self, rows: Sequence[Any]) -> bool:
        return self._compress and len(rows) % _SAMPLE_EVERY == 1

    def _copy(self, place: int, array: Array, step_bytes: int) -> Array:
        free = self._free.get(place)
        if (
            free is None
            or not len(free)
            or (free.dtype, free.shape[1:]) != (array.dtype, array.shape)
        ):
            free = np.empty((max(1, self._room // step_bytes), *array.shape), array.dtype)
        cell: Array = free[0]
        cell[...] = array
        self._free[place] = free[1:]
        return cell

    def clear(self) -> None:
        self._free.clear()
        self._latest.clear()


def is_whole(cell: Any, dtype: DType, shape: tuple[int, ...]) -> bool:
    """Whether a cell is a whole step in its field's first dtype and shape, which are these."""
    if type(cell) is np.ndarray:
        return (cell.dtype, cell.shape) == (dtype, shape)
    return type(cell) is bytes


def _bytes_of(step: Any) -> Array:
    return np.frombuffer(step if type(step) is bytes else np.ascontiguousarray(step), np.uint8)


def _words_of(step: Any) -> Array:
    try:
        return np.frombuffer(step, WORD)
    except ValueError:  # it is not contiguous, or not whole words
        return as_words(_bytes_of(step))


def _advance(words: Array, step: Any) -> StepChanges:
    """Turn the words of one step into those of the next."""
    following = _words_of(step)
    (places,) = (following != words).nonzero()
    words[places] = changed = following[places]
    return StepChanges(places, changed)


def join_changes(cells: Sequence[Any], step_bytes: int) -> ChangedWords | None:
    """From cells that are changes, or whole steps of that size. None if it does not pay."""
    first, steps = _words_of(cells[0]), cells[1:]
    if set(map(type, steps)) != {StepChanges} and not (steps := _as_changes(first, steps)):
        return None
    places, changed = zip(*steps, strict=True)
    step_starts = np.arange(len(steps)) * len(first)
    positions = _joined(places, np.intp) + step_starts.repeat(list(map(len, places)))
    return ChangedWords(len(cells), step_bytes, first, positions, _joined(changed, WORD))


def _as_changes(first: Array, cells: Sequence[Any]) -> list[StepChanges]:
    """For the steps after `first`, of which some are whole. Empty if too much has changed."""
    words, steps, found = first.copy(), [], 0
    for cell in cells:
        if type(cell) is StepChanges:
            put(words, *cell)
        steps.append(cell if type(cell) is StepChanges else _advance(words, cell))
        found += len(steps[-1].places)
        if not are_few(found, len(cells) * len(first)):
            return []
    return steps


def _joined(arrays: Sequence[Any], dtype: Any) -> Array:
    """`np.concatenate` would let go of the GIL for each, and then wait for the actor's thread."""
    return np.frombuffer(b"".join(arrays), dtype)


def without_changes(cells: Sequence[Any], step_bytes: int) -> Iterator[Any]:
    """The cells, with the bytes of its whole step in the place of each `StepChanges`."""
    whole, words = None, None
    for cell in cells:
        if type(cell) is StepChanges:
            words = _words_of(whole).copy() if words is None else words
            put(words, *cell)
            yield words.view(np.uint8)[:step_bytes].tobytes()
        else:
            whole, words = cell, None
            yield cell


def adjoining(cells: Sequence[Any]) -> memoryview | None:
    """The bytes of whole steps without a copy, if they are one run of one slab."""
    first, last = cells[0], cells[-1]
    if type(first) is not np.ndarray or type(last) is not np.ndarray or first.base is not last.base:
        return None
    slab: Any = first.base
    start, stop = (cell.ctypes.data - slab.ctypes.data for cell in (first, last))
    if stop - start != (len(cells) - 1) * first.nbytes:  # a refused step has left a hole
        return None
    return memoryview(slab).cast("B")[start : stop + first.nbytes]
