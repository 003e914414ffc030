"""Finding annotations by their episode's id. They wait in a database, and not in memory."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from collector.dataset.store import FileDeleted, ListedFile, warn_deleted
from collector.formats.annotations import ValueRow, from_batch, open_annotations
from collector.formats.base import errors_naming

_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS annotations (
        {", ".join(ValueRow._fields)}, PRIMARY KEY (id, key)
    ) WITHOUT ROWID
"""
_CHANGING = ValueRow._fields[2:]
# The rule of `trajectory.annotations.merged`.
_KEEP_LATEST = f"""
    INSERT INTO annotations VALUES ({", ".join("?" * len(ValueRow._fields))})
    ON CONFLICT (id, key) DO UPDATE
    SET ({", ".join(_CHANGING)}) = (excluded.{", excluded.".join(_CHANGING)})
    WHERE (excluded.created_ns, excluded.writer, excluded.seq) > (created_ns, writer, seq)
"""


class LatestValues:
    """The latest value of each key of each episode, in whatever order they come. It never commits.

    Its table is `annotations`, with the columns of a `ValueRow`.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        db.execute(_SCHEMA)
        self._db = db
        self.is_empty = not db.execute("SELECT 1 FROM annotations LIMIT 1").fetchone()

    def add(self, rows: Iterable[ValueRow]) -> int:
        """Returns how many of them were the latest so far."""
        count = self._db.executemany(_KEEP_LATEST, rows).rowcount
        self.is_empty = self.is_empty and count <= 0
        return count

    def of(self, id: str) -> dict[str, Any]:
        """What an episode's `annotations` are."""
        if self.is_empty:
            return {}
        rows = self._db.execute("SELECT key, value FROM annotations WHERE id = ?", (id,))
        return {key: json.loads(value) for key, value in rows}

    def rows_of(self, id: str) -> list[ValueRow]:
        return list(self._rows("WHERE id = ?", id))

    def rows(self) -> Iterator[ValueRow]:
        return self._rows("")

    def _rows(self, condition: str, *values: object) -> Iterator[ValueRow]:
        """The keys of one annotation are neighbours, as `annotations_of` needs."""
        query = f"SELECT * FROM annotations {condition} ORDER BY id, created_ns, writer, seq"
        return map(ValueRow._make, self._db.execute(query, values))

    def forget(self, id: str) -> None:
        self._db.execute("DELETE FROM annotations WHERE id = ?", (id,))

    def forget_older_half(self) -> None:
        oldest = "SELECT id, key FROM annotations ORDER BY created_ns"
        half = "SELECT count(*) / 2 FROM annotations"
        self._db.execute(f"DELETE FROM annotations WHERE (id, key) IN ({oldest} LIMIT ({half}))")

    def close(self) -> None:
        self._db.close()


def rows_in(
    files: Iterable[ListedFile], on_deleted: Callable[[ListedFile], None] = warn_deleted
) -> Iterator[ValueRow]:
    """Every row in some of a folder's files of annotations."""
    for file in files:
        try:
            for _, batch in batches_in(file):
                yield from from_batch(batch)
        except FileDeleted:
            on_deleted(file)


def batches_in(file: ListedFile, only: int | None = None) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The batches of a file of annotations, with their numbers. Raises `FileDeleted`."""
    with file.reading(), errors_naming(file):
        checked = open_annotations(file.read_at, file.size)
        for number in range(len(checked.batches)) if only is None else [only]:
            yield number, checked.batch(checked.batches[number])
