"""Sends dead letters to a running collector again, each to the one sink that could not take it."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from random import Random

from collector.display import quoted
from collector.errors import FlushTimeout, Refused
from collector.spool.dead import DeadLetters
from collector.tasks import Wakeup
from collector.transport.base import Channel
from collector.transport.sender import Parcel, Sender
from collector.wire.block_header import WRITER_BYTES
from collector.wire.link import Outcome
from collector.wire.subsets import renumber


async def replay(
    letters: DeadLetters,
    paths: Sequence[Path],
    channel: Channel,
    random: Random,
    *,
    destination: str,
    sink: str,
    timeout: float,
) -> None:
    """Each part keeps its id under a new writer. Its letter is deleted once it is acknowledged."""
    writer, link = random.randbytes(WRITER_BYTES), _OneAtATime(channel, random, sink)
    link.sender.open()
    try:
        for seq, path in enumerate(paths, 1):  # one at a time, so that a kill repeats only one
            record = letters.read(path).record
            try:
                async with asyncio.timeout(timeout):
                    refusal = await link.send(renumber(record, writer, seq))
            except TimeoutError:
                problem = link.sender.problem or "its spool is full"
                raise FlushTimeout(
                    f"{destination} took nothing in {timeout:g} s: {problem}"
                ) from None
            if refusal:
                raise Refused(f"{destination} refused trajectory {quoted(record.id)}: {refusal}")
            letters.remove(path)
    finally:
        await link.sender.close(writer)


class _OneAtATime:
    def __init__(self, channel: Channel, random: Random, sink: str) -> None:
        self.sender: Sender[None] = Sender(channel, self, random, idle_probes=1, sink=sink)
        self._outcome: Outcome[None] | None = None
        self._changed = Wakeup()

    async def send(self, record: bytes) -> str | None:
        """Returns once it is settled, with the reason if it was refused."""
        while self._outcome is None:
            if self.sender.has_unsettled:
                await self._changed.wait()
            else:
                self.sender.send([Parcel(None, range(1), record, 1)])
        outcome, self._outcome = self._outcome, None
        return outcome.refused[0][2] if outcome.refused else None

    def on_outcome(self, outcome: Outcome[None]) -> None:
        self._outcome = outcome

    def on_reset(self, unsettled: list[tuple[None, range]]) -> None:
        self._changed.set()  # the new link has nothing unsettled, so `send` sends it again

    def on_change(self) -> None:
        self._changed.set()
