"""Where a folder's parts are, and which episodes can be joined. Both wait in a database."""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NoReturn

from collector.dataset.packing import Place, PlacePacker
from collector.dataset.places import scan
from collector.dataset.store import ListedFile
from collector.dataset.taken import scratch_database
from collector.stages.compact.commits import FolderCommit
from collector.trajectory.coverage import Part, follows_on

# `joinable` has the first and the last commit of each such episode, and the row of its ending.
_SCHEMA = """
    CREATE TABLE parts (id TEXT, in_commit INT, place BLOB);
    CREATE INDEX by_commit ON parts (in_commit);
    CREATE TABLE joinable (id TEXT PRIMARY KEY, first INT, last INT, ending INT) WITHOUT ROWID;
"""
# A joined episode takes the turn of its ending, which is when `read` gives it.
_IN_NEW_ORDER = """
    SELECT coalesce(ending, parts.rowid) AS turn, ending IS NOT NULL, parts.id, place
    FROM parts LEFT JOIN joinable ON parts.id = joinable.id AND first >= :first AND last <= :last
    WHERE in_commit BETWEEN :first AND :last ORDER BY turn, parts.rowid
"""


def stop_if_deleted(file: ListedFile) -> NoReturn:
    raise file.deleted()


class FolderParts:
    """The parts that a folder had when it was listed, less those of the episodes to drop.

    An episode is *joinable* if it has several parts, which came once each, in order, from its first
    step to its ending. Joining those cannot change what a reader gets.
    """

    def __init__(self) -> None:
        self._db = scratch_database()
        self._db.executescript(_SCHEMA)
        self._packer = PlacePacker()
        self.dropped: dict[str, set[int]] = {}  # the commits that have each episode's parts

    def close(self) -> None:
        self._db.close()

    def add(
        self,
        commits: Iterable[FolderCommit],
        drop: Container[str],
        on_commit: Callable[[FolderCommit], None],
    ) -> None:
        """Call it once."""

        def rows() -> Iterator[tuple[str, int, bytes]]:
            for commit in commits:
                for place in scan(commit.files, stop_if_deleted):
                    if place.head.id in drop:
                        self.dropped.setdefault(place.head.id, set()).add(commit.last)
                    else:
                        yield place.head.id, commit.last, self._packer.pack(place)
                on_commit(commit)

        self._db.executemany("INSERT INTO parts VALUES (?, ?, ?)", rows())
        by_id = self._db.execute("SELECT id, in_commit, rowid, place FROM parts ORDER BY id, rowid")
        joinable = (self._if_joinable(id_, own) for id_, own in groupby(by_id, itemgetter(0)))
        self._db.executemany("INSERT INTO joinable VALUES (?, ?, ?, ?)", filter(None, joinable))

    def _if_joinable(self, id: str, rows: Iterator[Any]) -> tuple[str, int, int, int] | None:
        first, stop = None, 0
        for _, commit, row, packed in rows:
            head = self._packer.unpack(id, packed, 0).head
            if first is not None and _ends_at(head, stop):
                return None if next(rows, None) else (id, first, commit, row)
            if not follows_on(head, stop):
                break
            first, stop = commit if first is None else first, stop + head.length
        return None

    def joinable_spans(self) -> list[tuple[int, int]]:
        """The first and the last commit of the joinable episodes."""
        return self._db.execute("SELECT DISTINCT first, last FROM joinable").fetchall()

    def in_new_order(self, first: int, last: int) -> Iterator[tuple[bool, Iterator[Place]]]:
        """The parts of some commits: True and all those of an episode to join, or False and one."""
        rows = self._db.execute(_IN_NEW_ORDER, {"first": first, "last": last})
        for (_, is_joined), own in groupby(rows, itemgetter(0, 1)):
            yield bool(is_joined), (self._packer.unpack(row[2], row[3], 0) for row in own)


def _ends_at(part: Part, start: int) -> bool:
    return part.last and part.first_step == start
