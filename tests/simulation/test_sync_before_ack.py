"""The first promise at its plainest: cut the power the moment that an ack arrives."""

import asyncio
from pathlib import Path
from random import Random

import pytest

from collector.host import Host
from collector.service.collector import Collector, Policy
from collector.service.lane import SinkPlan
from collector.sinks.null import NullSink
from collector.spool.recovery import recover
from collector.wire.codec import encode
from collector.wire.frame import parse_frame
from collector.wire.link import Outgoing, SendingEnd
from tests.simulation.disk import Disk, Mount
from tests.simulation.faults import planted
from tests.simulation.loop import FakeWorker, Process, VirtualLoop
from tests.simulation.network import FakeChannel, FakeListener, Network
from tests.support.trajectories import simple

SPOOL = Path("/data/spool")


def survivors():
    """The numbers of the records on disk, if power fails just as record 1 is acknowledged."""
    loop, random = VirtualLoop(), Random(0)
    disk, network = Disk(random), Network(loop, random)
    server, actor, end = Process(loop), Process(loop), SendingEnd(bytes(16))
    channel = FakeChannel(network, actor, "collector")
    acknowledged = asyncio.Event()

    def on_frame(frame):
        first = not end.answered
        if end.on_ack(parse_frame(frame)[0]).accepted:
            server.kill()
            disk.lose_power(share=0)
            acknowledged.set()
        elif first:
            channel.send(end.data([Outgoing(1, range(1), encode(simple()))]))

    async def main():
        host = Host(Mount(disk), loop.time, random, lambda name: FakeWorker(server, lambda: 0.01))
        listeners = [FakeListener(network, server, "collector")]
        server.spawn(Collector(SPOOL, listeners, Policy([SinkPlan("null", NullSink)]), host).run())
        channel.open(on_frame, lambda problem: problem or channel.send(end.probe()))
        await acknowledged.wait()

    loop.run(main())
    return [entry.seq for entry in recover(Mount(disk), SPOOL).entries]


def test_an_acknowledged_record_survives_a_power_cut():
    assert survivors() == [1]


@pytest.mark.parametrize("fault", ["ack-before-sync", "no-directory-sync"])
def test_it_would_not_without_either_sync(fault):
    with planted(fault):
        assert survivors() == []
