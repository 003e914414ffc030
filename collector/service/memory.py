"""Bounds the memory of incoming records, from when credit is given until they are synced.

1. Each link has a window, the bytes that it may have on their way without asking. It starts small,
   and doubles whenever the sender runs into it. All windows together stay within one pool.
2. A record that is larger than its link's window is announced, and borrows from a second pool. One
   that is larger than that whole pool goes alone. Small records never wait for this pool.
3. Credit cannot be taken back. So when the first pool is short, links that do not use their windows
   are reset, and their senders begin again with small ones.

Senders of release 0.1.0 announce nothing, and any credit admits one record of any size from them.
They get a window by the number of busy links, outside both pools.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from collector.limits import KIB, MIB
from collector.transport.receiver import Link

WINDOW_POOL_BYTES = LOAN_POOL_BYTES = 48 * MIB
LEAST_WINDOW_BYTES = 16 * KIB  # every link has this much, on top of the pool
_MOST_WINDOW_BYTES = 16 * MIB
_LEAST_OLD_WINDOW_BYTES = 64 * KIB
_LATELY_SECONDS = 2.0
_LOAN_SECONDS = 10.0  # of silence, after which a borrower counts as dead and holds nobody up


@dataclass(slots=True)
class _Window:
    size: int
    filled: float = float("-inf")  # when its sender last ran into it


@dataclass(slots=True)
class Loans:
    lent: int = 0  # bytes beyond the borrowers' windows
    expected: int = 0  # bytes of the borrowers' records that have yet to arrive

    def has_room_for(self, size: int) -> bool:
        return not self.lent or self.lent + size <= LOAN_POOL_BYTES


def _is_expected(link: Link) -> bool:
    """Whether its announced record has credit, and so is probably crossing the network."""
    return bool(link.next_size) and not link.is_blocked


def _on_its_way(link: Link) -> int:
    return max(link.credit, link.received_bytes) - link.freed_bytes


def _now() -> float:
    return asyncio.get_running_loop().time()


class IncomingMemory:
    """Shares the two pools among the links, by the rules above."""

    def __init__(self, reset: Callable[[Link], None]) -> None:
        self._reset = reset
        self._windows: dict[Link, _Window] = {}
        self._free = WINDOW_POOL_BYTES
        self._borrowers: dict[Link, None] = {}
        self._lately: set[Link] = set()  # the links that have sent since `_lately_since`
        self._lately_since = self._reclaimed = float("-inf")
        self._busy_before = 0

    def note_busy(self, link: Link) -> None:
        self._lately.add(link)

    def forget(self, link: Link) -> None:
        self._lately.discard(link)
        self._borrowers.pop(link, None)
        if window := self._windows.pop(link, None):
            self._resize(window, LEAST_WINDOW_BYTES)

    def window(self, link: Link, *, may_grow: bool) -> int:
        """Bring an announcing link's window up to date, and return its size."""
        if (window := self._windows.get(link)) is None:
            window = self._windows[link] = _Window(LEAST_WINDOW_BYTES)
        share = min(_MOST_WINDOW_BYTES, WINDOW_POOL_BYTES // self._busy_links())
        size = min(window.size, share)
        if may_grow and link.is_blocked and link.next_size <= share:
            window.filled = _now()
            size = min(max(2 * size, link.next_size), share)
            if size - window.size > self._free:
                self._reclaim()
            size = min(size, window.size + self._free)
        # It shrinks only as fast as its credit is used up.
        self._resize(window, max(size, min(window.size, _on_its_way(link)), LEAST_WINDOW_BYTES))
        return window.size

    def old_window(self, links: int) -> int:
        """For a link that announces nothing. Idle ones keep their credit, so a crowd gets less."""
        share = (WINDOW_POOL_BYTES + LOAN_POOL_BYTES) // max(self._busy_links(), links // 8)
        return max(_LEAST_OLD_WINDOW_BYTES, min(_MOST_WINDOW_BYTES, share))

    def lend(self, link: Link, loans: Loans) -> None:
        """Give a link the credit for the record that it has announced, and add that to `loans`."""
        loans.lent += link.next_size
        loans.expected += link.next_size
        link.grant(link.received_bytes + link.next_size, link.received + 1)
        self._borrowers[link] = None

    def loans(self) -> Loans:
        loans, alive_since = Loans(), _now() - _LOAN_SECONDS
        for link in list(self._borrowers):
            lent = max(0, _on_its_way(link) - self._windows[link].size)
            if not (lent or _is_expected(link)):
                del self._borrowers[link]
            elif link.heard > alive_since:
                loans.lent += lent
                loans.expected += link.next_size * _is_expected(link)
        return loans

    def _resize(self, window: _Window, size: int) -> None:
        self._free -= size - window.size
        window.size = size

    def _busy_links(self) -> int:
        if (now := _now()) - self._lately_since > _LATELY_SECONDS:
            self._lately_since, self._busy_before = now, len(self._lately)
            self._lately.clear()
        return max(self._busy_before, len(self._lately), 1)

    def _reclaim(self) -> None:
        if (now := _now()) - self._reclaimed < _LATELY_SECONDS / 4:
            return  # it walks every link
        self._reclaimed = now
        for link, window in self._windows.items():
            unused = window.size > LEAST_WINDOW_BYTES and now - window.filled > _LATELY_SECONDS
            if unused and not _is_expected(link) and link.freed == link.received:
                self._resize(window, LEAST_WINDOW_BYTES)
                if not link.is_blocked and _on_its_way(link) > window.size:
                    self._reset(link)
