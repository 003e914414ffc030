"""A client's I/O side: encodes parts, sends them, and keeps each until it is settled."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from collector.client.budget import Budget
from collector.client.lockfree import Call
from collector.display import quoted
from collector.limits import MIB
from collector.transport.base import Channel, Denied
from collector.transport.sender import Sender
from collector.wire.link import Outcome
from collector.wire.record import WRITER_BYTES

PART_OVERHEAD_BYTES = 512  # what a part costs in memory beyond its bytes
_ENCODE_BYTES = 16 * MIB  # between looks at the socket, and at the process's other clients
_POLL_SECONDS = 0.001
_IDLE_PROBES = 15
_PATIENCE_SECONDS = 10.0

PartEncoder = Callable[[dict[str, Any]], bytes]  # makes the record for a header
RawPart = tuple[dict[str, Any], PartEncoder, int]  # a header, its encoder, and its bytes in memory

log = logging.getLogger("collector.client")


@dataclass(slots=True)
class _OutgoingPart:
    id: str
    seq: int
    charge: int = 0
    data: bytes = b""


class Courier:
    """Numbers a writer's parts, encodes them, and sends them in that order until each is settled.

    Any thread may call `submit` and `wake`; all else runs on `loop`.
    """

    def __init__(
        self,
        channel: Channel,
        budget: Budget,
        loop: asyncio.AbstractEventLoop,
        random: Random,
        *,
        destination: str,
    ) -> None:
        self.writer = random.randbytes(WRITER_BYTES)
        self._budget, self._loop, self._destination = budget, loop, destination
        self._sender: Sender[_OutgoingPart] = Sender(
            channel, self, random, idle_probes=_IDLE_PROBES
        )
        self._raw: deque[RawPart] = deque()
        self._ready: deque[_OutgoingPart] = deque()
        self._seq = 0
        self._working = False
        self._sleep = [True]  # a new list for each sleep, emptied by whoever ends that sleep
        self._warning: asyncio.TimerHandle | None = None

    def open(self) -> None:
        self._sender.open()

    async def close(self) -> None:
        if self._warning:
            self._warning.cancel()
        self._raw.clear()
        self._ready.clear()
        await self._sender.close(None if self._budget.unsettled else self.writer)

    def submit(
        self, parts: Sequence[RawPart], calls: tuple[Call, ...], open_bytes: int = 0
    ) -> bool:
        """Queue parts at once with `calls`. False if a condition among those failed.

        `open_bytes` is what the parts were charged while their episode was open.
        """
        total = -open_bytes
        for header, encoder, charge in parts:
            charge += len(header.get("metadata", b"")) + PART_OVERHEAD_BYTES
            total += charge
            calls += ((self._raw.append, (header, encoder, charge)),)
        queued = self._budget.add(calls, len(parts), total, -open_bytes)
        if self._sleep:
            self.wake()
        return queued

    def wake(self) -> None:
        """Get the queue going. Call it before any wait: `submit` may have been interrupted."""
        if sleep := self._sleep:
            self._loop.call_soon_threadsafe(self._start_work)
            sleep.clear()

    def _start_work(self) -> None:
        if not self._working:
            self._working = True
            self._work()

    def _work(self) -> None:
        """Poll while parts keep coming: waking this thread for each would cost the actor more."""
        if not self._raw:
            self._sleep = [True]
            self._working = bool(self._raw)  # a part that came just before has not woken it
            if not self._working:
                return
        before = after = 0
        while self._raw and before < _ENCODE_BYTES:
            header, encoder, charge = self._raw.popleft()
            before += charge
            self._seq += 1
            header["writer"], header["seq"] = self.writer, self._seq
            part = _OutgoingPart(header["id"], self._seq)
            try:
                part.data = encoder(header)
            except Exception as error:  # such as MemoryError: `flush` must tell, not wait for ever
                self._refuse(part, f"it could not be encoded: {error!r}", 0)
                continue
            part.charge = len(part.data) + PART_OVERHEAD_BYTES
            after += part.charge
            self._ready.append(part)
        self._budget.release(before - after)
        self._send()
        if self._raw:
            self._loop.call_soon(self._work)
        else:
            self._loop.call_later(_POLL_SECONDS, self._work)

    def _send(self) -> None:
        ready = self._ready
        while ready and (room := self._sender.room())[0]:
            count, size = room
            parts: list[_OutgoingPart] = []
            while ready and len(parts) < count and size > 0:
                parts.append(ready.popleft())
                size -= len(parts[-1].data)
            self._sender.send(parts, [part.data for part in parts])

    def _refuse(self, part: _OutgoingPart, reason: str, charge: int) -> None:
        message = f"trajectory {quoted(part.id)}: {reason}"
        if not self._budget.refusals:
            log.error("%s refused %s", self._destination, message)
        self._budget.settle([part.seq], charge, message)

    def on_outcome(self, outcome: Outcome[_OutgoingPart]) -> None:
        for part, reason in outcome.refused:
            self._refuse(part, reason, part.charge)
        parts = outcome.accepted
        self._budget.settle([p.seq for p in parts], sum([p.charge for p in parts]))

    def on_reset(self, unsettled: list[_OutgoingPart]) -> None:
        self._ready.extendleft(reversed(unsettled))

    def on_change(self) -> None:
        problem, budget = self._sender.problem, self._budget
        if problem != budget.problem:
            was_denied, budget.problem = isinstance(budget.problem, Denied), problem
            budget.notify()
            if isinstance(problem, Denied) and not was_denied:
                self._warn_of_problem()
            elif problem and not self._warning:
                self._warning = self._loop.call_later(_PATIENCE_SECONDS, self._warn_of_problem)
            elif not problem and self._warning:
                self._warning.cancel()
                self._warning = None
        self._send()

    def _warn_of_problem(self) -> None:
        log.warning(
            "cannot reach %s, and keeps trying: %s", self._destination, self._budget.problem
        )
