"""A client's I/O side: encodes parts, sends them, and keeps each until it is settled."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from collector.client.ledger import Ledger
from collector.limits import MIB
from collector.text import quoted
from collector.transport.base import Channel, Denied
from collector.transport.sender import Sender
from collector.wire.link import Outcome
from collector.wire.record import WRITER_BYTES

PART_OVERHEAD_BYTES = 512  # what a part costs in memory beyond its bytes
_ENCODE_BYTES = 16 * MIB  # between looks at the socket, and at the process's other clients
_POLL_SECONDS = 0.001
_IDLE_PROBES = 15
_PATIENCE_SECONDS = 10.0

Encoder = Callable[[dict[str, Any]], bytes]  # makes the record for a header

log = logging.getLogger("collector.client")


@dataclass(slots=True)
class _Part:
    id: str
    seq: int
    charge: int
    data: bytes = b""


class Courier:
    """`submit` may be called from any thread; all else runs on `loop`."""

    def __init__(
        self,
        channel: Channel,
        ledger: Ledger,
        loop: asyncio.AbstractEventLoop,
        random: Random,
        *,
        destination: str,
        sink: str | None = None,
    ) -> None:
        self.writer = random.randbytes(WRITER_BYTES)
        self._ledger, self._loop, self._destination = ledger, loop, destination
        self._sender: Sender[_Part] = Sender(
            channel, self, random, idle_probes=_IDLE_PROBES, sink=sink
        )
        self._raw: deque[tuple[_Part, dict[str, Any], Encoder]] = deque()
        self._ready: deque[_Part] = deque()
        self._awake = False
        self._complaint: asyncio.TimerHandle | None = None

    def open(self) -> None:
        self._sender.open()

    async def close(self) -> None:
        if self._complaint:
            self._complaint.cancel()
        self._raw.clear()
        self._ready.clear()
        await self._sender.close(None if self._ledger.unsettled else self.writer)

    def submit(self, header: dict[str, Any], encoder: Encoder, charge: int) -> None:
        """Number a part, queue it, and charge it to the budget. The caller holds the lock."""
        stats = self._ledger.stats
        header["writer"], header["seq"] = self.writer, stats.sent + 1
        charge += len(header.get("metadata", b"")) + PART_OVERHEAD_BYTES
        part = _Part(header["id"], header["seq"], charge)
        stats.sent += 1
        stats.held_bytes += part.charge
        self._raw.append((part, header, encoder))
        if not self._awake:
            self._awake = True
            self._loop.call_soon_threadsafe(self._work)

    def _work(self) -> None:
        """Poll while parts keep coming: waking this thread for each would cost the actor more."""
        if not self._raw:
            with self._ledger.lock:
                self._awake = bool(self._raw)
            if not self._awake:
                return
        before = after = 0
        while self._raw and before < _ENCODE_BYTES:
            part, header, encoder = self._raw.popleft()
            before += part.charge
            try:
                part.data = encoder(header)
            except Exception as error:  # such as MemoryError: `flush` must tell, not wait for ever
                self._refuse(part, f"it could not be encoded: {error!r}", 0)
                continue
            part.charge = len(part.data) + PART_OVERHEAD_BYTES
            after += part.charge
            self._ready.append(part)
        self._ledger.release(before - after)
        self._send()
        if self._raw:
            self._loop.call_soon(self._work)
        else:
            self._loop.call_later(_POLL_SECONDS, self._work)

    def _send(self) -> None:
        ready = self._ready
        while ready and (room := self._sender.room())[0]:
            count, size = room
            parts: list[_Part] = []
            while ready and len(parts) < count and size > 0:
                parts.append(ready.popleft())
                size -= len(parts[-1].data)
            self._sender.send(parts, [part.data for part in parts])

    def _refuse(self, part: _Part, reason: str, charge: int) -> None:
        message = f"trajectory {quoted(part.id)}: {reason}"
        if not self._ledger.refusals:
            log.error("%s refused %s", self._destination, message)
        self._ledger.settle([part.seq], charge, message)

    def on_outcome(self, outcome: Outcome[_Part]) -> None:
        for part, reason in outcome.refused:
            self._refuse(part, reason, part.charge)
        parts = outcome.accepted
        self._ledger.settle([p.seq for p in parts], sum([p.charge for p in parts]))

    def on_reset(self, unsettled: list[_Part]) -> None:
        self._ready.extendleft(reversed(unsettled))

    def on_change(self) -> None:
        problem, ledger = self._sender.problem, self._ledger
        if problem != ledger.problem:
            was_denied, ledger.problem = isinstance(ledger.problem, Denied), problem
            ledger.notify()
            if isinstance(problem, Denied) and not was_denied:
                self._complain()
            elif problem and not self._complaint:
                self._complaint = self._loop.call_later(_PATIENCE_SECONDS, self._complain)
            elif not problem and self._complaint:
                self._complaint.cancel()
                self._complaint = None
        self._send()

    def _complain(self) -> None:
        log.warning(
            "cannot reach %s, and keeps trying: %s", self._destination, self._ledger.problem
        )
