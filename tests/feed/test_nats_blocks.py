"""A feed reads blocks from a stream, and its acks stay by part."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import collector
from collector.errors import DamagedData
from collector.feed import nats as inlet
from collector.limits import KIB, MIB
from collector.storage.envelope import Envelope
from collector.transport.nats import positions
from collector.transport.nats.positions import pack_position, parse_position, ranges_of
from tests.feed.test_nats_gaps import Loss
from tests.support.jetstream import Reader, names, noise, noise_block, noisy_part, spans_of, store
from tests.support.outbox import mark, until
from tests.support.processes import Collector
from tests.support.trajectories import assert_same

ONE_PARTITION = "?format=2&partitions=1"


def stored_position(broker):
    return broker.last_message("trajectories-positions", "collector.position.*.default.all")


async def read(url, last, ack=()):
    """One life of a learner."""
    async with Reader(url) as reader:
        ids = await reader.through(last)
        reader.ack(names(ack))
    return ids


@pytest.mark.parametrize("size", [10, 200 * KIB])  # in one message, and in several
async def test_a_learner_gets_again_only_the_parts_that_it_did_not_ack(broker, size):
    await store(broker.url + ONE_PARTITION, [noise_block(range(9), size), noise(9)])
    assert await read(broker.url, "t9", ack=[0, 3, 4, 8]) == names(range(10))
    assert await read(broker.url, "t9", ack=[2, 7]) == names([1, 2, 5, 6, 7, 9])
    assert await read(broker.url, "t9", ack=[1, 5, 6]) == names([1, 5, 6, 9])
    assert await read(broker.url, "t9") == ["t9"]
    data = stored_position(broker)
    assert data[4] == 1  # which release 0.1.0 reads
    assert spans_of(parse_position(data, "it").done) == [(1, broker.stored())]


async def test_a_feed_gives_the_rest_of_a_block_intact_and_no_mark(broker):
    await store(f"{broker.url}?format=2", [noise_block(range(100)), mark(101), noise(101)])
    got = []
    for count in (37, 64):
        with collector.subscribe(f"{broker.url}?format=2") as feed:
            for _ in range(count):
                got.append(feed.get(timeout=30))
                feed.ack(got[-1])
    got.sort(key=lambda part: int(part.id[1:]))
    for part, number in zip(got, [*range(100), 101], strict=True):
        assert_same(part, noisy_part(number))


async def test_acked_parts_stay_acked_when_the_number_of_workers_changes(broker):
    await store(f"{broker.url}?format=2&partitions=2", [noise_block(range(60)), noise(60)])
    await read(broker.url, "t60", ack=range(0, 60, 3))
    async with Reader(broker.url, workers=2) as a, Reader(broker.url, worker=1, workers=2) as b:
        await until(lambda: len(a.got) + len(b.got) >= 41)
        assert set(a.ids + b.ids) == set(names([60, *(n for n in range(60) if n % 3)]))
        a.ack(names(range(1, 60, 3))), b.ack(names(range(1, 60, 3)))
    assert set(await read(broker.url, "t60")) == set(names([60, *range(2, 60, 3)]))


async def test_a_refused_part_takes_no_other_with_it(broker):
    await store(broker.url + ONE_PARTITION, [noise_block(range(3))])
    async with Reader(broker.url) as reader:
        await reader.through("t2")
        reader.inlet.update([], [], [(reader.got[1][1], "it does not decode")])
    assert await read(broker.url, "t2") == ["t0", "t2"]


async def test_acked_parts_say_nothing_of_a_block_that_took_a_lost_ones_number(broker):
    await store(broker.url + ONE_PARTITION, [noise(0)])
    loss = Loss(broker)
    await store(broker.url + ONE_PARTITION, [noise_block(range(1, 4))])
    await read(broker.url, "t3", ack=[1, 2])
    loss.happen()
    await store(broker.url + ONE_PARTITION, [noise_block(range(4, 7))])
    assert await read(broker.url, "t6") == names([0, 4, 5, 6])


async def test_past_the_limit_a_block_comes_again_whole(broker, monkeypatch):
    monkeypatch.setattr(positions, "MAX_BLOCKS", 2)
    await store(broker.url + ONE_PARTITION, [noise_block(range(n, n + 2)) for n in (0, 2, 4)])
    await read(broker.url, "t5", ack=[0, 2, 4])
    assert await read(broker.url, "t5") == names([0, 1, 3, 5])


async def test_a_block_counts_as_read_ahead_until_its_last_part_is_taken(broker, monkeypatch):
    monkeypatch.setattr(inlet, "_WAITING_BYTES", MIB)
    await store(broker.url + ONE_PARTITION, [noise_block(range(3), MIB)])
    async with Reader(broker.url, take=False) as reader:
        await reader.through("t2")
        tickets = [ticket for _, ticket in reader.got]
        reader.inlet.update(tickets[1:], [], [])
        assert not reader.inlet._room.is_set()
        reader.inlet.update(tickets[:1], [], [])
        assert reader.inlet._records.waiting_bytes == 0


async def test_one_pull_of_tiny_parts_is_not_all_read_ahead(broker, monkeypatch):
    monkeypatch.setattr(inlet, "_WAITING_BYTES", 100 * KIB)
    monkeypatch.setattr(inlet, "_MOST_WAITING_BYTES", 200 * KIB)
    blocks = [noise_block(range(n, n + 100)) for n in range(0, 2000, 100)]
    await store(broker.url + ONE_PARTITION, blocks)
    async with Reader(broker.url, take=False) as reader:
        await until(lambda: reader.got)
        assert len(reader.got) <= 300
        reader.take_all()
        assert await reader.through("t1999") == names(range(2000))


def test_blocks_go_from_an_actor_through_the_broker_to_a_learner(broker, tmp_path):
    service = Collector(tmp_path / "collector", broker.url + ONE_PARTITION, url=broker.url)
    sent = [noisy_part(n, 3 * KIB) for n in range(1000)]
    try:
        service.start()
        with collector.Client(broker.url) as client:
            ids = [client.publish(part.steps) for part in sent]
        with collector.subscribe(broker.url) as feed:
            got = [feed.get(timeout=30) for _ in sent]
    finally:
        service.kill()
    assert [part.id for part in got] == ids
    assert [t.steps["noise"].tobytes() for t in got] == [t.steps["noise"].tobytes() for t in sent]
    assert broker.stored() < len(sent)


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), max_size=4),
    st.dictionaries(st.integers(1, 40), st.integers(1, 1 << 200)),
    st.integers(100, 1000),
)
def test_a_stored_position_fits_its_limit_and_claims_nothing_new(pairs, parts_done, limit):
    done = ranges_of(pairs)
    unfinished = {seq: bits for seq, bits in parts_done.items() if seq not in done}
    assert parse_position(pack_position(7, done, MIB, parts_done), "it").parts_done == unfinished
    data = pack_position(7, done, limit, parts_done)
    stored = parse_position(data, "it")
    assert len(data) <= limit
    assert (stored.identity, stored.done.runs()) == (7, done.runs())
    assert stored.parts_done.items() <= unfinished.items()


@pytest.mark.parametrize("cut", [1, 3, 13, 20, 32])
def test_a_position_whose_sizes_do_not_add_up_is_damaged(cut):
    body = pack_position(7, ranges_of([(1, 5)]), KIB, {9: 0x101})[16:-cut]
    with pytest.raises(DamagedData):
        parse_position(Envelope(b"RLPO").prefix(2, body) + body, "it")


@given(st.integers(0, 3), st.lists(st.sampled_from([bytes(4), b"\1\0\0\0", b"\xff" * 4, b"\7"])))
def test_any_position_with_a_right_checksum_is_read_or_called_damaged(spans, words):
    body = bytes(8) + spans.to_bytes(4, "little") + b"".join(words)
    try:
        stored = parse_position(Envelope(b"RLPO").prefix(2, body) + body, "it")
    except DamagedData:
        return
    assert len(pack_position(7, stored.done, MIB, stored.parts_done)) <= 16 + len(body)
