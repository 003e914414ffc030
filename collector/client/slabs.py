"""Copies of a field's large arrays, laid side by side, so that they already are its column.

Copying each into memory of its own, and joining those later, would move every byte twice.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collector.trajectory import Array


class Slabs:
    """One episode's, by a field's place in a row. `room` is the bytes to set aside at a time."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._free: dict[int, Array] = {}

    def keep(self, place: int, array: Array, step_bytes: int) -> Array:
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


def adjoining(cells: Sequence[Any]) -> memoryview | None:
    """The cells' bytes without a copy, if they are one run of one slab."""
    first, last = cells[0], cells[-1]
    if type(first) is not np.ndarray or type(last) is not np.ndarray or first.base is not last.base:
        return None
    slab: Any = first.base
    start, stop = (cell.ctypes.data - slab.ctypes.data for cell in (first, last))
    if stop - start != (len(cells) - 1) * first.nbytes:  # a refused step has left a hole
        return None
    return memoryview(slab).cast("B")[start : stop + first.nbytes]
