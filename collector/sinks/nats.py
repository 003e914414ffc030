"""The JetStream sink: a window of chunks in flight, and a record is delivered when all are stored.

Every attempt sends a record from its first byte to its last, in order, which is all that a reader
needs. Only a record of one chunk has a `Nats-Msg-Id`: if the broker dropped some chunks of a second
attempt as repeats, readers would depend on what remains of the first.
"""

import json
from collections import deque
from typing import NamedTuple, NoReturn

from nats.aio.msg import Msg
from xxhash import xxh3_128_digest

from collector.display import format_size
from collector.errors import CollectorError, Unavailable
from collector.limits import MIB
from collector.sinks.base import Key, Outbox, key_of
from collector.tasks import Wakeup, run_until_first_ends
from collector.transport.address import Address
from collector.transport.nats.connection import (
    BEAT_SECONDS,
    SILENT_BEATS,
    Broker,
    Connection,
    status_of,
)
from collector.transport.nats.creation import ensure_stream
from collector.transport.nats.positions import Positions
from collector.transport.nats.stream import Stream, StreamOptions, checked
from collector.transport.nats.subjects import partition_of
from collector.wire.chunks import cut
from collector.wire.record import WireRecord, parse
from collector.wire.subsets import as_version_1

_WINDOW_BYTES = 8 * MIB
_WINDOW_CHUNKS = 512
_STORED_OVERHEAD = 256  # at most, for each message: our prefix, subject, header and the server's


class NatsSink:
    """Stores records in a JetStream stream, which it makes if there is none.

    A record counts as delivered only when the broker has acknowledged all its chunks, in order.
    """

    def __init__(self, address: Address) -> None:
        self._settings = StreamOptions.parse(address, address.options)
        self._broker = Broker(address, self._settings)

    def prepare(self) -> None:
        pass

    async def run(self, outbox: Outbox) -> None:
        async def work(connection: Connection) -> None:
            stream = await ensure_stream(connection, self._settings)
            outbox.report(None)
            await _Publisher(connection, self._settings, stream, outbox).run()

        await self._broker.run(work)

    def close(self) -> None:
        pass


class _SentChunk(NamedTuple):
    number: int
    size: int
    first: bool
    completes: tuple[Key, range] | None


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
            for record in await self._outbox.take(count, size, cut=True):
                for place in range(record.count):
                    data = record.data if record.is_mark else as_version_1(record, place)
                    part = record if data is record.data else parse(data)
                    await self._send(part, (key_of(record), range(place, place + 1)))
        await self._wait_for_all_answers()

    async def _send(self, record: WireRecord, share: tuple[Key, range]) -> None:
        data = record.data
        offsets = range(0, len(data), self._chunk_bytes)
        stored = len(data) + len(offsets) * _STORED_OVERHEAD
        if stored > self._allowance and not await self._reserve(stored):
            reason = f"a record of {format_size(stored)} is larger than the stream's max-bytes"
            await self._outbox.reject(share[0], reason, share[1])
            return
        self._allowance -= stored
        subject = self._subjects[partition_of(record, len(self._subjects))]
        name = xxh3_128_digest(
            b"".join((data[:16], record.writer, record.seq.to_bytes(8, "little")))
        )
        headers = {"Nats-Msg-Id": name.hex()} if len(offsets) == 1 else None
        for offset in offsets:
            await self._wait_for_room()
            chunk = cut(name, data, offset, self._chunk_bytes)
            self._sent += 1
            last = share if offset == offsets[-1] else None
            self._in_flight.append(_SentChunk(self._sent, len(chunk), offset == 0, last))
            self._in_flight_bytes += len(chunk)
            await self._connection.publish(subject, chunk, f"{self._inbox}.{self._sent}", headers)

    async def _reserve(self, size: int) -> bool:
        """Whether the stream can ever hold `size` bytes. Raises if it cannot now.

        Looking first keeps a small record from overtaking a large one that was refused, and keeps
        the last space from filling with the first half of a record.
        """
        await self._wait_for_all_answers()
        stream = await ensure_stream(self._connection, self._settings)
        if size > stream.max_bytes:
            return False
        if self._settings.reclaim and stream.free_bytes < max(size, stream.max_bytes // 2):
            self._outbox.count("reclaimed", await Positions(self._connection, stream).reclaim())
            stream = await ensure_stream(self._connection, self._settings)
        if size > stream.free_bytes:
            raise Unavailable(
                f"the stream {stream.name} is full ({format_size(stream.max_bytes)}): "
                "raise max-bytes, purge it, or let ?reclaim free what was acknowledged"
            )
        self._subjects = stream.subjects
        self._allowance = max(size, stream.free_bytes // 8)  # other collectors fill it too
        return True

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
