"""What a feed gives up when the things that it holds unfinished keep a NATS stream full.

A stream is freed only from its oldest message on. So one unfinished episode pins all that came
after it, and once the stream is full, the rest of that episode cannot come either.

A feed gives up nothing unless it holds the stream's very oldest message unfinished. Otherwise the
stream waits for another name, an ack or a commit, or has no `reclaim`, and a loss would not help.

A spool frees its records in any order, so a ZMQ feed needs none of this.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from collector.feed.units import PartId

SILENT_SECONDS = 5.0  # of a full stream, before the feed gives up what seems abandoned
LIVE_SECONDS = 20.0  # before it cuts what live actors are still sending


class Blockage(NamedTuple):
    """A full stream, as one look found it."""

    store: str  # in words
    oldest: int  # the numbers of its first and last message
    newest: int
    size: int  # in bytes, of this worker's share
    seconds: float  # for which it has been stuck like this

    def number_at(self, share: float) -> float:
        return self.oldest + share * (self.newest - self.oldest)


class Incomplete(NamedTuple):
    """Something that waits for more, such as an open episode or a group that lacks members."""

    parts: Sequence[PartId]
    give_up: Callable[[], None]
    lacks_start: bool = False  # which was reclaimed, so a live actor will not finish it either


class Placed(NamedTuple):
    """An `Incomplete`, with where it lies in the stream."""

    messages: Collection[int]  # that it keeps in the stream
    is_silent: bool  # those who could finish it sent nothing while half of the stream came
    give_up: Callable[[], None]


def to_give_up(blockage: Blockage, placed: Sequence[Placed]) -> list[Placed]:
    """What is silent, if that holds the oldest message; else what began in the oldest quarter."""
    blocking = [each for each in placed if blockage.oldest in each.messages]
    if not blocking or blockage.seconds < SILENT_SECONDS:
        return []
    if any(each.is_silent for each in blocking):
        return [each for each in placed if each.is_silent]
    if blockage.seconds < LIVE_SECONDS:
        return []
    return [each for each in placed if min(each.messages) <= blockage.number_at(1 / 4)]
