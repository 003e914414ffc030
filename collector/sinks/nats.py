"""The JetStream sink: a window of chunks in flight, and a record is delivered when all are stored.

Every attempt sends a record from its first byte to its last, in order, which is all that a reader
needs. Only a record of one chunk has a `Nats-Msg-Id`: if the broker dropped some chunks of a second
attempt as repeats, readers would depend on what remains of the first.

A block goes in *slices* of consecutive parts. With `format=2` a slice becomes a smaller block for
each partition; otherwise it is one part, as a plain record if it has one. A slice is delivered as a
whole, so what is left of a block after a failure is still one run of parts.
"""

import asyncio
import json
import logging
from collections import defaultdict, deque
from functools import partial
from typing import NamedTuple, NoReturn, TypeAlias

from nats.aio.msg import Msg
from xxhash import xxh3_128_digest

from collector.display import format_size
from collector.errors import BadMessage, CollectorError, Unavailable
from collector.limits import MAX_HEADER_BYTES, MIB
from collector.sinks.base import Key, Outbox, key_of
from collector.storage.filesystem import Buffer
from collector.tasks import Wakeup, run_until_first_ends
from collector.trajectory.ranges import runs_of
from collector.transport.address import Address
from collector.transport.base import StreamLag
from collector.transport.nats.connection import (
    BEAT_SECONDS,
    SILENT_BEATS,
    Broker,
    Connection,
    Work,
    status_of,
)
from collector.transport.nats.consumer import next_stored
from collector.transport.nats.creation import ensure_stream
from collector.transport.nats.lag import measure_lag
from collector.transport.nats.positions import Positions, names_that_need
from collector.transport.nats.stream import Stream, StreamOptions, checked
from collector.transport.nats.subjects import ALL, partition_of
from collector.wire.chunks import cut
from collector.wire.record import BLOCK_VERSION, WireRecord, has_legal_header_size
from collector.wire.subsets import as_version_1, subset

_WINDOW_BYTES = 8 * MIB
_WINDOW_CHUNKS = 512
_STORED_OVERHEAD = 256  # at most, for each message: our prefix, subject, header and the server's
_SLICE_BYTES = 4 * MIB  # with 16 partitions, the block of each then fits one chunk
_SLICE_PARTS = 4096
_TURN_SECONDS = 0.005  # of making records, after which the loop's other work gets a turn
_NAMES_SHOWN = 4  # of those that keep a stream full
_LAG_SECONDS = 2.0  # at least, between looks at the readers' positions
_LAG_SHARE = 0.05  # of the time, at most
_LAG_DENIED_SECONDS = 30.0  # after a look that was refused, which the broker logs each time

_Share: TypeAlias = tuple[Key, range]  # some parts of a record that was taken

log = logging.getLogger(__name__)


class NatsSink:
    """Stores records in a JetStream stream, which it makes if there is none.

    A record counts as delivered only when the broker has acknowledged all its chunks, in order.
    """

    def __init__(self, address: Address) -> None:
        self._settings = StreamOptions.parse(address, address.options)
        self._broker = Broker(address, self._settings)
        self._lag = _LagWatch(self._broker, self._settings.name)

    def prepare(self) -> None:
        pass

    async def run(self, outbox: Outbox) -> None:
        async def work(connection: Connection) -> None:
            stream = await ensure_stream(connection, self._settings)
            outbox.report(None)
            publisher = _Publisher(connection, self._settings, stream, outbox)
            await run_until_first_ends(publisher.run, partial(self._lag.follow, outbox))

        try:
            await self._broker.run(work)
        except _StreamFull:  # runs are short now, and who is behind matters most
            await self._lag.look_if_due(outbox)
            raise
        except CollectorError:
            outbox.note_lag(StreamLag())
            raise

    def close(self) -> None:
        pass


class _LagWatch:
    """Tells status how far behind the stream's readers are.

    It has a connection of its own. A broker that denies it the positions would otherwise end the
    deliveries too, and its requests would wait behind them.
    """

    def __init__(self, broker: Broker, stream: str) -> None:
        self._broker, self._stream = broker, stream
        self._due: float | None = None

    async def follow(self, outbox: Outbox) -> NoReturn:
        async def keep_looking(connection: Connection) -> None:
            while True:
                await self._look(outbox, connection)
                await asyncio.sleep(self._seconds_left())

        while True:
            await asyncio.sleep(self._seconds_left())
            await self._try(outbox, keep_looking)

    async def look_if_due(self, outbox: Outbox) -> None:
        if self._seconds_left() <= 0:
            await self._try(outbox, partial(self._look, outbox))

    def _seconds_left(self) -> float:
        now = asyncio.get_running_loop().time()
        self._due = self._due or now + _LAG_SECONDS
        return self._due - now

    async def _look(self, outbox: Outbox, connection: Connection) -> None:
        now = asyncio.get_running_loop().time
        started = now()
        outbox.note_lag(await measure_lag(connection, self._stream))
        self._due = now() + max(_LAG_SECONDS, (now() - started) / _LAG_SHARE)

    async def _try(self, outbox: Outbox, work: Work) -> None:
        try:
            await self._broker.run(work)
        except CollectorError as error:
            log.debug("cannot tell the lag in the stream %s: %s", self._stream, error)
            outbox.note_lag(StreamLag())
            pause = _LAG_SECONDS if isinstance(error, Unavailable) else _LAG_DENIED_SECONDS
            self._due = asyncio.get_running_loop().time() + pause


class _StreamFull(Unavailable):
    """The stream has too little free space for now."""


class _StreamRecord(NamedTuple):
    subject: str
    seq: int  # of its first part
    data: Buffer


class _SentChunk(NamedTuple):
    number: int
    size: int
    first: bool
    completes: _Share | None


class _Publisher:
    """One run on one connection. The first failure ends it, and the lane sends the rest again."""

    def __init__(
        self, connection: Connection, settings: StreamOptions, stream: Stream, outbox: Outbox
    ) -> None:
        self._connection = connection
        self._settings = settings
        self._stream = stream
        self._outbox = outbox
        self._subjects = stream.subjects
        self._sends_blocks = settings.format >= BLOCK_VERSION
        self._has_rollouts = False
        self._turn_ends = 0.0
        self._chunk_bytes = connection.chunk_bytes(stream.config.get("max_msg_size", -1))
        self._inbox = connection.new_inbox()
        self._allowance = 0  # bytes to send before the next look at the stream's free space
        # It starts at one, so that a stream that is still failing cannot store 6 and lose 5.
        self._window = 1
        self._in_flight: deque[_SentChunk] = deque()
        self._in_flight_bytes = 0
        self._sent = 0
        self._early: dict[int, Msg] = {}  # answers that overtook an earlier one
        self._last_seq = 0
        self._silent = 0
        self._answered, self._failed = Wakeup(), Wakeup()
        self._failure: CollectorError | None = None

    async def run(self) -> None:
        await self._connection.subscribe(f"{self._inbox}.*", self._on_answer)
        await run_until_first_ends(self._send_all, self._watch)

    async def _send_all(self) -> None:
        while not self._outbox.finished:
            await self._wait_for_room()
            count = self._window - len(self._in_flight)
            size = _WINDOW_BYTES - self._in_flight_bytes
            for record in await self._outbox.take(count, size, cut=not self._sends_blocks):
                if record.is_mark and not self._needs_mark(record):
                    self._outbox.delivered([key_of(record)])
                    continue
                if record.is_mark:  # or a part that failed, and is sent again, would follow it
                    await self._wait_for_all_answers()
                for places in self._slices(record):
                    await self._send_slice(record, places)
        await self._wait_for_all_answers()

    def _needs_mark(self, mark: WireRecord) -> bool:
        """A mark with no steps only says that parts are in no rollout. It is kept out of a stream
        of plain records that has no rollouts, since readers of release 0.1.0 cannot get past it."""
        self._has_rollouts |= bool(mark.steps)
        return self._sends_blocks or self._has_rollouts

    def _slices(self, record: WireRecord) -> list[range]:
        fitting = record.count * _SLICE_BYTES // len(record.data) if self._sends_blocks else 1
        step = max(1, min(fitting, _SLICE_PARTS))
        return [range(record.count)[start : start + step] for start in range(0, record.count, step)]

    async def _send_slice(self, record: WireRecord, places: range) -> None:
        """Halves it until it fits, so that only a part that cannot go alone is held back."""
        await self._let_others_run()
        try:
            messages = self._messages(record, places)
            await self._reserve(sum(self._stored_size(message.data) for message in messages))
        except (BadMessage, _StreamFull) as error:
            problem = error
        else:
            for message in messages:
                share = (key_of(record), places) if message is messages[-1] else None
                await self._send(record.writer, message, share)
            return
        if half := len(places) // 2:
            await self._send_slice(record, places[:half])
            await self._send_slice(record, places[half:])
        elif isinstance(problem, BadMessage):
            await self._outbox.reject(key_of(record), str(problem), places)
        else:
            raise problem

    async def _let_others_run(self) -> None:
        now = asyncio.get_running_loop().time
        if now() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = now() + _TURN_SECONDS

    def _messages(self, record: WireRecord, places: range) -> list[_StreamRecord]:
        """A record for each partition that these parts belong to. Raises `BadMessage`."""
        by_partition: defaultdict[int, list[int]] = defaultdict(list)
        for place in places:
            by_partition[partition_of(record, len(self._subjects), place)].append(place)
        messages = []
        for partition, own in by_partition.items():
            if self._sends_blocks or not record.has_episodes or record.schema.lossy:
                data = subset(record, runs_of(own)).data
            else:
                data = as_version_1(record, own[0])
            if not has_legal_header_size(data):
                raise BadMessage(f"a record's header is over {MAX_HEADER_BYTES} bytes", "too_large")
            messages.append(_StreamRecord(self._subjects[partition], record.seqs[own[0]], data))
        return messages

    def _stored_size(self, data: Buffer) -> int:
        return len(data) + len(range(0, len(data), self._chunk_bytes)) * _STORED_OVERHEAD

    async def _send(self, writer: bytes, message: _StreamRecord, share: _Share | None) -> None:
        subject, seq, data = message
        offsets = range(0, len(data), self._chunk_bytes)
        # The first 16 bytes hold the checksum, so another cut of the same block has another name.
        name = xxh3_128_digest(b"".join((data[:16], writer, seq.to_bytes(8, "little"))))
        headers = {"Nats-Msg-Id": name.hex()} if len(offsets) == 1 else None
        for offset in offsets:
            await self._wait_for_room()
            chunk = cut(name, data, offset, self._chunk_bytes)
            self._sent += 1
            last = share if offset == offsets[-1] else None
            self._in_flight.append(_SentChunk(self._sent, len(chunk), offset == 0, last))
            self._in_flight_bytes += len(chunk)
            await self._connection.publish(subject, chunk, f"{self._inbox}.{self._sent}", headers)

    async def _reserve(self, size: int) -> None:
        """Raises `_StreamFull` if the stream cannot hold `size` bytes now; `BadMessage` if never.

        Looking first keeps a small record from overtaking a large one that was refused, and keeps
        the last space from filling with the first half of a record.
        """
        if size > self._allowance:
            free = await self._free_bytes(size)
            self._allowance = max(size, free // 8)  # other collectors fill it too
        self._allowance -= size

    async def _free_bytes(self, needed: int) -> int:
        await self._wait_for_all_answers()
        stream = await ensure_stream(self._connection, self._settings)
        if stream.subjects != self._subjects:
            raise Unavailable(f"the stream {stream.name} was made anew, with other partitions")
        if needed > stream.max_bytes:
            reason = f"a record of {format_size(needed)} is larger than the stream's max-bytes"
            raise BadMessage(reason, "too_large")
        if self._settings.reclaim and stream.free_bytes < max(needed, stream.max_bytes // 2):
            self._outbox.count("reclaimed", await Positions(self._connection, stream).reclaim())
            stream = await ensure_stream(self._connection, self._settings)
        if needed > stream.free_bytes:
            size, cure = format_size(stream.max_bytes), await self._cure(stream)
            raise _StreamFull(f"the stream {stream.name} is full ({size}){cure}")
        return stream.free_bytes

    async def _cure(self, stream: Stream) -> str:
        if not self._settings.reclaim:
            return ": raise max-bytes, purge it, or add ?reclaim to free what was acknowledged"
        found = await Positions(self._connection, stream).load(verify=False)
        if not found:
            return ", and no feed has connected to ack it: start a learner, or raise max-bytes"
        oldest = await next_stored(self._connection, stream.name, ALL, max(stream.first_seq, 1))
        if oldest is None or not (names := names_that_need(found, oldest)):
            return ": raise max-bytes"  # room has just been made
        feeds = ("feed " if len(names) == 1 else "feeds ") + ", ".join(names[:_NAMES_SHOWN])
        return (
            f", and reclaim waits for the {feeds} to ack the oldest message, in partition "
            f"{oldest.partition}: restart a learner or worker that is down, remove a name that is "
            "no longer used, or raise max-bytes"
        )

    async def _wait_for_room(self) -> None:
        while len(self._in_flight) >= self._window or self._in_flight_bytes >= _WINDOW_BYTES:
            await self._answered.wait()

    async def _wait_for_all_answers(self) -> None:
        while self._in_flight:
            await self._answered.wait()

    async def _watch(self) -> NoReturn:
        while self._failure is None:
            await self._failed.wait(BEAT_SECONDS)
            self._silent = self._silent + 1 if self._in_flight else 0
            if self._silent > SILENT_BEATS:
                raise Unavailable(f"the stream {self._stream.name} does not acknowledge")
        raise self._failure

    def _on_answer(self, message: Msg) -> None:
        if self._failure is not None:
            return
        self._early[int(message.subject.rpartition(".")[2])] = message
        try:
            while self._in_flight and self._in_flight[0].number in self._early:
                self._confirm(self._in_flight[0], self._early.pop(self._in_flight[0].number))
        except CollectorError as error:
            self._window = 0
            self._failure = error
            self._failed.set()
        self._answered.set()

    def _confirm(self, chunk: _SentChunk, message: Msg) -> None:
        name = self._stream.name
        if status_of(message):
            raise Unavailable(f"the stream {name} has no leader, or was deleted")
        answer = checked(json.loads(message.data), f"store in the stream {name}")
        seq = answer.get("seq", 0)
        if seq <= (0 if chunk.first else self._last_seq):
            raise Unavailable(f"the stream {name} did not store a record's chunks in order")
        self._in_flight.popleft()
        self._in_flight_bytes -= chunk.size
        self._last_seq, self._silent = seq, 0
        self._window = min(self._window + 1, _WINDOW_CHUNKS)
        if chunk.completes is not None:
            self._outbox.delivered_parts((chunk.completes,))
