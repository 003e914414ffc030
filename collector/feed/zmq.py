"""A feed's inlet for `tcp://` and `ipc://`: it listens, and any number of collectors connect.

What waits here has left the ranking, so the window holds only about 100 ms of what the learner
takes. It starts at a few parts, and at most doubles with each window that is taken. The time in
which a learner waits for a window's refill does not count, or a distant sender would stay slow.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count, groupby, repeat
from operator import itemgetter

from collector.feed.inlet import Arrival, CommitObserver
from collector.feed.pace import Pace
from collector.limits import MIB
from collector.trajectory.ranges import runs_of
from collector.transport.base import Listener
from collector.transport.receiver import Link, Receiver
from collector.transport.sender import PROBE_SECONDS
from collector.wire.news import FeedCommit, ReaderCounts, SinkNews
from collector.wire.record import WireRecord

_REPEAT_SECONDS = 0.5  # a commit may be large, so not every ack has it
_LEAST_WINDOW = 4
_MOST_WINDOW = 8192
_WINDOW_BYTES = 64 * MIB  # shared by all links
_LATE_SECONDS = 1.5 * PROBE_SECONDS
_GONE_SECONDS = 3.5 * PROBE_SECONDS

_LinkTicket = tuple[Link, int, int]  # a part's link, its number there, and the bytes that it frees
_LINK, _NUMBER, _BYTES = map(itemgetter, range(3))


class ZmqInlet(Receiver):
    """Gives credit as the learner takes parts, and settles each part when the learner acks it."""

    reader = "ZMQ"
    blockage = None

    def __init__(self, listener: Listener) -> None:
        super().__init__([listener])
        self._arrived: list[Arrival] = []
        self._pace = Pace()
        self._awaits_refill = False
        self.reader_counts: Callable[[], ReaderCounts] = ReaderCounts
        self.committer: CommitObserver | None = None
        self._commits: dict[bytes, FeedCommit] = {}  # that are not yet stored, by source
        self._commit_sent: dict[Link, float] = {}  # when

    @property
    def problem(self) -> str | None:
        return None if self._live_links() else "no collector is connected"

    @property
    def is_behind(self) -> bool:
        late = self._loop.time() - _LATE_SECONDS  # such a sender may just have been killed
        return any(it.news and (it.news.has_more or it.heard < late) for it in self._live_links())

    @property
    def full_store(self) -> str | None:
        is_full = any(link.news and link.news.full for link in self._live_links())
        return "a collector's spool" if is_full else None

    @property
    def unreadable(self) -> int:
        return 0  # a link refuses such a message, and its sender keeps it

    def message_of(self, ticket: _LinkTicket) -> int:
        return 0

    def source_of(self, ticket: _LinkTicket) -> bytes:
        return _source_of(ticket[0])

    def is_connected(self, source: bytes) -> bool:
        return source in map(_source_of, self._live_links())

    def commit(self, source: bytes, commit: FeedCommit) -> None:
        self._commits[source] = commit
        for link in self.links.values():
            if _source_of(link) == source:
                self._commit_sent.pop(link, None)
                self.owe_ack(link)

    def _live_links(self) -> list[Link]:
        since = self._loop.time() - _GONE_SECONDS
        return [link for link in list(self.links.values()) if link.heard > since]

    def open(self, deliver: Callable[[Sequence[Arrival]], None]) -> None:
        self._deliver = deliver
        self.listen()

    def update(
        self,
        taken: Sequence[_LinkTicket],
        acked: Sequence[_LinkTicket],
        refused: Sequence[tuple[_LinkTicket, str]],
    ) -> None:
        self._pace.add(len(taken), self._loop.time())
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
            self._awaits_refill = False
            self._pace.skip_to(self._loop.time())
        # A block stays in memory until its last part is taken.
        sizes = [0] * (record.count - 1) + [len(record.data)]
        self._arrived.append((record, list(zip(repeat(link), count(link.received + 1), sizes))))
        return True

    def on_news(self, link: Link, news: SinkNews) -> None:
        if self.committer:
            self.committer.on_source(news.source, news.commit)
            if (commit := self._commits.get(news.source)) and commit.id == news.stored:
                del self._commits[news.source]
                self.committer.on_stored(news.source, commit)

    def grant(self, link: Link) -> None:
        if link.news:
            self._add_terms(link)
        elif self.committer:
            self.committer.on_failure(
                "a sender stores no commits. It is a collector of release 0.1.0, which needs an "
                "upgrade, or an actor that publishes to the feed with no collector"
            )
            return
        busy = max(1, sum(other.received > other.freed for other in self.links.values()))
        window = max(_LEAST_WINDOW, min(int(self._pace.count), _MOST_WINDOW) // busy)
        link.grant(link.freed_bytes + _WINDOW_BYTES // len(self.links), link.freed + window)

    def _add_terms(self, link: Link) -> None:
        link.terms.pop("commit", None)
        link.terms["reader"] = self.reader_counts()
        now, commit = self._loop.time(), self._commits.get(_source_of(link))
        if commit and now >= self._commit_sent.get(link, -math.inf) + _REPEAT_SECONDS:
            link.terms["commit"], self._commit_sent[link] = commit, now

    def on_link_closed(self, link: Link, writer: bytes | None) -> None:
        self._commit_sent.pop(link, None)

    def _hand_over(self) -> None:
        arrived, self._arrived = self._arrived, []
        self._deliver(arrived)


def _source_of(link: Link) -> bytes:
    return link.news.source if link.news else b""
