"""Delivery over the link protocol, to a learner's feed or to another collector.

The sink takes a record only when the receiver has given credit for it, so the ranking decides as
late as it can. An absent receiver is not a failure: the sink waits, and sends once one appears.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from random import Random

from collector.errors import BadMessage
from collector.sinks.base import Key, Outbox, key_of
from collector.tasks import Wakeup
from collector.transport.base import Channel
from collector.transport.sender import Parcel, Sender
from collector.wire.frame import FrameHead
from collector.wire.link import Outcome
from collector.wire.news import FeedCommit, ReaderCounts, SinkNews

log = logging.getLogger(__name__)


class ZmqSink:
    """Sends records to one address. Each part is settled once the receiver acks or refuses it."""

    def __init__(self, make_channel: Callable[[], Channel], random: Random) -> None:
        self._make_channel, self._random = make_channel, random

    def prepare(self) -> None:
        self._make_channel()  # checks the options and the key files

    async def run(self, outbox: Outbox) -> None:
        await _Delivery(outbox, self._make_channel(), self._random).run()

    def close(self) -> None:
        pass


class _Delivery:
    """One run of the sink. Its three tasks send, write dead letters, and store commits."""

    def __init__(self, outbox: Outbox, channel: Channel, random: Random) -> None:
        self._outbox = outbox
        self._sender: Sender[Key] = Sender(
            channel, self, random, idle_probes=1, news=self._news, on_ack=self._read_ack
        )
        self._changed, self._refusal, self._commit_came = Wakeup(), Wakeup(), Wakeup()
        self._commit = FeedCommit(0, b"")  # the latest that came
        self._stored = b""  # the id of the latest that is durable
        self._refused: deque[tuple[Key, range, str]] = deque()
        self._must_give_back = self._has_warned = False

    async def run(self) -> None:
        try:
            self._sender.open()
            async with asyncio.TaskGroup() as tasks:
                chores = [tasks.create_task(job()) for job in (self._reject, self._store_commits)]
                await self._send()
                for chore in chores:
                    chore.cancel()
        finally:
            await self._sender.close()

    async def _send(self) -> None:
        outbox, sender = self._outbox, self._sender
        while not outbox.finished or sender.has_unsettled or self._refused:
            end, (count, size) = sender.end, sender.room()
            if outbox.finished or self._must_give_back or not count:
                await self._changed.wait()
            elif records := await outbox.take(count, size, cut=True):
                if sender.end is end:
                    sender.send(
                        [Parcel(key_of(r), range(r.count), r.data, r.count) for r in records]
                    )
                else:  # the link was replaced meanwhile, and the old link's credit went with it
                    self._give_back()

    async def _reject(self) -> None:
        while True:
            await self._refusal.wait()
            while self._refused:
                key, parts, reason = self._refused[0]
                await self._outbox.reject(key, reason, parts)
                self._refused.popleft()
            if self._must_give_back:
                self._give_back()
            self._changed.set()

    async def _store_commits(self) -> None:
        while True:
            await self._commit_came.wait()
            if (commit := self._commit).id != self._stored:
                try:
                    await self._outbox.commit(commit)
                except BadMessage as error:
                    self._outbox.report(f"its commit is unreadable: {error}")
                    continue
                self._stored = commit.id
            self._sender.send_news()

    def _news(self) -> SinkNews:
        return self._outbox.news()._replace(stored=self._stored)

    def _read_ack(self, ack: FrameHead) -> None:
        self._outbox.note_reader(ReaderCounts(*(ack.get("reader") or ())[:3]))
        if commit := ack.get("commit"):
            self._commit = FeedCommit(*commit[:2])
            self._commit_came.set()

    def _give_back(self) -> None:
        """Parts that were refused become dead letters first, or they would be refused for ever."""
        self._must_give_back = bool(self._refused)
        if not self._must_give_back:
            self._outbox.give_back()

    def on_outcome(self, outcome: Outcome[Key]) -> None:
        self._outbox.delivered_parts(outcome.accepted + outcome.skipped)
        if outcome.skipped:
            if marks := len(outcome.skipped) - outcome.skipped_annotations:
                self._outbox.count("rollout_marks_skipped", marks)
            if outcome.skipped_annotations:
                self._outbox.count("annotations_skipped", outcome.skipped_annotations)
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "a ZMQ sink's receiver runs release 0.1.0, so it gets no rollouts or "
                    "annotations: upgrade it"
                )
        if outcome.refused:
            self._refused.extend(outcome.refused)
            self._refusal.set()

    def on_reset(self, unsettled: list[tuple[Key, range]]) -> None:
        self._give_back()

    def on_change(self) -> None:
        self._outbox.report(self._sender.problem)
        self._changed.set()
