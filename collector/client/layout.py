"""The fields of an episode that is recorded by step, and their places in its rows.

Making a step's row is the actor's only work: `cells.py` checks and copies each value. `columns.py`
turns rows into columns, on another thread.

A `RowLayout` never changes. A step that needs another gets a new one, so a refused step leaves no
trace, and the rows that have left keep the layout that they left with. A place keeps its meaning in
every later layout, so earlier rows are never rewritten.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from collector.client.cells import NeedsJson, admit_value, extremes, string_field
from collector.client.columns import (
    NONE,
    Row,
    RowBlank,
    RowField,
    cells_of,
    stored_column,
    uniform_column,
)
from collector.client.values import leaves
from collector.errors import InvalidValue
from collector.limits import MAX_FIELDS, MAX_RAW_BYTES
from collector.trajectory import FieldPath, Ragged
from collector.trajectory.dtypes import is_wide_integer
from collector.trajectory.tree import NAMES, TupleNames, blank_kind, blank_of, branches, clashes
from collector.trajectory.values import invalid

_NO_NAMES = blank_kind(TupleNames())


@dataclass(frozen=True)
class RowLayout:
    """The fields that an episode has had so far, each with its place in a row."""

    fields: dict[FieldPath, RowField] = field(default_factory=dict)
    blanks: dict[FieldPath, RowBlank] = field(default_factory=dict)
    width: int = 0  # of a row
    json_paths: frozenset[FieldPath] = frozenset()  # a dict or tuple there is one value

    def admit(self, step: Mapping[str, Any], rows: Sequence[Row]) -> tuple["RowLayout", Row, int]:
        """The layout that holds `step` after `rows`, its row, and its bytes."""
        layout = self
        while True:
            try:
                return layout._admit(step, rows)
            except NeedsJson as change:
                layout = layout._with_json(change.path)

    def _admit(self, step: Mapping[str, Any], rows: Sequence[Row]) -> tuple["RowLayout", Row, int]:
        row: list[Any] = [None] * self.width
        size = present = 0
        changed: dict[FieldPath, RowField] = {}
        blanks: dict[FieldPath, RowBlank] = {}
        for path, value in leaves(step, (), self.json_paths):
            known = self.fields.get(path)
            if value is None or (isinstance(value, dict | tuple) and path not in self.json_paths):
                self._note_blank(path, value, known, row, blanks)
                continue
            current, cell, cell_size = admit_value(path, value, known, len(row), rows)
            if current.place < len(row):
                row[current.place] = cell
            else:
                row.append(cell)
            size += cell_size
            present += 1
            if current is not known:
                changed[path] = current
        if size > MAX_RAW_BYTES:
            raise InvalidValue(f"one step takes {size} bytes; the limit is {MAX_RAW_BYTES}")
        layout = self._with(changed, blanks, len(row)) if changed or blanks else self
        size += 16 * (len(layout.fields) - present)  # absence takes room on the wire too
        return layout, tuple(row), size

    def _note_blank(
        self,
        path: FieldPath,
        value: Any,
        known: RowField | None,
        row: list[Any],
        changed: dict[FieldPath, RowBlank],
    ) -> None:
        """The row notes it too, in case that the dict or tuple around it turns into JSON."""
        if known and value is not None:
            raise NeedsJson(path)
        if known and len(path) == 1:
            return
        kind = NONE if value is None else blank_kind(value)
        if (blank := self.blanks.get(path)) is None:
            changed[path] = RowBlank(path, len(row), kind)
            row.append(kind)
            return
        row[blank.place] = blank.kind if kind == blank.kind else kind  # the first is shared
        if blank.kind == NONE != kind:
            changed[path] = blank._replace(kind=kind)
        elif path[-1] == NAMES and blank.kind not in (kind, _NO_NAMES):
            changed[path] = blank._replace(kind=_NO_NAMES)

    def _with(
        self, changed: dict[FieldPath, RowField], blanks: dict[FieldPath, RowBlank], width: int
    ) -> "RowLayout":
        for path in changed:
            if path in self.blanks and self.blanks[path].kind != NONE:
                raise NeedsJson(path)
        fields = self.fields | changed
        json_paths = frozenset(path for path, item in fields.items() if item.kind == "json")
        layout = RowLayout(fields, self.blanks | blanks, width, json_paths)
        if self.width and (found := clashes(fields, layout.blanks)):
            raise NeedsJson(found[0])
        if len(layout.paths()) > MAX_FIELDS:
            raise invalid(
                next(reversed(changed or blanks)), f"is past the limit of {MAX_FIELDS} fields"
            )
        return layout

    def _with_json(self, path: FieldPath) -> "RowLayout":
        """The layout in which all at this path, and below it, is one JSON field."""
        items: list[RowField | RowBlank] = [*self.blanks.values(), *self.fields.values()]
        former = [item for item in items if item.path[: len(path)] == path]
        if any(isinstance(item, RowField) and item.has_arrays for item in former):
            raise invalid(path, "held arrays on an earlier step, and has another form here")
        new = string_field(path, self.width, "json")._replace(former=tuple(former))
        gone = {item.path for item in former}
        fields = {path if p in gone else p: new if p in gone else f for p, f in self.fields.items()}
        blanks = {p: blank for p, blank in self.blanks.items() if p not in gone}
        return RowLayout(
            fields | {path: new}, blanks, self.width + 1, self.json_paths - gone | {path}
        )

    def paths(self) -> Mapping[FieldPath, RowField | RowBlank]:
        """The fields, and the blanks that no field has filled."""
        if not self.blanks:
            return self.fields
        above = branches([*self.fields, *self.blanks])
        items: dict[FieldPath, RowField | RowBlank] = {**self.blanks, **self.fields}
        return {path: item for path, item in items.items() if path not in above}

    def step_bytes(self) -> int:
        """The size of a step that has each field in its first shape."""
        return sum(prod(f.first_shape) * f.dtype.itemsize for f in self.fields.values())

    def after(self, rows: Sequence[Row]) -> "RowLayout":
        """The layout for the next part, which must not take a dtype that `rows` would not fit."""
        noted = {
            path: item._replace(extremes=extremes(item, rows))
            for path, item in self.fields.items()
            if is_wide_integer(item.dtype)
        }
        return replace(self, fields=self.fields | noted) if noted else self

    def columns(self, rows: Sequence[Row], *, uniform: bool = False) -> dict[FieldPath, Any]:
        """`uniform` promises that every row has every field, with the same types and shapes."""
        if uniform:
            by_field = zip(self.fields.values(), zip(*rows, strict=True), strict=True)
            return {item.path: uniform_column(item, cells) for item, cells in by_field}
        built: dict[FieldPath, Any] = {}
        for path, leaf in self.paths().items():
            if isinstance(leaf, RowField):
                built[path] = stored_column(leaf, cells_of(leaf, rows))
            else:
                built[path] = Ragged.absent(len(rows)) if leaf.kind == NONE else blank_of(leaf.kind)
        return built
