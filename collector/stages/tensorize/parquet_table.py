"""Reading one Parquet table in batches, part after part. Its parts may differ in their fields."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq

from collector.display import printable, quoted
from collector.errors import DamagedData, UsageError
from collector.limits import KIB
from collector.stages.tensorize.parquet_columns import ColumnPath, ParquetField, fields_of
from collector.stages.tensorize.parquet_folders import TableFiles, TablePart, check_complete

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_UNREADABLE = (pa.ArrowException, OSError, UnicodeDecodeError)


def column_name(path: ColumnPath) -> str:
    """Awkward gives no name to the column of an array that is not a record."""
    return ".".join(filter(None, path))


class _PartFile:
    def __init__(self, part: TablePart, partition: dict[str, pa.Scalar]) -> None:
        self.path = path = part.path
        try:
            with self._open() as file:
                schema, metadata = file.schema_arrow, file.metadata
            self.index = _index_columns(schema)
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            self.values_per_row = max(map(_values_per_row, groups), default=1)
        except _UNREADABLE as error:
            raise DamagedData(f"{path} is damaged or not Parquet: {reason(error)}") from error
        self.rows: int = metadata.num_rows
        # Polars keeps a partition's column in the file too.
        self._constants = {k: value for k, value in partition.items() if k not in schema.names}
        fields = [*fields_of(schema)]
        fields += [ParquetField((k,), (), v.type, range(0)) for k, v in self._constants.items()]
        self.fields = {field.path: field for field in fields if field.path[0] not in self.index}
        for name, times in Counter(field.path for field in fields).items():
            if times > 1:
                raise UsageError(f"{path} has {times} columns named {quoted(column_name(name))}")

    def _open(self) -> pq.ParquetFile:
        # Unbuffered, pyarrow holds a whole column chunk; with `pre_buffer`, all that it has read.
        return pq.ParquetFile(
            self.path, buffer_size=64 * KIB, pre_buffer=False, page_checksum_verification=True
        )

    def _read(
        self, paths: Sequence[ColumnPath], rows: int, threads: bool
    ) -> Iterator[pa.RecordBatch]:
        numbers = sorted({n for path in paths for n in self.fields[path].stored})
        seen = 0
        with self._open() as file:
            # pyarrow counts rows by the columns that it reads, so it needs one.
            columns = [file.schema.column(number).path for number in numbers or [0]]
            for batch in file.iter_batches(rows, columns=columns, use_threads=threads):
                if (seen := seen + len(batch)) > self.rows:
                    break
                for name, value in self._constants.items():
                    batch = batch.append_column(name, pa.repeat(value, len(batch)))
                yield batch
        if seen != self.rows:
            raise pa.ArrowInvalid(f"it does not have the {self.rows} rows that the footer counts")

    def batches(
        self, wanted: Sequence[ColumnPath], rows: int, threads: bool
    ) -> Iterator[pa.RecordBatch]:
        paths = [path for path in wanted if path in self.fields]
        try:
            yield from self._read(paths, rows, threads)
        except _UNREADABLE as error:
            # pyarrow's error does not say which column it was reading.
            damaged = next((path for path in paths if not self._is_readable(path, rows)), None)
            column = "" if damaged is None else f": column {quoted(column_name(damaged))}"
            raise DamagedData(f"{self.path}{column} is damaged: {reason(error)}") from error

    def _is_readable(self, path: ColumnPath, rows: int) -> bool:
        try:
            for _ in self._read([path], rows, False):
                pass
        except _UNREADABLE:
            return False
        return True


class ParquetTable:
    """Its `fields` are those of all its parts. A data frame's `index` columns are none of them."""

    def __init__(self, files: TableFiles) -> None:
        check_complete(files)
        self.path = files.path
        self._parts = list(map(_PartFile, files.parts, _partition_values(files.parts)))
        self.rows = sum(part.rows for part in self._parts)
        self.values_per_row = max(part.values_per_row for part in self._parts)
        self.index = {name for part in self._parts for name in part.index}
        self.fields = _merged(self._parts)
        if not self.fields:
            raise UsageError(f"{self.path} has no columns")
        counted = (
            (f.partition, part.rows) for f, part in zip(files.parts, self._parts, strict=True)
        )
        self.partitions = [  # each one's values, and its number of rows
            (values, sum(rows for _, rows in parts))
            for values, parts in groupby((c for c in counted if c[1]), key=lambda c: c[0])
        ]

    def batches(
        self, paths: Sequence[ColumnPath], rows: int, threads: bool
    ) -> Iterator[pa.RecordBatch]:
        """Each has those of the fields that its part has, and may have others."""
        for part in self._parts:
            if part.rows:
                yield from part.batches(paths, rows, threads)


def _merged(parts: Sequence[_PartFile]) -> dict[ColumnPath, ParquetField]:
    """Of a field whose type differs between parts, one that cannot be stacked counts."""
    merged: dict[ColumnPath, ParquetField] = {}
    for part in parts:
        for path, field in part.fields.items():
            if path not in merged or pa.types.is_null(merged[path].type) or field.problem:
                merged[path] = field
    # pandas cannot tell that a part's empty lists would have held records.
    records = {path[:length] for path in merged for length in range(len(path))}
    return {p: f for p, f in merged.items() if not (p in records and pa.types.is_null(f.type))}


def _partition_values(parts: Sequence[TablePart]) -> list[dict[str, pa.Scalar]]:
    names = dict.fromkeys(name for part in parts for name in part.partition)
    columns = {name: _typed([part.partition.get(name) for part in parts]) for name in names}
    return [{name: column[n] for name, column in columns.items()} for n in range(len(parts))]


def _typed(texts: list[str | None]) -> pa.Array:
    column = pa.array(texts, pa.string())
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            return column.cast(kind)
    return column


def _index_columns(schema: pa.Schema) -> set[str]:
    names = set(filter(_UNNAMED_INDEX.fullmatch, schema.names))
    with suppress(KeyError, TypeError, ValueError):  # pandas did not write it
        # A range is described there too, but is no column.
        names |= {name for name in schema.pandas_metadata["index_columns"] if type(name) is str}
    return names


def _values_per_row(group: pq.RowGroupMetaData) -> int:
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(1, int(values // max(1, group.num_rows)))


def reason(error: Exception) -> str:
    return printable(" ".join(str(error).split()), 200)
