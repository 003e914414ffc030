"""Which of a CSV table's columns are numbers or booleans, and what their cells stand for.

A column has one type, so all its cells are looked at before any is read. A column that is mostly
numbers and still has to be text gets a warning, which names the cell at fault.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any

from collector.display import quoted
from collector.formats.spreadsheet import GROUPED_NUMBER, Sheet, SheetRow

# How R, pandas, spreadsheets, databases and Python write a value that is not there.
_ABSENT = frozenset(["", "na", "n/a", "#n/a", "<na>", "null", "none", "nan"])
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*)")  # so 007 stays text
_DECIMAL = re.compile(
    r"[+-]?(((0|[1-9][0-9]{0,17})([.,][0-9]+)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?|inf)", re.IGNORECASE
)


class _CellKind(Enum):
    INTEGER = auto()
    DECIMAL = auto()
    FLAG = auto()
    TEXT = auto()


def is_absent(text: str) -> bool:
    """Whether it means "no value" among numbers. Among text, NA may be Namibia."""
    return text.strip().lower() in _ABSENT


def typed_columns(sheet: Sheet, names: Sequence[str], time: str) -> list["CsvColumn"]:
    def samples() -> Iterator[SheetRow]:  # and not a row of units or totals
        return (row for row in sheet if row.number(time) is not None)

    # "1,2" in a label is a number only where the times have decimal commas too.
    commas = sheet.is_decimal_mark(",", time)
    points = not commas and any("." in row[time] for row in samples())
    marks = {name: _ThousandsMark(points) for name in names}
    for row in samples():
        for name, mark in marks.items():
            mark.see(_normal(row[name]))
    columns = [CsvColumn(name, commas, mark.found) for name, mark in marks.items()]
    for row in samples():
        for column in columns:
            column.see(row)
    return columns


def _normal(text: str) -> str:
    """With the plain minus sign, space and apostrophe in place of a typesetter's."""
    if text.isascii():
        return text
    text = unicodedata.normalize("NFKC", text) if any(map(str.isspace, text)) else text
    return text.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


class _ThousandsMark:
    """Finds the mark between a column's groups of digits, if its cells leave no doubt."""

    def __init__(self, decimal_points: bool) -> None:
        self._never_decimal = "' ," if decimal_points else "' "  # as the table's times show
        self._certain = self._likely = ""
        self._has_plain_number = False

    def see(self, text: str) -> None:
        if not (grouped := GROUPED_NUMBER.fullmatch(text)):
            self._has_plain_number = self._has_plain_number or bool(_DECIMAL.fullmatch(text))
        elif grouped["decimals"]:
            self._certain = grouped["mark"]
        elif grouped["more"] or grouped["mark"] in self._never_decimal:
            self._likely = grouped["mark"]

    @property
    def found(self) -> str:
        """With no plain number beside it, 100,200,300 may be a list and 10.100.200.100 a host."""
        return self._certain or (self._likely if self._has_plain_number else "")


class CsvColumn:
    """One column of labels. It must `see` every sample's row before it can `read` any."""

    def __init__(self, name: str, decimal_commas: bool, thousands: str) -> None:
        self.name = name
        self._decimal_commas = decimal_commas
        self._thousands = thousands
        self._kinds: Counter[_CellKind] = Counter()
        self._has_nan = False
        self._like_numbers = 0  # text such as 1,250, which a reader may well take for a number
        self._first_text: SheetRow | None = None

    def see(self, row: SheetRow) -> None:
        text = _normal(row[self.name])
        if is_absent(text):
            self._has_nan |= text.lower() == "nan"
            return
        self._kinds[kind := self._kind_of(text)] += 1
        if kind is _CellKind.TEXT and not text.isdigit():  # codes such as 007 are meant as text
            self._first_text = self._first_text or row
            self._like_numbers += bool(GROUPED_NUMBER.fullmatch(text))

    def _kind_of(self, text: str) -> _CellKind:
        commas = self._decimal_commas
        if self._thousands and self._thousands in text:
            if not (
                (grouped := GROUPED_NUMBER.fullmatch(text)) and grouped["mark"] == self._thousands
            ):
                return _CellKind.TEXT
            text, commas = text.replace(self._thousands, ""), True
        if _INTEGER.fullmatch(text):
            fits = len(text) <= 20 and -(1 << 63) <= int(text) < 1 << 63
            return _CellKind.INTEGER if fits else _CellKind.TEXT
        if _DECIMAL.fullmatch(text) and (commas or self._thousands == "." or "," not in text):
            return _CellKind.DECIMAL
        return _CellKind.FLAG if text.lower() in ("true", "false") else _CellKind.TEXT

    @cached_property
    def _kind(self) -> _CellKind:
        kinds = set(self._kinds)
        if kinds == {_CellKind.INTEGER, _CellKind.DECIMAL}:
            return _CellKind.DECIMAL
        if self._has_nan and kinds <= {_CellKind.INTEGER}:
            return _CellKind.DECIMAL
        return kinds.pop() if len(kinds) == 1 else _CellKind.TEXT

    @property
    def warning(self) -> str | None:
        numbers = self._kinds[_CellKind.INTEGER] + self._kinds[_CellKind.DECIMAL]
        if not self._first_text or 2 * (numbers + self._like_numbers) < self._kinds.total():
            return None
        text = self._first_text[self.name]
        cause = "is not a number"
        if GROUPED_NUMBER.fullmatch(_normal(text)):
            cause = "is ambiguous: for numbers, save the table without thousands separators"
        return (
            f"{self._first_text.place}: column {quoted(self.name)} is read as text, because "
            f"{quoted(text)} {cause}"
        )

    def read(self, row: SheetRow) -> Any:
        if self._kind is _CellKind.TEXT:
            return unicodedata.normalize("NFC", row[self.name])
        text = _normal(row[self.name])
        if (kind := self._kind_of(text)) is _CellKind.TEXT:  # absent, or in a row of units
            return math.nan
        if kind is _CellKind.FLAG:
            return text.lower() == "true"
        digits = text.replace(self._thousands, "")
        if kind is self._kind is _CellKind.INTEGER:
            return int(digits)
        if self._thousands in (".", ",") or digits != text:
            return float(digits.replace(",", "."))
        return row.number(self.name)  # which refuses 12.000 where commas mark decimals
