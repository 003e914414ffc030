"""The Parquet files of an export."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collector.formats.arrow.elements import to_arrow
from collector.lerobot.names import DATA_MEGABYTES, TASK, file_place
from collector.limits import MIB
from collector.trajectory import Array

_GROUP_BYTES, _GROUP_BATCHES = 16 * MIB, 1000


class NumberedTables:
    """One table in files that are named by a template. A file ends only where it is told to."""

    def __init__(self, template: str, new_file: Callable[[str], Path]) -> None:
        self._template, self._new_file = template, new_file
        self._file: tuple[Path, pq.ParquetWriter] | None = None
        self._number = self._waiting_bytes = 0
        self._waiting: list[pa.RecordBatch] = []

    @property
    def place(self) -> dict[str, int]:
        """Of the file that takes the next rows."""
        return file_place(self._number)

    def add(self, rows: pa.RecordBatch) -> None:
        self._waiting.append(rows)
        self._waiting_bytes += rows.nbytes
        if self._waiting_bytes >= _GROUP_BYTES or len(self._waiting) >= _GROUP_BATCHES:
            self._write_group()

    def end_file_if_full(self) -> None:
        if self._file and self._file[0].stat().st_size >= DATA_MEGABYTES * MIB:
            self.finish()
            self._number += 1

    def finish(self) -> None:
        self._write_group()
        self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file[1].close()

    def _write_group(self) -> None:
        if not self._waiting:
            return
        table = pa.Table.from_batches(self._waiting)
        if self._file is None:
            path = self._new_file(self._template.format(**self.place))
            self._file = path, pq.ParquetWriter(path, table.schema, write_page_checksum=True)
        self._file[1].write_table(table)
        self._waiting, self._waiting_bytes = [], 0


def as_lists(values: Array) -> pa.Array:
    """A row for each step: a number, or lists that are nested as deep as its array."""
    items = to_arrow(np.ascontiguousarray(values).reshape(-1))
    for size in values.shape[:0:-1]:
        items = pa.ListArray.from_arrays(np.arange(0, len(items) + 1, size, dtype=np.int32), items)
    return items


def write_tasks(path: Path, tasks: Iterable[str]) -> None:
    """LeRobot takes the text from the pandas index, so the file says which column that is."""
    texts = pa.array(tasks, pa.string())
    table = pa.table({"task_index": np.arange(len(texts)), TASK: texts})
    types = {"task_index": ("int64", "int64"), TASK: ("unicode", "object")}
    columns = [
        {"name": n, "field_name": n, "pandas_type": own, "numpy_type": numpy, "metadata": None}
        for n, (own, numpy) in types.items()
    ]
    for_pandas = {"index_columns": [TASK], "column_indexes": [], "columns": columns}
    pq.write_table(table.replace_schema_metadata({"pandas": json.dumps(for_pandas)}), path)
