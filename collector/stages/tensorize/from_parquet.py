"""Events from Parquet: a file per object, a column per feature, a row per event."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from collector.display import printable, quoted
from collector.errors import DamagedData, UsageError
from collector.limits import KIB
from collector.stages.tensorize.events import BATCH_BYTES, EventBatch, Feature, Lists
from collector.stages.tensorize.layout import listing

VERDICTS = "L1bit"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_UNREADABLE = (pa.ArrowException, OSError, UnicodeDecodeError)


def parquet_files(source: Path) -> list[Path]:
    paths = source.iterdir() if source.is_dir() else [source]
    return sorted(p for p in paths if p.suffix.lower() == ".parquet" and p.name[0] != ".")


class _EventFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with self._open() as file:
                schema, metadata = file.schema_arrow, file.metadata
            names = [name for name in schema.names if not _PANDAS_INDEX.fullmatch(name)]
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            self.values_per_row = max(map(_values_per_row, groups), default=1)
        except _UNREADABLE as error:
            raise DamagedData(f"{path} is damaged or not Parquet: {_reason(error)}") from error
        if not names:
            raise UsageError(f"{path} has no columns")
        [(name, times)] = Counter(names).most_common(1)
        if times > 1:
            raise UsageError(f"{path} has {times} columns named {quoted(name)}")
        self.rows: int = metadata.num_rows
        self.types = {name: schema.field(name).type for name in names}

    def _open(self) -> pq.ParquetFile:
        # Unbuffered, pyarrow holds a whole column chunk; with `pre_buffer`, all that it has read.
        return pq.ParquetFile(
            self.path, buffer_size=64 * KIB, pre_buffer=False, page_checksum_verification=True
        )

    def _read(self, columns: list[str], rows: int, threads: bool) -> Iterator[pa.RecordBatch]:
        seen = 0
        with self._open() as file:
            for batch in file.iter_batches(rows, columns=columns, use_threads=threads):
                if (seen := seen + len(batch)) > self.rows:
                    break
                yield batch
        if seen != self.rows:
            raise pa.ArrowInvalid(f"it does not have the {self.rows} rows that the footer counts")

    def batches(self, columns: list[str], rows: int, threads: bool) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._read(columns, rows, threads)
        except _UNREADABLE as error:
            # pyarrow's error does not say which column it was reading.
            damaged = next((c for c in columns if not self._is_readable(c, rows)), None)
            column = "" if damaged is None else f": column {quoted(damaged)}"
            raise DamagedData(f"{self.path}{column} is damaged: {_reason(error)}") from error

    def _is_readable(self, column: str, rows: int) -> bool:
        try:
            for _ in self._read([column], rows, False):
                pass
        except _UNREADABLE:
            return False
        return True


class ParquetEvents:
    """The `Events` of Parquet files, which must all have the same number of rows."""

    def __init__(self, paths: Sequence[Path], accept: str | None, threads: bool) -> None:
        self._paths = {path.stem: path for path in paths}
        if len(self._paths) < len(paths):
            raise UsageError(f"two files in {paths[0].parent} differ only in their suffix's case")
        # Opened on demand, so that a bad file which is not picked does no harm.
        self._opened: dict[str, _EventFile] = {}
        self._threads = threads
        accept = next((path.stem for path in paths if path.name == accept), accept)
        self._not_objects = {VERDICTS, accept}
        self.extras: Mapping[str, str] = {}
        self.verdict = self._find_verdict(accept)
        if self.verdict and len(self._columns(self.verdict.object)) == 1:
            self._not_objects.add(self.verdict.object)

    def _file(self, name: str) -> _EventFile:
        if name not in self._opened:
            self._opened[name] = _EventFile(self._paths[name])
        return self._opened[name]

    def _find_verdict(self, accept: str | None) -> Feature | None:
        name = VERDICTS if accept is None else accept
        if name in self._paths:
            found = self._columns(name)
            found = [feature for feature in found if feature.name == name] or found
        elif accept is None:
            return None
        else:
            every = (feature for other in self._paths for feature in self._columns(other))
            found = [feature for feature in every if accept in (feature.name, str(feature))]
        if not found:
            raise UsageError(f"--accept {quoted(name)} is no file or column of the input")
        if len(found) > 1:
            raise UsageError(
                f"{self.where(found[0])} is one of {len(found)} that may hold the verdicts: "
                f"choose with --accept among {listing(found)}"
            )
        return found[0]

    def _columns(self, name: str) -> list[Feature]:
        return [Feature(name, column) for column in self._file(name).types]

    def objects(self) -> list[str]:
        return [name for name in self._paths if name not in self._not_objects]

    def features(self, name: str) -> list[Feature]:
        if name not in self._paths or name in self._not_objects:
            return []
        return [feature for feature in self._columns(name) if feature != self.verdict]

    def where(self, feature: Feature) -> str:
        return f"{self._paths[feature.object]}: column {quoted(feature.name)}"

    def problem(self, feature: Feature) -> str | None:
        declared = self._file(feature.object).types[feature.name]
        kind = _storage(declared)
        kind = _storage(kind.value_type) if _is_list(kind) else kind
        numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
        if any(test(kind) for test in numeric):
            return None
        return f"holds {'text' if 'string' in str(kind) else printable(declared, 80)}"

    def count(self, features: Sequence[Feature]) -> int:
        first, rows = features[0], self._file(features[0].object).rows
        for feature in features:
            if (other := self._file(feature.object).rows) != rows:
                raise UsageError(
                    f"{self.where(feature)} has {other:,} events, "
                    f"but {self.where(first)} has {rows:,}"
                )
        return rows

    def longest(self, features: Sequence[Feature]) -> int:
        batches = self.batches(features, BATCH_BYTES)
        return max((int(x.lengths.max()) for b in batches for x in b.features.values()), default=0)

    def batches(self, features: Sequence[Feature], most: int) -> Iterator[EventBatch]:
        columns: dict[str, list[str]] = {}
        for feature in features:
            columns.setdefault(feature.object, []).append(feature.name)
        values = sum(self._file(name).values_per_row for name in columns)
        rows = max(1, min(most, BATCH_BYTES // (4 * values)))
        streams = [self._file(n).batches(c, rows, self._threads) for n, c in columns.items()]
        for slices in _aligned(streams):
            by_object = dict(zip(columns, slices, strict=True))
            lists = {f: to_lists(by_object[f.object].column(f.name)) for f in features}
            yield EventBatch(len(slices[0]), lists)


def _aligned(streams: list[Iterator[pa.RecordBatch]]) -> Iterator[list[pa.RecordBatch]]:
    """Equal slices of every stream, whose own batches may end anywhere. All are equally long."""
    rests = [None] * len(streams)
    while True:
        batches = [r or next(filter(len, s), None) for r, s in zip(rests, streams, strict=True)]
        held = [batch for batch in batches if batch is not None]
        if len(held) < len(streams):
            return
        rows = min(map(len, held))
        yield [batch[:rows] for batch in held]
        rests = [batch[rows:] for batch in held]


def to_lists(column: pa.Array) -> Lists:
    column = _unwrap(column)
    if _is_list(column.type):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        values = _unwrap(column.flatten())  # which skips what lies under a null, or off a slice
    else:
        lengths, values = np.ones(len(column), np.int32), column
    if values.null_count == len(values):
        return Lists(lengths, np.zeros(len(values), bool), np.zeros(len(values), bool))
    if not values.null_count:
        return Lists(lengths, values.to_numpy(zero_copy_only=False))
    # With nulls, pyarrow would hand integers over as floats.
    valid = values.is_valid().to_numpy(zero_copy_only=False)
    given = values.drop_null().to_numpy(zero_copy_only=False)
    filled = np.zeros(len(values), given.dtype)
    filled[valid] = given
    return Lists(lengths, filled, valid)


def _values_per_row(group: pq.RowGroupMetaData) -> int:
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(1, int(values // max(1, group.num_rows)))


def _is_list(kind: pa.DataType) -> bool:
    plain = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(kind, plain | views) and not pa.types.is_map(kind)


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _unwrap(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _reason(error: Exception) -> str:
    return printable(" ".join(str(error).split()), 200)
