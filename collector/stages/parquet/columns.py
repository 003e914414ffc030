"""The columns of an export, each with one type that holds its field's values in every episode.

A field's path here starts with its section: `steps`, `final` or `annotations`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from collector.display import quoted
from collector.errors import UsageError
from collector.formats.arrow import elements
from collector.formats.rows import FileField, column_names
from collector.trajectory import Array, Column, FieldPath, Ragged, Trajectory, flatten
from collector.trajectory.dtypes import UINT8, DType, common_dtype, holds, is_wide_integer
from collector.trajectory.mixed import has_values, is_empty, is_json
from collector.trajectory.name_choice import NameChoice
from collector.trajectory.ragged import as_column

MAX_COLUMNS = 16_384
_SECTIONS = ("steps", "final", "annotations")
_RESERVED = ("annotations", "episode_reward", "last_policy_version")  # beside a sink's own columns
_FLOAT64 = np.dtype(np.float64)
_IN_NO_FLOAT = 2**53 + 1

Leaves = dict[FieldPath, Any]
CellForm = Literal["number", "list", "image", "text", "bytes", "json"]


def leaves_of(window: Trajectory, excluded: NameChoice) -> tuple[Leaves, Leaves]:
    """The fields of its steps. And, if it is an ending, the others, as columns of one step."""
    steps = {("steps", *p): leaf for p, leaf in flatten(window.steps).items() if p not in excluded}
    if not window.last:
        return steps, {}
    ending = flatten({"final": window.final, "annotations": window.annotations})
    return steps, {p: as_column(value, p) for p, value in ending.items() if p not in excluded}


@dataclass(frozen=True)
class ExportColumn:
    """How a field is written. An array of two dimensions or more is flat, beside its shape."""

    name: str
    form: CellForm
    dtype: DType = UINT8
    has_shape: bool = False
    is_mixed: bool = False  # it is JSON only because its values have no other type in common

    def arrays(self, column: Column) -> dict[str, pa.Array]:
        """By name. They are copies, or a few steps would keep their whole batch in memory."""
        cells = Ragged.of(column)
        present = cells.present
        if self.form != "json" and is_empty(cells):  # it may be of any type, or JSON's `[]`
            shapes = 0 * cells.shapes if is_json(cells) else cells.shapes
            cells = Ragged("array", np.zeros(0, self.dtype), shapes, present)
        arrays = {self.name: self._cells(cells.values.astype(self.dtype), cells.offsets, present)}
        if self.has_shape:
            starts = elements.offsets(present * cells.shapes.shape[1])
            sizes = elements.to_arrow(cells.shapes[present].ravel())
            arrays[f"{self.name}:shape"] = elements.lists(starts, sizes, present)
        return arrays

    def _cells(self, values: Array, starts: Array, present: Array) -> pa.Array:
        if self.form == "list":
            return elements.lists(starts, elements.to_arrow(values), present)
        if self.form == "number":
            spread = np.zeros(len(present), self.dtype)
            spread[present] = values
            return elements.to_arrow(spread, present)
        # Parquet widens each uint8 of a list to four bytes and two levels, so an image is a blob.
        type_ = pa.large_binary() if self.form in ("image", "bytes") else pa.large_string()
        buffers = [elements.bitmap(present), pa.py_buffer(starts), pa.py_buffer(values)]
        return pa.Array.from_buffers(type_, len(present), buffers)

    @property
    def fields(self) -> list[pa.Field]:
        return [pa.field(name, a.type) for name, a in self.arrays(Ragged.absent(0)).items()]


class _ValuesSeen:
    """As much as the choice of a column's type needs to know of one field's values."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._ranks: set[int] = set()
        self._samples: dict[DType, set[int]] = {}  # a type that holds these holds every value
        self._are_single = True  # each array has exactly one element
        self._empty_dtype: DType | None = None
        self._empty_ranks: set[int] = set()

    def add(self, column: Column) -> None:
        if is_empty(column):  # such values decide nothing, unless there are no others
            self._are_single = False
            self._kinds.add("empty")
            if not is_json(column):
                self._empty_dtype = column.dtype
                self._empty_ranks.add(Ragged.of(column).shapes.shape[1])
        elif not isinstance(column, Ragged):
            self._add_arrays(column, np.array([column.shape[1:]]))
        elif column.kind == "array":
            self._add_arrays(column.values, column.shapes[column.present])
        else:
            self._kinds.add(column.kind)

    def _add_arrays(self, values: Any, shapes: Array) -> None:
        self._kinds.add("array")
        self._ranks.add(shapes.shape[1])
        self._are_single = self._are_single and bool((shapes == 1).all())
        samples = self._samples.setdefault(values.dtype, set())
        if values.dtype.kind == "i" or is_wide_integer(values.dtype):
            samples |= {int(values.min()), int(values.max())}
            samples.intersection_update((min(samples), max(samples), _IN_NO_FLOAT))
            if not holds(_FLOAT64, values):
                samples.add(_IN_NO_FLOAT)

    def _dtype(self) -> DType | None:
        samples = [np.array(list(each), dtype) for dtype, each in self._samples.items()]
        return common_dtype(samples) if samples else self._empty_dtype

    def column(self, name: str) -> ExportColumn:
        if self._kinds in ({"text"}, {"bytes"}):
            return ExportColumn(name, "text" if "text" in self._kinds else "bytes")
        if not self._kinds <= {"array", "empty"} or (dtype := self._dtype()) is None:
            is_mixed = "json" not in self._kinds and self._kinds != {"empty"}
            return ExportColumn(name, "json", is_mixed=is_mixed)
        if 0 in self._ranks and self._are_single:
            return ExportColumn(name, "number", dtype)
        ranks = self._ranks or self._empty_ranks
        form: CellForm = "image" if dtype == UINT8 and min(ranks) >= 2 else "list"
        return ExportColumn(name, form, dtype, has_shape=max(ranks) >= 2)


class ColumnFinder:
    """Call `add` with the fields of every window. `columns` then says which columns hold them."""

    def __init__(self) -> None:
        self._seen: dict[FieldPath, _ValuesSeen] = {}

    def add(self, leaves: Leaves) -> None:
        for path, leaf in leaves.items():
            if has_values(leaf) and len(leaf):
                (self._seen.get(path) or self._new(path)).add(leaf)

    def _new(self, path: FieldPath) -> _ValuesSeen:
        if len(self._seen) == MAX_COLUMNS:
            raise UsageError(
                f"these episodes have over {MAX_COLUMNS:,} different fields, such as "
                f"{quoted(_names([path])[0])}: leave some out with --exclude"
            )
        return self._seen.setdefault(path, _ValuesSeen())

    def columns(self) -> dict[FieldPath, ExportColumn]:
        """A JSON column also holds the fields that other episodes nest under its name."""
        as_json = {path for path, seen in self._seen.items() if seen.column("").form == "json"}
        paths = [p for p in self._seen if as_json.isdisjoint(p[:n] for n in range(len(p)))]
        paths.sort(key=lambda path: _SECTIONS.index(str(path[0])))
        pairs = zip(paths, _names(paths), strict=True)
        return {path: self._seen[path].column(name) for path, name in pairs}


def _names(paths: Sequence[FieldPath]) -> Sequence[str]:
    """Those that the fields have in a sink's files."""
    return column_names(tuple(FileField(str(p[0]), p[1:], "", 0) for p in paths), _RESERVED)
