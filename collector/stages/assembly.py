"""Whole episodes, each once, from parts that may repeat and come in any order.

All that waits is in the database, so memory holds one episode at a time. Nothing here commits.
"""

import sqlite3
from collections.abc import Iterator
from dataclasses import replace

from collector.limits import MAX_NAME_CHARS
from collector.stages.state import from_records
from collector.trajectory import Trajectory, join
from collector.wire.codec import encode

# A part whose `record` is null went out with an episode that was given up on.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS taken (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS parts (id TEXT, part INT, last INT, record BLOB, UNIQUE (id, part));
    CREATE TABLE IF NOT EXISTS unfinished (id TEXT PRIMARY KEY, touched REAL);
    CREATE INDEX IF NOT EXISTS unfinished_by_age ON unfinished (touched);
"""


class Episodes:
    """Parts that come after their episode was given up on are not dropped. They make an episode
    of their own, `interrupted`, whose id is `<id>#<its first part>`; see `is_remainder`."""

    def __init__(self, db: sqlite3.Connection, now: float) -> None:
        self._db = db
        db.executescript(_SCHEMA)
        db.execute("UPDATE unfinished SET touched = ?", (now,))  # time between runs does not count

    @property
    def unfinished(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM unfinished").fetchone()[0])

    def is_taken(self, id: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM taken WHERE id = ?", (id,)).fetchone())

    def add(self, part: Trajectory, now: float) -> Trajectory | None:
        """The episode that this part completes, if any."""
        run = self._db.execute
        if self.is_taken(part.id):
            return None
        if part.last and not part.part:
            run("INSERT INTO taken VALUES (?)", (part.id,))
            return part
        row = (part.id, part.part, part.last, encode(part))
        if not run("INSERT OR IGNORE INTO parts VALUES (?, ?, ?, ?)", row).rowcount:
            return None
        run("REPLACE INTO unfinished VALUES (?, ?)", (part.id, now))
        newest = "SELECT part, last FROM parts WHERE id = ? ORDER BY part DESC LIMIT 1"
        number, last = run(newest, (part.id,)).fetchone()
        count = "SELECT count(*) FROM parts WHERE id = ?"
        if not last or run(count, (part.id,)).fetchone()[0] <= number:
            return None
        episode = self._take(part.id)
        run("DELETE FROM parts WHERE id = ?", (part.id,))
        run("INSERT INTO taken VALUES (?)", (part.id,))
        return episode

    def overdue(self, since: float) -> Iterator[Trajectory]:
        """Give up on the episodes that have had no part after `since`."""
        return self._give_up("touched <= ?", since)

    def with_gaps(self) -> Iterator[Trajectory]:
        """Give up on the episodes that have their last part, and lack an earlier one."""
        return self._give_up("EXISTS (SELECT 1 FROM parts WHERE id = unfinished.id AND last)")

    def _give_up(self, condition: str, *values: float) -> Iterator[Trajectory]:
        query = f"SELECT id FROM unfinished WHERE {condition} ORDER BY touched LIMIT 1"
        while row := self._db.execute(query, values).fetchone():
            episode = self._take(row[0])
            self._db.execute("UPDATE parts SET record = NULL WHERE id = ?", row)
            yield replace(episode, last=True, interrupted=True)

    def _take(self, id: str) -> Trajectory:
        self._db.execute("DELETE FROM unfinished WHERE id = ?", (id,))
        rows = self._db.execute("SELECT record FROM parts WHERE id = ? ORDER BY part", (id,))
        slots = [record and from_records([record]) for (record,) in rows]
        parts = list(filter(None, slots))
        if len(parts) == len(slots):
            return join(parts)
        suffix = f"#{parts[0].part}"
        return replace(
            join(parts),
            id=id[: MAX_NAME_CHARS - len(suffix)] + suffix,
            first_step=parts[0].first_step,
            last=True,
            interrupted=True,
        )


def is_remainder(episode: Trajectory) -> bool:
    """Whether these are the late steps of an episode that was handed over without them."""
    return episode.first_step > 0
