"""A lane in memory, for running a sink without a collector."""

import asyncio
import time
from collections import Counter, deque
from contextlib import asynccontextmanager, suppress

from collector.sinks.base import key_of
from collector.wire.codec import encode
from collector.wire.record import parse

WRITER = b"w" * 16


def records(trajectories, writer=WRITER, first=1):
    return [parse(encode(t, writer, seq)) for seq, t in enumerate(trajectories, first)]


async def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        await asyncio.sleep(0.005)
    return value


@asynccontextmanager
async def running(sink, outbox):
    """Runs the sink, and cancels it on leaving. An error of the sink fails the test."""
    task = asyncio.create_task(sink.run(outbox))
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        outbox.give_back()


class MemoryOutbox:
    """First in, first out. It fails the test if a sink breaks the rules of `Outbox`."""

    def __init__(self, records=(), *, closed=False):
        self.waiting = deque(records)
        self.taken = {}  # and not yet settled
        self.settled = []  # the keys of what was delivered
        self.rejected = {}
        self.problems = []
        self.counts = Counter()
        self._closed = closed
        self._changed = asyncio.Event()

    def put(self, records):
        self.waiting.extend(records)
        self._changed.set()

    def close(self):
        self._closed = True
        self._changed.set()

    def give_back(self, keys=None):
        returned = [self.taken.pop(key) for key in (list(self.taken) if keys is None else keys)]
        self.waiting.extendleft(reversed(returned))
        self._changed.set()

    def charge(self, key, units):
        assert key in self.taken

    @property
    def finished(self):
        return self._closed and not self.waiting

    async def take(self, count, size, timeout=None):
        assert count > 0
        await asyncio.sleep(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self.waiting and not self._closed:
                    self._changed.clear()
                    await self._changed.wait()
        batch = []
        while self.waiting and len(batch) < count and (size > 0 or not batch):
            batch.append(record := self.waiting.popleft())
            self.taken[key_of(record)] = record
            size -= len(record.data)
        return batch

    def delivered(self, keys):
        for key in keys:
            if self.taken.pop(key, None):
                self.settled.append(key)
            else:
                assert key in self.settled or key in map(key_of, self.waiting), "never taken"

    async def reject(self, key, reason):
        del self.taken[key]
        self.rejected[key] = reason

    def may_come_again(self, writer):
        return True

    def report(self, problem):
        self.problems.append(problem)

    def count(self, event, amount=1):
        self.counts[event] += amount
