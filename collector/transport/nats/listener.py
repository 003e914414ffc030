"""The receiving end of NATS ingest: answers to a name, paces its senders, and reassembles."""

import asyncio
import os
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from nats.aio.msg import Msg

from collector.display import quoted
from collector.errors import BadMessage
from collector.limits import KIB, MIB
from collector.storage.filesystem import Buffer
from collector.tasks import BackgroundTask, Wakeup, run_until_first_ends
from collector.transport.address import Address
from collector.transport.base import Peer
from collector.transport.nats.connection import (
    BEAT_SECONDS,
    CLOSE_SECONDS,
    SILENT_BEATS,
    Broker,
    Connection,
    log,
)
from collector.transport.nats.options import IngestOptions
from collector.transport.nats.subjects import ingest_subject
from collector.wire.chunks import MAX_MESSAGE_BYTES, Assembler, cut, parse_chunk

FRAME = "frame"  # the last token of the subject on which a sender gets frames
NO_RECEIPT = "none"  # the last token of a reply subject that asks for no receipt

_RECEIPT = struct.Struct("<4sI")
_RECEIPT_MAGIC = b"RLW1"
# All windows together stay well below the 64 MiB at which a broker cuts off a slow consumer.
_SHARED_WINDOW = 16 * MIB
_FIRST_WINDOW = 32 * KIB
_LARGEST_WINDOW = 4 * MIB
# Past this many bytes of unfinished frames only the oldest goes on, so that one always finishes.
_CROWDED_BYTES = 256 * MIB
_MAX_SENDERS = 1 << 16
_OUTGOING_BYTES = 16 * MIB


def parse_receipt(payload: bytes) -> int | None:
    """The window that a receipt grants, or `None` if this is no receipt."""
    if len(payload) < _RECEIPT.size or not payload.startswith(_RECEIPT_MAGIC):
        return None
    return int(_RECEIPT.unpack_from(payload)[1])


@dataclass(slots=True)
class _Peer:
    frame_id: bytes = b""  # of the last chunk
    silent: int = 0  # beats


class NatsListener:
    """Receives actors' frames for one collector name, and reconnects until it is closed.

    It shares a fixed window among the senders, so that the broker never drops it as too slow.
    `send` never waits: it drops a frame if there is no connection or the queue is full.
    """

    def __init__(self, address: Address, name: str) -> None:
        options = IngestOptions.parse(address, address.options)
        self._broker = Broker(address, options)
        self._name = name if options.name is None else options.name
        self._subject = ingest_subject(self._name)
        self.problem: str | None = f"connecting to {address}"
        self._connection: Connection | None = None
        self._task: BackgroundTask | None = None
        self._inbox = ""
        self._senders: dict[str, _Peer] = {}
        self._assembler: Assembler[None] = Assembler(2 * _CROWDED_BYTES + MAX_MESSAGE_BYTES)
        self._outgoing: deque[tuple[str, bytes, str]] = deque()
        self._outgoing_bytes = 0
        self._queued, self._emptied = Wakeup(), Wakeup()

    def open(self, on_frame: Callable[[Peer, Buffer], None]) -> None:
        self._on_frame = on_frame
        job = partial(self._broker.keep, self._work, self._on_problem)
        self._task = BackgroundTask(job, self._flush, CLOSE_SECONDS)

    def send(self, peer: Peer, frame: bytes) -> None:
        if self._connection is not None:
            frame_id, length = os.urandom(16), self._connection.chunk_bytes()
            for offset in range(0, max(len(frame), 1), length):
                self._queue(f"{peer}.{FRAME}", cut(frame_id, frame, offset, length))

    async def close(self) -> None:
        if self._task is not None:
            await self._task.stop()

    def _on_problem(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("actors cannot reach this collector: %s", problem)
        self.problem = problem

    async def _work(self, connection: Connection) -> None:
        connection.chunk_bytes()  # refuses a broker whose messages are too small
        self._inbox = connection.new_inbox()
        await connection.subscribe(self._inbox, self._receive)
        await connection.subscribe(self._subject, self._greet, group="collectors")
        await connection.flush()
        self._connection, self.problem = connection, None
        log.info("listening at %s as %s", connection.address, quoted(self._name))
        try:
            await run_until_first_ends(partial(self._send_queued, connection), self._forget_silent)
        finally:
            self._connection = None
            self._outgoing.clear()
            self._outgoing_bytes = 0
            self._emptied.set()
            for peer in list(self._senders):
                self._forget(peer)

    async def _send_queued(self, connection: Connection) -> NoReturn:
        while True:
            await self._queued.wait()
            while self._outgoing:
                subject, payload, reply = self._outgoing.popleft()
                self._outgoing_bytes -= len(payload)
                await connection.publish(subject, payload, reply)
            self._emptied.set()

    async def _flush(self) -> None:
        while self._outgoing:
            await self._emptied.wait()
        if self._connection is not None:
            await self._connection.flush()

    async def _forget_silent(self) -> NoReturn:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            for peer, sender in list(self._senders.items()):
                sender.silent += 1
                if sender.silent > 2 * SILENT_BEATS:
                    self._forget(peer)

    def _forget(self, peer: str) -> None:
        self._assembler.discard(self._senders.pop(peer).frame_id)

    def _queue(self, subject: str, payload: bytes, reply: str = "") -> None:
        if self._outgoing_bytes < _OUTGOING_BYTES:
            self._outgoing.append((subject, payload, reply))
            self._outgoing_bytes += len(payload)
            self._queued.set()

    def _greet(self, message: Msg) -> None:
        if message.reply:
            self._queue(message.reply, _RECEIPT.pack(_RECEIPT_MAGIC, _FIRST_WINDOW), self._inbox)

    def _receive(self, message: Msg) -> None:
        peer, _, position = message.reply.rpartition(".")
        if not peer or (peer not in self._senders and len(self._senders) >= _MAX_SENDERS):
            return
        sender = self._senders.setdefault(peer, _Peer())
        sender.silent = 0
        if message.data:
            self._receive_chunk(peer, sender, message.data)
        if position != NO_RECEIPT:
            self._queue(message.reply, _RECEIPT.pack(_RECEIPT_MAGIC, self._window(sender)))

    def _receive_chunk(self, peer: str, sender: _Peer, payload: bytes) -> None:
        try:
            chunk = parse_chunk(payload)
        except BadMessage as error:
            log.debug("ignored a message from an actor: %s", error)
            return
        if chunk.id != sender.frame_id:
            self._assembler.discard(sender.frame_id)  # frames come in order, so it lost a chunk
            sender.frame_id = chunk.id
        frame = self._assembler.add(chunk, None)
        if frame is not None and not frame.shed:
            self._on_frame(peer, frame.join())

    def _window(self, sender: _Peer) -> int:
        frames = self._assembler
        in_line = sender.frame_id in frames and sender.frame_id != frames.oldest
        if in_line and frames.held > _CROWDED_BYTES:
            return 0
        return max(4 * KIB, min(_SHARED_WINDOW // len(self._senders), _LARGEST_WINDOW))
