"""Where a simulated collector delivers. Each one keeps what reached it, for the audit."""

import asyncio
from functools import partial
from pathlib import Path

import pyarrow as pa

from collector.errors import BadMessage, Unavailable
from collector.feed.feed import Feed
from collector.feed.zmq import ZmqInlet
from collector.formats.annotations import annotations_of, from_batch
from collector.formats.folder.listing import ANNOTATIONS, FileName
from collector.service.lane import SinkPlan
from collector.sinks.base import key_of
from collector.sinks.files import FileSink
from collector.sinks.zmq import ZmqSink
from collector.wire.codec import decode, decode_annotation
from tests.simulation.actors import name_in, name_of
from tests.simulation.loop import Process
from tests.simulation.network import FakeChannel, FakeListener
from tests.support.folders import parse_file


class Sabotage(Exception):
    """A sink's bug, which the lane must survive."""


def _annotations_in(data):
    """Row by row, since two rows of one annotation would be joined."""
    rows = from_batch(pa.ipc.open_file(data).read_all())
    return [annotation for row in rows for annotation in annotations_of([row])]


class Destination:
    exactly_once = False
    gets_replays = True  # of its dead letters

    def __init__(self, world, kind, *, best_effort=False):
        self.world, self.kind, self.best_effort = world, kind, best_effort
        self.names = [f"{kind}-0"]  # a move gives it another
        self.edition = 0  # of its options
        self.owed_since = 0.0  # it must get all that is first sent after this; None: nothing
        self.arrived = []  # parts, in order
        self.kept = set()  # the keys of those that it has for good
        self.buried = set()  # keys of dead letters that an operator took away
        self.replayed = set()

    def plan(self, node):
        make = self.maker(node)
        settings = f"{self.names[-1]} {self.edition}"
        return SinkPlan(self.names[-1], make, self.kind, self.best_effort, settings)

    def move(self):
        self.names.append(f"{self.kind}-{len(self.names)}")

    def streams(self, node):
        """Lists of parts, in each of which a writer's order must hold."""
        return [self.arrived]


class Files(Destination):
    exactly_once = True

    def __init__(self, world, kind, **options):
        super().__init__(world, kind, **options)
        self._options = {
            "roll-seconds": str(world.random.choice((0.02, 0.3, 2))),
            "roll-bytes": str(world.random.choice((2000, 1 << 20))),
        }

    def maker(self, node):
        return partial(FileSink, self.kind, Path("/out", self.names[-1]), self._options, node.host)

    def streams(self, node):
        """One for each folder and schema: files of one commit are not in order between them."""
        streams = {}
        for folder in self.names:
            for name, data in node.disk.files(f"/out/{folder}").items():
                if parsed := FileName.parse(name):
                    streams.setdefault((folder, parsed.digest), []).extend(parse_file(name, data))
            for name, data in node.disk.files(f"/out/{folder}/{ANNOTATIONS}").items():
                if FileName.parse(name):
                    streams.setdefault(folder, []).extend(_annotations_in(data))
        self.kept = {name_of(part) for parts in streams.values() for part in parts}
        return list(streams.values())


class Remote(Destination):
    """A sink that is slow, fails, rejects, and settles out of order, as far as it is troubled."""

    def __init__(self, world, kind="remote", **options):
        super().__init__(world, kind, **options)
        self.trouble = self.stalled_until = 0.0
        self._pace = world.random.choice((0.001, 0.02, 0.2))

    def maker(self, node):
        return lambda: self

    def prepare(self):
        pass

    def close(self):
        pass

    async def run(self, outbox):
        random = self.world.random
        outbox.report(None)
        while not outbox.finished:
            records = await outbox.take(random.randint(1, 8), 4096, cut=random.random() < 0.5)
            await asyncio.sleep(max(self._pace, self.stalled_until - self.world.loop.now))
            shares = [
                (key_of(record), range(place, place + 1))
                for record in records
                for place in range(record.count)
                if await self._store(outbox, record, place)
            ]
            random.shuffle(shares)
            for share in shares:
                self._maybe_fail()
                outbox.delivered_parts([share])

    async def _store(self, outbox, record, place):
        self._maybe_fail()
        if record.is_mark:
            return True
        name = name_in(record, place)
        try:
            if self.world.random.random() < self.trouble / 2:
                self.replayed.add(name)
                raise BadMessage("not today")
            self.arrived.append(
                (decode_annotation if record.is_annotation else decode)(record, place)
            )
        except BadMessage as error:
            await outbox.reject(key_of(record), str(error), range(place, place + 1))
            return False
        self.kept.add(name)
        return True

    def _maybe_fail(self):
        if self.world.random.random() < self.trouble:
            raise self.world.random.choice((Unavailable, TimeoutError, Sabotage))("on purpose")


class Link(Destination):
    """The real ZMQ sink, to whoever listens at the address `kind`."""

    def maker(self, node):
        world = self.world
        channel = partial(FakeChannel, world.network, node.process, self.kind)
        return partial(ZmqSink, channel, world.random)


class Learner(Link):
    """Takes a batch from the real feed, and acks it in any order. A kill loses the batch."""

    def __init__(self, world, **options):
        super().__init__(world, "learner", **options)
        self.process = None
        self.restart()

    def restart(self):
        if self.process:
            self.process.kill()
        self.process = Process(self.world.loop)
        self.process.spawn(self._learn(self.process))

    async def _learn(self, process):
        world, random = self.world, self.world.random
        await asyncio.sleep(random.uniform(0, 0.5))
        inlet = ZmqInlet(FakeListener(world.network, process, self.kind))
        held = []
        async with Feed(inlet, None, loop=world.loop) as feed:
            while True:
                if part := await feed.get(0 if held else None):
                    self.arrived.append(part)
                    held.append(part)
                    continue
                await asyncio.sleep(random.expovariate(10))
                random.shuffle(held)
                for _ in range(random.randint(1, len(held))):
                    self.kept.add((held[-1].id, held[-1].part))
                    feed.ack(held.pop())
