"""Whole episodes, each step once, from parts that may repeat, overlap and come in any order.

All that waits is in the database, so memory holds one episode at a time. Nothing here commits.
"""

import re
import sqlite3
from collections.abc import Iterator
from dataclasses import fields, replace

from collector.dataset.taken import Taken
from collector.stages.state import from_records, has_table
from collector.trajectory import Trajectory
from collector.trajectory.coverage import Coverage, JoinPlan, PartSpan, is_episode
from collector.trajectory.parts import assemble
from collector.wire.codec import encode

# Of a source that has no end. A spool holds half as many parts, so this covers all that a collector
# can send again. It takes about 120 MB of disk when full.
REMEMBERED_EPISODES = 1_000_000

_SPAN = ", ".join(PartSpan._fields)
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS waiting (id TEXT, {_SPAN}, record BLOB, UNIQUE (id, {_SPAN}));
    CREATE INDEX IF NOT EXISTS endings ON waiting (id) WHERE last;
    CREATE TABLE IF NOT EXISTS unfinished (id TEXT PRIMARY KEY, touched REAL);
    CREATE INDEX IF NOT EXISTS unfinished_by_age ON unfinished (touched);
"""
# Left to itself, SQLite would look through all the episode's parts, each time that one is added.
_WAITING_ENDING = "waiting INDEXED BY endings WHERE id = ? AND last"


class Remainder(Trajectory):
    """Steps that came after their episode was handed over without them."""

    __slots__ = ()


def is_remainder(episode: Trajectory) -> bool:
    """Also true of one that an earlier stage stored."""
    stored = episode.first_step > 0 and re.search(r"#[0-9]+\Z", episode.id)
    return isinstance(episode, Remainder) or bool(stored)


class EpisodeJoiner:
    """Joins parts into episodes, and hands each step over once.

    Steps that come after their episode was handed over are not dropped. They make an episode of
    their own, `interrupted`, whose id is `<id>#<its first part>`; see `is_remainder`.

    With a `limit`, an episode that comes again after that many others is handed over again.
    """

    def __init__(self, db: sqlite3.Connection, now: float, limit: int | None = None) -> None:
        self._db = db
        db.executescript(_SCHEMA)
        self._taken = Taken(db, limit)
        # State of version 1 has `taken`, the ids of complete episodes, and `parts`, in which a null
        # record went out with an episode that was given up on. Neither says which steps those were,
        # so both stay as they are, and nothing is added to them.
        self._has_version_1 = has_table(db, "taken")
        if self._has_version_1:
            for (record,) in db.execute("SELECT record FROM parts WHERE record IS NOT NULL"):
                self._hold(from_records([record]))
            db.execute("DELETE FROM parts WHERE record IS NOT NULL")
        db.execute("UPDATE unfinished SET touched = ?", (now,))  # time between runs does not count

    @property
    def unfinished(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM unfinished").fetchone()[0])

    def is_taken(self, id: str) -> bool:
        """Whether an episode was handed over under this id."""
        return self._taken.get(id).known or self._in_version_1("taken WHERE id = ?", id)

    def add(self, part: Trajectory, now: float) -> Trajectory | None:
        """The episode that this part completes, if any."""
        id_ = part.id
        if self._in_version_1("taken WHERE id = ?", id_) or self._in_version_1(
            "parts WHERE id = ? AND part = ? AND last = ?", id_, part.part, part.last
        ):
            return None
        coverage = self._coverage(id_)
        has_ending = part.last or coverage.end is not None
        if not (plan := coverage.add([part])).pieces:
            return None
        if is_episode(part) and not self._exists("unfinished WHERE id = ?", id_):
            self._taken.put(id_, coverage)
            return self._named(assemble(plan, lambda _: part), plan, part.part)
        if not self._hold(part):
            return None
        self._db.execute("REPLACE INTO unfinished VALUES (?, ?)", (id_, now))
        if has_ending or self._exists(_WAITING_ENDING, id_):
            return self._take(id_, only_complete=True)
        return None

    def add_whole(self, episode: Trajectory) -> None:
        """Note an episode that the caller takes as it is."""
        coverage = Coverage()
        coverage.add([episode])
        self._taken.put(episode.id, coverage)

    def overdue(self, since: float) -> Iterator[Trajectory]:
        """Give up on the episodes that have had no part after `since`."""
        query = "SELECT id FROM unfinished WHERE touched <= ? ORDER BY touched LIMIT 1"
        while row := self._db.execute(query, (since,)).fetchone():
            yield from self._give_up(row[0])

    def with_gaps(self) -> Iterator[Trajectory]:
        """Give up on the episodes that have had their last part, and lack some steps."""
        for (id_,) in self._db.execute("SELECT id FROM unfinished ORDER BY touched").fetchall():
            ended = self._taken.get(id_).end is not None
            if ended or self._exists(_WAITING_ENDING, id_):
                yield from self._give_up(id_)

    def _give_up(self, id: str) -> Iterator[Trajectory]:
        if episode := self._take(id, only_complete=False):
            yield replace(episode, last=True, interrupted=True)

    def _hold(self, part: Trajectory) -> bool:
        """False if that very part is waiting already."""
        row = (part.id, *map(int, PartSpan.of(part)), encode(part))
        insert = "INSERT OR IGNORE INTO waiting VALUES (?, ?, ?, ?, ?, ?, ?)"
        return bool(self._db.execute(insert, row).rowcount)

    def _take(self, id: str, *, only_complete: bool) -> Trajectory | None:
        run = self._db.execute
        rows = run(f"SELECT rowid, {_SPAN} FROM waiting WHERE id = ? ORDER BY rowid", (id,))
        held = [
            (row[0], PartSpan(row[1], row[2], row[3], bool(row[4]), bool(row[5]))) for row in rows
        ]
        coverage = self._coverage(id)
        plan = coverage.add([span for _, span in held])
        if only_complete and not coverage.complete:
            return None

        def part_at(source: int) -> Trajectory:
            record = run("SELECT record FROM waiting WHERE rowid = ?", held[source][:1])
            return from_records(record.fetchone())

        episode = assemble(plan, part_at) if plan.pieces else None
        run("DELETE FROM waiting WHERE id = ?", (id,))
        run("DELETE FROM unfinished WHERE id = ?", (id,))
        self._taken.put(id, coverage)
        return episode and self._named(episode, plan, held[plan.pieces[0].source][1].part)

    def _named(self, episode: Trajectory, plan: JoinPlan, first_part: int) -> Trajectory:
        if not plan.late:
            return episode
        values = {field.name: getattr(episode, field.name) for field in fields(episode)}
        values["id"] = self._taken.name_remainder(episode.id, first_part)
        return Remainder(**values)

    def _coverage(self, id: str) -> Coverage:
        coverage = self._taken.get(id)
        coverage.known = coverage.known or self._in_version_1("parts WHERE id = ?", id)
        return coverage

    def _in_version_1(self, rows: str, *values: object) -> bool:
        return self._has_version_1 and self._exists(rows, *values)

    def _exists(self, rows: str, *values: object) -> bool:
        return bool(self._db.execute(f"SELECT 1 FROM {rows} LIMIT 1", values).fetchone())
