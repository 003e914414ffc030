"""Dedupe: exactly which parts of each writer this spool has stored, as runs of `seq`.

A higher number proves nothing about a lower one, which may still be on its way through another
collector. So a part is a duplicate only if its own number is here. Whatever is forgotten, to keep
the table small, is stored again if it comes again.

Silence is measured while the collector runs: neither downtime nor a jump of the clock forgets a
writer.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from collector.errors import BadMessage
from collector.spool.checkpoint import SavedWriter
from collector.spool.entry import Entry
from collector.trajectory.ranges import Ranges, limit_runs, runs_of

MAX_WRITERS = 100_000
MAX_RUNS = 200_000  # of all writers together; one whose records all come this way has one
_CLOSED_SECONDS = 60.0  # frames that a closed writer sent may still be on their way
_CROWDED_SECONDS = 600.0  # how long silent writers are kept once the table is nearly full


@dataclass(slots=True)
class KnownWriter:
    id: bytes
    heard: float
    closed: bool = False
    stored: Ranges = field(default_factory=Ranges)  # the parts that have been synced
    unsynced: Ranges | None = None  # a checkpoint must not name these
    pending: int = 0  # its entries in the spool
    # All of them are ranked as this actor, whatever they say (a client may forward others'
    # trajectories), because the ranking keeps order only within an actor.
    actor_id: str = ""


class Writers:
    """The writers that the spool remembers. One with pending records is never forgotten."""

    def __init__(self, saved: Mapping[bytes, SavedWriter], now: float) -> None:
        self._writers = {
            id: KnownWriter(id, now - state.silent_seconds, state.closed, Ranges(state.stored))
            for id, state in saved.items()
        }

    def __len__(self) -> int:
        return len(self._writers)

    def __getitem__(self, id: bytes) -> KnownWriter:
        return self._writers[id]

    def hold(self, entry: Entry) -> None:
        writer = self._writers[entry.writer]
        if not writer.pending:
            writer.actor_id = entry.actor_id
        elif entry.actor_id != writer.actor_id:
            entry.recorded_by = sys.intern(entry.actor_id)
        writer.pending += 1
        entry.writer, entry.actor_id = writer.id, writer.actor_id  # shared by all its entries

    def hear(self, id: bytes, now: float) -> KnownWriter:
        writer = self._writers.get(id)
        if writer is None:
            if len(self._writers) >= MAX_WRITERS:
                raise BadMessage(f"{MAX_WRITERS} writers are open, which is the limit", "busy")
            writer = self._writers[id] = KnownWriter(id, now)
        writer.heard = now
        return writer

    def new_parts(self, writer: KnownWriter, seqs: Sequence[int]) -> list[range]:
        """The places among these numbers of the parts that are no duplicates."""
        places = writer.stored.places_missing(seqs)
        if unsynced := writer.unsynced:
            places = [
                run[new.start : new.stop]
                for run in places
                for new in unsynced.places_missing(seqs[run.start : run.stop])
            ]
        return places

    def note_appended(self, entry: Entry) -> None:
        writer = self._writers[entry.writer]
        writer.unsynced = writer.unsynced or Ranges()
        writer.unsynced.add_all(entry.seqs)

    def note_synced(self, entry: Entry) -> None:
        writer = self._writers[entry.writer]
        assert writer.unsynced
        for run in runs_of(entry.seqs):
            writer.unsynced.discard(run.start, run.stop - 1)
            writer.stored.add(run.start, run.stop - 1)
        if not writer.unsynced.run_count:
            writer.unsynced = None

    def note_lost(self, entry: Entry) -> None:
        """Its copy here is damaged, so another that may come must be taken."""
        if writer := self._writers.get(entry.writer):
            writer.stored = Ranges()

    def close(self, id: bytes) -> None:
        if id in self._writers:
            self._writers[id].closed = True

    def forget(self, now: float, silence_seconds: float) -> bool:
        """Drop the settled writers that have closed or gone silent. Returns whether any were."""
        before = len(self._writers)
        if before > MAX_WRITERS * 0.9:
            silence_seconds = min(silence_seconds, _CROWDED_SECONDS)
        closed_seconds = min(silence_seconds, _CLOSED_SECONDS)
        self._writers = {
            id: writer
            for id, writer in self._writers.items()
            if writer.pending
            or now - writer.heard < (closed_seconds if writer.closed else silence_seconds)
        }
        return len(self._writers) < before

    def save(self, now: float) -> dict[bytes, SavedWriter]:
        limit_runs([writer.stored for writer in self._writers.values()], MAX_RUNS)
        return {
            id: SavedWriter(writer.stored.runs(), now - writer.heard, writer.closed)
            for id, writer in self._writers.items()
        }
