"""Sequences of faults that once broke a promise.

They are written out, since a seed tells another story as soon as the code or the mishaps change.
"""

import asyncio
import errno
from contextlib import suppress
from pathlib import Path
from random import Random
from unittest.mock import patch

from collector.spool.checkpoint import CheckpointWriter
from collector.spool.entry import Entry
from collector.spool.log import LogWriter, SyncFailed
from collector.spool.recovery import recover
from collector.wire.codec import encode
from collector.wire.record import parse
from tests.simulation.actors import Actor
from tests.simulation.destinations import Remote
from tests.simulation.disk import Disk, Mount
from tests.simulation.node import Node
from tests.simulation.world import World
from tests.support.trajectories import simple


def test_a_mark_lost_in_a_failed_sync_cuts_nothing_that_recovery_has_kept():
    root, records = Path("/"), [parse(encode(simple(n), seq=n)) for n in (1, 2)]
    for seed in range(20):  # which sectors the failed sync loses
        disk = Disk(Random(seed))
        log = LogWriter(Mount(disk), root)
        for disk.sync_failure_rate, record in enumerate(records):
            with suppress(SyncFailed):
                log.append(1, [(Entry(record.seq, record, 0.0, 0), record)])
        disk.sync_failure_rate = 0
        assert len(recover(Mount(disk), root).entries) == 2  # so a resend of 2 is acknowledged
        disk.lose_power(share=0)
        assert len(recover(Mount(disk), root).entries) == 2


def tell(story):
    """Run `story(node, sink)` in place of the random mishaps, then heal and audit as ever."""

    class Told(World):
        def _lay_out(self):
            self.poison, self.has_one_way = 0, True
            self.nodes.append(Node(self, "collector", [Remote(self), Remote(self, "other")]))
            self.nodes[0].limit = 1 << 30
            self.actors.append(Actor(self, "actor", 0.1))

        async def _storm(self):
            await asyncio.sleep(1)
            await story(self.nodes[0], self.nodes[0].destinations[0])

    Told(0).run()


def test_a_replayed_dead_letter_follows_its_sink_through_a_move_and_a_restart():
    async def story(node, sink):
        await asyncio.sleep(1.1)  # until just after the operator's round
        while not list(node.letters()):
            sink.trouble = 0.3
            await asyncio.sleep(0.05)
        sink.trouble = 0
        await asyncio.sleep(0.7)
        sink.stalled_until = 30
        await asyncio.sleep(6)  # for the operator to replay it
        sink.move()
        node.reload()
        await asyncio.sleep(15)
        node.crash(power=False)

    tell(story)


def test_a_sink_that_is_back_gets_what_came_before_any_checkpoint_said_so():
    async def story(node, sink):
        sink.stalled_until = 20
        await asyncio.sleep(2)
        node.absent, sink.owed_since = {sink}, None
        node.reload()
        await asyncio.sleep(2)
        with patch.object(CheckpointWriter, "write", side_effect=OSError(errno.EIO, "failed")):
            node.absent = set()
            node.crash(power=False)
            await asyncio.sleep(3)
            node.crash(power=False)

    tell(story)


def test_a_replayed_dead_letter_that_is_being_synced_follows_its_sink_through_a_move():
    async def story(node, sink):
        await asyncio.sleep(1.1)  # until just after the operator's round
        while not list(node.letters()):
            sink.trouble = 0.3
            await asyncio.sleep(0.05)
        sink.trouble = 0
        spool, append = node.collector.spool, node.collector.spool.append

        def append_then_move(record, route):
            append(record, route)
            if route and len(sink.names) == 1:
                node.disk.capacity = 0  # until the story's end
                sink.move()
                node.reload()

        with patch.object(spool, "append", append_then_move):
            await asyncio.sleep(6)
        assert len(sink.names) == 2

    tell(story)
