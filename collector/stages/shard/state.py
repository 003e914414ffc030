"""The stage's tables, and the records that are held in them. Nothing here commits.

The ledger is the truth, and the dataset's files are written from it. A record is held from its
arrival until its shard is sealed; one that is set aside stays, because a short group may yet fill.
"""

import json
import sqlite3
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from collector.display import quoted
from collector.errors import BadMessage, InvalidValue
from collector.stages.state import from_records, to_records
from collector.trajectory import Trajectory
from collector.wire.record import parse

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
    -- `status` is open, short or closed. A closed group is in the queue or in a shard.
    CREATE TABLE IF NOT EXISTS groups (
        id TEXT PRIMARY KEY, size INT, count INT, status TEXT, touched REAL, solo INT
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS unclosed ON groups (status, touched) WHERE status != 'closed';
    -- `reason` is null unless the record is set aside, and `file` until it is in a side file.
    CREATE TABLE IF NOT EXISTS held (
        number INTEGER PRIMARY KEY, id TEXT, group_id TEXT, bytes INT, reason TEXT, file INT
    );
    CREATE INDEX IF NOT EXISTS held_by_group ON held (group_id, reason);
    CREATE INDEX IF NOT EXISTS aside ON held (reason, file) WHERE reason IS NOT NULL;
    CREATE TABLE IF NOT EXISTS payloads (held INT, record BLOB);
    CREATE INDEX IF NOT EXISTS payloads_by_held ON payloads (held);
    CREATE TABLE IF NOT EXISTS stale_side (reason TEXT, file INT, UNIQUE (reason, file));
    -- Closed groups that are in no sealed shard yet, in the order in which they closed.
    CREATE TABLE IF NOT EXISTS queue (
        place INTEGER PRIMARY KEY, group_id TEXT, count INT, bytes INT
    );
    -- The manifest's entry and the index rows of each shard. The last may still be growing.
    CREATE TABLE IF NOT EXISTS shards (
        number INTEGER PRIMARY KEY, path TEXT, groups INT, records INT, largest INT, short INT,
        entry TEXT, group_rows BLOB, record_rows BLOB
    );
    CREATE TABLE IF NOT EXISTS tasks (id TEXT PRIMARY KEY) WITHOUT ROWID;
"""


class ShardState:
    def __init__(self, db: sqlite3.Connection) -> None:
        db.executescript(_SCHEMA)
        self.db = db
        self.run = db.execute

    def one(self, query: str, *values: Any) -> Any:
        """The first row, or None."""
        return self.run(query, values).fetchone()

    def fact(self, name: str, default: Any = None) -> Any:
        row = self.one("SELECT value FROM facts WHERE name = ?", name)
        return json.loads(row[0]) if row else default

    def note(self, name: str, value: Any) -> None:
        self.run("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def hold(self, record: "Payload", group_id: str, reason: str | None) -> None:
        row = (record.id, group_id, record.size, reason)
        number = self.run("INSERT INTO held VALUES (NULL, ?, ?, ?, ?, NULL)", row).lastrowid
        self.db.executemany(
            "INSERT INTO payloads VALUES (?, ?)", [(number, p) for p in record.parts]
        )

    def members(self, group_id: str) -> list[Trajectory]:
        """A group's held records that are not set aside, in the order of their arrival."""
        return self.records("group_id = ? AND reason IS NULL", group_id)

    def records(self, condition: str, *values: Any) -> list[Trajectory]:
        rows = self.run(
            f"SELECT number, record FROM held JOIN payloads ON held = number WHERE {condition} "
            "ORDER BY group_id, number, payloads.rowid",
            values,
        )
        by_record = groupby(rows, lambda row: row[0])
        return [from_records(data for _, data in parts) for _, parts in by_record]

    def release(self, group_ids: Iterable[str]) -> None:
        """These groups are in a sealed shard."""
        theirs = "FROM held WHERE group_id = ? AND reason IS NULL"
        for group_id in group_ids:
            self.run(f"DELETE FROM payloads WHERE held IN (SELECT number {theirs})", (group_id,))
            self.run(f"DELETE {theirs}", (group_id,))


class Payload:
    """A trajectory's bytes, checked: one that could not be read back must not get into the ledger,
    where it would fail every later run."""

    def __init__(self, record: Trajectory) -> None:
        self.id = record.id
        try:
            self.parts = list(to_records(record))
            self.size = sum(max(len(part), parse(part).raw_bytes) for part in self.parts)
        except (BadMessage, ValueError, TypeError, OverflowError) as error:
            raise InvalidValue(f"trajectory {quoted(record.id)}: {error}") from None
