"""Chunks: a message of any size in pieces that fit a broker. `proto/nats.md` is the specification.

    0  "RLCH"  version u16  zero u16  |  8  xxh3-64 of all that follows  |  16  message id
    32  message size u32, offset u32  |  40  the data

Two messages share an id only if they are the same bytes. So the chunks of several attempts to send
one message add up, however each attempt cut it, and the first gapless cover completes it.
"""

import struct
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from collector.errors import BadMessage
from collector.limits import MAX_RECORD_BYTES, MIB
from collector.storage.envelope import Envelope
from collector.storage.filesystem import Buffer

VERSION = 1
ENVELOPE = Envelope(b"RLCH")
MAX_MESSAGE_BYTES = MAX_RECORD_BYTES + 2 * MIB
MAX_PIECES = 1 << 20  # of all unfinished messages: more than the largest one in chunks of 1 KiB

_PLACE = struct.Struct("<16sII")
PREFIX_BYTES = ENVELOPE.size + _PLACE.size

Tag = TypeVar("Tag")


class Chunk(NamedTuple):
    id: bytes
    size: int  # of the whole message
    offset: int
    data: memoryview


def cut(message_id: bytes, message: Buffer, offset: int, length: int) -> bytes:
    """The chunk that carries up to `length` bytes of a message, from `offset` on."""
    data = memoryview(message)[offset : offset + length]
    place = _PLACE.pack(message_id, len(message), offset)
    return b"".join((ENVELOPE.prefix(VERSION, place, data), place, data))


def parse_chunk(payload: Buffer) -> Chunk:
    """Raises `BadMessage`."""
    view = memoryview(payload)
    version, is_intact = ENVELOPE.check(view)
    if version is None:
        raise BadMessage("a chunk does not start with RLCH")
    if version > VERSION:
        reason = f"a chunk has format version {version}, and this release reads up to {VERSION}"
        raise BadMessage(reason, "version")
    if not (version and is_intact) or len(view) < PREFIX_BYTES:
        raise BadMessage("a chunk does not match its checksum", "corrupt")
    message_id, size, offset = _PLACE.unpack_from(view, ENVELOPE.size)
    data = view[PREFIX_BYTES:]
    if size > MAX_MESSAGE_BYTES:
        raise BadMessage(f"a message of {size} bytes is over {MAX_MESSAGE_BYTES}", "too_large")
    if offset + len(data) > size:
        raise BadMessage(f"a chunk ends at byte {offset + len(data)} of {size}")
    return Chunk(message_id, size, offset, data)


@dataclass(slots=True)
class Message(Generic[Tag]):
    """A gapless run of pieces from byte 0. The data of the first few may have been shed."""

    size: int
    have: int = 0
    pieces: list[tuple[Tag, int]] = field(default_factory=list)  # each with its first byte's offset
    kept: list[memoryview] = field(default_factory=list)  # the data of the last pieces

    @property
    def shed(self) -> int:
        """How many pieces lack their data."""
        return len(self.pieces) - len(self.kept)

    def restore(self, chunk: Chunk) -> None:
        """Give the last piece without data its chunk again."""
        self.kept.insert(0, chunk.data[self.pieces[self.shed - 1][1] - chunk.offset :])

    def join(self) -> Buffer:
        return self.kept[0] if len(self.kept) == 1 else b"".join(self.kept)


class Assembler(Generic[Tag]):
    """Puts interleaved messages together, holding `budget` bytes or one message at most.

    Past the budget, the messages that waited longest shed their data and keep their tags, with
    which a caller that can read a chunk twice restores them. Declared sizes allocate nothing.
    """

    def __init__(self, budget: int) -> None:
        self.held = 0  # bytes
        self._budget = budget
        self._pieces = 0
        self._open: OrderedDict[bytes, Message[Tag]] = OrderedDict()  # in the order they began
        self._holding: OrderedDict[bytes, int] = OrderedDict()  # bytes kept, the stalest first

    def __contains__(self, message_id: bytes) -> bool:
        return message_id in self._open

    @property
    def oldest(self) -> bytes | None:
        """The id of the unfinished message that began first."""
        return next(iter(self._open), None)

    def fits(self, chunk: Chunk) -> bool:
        """Whether it adds to its message. One that repeats bytes or follows a gap is of no use."""
        message = self._open.get(chunk.id)
        if message is None:
            return chunk.offset == 0 and (len(chunk.data) > 0 or chunk.size == 0)
        end = chunk.offset + len(chunk.data)
        return chunk.size == message.size and chunk.offset <= message.have < end

    def add(self, chunk: Chunk, tag: Tag) -> Message[Tag] | None:
        """The message that this chunk completes, if any. A chunk that does not fit is ignored."""
        if not self.fits(chunk):
            return None
        if len(chunk.data) == chunk.size and chunk.id not in self._open:
            return Message(chunk.size, chunk.size, [(tag, 0)], [chunk.data])
        message = self._open.setdefault(chunk.id, Message(chunk.size))
        message.pieces.append((tag, message.have))
        message.kept.append(chunk.data[message.have - chunk.offset :])
        message.have = chunk.offset + len(chunk.data)
        self._pieces += 1
        self.held += len(chunk.data)  # a view keeps all of its chunk alive
        self._holding[chunk.id] = self._holding.pop(chunk.id, 0) + len(chunk.data)
        if message.have == message.size:
            self.discard(chunk.id)
            return message
        self._keep_bounds()
        return None

    def discard(self, message_id: bytes) -> None:
        if (message := self._open.pop(message_id, None)) is not None:
            self._pieces -= len(message.pieces)
            self.held -= self._holding.pop(message_id, 0)

    def _keep_bounds(self) -> None:
        while self.held > (self._budget if len(self._holding) > 1 else MAX_MESSAGE_BYTES):
            message_id, size = self._holding.popitem(last=False)
            self._open[message_id].kept.clear()
            self.held -= size
        while self._pieces > MAX_PIECES:
            self.discard(next(iter(self._open)))
