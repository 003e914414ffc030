"""The second half of a folder's index: its finished episodes, in the order of `read`.

They are planned by the `Planner` that `read` uses, from the first half. When the folder changes,
only the episodes that gained or lost a part are planned again.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain, count, repeat
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.dataset.batches import BatchCache
from collector.dataset.episodes import Planner, StoredEpisode
from collector.dataset.packing import Place, PlacePacker
from collector.dataset.part_index import Ending, PartChanges, PartIndex
from collector.dataset.tables import LABELS, table_of
from collector.dataset.waiting import PartRun
from collector.formats.arrow import elements
from collector.trajectory import Array, reward
from collector.trajectory.parts import cut

_NUMBERS = pa.large_list(pa.int64())
# Here `reward` leaves out annotations.
EPISODES = pa.schema(
    [
        *LABELS,
        ("last_policy_version", pa.int64()),
        ("parts", _NUMBERS),  # rows of the `PartIndex`
        ("pieces", _NUMBERS),  # each `Piece` in turn; none if they are simply the parts
        ("is_late", pa.bool_()),
        ("lacks_steps", pa.bool_()),  # and so comes after all those that do not
        ("turn", pa.int64()),  # the row of the part at which `read` gives it
    ]
)

_PLACES_AT_ONCE = 16_384


def update_episodes(old: pa.Table, changes: PartChanges) -> pa.Table:
    """Raises `FileDeleted` in the rare case that it has to read a part, and that is gone."""
    parts, new_rows = changes.parts, changes.new_rows
    is_changed = pc.is_in(parts.details["id"], changes.ids).to_numpy()
    turns = new_rows[old["turn"].to_numpy()]
    stays = turns >= 0
    stays[stays] = ~is_changed[turns[stays]]
    kept = _with_rows(old.filter(stays), new_rows)
    planned = table_of(_EpisodeRows(parts).plan(np.flatnonzero(is_changed)), EPISODES)
    order = [("lacks_steps", "ascending"), ("turn", "ascending")]  # the sort is stable
    return pa.concat_tables([kept, planned]).sort_by(order).combine_chunks()


def _with_rows(episodes: pa.Table, new_rows: Array) -> pa.Table:
    starts = elements.offsets(pc.list_value_length(episodes["parts"]).to_numpy())
    rows = pa.array(new_rows[pc.list_flatten(episodes["parts"]).to_numpy()], pa.int64())
    changed = {"parts": elements.lists(starts, rows), "turn": new_rows[episodes["turn"].to_numpy()]}
    return pa.table({name: changed.get(name, episodes[name]) for name in EPISODES.names}, EPISODES)


def count_parts(parts: PartIndex, episodes: pa.Table) -> tuple[int, int]:
    """How many parts `read(unfinished=True)` would use, and how many episodes are unfinished."""
    plain = episodes["parts"].filter(pc.equal(pc.list_value_length(episodes["pieces"]), 0))
    is_other = np.ones(len(parts.places), bool)
    is_other[pc.list_flatten(plain).to_numpy()] = False
    ids = parts.details["id"]
    rows = np.flatnonzero(pc.is_in(ids, ids.filter(pa.array(is_other))).to_numpy())
    used, unfinished = len(ids) - len(rows), 0
    with closing(Planner()) as planner:
        complete = planner.complete(_EpisodeRows(parts).places(rows))
        for episode in chain(complete, planner.incomplete(unfinished=True)):
            used += episode.parts
            unfinished += not episode.plan.last
    return used, unfinished


class _EpisodeRows:
    """Makes the rows of `EPISODES`."""

    def __init__(self, parts: PartIndex) -> None:
        self._parts = parts
        self._packer, self._batches = PlacePacker(parts.files, parts.actors), BatchCache()
        self._ids, self._endings = parts.details["id"], parts.details["ending"]
        self._totals = parts.details["total"].fill_null(0).to_numpy()
        self._has_total = parts.details["total"].is_valid().to_numpy()

    def plan(self, rows: Array) -> Iterator[tuple[Any, ...]]:
        """`rows` has all the parts of some episodes."""
        places = self._parts.places
        # At an episode's first interrupted ending, `read` looks ahead for its other parts.
        backwards = rows[(places["last"] & places["interrupted"])[rows]][::-1]
        earliest = dict(zip(self._ids.take(backwards).to_pylist(), backwards.tolist(), strict=True))

        def row_of(episode: StoredEpisode, lacks_steps: bool) -> tuple[Any, ...]:
            head = episode.sources[0 if lacks_steps else -1].head
            turn = min(head.arrival, earliest.get(head.id, head.arrival))
            return (*self._describe(episode), lacks_steps, turn)

        with closing(Planner()) as planner:
            yield from map(row_of, planner.complete(self.places(rows)), repeat(False))
            yield from map(row_of, planner.incomplete(unfinished=False), repeat(True))

    def places(self, rows: Array) -> Iterator[Place]:
        for start in range(0, len(rows), _PLACES_AT_ONCE):
            chunk = rows[start : start + _PLACES_AT_ONCE]
            ids, packed = self._ids.take(chunk).to_pylist(), self._parts.places[chunk].tobytes()
            yield from map(self._packer.unpack, ids, repeat(packed), count())

    def _describe(self, episode: StoredEpisode) -> tuple[Any, ...]:
        id_, sources, plan = episode
        heads = [sources[piece.source].head for piece in plan.pieces]
        rows = [source.head.arrival for source in sources]
        if isinstance(run := sources[0], PartRun):
            rows[:1] = run.places.as_array()["arrival"].tolist()
        is_plain = isinstance(run, PartRun) or (
            len(sources) == len(heads) == 1 and heads[0].last and not (plan.late or heads[0].part)
        )
        ending, total = self._from_details(rows) if is_plain else self._from_pieces(episode)
        given = ending.given_reward
        first = next((n for n, piece in enumerate(plan.pieces) if piece.stop > piece.start), 0)
        return (
            id_, heads[-1].actor_id, ending.task_id, ending.group_id, heads[first].policy_version,
            plan.length, reward.finite(total if given is None else given),
            plan.interrupted, ending.created_ns, ending.group_size, ending.last_policy_version,
            rows, [] if is_plain else [int(n) for piece in plan.pieces for n in piece], plan.late,
        )  # fmt: skip

    def _from_details(self, rows: list[int]) -> tuple[Ending, float | None]:
        totals = [self._totals.item(row) for row in rows if self._has_total.item(row)]
        ending = Ending._make(msgpack.unpackb(self._endings[rows[-1]].as_py()))
        return ending, sum(totals) if totals else None

    def _from_pieces(self, episode: StoredEpisode) -> tuple[Ending, float | None]:
        """It reads the parts only if some are cut, or steps lie past the ending."""
        pieces = episode.plan.pieces
        places = list(episode.places())
        heads = [places[piece.source].head for piece in pieces]
        if pieces[-1].last and all(
            piece.stop - piece.start == head.length
            for piece, head in zip(pieces, heads, strict=True)
        ):
            return self._from_details([head.arrival for head in heads])
        totals = []
        for piece in pieces:
            part = cut(self._batches.part(places[piece.source]), piece)
            if (total := reward.steps_total(part)) is not None:
                totals.append(total)
        return Ending.of(part), sum(totals) if totals else None
