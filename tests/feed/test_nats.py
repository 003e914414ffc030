import asyncio
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector import subscribe
from collector.errors import DamagedData, NewerFormat
from collector.feed import nats as inlet
from collector.feed import nats_records
from collector.limits import KIB, MIB
from collector.transport.nats import consumer
from collector.transport.nats.positions import Position, pack_position, parse_position, ranges_of
from collector.wire.chunks import cut
from tests.support.jetstream import SUBJECT, Reader, chunks, fill, names, noise, spans_of, store
from tests.support.nats import Broker
from tests.support.outbox import until


async def test_it_may_start_before_the_broker_and_the_stream(tmp_path):
    late = Broker(tmp_path)
    async with Reader(late.url) as reader:
        await until(lambda: "connection refused" in reader.inlet.problem)
        with late:
            await until(lambda: "no stream named trajectories" in reader.inlet.problem)
            await store(late.url, [noise(0)])
            await reader.through("t0")
            assert reader.inlet.problem is None
        await until(lambda: reader.inlet.problem)


async def test_a_known_name_gets_exactly_the_unacknowledged_and_a_new_one_gets_all(broker):
    await store(broker.url, map(noise, range(1500)))
    held = names([0, 7, 8, 900, 1499])
    async with Reader(broker.url) as first:
        assert await first.through("t1499") == names(range(1500))
        first.ack(set(first.ids) - set(held))
    async with Reader(broker.url) as again, Reader(broker.url, "other") as other:
        assert await again.through("t1499") == held
        assert await other.through("t1499") == names(range(1500))
    assert broker.stream()["state"]["consumer_count"] == 0


async def test_what_is_held_stays_held_across_a_restart_of_the_broker(broker):
    await store(broker.url, map(noise, range(3)))
    async with Reader(broker.url) as reader:
        await reader.through("t2")
        broker.kill()
        reader.ack({"t0", "t2"})
        broker.start()
        await store(broker.url, [noise(3)])
        assert await reader.through("t3") == names(range(4))
    async with Reader(broker.url) as again:
        assert await again.through("t3") == ["t1", "t3"]


async def test_an_observer_leaves_no_trace(broker):
    await store(broker.url, [noise(0)])
    for _ in range(2):
        async with Reader(f"{broker.url}?observe") as observer:
            await observer.through("t0")
            observer.ack()
    assert broker.stream("trajectories-positions") is None


async def test_workers_divide_groups_and_episodes_whole(broker):
    grouped = [noise(n, group_id=f"g{n % 20}") for n in range(100)]
    parts = [noise(n, id=f"e{n % 20}", part=n // 20 - 5) for n in range(100, 160)]
    await store(broker.url, grouped + parts)
    a, b, c = workers = [Reader(broker.url, worker=n, workers=3) for n in range(3)]
    async with a, b, c:
        await until(lambda: sum(len(worker.got) for worker in workers) == 160)
    shares = [
        {record.value("group_id") or record.id for record, _ in worker.got} for worker in workers
    ]
    assert all(shares)
    assert sum(map(len, shares)) == 40


async def test_a_name_keeps_its_place_when_its_number_of_workers_changes(broker):
    await store(broker.url, map(noise, range(60)))
    async with Reader(broker.url) as alone:
        await alone.through("t59")
        alone.ack(names(range(0, 60, 3)))
    async with Reader(broker.url, workers=2) as a, Reader(broker.url, worker=1, workers=2) as b:
        await until(lambda: len(a.got) + len(b.got) >= 40)
        assert set(a.ids + b.ids) == set(names(n for n in range(60) if n % 3))
        a.ack(names(range(1, 60, 3))), b.ack(names(range(1, 60, 3)))
    async with Reader(broker.url) as alone:
        assert await alone.through("t59") == names(range(2, 60, 3))


async def test_a_worker_beyond_the_partitions_says_so(broker):
    await store(f"{broker.url}?partitions=2", [])
    async with Reader(broker.url, worker=2, workers=3) as reader:
        await until(lambda: "has 2 partitions" in reader.inlet.problem)


async def test_it_reads_ahead_only_so_far(broker, monkeypatch):
    monkeypatch.setattr(inlet, "_WAITING_BYTES", MIB)
    monkeypatch.setattr(inlet, "_PULL_BYTES", MIB)
    await store(broker.url, (noise(n, 100 * KIB) for n in range(60)))
    async with Reader(broker.url, take=False) as reader:
        await until(lambda: len(reader.got) >= 10)
        await asyncio.sleep(0.2)
        assert len(reader.got) <= 21
        taken = 0
        while taken < 60:
            await until(lambda: len(reader.got) > taken)  # noqa: B023
            reader.inlet.update([reader.got[taken][1]], [], [])
            taken += 1
    assert reader.ids == names(range(60))


async def test_a_message_larger_than_a_pull_gets_through(broker, monkeypatch):
    monkeypatch.setattr(inlet, "_PULL_BYTES", 10 * KIB)
    await store(broker.url, [noise(0), noise(1, 2 * MIB), noise(2)])
    async with Reader(broker.url) as reader:
        assert await reader.through("t2") == names(range(3))


@pytest.mark.parametrize("budget", [MIB, 1])
async def test_interleaved_and_abandoned_attempts_arrive_once(broker, monkeypatch, budget):
    monkeypatch.setattr(nats_records, "_UNFINISHED_BYTES", budget)
    records = [noise(n, 2500) for n in range(3)]
    a, b, never = (chunks(record, 1000) for record in records)
    resent = chunks(records[0], 700)
    await fill(broker, [a[0], b[0], never[0], a[2], b[1], *resent[:2], b[2], *resent[2:]])
    async with Reader(broker.url) as reader:
        assert await reader.through("t99") == ["t1", "t0", "t99"]
        assert [bytes(record.data) for record, _ in reader.got[1::-1]] == [
            record.data for record in records[:2]
        ]
        reader.ack({"t1"})
    for payload in never[1:]:
        broker.request(SUBJECT, payload)
    async with Reader(broker.url) as again:
        assert await again.through("t2") == ["t0", "t99", "t2"]


async def test_damage_is_skipped_for_good_and_a_newer_format_is_kept(broker, caplog):
    [whole] = chunks(noise(0), KIB)
    newer = whole[:4] + b"\2" + whole[5:]
    await fill(broker, [b"", b"junk", whole[:-1], cut(bytes(16), b"no record", 0, 99), newer])
    for skipped in (5, 1):
        async with subscribe(broker.url) as feed:
            assert (await anext(aiter(feed))).id == "t99"
            assert feed.stats.refused == skipped
    assert "message 3 of the stream trajectories" in caplog.text
    assert "format version 2" in caplog.text
    assert all(entry.levelno == logging.WARNING and not entry.exc_info for entry in caplog.records)


async def test_a_refused_record_does_not_come_again(broker):
    await store(broker.url, [noise(0), noise(1)])
    async with Reader(broker.url) as reader:
        await reader.through("t1")
        reader.inlet.update([], [], [(reader.got[0][1], "it does not decode")])
    async with Reader(broker.url) as again:
        assert await again.through("t1") == ["t1"]


async def test_a_stream_that_was_made_anew_is_read_from_its_start(broker, monkeypatch):
    monkeypatch.setattr(consumer, "REQUEST_SECONDS", 0.5)
    await store(broker.url, map(noise, range(3)))
    async with Reader(broker.url, "stopped") as stopped:
        await stopped.through("t2")
        stopped.ack()
    async with Reader(broker.url, "running") as running:
        await running.through("t2")
        running.ack()
        broker.request("$JS.API.STREAM.DELETE.trajectories")
        await store(broker.url, map(noise, range(3, 9)))
        assert await running.through("t8") == names(range(9))
    async with Reader(broker.url, "stopped") as stopped:
        assert await stopped.through("t8") == names(range(3, 9))


async def test_a_damaged_position_only_causes_repeats(broker):
    await store(broker.url, [noise(0)])
    async with Reader(broker.url) as reader:
        await reader.through("t0")
        reader.ack()
    broker.request("collector.position.trajectories.default.all", b"junk")
    async with Reader(broker.url) as again:
        await again.through("t0")


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30))))
def test_spans_are_a_set(pairs):
    numbers = {n for first, end in pairs for n in range(first, end)}
    identity, spans, _ = parse_position(pack_position(7, ranges_of(pairs), KIB), "it")
    assert (identity, {n for n in range(32) if n in spans}) == (7, numbers)
    assert spans.next_gap() == min(set(range(1, 32)) - numbers)
    assert all(end not in spans for _, end in spans_of(spans))


def test_a_position_that_does_not_fit_keeps_its_longest_spans():
    data = pack_position(7, ranges_of([(1, 2), (3, 9), (10, 12), (20, 30)]), 60)
    assert spans_of(parse_position(data, "it")[1]) == [(3, 9), (20, 30)]


def test_a_position_is_checked():
    data = pack_position(7, ranges_of([(1, 5)]), KIB)
    with pytest.raises(NewerFormat, match="version 3"):
        parse_position(data[:4] + b"\3" + data[5:], "it")
    with pytest.raises(DamagedData):
        parse_position(data[:-1] + b"\1", "it")


def test_a_position_with_too_many_spans_forgets_the_shortest(monkeypatch):
    monkeypatch.setattr("collector.transport.nats.positions.MAX_SPANS", 2)
    position = Position("all")
    for span in [(1, 2), (3, 9), (10, 12), (13, 13), (20, 30), (40, 41)]:
        position.mark_done(*span)
    assert spans_of(position.done) == [(3, 9), (20, 30)]
