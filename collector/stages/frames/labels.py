"""The values that travel with a sample: storing, filtering and counting them.

They are a table's other columns, or an episode's small fields. Every sample has the same labels,
each of one shape, so that a loader can stack them.
"""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import msgpack
import numpy as np

from collector.limits import KIB
from collector.storage.filesystem import Buffer
from collector.trajectory import Column, LossyImages, Ragged

# With more different values than these, a column is summarised by its range.
MAX_CLASSES = 100
MAX_FRACTIONS = 10
_ARRAY = 1  # our msgpack extension: [dtype, shape, bytes]

MAX_LABEL_BYTES = 4 * KIB  # on one step; a larger field is another image, not a label

_LabelForm: TypeAlias = tuple[int, ...] | str | None  # a step's shape, "text", or None if no label
_BLANKS: dict[_LabelForm, Any] = {(): math.nan, "text": ""}


def pack(labels: Mapping[str, Any], origin: Mapping[str, Any]) -> bytes:
    return msgpack.packb([labels, origin], default=_pack_other)


def unpack(record: Buffer) -> list[dict[str, Any]]:
    pair: list[dict[str, Any]] = msgpack.unpackb(record, ext_hook=_unpack_array)
    return pair


def _pack_other(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        parts = [value.dtype.str, value.shape, value.tobytes()]
        return msgpack.ExtType(_ARRAY, msgpack.packb(parts))
    return str(value)  # dates, decimals and integers past 64 bits


def _unpack_array(code: int, data: bytes) -> Any:
    dtype, shape, raw = msgpack.unpackb(data)
    return np.frombuffer(raw, dtype).reshape(shape).copy()  # torch wants it writable


def as_text(value: Any) -> str:
    """One spelling for equal values, whichever way a table stored them."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return unicodedata.normalize("NFC", str(value))


class WhereFilter:
    """`--where`: a sample passes if, in each named column, it has one of the values given."""

    def __init__(self, conditions: Iterable[tuple[str, str]]) -> None:
        self._texts: defaultdict[str, set[str]] = defaultdict(set)
        self._numbers: defaultdict[str, set[float]] = defaultdict(set)
        for column, text in conditions:
            self._texts[column].add(as_text(text))
            self._numbers[column].update(_numbers(text))

    def passes(self, values: Mapping[str, Any]) -> bool:
        return all(self._matches(column, values.get(column)) for column in self._texts)

    def _matches(self, column: str, value: Any) -> bool:
        if isinstance(value, int | float) and value in self._numbers[column]:
            return True
        return as_text(value) in self._texts[column]


def _numbers(text: str) -> list[float]:
    """The numbers that a typed value may stand for: 0.1 is also the float32 nearest to it."""
    if text.lower() in ("true", "false"):
        return [text.lower() == "true"]
    with suppress(ValueError):
        return [int(text)]
    with suppress(ValueError), np.errstate(over="ignore"):
        return [float(text), float(np.float32(text))]
    return []


class LabelCounts:
    """Counts of each column's plain values, in bounded memory."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._ranges: dict[str, tuple[float, float]] = {}
        self._fractional: set[str] = set()

    def add(self, labels: Mapping[str, Any]) -> None:
        for column, value in labels.items():
            if not isinstance(value, str | int | float):
                continue
            if len(counts := self._counts[column]) <= MAX_CLASSES:
                counts[as_text(value)[:200] or "(empty)"] += 1
            if not isinstance(value, str) and math.isfinite(value):
                low, high = self._ranges.get(column, (value, value))
                self._ranges[column] = min(low, value), max(high, value)
                if value % 1:
                    self._fractional.add(column)

    def report(self) -> dict[str, Any]:
        return {column: self._summary(column) for column in sorted(self._counts)}

    def _summary(self, column: str) -> Any:
        counts = self._counts[column]
        most = MAX_FRACTIONS if column in self._fractional else MAX_CLASSES
        if len(counts) <= most:
            return dict(counts.most_common())
        span = ", from {} to {}".format(*self._ranges[column]) if column in self._ranges else ""
        return f"over {most} different values{span}"


class StepLabels:
    """Finds the fields that can be labels: small ones, whose shape is the same in every part."""

    def __init__(self) -> None:
        self._forms: defaultdict[str, set[_LabelForm]] = defaultdict(set)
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
        """A sample's record without the fields left out, and with blanks for those it lacks."""
        values, origin = unpack(record)
        for name in self._parts_with:
            if not self._is_kept(name):
                values.pop(name, None)
            elif name not in values:
                values[name] = _BLANKS[next(iter(self._forms[name]))]
        return pack(values, origin)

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


def _form(column: Column) -> _LabelForm:
    if isinstance(column, LossyImages) or column.dtype.kind == "c" or column.dtype.itemsize > 8:
        return None
    if not isinstance(column, Ragged):
        return column.shape[1:] if column[:1].nbytes <= MAX_LABEL_BYTES else None
    if column.kind == "text":
        return "text"
    return None if column.shapes.shape[1] else ()
