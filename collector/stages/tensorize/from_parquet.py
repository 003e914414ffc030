"""Events from Parquet tables: a row is an event, and a table is an object with its columns.

A column of records, or of lists of records, is an object of its own, as a dict is in a trajectory.
"""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from collector.display import quoted
from collector.errors import UsageError
from collector.stages.tensorize.events import BATCH_BYTES, EventBatch, Feature, Lists
from collector.stages.tensorize.layout import listing
from collector.stages.tensorize.parquet_columns import ColumnPath, ParquetField, no_values, to_lists
from collector.stages.tensorize.parquet_folders import ParquetInput, TableFiles
from collector.stages.tensorize.parquet_table import ParquetTable, column_name, reason

VERDICTS = "L1bit"  # the table that has the verdicts, unless `--accept` names another


class ParquetEvents:
    """The `Events` of Parquet tables, which must all have the same rows."""

    def __init__(self, source: ParquetInput, accept: str | None, threads: bool) -> None:
        self._files: dict[str, TableFiles] = {}
        for files in source.tables:
            if (other := self._files.setdefault(files.name, files)) is not files:
                raise UsageError(f"{other.path} and {files.path} differ only in their suffix")
        self._is_one_table, self._threads = source.is_one_table, threads
        # Tables are opened on demand, so that a bad one which is not picked does no harm.
        self._opened: dict[str, list[Feature]] = {}
        self._places: dict[Feature, tuple[ParquetTable, ParquetField]] = {}
        self.aliases: dict[str, set[Feature]] = {}
        self.extras: Mapping[str, str] = {}
        accept = next((files.name for files in source.tables if files.path.name == accept), accept)
        self.verdict = self._find_verdict(accept)
        self._stackable = [name for name in self._files if name not in (VERDICTS, accept)]

    def _features_in(self, name: str) -> list[Feature]:
        """Those of all objects in the table of this name."""
        if name not in self._opened:
            table = ParquetTable(self._files[name])
            self._opened[name] = [self._add(name, table, field) for field in table.fields.values()]
            for column in table.index:
                for alias in (column, f"{name}.{column}"):
                    self.aliases.setdefault(alias, set())
        return self._opened[name]

    def _add(self, name: str, table: ParquetTable, field: ParquetField) -> Feature:
        feature = Feature(
            self._object_name(name, table, field.record),
            column_name(field.path[len(field.record) :]),
        )
        if feature in self._places:
            raise UsageError(
                f"{self.where(feature)} and {table.path}: column {quoted(column_name(field.path))} "
                f"are both {quoted(str(feature))}: rename one"
            )
        self._places[feature] = table, field
        whole_table = [] if self._is_one_table else [name]
        for alias in (*whole_table, field.path[0], f"{name}.{field.path[0]}"):
            self.aliases.setdefault(alias, set()).add(feature)
        return feature

    def _object_name(self, name: str, table: ParquetTable, record: ColumnPath) -> str:
        if self._is_one_table:
            return column_name(record) or name
        is_only_column = all(path[:1] == record[:1] for path in table.fields)
        return column_name((name, *record[is_only_column:]))

    def _find_verdict(self, accept: str | None) -> Feature | None:
        name = VERDICTS if accept is None else accept
        if name in self._files:
            found = self._features_in(name)
            found = [feature for feature in found if feature.name == name] or found
        elif accept is None:
            return None
        else:
            every = (feature for other in self._files for feature in self._features_in(other))
            found = [feature for feature in every if accept in (feature.name, str(feature))]
        if not found:
            raise UsageError(f"--accept {quoted(name)} is no file or column of the input")
        if len(found) > 1:
            raise UsageError(
                f"{self.where(found[0])} is one of {len(found)} that may hold the verdicts: "
                f"choose with --accept among {listing(found)}"
            )
        return found[0]

    def _candidates(self, tables: Sequence[str]) -> Iterator[Feature]:
        return (f for name in tables for f in self._features_in(name) if f != self.verdict)

    def objects(self) -> list[str]:
        return list(dict.fromkeys(f.object for f in self._candidates(self._stackable)))

    def features(self, name: str) -> list[Feature]:
        tables = [
            t for t in self._stackable if self._is_one_table or f"{name}.".startswith(f"{t}.")
        ]
        return [feature for feature in self._candidates(tables) if feature.object == name]

    def where(self, feature: Feature) -> str:
        table, field = self._places[feature]
        return f"{table.path}: column {quoted(column_name(field.path))}"

    def problem(self, feature: Feature) -> str | None:
        return self._places[feature][1].problem

    def count(self, features: Sequence[Feature]) -> int:
        first = self._places[features[0]][0]
        for feature in features:
            table = self._places[feature][0]
            if table.rows != first.rows:
                raise UsageError(
                    f"{self.where(feature)} has {table.rows:,} events, "
                    f"but {self.where(features[0])} has {first.rows:,}"
                )
            is_partitioned = max(len(table.partitions), len(first.partitions)) > 1
            if is_partitioned and table.partitions != first.partitions:
                raise UsageError(
                    f"{table.path} and {first.path} are not partitioned alike, so their rows are "
                    "in different orders: partition them by the same columns, or join them"
                )
        return first.rows

    def longest(self, features: Sequence[Feature]) -> int:
        batches = self.batches(features, BATCH_BYTES)
        return max((int(x.lengths.max()) for b in batches for x in b.features.values()), default=0)

    def batches(self, features: Sequence[Feature], most: int) -> Iterator[EventBatch]:
        wanted: dict[ParquetTable, list[ColumnPath]] = {}
        for table, field in map(self._places.__getitem__, features):
            wanted.setdefault(table, []).append(field.path)
        values = sum(table.values_per_row for table in wanted)
        rows = max(1, min(most, BATCH_BYTES // (4 * values)))
        streams = [table.batches(paths, rows, self._threads) for table, paths in wanted.items()]
        for slices in _aligned(streams):
            by_table = dict(zip(wanted, slices, strict=True))
            lists = {f: self._lists(f, by_table[self._places[f][0]]) for f in features}
            yield EventBatch(len(slices[0]), lists)

    def _lists(self, feature: Feature, batch: pa.RecordBatch) -> Lists:
        column, *within = self._places[feature][1].path
        if column not in batch.schema.names:
            return no_values(len(batch))
        try:
            return to_lists(batch.column(column), tuple(within))
        except pa.ArrowInvalid as error:  # a decimal beyond 64 bits
            raise UsageError(f"{self.where(feature)} cannot be stacked: {reason(error)}") from None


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
