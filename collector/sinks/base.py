"""The one interface between a lane and a destination.

A sink is one coroutine that takes records from its outbox and settles their parts. It never
retries: when it raises, the lane takes back every part that is not settled, waits, and runs it
again.

- `Unavailable`, a timeout, a connection error or a full disk is a transient failure.
- Any other error marks the sink as broken in health. The data is kept, and the lane keeps probing.
- A part that this destination can never take goes to `reject`, and the sink carries on.
"""

from collections.abc import Iterable
from typing import Protocol, TypeAlias

from collector.transport.base import StreamLag
from collector.wire.news import FeedCommit, ReaderCounts, SinkNews
from collector.wire.record import WireRecord

Key: TypeAlias = tuple[bytes, int]  # a record's writer, and the `seq` of its first part


def key_of(record: WireRecord) -> Key:
    return record.writer, record.seq


class Outbox(Protocol):
    """A lane, as its sink sees it. Call it from the event loop only."""

    @property
    def finished(self) -> bool:
        """Nothing more will come: settle what you hold, without delay, and return."""

    async def take(
        self, count: int, size: int, timeout: float | None = None, *, cut: bool = False
    ) -> list[WireRecord]:
        """The best-ranked records, each writer's in order: ask only for what you can send now.

        Gives at most `count`, and stops after the one that reaches `size` bytes on the wire. It
        waits for the first, and gives none once `finished`, or after `timeout` seconds; or sooner,
        if the sink must settle what it holds now. Cancelling it loses nothing.

        With `cut`, it is parts that `count` limits, and a block is cut to fit.
        """

    def delivered(self, keys: Iterable[Key]) -> None:
        """The destination has these for good. Any order will do, and a repeat is ignored."""

    def delivered_parts(self, shares: Iterable[tuple[Key, range]]) -> None:
        """The same for the parts at these places in their records."""

    async def reject(self, key: Key, reason: str, parts: range | None = None) -> None:
        """Make a dead letter of each of a record's parts, or of those. Returns once durable."""

    def give_back(self, keys: Iterable[Key] | None = None) -> None:
        """Return all that is taken and not settled, to be taken again in its old order.

        Or only `keys`, which must be the last that were taken.
        """

    def charge(self, key: Key, units: int) -> None:
        """A taken record cost as much as `units` more, so other actors go first for a while."""

    def may_come_again(self, writer: bytes) -> bool:
        """Whether a crash could bring back records of this writer that were delivered.

        A sink that stores each record once must remember at least these writers' records.
        """

    def news(self) -> SinkNews:
        """What a learner's feed is told about this lane."""

    async def commit(self, commit: FeedCommit) -> None:
        """A learner's word that these parts must never be taken again. Returns once durable."""

    def note_reader(self, counts: ReaderCounts) -> None:
        """For status: why a learner holds what it was sent."""

    def note_lag(self, lag: StreamLag) -> None:
        """For status: how far behind those are who read the destination."""

    def report(self, problem: str | None) -> None:
        """For health: `None` once the destination is reached, or what the sink is waiting for."""

    def count(self, event: str, amount: int = 1) -> None:
        """Add to one of this sink's own counters. `event` is a constant, never users' text."""


class Sink(Protocol):
    def prepare(self) -> None:
        """Once, before any run: refuse a mistake that waiting cannot mend. May block on disk."""

    async def run(self, outbox: Outbox) -> None:
        """Deliver until `outbox.finished`. Cancellation must end it promptly."""

    def close(self) -> None:
        """Once, after the last run: release what `prepare` took. Must not block."""
