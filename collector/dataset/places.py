"""Finding the parts in a folder's files. A scan reads the `Head` of each, and no field."""

import heapq
import logging
import marshal
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from collector.dataset.taken import scratch_database
from collector.errors import CollectorError, UsageError
from collector.formats.base import ByteRange, Head
from collector.formats.folder.listing import FileName, committed_files, is_folder
from collector.formats.folder.reader import StoredFile, is_data_file

log = logging.getLogger("collector")


class Place(NamedTuple):
    """A stored part, and where it is."""

    head: Head
    path: Path
    batch: ByteRange
    row: int


def files_of(path: Path) -> list[Path]:
    """The data files that a user means by `path`. They are opened later, so they are absolute."""
    if is_data_file(path):
        return [path.absolute()]
    if is_folder(path):
        return committed_files(path.absolute())
    if str(path).startswith(("tcp:/", "ipc:/", "nats:/")):  # not shown: it may hold a secret
        raise UsageError("this needs a folder, and not a URL: collector.subscribe takes those")
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder, or an .arrow or .csv file")
    inner = (child for child in sorted(path.iterdir()) if (child / "_commit").exists())
    hint = next((f": did you mean {child}?" for child in inner), "")
    raise UsageError(f"{path} is not a folder of trajectories{hint}")


def scan(paths: Iterable[Path]) -> Iterator[Place]:
    """Every part in these files, in the order in which their writer got them."""
    for _, commit in groupby(paths, commit_of):
        yield from heapq.merge(*map(_scan_file, commit), key=lambda place: place.head.arrival)


def commit_of(path: Path) -> object:
    name = FileName.parse(path.name)
    return (path.parent, name.commit) if name else path


def _scan_file(path: Path) -> Iterator[Place]:
    try:
        for batch, heads in StoredFile(path).scan():
            for row, head in enumerate(heads):
                yield Place(head, path, batch, row)
    except FileNotFoundError:
        warn_deleted(path)


def warn_deleted(path: Path) -> None:
    """Old files may be deleted at any time, also between a reader's listing and its reading."""
    log.warning("%s was deleted before it was read: going on with what is left", path)


class Lookahead:
    """The places of a scan, with a way to ask for an episode's later parts before their turn.

    An interrupted episode may be a fragment of one that was stored later. So at the first of them
    the rest of the scan is run, and its places wait in a database.
    """

    def __init__(self, places: Iterable[Place]) -> None:
        self._places = iter(places)
        self._rest: sqlite3.Connection | None = None
        self._turn = 0  # the row of `_rest` that was given last
        self._paths: list[Path] = []
        self._damage: CollectorError | None = None

    def __iter__(self) -> Iterator[Place]:
        try:
            yield from self._places
            query = "SELECT rowid, place FROM rest WHERE rowid > ? ORDER BY rowid LIMIT 1"
            while self._rest and (row := self._rest.execute(query, (self._turn,)).fetchone()):
                self._turn, packed = row
                yield self._unpack(packed)
        finally:
            if self._rest:
                self._rest.close()
        if self._damage:
            raise self._damage

    def fuller_first(self, place: Place) -> list[Place]:
        """This place. If it ends an interrupted episode, that episode's later parts come first."""
        if not (place.head.last and place.head.interrupted):
            return [place]
        rest = self._rest = self._rest or self._scan_rest()
        theirs, values = "FROM rest WHERE id = ? AND rowid > ?", (place.head.id, self._turn)
        rows = rest.execute(f"SELECT place {theirs} ORDER BY rowid", values).fetchall()
        rest.execute(f"DELETE {theirs}", values)
        return sorted([place, *(self._unpack(packed) for (packed,) in rows)], key=_interrupted_last)

    def _scan_rest(self) -> sqlite3.Connection:
        rest = scratch_database()
        rest.executescript("CREATE TABLE rest (id TEXT, place); CREATE INDEX by_id ON rest (id);")
        numbers: dict[Path, int] = {}
        try:
            for head, path, batch, row in self._places:
                number = numbers.setdefault(path, len(numbers))
                packed = marshal.dumps((tuple(head), number, batch, row))
                rest.execute("INSERT INTO rest VALUES (?, ?)", (head.id, packed))
        except CollectorError as error:  # what lies before the damage is still given
            self._damage = error
        self._paths = list(numbers)
        return rest

    def _unpack(self, packed: bytes) -> Place:
        head, path, batch, row = marshal.loads(packed)
        return Place(Head(*head), self._paths[path], batch, row)


def _interrupted_last(place: Place) -> tuple[bool, int]:
    """Sorts interrupted endings after all other parts, and the furthest of them first."""
    head = place.head
    return (True, -head.first_step - head.length) if head.last and head.interrupted else (False, 0)


def fuller_first(places: Iterable[Place]) -> Iterator[Place]:
    """These places, except that no interrupted ending comes before a fuller copy of its episode."""
    ahead = Lookahead(places)
    for place in ahead:
        yield from ahead.fuller_first(place)
