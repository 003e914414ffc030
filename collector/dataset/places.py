"""Finding the parts in a folder's files. A scan reads the `Head` of each, and no field."""

import heapq
import marshal
import sqlite3
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count, groupby, islice, repeat
from operator import attrgetter
from typing import TypeVar

from collector.dataset.packing import PackedPlaces, Place, PlacePacker
from collector.dataset.store import FileDeleted, ListedFile, warn_deleted
from collector.dataset.taken import scratch_database
from collector.errors import CollectorError
from collector.formats.base import Head
from collector.formats.folder.listing import FileName

T = TypeVar("T")  # a `Place`, or something else with a `head`

_CHUNK_PLACES = 900  # an old SQLite takes 999 values in a statement
# `interrupted` has the episodes whose interrupted ending was met, and `later` their parts after it.
# `rest` has all other places, a chunk in each row.
_LOOKAHEAD_SCHEMA = """
    CREATE TABLE interrupted (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE later (id TEXT, place);
    CREATE INDEX by_id ON later (id);
    CREATE TABLE rest (ids, places);
"""
_arrival = attrgetter("head.arrival")
_as_place = partial(tuple.__new__, Place)  # with no Python call for each part


def scan(
    files: Iterable[ListedFile], on_deleted: Callable[[ListedFile], None] = warn_deleted
) -> Iterator[Place]:
    """Every part in these files, in the order in which their writer got them."""
    return in_arrival_order(files, _scan_file, on_deleted)


def in_arrival_order(
    files: Iterable[ListedFile],
    batches_of: Callable[[ListedFile], Iterator[list[T]]],
    on_deleted: Callable[[ListedFile], None],
) -> Iterator[T]:
    """`scan`, for a reader that takes more than the place of each part."""

    def while_left(file: ListedFile) -> Iterator[list[T]]:
        try:
            with file.reading():
                yield from filter(None, batches_of(file))
        except FileDeleted:
            on_deleted(file)

    for _, commit in groupby(files, commit_of):
        yield from chain.from_iterable(_merge(map(while_left, commit)))


def _merge(files: Iterable[Iterator[list[T]]]) -> Iterator[list[T]]:
    """The batches of one commit's files, cut and ordered so that their parts are by arrival."""
    heap = [
        (_arrival(batch[0]), number, 0, batch, file)
        for number, file in enumerate(files)
        if (batch := next(file, []))
    ]
    heapq.heapify(heap)
    while heap:
        _, number, start, batch, file = heapq.heappop(heap)
        stop = bisect_left(batch, heap[0][0], start + 1, key=_arrival) if heap else len(batch)
        yield batch[start:stop]
        if stop == len(batch):
            stop, batch = 0, next(file, [])
        if batch:
            heapq.heappush(heap, (_arrival(batch[stop]), number, stop, batch, file))


def commit_of(file: ListedFile) -> tuple[str, int | str]:
    """The same for the files of one commit. In a bucket, each uploader numbers its own."""
    folder, _, bare = file.name.rpartition("/")
    name = FileName.parse(bare)
    return folder, name.commit if name else bare


def _scan_file(file: ListedFile) -> Iterator[list[Place]]:
    for batch, heads in file.open().scan():
        yield list(map(_as_place, zip(heads, repeat(file), repeat(batch), count())))


class Lookahead:
    """The places of a scan, with a way to ask for an episode's later parts before their turn.

    An interrupted episode may be a fragment of one that was stored later. So at the first of them
    the rest of the scan is run, and its places wait in a database. The parts that follow an
    interrupted ending then come from `fuller_first` alone, so call it for each such ending.
    """

    def __init__(self, places: Iterable[Place]) -> None:
        self._places = iter(places)
        self._db: sqlite3.Connection | None = None
        self._packer = PlacePacker()
        self._damage: CollectorError | None = None

    def __iter__(self) -> Iterator[Place]:
        try:
            yield from self._places
            if self._db:
                for ids, packed in self._db.execute("SELECT * FROM rest ORDER BY rowid"):
                    yield from map(self._packer.unpack, marshal.loads(ids), repeat(packed), count())
        finally:
            if self._db:
                self._db.close()
        if self._damage:
            raise self._damage

    def fuller_first(self, place: Place) -> list[Place]:
        """This place. If it ends an interrupted episode, that episode's later parts come first."""
        if not _is_interrupted_ending(place.head):
            return [place]
        db = self._db = self._db or self._scan_rest(place.head.id)
        rows = db.execute("SELECT place FROM later WHERE id = ? ORDER BY rowid", (place.head.id,))
        later = PackedPlaces(self._packer, place.head.id, b"".join(packed for (packed,) in rows))
        return sorted([place, *later], key=_interrupted_last)

    def _scan_rest(self, interrupted_id: str) -> sqlite3.Connection:
        db = scratch_database()
        db.executescript(_LOOKAHEAD_SCHEMA)
        db.execute("INSERT INTO interrupted VALUES (?)", (interrupted_id,))
        places = self._until_damage()
        while chunk := list(islice(places, _CHUNK_PLACES)):
            query = f"SELECT id FROM interrupted WHERE id IN ({', '.join('?' * len(chunk))})"
            interrupted = {id_ for (id_,) in db.execute(query, [place.head.id for place in chunk])}
            ids, rest = [], bytearray()
            for place in chunk:
                head, packed = place.head, self._packer.pack(place)
                if head.id in interrupted:
                    db.execute("INSERT INTO later VALUES (?, ?)", (head.id, packed))
                    continue
                ids.append(head.id)
                rest += packed
                if _is_interrupted_ending(head):
                    interrupted.add(head.id)
                    db.execute("INSERT INTO interrupted VALUES (?)", (head.id,))
            db.execute("INSERT INTO rest VALUES (?, ?)", (marshal.dumps(ids), rest))
        return db

    def _until_damage(self) -> Iterator[Place]:
        try:
            yield from self._places
        except CollectorError as error:  # what lies before the damage is still given
            self._damage = error


def _is_interrupted_ending(head: Head) -> bool:
    return head.last and head.interrupted


def _interrupted_last(place: Place) -> tuple[bool, int]:
    """Sorts interrupted endings after all other parts, and the furthest of them first."""
    head = place.head
    return (True, -head.first_step - head.length) if _is_interrupted_ending(head) else (False, 0)


def fuller_first(places: Iterable[Place]) -> Iterator[Place]:
    """These places, except that no interrupted ending comes before a fuller copy of its episode."""
    ahead = Lookahead(places)
    for place in ahead:
        if place.head.interrupted:
            yield from ahead.fuller_first(place)
        else:
            yield place
