"""The values that travel with a sample: storing them, choosing by them, and counting them."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np

from collector.storage.filesystem import Buffer

# With more different values than these, a column is summarised by its range.
MAX_CLASSES = 100
MAX_FRACTIONS = 10
_ARRAY = 1  # our msgpack extension: [dtype, shape, bytes]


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


class Filter:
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


class Distribution:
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
