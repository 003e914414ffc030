"""A lane in memory, for running a sink without a collector."""

import asyncio
import struct
import time
from collections import Counter, deque
from contextlib import asynccontextmanager, suppress

from collector.sinks.base import key_of
from collector.trajectory.ranges import runs_of
from collector.transport.base import StreamLag
from collector.wire.codec import Columns, columns_of, encode, header_of, pack_parts
from collector.wire.metadata import pack_metadata
from collector.wire.news import SinkNews
from collector.wire.record import assemble_block, parse
from collector.wire.schema import pack_schema
from collector.wire.subsets import subset

WRITER = b"w" * 16


def records(trajectories, writer=WRITER, first=1):
    return [parse(encode(t, writer, seq)) for seq, t in enumerate(trajectories, first)]


def block(trajectories, writer=WRITER, first=1):
    """One record of all these, which have the same fields."""
    headers, parts = list(map(header_of, trajectories)), list(map(columns_of, trajectories))
    for part in parts:
        part.compress()
    return parse(pack_parts(writer, first, headers, parts))


def annotations(values_by_id, writer=WRITER, first=1, created_ns=1):
    """One record of these pairs of an episode's id and its values."""
    shared = {"actor_id": "judge", "created_ns": created_ns, "length": 0, "annotation": True}
    headers = [shared | {"id": id, "metadata": pack_metadata(v)} for id, v in values_by_id]
    return parse(pack_parts(writer, first, headers, [Columns() for _ in headers]))


def mark(seq, writer=WRITER):
    """A rollout mark with no fields, which names all earlier parts of its writer."""
    labels = {"id": f"mark-{seq}", "actor_id": "actor", "created_ns": 1, "length": 1}
    runs = struct.pack("<qq", 1, seq - 1)
    header = {"writer": writer, "seq": seq, "count": 1, "schema": pack_schema(()), "rollout": runs}
    return parse(assemble_block(header | labels, []))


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
        self._left = {}  # for each record that was ever taken, the places of its unsettled parts
        self.settled = []  # the writer and `seq` of each part that was delivered
        self.rejected = {}
        self.problems = []
        self.counts = Counter()
        self.commits = []
        self.lag = StreamLag()
        self._closed = closed
        self._changed = asyncio.Event()

    def put(self, records):
        self.waiting.extend(records)
        self._changed.set()

    def close(self):
        self._closed = True
        self._changed.set()

    def give_back(self, keys=None):
        for key in reversed(list(self.taken) if keys is None else keys):
            places = self._unsettled(key)
            self.waiting.appendleft(subset(self.taken.pop(key), runs_of(places)))
        self._changed.set()

    def charge(self, key, units):
        assert key in self.taken

    @property
    def finished(self):
        return self._closed and not self.waiting

    async def take(self, count, size, timeout=None, *, cut=False):
        assert count > 0
        await asyncio.sleep(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self.waiting and not self._closed:
                    self._changed.clear()
                    await self._changed.wait()
        batch = []
        while self.waiting and count > 0 and (size > 0 or not batch):
            record = self.waiting.popleft()
            if cut and record.count > count:
                self.waiting.appendleft(subset(record, [range(count, record.count)]))
                record = subset(record, [range(count)])
            batch.append(record)
            self.taken[key_of(record)] = record
            self._left[key_of(record)] = set(range(record.count))
            count -= record.count if cut else 1
            size -= len(record.data)
        return batch

    def delivered(self, keys):
        self.delivered_parts((key, None) for key in keys)

    def delivered_parts(self, shares):
        for key, parts in shares:
            if key in self.taken:
                self.settled += self._settle(key, parts)
            else:
                assert key in self._left, "never taken"

    async def reject(self, key, reason, parts=None):
        self.rejected |= dict.fromkeys(self._settle(key, parts), reason)

    def _unsettled(self, key):
        return sorted(self._left[key])

    def _settle(self, key, parts):
        """Returns the writer and `seq` of each part that this settles."""
        record = self.taken[key]
        places = [place for place in parts or range(record.count) if place in self._left[key]]
        self._left[key] -= set(places)
        if not self._left[key]:
            del self.taken[key]
        seqs = record.seqs
        return [(record.writer, seqs[place]) for place in places]

    def may_come_again(self, writer):
        return True

    def news(self):
        number = max((commit.number for commit in self.commits), default=0)
        return SinkNews(b"s" * 16, number, bool(self.waiting), full=False)

    async def commit(self, commit):
        self.commits.append(commit)

    def note_reader(self, counts):
        self.reader = counts

    def note_lag(self, lag):
        self.lag = lag

    def report(self, problem):
        self.problems.append(problem)

    def count(self, event, amount=1):
        self.counts[event] += amount
