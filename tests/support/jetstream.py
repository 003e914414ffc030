"""The NATS sink and inlet alone, with no lane before the one and no feed behind the other."""

import asyncio
from contextlib import contextmanager

import numpy as np

from collector.feed.feed import subscribe
from collector.feed.nats import NatsInlet
from collector.sinks.nats import NatsSink
from collector.trajectory import Trajectory
from collector.transport.address import Address
from collector.wire.chunks import cut
from collector.wire.codec import encode
from collector.wire.record import parse
from tests.support.nats import Broker
from tests.support.outbox import MemoryOutbox, block, until

SUBJECT = "collector.stream.trajectories.0"


def noisy_part(number, size=10, **labels):
    data = np.frombuffer(np.random.default_rng(number).bytes(size), np.uint8)
    labels = {"id": f"t{number}", "actor_id": "actor", "created_ns": 1} | labels
    return Trajectory(steps={"noise": data[None]}, **labels)


def noise(number, size=10, **labels):
    """A record of `size` bytes that do not compress, and a little header."""
    return parse(encode(noisy_part(number, size, **labels), seq=number + 1, compress=False))


def noise_block(numbers, size=10):
    """The same for consecutive numbers, as one block."""
    return block([noisy_part(number, size) for number in numbers], first=numbers[0] + 1)


class Backlog(MemoryOutbox):
    def __init__(self, records):
        super().__init__(records, closed=True)

    async def drain_into(self, url):
        """One run of a sink, with all that earlier runs left unsettled."""
        try:
            await NatsSink(Address.parse(url)).run(self)
        finally:
            self.give_back()


async def store(url, records):
    backlog = Backlog(records)
    await backlog.drain_into(url)
    assert not backlog.waiting
    assert not backlog.rejected
    return backlog


def names(numbers):
    return [f"t{number}" for number in numbers]


def chunks(record, length):
    name = record.id.encode().ljust(16)
    return [cut(name, record.data, offset, length) for offset in range(0, len(record.data), length)]


async def fill(broker, payloads):
    """A stream of one partition that holds these messages, and then the record t99."""
    await store(f"{broker.url}?partitions=1", [])
    for payload in payloads:
        broker.request(SUBJECT, payload)
    await store(broker.url, [noise(99)])


@contextmanager
def nats_destination(folder, options=""):
    """A sink on a broker of its own, and a function that gives what a feed has got from it."""
    with Broker(folder) as broker, subscribe(broker.url) as feed:
        got = []

        def arrived():
            got.extend(iter(lambda: feed.get(timeout=0), None))
            return got

        yield NatsSink(Address.parse(broker.url + options)), arrived


class Reader:
    """An inlet, and all that it has delivered, repeats included."""

    def __init__(self, url, name="default", worker=0, workers=1, take=True):
        self.inlet = NatsInlet(Address.parse(url), name, worker, workers)
        self.got = []  # for each part, its record and its ticket
        self.ids = []
        self._take = take

    async def through(self, last_id):
        await until(lambda: last_id in self.ids)
        return list(self.ids)

    def ack(self, ids=None):
        parts = zip(self.ids, self.got, strict=True)
        self.inlet.update([], [ticket for id, (_, ticket) in parts if ids is None or id in ids], [])

    def take_all(self):
        """For one made with `take=False`: take what has come, and all that comes."""
        self._take = True
        self.inlet.update([ticket for _, ticket in self.got], [], [])

    def _deliver(self, arrivals):
        pairs = [(record, ticket) for record, tickets in arrivals for ticket in tickets]
        self.got += pairs
        self.ids += [id for record, _ in arrivals for id in record.values("id")]
        assert len(self.got) == len(self.ids)
        if self._take:
            tickets = [ticket for _, ticket in pairs]
            asyncio.get_running_loop().call_soon(self.inlet.update, tickets, [], [])

    async def __aenter__(self):
        self.inlet.open(self._deliver)
        return self

    async def __aexit__(self, *_):
        await self.inlet.close()


def spans_of(ranges):
    """The runs as a position stores them: each from its first number to the one after its last."""
    return [(first, last + 1) for first, last in ranges.runs()]
