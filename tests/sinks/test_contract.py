"""What every sink promises its lane.

To add a sink, write a context manager that yields a `Case`, and list it in `CASES`.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from random import Random

import numpy as np
import pytest

from collector.dataset.read import read_parts
from collector.feed.feed import subscribe
from collector.host import Host
from collector.sinks.base import Sink, key_of
from collector.sinks.bucket import BucketSink
from collector.sinks.files import FileSink
from collector.sinks.null import NullSink
from collector.sinks.zmq import ZmqSink
from collector.storage.object_store import BucketUrl
from collector.trajectory import Trajectory, split
from collector.transport.address import Address
from collector.transport.zmq.channel import ZmqChannel
from tests.support.jetstream import nats_destination
from tests.support.minio import BUCKET, Minio, skip_without_minio
from tests.support.outbox import WRITER, MemoryOutbox, block, mark, records, running, until
from tests.support.processes import free_url
from tests.support.trajectories import assert_same, every_kind, simple


@dataclass
class Case:
    sink: Sink
    # The parts that the destination's reader has got so far, in order. None if it keeps nothing.
    arrived: Callable[[], list[Trajectory]] | None
    keeps_order_in_blocks: bool = True  # otherwise only that of each episode's parts


@contextmanager
def null(folder):
    yield Case(NullSink(), None)


@contextmanager
def files(kind, folder):
    sink = FileSink(kind, folder, {"roll-seconds": "0.02"}, Host())
    yield Case(sink, lambda: list(read_parts(folder)))


@contextmanager
def bucket(folder):
    skip_without_minio()
    with Minio(folder / "minio") as minio:
        url = BucketUrl.parse(f"s3://{BUCKET}/a")
        sink = BucketSink(url, folder / "spool", {"roll-seconds": "0.02"}, Host())
        yield Case(sink, lambda: minio.parts("a"))


@contextmanager
def nats(folder):
    with nats_destination(folder) as (sink, arrived):
        yield Case(sink, arrived)


@contextmanager
def nats_blocks(folder):
    with nats_destination(folder, "?format=2") as (sink, arrived):
        yield Case(sink, arrived, keeps_order_in_blocks=False)


@contextmanager
def zmq(folder):
    url, got = free_url(), []
    with subscribe(url) as feed:

        def learn():
            for trajectory in feed:
                got.append(trajectory)
                feed.ack(trajectory)

        learner = threading.Thread(target=learn)
        learner.start()
        yield Case(ZmqSink(partial(ZmqChannel, Address.parse(url)), Random(0)), lambda: got)
    learner.join()


CASES = {
    "null": null,
    "nats": nats,
    "nats-blocks": nats_blocks,
    "zmq": zmq,
    "arrow": partial(files, "arrow"),
    "csv": partial(files, "csv"),
    "bucket": bucket,
}


@pytest.fixture(params=CASES)
async def case(request, tmp_path):
    with CASES[request.param](tmp_path) as made:
        made.sink.prepare()
        yield made
        made.sink.close()


async def drain(case, outbox):
    outbox.close()
    await asyncio.wait_for(case.sink.run(outbox), 60)
    assert not outbox.taken
    assert not outbox.waiting


async def assert_arrived(case, sent, in_blocks=False):
    """Each part once, intact, and in its actor's order."""
    if case.arrived is None:
        return
    await until(lambda: len(case.arrived()) >= len(sent))
    is_divided = in_blocks and not case.keeps_order_in_blocks
    grouped = partial(sorted, key=attrgetter("id" if is_divided else "actor_id"))
    for got, want in zip(grouped(case.arrived()), grouped(sent), strict=True):
        assert_same(got, want)


async def test_it_settles_everything_and_returns_once_finished(case):
    sent = [simple(0), every_kind(), simple(1, steps=0), *split(simple(2, steps=40), 256)]
    outbox = MemoryOutbox(given := records(sent))
    await drain(case, outbox)
    assert sorted(outbox.settled) == list(map(key_of, given))
    await assert_arrived(case, sent)


async def test_it_returns_when_there_was_nothing_to_do(case):
    await drain(case, MemoryOutbox())


async def test_it_delivers_a_lone_record_without_waiting_for_more(case):
    outbox = MemoryOutbox()
    async with running(case.sink, outbox) as task:
        for seq in (1, 2):
            outbox.put(records([simple(seq)], first=seq))
            await until(lambda seq=seq: len(outbox.settled) == seq)
        assert outbox.problems[-1] is None
        outbox.close()
        await asyncio.wait_for(task, 60)
    await assert_arrived(case, [simple(1), simple(2)])


async def test_it_keeps_each_writers_order(case):
    def episodes(actor):
        plain = [simple(n, actor_id=actor) for n in range(60)]
        return [replace(t, final={}) if n % 3 else t for n, t in enumerate(plain)]

    sent = {actor: episodes(actor) for actor in "abc"}
    queues = [records(sent[actor], actor.encode() * 16) for actor in sent]
    await drain(case, MemoryOutbox(r for turn in zip(*queues, strict=True) for r in turn))
    await assert_arrived(case, [t for actor in sent for t in sent[actor]])


async def test_a_record_larger_than_any_window_goes_through(case):
    noise = np.frombuffer(np.random.default_rng(0).bytes(5 << 20), np.int64).reshape(-1, 1024)
    sent = [simple(0), Trajectory(id="large", actor_id="actor", steps={"x": noise}), simple(1)]
    await drain(case, MemoryOutbox(records(sent)))
    await assert_arrived(case, sent)


async def test_a_cancelled_run_loses_nothing_and_can_run_again(case):
    sent = [simple(n) for n in range(40)]
    given, outbox = records(sent), MemoryOutbox()
    for start in range(0, 40, 10):
        async with running(case.sink, outbox):
            outbox.put(given[start : start + 10])
            await until(lambda: outbox.taken or not outbox.waiting)
            await asyncio.sleep(start / 1000)
    await drain(case, outbox)
    assert sorted(outbox.settled) == list(map(key_of, given))
    await assert_arrived(case, sent)


def numbered(count):
    return [(WRITER, seq) for seq in range(1, count + 1)]


async def test_it_settles_each_part_of_a_block_and_passes_on_no_mark(case):
    dense = [simple(n, steps=n % 5) for n in range(40)]
    mixed = [replace(every_kind(), id=f"kind-{n}") for n in range(3)]
    *parts, ending = split(simple(40, steps=90), 256)
    sent = [*dense, *mixed, *parts, ending]
    given = [block(dense), block(mixed, first=41), block(parts, first=44)]
    outbox = MemoryOutbox([*given, mark(len(sent)), *records([ending], first=len(sent) + 1)])
    await drain(case, outbox)
    assert sorted(outbox.settled) == numbered(len(sent) + 1)
    await assert_arrived(case, sent, in_blocks=True)


async def test_a_block_larger_than_any_window_goes_through(case):
    noise = np.frombuffer(np.random.default_rng(0).bytes(10 << 20), np.int64).reshape(640, 1, -1)
    sent = [Trajectory(id=f"e{n}", actor_id="a", steps={"x": x}) for n, x in enumerate(noise)]
    outbox = MemoryOutbox([block(sent)])
    await drain(case, outbox)
    assert sorted(outbox.settled) == numbered(640)
    await assert_arrived(case, sent, in_blocks=True)


async def test_a_cancelled_run_loses_no_part_of_a_block(case):
    sent, outbox = [simple(n) for n in range(400)], MemoryOutbox()
    for start in range(0, 400, 100):
        async with running(case.sink, outbox):
            outbox.put([block(sent[start : start + 100], first=start + 1)])
            await until(lambda: outbox.taken or not outbox.waiting)
            await asyncio.sleep(start / 10_000)
    await drain(case, outbox)
    assert sorted(outbox.settled) == numbered(400)
    await assert_arrived(case, sent, in_blocks=True)
