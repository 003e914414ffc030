import asyncio

import pytest

from collector.errors import CollectorError, Unavailable, UsageError
from collector.limits import GIB, KIB, MIB
from collector.sinks.nats import NatsSink
from collector.transport.address import Address
from collector.transport.nats import connection
from collector.transport.nats.subjects import partition_of
from tests.support.jetstream import Backlog, Reader, noise, store
from tests.support.nats import Broker
from tests.support.outbox import until
from tests.support.trajectories import AWKWARD_NAMES

SAFE = {"name": "trajectories", "subjects": ["collector.stream.trajectories.0"], "discard": "new"}


async def test_a_new_stream_is_on_disk_and_never_discards(broker):
    backlog = await store(broker.url, [])
    config = broker.stream()["config"]
    assert (config["storage"], config["retention"], config["discard"]) == ("file", "limits", "new")
    assert (config["max_bytes"], config["max_age"], len(config["subjects"])) == (8 * GIB, 0, 16)
    assert backlog.problems == [None]


async def test_the_default_size_shrinks_to_a_small_broker_and_a_chosen_one_does_not(tmp_path):
    with Broker(tmp_path, limit="64MB") as small:
        with pytest.raises(CollectorError, match=r"max-bytes=1.0 GiB.*storage"):
            await store(f"{small.url}?max-bytes=1GiB", [])
        await store(small.url, [noise(0)])
        assert small.stream()["config"]["max_bytes"] == 16 * MIB
        async with Reader(small.url) as reader:
            await reader.through("t0")


@pytest.mark.parametrize(
    ("config", "options", "complaint"),
    [
        ({"storage": "memory"}, "", "storage=memory"),
        ({"discard": "old"}, "", "discard=old"),
        ({"retention": "interest"}, "", "retention=interest"),
        ({"max_msgs_per_subject": 5}, "", "max_msgs_per_subject"),
        ({"subjects": ["orders.*"]}, "", "does not have the subjects"),
        ({}, "?partitions=4", "has 1 partitions"),
        ({}, "?replicas=3", "replicas=1.*stream edit trajectories --replicas=3"),
    ],
)
async def test_an_unfit_stream_gets_nothing(broker, config, options, complaint):
    broker.request("$JS.API.STREAM.CREATE.trajectories", SAFE | config)
    with pytest.raises(CollectorError, match=complaint) as caught:
        await store(broker.url + options, [noise(0)])
    assert not isinstance(caught.value, Unavailable)
    assert broker.stored() == 0


@pytest.mark.parametrize(
    "option",
    [
        "stream=a.b",
        "replicas=0",
        "replicas=²",
        "partitions=65",
        "max-bytes=9",
        "partition=2",
        "format=3",
    ],
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(UsageError, match=option.partition("=")[0]):
        NatsSink(Address.parse(f"nats://127.0.0.1:1?{option}"))


async def test_a_broker_without_jetstream_is_named(tmp_path):
    with Broker(tmp_path, jetstream=False) as plain, pytest.raises(Unavailable, match="JetStream"):
        await store(plain.url, [noise(0)])


@pytest.mark.parametrize(("payload", "message"), [(4 * KIB, -1), (MIB, 4 * KIB)])
async def test_every_size_around_a_small_limit_arrives(tmp_path, payload, message):
    records = [noise(n, size) for n, size in enumerate(range(3400, 4200))]
    with Broker(tmp_path, f"max_payload: {payload}") as strict:
        strict.request("$JS.API.STREAM.CREATE.trajectories", SAFE | {"max_msg_size": message})
        await store(strict.url, records)
        async with Reader(strict.url) as reader:
            await reader.through(records[-1].id)
    assert [bytes(record.data) for record, _ in reader.got] == [r.data for r in records]


async def test_a_resent_record_is_stored_once(broker):
    for _ in range(2):
        await store(broker.url, [noise(0), noise(1)])
    assert broker.stored() == 2


async def test_a_full_stream_keeps_the_order_and_takes_the_rest_once_it_is_larger(broker):
    sizes = [700 * KIB, 700 * KIB, 10, 10]
    backlog = Backlog([noise(n, size) for n, size in enumerate(sizes)])
    for _ in range(2):
        with pytest.raises(Unavailable, match="is full"):
            await backlog.drain_into(f"{broker.url}?max-bytes=1MiB")
    assert (len(backlog.waiting), broker.stored()) == (3, 2)
    await backlog.drain_into(f"{broker.url}?max-bytes=2MiB")
    async with Reader(broker.url) as reader:
        assert await reader.through("t3") == ["t0", "t1", "t2", "t3"]


async def test_a_record_that_the_broker_refused_is_not_taken_for_a_repeat(broker):
    broker.request("$JS.API.STREAM.CREATE.trajectories", SAFE | {"max_msgs": 2})
    backlog = Backlog([noise(n) for n in range(4)])
    with pytest.raises(Unavailable, match="maximum messages"):
        await backlog.drain_into(broker.url)
    broker.request("$JS.API.STREAM.PURGE.trajectories")
    await backlog.drain_into(broker.url)
    async with Reader(broker.url) as reader:
        assert await reader.through("t3") == ["t2", "t3"]


async def test_a_record_larger_than_the_whole_stream_is_a_dead_letter(broker):
    backlog = Backlog([noise(0, 2 * MIB), noise(1)])
    await backlog.drain_into(f"{broker.url}?max-bytes=1MiB")
    [((_, seq), reason)] = backlog.rejected.items()
    assert (seq, broker.stored()) == (1, 1)
    assert "max-bytes" in reason


async def test_a_full_stream_says_what_would_free_it(broker):
    url = f"{broker.url}?max-bytes=1MiB&partitions=2"
    backlog = Backlog([noise(n, 100 * KIB) for n in range(30)])

    async def refill(options, words):
        with pytest.raises(Unavailable, match=f"is full.*{words}"):
            await backlog.drain_into(url + options)

    await refill("", r"add \?reclaim")
    await refill("&reclaim", "no feed has connected")
    async with Reader(url, "judge") as judge, Reader(url, "train", 0, 2) as train:
        await judge.through("t9")
        await until(lambda: train.ids and not train.inlet.is_behind)
        judge.ack(), train.ack()
    await refill("&reclaim", "waits for the feed train to ack the oldest message, in partition 1")


async def test_reclaim_frees_only_what_every_name_has_acknowledged(broker):
    url = f"{broker.url}?max-bytes=1MiB&partitions=2&reclaim"
    backlog = Backlog([noise(n, 100 * KIB) for n in range(13)])

    async def refill():
        with pytest.raises(Unavailable, match="is full"):
            await backlog.drain_into(url)
        return len(backlog.waiting)

    assert await refill() == 3
    async with Reader(url, "fast") as fast, Reader(url, "slow") as slow:
        await fast.through("t9"), await slow.through("t9")
        fast.ack()
    assert await refill() == 3
    async with Reader(url, "slow") as slow:
        await slow.through("t9")
        slow.ack({"t0", "t1", "t5"})
    assert await refill() == 1
    assert backlog.counts["reclaimed"] == 2
    async with Reader(url, "new") as new:
        assert await new.through("t11") == [f"t{n}" for n in range(2, 12)]


@pytest.mark.parametrize("ending", ["cancel", "silence"])
async def test_a_frozen_broker_does_not_hang_the_sink(broker, monkeypatch, ending):
    backlog = Backlog([noise(n, 4 * MIB) for n in range(8)])
    run = asyncio.create_task(backlog.drain_into(broker.url))
    await until(lambda: backlog.settled)
    broker.freeze()
    if ending == "cancel":
        await asyncio.sleep(0.1)
        run.cancel()
    else:
        monkeypatch.setattr(connection, "BEAT_SECONDS", 0.05)
    with pytest.raises(asyncio.CancelledError if ending == "cancel" else Unavailable):
        await run
    assert backlog.waiting
    await until(lambda: asyncio.all_tasks() == {asyncio.current_task()})


async def test_names_do_not_change_the_routing(broker):
    names = [*AWKWARD_NAMES, ">", "*", "x" * 1024]
    records = [noise(n, id=name, actor_id=name, group_id=name) for n, name in enumerate(names)]
    await store(f"{broker.url}?partitions=2", records)
    info = broker.request("$JS.API.STREAM.INFO.trajectories", {"subjects_filter": ">"})
    assert set(info["state"]["subjects"]) == {f"collector.stream.trajectories.{n}" for n in (0, 1)}
    async with Reader(broker.url, name="a.b *>") as reader:
        assert await reader.through(names[-1]) == names


def test_the_partition_function_is_the_specified_one():
    assert partition_of(noise(0, id="episode-1"), 16) == 0
    assert partition_of(noise(0, id="episode-1", group_id="p12"), 16) == 14
