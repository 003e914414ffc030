"""What a checkpointed feed has committed, kept on the broker beside its positions.

    0  "RLCO"  version u16  zero u16  |  8  xxh3-64 of all that follows  |  16  stream identity u64
    24  the commit's number u64  |  32  runs of parts, as `wire/part_set.py` packs them

A position names messages, so it can cover only what this process has read. A resumed feed also
commits parts that it has not read again yet. So each worker keeps its latest runs here.
"""

import struct
from typing import NamedTuple

from collector.errors import BadMessage, DamagedData, NewerFormat
from collector.storage.envelope import Envelope
from collector.transport.nats.connection import HEADER_BYTES, Connection
from collector.transport.nats.consumer import stored_message
from collector.transport.nats.positions import Positions
from collector.transport.nats.stream import Stream
from collector.transport.nats.subjects import COMMITS, position_subject, positions_stream
from collector.wire.news import MAX_COMMIT_RUNS
from collector.wire.part_set import RUN_BYTES, PartSet, Run, pack_runs, parse_runs

VERSION = 1
MAX_RUNS = 2 * MAX_COMMIT_RUNS

_ENVELOPE = Envelope(b"RLCO")
_HEAD = struct.Struct("<QQ")


class StoredCommit(NamedTuple):
    identity: int
    number: int
    runs: list[Run]  # the oldest first


def pack_commit(commit: StoredCommit) -> bytes:
    body = _HEAD.pack(commit.identity, commit.number) + pack_runs(commit.runs)
    return _ENVELOPE.prefix(VERSION, body) + body


def parse_commit(data: bytes, what: str) -> StoredCommit:
    version, is_intact = _ENVELOPE.check(memoryview(data))
    if version is not None and version > VERSION:
        raise NewerFormat(what, version, VERSION)
    try:
        if not (version and is_intact):
            raise BadMessage("it does not match its checksum")
        identity, number = _HEAD.unpack_from(data, _ENVELOPE.size)
        return StoredCommit(identity, number, parse_runs(data[_ENVELOPE.size + _HEAD.size :]))
    except (BadMessage, struct.error) as error:
        raise DamagedData(f"{what} is not a feed's commit: {error}") from None


class CommitStore:
    """One worker's commits, across connections. `name` is already a token."""

    def __init__(self, name: str, worker: int, workers: int) -> None:
        self.number = 0
        self.parts = PartSet()
        self._name, self._own = name, f"{COMMITS}{worker}-of-{workers}"

    async def load(self, connection: Connection, stream: Stream) -> None:
        """The runs of the name's other workers count too, since their number may have changed."""
        store = positions_stream(stream.name)
        subjects = await Positions(connection, stream).subjects(self._name)
        for subject in sorted(subjects, key=lambda each: each.endswith(f".{self._own}")):
            if not (last := subject.rpartition(".")[2]).startswith(COMMITS):
                continue
            if message := await stored_message(connection, store, last_by_subj=subject):
                identity, number, runs = parse_commit(message.data, subject)
                if identity == stream.identity or stream.unrestored:
                    self.parts.add(runs)
                    self.number = max(self.number, number if last == self._own else 0)

    async def save(
        self, connection: Connection, stream: Stream, number: int, runs: list[Run]
    ) -> bool:
        """False if the broker is out of space."""
        self.parts.add(runs)
        self.number = max(self.number, number)
        room = (connection.max_payload - HEADER_BYTES - _ENVELOPE.size - _HEAD.size) // RUN_BYTES
        newest = self.parts.newest(min(room, MAX_RUNS))[::-1]
        self.parts = PartSet(newest)
        data = pack_commit(StoredCommit(stream.identity, self.number, newest))
        subject = position_subject(stream.name, self._name, self._own)
        return await Positions(connection, stream).store(subject, data)
