"""The sending end of NATS ingest.

It asks who has the name, and then talks to that one collector's own inbox, so collectors that share
a name never split a frame. Core NATS has no flow control and cuts off a receiver that lags, so the
collector grants a window in its receipts. Those pace the bytes; they promise nothing.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from nats import errors
from nats.aio.msg import Msg

from collector.display import quoted
from collector.errors import BadMessage, Unavailable
from collector.limits import MIB
from collector.storage.filesystem import Buffer
from collector.tasks import BackgroundTask, Wakeup, run_until_first_ends
from collector.transport.address import Address
from collector.transport.nats.connection import (
    BEAT_SECONDS,
    CLOSE_SECONDS,
    RETRY_SECONDS,
    SILENT_BEATS,
    Broker,
    Connection,
    log,
    retry_backoff,
    status_of,
)
from collector.transport.nats.listener import FRAME, NO_RECEIPT, parse_receipt
from collector.transport.nats.options import IngestOptions
from collector.transport.nats.subjects import ingest_subject
from collector.wire.chunks import MAX_MESSAGE_BYTES, Assembler, cut, parse_chunk

_QUEUE_BYTES = MAX_MESSAGE_BYTES + 32 * MIB
_QUEUE_FRAMES = 1 << 18


class NatsChannel:
    """Sends an actor's frames to one collector of a name, and finds another when that one goes.

    `send` never waits. It drops a frame if there is no collector or the queue is full, and the
    link above sends again whatever was not acknowledged.
    """

    def __init__(self, address: Address) -> None:
        options = IngestOptions.parse(address, address.options)
        self._broker = Broker(address, options)
        self._name = "default" if options.name is None else options.name
        self._subject = ingest_subject(self._name)
        self._route: _Route | None = None
        self._task: BackgroundTask | None = None

    def open(
        self, on_frame: Callable[[Buffer], None], on_state: Callable[[str | None], None]
    ) -> None:
        self._on_frame, self._on_state = on_frame, on_state
        on_state(f"connecting to {self._broker.address}")
        job = partial(self._broker.keep, self._work, on_state)
        self._task = BackgroundTask(job, self._flush, CLOSE_SECONDS)

    def send(self, frame: bytes) -> None:
        if self._route is not None:
            self._route.queue(frame)

    async def close(self) -> None:
        if self._task is not None:
            await self._task.stop()

    async def _flush(self) -> None:
        if self._route is not None:
            await self._route.flush()

    async def _work(self, connection: Connection) -> NoReturn:
        who = f"collector named {quoted(self._name)} at {self._broker.address}"
        backoff = retry_backoff()
        while True:
            reply = await connection.request(self._subject)
            if reply is None or not reply.reply or not (window := parse_receipt(reply.data)):
                self._on_state(f"no {who}")
                await asyncio.sleep(backoff.next_pause())
                continue
            backoff.reset()
            route = _Route(connection, reply.reply, window, self._on_frame)
            subscription = await connection.subscribe(f"{route.inbox}.*", route.receive)
            try:
                self._route = route
                self._on_state(None)
                await run_until_first_ends(route.send_queued, route.watch)
            except Unavailable as error:
                self._on_state(f"the {who} {error}")
            finally:
                self._route = None
            await subscription.unsubscribe()
            await asyncio.sleep(backoff.next_pause())


class _Route:
    """The way to one collector, for as long as it answers. Then its queue is dropped."""

    def __init__(
        self, connection: Connection, target: str, window: int, on_frame: Callable[[Buffer], None]
    ) -> None:
        self.inbox = connection.new_inbox()
        self._connection = connection
        self._target = target
        self._window = window
        self._on_frame = on_frame
        self._assembler: Assembler[None] = Assembler(MIB)
        self._frames: deque[bytes] = deque()
        self._queued = 0
        # Positions in the bytes sent. A receipt is addressed to the position that it confirms.
        self._sent = self._asked = self._confirmed = 0
        self._silent = 0
        self._is_gone = False
        self._wake_sender, self._wake_watch, self._wake_flush = Wakeup(), Wakeup(), Wakeup()

    def queue(self, frame: bytes) -> None:
        if self._queued + len(frame) <= _QUEUE_BYTES and len(self._frames) < _QUEUE_FRAMES:
            self._frames.append(frame)
            self._queued += len(frame)
            self._wake_sender.set()

    async def flush(self) -> None:
        """Wait until the collector has received all that is queued, or is gone."""
        while (self._frames or self._confirmed < self._sent) and not self._is_gone:
            if not self._frames and self._asked < self._sent:
                with suppress(errors.Error):
                    await self._ask()
            await self._wake_flush.wait()

    async def send_queued(self) -> NoReturn:
        while True:
            while not self._frames:
                self._wake_flush.set()
                await self._wake_sender.wait()
            await self._send(self._frames[0])
            self._queued -= len(self._frames.popleft())

    async def watch(self) -> NoReturn:
        try:
            while self._silent < SILENT_BEATS:
                self._silent += 1
                await self._ask()
                if await self._wake_watch.wait(BEAT_SECONDS):
                    raise Unavailable("has gone")
            raise Unavailable("does not answer")
        finally:
            self._mark_gone()

    def receive(self, message: Msg) -> None:
        self._silent = 0
        kind = message.subject.rpartition(".")[2]
        if status_of(message):
            self._mark_gone()
        elif kind == FRAME:
            self._receive_chunk(message.data)
        elif kind.isdecimal() and (window := parse_receipt(message.data)) is not None:
            self._confirmed, self._window = max(self._confirmed, int(kind)), window
            self._wake_sender.set()
            self._wake_flush.set()

    def _mark_gone(self) -> None:
        self._is_gone = True
        self._wake_watch.set()
        self._wake_flush.set()

    def _receive_chunk(self, payload: bytes) -> None:
        try:
            frame = self._assembler.add(parse_chunk(payload), None)
        except BadMessage as error:
            log.debug("ignored a message from a collector: %s", error)
            return
        if frame is not None and not frame.shed:
            self._on_frame(frame.join())

    async def _send(self, frame: bytes) -> None:
        frame_id, offset = os.urandom(16), 0
        while offset < max(len(frame), 1):
            while self._sent - self._confirmed >= self._window:
                if not await self._wake_sender.wait(RETRY_SECONDS / 2):
                    await self._ask()  # a closed window opens only in a receipt
            length = min(self._connection.chunk_bytes(), self._window)
            chunk = cut(frame_id, frame, offset, length)
            offset += length
            self._sent += len(chunk)
            if self._sent - self._asked >= self._window // 4:
                await self._ask(chunk)
            else:
                await self._connection.publish(self._target, chunk, f"{self.inbox}.{NO_RECEIPT}")

    async def _ask(self, chunk: bytes = b"") -> None:
        self._asked = self._sent
        if not self._is_gone:
            await self._connection.publish(self._target, chunk, f"{self.inbox}.{self._sent}")
