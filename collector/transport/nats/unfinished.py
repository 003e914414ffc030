"""The chunks that a feed has read, until the record that they belong to is acknowledged.

A sink may send a record several times, and only one attempt need be whole. So a chunk that adds
nothing now may be needed by the next process, if an earlier attempt is purged meanwhile. Such a
chunk stays with its record, and is done only when the record is.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import WeakValueDictionary

from collector.wire.chunks import MAX_PIECES, Assembler, Chunk, Message

MAX_RECORDS = 4096  # begun and not whole; each collector sends one at a time, and may abandon it

# A message's sequence number is `end - 1`. Its span starts after the reader's previous message, so
# that the spans of neighbours touch, whatever other partitions and purges left between them.
Span: TypeAlias = tuple[int, int]


@dataclass(eq=False, slots=True, weakref_slot=True)
class RecordChunks:
    """Where in the stream the chunks of one record lie."""

    spans: list[Span] = field(default_factory=list)
    done: bool = False


class Unfinished:
    """Joins chunks into records, and remembers where in the stream each record's chunks lie."""

    def __init__(self, budget: int) -> None:
        self._assembler: Assembler[Span] = Assembler(budget)
        self._begun: OrderedDict[bytes, RecordChunks] = OrderedDict()
        self._span_count = 0  # in `_begun`
        # Weak, so that a reader that drops a ticket without an ack leaves nothing here.
        self._held: WeakValueDictionary[bytes, RecordChunks] = WeakValueDictionary()
        self._forgot_some = False

    def is_useless(self, chunk: Chunk) -> bool:
        """Whether it is certain that the start of its record was purged, or is done."""
        known = chunk.id in self._begun or self._held_chunks(chunk) is not None
        return not (known or self._forgot_some or self._assembler.fits(chunk))

    def add(self, chunk: Chunk, span: Span) -> tuple[Message[Span], RecordChunks] | None:
        """The record that this chunk completes, if any."""
        if len(chunk.data) == chunk.size and chunk.id not in self._begun:  # nearly always
            whole = self._assembler.add(chunk, span)
            return None if whole is None else (whole, RecordChunks([span]))
        self._make_room()
        if chunk.id not in self._begun and not self._assembler.fits(chunk):
            if (held := self._held_chunks(chunk)) is not None:
                held.spans.append(span)
            return None
        chunks = self._begun.setdefault(chunk.id, RecordChunks())
        chunks.spans.append(span)
        self._span_count += 1
        if (whole := self._assembler.add(chunk, span)) is None:
            return None
        self._span_count -= len(chunks.spans)
        self._held[chunk.id] = self._begun.pop(chunk.id)
        return whole, chunks

    def _held_chunks(self, chunk: Chunk) -> RecordChunks | None:
        chunks = self._held.get(chunk.id)
        return None if chunks is None or chunks.done else chunks

    def _make_room(self) -> None:
        """Forget the oldest records, before the assembler would. They are never counted as done."""
        while len(self._begun) > MAX_RECORDS or self._span_count >= MAX_PIECES:
            record_id, chunks = self._begun.popitem(last=False)
            self._assembler.discard(record_id)
            self._span_count -= len(chunks.spans)
            self._forgot_some = True
