"""What the shard stage remembers: its groups, its shards, and the records that wait for a shard."""

import json
import sqlite3
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any

from collector.display import quoted
from collector.errors import DamagedData, InvalidValue
from collector.formats.rows import FileRow
from collector.formats.shards.files import FetchRecord
from collector.formats.shards.index import group_key
from collector.limits import KIB, MIB
from collector.stages.state import from_records, split_for_rows
from collector.trajectory import Trajectory
from collector.trajectory.grouper import Grouper, GroupState
from collector.trajectory.large import (
    AnyEpisode,
    LargeEpisode,
    in_parts_if_large,
    join_unless_large,
    labels_of,
)
from collector.trajectory.parts import concatenate, some_steps
from collector.wire.codec import checked_copy, encode

_MEMORY_BYTES = 64 * MIB  # of held records that are not in the database yet
_OBJECT_BYTES = 2 * KIB  # about what the Python objects around a record's arrays take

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
    -- Closed groups that are in no finished shard yet, in the order in which they closed.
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


class CheckedRecord:
    """An episode that is known to be storable. Raises `InvalidValue` if it is not.

    One that could not be read back must never get into the state, where it would fail every run.
    It holds a copy, except of a large episode: store that one before anything can change it.
    """

    def __init__(self, record: AnyEpisode) -> None:
        self.id = labels_of(record).id
        try:
            if isinstance(record, Trajectory):
                record = in_parts_if_large(record)
            self._large = record if isinstance(record, LargeEpisode) else None
            if isinstance(record, LargeEpisode):
                self.size = _check_parts(record)
            else:
                copies = [checked_copy(part) for part in split_for_rows(record)]
                self._copies = [part for part, _ in copies]
                self.size = sum(size for _, size in copies)
        except (InvalidValue, DamagedData):
            raise
        except (ValueError, TypeError, OverflowError) as error:  # it cannot even be split
            raise InvalidValue(f"trajectory {quoted(self.id)}: {error}") from None

    @property
    def is_copy(self) -> bool:
        return self._large is None

    def parts(self) -> Iterable[Trajectory]:
        return self._large.parts() if self._large else self._copies


def _check_parts(episode: LargeEpisode) -> int:
    """Check that the parts can be stored and joined, and return their size in bytes.

    Joining one step of each schema shows whether all can be joined.
    """
    total, samples = 0, {}
    for part in episode.parts():
        copy, size = checked_copy(part)
        total += size
        if (file_schema := FileRow.of(copy).file_schema) not in samples:
            samples[file_schema] = deepcopy(some_steps(copy, range(1)))
    concatenate(list(samples.values()))
    return total


class ShardState:
    """The stage's tables, from which the dataset's files are written.

    A record is *held* from its arrival until its shard is finished. One that is set aside stays
    held, because a short group may yet fill.

    A new record waits in memory while there is room, and is never encoded if its shard is finished
    before the next commit. So commit with `commit`, which stores those that are left, and never
    on `db` alone.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        db.executescript(_SCHEMA)
        self.db = db
        self.run = db.execute
        self._in_memory: dict[int, CheckedRecord] = {}  # by their numbers in `held`
        self._memory_bytes = 0

    def commit(self) -> None:
        for number in list(self._in_memory):
            self._store(number, self._take_from_memory(number))
        self.db.commit()

    def one(self, query: str, *values: Any) -> Any:
        """The first row, or None."""
        return self.run(query, values).fetchone()

    def fact(self, name: str, default: Any = None) -> Any:
        row = self.one("SELECT value FROM facts WHERE name = ?", name)
        return json.loads(row[0]) if row else default

    def note(self, name: str, value: Any) -> None:
        self.run("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def hold(self, record: CheckedRecord, group_id: str, reason: str | None) -> None:
        """`reason` says why it is set aside, if it is."""
        row = (record.id, group_id, record.size, reason)
        number = self.run("INSERT INTO held VALUES (NULL, ?, ?, ?, ?, NULL)", row).lastrowid
        assert number is not None
        size = record.size + _OBJECT_BYTES
        if reason is None and record.is_copy and self._memory_bytes + size <= _MEMORY_BYTES:
            self._in_memory[number] = record
            self._memory_bytes += size
        else:
            self._store(number, record)

    def _store(self, number: int, record: CheckedRecord) -> None:
        for part in record.parts():
            self.run("INSERT INTO payloads VALUES (?, ?)", (number, encode(part)))

    def _take_from_memory(self, number: int) -> CheckedRecord:
        record = self._in_memory.pop(number)
        self._memory_bytes -= record.size + _OBJECT_BYTES
        return record

    def members(self, group_id: str) -> list[FetchRecord]:
        """A group's held records that are not set aside, in the order of their arrival."""
        return self.records("group_id = ? AND reason IS NULL", group_id)

    def records(self, condition: str, *values: Any) -> list[FetchRecord]:
        query = f"SELECT number FROM held WHERE {condition} ORDER BY group_id, number"
        return [partial(self._record, number) for (number,) in self.run(query, values)]

    def _record(self, number: int) -> AnyEpisode:
        if number in self._in_memory:
            return concatenate(list(self._in_memory[number].parts()))
        query = "SELECT rowid FROM payloads WHERE held = ? ORDER BY rowid"
        rows = self.run(query, (number,)).fetchall()

        def piece_at(n: int) -> Trajectory:
            return from_records(self.one("SELECT record FROM payloads WHERE rowid = ?", *rows[n]))

        return join_unless_large(len(rows), piece_at)

    def release(self, group_ids: Iterable[str]) -> None:
        """Stop holding these groups' members, which are in a finished shard."""
        theirs = "FROM held WHERE group_id = ? AND reason IS NULL"
        for group_id in group_ids:
            for (number,) in self.run(f"SELECT number {theirs}", (group_id,)).fetchall():
                if number in self._in_memory:
                    self._take_from_memory(number)
                else:
                    self.run("DELETE FROM payloads WHERE held = ?", (number,))
            self.run(f"DELETE {theirs}", (group_id,))


class Groups(Grouper[str, CheckedRecord]):
    """A `Grouper` in the stage's database. A group that is closed is queued for a shard."""

    def __init__(
        self, state: ShardState, closed: Callable[[str], None], keep_short: bool, now: float
    ) -> None:
        """`closed` is told each group that is ready for a shard."""
        self._state = state
        self._closed = closed
        self.keep_short = keep_short
        # Time between runs does not count.
        state.run(f"UPDATE groups SET touched = ? WHERE {_having('open')}", (now,))

    def status(self, name: str) -> str | None:
        row = self._state.one("SELECT status FROM groups WHERE id = ?", name)
        return row[0] if row else None

    def count(self, status: str) -> int:
        return int(self._state.one(f"SELECT count(*) FROM groups WHERE {_having(status)}")[0])

    def add(
        self, record: Trajectory, checked: CheckedRecord, now: float, *, late: bool = False
    ) -> None:
        name, solo = group_key(record), record.group_id is None
        self.add_member(name, checked, record.group_size, now, solo=solo, late=late)

    def close_all(self) -> None:
        if self.keep_short:  # also those that an earlier run set aside
            self.close_idle(float("inf"), "short")
        self.close_idle(float("inf"))

    def _group(self, name: str) -> GroupState:
        row = self._state.one("SELECT size, count, status, solo FROM groups WHERE id = ?", name)
        return GroupState(*row or ())

    def _join(self, name: str, member: CheckedRecord, group: GroupState, now: float) -> None:
        self._state.hold(member, name, "short" if group.status == "short" else None)
        row = (name, group.size, group.members, group.status, now, group.solo)
        self._state.run("REPLACE INTO groups VALUES (?, ?, ?, ?, ?, ?)", row)

    def _set_aside(self, name: str, member: CheckedRecord, reason: str) -> None:
        self._state.hold(member, name, reason)

    def _mark_short(self, name: str) -> None:
        self._state.run("UPDATE groups SET status = 'short' WHERE id = ?", (name,))
        self._state.run(
            "UPDATE held SET reason = 'short' WHERE group_id = ? AND reason IS NULL", (name,)
        )

    def _silent_group(self, since: float, status: str) -> str | None:
        query = f"SELECT id FROM groups WHERE {_having(status)} AND touched <= ? ORDER BY touched"
        row = self._state.one(f"{query} LIMIT 1", since)
        return row[0] if row else None

    def _admit(self, name: str, status: str) -> None:
        run = self._state.run
        if status == "short":
            theirs = "WHERE group_id = ? AND reason = 'short'"
            stale = f"SELECT reason, file FROM held {theirs} AND file IS NOT NULL"
            run(f"INSERT OR IGNORE INTO stale_side {stale}", (name,))
            run(f"UPDATE held SET reason = NULL, file = NULL {theirs}", (name,))
        run("UPDATE groups SET status = 'closed' WHERE id = ?", (name,))
        self._closed(name)


def _having(status: str) -> str:
    """SQLite uses a partial index only for a query that repeats its condition."""
    return f"status != 'closed' AND status = '{status}'"
