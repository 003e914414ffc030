"""How a block enters a stream: as plain records, or as a smaller block for each partition."""

import asyncio

import pytest

from collector.errors import BadMessage, CollectorError, Unavailable
from collector.limits import KIB, MIB
from collector.sinks import nats as sink
from collector.transport.nats.subjects import partition_of
from collector.wire.codec import decode
from collector.wire.subsets import as_version_1, subset
from tests.support.jetstream import Backlog, Reader, names, noise, noise_block, noisy_part, store
from tests.support.outbox import WRITER, block, mark, until
from tests.support.trajectories import assert_same

FORMATS = pytest.mark.parametrize("format_", ["format=1", "format=2"])


async def all_of(url, count):
    async with Reader(url) as reader:
        await until(lambda: len(reader.got) >= count)
    return reader


async def test_without_the_option_only_a_mark_is_of_version_2(broker):
    given = noise_block(range(5))
    await store(broker.url, [given, mark(6)])
    *parts, last = [record for record, _ in (await all_of(broker.url, 6)).got]
    assert [bytes(part.data) for part in parts] == [as_version_1(given, n) for n in range(5)]
    assert bytes(last.data) == mark(6).data


async def test_a_block_is_divided_by_the_partition_of_each_part(broker):
    sent = [noisy_part(n, group_id=f"g{n % 7}" if n % 2 else None) for n in range(100)]
    url = f"{broker.url}?format=2&partitions=4"
    await store(url, [block(sent)])
    assert broker.stored() == 4
    for worker in range(4):
        wanted = [
            (n + 1, part)
            for n, part in enumerate(sent)
            if partition_of(noise(n, group_id=part.group_id), 4) == worker
        ]
        async with Reader(url, worker=worker, workers=4) as reader:
            await reader.through(wanted[-1][1].id)
        record = reader.got[0][0]
        assert list(record.seqs) == [seq for seq, _ in wanted]
        for place, (_, part) in enumerate(wanted):
            assert_same(decode(record, place), part)


async def test_the_broker_drops_a_resent_block_only_if_it_is_cut_the_same(broker):
    whole, url = noise_block(range(6)), f"{broker.url}?format=2&partitions=1"
    for given in (subset(whole, [range(2)]), whole, whole, subset(whole, [range(1), range(5, 6)])):
        await store(url, [given])
    assert (await all_of(url, 10)).ids == names([0, 1, *range(6), 0, 5])
    assert broker.stored() == 3


@FORMATS
async def test_only_the_part_that_is_larger_than_the_stream_is_a_dead_letter(broker, format_):
    backlog = Backlog([block([noisy_part(n, 2 * MIB if n == 4 else 10) for n in range(9)])])
    await backlog.drain_into(f"{broker.url}?max-bytes=1MiB&{format_}")
    assert list(backlog.rejected) == [(WRITER, 5)]
    assert "max-bytes" in backlog.rejected[WRITER, 5]
    assert sorted((await all_of(broker.url, 8)).ids) == names([0, 1, 2, 3, 5, 6, 7, 8])


@FORMATS
async def test_a_block_passes_through_a_stream_that_is_smaller_than_it(broker, format_):
    url = f"{broker.url}?max-bytes=1MiB&reclaim&{format_}"
    backlog, got = Backlog([noise_block(range(25), 100 * KIB)]), []
    for stored in (10, 20):
        with pytest.raises(Unavailable, match="is full"):
            await backlog.drain_into(url)
        assert backlog.settled == [(WRITER, n + 1) for n in range(stored)]
        async with Reader(url) as reader:
            await until(lambda: len(reader.got) == 10)
            reader.ack()
        got += reader.ids
    await backlog.drain_into(url)
    assert sorted(got + (await all_of(url, 5)).ids) == sorted(names(range(25)))


async def test_a_block_whose_header_is_too_large_for_a_reader_goes_as_smaller_ones(
    broker, monkeypatch
):
    given = noise_block(range(400))
    monkeypatch.setattr("collector.wire.record.MAX_HEADER_BYTES", KIB)
    await store(f"{broker.url}?format=2&partitions=1", [given])
    assert (await all_of(broker.url, 400)).ids == names(range(400))


async def test_a_part_that_has_no_plain_record_is_a_dead_letter_alone(broker, monkeypatch):
    def convert(record, place):
        if place == 1:
            raise BadMessage("it does not decode")
        return as_version_1(record, place)

    monkeypatch.setattr(sink, "as_version_1", convert)
    backlog = Backlog([noise_block(range(3))])
    monkeypatch.setattr(
        backlog, "take", lambda count, size, cut: Backlog.take(backlog, 1, size)
    )  # uncut
    await backlog.drain_into(broker.url)
    assert backlog.rejected == {(WRITER, 2): "it does not decode"}
    assert (await all_of(broker.url, 2)).ids == names([0, 2])


async def test_the_loop_gets_turns_while_a_block_becomes_plain_records(broker, monkeypatch):
    turns, seen = 0, []

    def convert(record, place):
        seen.append(turns)
        return as_version_1(record, place)

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    monkeypatch.setattr(sink, "as_version_1", convert)
    monkeypatch.setattr(sink, "_TURN_SECONDS", -1)  # as if each part took long
    counter = asyncio.create_task(count_turns())
    await store(broker.url, [noise_block(range(100))])
    counter.cancel()
    assert len(set(seen)) == 100


@FORMATS
async def test_a_mark_does_not_overtake_parts_that_the_broker_refused(broker, format_):
    subjects = ["collector.stream.trajectories.0"]
    stream = {"name": "trajectories", "subjects": subjects, "discard": "new"}
    broker.request("$JS.API.STREAM.CREATE.trajectories", stream)

    class Shrinking(Backlog):
        async def take(self, count, size, cut):
            """Once the window is wide, the broker starts to refuse large messages."""
            if self.waiting[0].seq == 9 and not self.counts["shrunk"]:
                await until(lambda: not self.taken)
                self.count("shrunk")
                broker.request(
                    "$JS.API.STREAM.UPDATE.trajectories", stream | {"max_msg_size": 2 * KIB}
                )
            return await super().take(1, size)

    backlog = Shrinking([*map(noise, range(8)), noise_block(range(8, 10), 4 * KIB), mark(11)])
    with pytest.raises(CollectorError, match="exceeds maximum"):
        await backlog.drain_into(f"{broker.url}?{format_}")
    await backlog.drain_into(f"{broker.url}?{format_}")
    assert (await all_of(broker.url, 11)).ids == [*names(range(10)), "mark-11"]
