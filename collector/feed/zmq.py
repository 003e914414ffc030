"""A feed's inlet for `tcp://` and `ipc://`: it listens, and any number of collectors connect.

What waits here has left the ranking, so the window holds only about 100 ms of what the learner
takes. It starts at a few parts, and at most doubles with each window that is taken. The time in
which a learner waits for a window's refill does not count, or a distant sender would stay slow.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count, groupby, repeat
from operator import itemgetter

from collector.limits import MIB
from collector.trajectory.ranges import runs_of
from collector.transport.base import Arrival, Listener
from collector.transport.receiver import Link, Receiver
from collector.transport.sender import PROBE_SECONDS
from collector.wire.record import WireRecord

_WINDOW_SECONDS = 0.1
_LEAST_WINDOW = 4
_MOST_WINDOW = 8192
_WINDOW_BYTES = 64 * MIB  # shared by all links
_GONE_SECONDS = 3.5 * PROBE_SECONDS

_LinkTicket = tuple[Link, int, int]  # a part's link, its number there, and the bytes that it frees
_LINK, _NUMBER, _BYTES = map(itemgetter, range(3))


class ZmqInlet(Receiver):
    """Gives credit as the learner takes parts, and settles each part when the learner acks it."""

    def __init__(self, listener: Listener) -> None:
        super().__init__([listener])
        self._arrived: list[Arrival] = []
        self._pace = self._paced_at = 0.0  # parts taken in about the last _WINDOW_SECONDS
        self._awaits_refill = False

    @property
    def problem(self) -> str | None:
        since = self._loop.time() - _GONE_SECONDS
        heard = any(link.heard > since for link in list(self.links.values()))
        return None if heard else "no collector is connected"

    def open(self, deliver: Callable[[Sequence[Arrival]], None]) -> None:
        self._deliver = deliver
        self.listen()

    def update(
        self,
        taken: Sequence[_LinkTicket],
        acked: Sequence[_LinkTicket],
        refused: Sequence[tuple[_LinkTicket, str]],
    ) -> None:
        now = self._loop.time()
        self._pace *= math.exp((self._paced_at - now) / _WINDOW_SECONDS)
        self._pace, self._paced_at = self._pace + len(taken), now
        for link, tickets in groupby(taken, _LINK):
            sizes = list(map(_BYTES, tickets))
            link.freed += len(sizes)
            link.freed_bytes += sum(sizes)
            if link.freed >= link.slots:
                self._awaits_refill = all(it.freed >= it.received for it in self.links.values())
            self.owe_ack(link)
        for link, tickets in groupby(acked, _LINK):
            for run in runs_of(sorted(map(_NUMBER, tickets))):
                link.settle(run.start, run.stop - 1)
            self.owe_ack(link)
        for (link, number, _), reason in refused:
            link.refuse(number, number, "malformed", reason)
            self.owe_ack(link)

    def accept(self, link: Link, record: WireRecord) -> bool:
        if not self._arrived:
            self._loop.call_soon(self._hand_over)
        if self._awaits_refill:
            self._awaits_refill, self._paced_at = False, self._loop.time()
        # A block stays in memory until its last part is taken.
        sizes = [0] * (record.count - 1) + [len(record.data)]
        self._arrived.append((record, list(zip(repeat(link), count(link.received + 1), sizes))))
        return True

    def grant(self, link: Link) -> None:
        busy = max(1, sum(other.received > other.freed for other in self.links.values()))
        window = max(_LEAST_WINDOW, min(int(self._pace), _MOST_WINDOW) // busy)
        link.grant(link.freed_bytes + _WINDOW_BYTES // len(self.links), link.freed + window)

    def on_link_closed(self, link: Link, writer: bytes | None) -> None:
        pass

    def _hand_over(self) -> None:
        arrived, self._arrived = self._arrived, []
        self._deliver(arrived)
