"""The table of samples, from CSV, JSON Lines, Parquet or Arrow.

Every row has every label. An absent number is NaN and absent text is "", because torch's default
collate refuses None.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collector.display import quoted
from collector.errors import UsageError
from collector.formats.spreadsheet import Sheet, SheetRow, column_key, lines_of, read_table_text
from collector.limits import MAX_FIELDS
from collector.stages.frames.csv_labels import is_absent, typed_columns
from collector.stages.frames.vector_labels import LabelPath, VectorLabels

_BATCH_ROWS = 1024
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_Rows: TypeAlias = Iterator[tuple[int, dict[str, Any]]]  # numbered as the user sees them


@dataclass(frozen=True)
class SampleTable:
    """A table's column names, its rows, and what its user should know about them."""

    path: Path
    columns: list[str]
    rows: Callable[[], _Rows]
    warnings: list[str]
    time_type: type[np.floating[Any]] = np.float64

    def column(self, name: str) -> str:
        return _find(self.path, self.columns, name)


def open_table(path: Path, video_columns: Sequence[str], time_column: str) -> SampleTable:
    """The format is told by the content first, as extensions are often wrong."""
    with open(path, "rb") as file:
        start = file.read(8)
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return _arrow_table(path, start, time_column)
    text = read_table_text(path)
    if re.match(r"\s*\{", text) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_table(path, text, time_column)
    videos, time = [column_key(name) for name in video_columns], column_key(time_column)
    return _csv_table(Sheet(path, text, required=[*videos, time]), videos, time)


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


def _csv_table(sheet: Sheet, videos: Sequence[str], time: str) -> SampleTable:
    labels = typed_columns(sheet, [c for c in sheet.columns if c not in (*videos, time)], time)

    def rows() -> _Rows:
        for row in sheet:
            typed = {label.name: label.read(row) for label in labels} | {time: _time(row, time)}
            yield row.position, row.cells | typed

    return SampleTable(sheet.path, sheet.columns, rows, [c.warning for c in labels if c.warning])


def _time(row: SheetRow, column: str) -> float | str:
    number = row.number(column)
    return row[column] if number is None else number


def _json_table(path: Path, text: str, time_column: str) -> SampleTable:
    blanks: dict[str, Any] = {}
    numeric: set[str] = set()
    first_text: dict[str, tuple[int, str]] = {}  # other than a word for an absent value
    vectors = VectorLabels({})
    for number, values in _json_rows(path, text):
        for column, value in values.items():
            blanks.setdefault(column, None)
            if isinstance(value, int | float):
                numeric.add(column)
            elif isinstance(value, str):
                blanks[column] = ""
                if not is_absent(value):
                    first_text.setdefault(column, (number, value))
        if len(blanks) > MAX_FIELDS:
            raise UsageError(f"{path}, row {number}: there are over {MAX_FIELDS} columns")
        vectors.see(values)
    if not blanks:
        raise UsageError(f"{path} is empty")
    numbers = numeric - first_text.keys()
    blanks |= dict.fromkeys(numbers, math.nan)

    def rows() -> _Rows:
        for number, values in _json_rows(path, text):
            present = {c: v for c, v in values.items() if not (c in numbers and isinstance(v, str))}
            yield number, vectors.convert(_filled(present, blanks))

    mixed = [
        f"{path}, row {number}: column {quoted(column)} has the text {quoted(value)} among "
        "numbers, which a loader cannot stack"
        for column, (number, value) in first_text.items()
        if column in numeric and column_key(column) != column_key(time_column)
    ]
    return SampleTable(path, list(blanks), rows, mixed + vectors.warnings)


def _json_rows(path: Path, text: str) -> _Rows:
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
        schema, _ = _arrow_batches(path, start)
    if len(set(schema.names)) < len(schema.names):
        raise UsageError(f"{path} has two columns of one name: {quoted(schema.names)}")
    blanks = {field.name: _arrow_blank(field.type) for field in schema}
    time_type = schema.field(_find(path, schema.names, time_column)).type
    narrow: dict[Any, Any] = {pa.float16(): np.float16, pa.float32(): np.float32}

    vectors = VectorLabels(dict(_list_dtypes(schema, ())))
    if nested := [name for name, blank in blanks.items() if blank is None]:
        for values in _arrow_rows(path, start, nested):
            vectors.see(values)

    def rows() -> _Rows:
        for number, values in enumerate(_arrow_rows(path, start, schema.names), 1):
            yield number, vectors.convert(_filled(values, blanks))

    return SampleTable(
        path, schema.names, rows, vectors.warnings, narrow.get(time_type, np.float64)
    )


def _arrow_rows(path: Path, start: bytes, names: list[str]) -> Iterator[dict[str, Any]]:
    with _reading(path):
        for batch in _arrow_batches(path, start)[1]:
            batch.validate(full=True)
            for first in range(0, len(batch), _BATCH_ROWS):
                columns = map(_python_values, batch.select(names).slice(first, _BATCH_ROWS).columns)
                for values in zip(*columns, strict=True):
                    yield dict(zip(names, values, strict=True))


def _list_dtypes(fields: Any, path: LabelPath) -> Iterator[tuple[LabelPath, np.dtype[Any]]]:
    """The type of the numbers in each field, which Python's own lists do not keep."""
    for field in fields:
        kind = getattr(field.type, "storage_type", field.type)
        if pa.types.is_struct(kind):
            yield from _list_dtypes(kind, (*path, field.name))
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        if _is_number(kind):
            yield (*path, field.name), pa.array([], kind).to_numpy(zero_copy_only=False).dtype


def _is_number(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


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
    if isinstance(kind, pa.BaseExtensionType):
        return _arrow_blank(kind.storage_type)
    if _is_number(kind):
        return math.nan
    return None if pa.types.is_nested(kind) else ""
