"""The bytes of objects that this process fetched last, in memory.

Opening a file takes several small reads at its two ends, and a stream reads each batch twice. So
whole *pages* are fetched, and kept.
"""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress

from collector.formats.base import ReadAt
from collector.limits import KIB, MIB

PAGE_BYTES = 64 * KIB
CACHE_BYTES = 64 * MIB

# A reader that has gone this far through an object with no jump is fetched this much in advance.
_AHEAD_PAGES = 4 * MIB // PAGE_BYTES
_WATCHED_OBJECTS = 256


class RangeCache:
    """For objects that never change. It has no lock, which a fork might find taken.

    Each step on its two dicts is atomic, and a race between threads costs only another fetch.
    """

    def __init__(self, limit: int = CACHE_BYTES) -> None:
        self._most_pages = limit // PAGE_BYTES
        self._pages: OrderedDict[tuple[Hashable, int], bytes] = OrderedDict()  # oldest use first
        self._runs: dict[Hashable, range] = {}  # the pages of each object's latest fetches in a row

    def read(self, key: Hashable, fetch: ReadAt, offset: int, size: int) -> bytes:
        """What `fetch` would give, with one call of it at most. `key` stands for the object."""
        wanted = range(offset // PAGE_BYTES, -(-(offset + size) // PAGE_BYTES))
        found = {n: page for n in wanted if (page := self._pages.pop((key, n), None))}
        if missing := [n for n in wanted if n not in found]:
            pages = self._to_fetch(key, range(missing[0], missing[-1] + 1))
            data = fetch(pages.start * PAGE_BYTES, len(pages) * PAGE_BYTES)
            for n, at in enumerate(range(0, len(data), PAGE_BYTES), pages.start):
                found[n] = data[at : at + PAGE_BYTES]
        for n, page in found.items():
            self._pages[key, n] = page
        with suppress(KeyError):
            while len(self._pages) > self._most_pages:
                self._pages.popitem(last=False)
        start = offset % PAGE_BYTES
        return b"".join(found.get(n, b"") for n in wanted)[start : start + size]

    def _to_fetch(self, key: Hashable, needed: range) -> range:
        run = self._runs.get(key, range(0))
        if run.stop != needed.start:
            run = range(needed.start, needed.start)
        stop = needed.stop + (_AHEAD_PAGES if len(run) >= _AHEAD_PAGES else 0)
        if len(self._runs) >= _WATCHED_OBJECTS:
            self._runs.clear()
        self._runs[key] = range(run.start, stop)
        return range(needed.start, stop)
