"""What each name has acknowledged, kept on the broker in a small stream beside the records.

JetStream's durable consumers redeliver by a timer, which cannot both let a learner hold thousands
of trajectories for an hour and return a dead one's at once. They also acknowledge chunk by chunk,
and divide by subject only once. So a feed reads with temporary consumers, and stores a position:

    0  "RLPO"  version u16  zero u16  |  8  xxh3-64 of all that follows  |  16  stream identity u64
    24  pairs of u64: the spans [first, end) of stream sequence numbers that are done

That is version 1. A position that knows of blocks which are done in part is version 2:

    24  the number of spans u32  |  28  the spans  |  then for each such block: the sequence number
    of the message that completed it u64, a size u32, and that many bytes with a bit for each part

A position is a fact about one partition, or about all. Facts only add up, so a name may change its
number of workers, and a position that is stale or lost causes repeats and nothing worse.

A broker that lost its newest messages gives their numbers to others. So a header says when the
newest message that the feed had read was stored, and the position covers none that is newer.
"""

import asyncio
import json
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from collector.errors import DamagedData, NewerFormat, Unavailable
from collector.storage.envelope import Envelope
from collector.trajectory.ranges import Ranges
from collector.transport.nats.connection import HEADER_BYTES, RETRY_SECONDS, Connection, log
from collector.transport.nats.consumer import StoredMessage, end_of_known, stored_message
from collector.transport.nats.creation import ensure_positions_stream
from collector.transport.nats.stream import NO_SPACE, Stream, checked, code_of
from collector.transport.nats.subjects import ALL, COMMITS, position_subject, positions_stream

VERSION = 2
MAX_SPANS = 16_384
MAX_BLOCKS = 4096  # that are done in part

_ENVELOPE = Envelope(b"RLPO")
_PREFIX_BYTES = _ENVELOPE.size + 8
_SPANS_ONLY_VERSION = 1  # written where it is enough, since release 0.1.0 reads no other
_MOST_BYTES = _PREFIX_BYTES + 16 * MAX_SPANS
_COUNT, _BLOCK = struct.Struct("<I"), struct.Struct("<QI")
_LEADERLESS_TRIES = 8  # a cluster lists a new stream a moment before that has a leader
_NEWEST = "Collector-Newest"


def ranges_of(spans: Iterable[tuple[int, int]]) -> Ranges:
    """The numbers in the spans. A span leaves out its end, while a run of `Ranges` includes it."""
    return Ranges((max(first, 1), end - 1) for first, end in spans if max(first, 1) < end)


class StoredPosition(NamedTuple):
    identity: int
    done: Ranges
    parts_done: dict[int, int]


def pack_position(
    identity: int, done: Ranges, limit: int, parts_done: Mapping[int, int] | None = None
) -> bytes:
    """At most `limit` bytes. Blocks, then the shortest spans, are left out, and so come again."""
    room = min(limit, _MOST_BYTES) - _PREFIX_BYTES
    runs = done.longest_runs(room // 16)
    edges = [edge for first, last in runs for edge in (first, last + 1)]
    body = struct.pack(f"<{len(edges)}Q", *edges)
    unfinished = {seq: bits for seq, bits in (parts_done or {}).items() if seq not in done}
    if blocks := _pack_blocks(unfinished, room - len(body) - _COUNT.size):
        body = _COUNT.pack(len(runs)) + body + blocks
    body = identity.to_bytes(8, "little") + body
    return _ENVELOPE.prefix(VERSION if blocks else _SPANS_ONLY_VERSION, body) + body


def _pack_blocks(parts_done: Mapping[int, int], room: int) -> bytes:
    packed = bytearray()
    for seq, bits in parts_done.items():
        size = (bits.bit_length() + 7) // 8
        if len(packed) + _BLOCK.size + size <= room:
            packed += _BLOCK.pack(seq, size) + bits.to_bytes(size, "little")
    return bytes(packed)


def parse_position(data: bytes, what: str) -> StoredPosition:
    version, is_intact = _ENVELOPE.check(memoryview(data))
    if version is None or len(data) < _PREFIX_BYTES:
        raise DamagedData(f"{what} is not a position")
    if version > VERSION:
        raise NewerFormat(what, version, VERSION)
    if not (version and is_intact):
        raise DamagedData(f"{what} does not match its checksum")
    identity = int.from_bytes(data[_ENVELOPE.size : _PREFIX_BYTES], "little")
    spans, blocks = data[_PREFIX_BYTES:], b""
    try:
        if version > _SPANS_ONLY_VERSION:
            end = _COUNT.size + 16 * _COUNT.unpack_from(spans)[0]
            spans, blocks = spans[_COUNT.size : end], spans[end:]
        done = ranges_of(struct.iter_unpack("<QQ", spans))
        return StoredPosition(identity, done, _parse_blocks(blocks))
    except struct.error:
        raise DamagedData(f"{what} is cut short") from None


def _parse_blocks(data: bytes) -> dict[int, int]:
    parts_done: dict[int, int] = {}
    start = 0
    while start < len(data) and len(parts_done) < MAX_BLOCKS:
        seq, size = _BLOCK.unpack_from(data, start)
        (bits,) = struct.unpack_from(f"{size}s", data, start + _BLOCK.size)
        parts_done[seq] = int.from_bytes(bits, "little")
        start += _BLOCK.size + size
    return parts_done


@dataclass(eq=False)
class Position:
    """What is done in one partition, or in all of them."""

    partition: str
    done: Ranges = field(default_factory=Ranges)
    newest_ns: int = 0  # no message that it speaks of was stored later, by the broker's clock
    # For a block that is done in part, by its last message: a bit for each part that is done.
    parts_done: dict[int, int] = field(default_factory=dict)

    def mark_done(self, first: int, end: int) -> None:
        """Add a span. Past a limit the shortest are forgotten, and so come again."""
        if first < end:
            self.done.add(first, end - 1)
            if self.done.run_count > 2 * MAX_SPANS:
                self.done.keep_longest(MAX_SPANS)

    def mark_parts_done(self, seq: int, bits: int) -> None:
        """Past a limit the block that was noted first is forgotten, and so comes again whole."""
        self.parts_done[seq] = self.parts_done.get(seq, 0) | bits
        if len(self.parts_done) > MAX_BLOCKS:
            del self.parts_done[next(iter(self.parts_done))]

    def take_over_parts(self, others: Iterable["Position"]) -> None:
        for other in others:
            for seq, bits in other.parts_done.items():
                self.mark_parts_done(seq, bits)

    async def verified(self, connection: Connection, stream: Stream, cursor: int = 1) -> "Position":
        """Itself, if its numbers and those below `cursor` still mean the same messages.

        Otherwise a new position, which ends where they stop doing so.
        """
        end = max(self.done.highest + 1, max(self.parts_done, default=0) + 1, cursor)
        valid = await end_of_known(connection, stream, self.partition, end, self.newest_ns)
        if valid == end:
            return self
        done = ranges_of((first, min(last + 1, valid)) for first, last in self.done.runs())
        parts_done = {seq: bits for seq, bits in self.parts_done.items() if seq < valid}
        return Position(self.partition, done, self.newest_ns, parts_done)


class Positions:
    """The positions on one stream. A `name` here is already a token."""

    def __init__(self, connection: Connection, stream: Stream) -> None:
        self._connection = connection
        self._stream = stream
        self._store = positions_stream(stream.name)

    async def subjects(self, name: str) -> list[str]:
        """Those on which a name has stored something."""
        wanted = {"subjects_filter": position_subject(self._stream.name, name, "*")}
        answer = await self._connection.api(f"STREAM.INFO.{self._store}", wanted)
        state = checked(answer, f"describe the stream {self._store}")["state"]
        return list(state.get("subjects") or ())

    async def load(
        self, name: str = "*", *, verify: bool = True
    ) -> dict[tuple[str, str], Position]:
        """By name and partition. Only a verified position may decide what is read or purged."""
        found = {}
        for subject in await self.subjects(name):
            *_, owner, partition = subject.split(".")
            if partition.startswith(COMMITS):
                continue
            if (position := await self._load(subject, partition)) is not None:
                if verify:
                    position = await position.verified(self._connection, self._stream)
                found[owner, partition] = position
        return found

    async def _load(self, subject: str, partition: str) -> Position | None:
        message = await stored_message(self._connection, self._store, last_by_subj=subject)
        if message is None:
            return Position(partition)  # it was listed a moment ago, so the name still counts
        try:
            identity, done, parts_done = parse_position(message.data, subject)
        except DamagedData as error:
            log.warning("%s: what it covered comes again", error)
            return Position(partition)
        # The identity of a stream that was not restored is unknown. The times guard it alone.
        if identity != self._stream.identity and not self._stream.unrestored:
            return None
        newest = re.search(rb"\n%b: *(\d{1,19})\r" % _NEWEST.encode(), message.headers)
        return Position(
            partition, done, int(newest[1]) if newest else message.stored_ns, parts_done
        )

    async def save(self, name: str, position: Position) -> bool:
        """False if the broker is out of space."""
        subject = position_subject(self._stream.name, name, position.partition)
        limit = self._connection.max_payload - HEADER_BYTES
        data = pack_position(self._stream.identity, position.done, limit, position.parts_done)
        return await self.store(subject, data, {_NEWEST: str(position.newest_ns)})

    async def store(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> bool:
        """False if the broker is out of space."""
        for _ in range(_LEADERLESS_TRIES):
            if reply := await self._connection.request(subject, data, headers=headers):
                if code_of(answer := json.loads(reply.data)) in NO_SPACE:
                    return False
                checked(answer, "store a feed's position")
                return True
            await asyncio.sleep(RETRY_SECONDS)
        raise Unavailable(f"the stream {self._store} has no leader")

    async def reclaim(self) -> int:
        """Purge each partition up to the first message that some name still needs. The count."""
        await ensure_positions_stream(self._connection, self._stream)
        found, purged = await self.load(), 0
        names = {name for name, _ in found}
        for index, subject in enumerate(self._stream.subjects if names else ()):
            needed = min(position_in(found, name, str(index)).done.next_gap() for name in names)
            if needed > max(self._stream.first_seq, 1):  # the server reads 1 as "no limit"
                call = f"STREAM.PURGE.{self._stream.name}"
                answer = await self._connection.api(call, {"filter": subject, "seq": needed})
                purged += checked(answer, f"purge the stream {self._stream.name}")["purged"]
        return purged


def position_in(found: Mapping[tuple[str, str], Position], name: str, partition: str) -> Position:
    """All that a name has done in one partition, alone or with other workers."""
    known = [found[name, key] for key in (partition, ALL) if (name, key) in found]
    done = Ranges(run for position in known for run in position.done.runs())
    merged = Position(partition, done, max((position.newest_ns for position in known), default=0))
    merged.take_over_parts(known)
    return merged


def names_that_need(found: Mapping[tuple[str, str], Position], message: StoredMessage) -> list[str]:
    names = sorted({name for name, _ in found})
    return [n for n in names if message.seq not in position_in(found, n, message.partition).done]
