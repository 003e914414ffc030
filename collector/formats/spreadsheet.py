"""CSV tables as people and spreadsheets save them, read one row at a time.

    sheet = Sheet(path, read_table_text(path), required=["video", "time"])
    for row in sheet:
        row["video"], row.number("time"), row.place

The header is the first line that holds every required column. That finds the separator too, and
skips titles, export notes and `sep=` lines. What could be read in two ways is a `UsageError`
that names the row, never a guess.
"""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from collector.display import quoted
from collector.errors import UsageError
from collector.limits import MIB
from collector.storage.text import decode_text

MAX_LINE_CHARS = 256 * MIB  # a cell may hold a whole image as a JSON array
MAX_HEADER_LINE = 100

_SEPARATORS = ",;\t|"
_WORKBOOK_MAGICS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # .xlsx or .ods, and .xls
_LINE_END = re.compile(r"\r\n?|\n")
_PLAIN = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
# Digits in groups of three, such as 1,234,567.8. `mark` stands between the groups.
GROUPED_NUMBER = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[.,' ])\d{3}(?P<more>(\1\d{3})*)(?P<decimals>(?!\1)[.,]\d+)?"
)


def read_table_text(path: Path) -> str:
    """The whole text of a table, as only its last byte may settle its encoding."""
    data = path.read_bytes()
    if data.startswith(_WORKBOOK_MAGICS):
        raise UsageError(f"{path} is a workbook or an archive: save the table as CSV")
    return decode_text(data, path)


def lines_of(text: str, path: Path) -> Iterator[str]:
    """Each line with its line end. Unlike `io.StringIO`, this makes no copy of the whole text."""
    start = 0
    ends = chain((line_end.end() for line_end in _LINE_END.finditer(text)), [len(text)])
    for number, end in enumerate(ends, 1):
        if end - start > MAX_LINE_CHARS:
            raise UsageError(f"{path}, line {number} is over {MAX_LINE_CHARS:,} characters")
        if end > start:
            yield text[start:end]
        start = end


def column_key(name: str) -> str:
    """A column's name without the case and spacing that spreadsheets and people vary."""
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


@dataclass(frozen=True, slots=True)
class SheetRow:
    """The cells of one row by `column_key`, without the spaces around them."""

    sheet: "Sheet"
    position: int  # as a spreadsheet numbers it: from 1, counting titles and blank rows
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    @property
    def place(self) -> str:
        """The start of an error message about this row."""
        return f"{self.sheet.path}, row {self.position}"

    def number(self, column: str) -> float | None:
        """The cell's value, with a decimal point or comma. None if it is empty or not a number."""
        text = unicodedata.normalize("NFKC", self[column]).replace("\N{MINUS SIGN}", "-")
        grouped = GROUPED_NUMBER.fullmatch(text)
        if _PLAIN.fullmatch(text):
            if grouped and not self.sheet.is_decimal_mark(grouped["mark"], column):
                raise UsageError(
                    f"{self.place}: {quoted(text)} in column {quoted(column)} is ambiguous, as "
                    f"{grouped['mark']!r} may mark decimals or thousands: save the table with "
                    "decimal points and no thousands separators"
                )
        elif grouped:
            text = text.replace(grouped["mark"], "")
        else:
            return None
        return float(text.replace(",", "."))


class Sheet:
    """A table with named columns. Each iteration parses the text again, and skips blank rows."""

    def __init__(self, path: Path, text: str, *, required: Iterable[str]) -> None:
        # The limit belongs to the process, and is 131,072 characters unless someone raised it.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
        self.path = path
        self._text = text
        self._required = [column_key(name) for name in required]
        self._header_line, self._separator, self._header = self._find_header(self._required)
        self._marks: dict[tuple[str, ...], set[str]] = {}
        self.columns = [name for name in self._header if name]  # not a data frame's unnamed index
        if len(set(self.columns)) < len(self.columns):
            twice = next(name for name in self.columns if self.columns.count(name) > 1)
            raise UsageError(f"{path} has two columns named {quoted(twice)}: rename one")

    def __iter__(self) -> Iterator[SheetRow]:
        position = self._header_line
        body = islice(lines_of(self._text, self.path), self._header_line, None)
        try:
            for cells in csv.reader(
                body, delimiter=self._separator, skipinitialspace=True, strict=True
            ):
                position += 1
                cells = [cell.strip() for cell in cells]
                if any(cells) and cells != ["```"]:
                    yield self._row(position, cells)
        except csv.Error as error:
            raise UsageError(
                f"{self.path}, row {position + 1}: a quote is misplaced or not closed ({error})"
            ) from None

    def is_decimal_mark(self, mark: str, column: str) -> bool:
        """Whether the mark in a number such as 1,234 or 1.234 surely starts its decimals."""
        if mark == "." and self._separator == ",":
            return True
        # A column of whole numbers such as 12.000 shows no decimal mark, so ask the required ones.
        marks = self._decimal_marks([column]) or self._decimal_marks(self._required)
        if marks:
            return marks == {mark}
        return mark == "." or self._separator == ";"  # which is used where commas mark decimals

    def _decimal_marks(self, columns: Sequence[str]) -> set[str]:
        """The marks in those numbers of these columns that can be read in only one way."""
        key = tuple(columns)
        if key not in self._marks:
            cells = (row[column] for row in self for column in columns)
            self._marks[key] = {
                mark
                for cell in cells
                if _PLAIN.fullmatch(cell) and not GROUPED_NUMBER.fullmatch(cell)
                for mark in ".,"
                if mark in cell
            }
        return self._marks[key]

    def _row(self, position: int, cells: list[str]) -> SheetRow:
        width = len(self._header)
        if any(cells[width:]):
            raise UsageError(
                f"{self.path}, row {position} has {len(cells)} cells under {width} columns: "
                f"quote any text or decimal number that holds {self._separator!r}"
            )
        cells += [""] * (width - len(cells))
        named = dict(zip(self._header, cells, strict=False))
        named.pop("", None)
        return SheetRow(self, position, named)

    def _find_header(self, required: Sequence[str]) -> tuple[int, str, list[str]]:
        nearest: list[str] = []

        def likeness(names: list[str]) -> tuple[int, int]:
            return len(set(required) & set(names)), len(names)

        for number, line in enumerate(islice(lines_of(self._text, self.path), MAX_HEADER_LINE), 1):
            readings = {separator: _names(line, separator) for separator in _SEPARATORS}
            separator, names = max(readings.items(), key=lambda item: likeness(item[1]))
            if set(required) <= set(names):
                return number, separator, names
            nearest = max(nearest, names, key=likeness)
        if not nearest:
            raise UsageError(f"{self.path} is empty")
        absent = " or ".join(quoted(name) for name in required if name not in nearest)
        raise UsageError(f"{self.path} has no column {absent}; it has {quoted(nearest)}")


def _names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    names = [column_key(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
