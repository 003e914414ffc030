"""Joins a stream's messages into records for a feed, and turns the feed's acks into positions.

A record's messages are done once all its parts are. Until then the position notes which parts are,
and a reader that finds such a note leaves them out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import TypeAlias

from collector.display import printable
from collector.errors import BadMessage, Unavailable
from collector.feed.inlet import Arrival
from collector.limits import KIB, MIB
from collector.trajectory.ranges import runs_of
from collector.transport.nats.connection import Connection, log
from collector.transport.nats.consumer import Consumer, StoredMessage, stored_message
from collector.transport.nats.positions import Position
from collector.transport.nats.stream import Stream
from collector.transport.nats.unfinished import RecordChunks, Span, Unfinished
from collector.wire.chunks import Message, parse_chunk
from collector.wire.record import parse
from collector.wire.subsets import subset

_PART_OVERHEAD = KIB  # the Python objects of a part that waits
_UNFINISHED_BYTES = 256 * MIB  # past this, chunks are dropped and later read again one by one


@dataclass(eq=False)
class PartitionReader:
    """Our place in one partition, or in all of them."""

    position: Position
    of_workers: dict[str, Position] = field(default_factory=dict)  # by subject; for a lone worker
    cursor: int = 1  # the first sequence number that was not read
    # A record that was read to its end, and waits for the chunks that it had to shed.
    whole: tuple[Message[Span], RecordChunks] | None = None
    consumer: Consumer | None = None

    def is_done(self, message: StoredMessage) -> bool:
        of_worker = self.of_workers.get(message.subject)
        return message.seq in self.position.done or (
            of_worker is not None and message.seq in of_worker.done
        )

    async def verified(self, connection: Connection, stream: Stream) -> "PartitionReader":
        """Itself, or one that starts again without the numbers that the broker has lost."""
        position = await self.position.verified(connection, stream, self.cursor)
        of_workers = {s: await p.verified(connection, stream) for s, p in self.of_workers.items()}
        same = position is self.position and of_workers == self.of_workers
        return self if same else PartitionReader(position, of_workers)


@dataclass(eq=False, slots=True)
class _GivenRecord:
    """A record that was given to the feed. The tickets of its parts share this."""

    position: Position  # once that is replaced, an ack changes nothing
    chunks: RecordChunks
    seq: int  # of the message that completed it
    size: int  # all of which stays in memory until the last part is taken
    untaken: int
    unsettled: int  # a bit for each part


StreamTicket: TypeAlias = tuple[_GivenRecord, int]  # with the part's place in the stream's record


class StreamRecords:
    """The records of all of a feed's readers, from their first chunk to their last ack.

    `on_change` is called with each position that has changed, and so needs saving.
    """

    def __init__(self, stream: str, on_change: Callable[[Position], None]) -> None:
        self.waiting_bytes = 0  # of the records that the feed has, and the learner has yet to take
        self.largest_bytes = 0  # of a record so far
        self.unreadable = 0  # messages that were damaged, or too new
        self._skipped = 0  # those, and the parts that the feed refused
        self._stream, self._on_change = stream, on_change
        self.start_over()

    def start_over(self) -> None:
        """Forget the chunks so far. Every reader must then read again all that is not done."""
        self.must_start_over = False
        self._unfinished = Unfinished(_UNFINISHED_BYTES)

    def accept(self, reader: PartitionReader, message: StoredMessage) -> list[Arrival]:
        """Move the reader past its next message. Returns the record that this completes, if any."""
        position = reader.position
        span, reader.cursor = (reader.cursor, message.seq + 1), message.seq + 1
        position.newest_ns = max(position.newest_ns, message.stored_ns)
        if reader.is_done(message):
            self._finish(position, RecordChunks([span]))
            return []
        try:
            chunk = parse_chunk(message.data)
        except BadMessage as error:
            self._skip(position, RecordChunks([span]), error)
            return []
        if self._unfinished.is_useless(chunk):
            self._finish(position, RecordChunks([span]))
            return []
        if (whole := self._unfinished.add(chunk, span)) is None:
            return []
        if whole[0].shed:
            reader.whole = whole
            return []
        return self._parse(position, *whole)

    async def restore(self, connection: Connection, reader: PartitionReader) -> list[Arrival]:
        """Read again the chunks that `reader.whole` had to shed. Returns that record."""
        assert reader.whole is not None
        message, chunks = reader.whole
        try:
            while message.shed:
                (_, end), _ = message.pieces[message.shed - 1]
                if (stored := await stored_message(connection, self._stream, seq=end - 1)) is None:
                    self.must_start_over = True  # a later attempt may still be whole
                    raise Unavailable("the start of a record was purged while it was being read")
                message.restore(parse_chunk(stored.data))
            records = self._parse(reader.position, message, chunks)
        except BadMessage as error:
            self._skip(reader.position, chunks, error)
            records = []
        reader.whole = None
        return records

    def update(
        self,
        taken: Sequence[StreamTicket],
        acked: Sequence[StreamTicket],
        refused: Sequence[tuple[StreamTicket, str]],
    ) -> None:
        for given, _ in taken:
            given.untaken -= 1
            self.waiting_bytes -= _PART_OVERHEAD + (0 if given.untaken else given.size)
        for ticket in acked:
            self._settle(*ticket)
        for (given, place), reason in refused:
            self._note_skipped(given.seq, reason)
            self._settle(given, place)

    def _parse(
        self, position: Position, message: Message[Span], chunks: RecordChunks
    ) -> list[Arrival]:
        try:
            record = parse(message.join())
        except BadMessage as error:
            self._skip(position, chunks, error)
            return []
        (_, end), _ = message.pieces[-1]
        seq, places = end - 1, list(range(record.count))
        unsettled = (1 << record.count) - 1
        if done := position.parts_done.get(seq):
            unsettled &= ~done
            places = [place for place in places if unsettled >> place & 1]
        if not places:
            self._finish(position, chunks)
            return []
        if done:
            record = subset(record, runs_of(places))
        given = _GivenRecord(position, chunks, seq, message.size, len(places), unsettled)
        self.largest_bytes = max(self.largest_bytes, given.size)
        self.waiting_bytes += given.size + len(places) * _PART_OVERHEAD
        return [(record, list(zip(repeat(given), places)))]

    def _settle(self, given: _GivenRecord, place: int) -> None:
        position = given.position
        given.unsettled &= ~(1 << place)
        if given.unsettled:
            position.mark_parts_done(given.seq, 1 << place)
            self._on_change(position)
        else:
            position.parts_done.pop(given.seq, None)
            self._finish(position, given.chunks)

    def _finish(self, position: Position, chunks: RecordChunks) -> None:
        chunks.done = True
        for first, end in chunks.spans:
            position.mark_done(first, end)
        self._on_change(position)

    def _skip(self, position: Position, chunks: RecordChunks, error: BadMessage) -> None:
        self.unreadable += 1
        self._note_skipped(chunks.spans[-1][1] - 1, str(error))
        if error.code != "version":  # that one waits for a release that can read it
            self._finish(position, chunks)

    def _note_skipped(self, seq: int, reason: str) -> None:
        self._skipped += 1
        if self._skipped <= 10 or self._skipped.bit_count() == 1:
            where = f"message {seq} of the stream {self._stream}"
            log.warning("skipped %s (%d so far): %s", where, self._skipped, printable(reason, 300))
