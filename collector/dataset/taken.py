"""What has been taken of each episode, in a database, so that it need not fit in memory."""

import json
import sqlite3

from collector.limits import MAX_NAME_CHARS
from collector.trajectory.coverage import Coverage

# `steps` is a whole episode's length, or else its `Coverage` as JSON. `turn` numbers the rows that
# may be forgotten, and is null in the others.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS coverage (id TEXT PRIMARY KEY, steps, turn INT) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS coverage_by_turn ON coverage (turn) WHERE turn IS NOT NULL;
"""


def scratch_database() -> sqlite3.Connection:
    """It stays in memory up to 32 MiB, and then moves to a temporary file that SQLite removes."""
    db = sqlite3.connect("", check_same_thread=False)
    db.execute("PRAGMA cache_size = -32768")
    return db


def _as_json(coverage: Coverage) -> str:
    unplaced = sorted(coverage.unplaced)
    return json.dumps([coverage.runs, coverage.end, coverage.interrupted, unplaced, coverage.known])


class Taken:
    """The `Coverage` of each episode that a reader has met, by the episode's id. It never commits.

    With a `limit`, it remembers only that many episodes: those that were `put` last. What an
    earlier run stored without a limit is never forgotten.
    """

    def __init__(self, db: sqlite3.Connection, limit: int | None = None) -> None:
        db.executescript(_SCHEMA)
        self._run = db.execute
        self._limit = limit
        latest = "SELECT max(turn) FROM coverage WHERE turn IS NOT NULL"
        self._turn: int = db.execute(latest).fetchone()[0] or 0

    def get(self, id: str) -> Coverage:
        """A copy. Changes to it count once it is `put`."""
        row = self._run("SELECT steps FROM coverage WHERE id = ?", (id,)).fetchone()
        if row is None:
            return Coverage()
        if isinstance(length := row[0], int):
            coverage = Coverage(end=length, known=True)
            coverage.add_steps(0, length)
            return coverage
        runs, end, interrupted, unplaced, known = json.loads(row[0])
        coverage = Coverage(end=end, interrupted=interrupted, unplaced=set(unplaced), known=known)
        for start, stop in runs:
            coverage.add_steps(start, stop)
        return coverage

    def put(self, id: str, coverage: Coverage) -> None:
        plain = coverage.complete and not coverage.interrupted and not coverage.unplaced
        steps = coverage.end if plain else _as_json(coverage)
        if self._limit is None:
            self._run("REPLACE INTO coverage VALUES (?, ?, NULL)", (id, steps))
            return
        self._turn += 1
        self._run("REPLACE INTO coverage VALUES (?, ?, ?)", (id, steps, self._turn))
        self._run("DELETE FROM coverage WHERE turn <= ?", (self._turn - self._limit,))

    def name_remainder(self, id: str, part: int) -> str:
        """A new id for steps that came after their episode was taken: `<id>#<their first part>`."""
        while True:
            name = id[: MAX_NAME_CHARS - len(suffix := f"#{part}")] + suffix
            if not self.get(name).known:
                self.put(name, Coverage(known=True))
                return name
            part += 1  # a part that was cut in another way had this number
