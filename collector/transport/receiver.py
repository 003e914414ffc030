"""Serves links on listeners: checks frames, keeps order and credit, and sends acks.

The collector's ingest and the ZMQ feed are its two subclasses. They decide only what becomes of a
record, when it is settled, and how much credit a link gets.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import partial

from collector.errors import BadMessage
from collector.storage.filesystem import Buffer
from collector.throttle import Throttle
from collector.transport.base import Listener, Peer
from collector.wire.frame import FrameHead, parse_frame, part_counts
from collector.wire.link import ReceivingEnd, refusal
from collector.wire.news import SinkNews
from collector.wire.record import BLOCK_VERSION, PLAIN_VERSION, WireRecord, parse

MAX_LINKS = 16_384
_SILENCE_SECONDS = 60.0  # a sender that comes back after this just opens a new link
_WARNING_SECONDS = 5.0
# Refusals that settle nothing, since the same record may do well next time. A record's checksum
# does not cover its version, so a wrong one may be damage on the way.
_TRANSIENT = ("corrupt", "version", "busy")

log = logging.getLogger(__name__)


class Link(ReceivingEnd):
    """The receiving end of one link, with the way back to its sender."""

    def __init__(self, hello: FrameHead, announces: bool, listener: Listener, peer: Peer) -> None:
        super().__init__(hello["link"], hello.get("sink"), announces)
        self.terms["versions"] = [PLAIN_VERSION, BLOCK_VERSION]
        self.listener, self.peer = listener, peer
        self.heard = 0.0
        self.actor_id: str | None = None  # of the last record offered
        self.freed = self.freed_bytes = 0  # the parts and bytes that have left memory
        self.records_held = 0  # for a receiver that counts those too


class Receiver(ABC):
    """The receiving end of many links. It offers each link's records in order, with no gap.

    It acknowledges only what its subclass has settled.
    """

    hears_announcements = False  # whether `grant` makes room for a link's `next_size`

    def __init__(self, listeners: Sequence[Listener]) -> None:
        self.listeners = listeners
        self.links: dict[tuple[Listener, Peer], Link] = {}
        self.refusals: Counter[str] = Counter()
        self._owed: dict[Link, None] = {}  # an ack each
        self._warnings = Throttle(_WARNING_SECONDS)
        self._sweeper: asyncio.TimerHandle | None = None

    @abstractmethod
    def accept(self, link: Link, record: WireRecord) -> bool:
        """Take a record, or return False to have it sent again later.

        Its parts have the numbers after `link.received`. Raising `BadMessage` refuses them for
        good.
        """

    @abstractmethod
    def grant(self, link: Link) -> None:
        """Give the link what credit it is due. Called before each ack."""

    @abstractmethod
    def on_link_closed(self, link: Link, writer: bytes | None) -> None:
        """The link is gone. `writer` is set if that writer has closed."""

    def on_news(self, link: Link, news: SinkNews) -> None:  # noqa: B027 (only a feed listens)
        """Called before the records of the same frame are offered."""

    def listen(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sweep()
        for listener in self.listeners:
            listener.open(partial(self._on_frame, listener))

    async def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        self._send_acks()
        self.links.clear()
        await asyncio.gather(*(listener.close() for listener in self.listeners))

    def owe_ack(self, link: Link) -> None:
        if not self._owed:
            self._loop.call_soon(self._send_acks)
        self._owed[link] = None

    def is_current(self, link: Link) -> bool:
        return self.links.get((link.listener, link.peer)) is link

    def note_refusal(self, error: BadMessage) -> None:
        self.refusals[error.code] += 1
        if self._warnings.lets_through(self._loop.time()):
            log.warning("refused a message (%d so far): %s", self.refusals.total(), error)

    def _send_acks(self) -> None:
        owed, self._owed = self._owed, {}
        for link in filter(self.is_current, owed):
            self.grant(link)
            for ack in link.acks():
                link.listener.send(link.peer, ack)

    def _sweep(self) -> None:
        self._sweeper = self._loop.call_later(_SILENCE_SECONDS / 4, self._sweep)
        oldest = self._loop.time() - _SILENCE_SECONDS
        for key in [key for key, link in self.links.items() if link.heard < oldest]:
            self.on_link_closed(self.links.pop(key), None)

    def _on_frame(self, listener: Listener, peer: Peer, frame: Buffer) -> None:
        try:
            self._handle(listener, peer, *parse_frame(frame))
        except BadMessage as error:
            self.note_refusal(error)
            listener.send(peer, refusal(error.code, str(error)))

    def _handle(self, listener: Listener, peer: Peer, head: FrameHead, body: memoryview) -> None:
        kind = head["type"]
        if kind not in ("hello", "data", "bye"):
            raise BadMessage(f"a sender may not send {kind} frames")
        link = self.links.get((listener, peer))
        if link is None or link.link != head["link"]:
            if kind != "hello":
                unknown = ReceivingEnd(head["link"])
                unknown.reset = True
                listener.send(peer, *unknown.acks())
                return
            announces = self.hears_announcements and bool(head.get("announces"))
            link = self._replace(link, Link(head, announces, listener, peer))
        link.heard = self._loop.time()
        if kind != "bye" and (news := head.get("news")):
            link.news = SinkNews(*news[: len(SinkNews._fields)])
            self.on_news(link, link.news)
        if kind == "bye":
            self.on_link_closed(self.links.pop((listener, peer)), head.get("writer"))
        elif kind == "data" and link.follows(head):
            self._take(link, head, body)
            if head.get("next") and not link.reset:
                link.expect(head["next"])
            if link.next_size or not head["sizes"]:
                self.owe_ack(link)
        else:
            self.owe_ack(link)

    def _replace(self, old: Link | None, new: Link) -> Link:
        if old:
            new.actor_id = old.actor_id  # so that a new link earns no new quota
            if not new.announces:  # it will send again what found no room, and cannot say so
                new.expect(old.next_size)
            self.on_link_closed(old, None)
        elif len(self.links) >= MAX_LINKS:
            raise BadMessage(f"{MAX_LINKS} senders are connected, which is the limit", "busy")
        self.links[new.listener, new.peer] = new
        return new

    def _take(self, link: Link, head: FrameHead, body: memoryview) -> None:
        start = 0
        for size, count in zip(head["sizes"], part_counts(head), strict=True):
            data = body[start : start + size]
            try:
                taken = link.has_credit() and self.accept(link, _parse_counted(data, count))
            except BadMessage as error:
                if error.code in _TRANSIENT:
                    link.reset = True
                    self.owe_ack(link)
                    raise
                taken = True
                self.note_refusal(error)
                link.refuse(link.received + 1, link.received + count, error.code, str(error))
                link.freed += count
                link.freed_bytes += size
                self.owe_ack(link)
            if not taken:
                link.reset = True
                self.owe_ack(link)
                return
            start += size
            link.count(size, count)


def _parse_counted(data: Buffer, count: int) -> WireRecord:
    if (record := parse(data)).count != count:
        raise BadMessage(f"a record has {record.count} parts, and its frame says {count}")
    return record
