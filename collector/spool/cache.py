"""Records that stay in memory, so that a sink need not read them from the disk."""

from collections import OrderedDict

from collector.limits import KIB
from collector.spool.entry import Entry
from collector.wire.record import WireRecord

# The memory that a parsed record takes beyond its bytes, and that each further part adds.
RECORD_OVERHEAD, PART_OVERHEAD = 2 * KIB, 256


class RecordCache:
    """The records that were added last, up to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._records: OrderedDict[Entry, WireRecord] = OrderedDict()
        self._free = limit
        self.get = self._records.get

    def add(self, entry: Entry, record: WireRecord) -> None:
        self.discard(entry)
        self._records[entry] = record
        self._free -= _memory_of(entry)
        while self._free < 0:
            self._free += _memory_of(self._records.popitem(last=False)[0])

    def discard(self, entry: Entry) -> None:
        if self._records.pop(entry, None):
            self._free += _memory_of(entry)


def _memory_of(entry: Entry) -> int:
    return entry.size + RECORD_OVERHEAD + PART_OVERHEAD * (entry.count - 1)
