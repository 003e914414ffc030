"""Delivery over the link protocol, to a learner's feed or to another collector.

The sink takes a record only when the receiver has given credit for it, so the ranking decides as
late as it can. An absent receiver is not a failure: the sink waits, and sends once one appears.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from random import Random

from collector.sinks.base import Key, Outbox, key_of
from collector.tasks import Wakeup
from collector.transport.base import Channel
from collector.transport.sender import Sender
from collector.wire.link import Outcome


class ZmqSink:
    """Sends records to one address. Each is settled once the receiver acks or refuses it."""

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
        self._refused: deque[tuple[Key, str]] = deque()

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
        while not outbox.finished or sender.end.unsettled or self._refused:
            end, (count, size) = sender.end, sender.room()
            if outbox.finished or not count:
                await self._changed.wait()
            elif records := await outbox.take(count, size):
                if sender.end is end:
                    sender.send(list(map(key_of, records)), [record.data for record in records])
                else:  # the link was replaced meanwhile, and the old link's credit went with it
                    outbox.give_back()

    async def _reject(self) -> None:
        while True:
            await self._refusal.wait()
            while self._refused:
                await self._outbox.reject(*self._refused[0])
                self._refused.popleft()
            self._changed.set()

    def on_outcome(self, outcome: Outcome[Key]) -> None:
        self._outbox.delivered(outcome.accepted)
        if outcome.refused:
            self._refused.extend(outcome.refused)
            self._refusal.set()

    def on_reset(self, unsettled: list[Key]) -> None:
        self._outbox.give_back()

    def on_change(self) -> None:
        self._outbox.report(self._sender.problem)
        self._changed.set()
