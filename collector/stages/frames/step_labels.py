"""An episode's small fields as labels, alike on every sample so that a loader can stack them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from collector.limits import KIB
from collector.stages.frames import labels
from collector.trajectory import Column, Ragged

MAX_LABEL_BYTES = 4 * KIB  # on one step; a larger field is another image, not a label

_Form: TypeAlias = tuple[int, ...] | str | None  # a step's shape, "text", or None if no label
_BLANKS: dict[_Form, Any] = {(): math.nan, "text": ""}


class StepLabels:
    """Learns from each part which fields have one form throughout the source."""

    def __init__(self) -> None:
        self._forms: defaultdict[str, set[_Form]] = defaultdict(set)
        self._parts_with: Counter[str] = Counter()
        self._parts = 0

    def choose(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """Those of a part's columns that may be labels."""
        forms = {name: _form(column) for name, column in columns.items() if _has_values(column)}
        for name, form in forms.items():
            self._forms[name].add(form)
        chosen = {name: columns[name] for name, form in forms.items() if form is not None}
        self._parts_with.update(chosen.keys())
        self._parts += 1
        return chosen

    @property
    def left_out(self) -> list[str]:
        return sorted(name for name in self._forms if not self._is_kept(name))

    @property
    def uniform(self) -> bool:
        """Whether the records are right as they were first written."""
        return all(n == self._parts and self._is_kept(f) for f, n in self._parts_with.items())

    def conform(self, record: bytes) -> bytes:
        values, origin = labels.unpack(record)
        for name in self._parts_with:
            if not self._is_kept(name):
                values.pop(name, None)
            elif name not in values:
                values[name] = _BLANKS[next(iter(self._forms[name]))]
        return labels.pack(values, origin)

    def _is_kept(self, name: str) -> bool:
        form, *others = self._forms[name]
        return not others and (form in _BLANKS or self._parts_with[name] == self._parts)


def label_at(column: Column, step: int) -> Any:
    value = column[step]
    if value is None:
        return _BLANKS[_form(column)]
    if isinstance(value, str):
        return value
    if value.dtype.type.__module__ != "numpy":  # bfloat16 and its kin, which float32 holds exactly
        value = value.astype(np.float32)
    return value if value.ndim else value.item()


def _has_values(column: Column) -> bool:
    return not isinstance(column, Ragged) or bool(column.present.any())


def _form(column: Column) -> _Form:
    if column.dtype.kind == "c" or column.dtype.itemsize > 8:
        return None
    if not isinstance(column, Ragged):
        return column.shape[1:] if column[:1].nbytes <= MAX_LABEL_BYTES else None
    if column.kind == "text":
        return "text"
    return None if column.shapes.shape[1] else ()
