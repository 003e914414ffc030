"""An episode's many parts as a few large ones, or one. Memory holds one large part at a time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from collector.dataset.batches import BatchCache
from collector.dataset.fetch import Fetcher
from collector.dataset.packing import Place
from collector.errors import DamagedData
from collector.formats.rows import FileField, FileRow
from collector.limits import KIB, PART_BYTES
from collector.trajectory import Trajectory
from collector.trajectory.parts import concatenate

MOST_STEPS = 1 << 18  # in a joined part: as CSV, each step takes a line, however small it is
LOSSY_BYTES = 256 * KIB  # in one with a lossy field, as a random step reads its whole part


class _FetchedPart(NamedTuple):
    place: Place
    part: Trajectory  # perhaps without its labels
    fields: tuple[FileField, ...]  # of its steps


class JoiningReader:
    """Reads parts as they are, or joined. Ask for them in the order of their last parts."""

    def __init__(self) -> None:
        self._batches = BatchCache()
        self._fetcher = Fetcher(self._batches)

    def close(self) -> None:
        self._fetcher.close()

    def as_stored(self, place: Place) -> Trajectory:
        return self._fetcher.decoded(place)

    def joined(self, places: Iterable[Place]) -> Iterator[Trajectory]:
        """A joinable episode. Its parts are numbered without gaps, as release 0.1.0 needs."""
        parts = (part for held in self._neighbours(places) for part in self._join(held))
        return (replace(part, part=number) for number, part in enumerate(parts))

    def _neighbours(self, places: Iterable[Place]) -> Iterator[list[_FetchedPart]]:
        """The parts, in lists that are each small enough to become one part."""
        held: list[_FetchedPart] = []
        size = steps = 0
        for place in places:
            row = FileRow.of(self._fetcher.unlabelled(place))
            fields = tuple(field for field in row.file_schema.fields if field.section == "steps")
            most_bytes = LOSSY_BYTES if any(field.lossy for field in fields) else PART_BYTES
            if held and (size + row.size > most_bytes or steps + len(row.part) > MOST_STEPS):
                yield held
                held, size, steps = [], 0, 0
            held.append(_FetchedPart(place, row.part, fields))
            size, steps = size + row.size, steps + len(row.part)
        yield held

    def _join(self, held: list[_FetchedPart]) -> list[Trajectory]:
        if not held[0].part.first_step and held[-1].part.last:  # all of it, so `read` does the same
            with suppress(DamagedData):  # its parts disagree on a type, and must stay apart
                return [self._concatenate(held)]
        # Where a field's type changes, the common one depends on all the episode's parts.
        return [self._concatenate(list(alike)) for _, alike in groupby(held, attrgetter("fields"))]

    def _concatenate(self, held: list[_FetchedPart]) -> Trajectory:
        *before, last = held
        labelled = last.part if last.part.last else self._batches.part(last.place)
        return concatenate([*(each.part for each in before), labelled])
