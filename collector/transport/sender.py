"""Keeps a link alive over a channel: hello, probes and resets. Clients and ZMQ sinks use it."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from random import Random
from typing import Generic, NamedTuple, Protocol, TypeVar

from collector.display import printable
from collector.errors import BadMessage
from collector.limits import MIB
from collector.storage.filesystem import Buffer
from collector.tasks import Backoff
from collector.transport.base import Channel, Denied
from collector.wire.frame import LINK_BYTES, FrameHead, parse_frame
from collector.wire.link import Outcome, Outgoing, SendingEnd
from collector.wire.news import SinkNews
from collector.wire.record import WireRecord, parse, version_of
from collector.wire.subsets import as_version_1, subset

T = TypeVar("T")

PROBE_SECONDS = 1.0
_FRAME_BYTES = MIB  # enough to spread a frame's cost; more only delays the first record in it
_SILENT_PROBES = 5
_TURN_SECONDS = 0.02  # of converting records, after which the loop's other work gets a turn
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 1.0


class Parcel(NamedTuple, Generic[T]):
    """Some or all of the parts of a record that has `size` parts, under its owner's token."""

    token: T
    parts: range
    data: Buffer
    size: int


class Owner(Protocol[T]):
    def on_outcome(self, outcome: Outcome[T]) -> None: ...

    def on_reset(self, unsettled: list[tuple[T, range]]) -> None:
        """These must be sent again, in this order and before anything newer."""

    def on_change(self) -> None:
        """`room` or `problem` may have changed."""


class Sender(Generic[T]):
    """The sending end of one link after another. It keeps no record once sent: its owner does.

    - After any loss it opens a new link, and tells its owner what must be sent again.
    - It sends each part in a form that the receiver takes: a block that is too large for it as
      smaller ones, and any block as plain records if it knows no other.
    """

    def __init__(
        self,
        channel: Channel,
        owner: Owner[T],
        random: Random,
        *,
        idle_probes: int,
        sink: str | None = None,
        news: Callable[[], SinkNews] | None = None,
        on_ack: Callable[[FrameHead], None] | None = None,
    ) -> None:
        """With nothing to wait for, it probes only once in `idle_probes` rounds.

        A collector's sink has `news` for each frame, and reads the receiver's in `on_ack`.
        """
        self.problem: str | None = "not connected yet"
        self._channel, self._owner, self._random = channel, owner, random
        self._idle_probes, self._sink = idle_probes, sink
        self._news, self._read_ack = news, on_ack
        self.end: SendingEnd[T] = SendingEnd(random.randbytes(LINK_BYTES), sink, news)
        self._queue: deque[Parcel[T]] = deque()
        self._opened: WireRecord | None = None  # the first parcel, while it is taken apart
        self._turn: asyncio.Handle | None = None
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
        self._queue.clear()
        if self.end.answered:
            self._channel.send(self.end.bye(writer))
        await self._channel.close()

    @property
    def has_unsettled(self) -> bool:
        return self.end.has_unsettled or bool(self._queue)

    def room(self) -> tuple[int, int]:
        """The parts and bytes that could leave at once; the last record may overshoot."""
        return (0, 0) if self._queue else self._room_in_frame()

    def send(self, parcels: Iterable[Parcel[T]]) -> None:
        """Those that find no room wait here, in order."""
        self._queue += parcels
        self._send_queued()

    def send_news(self) -> None:
        """Now, without waiting for a record or the next probe."""
        self._channel.send(self.end.probe())

    def _room_in_frame(self) -> tuple[int, int]:
        count, size = self.end.room() if self._connected else (0, 0)
        return count, min(size, _FRAME_BYTES)

    def _send_queued(self) -> None:
        loop, unsent = asyncio.get_running_loop(), Outcome[T]()
        deadline = loop.time() + _TURN_SECONDS
        while self._queue and not self._turn and (room := self._room_in_frame())[0]:
            count, size = room
            records: list[Outgoing[T]] = []
            while self._queue and count > 0 and size > 0 and not self._turn:
                if record := self._next_record(unsent):
                    records.append(record)
                    count, size = count - len(record.parts), size - len(record.data)
                if loop.time() > deadline:
                    self._turn = loop.call_soon(self._take_turn)
            if records:
                self._channel.send(self.end.data(records))
        if unsent:
            self._owner.on_outcome(unsent)

    def _take_turn(self) -> None:
        self._turn = None
        if self._timer:
            self._send_queued()
            self._owner.on_change()

    def _next_record(self, unsent: Outcome[T]) -> Outgoing[T] | None:
        """Takes the next parts off the queue. Those that cannot be sent go into `unsent`."""
        token, parts, data, size = parcel = self._queue[0]
        is_known = version_of(data) in self.end.versions
        record: Outgoing[T] | None = None
        if is_known and len(parts) == size and (size == 1 or len(data) <= self.end.block_bytes):
            record, count = Outgoing(token, parts, data), size
        else:
            try:
                record = self._first_of(parcel, is_known)
            except BadMessage as error:
                unsent.refused.append((token, parts[:1], str(error)))
            else:
                if record is None and (whole := self._opened):
                    is_loss = whole.is_annotation or whole.steps  # or the mark ends no rollout
                    (unsent.skipped if is_loss else unsent.accepted).append((token, parts[:1]))
                    unsent.skipped_annotations += whole.is_annotation
            count = len(record.parts) if record else 1
        if count < len(parts):
            self._queue[0] = parcel._replace(parts=parts[count:])
        else:
            self._queue.popleft()
            self._opened = None
        return record

    def _first_of(self, parcel: Parcel[T], as_block: bool) -> Outgoing[T] | None:
        """A new record of a parcel's first parts. None if the receiver cannot take their kind."""
        whole = self._opened = self._opened or parse(parcel.data, is_ours=True)
        if not as_block:
            data = as_version_1(whole, parcel.parts[0]) if whole.has_episodes else None
            return Outgoing(parcel.token, parcel.parts[:1], data) if data else None
        parts, size, most = (
            parcel.parts,
            len(parcel.data) * len(parcel.parts) // parcel.size,
            self.end.block_bytes,
        )
        while True:
            parts = parts[: max(1, len(parts) * most // max(size, most))]
            if (size := len(data := subset(whole, [parts]).data)) <= most or len(parts) == 1:
                return Outgoing(parcel.token, parts, data)

    def _schedule(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, self._round)

    def _round(self) -> None:
        self._schedule(PROBE_SECONDS)
        self._quiet_rounds += 1
        waiting = self.has_unsettled or not self.end.room()[0]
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
        unsettled = self.end.unsettled() + [parcel[:2] for parcel in self._queue]
        self._queue.clear()
        self._opened = None
        self.end = SendingEnd(self._random.randbytes(LINK_BYTES), self._sink, self._news)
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
        if self._read_ack:
            self._read_ack(ack)
        if outcome:
            self._refusing = False
            self._backoff.reset()
            self._owner.on_outcome(outcome)
        if not self._refusing:  # a refusal stands as the reason until something gets through
            self.problem = None
        if ack["reset"]:
            self._start_over(self._backoff.next_pause())
            return
        if frame := self.end.resume():
            self._channel.send(frame)
        self._send_queued()
