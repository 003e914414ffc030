"""The places of the parts whose episodes are not complete yet."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from collector.dataset.packing import PackedPlaces, Place, PlacePacker
from collector.formats.base import Head
from collector.limits import MIB
from collector.trajectory.coverage import follows_on

_HELD_BYTES = 32 * MIB


class PartRun(NamedTuple):
    """All of an episode's parts but its ending, where each follows on from the one before.

    To the rule of joining they are one part, which `head` describes.
    """

    head: Head
    places: PackedPlaces


@dataclass(slots=True)
class OpenEpisode:
    """What is known of the parts that wait, without looking at each."""

    steps: int = 0
    end: int | None = None  # of the first ending that came
    is_run: bool = True
    held: bytearray = field(default_factory=bytearray)  # its places that are not in the database


class Waiting:
    """Keeps each open episode's places, packed. Past `_HELD_BYTES` they move to the database."""

    def __init__(self, db: sqlite3.Connection) -> None:
        db.executescript("CREATE TABLE waiting (id, places); CREATE INDEX by_id ON waiting (id);")
        self._db = db
        self._packer = PlacePacker()
        self._holding: dict[str, OpenEpisode] = {}
        self._held_bytes = 0
        self._has_moved = False
        self.episodes: dict[str, OpenEpisode] = {}  # in the order of their first parts

    def add(self, episode: OpenEpisode, place: Place) -> None:
        head = place.head
        if head.last or not follows_on(head, episode.steps):
            episode.is_run = False
        if head.last and episode.end is None:
            episode.end = head.first_step + head.length
        episode.steps += head.length
        if not episode.held:
            self._holding[head.id] = episode
        episode.held += (packed := self._packer.pack(place))
        self._held_bytes += len(packed)
        if self._held_bytes > _HELD_BYTES:
            self._move()

    def _move(self) -> None:
        for id_, episode in self._holding.items():
            self._db.execute("INSERT INTO waiting VALUES (?, ?)", (id_, episode.held))
            episode.held = bytearray()
        self._holding, self._held_bytes, self._has_moved = {}, 0, True

    def places(self, id: str) -> PackedPlaces:
        return self._packer.places(id, b"".join(self._packed(id)))

    def run(self, id: str) -> PartRun:
        """Only for an episode that `is_run`."""
        places = self.places(id)
        return PartRun(places[0].head._replace(length=self.episodes[id].steps), places)

    def remove(self, id: str) -> None:
        self._held_bytes -= len(self.episodes.pop(id).held)
        self._holding.pop(id, None)
        if self._has_moved:
            self._db.execute("DELETE FROM waiting WHERE id = ?", (id,))

    def _packed(self, id: str) -> Iterator[bytes | bytearray]:
        if self._has_moved:
            query = "SELECT places FROM waiting WHERE id = ? ORDER BY rowid"
            yield from (places for (places,) in self._db.execute(query, (id,)))
        yield self.episodes[id].held
