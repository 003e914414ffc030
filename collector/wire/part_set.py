"""A set of parts, each named by its writer and its `seq`.

Packed, it is one row for each run of numbers: the writer's 16 bytes, then the first and the last
number as little-endian i64.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from collector.errors import BadMessage
from collector.trajectory.ranges import Ranges
from collector.wire.block_header import WRITER_BYTES

Run: TypeAlias = tuple[bytes, int, int]  # a writer, and the first and the last `seq`

_ROW = struct.Struct(f"<{WRITER_BYTES}sqq")
RUN_BYTES = _ROW.size


class PartSet:
    """Its size follows the number of runs, not of parts."""

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self.by_writer: dict[bytes, Ranges] = {}  # none is empty; the last was added to last
        self.add(runs)

    def __bool__(self) -> bool:
        return bool(self.by_writer)

    def __iter__(self) -> Iterator[Run]:
        return ((writer, *run) for writer, own in self.by_writer.items() for run in own.runs())

    def add(self, runs: Iterable[Run]) -> None:
        by_writer = self.by_writer
        for writer, first, last in runs:
            own = by_writer.pop(writer) if writer in by_writer else Ranges()
            own.add(first, last)
            by_writer[writer] = own

    def discard(self, runs: Iterable[Run]) -> None:
        for writer, first, last in runs:
            if own := self.by_writer.get(writer):
                own.discard(first, last)
                if not own.run_count:
                    del self.by_writer[writer]

    def has(self, writer: bytes, seq: int) -> bool:
        return seq in self.by_writer.get(writer, ())

    def places_missing(self, writer: bytes, seqs: Sequence[int]) -> list[range]:
        """Where, among a writer's rising numbers, those stand that are not in the set."""
        own = self.by_writer.get(writer)
        return own.places_missing(seqs) if own else [range(len(seqs))]

    def newest(self, count: int) -> list[Run]:
        """Up to `count` runs: those of the writers that were added to last, their highest first."""
        return list(self)[: -count - 1 : -1]


def pack_runs(runs: Iterable[Run]) -> bytes:
    return b"".join([_ROW.pack(*run) for run in runs])


def parse_runs(data: bytes) -> list[Run]:
    """Raises `BadMessage`."""
    runs = [] if len(data) % RUN_BYTES else list(_ROW.iter_unpack(data))
    if len(runs) * RUN_BYTES != len(data) or not all(0 < a <= b for _, a, b in runs):
        raise BadMessage("a set of parts is not made of runs")
    return runs
