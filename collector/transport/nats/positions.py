"""What each name has acknowledged, kept on the broker in a small stream beside the records.

JetStream's durable consumers redeliver by a timer, which cannot both let a learner hold thousands
of trajectories for an hour and return a dead one's at once. They also acknowledge chunk by chunk,
and divide by subject only once. So a feed reads with throwaway consumers, and stores a position:

    0  "RLPO"  version u16  zero u16  |  8  xxh3-64 of all that follows  |  16  stream identity u64
    24  pairs of u64: the spans [first, end) of stream sequence numbers that are done

A position is a fact about one partition, or about all. Facts only add up, so a name may change its
number of workers, and a position that is stale or lost causes repeats and nothing worse.
"""

import asyncio
import base64
import json
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from xxhash import xxh3_64_intdigest

from collector.errors import DamagedData, NewerFormat, Unavailable
from collector.limits import MIB
from collector.transport.nats.connection import RETRY_SECONDS, Connection, log
from collector.transport.nats.stream import NO_MESSAGE, Stream, checked, code_of, create
from collector.transport.nats.subjects import position_subject
from collector.wire.record import LEAD

VERSION = 1
ALL = "all"  # in place of a partition's number
MAX_SPANS = 16_384

_MAGIC = b"RLPO"
_PREFIX_BYTES = LEAD.size + 8
LEADERLESS_TRIES = 8  # a cluster lists a new stream a moment before that has a leader
_STORE_SIZES = [64 * MIB >> halved for halved in range(11)]


class Spans:
    """A set of sequence numbers, as sorted half-open spans."""

    def __init__(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        self._edges: list[int] = []
        for first, end in spans:
            self.add(first, end)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __contains__(self, seq: int) -> bool:
        return bisect_right(self._edges, seq) % 2 == 1

    def add(self, first: int, end: int) -> None:
        if first < end:
            low, high = bisect_left(self._edges, first), bisect_right(self._edges, end)
            self._edges[low:high] = [first][low % 2 :] + [end][high % 2 :]
            if len(self._edges) > 4 * MAX_SPANS:
                self._edges = [edge for span in self.longest(MAX_SPANS) for edge in span]

    def next_gap(self, seq: int = 1) -> int:
        """The first number from `seq` on that is not in the set."""
        index = bisect_right(self._edges, seq)
        return self._edges[index] if index % 2 else seq

    def longest(self, count: int) -> list[tuple[int, int]]:
        return sorted(sorted(self, key=lambda span: span[0] - span[1])[:count])


def pack_position(identity: int, done: Spans, limit: int) -> bytes:
    """At most `limit` bytes. The shortest spans are left out if need be, and so come again."""
    spans = done.longest(min(MAX_SPANS, (limit - _PREFIX_BYTES) // 16))
    body = struct.pack(f"<{1 + 2 * len(spans)}Q", identity, *(n for span in spans for n in span))
    return LEAD.pack(_MAGIC, VERSION, 0, xxh3_64_intdigest(body)) + body


def parse_position(data: bytes, what: str) -> tuple[int, Spans]:
    if len(data) < _PREFIX_BYTES or not data.startswith(_MAGIC):
        raise DamagedData(f"{what} is not a position")
    _, version, zero, checksum = LEAD.unpack_from(data)
    if (found := version | zero << 16) > VERSION:
        raise NewerFormat(what, found, VERSION)
    body = data[LEAD.size :]
    if not found or len(body) % 16 != 8 or xxh3_64_intdigest(body) != checksum:
        raise DamagedData(f"{what} does not match its checksum")
    return int.from_bytes(body[:8], "little"), Spans(struct.iter_unpack("<QQ", body[8:]))


async def stored_message(connection: Connection, stream: str, **which: object) -> bytes | None:
    answer = await connection.api(f"STREAM.MSG.GET.{stream}", which)
    if code_of(answer) == NO_MESSAGE:
        return None
    message = checked(answer, f"read from the stream {stream}")["message"]
    return base64.b64decode(message.get("data", ""))


class Positions:
    """The positions on one stream. A `name` here is already a token."""

    def __init__(self, connection: Connection, stream: Stream) -> None:
        self._connection = connection
        self._stream = stream
        self._store = f"{stream.name}-positions"

    async def ensure(self) -> None:
        if "error" not in await self._connection.api(f"STREAM.INFO.{self._store}"):
            return
        config = {
            "name": self._store,
            "subjects": [position_subject(self._stream.name, "*", "*")],
            "storage": "file",
            "discard": "new",
            "max_msgs_per_subject": 1,
            "num_replicas": self._stream.config["num_replicas"],
        }
        await create(self._connection, config, _STORE_SIZES)

    async def load(self, name: str = "*") -> dict[tuple[str, str], Spans]:
        """What is done, by name and partition."""
        wanted = {"subjects_filter": position_subject(self._stream.name, name, "*")}
        answer = await self._connection.api(f"STREAM.INFO.{self._store}", wanted)
        subjects = checked(answer, f"describe the stream {self._store}")["state"].get("subjects")
        found = {}
        for subject in subjects or ():
            *_, owner, partition = subject.split(".")
            if (done := await self._load(subject)) is not None:
                found[owner, partition] = done
        return found

    async def _load(self, subject: str) -> Spans | None:
        data = await stored_message(self._connection, self._store, last_by_subj=subject)
        if data is None:
            return None
        try:
            identity, done = parse_position(data, subject)
        except DamagedData as error:
            log.warning("%s: what it covered comes again", error)
            return Spans()
        if identity != self._stream.identity:
            return None
        # A broker that lost its newest messages gives their numbers to others.
        return Spans((first, min(end, self._stream.last_seq + 1)) for first, end in done)

    async def save(self, name: str, partition: str, done: Spans) -> None:
        subject = position_subject(self._stream.name, name, partition)
        data = pack_position(self._stream.identity, done, self._connection.max_payload)
        for _ in range(LEADERLESS_TRIES):
            if reply := await self._connection.request(subject, data):
                checked(json.loads(reply.data), "store a feed's position")
                return
            await asyncio.sleep(RETRY_SECONDS)
        raise Unavailable(f"the stream {self._store} has no leader")

    async def reclaim(self) -> int:
        """Purge each partition up to the first message that some name still needs. The count."""
        await self.ensure()
        found, purged = await self.load(), 0
        names = {name for name, _ in found}
        for index, subject in enumerate(self._stream.subjects if names else ()):
            needed = min(
                Spans([*found.get((name, ALL), ()), *found.get((name, str(index)), ())]).next_gap()
                for name in names
            )
            if needed > 1:  # the server reads 1 as "no limit"
                call = f"STREAM.PURGE.{self._stream.name}"
                answer = await self._connection.api(call, {"filter": subject, "seq": needed})
                purged += checked(answer, f"purge the stream {self._stream.name}")["purged"]
        return purged
