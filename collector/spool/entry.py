"""What stays in memory of a spooled record, and of a segment."""

from array import array
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from collector.wire.record import WireRecord


def route_to(sink: str) -> int:
    """The route of an entry that is for one sink alone. The route 0 is for all."""
    return xxh3_64_intdigest(sink.encode()) or 1


class Segment:
    """One file of the log, with the entries in it that some lane still needs."""

    __slots__ = ("entries", "live_bytes", "live_parts", "number", "size", "written_round")

    def __init__(self, number: int, size: int = 0) -> None:
        self.number = number
        self.size = size
        self.entries: dict[Entry, None] = {}  # those that a lane still holds
        self.live_bytes = self.live_parts = 0
        self.written_round = 0  # the round of upkeep in which it last grew

    def add(self, entry: "Entry", offset: int) -> None:
        entry.segment, entry.offset = self, offset
        self.entries[entry] = None
        self.live_bytes += entry.size
        self.live_parts += entry.count

    def remove(self, entry: "Entry") -> None:
        del self.entries[entry]
        self.live_bytes -= entry.size
        self.live_parts -= entry.count


class Entry:
    """A reference to a record. Lanes queue and rank these, and never the payloads."""

    __slots__ = (
        "actor_id",
        "arrived",
        "cost",
        "count",
        "damaged",
        "holders",
        "offset",
        "recorded_by",
        "route",
        "segment",
        "seq",
        "seqs_with_gaps",
        "serial",
        "size",
        "writer",
    )
    segment: Segment
    offset: int

    def __init__(self, serial: int, record: WireRecord, arrived: float, route: int) -> None:
        self.serial = serial
        self.writer, self.seq, self.actor_id = record.writer, record.seq, record.actor_id
        self.recorded_by: str | None = None  # set if it is ranked as another actor's
        self.count = record.count  # its parts, of which the first has that `seq`
        seqs = record.header["seq"]
        self.seqs_with_gaps = array("q", seqs) if type(seqs) is list else None
        self.size = self.cost = len(record.data)  # `cost` is what counts against the limit
        self.arrived = arrived
        self.route = route
        self.damaged = False
        self.holders = 0  # the lanes that have not settled it

    @property
    def seqs(self) -> Sequence[int]:
        return self.seqs_with_gaps or range(self.seq, self.seq + self.count)
