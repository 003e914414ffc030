"""A client's I/O side: encodes parts, sends them, and keeps each until it is settled."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from collector.client.budget import Budget
from collector.client.lockfree import Call
from collector.display import quoted
from collector.limits import MAX_BLOCK_PIECES, MIB
from collector.transport.base import Channel, Denied, Ended
from collector.transport.sender import Parcel, Sender
from collector.wire.block_header import WRITER_BYTES
from collector.wire.codec import Columns, pack_parts
from collector.wire.link import Outcome
from collector.wire.record import has_legal_header_size

PART_OVERHEAD_BYTES = 512  # what a part costs in memory beyond its bytes
_ENCODE_BYTES = 16 * MIB  # between looks at the socket, and at the process's other clients
_POLL_SECONDS = 0.001
_IDLE_PROBES = 15
# Before a warning. A collector that was there is probably restarting, and so gets longer.
_FIRST_PATIENCE_SECONDS, _PATIENCE_SECONDS = 3.0, 10.0
_HOW_TO_START = (
    "To start one, run `collector serve` in another terminal, "
    'or call `collector.serve("runs/a")` in this program before it makes a client'
)
_BLOCK_BYTES = MIB  # of parts before compression, with their overhead
_PACKED_OVERHEAD_BYTES = 128  # of each further part in a block

RawColumns = Columns | Callable[[], Columns]
RawPart = tuple[dict[str, Any], RawColumns, int]  # with its header, and its bytes in memory

log = logging.getLogger("collector.client")


class Encoded(NamedTuple):
    """A record, with the id of each of its parts."""

    data: bytes
    ids: Sequence[str]


class RawBatch(NamedTuple):
    """Steps of many episodes. How many parts they make shows only when they are encoded."""

    encode: Callable[[bytes, int], list[Encoded]]  # is given the writer, and the first `seq`
    charge: int  # the bytes that it takes in memory


@dataclass(slots=True, eq=False)
class _HeldRecord:
    data: bytes
    ids: Sequence[str]
    seq: int  # of its first part
    unsettled: int

    @property
    def charge(self) -> int:
        return len(self.data) + PART_OVERHEAD_BYTES + _PACKED_OVERHEAD_BYTES * (len(self.ids) - 1)

    def parcel(self, parts: range) -> "Parcel[_HeldRecord]":
        return Parcel(self, parts, self.data, len(self.ids))


class Courier:
    """Numbers a writer's parts, encodes them, and sends them in that order until each is settled.

    Parts that wait together, and have the same fields, become one block. None waits for others.
    Any thread may call `submit`, `submit_batch`, `wake` and `call_later`; all else runs on `loop`.
    """

    def __init__(
        self,
        channel: Channel,
        budget: Budget,
        loop: asyncio.AbstractEventLoop,
        random: Random,
        *,
        destination: str,
        compress: bool,
    ) -> None:
        self.writer = random.randbytes(WRITER_BYTES)
        self._budget, self._loop, self._destination = budget, loop, destination
        self._sender: Sender[_HeldRecord] = Sender(channel, self, random, idle_probes=_IDLE_PROBES)
        self._compress = compress
        self._raw: deque[RawPart | RawBatch] = deque()
        # Within one round of `_work`: the block that is being filled, and the finished records.
        self._headers: list[dict[str, Any]] = []
        self._parts: list[Columns] = []
        self._block_bytes = 0
        self._ready: list[_HeldRecord] = []
        self._seq = 0
        self._working = False
        self._sleep = [True]  # a new list for each sleep, emptied by whoever ends that sleep
        self._warning: asyncio.TimerHandle | None = None
        self._has_connected = False

    def open(self) -> None:
        self._sender.open()

    async def close(self) -> None:
        self._cancel_warning()
        self._raw.clear()
        await self._sender.close(None if self._budget.unsettled else self.writer)

    def submit(
        self, parts: Sequence[RawPart], calls: tuple[Call, ...], open_bytes: int = 0
    ) -> bool:
        """Queue parts at once with `calls`. False if a condition among those failed.

        `open_bytes` is what the parts were charged while their episode was open.
        """
        total = -open_bytes
        for header, columns, charge in parts:
            charge += _overhead(header)
            total += charge
            calls += ((self._raw.append, (header, columns, charge)),)
        return self._queue(calls, len(parts), total, open_bytes)

    def submit_batch(self, batch: RawBatch, calls: tuple[Call, ...], open_bytes: int = 0) -> bool:
        """As `submit`. Batches are encoded in the order in which they are queued."""
        calls += ((self._raw.append, batch),)
        return self._queue(calls, 1, batch.charge - open_bytes, open_bytes)

    def _queue(self, calls: tuple[Call, ...], count: int, charge: int, open_bytes: int) -> bool:
        queued = self._budget.add(calls, count, charge, -open_bytes)
        if self._sleep:
            self.wake()
        return queued

    def wake(self) -> None:
        """Get the queue going. Call it before any wait: `submit` may have been interrupted."""
        if sleep := self._sleep:
            self._loop.call_soon_threadsafe(self._start_work)
            sleep.clear()

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        """Have the I/O thread call `function` after that many seconds."""
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, function)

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
        before = 0
        while self._raw and before < _ENCODE_BYTES:
            raw = self._raw.popleft()
            before += raw[-1]
            if isinstance(raw, RawBatch):
                self._encode_batch(raw)
            else:
                self._add_to_block(raw[0], raw[1])
        self._end_block()
        ready, self._ready = self._ready, []
        self._budget.release(before - sum([record.charge for record in ready]))
        self._sender.send([record.parcel(range(record.unsettled)) for record in ready])
        if self._raw:
            self._loop.call_soon(self._work)
        else:
            self._loop.call_later(_POLL_SECONDS, self._work)

    def _add_to_block(self, header: dict[str, Any], raw: RawColumns) -> None:
        try:
            columns = raw if isinstance(raw, Columns) else raw()
            if self._compress:
                columns.compress()
        except Exception as error:  # such as MemoryError: `flush` must tell, not wait for ever
            self._end_block()
            self._give_up(_named(header["id"]), 1, error)
            return
        size = columns.size + _overhead(header)
        if self._parts and not (
            self._block_bytes + size <= _BLOCK_BYTES
            and header["actor_id"] == self._headers[0]["actor_id"]
            and ("annotation" in header) == ("annotation" in self._headers[0])
            and columns.can_join(self._parts[0])
            and (len(self._parts) + 1) * len(columns.buffers) <= MAX_BLOCK_PIECES
        ):
            self._end_block()
        self._headers.append(header)
        self._parts.append(columns)
        self._block_bytes += size

    def _end_block(self) -> None:
        headers, parts = self._headers, self._parts
        self._headers, self._parts, self._block_bytes = [], [], 0
        if parts:
            self._encode(headers, parts)

    def _encode(self, headers: list[dict[str, Any]], parts: list[Columns]) -> None:
        ids = [header["id"] for header in headers]
        try:
            data = pack_parts(self.writer, self._seq + 1, headers, parts)
        except Exception as error:
            self._give_up(_named(ids[0]), len(ids), error)
            return
        if len(parts) == 1 or has_legal_header_size(data):
            self._hold(Encoded(data, ids))
        else:  # their labels are very long
            for header, part in zip(headers, parts, strict=True):
                self._encode([header], [part])

    def _encode_batch(self, batch: RawBatch) -> None:
        self._end_block()
        try:
            records = batch.encode(self.writer, self._seq + 1)
        except Exception as error:
            self._give_up("some steps of a vector", 1, error)
            return
        for record in records:
            self._hold(record)
        self._budget.note_batch(self._seq, sum([len(record.ids) for record in records]))

    def _hold(self, record: Encoded) -> None:
        self._ready.append(_HeldRecord(*record, self._seq + 1, len(record.ids)))
        self._seq += len(record.ids)

    def _give_up(self, what: str, parts: int, error: Exception) -> None:
        numbers = range(self._seq + 1, self._seq + 1 + parts)
        self._seq += parts
        self._refuse(what, numbers, 0, f"the client's encoding failed: {error!r}")

    def _refuse(self, what: str, numbers: range, freed: int, reason: str) -> None:
        message = f"{what}: {reason}"
        if not self._budget.refusals:
            log.error("%s refused %s", self._destination, message)
        self._budget.settle([numbers], freed, message)

    def on_outcome(self, outcome: Outcome[_HeldRecord]) -> None:
        for record, parts, reason in outcome.refused:
            (numbers,), freed = _settle([(record, parts)])
            self._refuse(_named(record.ids[parts.start]), numbers, freed, reason)
        if outcome.skipped and not self._budget.skipped:
            log.warning(
                "%s is of an older release, and gets no rollouts or annotations", self._destination
            )
        self._budget.skipped += len(outcome.skipped)
        self._budget.settle(*_settle(outcome.accepted + outcome.skipped))

    def on_reset(self, unsettled: list[tuple[_HeldRecord, range]]) -> None:
        self._sender.send([record.parcel(parts) for record, parts in unsettled])

    def on_change(self) -> None:
        problem, budget = self._sender.problem, self._budget
        if problem != budget.problem:
            was_denied, budget.problem = isinstance(budget.problem, Denied), problem
            budget.notify()
            if not problem:
                self._has_connected = True
                self._cancel_warning()
            elif isinstance(problem, Denied):
                if not was_denied:
                    self._cancel_warning()
                    self._warn_of_problem()
            elif not self._warning:
                patience = _PATIENCE_SECONDS if self._has_connected else _FIRST_PATIENCE_SECONDS
                self._warning = self._loop.call_later(patience, self._warn_of_problem)

    def _cancel_warning(self) -> None:
        if self._warning:
            self._warning.cancel()
            self._warning = None

    def _warn_of_problem(self) -> None:
        where, problem = self._destination, self._budget.problem
        if isinstance(problem, Ended):
            log.warning("cannot reach %s: %s", where, problem)
        elif self._has_connected or isinstance(problem, Denied):
            log.warning("cannot reach %s, and keeps trying: %s", where, problem)
        else:
            message = "no collector answers at %s (%s), and the client keeps trying. %s"
            log.warning(message, where, problem, _HOW_TO_START)


def _named(id: str) -> str:
    return f"trajectory {quoted(id)}"


def _overhead(header: dict[str, Any]) -> int:
    return len(header.get("metadata", b"")) + PART_OVERHEAD_BYTES


def _settle(shares: list[tuple[_HeldRecord, range]]) -> tuple[list[range], int]:
    """Count these parts as settled. Returns their runs of `seq`, and the bytes that this frees."""
    numbers, freed = [], 0
    for record, parts in shares:
        numbers.append(range(record.seq + parts.start, record.seq + parts.stop))
        record.unsettled -= len(parts)
        if not record.unsettled:
            freed += record.charge
    return numbers, freed
