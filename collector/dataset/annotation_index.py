"""The annotations in a folder's index: the latest value of each key, sorted by id and key."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.dataset.annotations import batches_in
from collector.dataset.store import ListedFile
from collector.dataset.tables import TEXT
from collector.formats import annotations
from collector.trajectory import reward

_KEPT_BYTES = 256  # a longer value is null here, and is read from its file when it is wanted
_ORDER = ("id", "key", "created_ns", "writer", "seq")  # the rule of `trajectory.annotations.merged`
_COPIED = (*_ORDER, "number")
_WHERE = ("file", "batch", "row")
VALUES = pa.schema(
    [*map(annotations.SCHEMA.field, _COPIED), ("value", TEXT), *((n, pa.int64()) for n in _WHERE)]
)
_UNSORTED_ROWS = 1 << 20


def update_values(old: pa.Table, old_files: list[ListedFile], files: list[ListedFile]) -> pa.Table:
    """Raises `FileDeleted`. If a file has gone, older values may count: all are read again."""
    if files == old_files:
        return old
    unread = {file: number for number, file in enumerate(files)}
    tables, unsorted = [VALUES.empty_table()], 0
    if unread.keys() >= set(old_files):  # in a bucket, a new file may sort before these
        numbers = pa.array(map(unread.pop, old_files), pa.int64()).take(old["file"])
        tables = [old.set_column(VALUES.get_field_index("file"), "file", numbers)]
    for file, number in unread.items():
        for batch_number, batch in batches_in(file):
            values, rows = batch["value"], np.arange(len(batch))
            short = pc.if_else(pc.greater(pc.binary_length(values), _KEPT_BYTES), None, values)
            where = np.full_like(rows, number), np.full_like(rows, batch_number), rows
            tables.append(pa.table([*batch.select(_COPIED).columns, short, *where], schema=VALUES))
            if (unsorted := unsorted + len(batch)) > _UNSORTED_ROWS:
                tables, unsorted = [_latest(tables)], 0
    return _latest(tables)


def _latest(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables).sort_by([(name, "ascending") for name in _ORDER])
    is_latest = np.ones(len(table), bool)
    if len(table) > 1:
        same = (pc.equal(table[name][:-1], table[name][1:]) for name in ("id", "key"))
        is_latest[:-1] = ~pc.and_(*same).to_numpy()
    return table.filter(is_latest).combine_chunks()


class IndexedAnnotations:
    """The annotations of some episodes, by their rows."""

    def __init__(self, values: pa.Table, files: list[ListedFile], ids: pa.ChunkedArray) -> None:
        self._values, self._files, self._ids = values, files, ids
        self._first = pc.index_in(ids, values["id"]).fill_null(-1).to_numpy()
        self._latest_batch: tuple[tuple[int, int], pa.Array] | None = None

    def rewards(self, recorded: pa.ChunkedArray) -> pa.ChunkedArray:
        """`stated_reward`, for all the episodes at once."""
        stated = self._values.filter(pc.equal(self._values["key"], reward.KEY))
        numbers = stated["number"].take(pc.index_in(self._ids, stated["id"]))
        finite = pc.if_else(pc.is_finite(numbers), numbers, None)
        return pc.if_else(numbers.is_valid(), finite, recorded)

    def of(self, episode: int) -> dict[str, Any]:
        """Raises `FileDeleted`."""
        if (row := self._first.item(episode)) < 0:
            return {}
        ids, keys, found = self._values["id"], self._values["key"], {}
        own = ids[row]
        while row < len(ids) and ids[row] == own:
            found[keys[row].as_py()] = json.loads(self._text(row))
            row += 1
        return found

    def _text(self, row: int) -> Any:
        if (text := self._values["value"][row].as_py()) is not None:
            return text
        file, batch, place = (self._values[name][row].as_py() for name in _WHERE)
        return self._long_values(file, batch)[place].as_py()

    def _long_values(self, file: int, batch: int) -> pa.Array:
        if (latest := self._latest_batch) is None or latest[0] != (file, batch):
            ((_, rows),) = batches_in(self._files[file], only=batch)
            latest = self._latest_batch = (file, batch), rows["value"]
        return latest[1]
