"""A feed counts a number as done only if it saw that very message, or the stream has none there."""

import asyncio
import gc
import shutil
import tracemalloc
from contextlib import AsyncExitStack

import pytest
from xxhash import xxh3_64_intdigest

from collector.errors import Unavailable
from collector.feed import nats as inlet
from collector.feed import nats_records
from collector.limits import KIB
from collector.transport.address import Address
from collector.transport.nats import consumer
from collector.transport.nats.positions import pack_position, parse_position, ranges_of
from collector.transport.nats.subjects import partition_of
from collector.wire.chunks import cut
from tests.support.jetstream import (
    SUBJECT,
    Backlog,
    Reader,
    chunks,
    fill,
    names,
    noise,
    spans_of,
    store,
)
from tests.support.outbox import until

PURGE = "$JS.API.STREAM.PURGE.trajectories"


@pytest.fixture
def short_reads(monkeypatch):
    """A reader that takes nothing then stops after a message or two."""
    monkeypatch.setattr(inlet, "_WAITING_BYTES", 1)
    monkeypatch.setattr(inlet, "_PULL_BYTES", 2 * KIB)


def team(url, workers, **options):
    return [Reader(url, worker=n, workers=workers, **options) for n in range(workers)]


async def read_and_ack(url, workers, last):
    """All that a name gets, up to the records `last`, of which each partition must have one."""
    async with AsyncExitStack() as stack:
        readers = [await stack.enter_async_context(reader) for reader in team(url, workers)]
        await until(lambda: set(last) <= {id for reader in readers for id in reader.ids})
        for reader in readers:
            reader.ack()
    return {id for reader in readers for id in reader.ids}


def in_partition(partition, numbers):
    return [n for n in numbers if partition_of(noise(n), 2) == partition]


def last_of_each(numbers):
    return names(in_partition(partition, numbers)[-1] for partition in (0, 1))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("then_the_rest", [False, True])
async def test_a_purge_of_one_partition_hides_nothing_of_another(
    broker, short_reads, workers, then_the_rest
):
    # The last ones are all of the purged partition. Once those go too, no message follows the jump.
    numbers = [*range(40), *in_partition(0, range(40, 60))]
    await store(f"{broker.url}?partitions=2", map(noise, numbers))
    async with AsyncExitStack() as stack:
        readers = team(broker.url, workers, take=False)
        for reader in readers:
            await stack.enter_async_context(reader)
        await until(lambda: all(reader.got for reader in readers))
        broker.request(PURGE, {"filter": SUBJECT, "seq": 42})
        if then_the_rest:
            broker.request(PURGE, {"filter": SUBJECT})
        for reader in readers:
            reader.take_all()
        wanted = set(names(in_partition(1, numbers) + ([] if then_the_rest else numbers[41:])))
        await until(lambda: wanted <= {id for reader in readers for id in reader.ids}, 30)


async def test_a_position_stays_one_span_across_purged_numbers(broker):
    await store(f"{broker.url}?partitions=2", map(noise, range(40)))
    broker.request(PURGE, {"filter": SUBJECT})
    kept = in_partition(1, range(40))
    assert await read_and_ack(broker.url, 1, names(kept[-1:])) == set(names(kept))
    data = broker.last_message("trajectories-positions", "collector.position.*.default.all")
    assert spans_of(parse_position(data, "it")[1]) == [(1, kept[-1] + 2)]


class Loss:
    """Takes the stream back to this moment, as a power cut can. The positions stay."""

    def __init__(self, broker):
        self._broker, self._copy = broker, broker.folder / "copy"
        [self._files] = broker.store.glob("jetstream/*/streams/trajectories")
        broker.stop()
        shutil.copytree(self._files, self._copy)
        broker.start()

    def happen(self):
        self._broker.stop()
        shutil.rmtree(self._files)
        shutil.copytree(self._copy, self._files)
        self._broker.start()


@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 2), (2, 1), (2, 2)])
async def test_a_name_gets_the_messages_that_took_the_numbers_of_lost_ones(broker, before, after):
    await store(f"{broker.url}?partitions=2", map(noise, range(10)))
    loss = Loss(broker)
    await store(broker.url, map(noise, range(10, 30)))
    await read_and_ack(broker.url, before, last_of_each(range(30)))
    loss.happen()
    new = range(100, 140)
    await store(broker.url, map(noise, new))
    assert await read_and_ack(broker.url, after, last_of_each(new)) == set(names(new))
    await store(broker.url, map(noise, range(200, 210)))
    got = await read_and_ack(broker.url, before, last_of_each(range(200, 210)))
    assert got == set(names(range(200, 210)))


async def test_a_running_feed_gets_them_too_and_its_late_acks_do_not_cover_them(
    broker, monkeypatch
):
    await store(broker.url, map(noise, range(3)))
    loss = Loss(broker)
    await store(broker.url, map(noise, range(3, 6)))
    monkeypatch.setattr("collector.transport.nats.connection.RETRY_SECONDS", 2)
    async with Reader(broker.url) as reader:
        await reader.through("t5")
        reader.ack(names(range(3)))
        loss.happen()
        await store(broker.url, map(noise, range(10, 16)))  # before the feed is back
        assert await reader.through("t15") == names([*range(6), *range(10, 16)])
        reader.ack(names(range(3, 6)))
    async with Reader(broker.url) as again:
        assert await again.through("t15") == names(range(10, 16))


async def test_reclaim_keeps_the_messages_that_took_the_numbers_of_lost_ones(broker):
    url = f"{broker.url}?max-bytes=1MiB&partitions=1&reclaim"
    await store(url, [noise(0)])
    loss = Loss(broker)
    await store(url, map(noise, range(1, 6)))
    await read_and_ack(url, 1, ["t5"])
    loss.happen()
    backlog = Backlog([noise(n, 100 * KIB) for n in range(10, 30)])
    with pytest.raises(Unavailable, match="is full"):
        await backlog.drain_into(url)
    assert backlog.counts["reclaimed"] == 1


async def test_a_position_without_a_header_covers_what_was_stored_before_it(broker):
    await store(broker.url, map(noise, range(4)))
    identity = xxh3_64_intdigest(broker.stream()["config"]["description"].encode())
    await read_and_ack(broker.url, 1, ["t3"])
    position = pack_position(identity, ranges_of([(1, 2), (3, 7)]), KIB)
    broker.request("collector.position.trajectories.default.all", position)
    await store(broker.url, map(noise, range(4, 8)))
    async with Reader(broker.url) as reader:
        assert await reader.through("t7") == names([1, 4, 5, 6, 7])


async def test_a_running_feed_is_known_again_to_a_broker_that_lost_its_position(broker):
    await store(broker.url, [noise(0)])
    async with Reader(broker.url) as reader:
        await reader.through("t0")
        await until(lambda: broker.stored("trajectories-positions"))
        broker.request(f"{PURGE}-positions")
        broker.restart()
        await until(lambda: broker.stored("trajectories-positions"), 30)


@pytest.mark.parametrize("order", ["a0 b0 b1 b2", "a0 a1 b0 a2 b1 b2"])
async def test_a_second_attempt_is_kept_until_its_record_is_acknowledged(broker, order):
    pieces = chunks(noise(0, 2500), 1000)
    await fill(broker, [pieces[int(chunk[1])] for chunk in order.split()])
    async with Reader(broker.url) as reader:
        assert await reader.through("t99") == ["t0", "t99"]
    broker.request(PURGE, {"seq": 2})
    async with Reader(broker.url) as again:
        assert await again.through("t99") == ["t0", "t99"]
        again.ack()
    data = broker.last_message("trajectories-positions", "collector.position.*.default.all")
    assert spans_of(parse_position(data, "it")[1]) == [(1, len(order.split()) + 2)]


async def test_a_second_attempt_is_read_if_the_first_is_purged_under_the_reader(
    broker, monkeypatch
):
    monkeypatch.setattr(nats_records, "_UNFINISHED_BYTES", 1)
    a, other = (chunks(noise(n, 2500), 1000) for n in range(2))
    await fill(broker, [a[0], other[0]])
    async with Reader(broker.url) as reader:
        await reader.through("t99")
        broker.request(PURGE, {"seq": 2})
        for payload in a:
            broker.request(SUBJECT, payload)
        await until(lambda: "t0" in reader.ids, 30)


async def test_a_record_that_the_reader_had_to_forget_is_not_done(broker, monkeypatch):
    a, b, c = (chunks(noise(n, 2500), 1000) for n in range(3))
    await fill(broker, [a[0], b[0], c[0], b[1], b[2], c[1], c[2], a[1], a[2]])
    with monkeypatch.context() as patch:
        patch.setattr("collector.transport.nats.unfinished.MAX_RECORDS", 2)
        async with Reader(broker.url) as reader:
            assert await reader.through("t99") == ["t1", "t2", "t99"]
            reader.ack({"t1", "t2"})
    async with Reader(broker.url) as again:
        assert await again.through("t99") == ["t0", "t99"]


async def test_full_pulls_are_not_taken_for_a_loss(broker, monkeypatch, caplog):
    """From nats-server 2.10 on, "409 Batch Completed" follows each. Here it is always slow."""
    on_message, slow = consumer.Consumer._on_message, []

    def with_the_next_message(self, message):
        slow.append(message)
        while slow and "Batch Completed" not in str(message.headers):
            on_message(self, slow.pop(0))

    monkeypatch.setattr(consumer.Consumer, "_on_message", with_the_next_message)
    monkeypatch.setattr(consumer, "_PULL_MESSAGES", 4)
    await store(broker.url, map(noise, range(20)))
    async with Reader(broker.url) as reader:
        assert await reader.through("t19") == names(range(20))
    assert not caplog.records


async def test_pulls_that_run_out_as_a_message_comes_are_not_taken_for_an_outage(
    broker, monkeypatch, caplog
):
    monkeypatch.setattr(consumer, "_PULL_SECONDS", 0.005)
    monkeypatch.setattr(consumer, "_LATE_SECONDS", 0.05, raising=False)
    await store(f"{broker.url}?partitions=1", [])
    async with Reader(broker.url) as reader:
        payloads = [chunks(noise(n), KIB)[0] for n in range(1500)]
        await asyncio.to_thread(broker.publish, SUBJECT, payloads)
        assert await reader.through("t1499") == names(range(1500))
    assert not caplog.records


@pytest.mark.parametrize("options", ["", "?observe"])
async def test_an_inlet_keeps_nothing_for_records_that_are_never_acknowledged(
    broker, monkeypatch, options
):
    monkeypatch.setattr("collector.transport.nats.unfinished.MAX_RECORDS", 50)
    monkeypatch.setattr(consumer, "_PULL_MESSAGES", 50)
    stream = {"name": "trajectories", "subjects": [SUBJECT], "discard": "new", "max_msg_size": KIB}
    broker.request("$JS.API.STREAM.CREATE.trajectories", stream)
    source = inlet.NatsInlet(Address.parse(broker.url + options), "default", 0, 1)
    seen = 0

    def take_and_drop(arrivals):
        nonlocal seen
        seen += len(arrivals)
        tickets = [ticket for _, (ticket,) in arrivals]
        asyncio.get_running_loop().call_soon(source.update, tickets, [], [])

    async def held_after(numbers):
        """Whole records of one chunk and of two, and as many that are never finished."""
        abandoned = (cut(n.to_bytes(16), bytes(20), 0, 10) for n in numbers)
        await asyncio.to_thread(broker.publish, SUBJECT, abandoned)
        await store(broker.url, (noise(n, n % 2 * KIB) for n in numbers))
        await until(lambda: seen == numbers.stop)
        await asyncio.sleep(0.05)
        gc.collect()
        ours = [tracemalloc.Filter(True, f"*/collector/{f}/*") for f in ("feed", "transport")]
        ours.append(tracemalloc.Filter(True, "*/collector/wire/chunks.py"))
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)

    tracemalloc.start()
    source.open(take_and_drop)
    try:
        first = await held_after(range(200))
        assert await held_after(range(200, 1000)) - first < 20 * KIB
    finally:
        tracemalloc.stop()
        await source.close()
