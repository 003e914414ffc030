"""Delivery over the link protocol, to a learner's feed or to another collector.

The sink takes a record only when the receiver has given credit for it, so the ranking decides as
late as it can. An absent receiver is not a failure: the sink waits, and sends once one appears.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from random import Random

from collector.sinks.base import Key, Outbox, key_of
from collector.tasks import Wakeup
from collector.transport.base import Channel
from collector.transport.sender import Parcel, Sender
from collector.wire.link import Outcome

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
    """One run of the sink. One task sends, and another writes what is refused as dead letters."""

    def __init__(self, outbox: Outbox, channel: Channel, random: Random) -> None:
        self._outbox = outbox
        self._sender: Sender[Key] = Sender(channel, self, random, idle_probes=1)
        self._changed, self._refusal = Wakeup(), Wakeup()
        self._refused: deque[tuple[Key, range, str]] = deque()
        self._must_give_back = self._has_warned = False

    async def run(self) -> None:
        try:
            self._sender.open()
            async with asyncio.TaskGroup() as tasks:
                rejecting = tasks.create_task(self._reject())
                await self._send()
                rejecting.cancel()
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
                log.warning("a ZMQ sink's receiver is too old, and gets no rollouts or annotations")
        if outcome.refused:
            self._refused.extend(outcome.refused)
            self._refusal.set()

    def on_reset(self, unsettled: list[tuple[Key, range]]) -> None:
        self._give_back()

    def on_change(self) -> None:
        self._outbox.report(self._sender.problem)
        self._changed.set()
