"""Lists of numbers in a table, as arrays.

torch's default collate stacks arrays, but turns a batch of lists into a list of tensors. An array
needs one shape and one dtype on every row, so all rows are looked at before any is converted.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from collector.display import quoted
from collector.limits import MAX_FIELDS
from collector.trajectory import Array

LabelPath: TypeAlias = tuple[str, ...]  # a column, and the keys of the records within it

_MAX_DEPTH = 32  # lists in records that are nested deeper stay lists


@dataclass
class _Seen:
    """The values under one path."""

    rows: int = 0
    shapes: set[tuple[int, ...]] = field(default_factory=set)  # two at most
    dtypes: set[np.dtype[Any]] = field(default_factory=set)
    has_gaps: bool = False  # a null among the numbers
    is_numeric: bool = True

    def add(self, value: Any) -> None:
        self.rows += 1
        if not isinstance(value, list) or not self.is_numeric:
            self.is_numeric = False
            return
        items = np.array(value, object)
        numbers = np.array([item for item in items.ravel() if isinstance(item, int | float)])
        gaps = sum(item is None for item in items.ravel())
        self.is_numeric = numbers.size + gaps == items.size and numbers.dtype != object
        self.has_gaps |= gaps > 0
        self.dtypes.add(numbers.dtype)
        if len(self.shapes) < 2:
            self.shapes.add(items.shape)


class VectorLabels:
    """It must `see` every row before it can `convert` any. `dtypes` are those the file states."""

    def __init__(self, dtypes: Mapping[LabelPath, np.dtype[Any]]) -> None:
        self._dtypes = dtypes
        self._seen: defaultdict[LabelPath, _Seen] = defaultdict(_Seen)
        self._rows = 0

    def see(self, values: dict[str, Any]) -> None:
        self._rows += 1
        for path, value in _leaves(values, ()):
            if len(self._seen) < MAX_FIELDS or path in self._seen:  # keys may be new on each row
                self._seen[path].add(value)

    @property
    def warnings(self) -> list[str]:
        return [
            f"{quoted('.'.join(path))} stays a list, which a loader cannot stack, because its "
            "length differs between rows: pad it to one length"
            for path, seen in self._seen.items()
            if seen.is_numeric and len(seen.shapes) > 1
        ]

    @cached_property
    def _blanks(self) -> dict[LabelPath, Array]:
        """For each label that can be an array, one of its shape and dtype."""
        blanks = {}
        for path, seen in self._seen.items():
            if seen.is_numeric and len(seen.shapes) == 1:
                dtype = self._dtypes[path] if path in self._dtypes else np.result_type(*seen.dtypes)
                if dtype.kind != "f" and (seen.has_gaps or seen.rows < self._rows):
                    dtype = np.dtype(np.float64)  # which can hold NaN
                (shape,) = seen.shapes
                blanks[path] = np.full(shape, math.nan if dtype.kind == "f" else 0, dtype)
        return blanks

    def convert(self, values: dict[str, Any]) -> dict[str, Any]:
        """Changes the row in place. An absent list, or a null in one, becomes NaN."""
        for (*parents, key), blank in self._blanks.items():
            record: Any = values
            for parent in parents:
                record = record.get(parent) if isinstance(record, dict) else None
            if isinstance(record, dict) and key in record:
                value = record[key]
                record[key] = np.array(value, blank.dtype) if isinstance(value, list) else blank
        return values


def _leaves(record: dict[str, Any], path: LabelPath) -> Iterator[tuple[LabelPath, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and len(path) < _MAX_DEPTH:
            yield from _leaves(value, (*path, key))
        elif value is not None:
            yield (*path, key), value
