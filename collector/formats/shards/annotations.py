"""The annotations of one shard's records: a Parquet file beside it, since a shard never changes.

It has the table of `formats/annotations.py`, with only the latest value of each key, in the order
of the shard's records. Our footer entry's `first_records` says at which record each row group
starts, so a look-up decodes only one.
"""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from collector.formats.annotations import SCHEMA, ValueRow, from_batch, to_batch
from collector.formats.shards.files import Written, write_file
from collector.formats.shards.parquet import CheckedParquet, encode_tables
from collector.limits import KIB

_ROW_GROUP_BYTES = 64 * KIB  # by `ValueRow.size`: about 150 scores


def write_annotations(path: Path, by_record: Iterable[list[ValueRow]]) -> Written:
    """`by_record` has an item for each of the shard's records."""
    first_records: list[int] = []  # complete by the time that the footer is written

    def tables() -> Iterator[pa.Table]:
        rows: list[ValueRow] = []
        size = 0
        for record, own in enumerate(by_record):
            if own and not rows:
                first_records.append(record)
            rows += own
            if (size := size + sum(row.size for row in own)) >= _ROW_GROUP_BYTES:
                yield pa.table(to_batch(rows))
                rows, size = [], 0
        if rows:
            yield pa.table(to_batch(rows))

    return write_file(path, encode_tables(SCHEMA, tables(), {"first_records": first_records}))


class AnnotationFile:
    """Reads such a file. It keeps the row group that it decoded last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = CheckedParquet(path)
        self._first_records: list[int] = self._file.details["first_records"]
        self._latest: tuple[int, dict[str, dict[str, str]]] = -1, {}

    def of(self, record: int, id: str) -> dict[str, Any]:
        """The `annotations` of the shard's record with this row and id."""
        number = bisect_right(self._first_records, record) - 1
        if number < 0:
            return {}
        if (latest := self._latest)[0] != number:
            latest = number, {}
            table = self._file.row_group(number).select(["id", "key", "value"])
            for id_, key, value in zip(*table.to_pydict().values(), strict=True):
                latest[1].setdefault(id_, {})[key] = value
            self._latest = latest
        return {key: json.loads(value) for key, value in latest[1].get(id, {}).items()}

    def rows(self) -> list[ValueRow]:
        numbers = range(len(self._first_records))
        return [row for number in numbers for row in from_batch(self._file.row_group(number))]
