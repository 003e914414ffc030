"""Where a feed's records come from. All of it runs on the feed's I/O thread, and none blocks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from collector.feed.blockage import Blockage
from collector.wire.news import FeedCommit, ReaderCounts
from collector.wire.part_set import Run
from collector.wire.record import WireRecord

Arrival: TypeAlias = tuple[WireRecord, Sequence[Any]]  # a record, and a ticket for each part


class Inlet(Protocol):
    """Each part has a ticket, which the feed hands back. Any thread may read the properties."""

    reader_counts: Callable[[], ReaderCounts]  # the feed sets it, for a sender that shows them

    @property
    def problem(self) -> str | None:
        """`None` while a collector or broker is there; else the reason."""

    @property
    def is_behind(self) -> bool:
        """Whether a sender has more than it has delivered."""

    @property
    def full_store(self) -> str | None:
        """The spool or stream, in words, that takes no more until this feed lets go of some."""

    @property
    def blockage(self) -> Blockage | None:
        """Set while a stream is full. The feed may then be holding what keeps it so."""

    @property
    def unreadable(self) -> int:
        """How many messages it has skipped, because they were damaged or too new."""

    def message_of(self, ticket: Any) -> int:
        """The number of the first message in a stream that the part needs; 0 without a stream."""

    def open(self, deliver: Callable[[Sequence[Arrival]], None]) -> None:
        """Start delivering, with a bounded number of bytes delivered and not yet taken."""

    def update(
        self, taken: Sequence[Any], acked: Sequence[Any], refused: Sequence[tuple[Any, str]]
    ) -> None:
        """Each ticket is taken once, which returns its credit; then acked or refused, or never."""

    async def close(self) -> None:
        """Send the acks given so far, within a bounded time, and let the rest come again."""


class CommitObserver(Protocol):
    """Hears from an inlet about commits. A *source* is one collector's sink, or the broker."""

    def on_source(self, source: bytes, number: int, committed: Iterable[Run] = ()) -> None:
        """Before any of its records: its last commit, and what it may send in spite of that."""

    def on_stored(self, source: bytes, commit: FeedCommit) -> None: ...

    def on_failure(self, reason: str) -> None:
        """A sender cannot store commits."""


class CommitInlet(Inlet, Protocol):
    """An inlet whose sources can store commits."""

    committer: CommitObserver | None  # set before `open`, if the feed is checkpointed

    @property
    def reader(self) -> str:
        """Whose position it keeps, in words. A state is good only for the same reader."""

    def source_of(self, ticket: Any) -> bytes: ...

    def is_connected(self, source: bytes) -> bool: ...

    def commit(self, source: bytes, commit: FeedCommit) -> None:
        """Send it until it is stored, whenever that source is there. One at a time for each."""
