"""Gathers parts into rollouts, episodes or groups on the I/O thread, while the learner trains.

A part's credit returns as soon as it is gathered, so what is gathered may be far larger than the
window. Gathering stops while enough waits for the learner, and that holds the senders back.
"""

import asyncio
from abc import abstractmethod
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from collector.feed.handover import Handover
from collector.feed.inlet import Arrival, Inlet
from collector.feed.tickets import Tally, WriterTickets
from collector.wire.record import WireRecord

REMEMBERED_RUNS = 200_000
_REMEMBERED_WRITERS = 16_384

T = TypeVar("T")
W = TypeVar("W", bound=WriterTickets)


class Gatherer(Handover[T], Generic[T, W]):
    """What it gathers is a `T`. It keeps a `W` for each writer."""

    def __init__(self, inlet: Inlet, loop: asyncio.AbstractEventLoop, tally: Tally) -> None:
        super().__init__(inlet, loop)
        self.stats = tally.stats
        self._tally = tally
        self._arrivals: deque[Arrival] = deque()  # their credit has not returned
        self._writers: OrderedDict[bytes, W] = OrderedDict()  # the longest silent first
        self._sweeper: asyncio.TimerHandle | None = None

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

    def _plan_sweep(self) -> None:
        self._sweeper = self._loop.call_later(self._sweep_seconds(), self._on_sweep)

    def _on_sweep(self) -> None:
        self._plan_sweep()
        self._sweep()
        if len(self._writers) > _REMEMBERED_WRITERS:
            idle = [name for name, writer in self._writers.items() if writer.is_idle]
            for name in idle[:-_REMEMBERED_WRITERS]:
                del self._writers[name]
        self.report()

    def _let_go(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        self._arrivals.clear()
        self._writers.clear()
