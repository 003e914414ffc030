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

`nats_records.py` makes records of the messages that are read here.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

from anyio import sleep_forever

from collector.display import quoted
from collector.errors import (
    CollectorError,
    DamagedData,
    NewerFormat,
    Unavailable,
    UsageError,
)
from collector.feed.blockage import Blockage
from collector.feed.inlet import Arrival, CommitObserver
from collector.feed.nats_records import PartitionReader, StreamRecords, StreamTicket
from collector.limits import MIB
from collector.tasks import BackgroundTask, Wakeup, run_until_first_ends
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
)
from collector.transport.nats.creation import ensure_positions_stream, not_restored
from collector.transport.nats.positions import Position, Positions, position_in
from collector.transport.nats.stream import Stream, StreamOptions, find_stream
from collector.transport.nats.subjects import ALL, partition_subject, token
from collector.wire.news import SOURCE_BYTES, FeedCommit, ReaderCounts
from collector.wire.part_set import parse_runs

_WAITING_BYTES = 32 * MIB  # delivered and not yet taken, past which no more is asked for
# Tiny parts take far more memory than their bytes. Past this, the rest of a pull is read again.
_MOST_WAITING_BYTES = 64 * MIB
_PULL_BYTES = 8 * MIB  # asked for at once, by all consumers together
_WORTH_SKIPPING = 256  # acknowledged messages in a row, for which a new consumer pays
_SAVE_SECONDS = 0.02  # between saves, so that acks share them
_FULL_SHARE = 0.9  # of a stream, past which a large record may find no room
_MOVED_SHARE = 1 / 8  # of a full stream, which shows that it is not stuck if so much more came
_BROKER = bytes(SOURCE_BYTES)  # the only source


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
        if self._name != name:
            log.info("the broker and collector status know %s as %s", quoted(name), self._name)
        self._worker, self._workers = worker, workers
        self.problem: str | None = f"connecting to {address}"
        self._identity: int | None = None
        self._readers: list[PartitionReader] = []
        self._records = StreamRecords(self._stream, self._plan_save)
        self._unsaved: set[Position] = set()
        self._has_unsaved_acks = False
        self._room = asyncio.Event()
        self._changed = Wakeup()
        self._closing = False
        self._task: BackgroundTask | None = None
        self.reader_counts: Callable[[], ReaderCounts] = ReaderCounts  # a broker is not told them
        self.blockage: Blockage | None = None
        self._stuck: tuple[Blockage, float] | None = None  # as it was first seen, and when
        self.reader = f"stream {self._stream}, name {self._name}, worker {worker} of {workers}"
        self.committer: CommitObserver | None = None
        self._commits = CommitStore(self._name, worker, workers)
        self._unsaved_commit: FeedCommit | None = None

    @property
    def is_behind(self) -> bool:
        return any(r.consumer is None or r.consumer.pending or r.whole for r in self._readers)

    @property
    def full_store(self) -> str | None:
        return blockage.store if (blockage := self.blockage) else None

    @property
    def unreadable(self) -> int:
        return self._records.unreadable

    def message_of(self, ticket: StreamTicket) -> int:
        _, end = ticket[0].chunks.spans[0]
        return end - 1

    def source_of(self, ticket: StreamTicket) -> bytes:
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
        taken: Sequence[StreamTicket],
        acked: Sequence[StreamTicket],
        refused: Sequence[tuple[StreamTicket, str]],
    ) -> None:
        self._records.update(taken, acked, refused)
        if self._records.waiting_bytes < _WAITING_BYTES:
            self._room.set()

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
        self.blockage = self._stuck = None

    async def _work(self, connection: Connection) -> None:
        stream = await self._await_stream(connection)
        if not self._observe:
            await ensure_positions_stream(connection, stream)
        if stream.identity == self._identity or (stream.unrestored and self._readers):
            readers = [await reader.verified(connection, stream) for reader in self._readers]
            if readers != self._readers:
                log.warning("the broker has lost messages of the stream %s", stream.name)
            if readers != self._readers or self._records.must_start_over:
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
    ) -> list[PartitionReader]:
        partitions = [str(index) for index in range(stream.partitions)]
        if self._workers > 1:
            mine = partitions[self._worker :: self._workers]
            return [
                PartitionReader(position_in(found, self._name, partition)) for partition in mine
            ]
        each = [found.get((self._name, p), Position(p)) for p in partitions]
        position = found.get((self._name, ALL), Position(ALL))
        position.mark_done(1, min(p.done.next_gap() for p in each))
        position.newest_ns = max(p.newest_ns for p in (position, *each))
        position.take_over_parts(each)
        return [PartitionReader(position, dict(zip(stream.subjects, each, strict=True)))]

    def _start_over(self, readers: list[PartitionReader]) -> None:
        """Read again all that is not done. All readers must, since they share the chunks."""
        self._readers = [PartitionReader(reader.position, reader.of_workers) for reader in readers]
        self._records.start_over()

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

    async def _read(
        self, connection: Connection, stream: Stream, reader: PartitionReader
    ) -> NoReturn:
        partition = reader.position.partition
        subject = None if partition == ALL else partition_subject(self._stream, partition)
        while True:
            if reader.whole is not None:
                self._hand_over(await self._records.restore(connection, reader))
            reader.cursor = reader.position.done.next_gap(reader.cursor)
            reader.consumer = Consumer(connection, self._stream, _PULL_BYTES // len(self._readers))
            async with reader.consumer.reading(subject, reader.cursor):
                now = await find_stream(connection, self._stream)
                if now is None or now.identity != stream.identity:
                    raise Unavailable(f"the stream {self._stream} has no leader, or was deleted")
                if await reader.verified(connection, now) is not reader:
                    raise Unavailable(f"the stream {self._stream} has lost messages")
                await self._follow(connection, reader, reader.consumer)

    async def _follow(
        self, connection: Connection, reader: PartitionReader, consumer: Consumer
    ) -> None:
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
                self.blockage = await self._look_for_blockage(connection)

    async def _look_for_blockage(self, connection: Connection) -> Blockage | None:
        stream, oldest = await find_stream(connection, self._stream), None
        if stream and (
            stream.used_bytes > _FULL_SHARE * stream.max_bytes
            or stream.free_bytes < self._records.largest_bytes
        ):
            oldest = await next_stored(connection, self._stream, ALL, max(stream.first_seq, 1))
        if stream is None or oldest is None:
            self._stuck = None
            return None
        now, size = time.monotonic(), stream.used_bytes // self._workers
        seen = Blockage(f"the stream {self._stream}", oldest.seq, stream.last_seq, size, 0)
        first, since = self._stuck or (seen, now)
        has_moved = seen.newest - first.newest > _MOVED_SHARE * (seen.newest - seen.oldest)
        if has_moved or seen.oldest != first.oldest:
            first, since = seen, now
        self._stuck = first, since
        return seen._replace(seconds=now - since)

    async def _take(
        self, connection: Connection, reader: PartitionReader, messages: list[StoredMessage]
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
                records += self._records.accept(reader, message)
                if reader.whole is not None or self._records.waiting_bytes > _MOST_WAITING_BYTES:
                    return False
            return True
        finally:
            self._hand_over(records)

    async def _next_stored(
        self, connection: Connection, reader: PartitionReader
    ) -> StoredMessage | None:
        return await next_stored(connection, self._stream, reader.position.partition, reader.cursor)

    def _hand_over(self, records: list[Arrival]) -> None:
        if records and not self._closing:
            self.blockage = None
            self._deliver(records)
        if self._records.waiting_bytes >= _WAITING_BYTES or self._closing:
            self._room.clear()

    def _plan_save(self, position: Position) -> None:
        if not self._observe:
            self._unsaved.add(position)
            self._has_unsaved_acks = True
            self._changed.set()
