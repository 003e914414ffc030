"""Keeps a link alive over a channel: hello, probes and resets. Clients and ZMQ sinks use it."""

import asyncio
from collections.abc import Sequence
from random import Random
from typing import Generic, Protocol, TypeVar

from collector.display import printable
from collector.errors import BadMessage
from collector.limits import MIB
from collector.storage.filesystem import Buffer
from collector.tasks import Backoff
from collector.transport.base import Channel, Denied
from collector.wire.frame import LINK_BYTES, FrameHead, parse_frame
from collector.wire.link import Outcome, SendingEnd

T = TypeVar("T")

PROBE_SECONDS = 1.0
_FRAME_BYTES = MIB  # enough to spread a frame's cost; more only delays the first record in it
_SILENT_PROBES = 5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 1.0


class Owner(Protocol[T]):
    def on_outcome(self, outcome: Outcome[T]) -> None: ...

    def on_reset(self, unsettled: list[T]) -> None:
        """These must be sent again, in this order and before anything newer."""

    def on_change(self) -> None:
        """`room` or `problem` may have changed."""


class Sender(Generic[T]):
    """The sending end of one link after another. It keeps no record: its owner does.

    After any loss it opens a new link, and tells its owner what must be sent again.
    """

    def __init__(
        self,
        channel: Channel,
        owner: Owner[T],
        random: Random,
        *,
        idle_probes: int,
        sink: str | None = None,
    ) -> None:
        """With nothing to wait for, it probes only once in `idle_probes` rounds."""
        self.problem: str | None = "not connected yet"
        self._channel, self._owner, self._random = channel, owner, random
        self._idle_probes, self._sink = idle_probes, sink
        self.end: SendingEnd[T] = SendingEnd(random.randbytes(LINK_BYTES), sink)
        self._connected = self._refusing = False
        self._quiet_rounds = self._unanswered = 0
        # Links that achieve nothing must not follow one another at full speed.
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, random)
        self._timer: asyncio.TimerHandle | None = None

    def open(self) -> None:
        self._schedule(PROBE_SECONDS)
        self._channel.open(self._on_frame, self._on_state)

    async def close(self, writer: bytes | None = None) -> None:
        """`writer`, if given, will never send again, and the receiver may forget it."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self.end.answered:
            self._channel.send(self.end.bye(writer))
        await self._channel.close()

    def room(self) -> tuple[int, int]:
        """The records and bytes that the next `send` may have; its last record may overshoot."""
        count, size = self.end.room() if self._connected else (0, 0)
        return count, min(size, _FRAME_BYTES)

    def send(self, tokens: Sequence[T], records: Sequence[Buffer]) -> None:
        self._channel.send(self.end.data(tokens, records))

    def _schedule(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, self._round)

    def _round(self) -> None:
        self._schedule(PROBE_SECONDS)
        self._quiet_rounds += 1
        waiting = self.end.unsettled or not self.end.room()[0]
        if self._quiet_rounds < (1 if waiting else self._idle_probes):
            return
        self._channel.send(self.end.probe())
        self._unanswered += 1
        if self._connected and self._unanswered > _SILENT_PROBES:
            self.problem = "connected, but it does not answer"
            self._owner.on_change()

    def _on_state(self, problem: str | None) -> None:
        if self._timer is None:
            return
        self._connected = problem is None
        self.problem = problem or "connected, and waiting for an answer"
        if self._connected:
            self._start_over(0)
        self._owner.on_change()

    def _start_over(self, pause: float) -> None:
        unsettled = list(self.end.unsettled.values())
        self.end = SendingEnd(self._random.randbytes(LINK_BYTES), self._sink)
        self._unanswered = 0
        self._owner.on_reset(unsettled)
        if pause:
            self._schedule(pause)
        else:
            self._channel.send(self.end.probe())

    def _on_frame(self, frame: Buffer) -> None:
        if self._timer is None:
            return
        try:
            head = parse_frame(frame)[0]
        except BadMessage as error:
            self.problem = f"its answer is unreadable: {error}"
        else:
            if head["type"] == "refusal":
                self._on_refusal(head["code"], head["reason"])
            elif head["type"] == "ack" and head["link"] == self.end.link:
                self._on_ack(head)
        self._owner.on_change()

    def _on_refusal(self, code: str, reason: str) -> None:
        problem = printable(f"it refuses: {reason} ({code})")
        self.problem = Denied(problem) if code == "denied" else problem
        # A sender that is denied gets no acks, so the next one shows that it is admitted again.
        self._refusing, self._unanswered = code != "denied", 0

    def _on_ack(self, ack: FrameHead) -> None:
        self._connected = True
        self._quiet_rounds = self._unanswered = 0
        outcome = self.end.on_ack(ack)
        if outcome.accepted or outcome.refused:
            self._refusing = False
            self._backoff.reset()
            self._owner.on_outcome(outcome)
        if not self._refusing:  # a refusal stands as the reason until something gets through
            self.problem = None
        if ack["reset"]:
            self._start_over(self._backoff.next_pause())
        elif frame := self.end.resume():
            self._channel.send(frame)
