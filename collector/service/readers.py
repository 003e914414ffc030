"""What a lane knows of those who read its sink. It is for status, and decides nothing."""

from typing import Any

from collector.display import counted
from collector.transport.base import StreamLag
from collector.wire.news import ReaderCounts


class Readers:
    """A ZMQ sink has one peer, which has `counts`. A NATS sink's stream has a `lag` by name."""

    def __init__(self) -> None:
        self.counts: ReaderCounts | None = None  # as the peer last said
        self.lag = StreamLag()

    def status(self, now: float, *, is_connected: bool) -> dict[str, Any]:
        feeds = [
            {"name": name, "lag_messages": messages, "lag_seconds": max(0.0, now - (since or now))}
            for name, messages, since in self.lag.names
        ]
        return {
            "reader": self.counts._asdict() if self.counts and is_connected else None,
            "feeds": feeds,
            "more_feeds": self.lag.unlisted,
        }

    def why_spool_is_full(self, unacked: int) -> str | None:
        """None if the sink has no peer."""
        if (found := self.cause_and_cure(unacked)) is None:
            return None
        cause, cure = found
        return f"the spool is full, because its learner {cause}: {cure}, or raise --spool-limit"

    def cause_and_cure(self, unacked: int) -> tuple[str, str] | None:
        """The likeliest reason, by its counts, why the peer holds parts. None if there is none."""
        if self.counts is None:
            return None
        members, scores, uncommitted = self.counts
        if 2 * uncommitted >= unacked:
            return f"has not committed {counted(uncommitted, 'part')}", "commit more often"
        if members or scores:
            return (
                f"holds incomplete groups ({members:,} without all members, {scores:,} unscored)",
                "check the actors and the judge, lower group_timeout",
            )
        return f"has not acked {counted(unacked, 'part')}", "ack sooner"
