"""The table of samples, from CSV, JSON Lines, Parquet or Arrow.

Every row has every label. An absent number is NaN and absent text is "", because torch's default
collate refuses None.
"""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collector.display import quoted
from collector.errors import UsageError
from collector.formats.spreadsheet import Sheet, SheetRow, column_key, lines_of, read_table_text
from collector.limits import MAX_FIELDS

_BATCH_ROWS = 1024
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")  # so 007 stays text
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,17})([.,][0-9]+)?(e[+-]?[0-9]{1,3})?|nan|-?inf", re.I)


@dataclass(frozen=True)
class SampleTable:
    """A table's column names, and its rows, which can be read once."""

    path: Path
    columns: list[str]
    rows: Iterator[tuple[int, dict[str, Any]]]  # a row's number as its user sees it, and its values
    time_type: type[np.floating[Any]] = np.float64

    def column(self, name: str) -> str:
        return _find(self.path, self.columns, name)


def open_table(path: Path, video_column: str, time_column: str) -> SampleTable:
    """The format is told by the content first, as extensions are often wrong."""
    with open(path, "rb") as file:
        start = file.read(8)
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return _arrow_table(path, start, time_column)
    text = read_table_text(path)
    if re.match(r"\s*\{", text) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_table(path, text)
    video, time = column_key(video_column), column_key(time_column)
    return _csv_table(Sheet(path, text, required=[video, time]), video, time)


def seconds(value: Any) -> float | None:
    """A cell of the time column: NaN if it is empty, and None if it is not a number."""
    if value is None or value == "":
        return math.nan
    with suppress(TypeError, ValueError, OverflowError):
        return None if isinstance(value, bool) else float(value)
    return None


def _find(path: Path, columns: list[str], name: str) -> str:
    alike = [column for column in columns if column_key(column) == column_key(name)]
    if name in alike:
        return name
    if len(alike) == 1:
        return alike[0]
    problem = "more than one column" if alike else "no column"
    raise UsageError(f"{path} has {problem} {quoted(name)}; it has {quoted(columns)}")


def _filled(values: dict[str, Any], blanks: dict[str, Any]) -> dict[str, Any]:
    return {
        column: blank if (value := values.get(column)) is None else value
        for column, blank in blanks.items()
    }


def _csv_table(sheet: Sheet, video: str, time: str) -> SampleTable:
    # "1,2" in a label is a number only where the times have decimal commas too.
    commas = sheet.is_decimal_mark(",", time)
    readers: dict[str, set[Callable[[SheetRow, str], Any]]] = {
        name: set() for name in sheet.columns
    }
    for row in sheet:
        if row.number(time) is None:  # no sample, such as a row of units or totals
            continue
        for column, text in row.cells.items():
            if text and _text not in readers[column]:
                readers[column].add(_reader_for(text, commas))
    reader = {column: _widest(seen) for column, seen in readers.items()}
    reader |= {video: SheetRow.__getitem__, time: _time}
    rows = ((row.position, {c: read(row, c) for c, read in reader.items()}) for row in sheet)
    return SampleTable(sheet.path, sheet.columns, rows)


def _with_ascii_minus(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-")


def _reader_for(text: str, commas: bool) -> Callable[[SheetRow, str], Any]:
    text = _with_ascii_minus(text)
    if _INTEGER.fullmatch(text):
        return _integer if len(text) <= 20 and -(1 << 63) <= int(text) < 1 << 63 else _text
    if _DECIMAL.fullmatch(text) and (commas or "," not in text):
        return _decimal
    return _flag if text.lower() in ("true", "false") else _text


def _widest(readers: set[Callable[[SheetRow, str], Any]]) -> Callable[[SheetRow, str], Any]:
    if readers == {_integer, _decimal}:
        return _decimal
    return next(iter(readers)) if len(readers) == 1 else _text


def _text(row: SheetRow, column: str) -> str:
    return unicodedata.normalize("NFC", row[column])


def _integer(row: SheetRow, column: str) -> float:
    text = _with_ascii_minus(row[column])
    return int(text) if _reader_for(text, False) is _integer else math.nan


def _decimal(row: SheetRow, column: str) -> float:
    number = row.number(column)
    return math.nan if number is None else number


def _flag(row: SheetRow, column: str) -> float:
    return row[column].lower() == "true" if row[column] else math.nan


def _time(row: SheetRow, column: str) -> float | str:
    number = row.number(column)
    return row[column] if number is None else number


def _json_table(path: Path, text: str) -> SampleTable:
    blanks: dict[str, Any] = {}
    for number, values in _json_rows(path, text):
        for column, value in values.items():
            if isinstance(value, str):
                blanks[column] = ""
            elif blanks.get(column) is None:
                blanks[column] = math.nan if isinstance(value, int | float) else None
        if len(blanks) > MAX_FIELDS:
            raise UsageError(f"{path}, row {number}: there are over {MAX_FIELDS} columns")
    if not blanks:
        raise UsageError(f"{path} is empty")
    rows = ((number, _filled(values, blanks)) for number, values in _json_rows(path, text))
    return SampleTable(path, list(blanks), rows)


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines_of(text, path), 1):
        if line.isspace():
            continue
        try:
            values = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, row {number} is not a line of JSON: {error}") from None
        if not isinstance(values, dict):
            raise UsageError(f"{path}, row {number} is not a JSON object")
        yield number, values


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} cannot be read as a table: {error}") from None


def _arrow_table(path: Path, start: bytes, time_column: str) -> SampleTable:
    with _reading(path):
        schema, batches = _arrow_batches(path, start)
    if len(set(schema.names)) < len(schema.names):
        raise UsageError(f"{path} has two columns of one name: {quoted(schema.names)}")
    blanks = {field.name: _arrow_blank(field.type) for field in schema}
    time_type = schema.field(_find(path, schema.names, time_column)).type
    narrow: dict[Any, Any] = {pa.float16(): np.float16, pa.float32(): np.float32}

    def rows() -> Iterator[dict[str, Any]]:
        with _reading(path):
            for batch in batches:
                batch.validate(full=True)
                for first in range(0, len(batch), _BATCH_ROWS):
                    columns = map(_python_values, batch.slice(first, _BATCH_ROWS).columns)
                    for values in zip(*columns, strict=True):
                        yield _filled(dict(zip(blanks, values, strict=True)), blanks)

    return SampleTable(path, schema.names, enumerate(rows(), 1), narrow.get(time_type, np.float64))


def _python_values(column: Any) -> list[Any]:
    """A duration becomes seconds. Python's own types cannot hold the nanoseconds of pandas."""
    if pa.types.is_duration(column.type):
        per_second = _TICKS_PER_SECOND[column.type.unit]
        ticks = column.view(pa.int64()).to_pylist()
        return [math.nan if count is None else count / per_second for count in ticks]
    in_nanoseconds = getattr(column.type, "unit", None) == "ns"
    values: list[Any] = (column.cast(pa.string()) if in_nanoseconds else column).to_pylist()
    return values


def _arrow_batches(path: Path, start: bytes) -> tuple[Any, Iterator[Any]]:
    file = pa.memory_map(str(path))
    if start.startswith(b"PAR1"):
        parquet = pq.ParquetFile(file, pre_buffer=False)
        return parquet.schema_arrow, parquet.iter_batches(_BATCH_ROWS, use_threads=False)
    if start.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file)
    return stream.schema, iter(stream)


def _arrow_blank(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return _arrow_blank(kind.value_type)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return math.nan
    return None if pa.types.is_nested(kind) else ""
