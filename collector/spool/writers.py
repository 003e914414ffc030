"""Dedupe: the highest number that each writer has sent.

A link never leaves a gap, and a writer never changes its order, so one number is enough. Silence
is measured while the collector runs: neither downtime nor a jump of the clock forgets a writer.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from collector.errors import BadMessage
from collector.spool.checkpoint import WriterState
from collector.spool.entry import Entry

MAX_WRITERS = 100_000
_CLOSED_SECONDS = 60.0  # frames that a closed writer sent may still be on their way
_CROWDED_SECONDS = 600.0  # how long silent writers are kept once the table is nearly full


@dataclass(slots=True)
class Writer:
    id: bytes
    accepted: int
    durable: int
    heard: float
    closed: bool = False
    pending: int = 0  # its entries in the spool
    # All of them are ranked as this actor, whatever they say (a client may forward others'
    # trajectories), because the ranking keeps order only within an actor.
    actor_id: str = ""


class Writers:
    def __init__(self, saved: Mapping[bytes, WriterState], now: float) -> None:
        self._writers = {
            id: Writer(id, state.seq, state.seq, now - state.silent_seconds, state.closed)
            for id, state in saved.items()
        }

    def __len__(self) -> int:
        return len(self._writers)

    def __getitem__(self, id: bytes) -> Writer:
        return self._writers[id]

    def hold(self, entry: Entry) -> None:
        writer = self._writers[entry.writer]
        if not writer.pending:
            writer.actor_id = entry.actor_id
        writer.pending += 1
        entry.writer, entry.actor_id = writer.id, writer.actor_id  # shared by all its entries

    def hear(self, id: bytes, now: float) -> Writer:
        writer = self._writers.get(id)
        if writer is None:
            if len(self._writers) >= MAX_WRITERS:
                raise BadMessage(f"{MAX_WRITERS} writers are open, which is the limit", "busy")
            writer = self._writers[id] = Writer(id, 0, 0, now)
        writer.heard = now
        return writer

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

    def save(self, now: float) -> dict[bytes, WriterState]:
        return {
            id: WriterState(writer.durable, now - writer.heard, writer.closed)
            for id, writer in self._writers.items()
        }
