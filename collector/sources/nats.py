"""A feed's way into a JetStream stream.

A lone worker reads the whole stream with one consumer, and so in the order in which it was filled.
One of several reads each of its partitions with a consumer. What was read outlives a connection, so
a reconnect goes on from the next message, and only a new process gets the unacknowledged again.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

from collector.errors import BadMessage, CollectorError, Unavailable
from collector.limits import KIB, MIB
from collector.text import printable
from collector.transport.address import Address, flag
from collector.transport.nats.connection import (
    REQUEST_SECONDS,
    RETRY_SECONDS,
    Broker,
    Connection,
    log,
    race,
    stop,
    wait,
)
from collector.transport.nats.consumer import IDLE_SECONDS, Consumer
from collector.transport.nats.positions import ALL, Positions, Spans, stored_message
from collector.transport.nats.stream import STREAM_OPTIONS, Settings, Stream, find_stream
from collector.transport.nats.subjects import partition_subject, token
from collector.wire.chunks import Assembler, Message, parse_chunk
from collector.wire.record import Record, parse

_WAITING_BYTES = 32 * MIB  # delivered and not yet taken, past which no more is asked for
_RECORD_OVERHEAD = KIB
_PULL_BYTES = 8 * MIB  # asked for at once, by all consumers together
_UNFINISHED_BYTES = 256 * MIB  # past this, chunks are dropped and later read again one by one
_WORTH_SKIPPING = 256  # acknowledged messages in a row, for which a new consumer pays
_SAVE_SECONDS = 0.02  # between saves, so that acks share them

# A message's sequence number is `end - 1`. Its span starts after the reader's previous message, so
# that the spans of neighbours touch, whatever other partitions and purges left between them.
Span: TypeAlias = tuple[int, int]


@dataclass(eq=False)
class _Reader:
    """Our place in one partition, or in all of them."""

    partition: str
    done: Spans
    done_by_workers: dict[str, Spans] = field(default_factory=dict)  # by subject
    cursor: int = 1  # the first sequence number that was not read
    changes: int = 1  # saved at the start, so that `reclaim` knows of this name
    saved: int = 0
    whole: Message[Span] | None = None  # read to its end, and waiting for its shed chunks
    consumer: Consumer | None = None


class _Ticket(NamedTuple):
    reader: _Reader
    spans: list[Span]
    size: int


class NatsInlet:
    def __init__(self, address: Address, name: str, worker: int, workers: int) -> None:
        # The sink's other options are legal and unused, so that both can be given one URL.
        self._broker = Broker(address, (*STREAM_OPTIONS, "observe"))
        self._observe = flag(address.options, "observe")  # keep no position
        self._stream = Settings.parse(address.options).name
        self._name = token(name)
        self._worker, self._workers = worker, workers
        self.problem: str | None = f"connecting to {address}"
        self.skipped = 0  # messages that were damaged, or too new
        self._identity: int | None = None
        self._readers: list[_Reader] = []
        self._assembler: Assembler[Span] = Assembler(_UNFINISHED_BYTES)
        self._waiting_bytes = 0
        self._room = asyncio.Event()
        self._changed = asyncio.Event()
        self._closing = False
        self._task: asyncio.Task[None] | None = None

    def open(self, deliver: Callable[[Sequence[tuple[Record, Any]]], None]) -> None:
        self._deliver = deliver
        self._room.set()
        self._task = asyncio.create_task(self._broker.keep(self._work, self._on_problem))

    def update(
        self, taken: Sequence[Any], acked: Sequence[Any], refused: Sequence[tuple[Any, str]]
    ) -> None:
        self._waiting_bytes -= sum(ticket.size for ticket in taken)
        if self._waiting_bytes < _WAITING_BYTES:
            self._room.set()
        for ticket in acked:
            self._finish(ticket.reader, ticket.spans)
        for ticket, reason in refused:
            self._skip(ticket.reader, ticket.spans, BadMessage(reason))

    async def close(self) -> None:
        if self._task is None:
            return
        self._closing = True
        self._changed.set()
        if self._readers and (self.problem is None or self._has_unsaved_acks()):
            await asyncio.wait([self._task], timeout=REQUEST_SECONDS)
        await stop(self._task)
        if self._has_unsaved_acks():
            log.warning("the last acks did not reach the broker: those trajectories come again")

    def _on_problem(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("the feed is waiting: %s", problem)
        self.problem = problem

    def _unsaved(self) -> list[_Reader]:
        return [] if self._observe else [r for r in self._readers if r.saved < r.changes]

    def _has_unsaved_acks(self) -> bool:
        return any(reader.changes > 1 for reader in self._unsaved())

    async def _work(self, connection: Connection) -> None:
        stream = await self._await_stream(connection)
        positions = Positions(connection, stream)
        if not self._observe:
            await positions.ensure()
        rewound = any(reader.cursor > stream.last_seq + 1 for reader in self._readers)
        if stream.identity != self._identity or rewound:
            found = {} if self._observe else await positions.load(self._name)
            self._readers = self._place_readers(stream, found)
            self._identity = stream.identity
            self._assembler = Assembler(_UNFINISHED_BYTES)
        self.problem = None
        await race(self._save(positions), *(self._read(connection, r) for r in self._readers))
        for reader in self._readers:
            if reader.consumer is not None:
                await reader.consumer.remove()
        await connection.flush()

    async def _await_stream(self, connection: Connection) -> Stream:
        stream = await find_stream(connection, self._stream)
        if stream is None:
            log.warning("waiting for a collector to create the stream %s", self._stream)
            self.problem = None
        while stream is None:
            await asyncio.sleep(RETRY_SECONDS)
            stream = await find_stream(connection, self._stream)
        if self._worker >= stream.partitions:
            raise CollectorError(
                f"worker {self._worker} has nothing to read: "
                f"the stream {stream.name} has {stream.partitions} partitions"
            )
        return stream

    def _place_readers(self, stream: Stream, found: dict[tuple[str, str], Spans]) -> list[_Reader]:
        everywhere = found.get((self._name, ALL), Spans())
        each = [found.get((self._name, str(index)), Spans()) for index in range(stream.partitions)]
        if self._workers == 1:
            everywhere.add(1, min(done.next_gap() for done in each))
            return [_Reader(ALL, everywhere, dict(zip(stream.subjects, each, strict=True)))]
        mine = range(self._worker, stream.partitions, self._workers)
        return [_Reader(str(index), Spans([*each[index], *everywhere])) for index in mine]

    async def _save(self, positions: Positions) -> None:
        """Store positions as they change. Returns when the inlet is closing and all are stored."""
        while (unsaved := self._unsaved()) or not self._closing:
            for reader in unsaved:
                changes = reader.changes
                await positions.save(self._name, reader.partition, reader.done)
                reader.saved = changes
            await (asyncio.sleep(_SAVE_SECONDS) if unsaved else wait(self._changed))

    async def _read(self, connection: Connection, reader: _Reader) -> NoReturn:
        subject = partition_subject(self._stream, reader.partition)
        while True:
            await self._restore(connection, reader)
            reader.cursor = reader.done.next_gap(reader.cursor)
            reader.consumer = Consumer(connection, self._stream, _PULL_BYTES // len(self._readers))
            async with reader.consumer.reading(
                None if reader.partition == ALL else subject, reader.cursor
            ):
                stream = await find_stream(connection, self._stream)
                if stream is None or stream.identity != self._identity:
                    raise Unavailable(f"the stream {self._stream} has no leader, or was deleted")
                await self._follow(reader, reader.consumer)

    async def _follow(self, reader: _Reader, consumer: Consumer) -> None:
        """Read until a new consumer is called for."""
        while reader.done.next_gap(reader.cursor) - reader.cursor < _WORTH_SKIPPING:
            paused = time.monotonic()
            await self._room.wait()
            if time.monotonic() - paused > IDLE_SECONDS / 2:
                return
            records: list[tuple[Record, _Ticket]] = []
            for seq, message in await consumer.next():
                if seq >= reader.cursor and reader.whole is None:
                    span, reader.cursor = (reader.cursor, seq + 1), seq + 1
                    records += self._accept(reader, span, message.subject, message.data)
            self._hand_over(records)
            if reader.whole is not None:
                return

    def _accept(
        self, reader: _Reader, span: Span, subject: str, payload: bytes
    ) -> list[tuple[Record, _Ticket]]:
        seq = span[1] - 1
        if seq in reader.done or seq in reader.done_by_workers.get(subject, ()):
            self._finish(reader, [span])
            return []
        try:
            chunk = parse_chunk(payload)
        except BadMessage as error:
            self._skip(reader, [span], error)
            return []
        if not self._assembler.fits(chunk):
            self._finish(reader, [span])  # left by an attempt that failed, or cut off by a purge
            return []
        message = self._assembler.add(chunk, span)
        if message is not None and message.shed:
            reader.whole = message
            return []
        return [] if message is None else self._parse(reader, message)

    async def _restore(self, connection: Connection, reader: _Reader) -> None:
        """Read again the chunks that a whole message had to shed, and deliver it."""
        if (message := reader.whole) is None:
            return
        try:
            while message.shed:
                (_, end), _ = message.pieces[message.shed - 1]
                payload = await stored_message(connection, self._stream, seq=end - 1)
                if payload is None:
                    raise BadMessage("the start of a record was purged while it was being read")
                message.restore(parse_chunk(payload))
            self._hand_over(self._parse(reader, message))
        except BadMessage as error:
            self._skip(reader, [span for span, _ in message.pieces], error)
        reader.whole = None

    def _parse(self, reader: _Reader, message: Message[Span]) -> list[tuple[Record, _Ticket]]:
        spans = [span for span, _ in message.pieces]
        try:
            record = parse(message.join())
        except BadMessage as error:
            self._skip(reader, spans, error)
            return []
        return [(record, _Ticket(reader, spans, message.size + _RECORD_OVERHEAD))]

    def _hand_over(self, records: list[tuple[Record, _Ticket]]) -> None:
        if records and not self._closing:
            self._waiting_bytes += sum(ticket.size for _, ticket in records)
            self._deliver(records)
        if self._waiting_bytes >= _WAITING_BYTES or self._closing:
            self._room.clear()

    def _finish(self, reader: _Reader, spans: list[Span]) -> None:
        for first, end in spans:
            reader.done.add(first, end)
        reader.changes += 1
        self._changed.set()

    def _skip(self, reader: _Reader, spans: list[Span], error: BadMessage) -> None:
        self.skipped += 1
        if self.skipped <= 10 or self.skipped.bit_count() == 1:
            where = f"message {spans[-1][1] - 1} of the stream {self._stream}"
            log.warning("skipped %s (%d so far): %s", where, self.skipped, printable(error, 300))
        if error.code != "version":  # that one waits for a release that can read it
            self._finish(reader, spans)
