"""What a collector and a learner's feed tell each other, beside records and acks.

`proto/training.md` is the specification. A release that knows none of this passes over these keys.
"""

from typing import Any, NamedTuple

from xxhash import xxh3_64_digest

from collector.wire.part_set import RUN_BYTES
from collector.wire.record import is_count

SOURCE_BYTES = 16
MAX_COMMIT_RUNS = 8192  # in one ack; a larger commit is sent in pieces


class SinkNews(NamedTuple):
    """From the collector, in each `hello` and `data` frame."""

    source: bytes  # names this sink of this spool, across restarts
    commit: int  # the highest number that was committed
    has_more: bool  # parts wait to be sent
    full: bool  # actors wait for room in the spool, which is taken by parts that were sent
    stored: bytes = b""  # the id of the commit that was last made durable


class FeedCommit(NamedTuple):
    """From the feed, in an ack: parts that must never come again."""

    number: int
    runs: bytes  # as `part_set.py` packs them

    @property
    def id(self) -> bytes:
        return xxh3_64_digest(self.number.to_bytes(8, "little") + self.runs)


class ReaderCounts(NamedTuple):
    """From the feed, in an ack: why it has not settled what it was sent."""

    waiting_for_members: int = 0  # groups, or episodes that lack parts
    waiting_for_scores: int = 0
    uncommitted: int = 0  # parts


def is_sink_news(row: Any) -> bool:
    return (
        _has_types(row, bytes, int, bool, bool, bytes)
        and len(row[0]) == SOURCE_BYTES
        and is_count(row[1])
    )


def is_commit(row: Any) -> bool:
    return (
        _has_types(row, int, bytes)
        and is_count(row[0])
        and len(row[1]) <= MAX_COMMIT_RUNS * RUN_BYTES
    )


def is_reader_counts(row: Any) -> bool:
    return _has_types(row, int, int, int) and all(map(is_count, row[:3]))


def _has_types(row: Any, *types: type) -> bool:
    """A later release may add items at the end."""
    return type(row) is list and tuple(map(type, row[: len(types)])) == types
