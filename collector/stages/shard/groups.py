"""Which records make a group, and which are set aside.

    open ──full, or closed with no size──▶ closed, and queued for a shard
      └──closed with too few──▶ short ──full, or admitted by --keep-short──▶ closed

The first size that a member states is the group's. A record that cannot join is set aside, and
changes nothing about its group.
"""

from collections.abc import Callable
from typing import NamedTuple

from collector.formats.shards.dataset import group_key
from collector.stages.shard.state import CheckedRecord, ShardState
from collector.trajectory import Trajectory


class _Group(NamedTuple):
    size: int | None = None
    members: int = 0
    status: str = "open"
    solo: bool = False  # named after a trajectory that has no group


def _refusal(group: _Group, size: int | None, solo: bool) -> str | None:
    if group.members and (solo or group.solo):  # an id that is also a group's name
        return "conflict"
    if size is not None and (size != group.size if group.size else size <= group.members):
        return "conflict"
    if group.status == "closed":
        return "surplus" if group.members == group.size else "late"
    return None


class Groups:
    def __init__(
        self, ledger: ShardState, closed: Callable[[str], None], keep_short: bool, now: float
    ) -> None:
        """`closed` is told each group that is ready for a shard."""
        self._ledger = ledger
        self._closed = closed
        self._keep_short = keep_short
        # Time between runs does not count.
        ledger.run(f"UPDATE groups SET touched = ? WHERE {_having('open')}", (now,))

    def status(self, name: str) -> str | None:
        row = self._ledger.one("SELECT status FROM groups WHERE id = ?", name)
        return row[0] if row else None

    def count(self, status: str) -> int:
        return int(self._ledger.one(f"SELECT count(*) FROM groups WHERE {_having(status)}")[0])

    def add(
        self, record: Trajectory, checked: CheckedRecord, now: float, *, late: bool = False
    ) -> None:
        ledger, name, solo = self._ledger, group_key(record), record.group_id is None
        row = ledger.one("SELECT size, count, status, solo FROM groups WHERE id = ?", name)
        group = _Group(*row or ())
        size = 1 if solo else record.group_size
        if reason := "late" if late else _refusal(group, size, solo):
            ledger.hold(checked, name, reason)
            return
        ledger.hold(checked, name, "short" if group.status == "short" else None)
        size, members = group.size or size, group.members + 1
        row = (name, size, members, group.status, now, solo)
        ledger.run("REPLACE INTO groups VALUES (?, ?, ?, ?, ?, ?)", row)
        if members == size:
            self._admit(name, group.status)

    def close(self, name: str) -> None:
        """No more members are expected."""
        size, status = self._ledger.one("SELECT size, status FROM groups WHERE id = ?", name)
        if status != "closed" and (size is None or self._keep_short):
            self._admit(name, status)
        elif status == "open":
            self._ledger.run("UPDATE groups SET status = 'short' WHERE id = ?", (name,))
            self._ledger.run(
                "UPDATE held SET reason = 'short' WHERE group_id = ? AND reason IS NULL", (name,)
            )

    def close_idle(self, since: float) -> None:
        """Close the open groups that have had no member after `since`."""
        self._close_each("open", since)

    def close_all(self) -> None:
        if self._keep_short:  # also those that an earlier run set aside
            self._close_each("short", float("inf"))
        self._close_each("open", float("inf"))

    def _close_each(self, status: str, since: float) -> None:
        query = f"SELECT id FROM groups WHERE {_having(status)} AND touched <= ? ORDER BY touched"
        while row := self._ledger.one(f"{query} LIMIT 1", since):
            self.close(row[0])

    def _admit(self, name: str, status: str) -> None:
        run = self._ledger.run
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
