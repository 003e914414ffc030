"""Joins a stage's parts into episodes, by the rules of `trajectory/joiner.py`.

All that waits is in the database, so memory holds one episode, or a part of a large one. Nothing
here commits.
"""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from collector.dataset.taken import Taken
from collector.stages.state import from_records, has_table
from collector.trajectory import Trajectory
from collector.trajectory.coverage import Coverage, JoinPlan, PartSpan
from collector.trajectory.joiner import Joiner
from collector.trajectory.large import AnyEpisode, LargeEpisode, join_unless_large
from collector.trajectory.parts import cut, join_pieces
from collector.wire.codec import encode

# How many episodes a stage remembers of a live source. A spool holds at most half as many parts,
# so this covers all that a collector can send again. They take about 120 MB of disk.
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
    """Whether this is a `Remainder`, or was one before an earlier stage stored it."""
    stored = episode.first_step > 0 and re.search(r"#[0-9]+\Z", episode.id)
    return isinstance(episode, Remainder) or bool(stored)


class _PartInDatabase(NamedTuple):
    part: int
    first_step: int
    length: int
    last: bool
    interrupted: bool
    row: int


class EpisodeJoiner(Joiner[Trajectory | _PartInDatabase, AnyEpisode]):
    """A `Joiner` that remembers, from run to run, what it has handed over.

    Steps that come after their episode was handed over make an episode of their own,
    `interrupted`, whose id is `<id>#<its first part>`; see `is_remainder`.

    With a `limit`, an episode that comes again after that many others is handed over again.

    A `LargeEpisode` reads the parts that waited for it. They stay until the next part is added, the
    next episode is handed over, or `drop_large` is called, which must happen before a commit.
    """

    def __init__(self, db: sqlite3.Connection, now: float, limit: int | None = None) -> None:
        self._db = db
        self._large: str | None = None  # the id of the `LargeEpisode` that can still be read
        db.executescript(_SCHEMA)
        self._taken = Taken(db, limit)
        # State of version 1 has `taken`, the ids of complete episodes, and `parts`, in which a null
        # record went out with an episode that was given up on. Neither says which steps those were,
        # so both stay as they are, and nothing is added to them.
        self._has_version_1 = has_table(db, "taken")
        if self._has_version_1:
            for (record,) in db.execute("SELECT record FROM parts WHERE record IS NOT NULL"):
                self._store(from_records([record]))
            db.execute("DELETE FROM parts WHERE record IS NOT NULL")
        db.execute("UPDATE unfinished SET touched = ?", (now,))  # time between runs does not count

    @property
    def unfinished(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM unfinished").fetchone()[0])

    def is_taken(self, id: str) -> bool:
        """Whether an episode was handed over under this id."""
        return self._taken.get(id).known or self._in_version_1("taken WHERE id = ?", id)

    def add(self, part: Trajectory, now: float) -> AnyEpisode | None:
        """The episode that this part completes, if any."""
        self.drop_large()
        if self._in_version_1("taken WHERE id = ?", part.id) or self._in_version_1(
            "parts WHERE id = ? AND part = ? AND last = ?", part.id, part.part, part.last
        ):
            return None
        return self.join(part.id, part, now)

    def add_whole(self, episode: Trajectory) -> None:
        """Note an episode that the caller takes as it is."""
        coverage = Coverage()
        coverage.add([episode])
        self._taken.put(episode.id, coverage)

    def with_gaps(self) -> Iterator[AnyEpisode]:
        """Give up on the episodes that have had their last part, and lack some steps."""
        for (id_,) in self._db.execute("SELECT id FROM unfinished ORDER BY touched").fetchall():
            ended = self._taken.get(id_).end is not None
            if (ended or self._holds_ending(id_)) and (episode := self.give_up(id_)):
                yield episode

    def give_up(self, id: str) -> AnyEpisode | None:
        self.drop_large()
        return super().give_up(id)

    def drop_large(self) -> None:
        if self._large is not None:
            self._db.execute("DELETE FROM waiting WHERE id = ?", (self._large,))
            self._large = None

    def _note_taken(self, id: str, coverage: Coverage) -> None:
        self._taken.put(id, coverage)

    def _is_open(self, id: str) -> bool:
        return self._exists("unfinished WHERE id = ?", id)

    def _hold(self, id: str, part: Trajectory | _PartInDatabase, now: float) -> bool:
        assert isinstance(part, Trajectory)
        if is_new := self._store(part):
            self._db.execute("REPLACE INTO unfinished VALUES (?, ?)", (id, now))
        return is_new

    def _store(self, part: Trajectory) -> bool:
        row = (part.id, *map(int, PartSpan.of(part)), encode(part))
        insert = "INSERT OR IGNORE INTO waiting VALUES (?, ?, ?, ?, ?, ?, ?)"
        return bool(self._db.execute(insert, row).rowcount)

    def _holds_ending(self, id: str) -> bool:
        return self._exists(_WAITING_ENDING, id)

    def _held(self, id: str) -> list[_PartInDatabase]:
        query = f"SELECT {_SPAN}, rowid FROM waiting WHERE id = ? ORDER BY rowid"
        return [
            _PartInDatabase(part, first_step, length, bool(last), bool(interrupted), row)
            for part, first_step, length, last, interrupted, row in self._db.execute(query, (id,))
        ]

    def _release(self, id: str, *, used: bool) -> None:
        if id != self._large:
            self._db.execute("DELETE FROM waiting WHERE id = ?", (id,))
        self._db.execute("DELETE FROM unfinished WHERE id = ?", (id,))

    def _silent_episode(self, since: float) -> str | None:
        query = "SELECT id FROM unfinished WHERE touched <= ? ORDER BY touched LIMIT 1"
        row = self._db.execute(query, (since,)).fetchone()
        return row[0] if row else None

    def _episode(
        self,
        id: str,
        plan: JoinPlan,
        parts: Sequence[Trajectory | _PartInDatabase],
        *,
        given_up: bool,
    ) -> AnyEpisode:
        def piece_at(number: int) -> Trajectory:
            piece = plan.pieces[number]
            if not isinstance(part := parts[piece.source], Trajectory):
                query = "SELECT record FROM waiting WHERE rowid = ? AND id = ?"
                part = from_records(self._db.execute(query, (part.row, id)).fetchone())
            return cut(part, piece)

        def join(pieces: Sequence[Trajectory]) -> Trajectory:
            episode = join_pieces(plan, pieces)
            if plan.late:
                values = {field.name: getattr(episode, field.name) for field in fields(episode)}
                values["id"] = self._taken.name_remainder(id, parts[plan.pieces[0].source].part)
                episode = Remainder(**values)
            return replace(episode, last=True, interrupted=True) if given_up else episode

        episode = join_unless_large(len(plan.pieces), piece_at, join, plan.length)
        if isinstance(episode, LargeEpisode):
            self._large = id
        return episode

    def _coverage(self, id: str) -> Coverage:
        coverage = self._taken.get(id)
        coverage.known = coverage.known or self._in_version_1("parts WHERE id = ?", id)
        return coverage

    def _in_version_1(self, rows: str, *values: object) -> bool:
        return self._has_version_1 and self._exists(rows, *values)

    def _exists(self, rows: str, *values: object) -> bool:
        return bool(self._db.execute(f"SELECT 1 FROM {rows} LIMIT 1", values).fetchone())
