"""Fetching planned episodes. A batch is not decoded again for each episode with a part in it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collector.dataset.batches import BatchCache
from collector.dataset.episodes import StoredEpisode
from collector.dataset.packing import BatchKey, Place
from collector.dataset.spill import Spill, SpilledBatch, StepForm
from collector.dataset.waiting import PartRun
from collector.formats.base import Head
from collector.limits import PART_BYTES
from collector.trajectory import Trajectory
from collector.trajectory.coverage import JoinPlan
from collector.trajectory.large import even_parts
from collector.trajectory.parts import concatenate, cut, join_pieces


class Fetcher:
    """Fetches episodes in any order. It is for one thread of one process.

    An episode takes its labels and `final` from its last piece, so that part is decoded from its
    batch, as a whole episode is. Of the other parts it needs only the steps. When the first of
    those is needed its batch is spilled, and stays so until each of them has been read.

    With `wanted`, only the rows that it lists are spilled.
    """

    def __init__(
        self, batches: BatchCache, wanted: Mapping[BatchKey, Sequence[int]] | None = None
    ) -> None:
        self._batches, self._wanted = batches, wanted
        self._spill = Spill()
        self._spilled: dict[BatchKey, SpilledBatch] = {}

    def close(self) -> None:
        self._spill.close()

    def episode(self, stored: StoredEpisode) -> Trajectory:
        """Raises `FileDeleted`, as `stretches` does."""
        return join_pieces(stored.plan, self._pieces(stored, stored.plan))

    def stretches(self, stored: StoredEpisode) -> list[Trajectory]:
        """The episode, cut at its gaps."""
        stretches = [concatenate(self._pieces(stored, plan)) for plan in stored.plan.stretches()]
        if not stretches[-1].last:  # these steps lie past the episode's ending, or came without it
            stretches[-1] = replace(stretches[-1], last=True, interrupted=True)
        return stretches

    def parts(self, stored: StoredEpisode) -> Iterator[Trajectory]:
        """The episode's steps in `even_parts`, with its id. Any other label may be missing."""
        for part in even_parts(self._each_piece(stored, stored.plan)):
            yield part if part.id == stored.id else replace(part, id=stored.id)

    def _pieces(self, stored: StoredEpisode, plan: JoinPlan) -> list[Trajectory]:
        pieces = list(self._each_piece(stored, plan))
        if pieces[-1].id != stored.id:
            pieces[-1] = replace(pieces[-1], id=stored.id)
        return pieces

    def _each_piece(self, stored: StoredEpisode, plan: JoinPlan) -> Iterator[Trajectory]:
        for piece in plan.pieces:
            if isinstance(source := stored.sources[piece.source], PartRun):
                yield from self._run(source)
            elif piece is plan.pieces[-1]:
                yield cut(self.decoded(source), piece)
            else:
                yield cut(self.unlabelled(source), piece)

    def decoded(self, place: Place) -> Trajectory:
        part = self._batches.part(place)
        if not place.head.last and (batch := self._spilled.get(place.key)):
            self._take(batch, place)  # or its batch would wait for it
        return part

    def unlabelled(self, place: Place) -> Trajectory:
        """The part, perhaps with no more than its steps and what its `Head` says."""
        if not place.head.last:
            batch = self._spilled.get(place.key) or self._spill_batch(place)
            if batch and (data := self._take(batch, place)):
                return _part(place.head, batch.steps(data))
        return self._batches.part(place)

    def _take(self, batch: SpilledBatch, place: Place) -> bytes:
        data = batch.take(place.row)
        if not batch.unread:
            self._remove(place.key)
        return data

    def _run(self, run: PartRun) -> Iterator[Trajectory]:
        """Its parts, as `unlabelled` gives them. Dense neighbours of one form come as one."""
        rows: list[bytes] = []
        form, size = None, 0
        for n, (key, row) in enumerate(run.places.rows()):
            batch = self._spilled.get(key) or self._spill_batch(run.places[n])
            if batch and batch.form and (data := batch.take(row)):
                if batch.form is not form or (size := size + len(data)) > PART_BYTES:
                    yield from _as_one(run, n, form, rows)
                    form, rows, size = batch.form, [], len(data)
                rows.append(data)
                if not batch.unread:
                    self._remove(key)
            else:
                yield from _as_one(run, n, form, rows)
                form, rows = None, []
                yield self.unlabelled(run.places[n])
        yield from _as_one(run, len(run.places), form, rows)

    def _spill_batch(self, place: Place) -> SpilledBatch | None:
        key = place.key
        parts = self._batches.load(place.file, place.batch)
        kept = ~(endings := parts.endings())
        if self._wanted is not None:
            kept &= np.isin(np.arange(len(kept)), self._wanted.get(key, ()))
        if np.count_nonzero(kept) < 2 or not (batch := self._spill.add(parts, kept)):
            return None
        if not endings.any():
            self._batches.drop(place.file, place.batch)
        self._spilled[key] = batch
        return batch

    def _remove(self, key: BatchKey) -> None:
        self._spill.remove(self._spilled.pop(key))


def _as_one(run: PartRun, stop: int, form: StepForm | None, rows: list[bytes]) -> list[Trajectory]:
    """The parts of a run just before its part `stop`, whose steps are in `rows`, if any."""
    if form is None:
        return []
    head, data = run.places[stop - len(rows)].head, b"".join(rows)
    return [_part(head._replace(length=len(data) // form.dtype.itemsize), form.steps(data))]


def _part(head: Head, steps: dict[str, Any]) -> Trajectory:
    return Trajectory(
        id=head.id,
        actor_id=head.actor_id,
        steps=steps,
        policy_version=head.policy_version,
        part=head.part,
        first_step=head.first_step,
        last=head.last,
        interrupted=head.interrupted,
        length=head.length,
    )
