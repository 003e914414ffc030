"""Gathers parts into rollouts, episodes or groups on the I/O thread, while the learner trains.

A part's credit returns as soon as it is gathered, so what is gathered may be far larger than the
window. Gathering stops while enough waits for the learner, and that holds the senders back.
"""

import asyncio
import logging
from abc import abstractmethod
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from collector.display import counted
from collector.feed.blockage import Blockage, Incomplete, Placed, to_give_up
from collector.feed.handover import Handover
from collector.feed.inlet import Arrival, Inlet
from collector.feed.tickets import Tally, WriterTickets
from collector.wire.record import WireRecord

REMEMBERED_RUNS = 200_000
_REMEMBERED_WRITERS = 16_384

T = TypeVar("T")
W = TypeVar("W", bound=WriterTickets)

log = logging.getLogger(__name__)


class Gatherer(Handover[T], Generic[T, W]):
    """What it gathers is a `T`. It keeps a `W` for each writer."""

    def __init__(self, inlet: Inlet, loop: asyncio.AbstractEventLoop, tally: Tally) -> None:
        super().__init__(inlet, loop)
        self.stats = tally.stats
        self._tally = tally
        self._arrivals: deque[Arrival] = deque()  # their credit has not returned
        self._writers: OrderedDict[bytes, W] = OrderedDict()  # the longest silent first
        self._sweeper: asyncio.TimerHandle | None = None
        self._last_blockage: Blockage | None = None
        self._gathered_bytes = 0

    @abstractmethod
    def _new_writer(self) -> W: ...

    @abstractmethod
    def _gather(self, record: WireRecord, tickets: Sequence[Any]) -> None: ...

    @abstractmethod
    def _has_room(self) -> bool:
        """Whether the learner may soon want more than waits for it."""

    @abstractmethod
    def _has_verdicts(self) -> bool: ...

    @abstractmethod
    def _apply_verdicts(self) -> None:
        """Settle what the learner has acked or refused."""

    @abstractmethod
    def _sweep_seconds(self) -> float: ...

    @abstractmethod
    def _sweep(self) -> None:
        """Give up what has waited too long."""

    @abstractmethod
    def _incomplete(self) -> Iterable[Incomplete]:
        """What may be given up if it keeps a stream full."""

    def deliver(self, arrivals: Sequence[Arrival]) -> None:
        if not self.closed:
            self._arrivals += arrivals
            if self._sweeper is None:
                self._plan_sweep()
            self._loop.call_soon(self.report)

    def report(self) -> None:
        was_closed = self.closed  # before the last acks are read
        self._apply_verdicts()
        taken: list[Any] = []
        while self._arrivals and self._has_room() and not self.closed:
            record, tickets = self._arrivals.popleft()
            taken += tickets
            self._note_heard(record, tickets[0])
            self._gather(record, tickets)
        tally = self._tally
        acked, refused, tally.acked, tally.refused = tally.acked, tally.refused, [], []
        if taken or acked or refused:
            self._inlet.update(taken, acked, refused)
        if was_closed:
            self._let_go()

    def _has_news(self) -> bool:
        return self._has_verdicts() or bool(self._arrivals and self._has_room())

    def _writer(self, name: bytes) -> W:
        writer = self._writers[name] = self._writers.get(name) or self._new_writer()
        self._writers.move_to_end(name)
        return writer

    def _note_heard(self, record: WireRecord, ticket: Any) -> None:
        writer = self._writer(record.writer)
        writer.last_message = max(writer.last_message, self._inlet.message_of(ticket))
        writer.heard_at = self._gathered_bytes = self._gathered_bytes + len(record.data)

    def _plan_sweep(self) -> None:
        self._sweeper = self._loop.call_later(self._sweep_seconds(), self._on_sweep)

    def _on_sweep(self) -> None:
        self._plan_sweep()
        self._sweep()
        self._unblock_stream()
        if len(self._writers) > _REMEMBERED_WRITERS:
            idle = [name for name, writer in self._writers.items() if writer.is_idle]
            for name in idle[:-_REMEMBERED_WRITERS]:
                del self._writers[name]
        self.report()

    def _unblock_stream(self) -> None:
        """Once for each look at a full stream, and only with all of that stream gathered."""
        blockage = self._inlet.blockage
        if not blockage or blockage is self._last_blockage:
            return
        if self._arrivals or self._inlet.is_behind:
            return
        self._last_blockage = blockage
        chosen = to_give_up(blockage, [self._place(each, blockage) for each in self._incomplete()])
        for each in chosen:
            each.give_up()
        if chosen:
            log.warning(
                "%s is full, so the feed gives up on %s whose episodes, groups or rollouts are "
                "unfinished and keep it full. If their actors are alive, raise max-bytes",
                blockage.store,
                counted(sum(len(each.messages) for each in chosen), "old part"),
            )

    def _place(self, incomplete: Incomplete, blockage: Blockage) -> Placed:
        parts, give_up, lacks_start = incomplete
        writers, message_of = self._writers, self._inlet.message_of
        messages = [message_of(writers[writer].ticket(seq)) for writer, seq in parts]
        if lacks_start and max(messages) < blockage.number_at(1 / 2):
            return Placed(messages, True, give_up)
        is_silent = all(self._is_silent(writers[writer], blockage) for writer, _ in parts)
        return Placed(messages, is_silent, give_up)

    def _is_silent(self, writer: W, blockage: Blockage) -> bool:
        """By messages or by bytes. Sizes differ, and a restarted feed skips what was acked."""
        return (
            writer.last_message < blockage.number_at(1 / 2)
            or self._gathered_bytes - writer.heard_at > blockage.size / 2
        )

    def _let_go(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        self._arrivals.clear()
        self._writers.clear()
