"""The places of the parts whose episodes are not complete yet."""

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from collector.dataset.packing import PLACE_BYTES, PackedPlaces, Place, PlacePacker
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
class WaitingParts:
    """What is known of the parts that wait, without looking at each."""

    is_late: bool  # other steps of the episode have been taken
    is_run: bool
    steps: int = 0
    end: int | None = None  # of the first ending that came
    held: bytearray = field(default_factory=bytearray)  # its places that are not in the database


class Waiting:
    """Keeps each open episode's places, packed. Past `_HELD_BYTES` they move to the database."""

    def __init__(self, db: sqlite3.Connection) -> None:
        db.executescript("CREATE TABLE waiting (id, places); CREATE INDEX by_id ON waiting (id);")
        self._db = db
        self._packer = PlacePacker()
        self._holding: dict[str, WaitingParts] = {}
        self._held_bytes = 0
        self._has_moved = False
        self.episodes: dict[str, WaitingParts] = {}  # in the order of their first parts

    def extend_runs(self, places: Iterable[Place]) -> Iterator[Place]:
        """Adds the places that go on with an open episode's run, and gives the others.

        Most parts of a vector of environments are seen by nothing else.
        """
        episodes, pack = self.episodes, self._packer.pack
        for place in places:
            head = place.head
            episode = episodes.get(head.id)
            if episode and episode.is_run and episode.held and follows_on(head, episode.steps):
                episode.steps += head.length
                episode.held += pack(place)
                self._held_bytes += PLACE_BYTES
                if self._held_bytes > _HELD_BYTES:
                    self._move()
            else:
                yield place

    def add(self, episode: WaitingParts, place: Place) -> None:
        head = place.head
        episode.is_run = episode.is_run and follows_on(head, episode.steps)
        if head.last and episode.end is None:
            episode.end = head.first_step + head.length
        episode.steps += head.length
        self._holding[head.id] = episode
        episode.held += self._packer.pack(place)
        self._held_bytes += PLACE_BYTES
        if self._held_bytes > _HELD_BYTES:
            self._move()

    def _move(self) -> None:
        for id_, episode in self._holding.items():
            self._db.execute("INSERT INTO waiting VALUES (?, ?)", (id_, episode.held))
            episode.held = bytearray()
        self._holding, self._held_bytes, self._has_moved = {}, 0, True

    def places(self, id: str) -> PackedPlaces:
        return PackedPlaces(self._packer, id, b"".join(self._packed(id)))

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
