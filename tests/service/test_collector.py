"""The service in this process, where a test can see and slow its parts."""

import asyncio

from collector.host import Host
from collector.ranking import Weights
from collector.service.backlog import Backlog
from collector.service.collector import Collector, Policy
from collector.service.lane import SinkPlan
from collector.sinks.null import NullSink
from collector.spool.entry import Entry
from tests.support.outbox import records
from tests.support.trajectories import simple


class NeverCloses:
    problem = None

    def open(self, on_frame):
        pass

    async def close(self):
        await asyncio.Event().wait()


async def test_a_listener_that_is_slow_to_close_leaves_no_sink_open_and_no_lock_held(tmp_path):
    closed = []

    class Sink(NullSink):
        def close(self):
            closed.append(self)

    for listeners in ([NeverCloses()], []):
        service = Collector(tmp_path, listeners, Policy([SinkPlan("null", Sink)]), Host())
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(service.run())
            await service.running.wait()
            running.cancel()
    assert len(closed) == 2


def test_a_checkpoint_looks_at_one_entry_for_each_writer_however_long_the_backlog():
    looks = []

    class Watched(Entry):
        def __getattribute__(self, name):
            looks.append(self)
            return super().__getattribute__(name)

    backlog = Backlog(None, Weights())
    one, other = records([simple()], b"a" * 16) + records([simple()], b"b" * 16)
    for serial in range(1, 1001):
        backlog.add(Watched(serial, (one, other)[serial % 2], 0.0, 0))
    looks.clear()
    assert backlog.first_pending() == ({other.writer: 1, one.writer: 2}, {})
    assert len(set(looks)) == 2
