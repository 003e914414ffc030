"""A feed's way into a JetStream stream.

A lone worker reads the whole stream with one consumer, and so in the order in which it was filled.
One of several reads each of its partitions with a consumer. What was read outlives a connection, so
a reconnect goes on from the next message, and only a new process gets the unacknowledged again.

A number counts as done only if its message was read, or the stream holds no such message:

- On nats-server 2.9, purging one partition moves a consumer of all partitions past messages of the
  others. So when that consumer leaves out numbers, the stream itself is asked about them. A
  consumer of one partition is only ever moved to the first message that its partition still has.
- A broker that lost messages uses their numbers again. So whenever a consumer is made, the reader
  checks that the numbers it knows still mean the messages that it saw.

A block's messages are done once all its parts are. Until then the position notes which parts are,
and a reader that finds such a note leaves them out.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import NoReturn, TypeAlias

from anyio import sleep_forever

from collector.display import printable
from collector.errors import (
    BadMessage,
    CollectorError,
    DamagedData,
    NewerFormat,
    Unavailable,
    UsageError,
)
from collector.feed.inlet import Arrival, CommitObserver
from collector.limits import KIB, MIB
from collector.tasks import BackgroundTask, Wakeup, run_until_first_ends
from collector.trajectory.ranges import runs_of
from collector.transport.address import Address
from collector.transport.nats.commits import CommitStore
from collector.transport.nats.connection import (
    BEAT_SECONDS,
    REQUEST_SECONDS,
    RETRY_SECONDS,
    Broker,
    Connection,
    log,
)
from collector.transport.nats.consumer import (
    IDLE_SECONDS,
    Consumer,
    StoredMessage,
    next_stored,
    stored_message,
)
from collector.transport.nats.creation import ensure_positions_stream, not_restored
from collector.transport.nats.positions import Position, Positions, position_in
from collector.transport.nats.stream import Stream, StreamOptions, find_stream
from collector.transport.nats.subjects import ALL, partition_subject, token
from collector.transport.nats.unfinished import Pieces, Span, Unfinished
from collector.wire.chunks import Message, parse_chunk
from collector.wire.news import SOURCE_BYTES, FeedCommit, ReaderCounts
from collector.wire.part_set import parse_runs
from collector.wire.record import parse
from collector.wire.subsets import subset

_WAITING_BYTES = 32 * MIB  # delivered and not yet taken, past which no more is asked for
# Past this, the rest of a pull is dropped and read again: tiny parts take far more than their
# bytes.
_MOST_WAITING_BYTES = 64 * MIB
_PART_OVERHEAD = KIB  # the Python objects of a part that waits
_PULL_BYTES = 8 * MIB  # asked for at once, by all consumers together
_UNFINISHED_BYTES = 256 * MIB  # past this, chunks are dropped and later read again one by one
_WORTH_SKIPPING = 256  # acknowledged messages in a row, for which a new consumer pays
_SAVE_SECONDS = 0.02  # between saves, so that acks share them
_FULL_SHARE = 0.9  # of a stream, past which a large record may find no room
_BROKER = bytes(SOURCE_BYTES)  # the only source


@dataclass(eq=False)
class _Reader:
    """Our place in one partition, or in all of them."""

    position: Position
    of_workers: dict[str, Position] = field(default_factory=dict)  # by subject; for a lone worker
    cursor: int = 1  # the first sequence number that was not read
    # A record that was read to its end, and waits for the chunks that it had to shed.
    whole: tuple[Message[Span], Pieces] | None = None
    consumer: Consumer | None = None

    def is_done(self, message: StoredMessage) -> bool:
        of_worker = self.of_workers.get(message.subject)
        return message.seq in self.position.done or (
            of_worker is not None and message.seq in of_worker.done
        )

    async def verified(self, connection: Connection, stream: Stream) -> "_Reader":
        """Itself, or one that starts again without the numbers that the broker has lost."""
        position = await self.position.verified(connection, stream, self.cursor)
        of_workers = {s: await p.verified(connection, stream) for s, p in self.of_workers.items()}
        same = position is self.position and of_workers == self.of_workers
        return self if same else _Reader(position, of_workers)


@dataclass(eq=False, slots=True)
class _GivenRecord:
    """A record that was given to the feed. The tickets of its parts share this."""

    position: Position  # once that is replaced, an ack changes nothing
    pieces: Pieces
    seq: int  # of the message that completed it
    size: int  # all of which stays in memory until the last part is taken
    untaken: int
    unsettled: int  # a bit for each part


_Ticket: TypeAlias = tuple[_GivenRecord, int]  # with the part's place in the stream's record


class NatsFeedOptions(StreamOptions):
    """The sink's other options are legal and unused, so that both can be given one URL."""

    observe: bool = False  # keep no position


class NatsInlet:
    """Reads one worker's share of a stream for a feed, and stores its acks on the broker.

    It stops reading while too much waits to be taken, and reconnects until it is closed.
    `problem` says why whenever it cannot read.
    """

    def __init__(self, address: Address, name: str, worker: int, workers: int) -> None:
        options = NatsFeedOptions.parse(address, address.options)
        self._broker = Broker(address, options)
        self._observe, self._stream = options.observe, options.name
        self._name = token(name)
        self._worker, self._workers = worker, workers
        self.problem: str | None = f"connecting to {address}"
        self.skipped = 0  # messages that were damaged, or too new
        self._identity: int | None = None
        self._readers: list[_Reader] = []
        self._unfinished = Unfinished(_UNFINISHED_BYTES)
        self._must_start_over = False
        self._unsaved: set[Position] = set()
        self._has_unsaved_acks = False
        self._waiting_bytes = 0
        self._room = asyncio.Event()
        self._changed = Wakeup()
        self._closing = False
        self._task: BackgroundTask | None = None
        self.reader_counts: Callable[[], ReaderCounts] = ReaderCounts  # not for a broker
        self.full_store: str | None = None
        self.reader = f"stream {self._stream}, name {self._name}, worker {worker} of {workers}"
        self.committer: CommitObserver | None = None
        self._commits = CommitStore(self._name, worker, workers)
        self._unsaved_commit: FeedCommit | None = None

    @property
    def is_behind(self) -> bool:
        return any(r.consumer is None or r.consumer.pending or r.whole for r in self._readers)

    def source_of(self, ticket: _Ticket) -> bytes:
        return _BROKER

    def is_connected(self, source: bytes) -> bool:
        return self.problem is None

    def commit(self, source: bytes, commit: FeedCommit) -> None:
        self._unsaved_commit = commit
        self._changed.set()

    def open(self, deliver: Callable[[Sequence[Arrival]], None]) -> None:
        if self.committer and self._observe:
            raise UsageError("a feed with ?observe keeps no position, so it cannot be checkpointed")
        self._deliver = deliver
        self._room.set()
        job = partial(self._broker.keep, self._work, self._on_problem)
        self._task = BackgroundTask(job, self._wait_for_last_save, REQUEST_SECONDS)

    def update(
        self,
        taken: Sequence[_Ticket],
        acked: Sequence[_Ticket],
        refused: Sequence[tuple[_Ticket, str]],
    ) -> None:
        for delivery, _ in taken:
            delivery.untaken -= 1
            self._waiting_bytes -= _PART_OVERHEAD + (0 if delivery.untaken else delivery.size)
        if self._waiting_bytes < _WAITING_BYTES:
            self._room.set()
        for ticket in acked:
            self._settle(*ticket)
        for (delivery, place), reason in refused:
            self._note_skipped(delivery.seq, reason)
            self._settle(delivery, place)

    async def close(self) -> None:
        if self._task is None:
            return
        self._closing = True
        self._changed.set()
        await self._task.stop()
        if self._has_unsaved_acks:
            log.warning("the last acks did not reach the broker: those trajectories come again")

    async def _wait_for_last_save(self) -> None:
        if self._readers and (self.problem is None or self._has_unsaved_acks):
            await sleep_forever()  # `_work` returns once it has saved, which ends the task

    def _on_problem(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("the feed is waiting: %s", problem)
        self.problem = problem

    async def _work(self, connection: Connection) -> None:
        stream = await self._await_stream(connection)
        if not self._observe:
            await ensure_positions_stream(connection, stream)
        if stream.identity == self._identity or (stream.unrestored and self._readers):
            readers = [await reader.verified(connection, stream) for reader in self._readers]
            if readers != self._readers:
                log.warning("the broker has lost messages of the stream %s", stream.name)
            if readers != self._readers or self._must_start_over:
                self._start_over(readers)
        else:
            found = {} if self._observe else await Positions(connection, stream).load(self._name)
            await self._load_commits(connection, stream)
            self._start_over(self._place_readers(stream, found))
            self._identity = stream.identity
        if stream.unrestored:
            log.warning("%s. Until then this feed stores no acks", not_restored(stream))
        # Saved on each connection, so that `reclaim` knows of this name even if the broker forgot.
        self._unsaved = {reader.position for reader in self._readers}
        self.problem = None
        saves = not (self._observe or stream.unrestored)
        await run_until_first_ends(
            partial(self._save, connection, stream) if saves else self._until_closing,
            *(partial(self._read, connection, stream, reader) for reader in self._readers),
        )
        for reader in self._readers:
            if reader.consumer is not None:
                await reader.consumer.remove()
        await connection.flush()

    async def _await_stream(self, connection: Connection) -> Stream:
        while (stream := await find_stream(connection, self._stream)) is None:
            self._on_problem(
                f"{self._broker.address} has no stream named {self._stream}: "
                "start a collector with that sink, or check ?stream="
            )
            await asyncio.sleep(RETRY_SECONDS)
        if self._worker >= stream.partitions:
            raise CollectorError(
                f"worker {self._worker} has nothing to read: "
                f"the stream {stream.name} has {stream.partitions} partitions"
            )
        return stream

    async def _load_commits(self, connection: Connection, stream: Stream) -> None:
        if self.committer:
            try:
                await self._commits.load(connection, stream)
            except (DamagedData, NewerFormat) as error:
                self.committer.on_failure(str(error))
            self.committer.on_source(_BROKER, self._commits.number, self._commits.parts)

    def _place_readers(
        self, stream: Stream, found: Mapping[tuple[str, str], Position]
    ) -> list[_Reader]:
        partitions = [str(index) for index in range(stream.partitions)]
        if self._workers > 1:
            mine = partitions[self._worker :: self._workers]
            return [_Reader(position_in(found, self._name, partition)) for partition in mine]
        each = [found.get((self._name, p), Position(p)) for p in partitions]
        position = found.get((self._name, ALL), Position(ALL))
        position.mark_done(1, min(p.done.next_gap() for p in each))
        position.newest_ns = max(p.newest_ns for p in (position, *each))
        position.take_over_parts(each)
        return [_Reader(position, dict(zip(stream.subjects, each, strict=True)))]

    def _start_over(self, readers: list[_Reader]) -> None:
        """Read again all that is not done. All readers must, since they share the chunks."""
        self._readers = [_Reader(reader.position, reader.of_workers) for reader in readers]
        self._must_start_over = False
        self._unfinished = Unfinished(_UNFINISHED_BYTES)

    async def _until_closing(self) -> None:
        while not self._closing:
            await self._changed.wait()

    async def _save(self, connection: Connection, stream: Stream) -> None:
        """Store positions and commits. Returns when the inlet is closing and all are stored."""
        positions, warned = Positions(connection, stream), False

        async def insist(save: Callable[[], Awaitable[bool]]) -> None:
            nonlocal warned
            while not await save():
                if not warned:
                    log.warning("the broker is out of space, and stores no acks for now")
                warned = True
                await asyncio.sleep(BEAT_SECONDS)

        while self._unsaved or self._unsaved_commit or not self._closing:
            if not (self._unsaved or self._unsaved_commit):
                await self._changed.wait()
                continue
            saving, self._unsaved = self._unsaved, set()
            for position in (r.position for r in self._readers if r.position in saving):
                await insist(partial(positions.save, self._name, position))
            # After the positions, which cover the older runs that a commit pushes out.
            if self.committer and (commit := self._unsaved_commit):
                runs = parse_runs(commit.runs)
                await insist(partial(self._commits.save, connection, stream, commit.number, runs))
                self._unsaved_commit = None
                self.committer.on_stored(_BROKER, commit)
            if not self._unsaved:
                self._has_unsaved_acks = False
            await asyncio.sleep(_SAVE_SECONDS)

    async def _read(self, connection: Connection, stream: Stream, reader: _Reader) -> NoReturn:
        partition = reader.position.partition
        subject = None if partition == ALL else partition_subject(self._stream, partition)
        while True:
            await self._restore(connection, reader)
            reader.cursor = reader.position.done.next_gap(reader.cursor)
            reader.consumer = Consumer(connection, self._stream, _PULL_BYTES // len(self._readers))
            async with reader.consumer.reading(subject, reader.cursor):
                now = await find_stream(connection, self._stream)
                if now is None or now.identity != stream.identity:
                    raise Unavailable(f"the stream {self._stream} has no leader, or was deleted")
                if await reader.verified(connection, now) is not reader:
                    raise Unavailable(f"the stream {self._stream} has lost messages")
                await self._follow(connection, reader, reader.consumer)

    async def _follow(self, connection: Connection, reader: _Reader, consumer: Consumer) -> None:
        """Read until a new consumer is called for."""
        done = reader.position.done
        while done.next_gap(reader.cursor) - reader.cursor < _WORTH_SKIPPING:
            paused = time.monotonic()
            await self._room.wait()
            if time.monotonic() - paused > IDLE_SECONDS / 2:
                return
            if not await self._take(connection, reader, await consumer.next()):
                return
            # No later message may come to reveal that the consumer was moved past the last ones.
            if consumer.idle and await self._next_stored(connection, reader) is not None:
                return
            if consumer.idle and reader is self._readers[0]:
                now = await find_stream(connection, self._stream)
                is_full = now is not None and now.used_bytes > _FULL_SHARE * now.max_bytes
                self.full_store = f"the stream {self._stream}" if is_full else None

    async def _take(
        self, connection: Connection, reader: _Reader, messages: list[StoredMessage]
    ) -> bool:
        """False if it stopped early, so that the consumer is ahead of the reader."""
        position = reader.position
        records: list[Arrival] = []
        try:
            for message in messages:
                if message.seq < reader.cursor:
                    continue
                if (
                    position.partition == ALL
                    and position.done.next_gap(reader.cursor) < message.seq
                ):
                    first = await self._next_stored(connection, reader)
                    if first is not None and first.seq < message.seq:
                        return False
                records += self._accept(reader, message)
                if reader.whole is not None or self._waiting_bytes > _MOST_WAITING_BYTES:
                    return False
            return True
        finally:
            self._hand_over(records)

    async def _next_stored(self, connection: Connection, reader: _Reader) -> StoredMessage | None:
        return await next_stored(connection, self._stream, reader.position.partition, reader.cursor)

    def _accept(self, reader: _Reader, message: StoredMessage) -> list[Arrival]:
        position = reader.position
        span, reader.cursor = (reader.cursor, message.seq + 1), message.seq + 1
        position.newest_ns = max(position.newest_ns, message.stored_ns)
        if reader.is_done(message):
            self._finish(position, Pieces([span]))
            return []
        try:
            chunk = parse_chunk(message.data)
        except BadMessage as error:
            self._skip(position, Pieces([span]), error)
            return []
        if self._unfinished.is_useless(chunk):
            self._finish(position, Pieces([span]))
            return []
        if (whole := self._unfinished.add(chunk, span)) is None:
            return []
        if whole[0].shed:
            reader.whole = whole
            return []
        return self._parse(position, *whole)

    async def _restore(self, connection: Connection, reader: _Reader) -> None:
        """Read again the chunks that a whole record had to shed, and deliver it."""
        if reader.whole is None:
            return
        message, pieces = reader.whole
        try:
            while message.shed:
                (_, end), _ = message.pieces[message.shed - 1]
                if (stored := await stored_message(connection, self._stream, seq=end - 1)) is None:
                    self._must_start_over = True  # a later attempt may still be whole
                    raise Unavailable("the start of a record was purged while it was being read")
                message.restore(parse_chunk(stored.data))
            self._hand_over(self._parse(reader.position, message, pieces))
        except BadMessage as error:
            self._skip(reader.position, pieces, error)
        reader.whole = None

    def _parse(self, position: Position, message: Message[Span], pieces: Pieces) -> list[Arrival]:
        try:
            record = parse(message.join())
        except BadMessage as error:
            self._skip(position, pieces, error)
            return []
        (_, end), _ = message.pieces[-1]
        seq, places = end - 1, list(range(record.count))
        unsettled = (1 << record.count) - 1
        if done := position.parts_done.get(seq):
            unsettled &= ~done
            places = [place for place in places if unsettled >> place & 1]
        if not places:
            self._finish(position, pieces)
            return []
        if done:
            record = subset(record, runs_of(places))
        delivery = _GivenRecord(position, pieces, seq, message.size, len(places), unsettled)
        self._waiting_bytes += delivery.size + len(places) * _PART_OVERHEAD
        return [(record, list(zip(repeat(delivery), places)))]

    def _hand_over(self, records: list[Arrival]) -> None:
        if records and not self._closing:
            self.full_store = None
            self._deliver(records)
        if self._waiting_bytes >= _WAITING_BYTES or self._closing:
            self._room.clear()

    def _settle(self, delivery: _GivenRecord, place: int) -> None:
        position = delivery.position
        delivery.unsettled &= ~(1 << place)
        if delivery.unsettled:
            position.mark_parts_done(delivery.seq, 1 << place)
            self._plan_save(position)
        else:
            position.parts_done.pop(delivery.seq, None)
            self._finish(position, delivery.pieces)

    def _finish(self, position: Position, pieces: Pieces) -> None:
        pieces.done = True
        for first, end in pieces.spans:
            position.mark_done(first, end)
        self._plan_save(position)

    def _plan_save(self, position: Position) -> None:
        if not self._observe:
            self._unsaved.add(position)
            self._has_unsaved_acks = True
            self._changed.set()

    def _skip(self, position: Position, pieces: Pieces, error: BadMessage) -> None:
        self._note_skipped(pieces.spans[-1][1] - 1, str(error))
        if error.code != "version":  # that one waits for a release that can read it
            self._finish(position, pieces)

    def _note_skipped(self, seq: int, reason: str) -> None:
        self.skipped += 1
        if self.skipped <= 10 or self.skipped.bit_count() == 1:
            where = f"message {seq} of the stream {self._stream}"
            log.warning("skipped %s (%d so far): %s", where, self.skipped, printable(reason, 300))
