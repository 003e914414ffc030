"""A stream fits its broker after a restart, and one that does not fit is never harmed."""

import asyncio

import pytest

from collector.errors import CollectorError, Unavailable
from collector.limits import GIB, KIB, MIB
from tests.support.jetstream import SUBJECT, Backlog, Reader, names, noise, store
from tests.support.nats import Broker, Cluster
from tests.support.outbox import until

ACCOUNT = """
accounts {{ A {{ jetstream {{ {} }}, users: [{{user: a, password: a}}] }} }}
no_auth_user: a
"""


async def test_a_broker_with_default_settings_restores_a_default_stream(tmp_path):
    with Broker(tmp_path, limit=None) as broker:
        await store(broker.url, map(noise, range(3)))
        async with Reader(broker.url) as reader:
            await reader.through("t2")
            reader.ack({"t0"})
        usage = broker.monitor("jsz")
        assert 0 < usage["reserved_storage"] <= usage["config"]["max_storage"] // 3
        broker.stop()
        broker.start()
        async with Reader(broker.url) as again:
            assert await again.through("t2") == ["t1", "t2"]


async def test_a_full_stream_of_the_default_size_is_restored_on_a_small_disk(tmp_path):
    disk = 16 * MIB + 4  # the least on which the stream gets 4 MiB
    with Broker(tmp_path, disk=disk) as broker:
        backlog = Backlog([noise(n, 200 * KIB) for n in range(100)])
        with pytest.raises(Unavailable, match="is full"):
            await backlog.drain_into(broker.url)
        stored = names(range(len(backlog.settled)))
        async with Reader(broker.url) as reader:
            await reader.through(stored[-1])
            reader.ack(stored[:5])
        broker.stop()
        broker.disk -= disk // 3  # other files have grown
        broker.start()
        assert broker.stored() == len(stored)
        async with Reader(broker.url) as again:
            assert await again.through(stored[-1]) == stored[5:]


@pytest.mark.parametrize("options", ["", "?max-bytes=1MiB"])
async def test_a_stream_that_nobody_has_read_survives_a_limit_that_it_does_not_fit(
    tmp_path, options
):
    with Broker(tmp_path) as broker:
        await store(f"{broker.url}?max-bytes=64MiB", (noise(n, 200 * KIB) for n in range(40)))
        before = broker.stream()["config"]
        broker.limit = "4MB"
        for _ in range(2):
            broker.stop()
            broker.start()
            with pytest.raises(CollectorError, match="max_file_store"):
                await store(broker.url + options, [noise(40)])
        broker.limit = "1TB"
        broker.stop()
        broker.start()
        assert (broker.stream()["config"], broker.stored()) == (before, 40)


async def test_positions_that_were_not_restored_are_taken_up_again(tmp_path):
    with Broker(tmp_path) as broker:
        url = f"{broker.url}?max-bytes=1MiB&reclaim"
        positions = {
            "name": "trajectories-positions",
            "subjects": ["collector.position.trajectories.*.*"],
            "max_msgs_per_subject": 1,
            "max_bytes": 64 * MIB,
        }
        broker.request("$JS.API.STREAM.CREATE.trajectories-positions", positions)
        await store(url, (noise(n, 100 * KIB) for n in range(9)))
        async with Reader(url, "slow") as slow:
            await slow.through("t8")
            slow.ack({"t0"})
        broker.stop()
        broker.limit = "8MB"
        broker.start()
        async with Reader(url, "fast") as fast:
            await fast.through("t8")
            fast.ack()
        await store(url, [noise(9)])
        async with Reader(url, "slow") as slow:
            assert await slow.through("t9") == names(range(1, 10))


@pytest.mark.parametrize("more", ["", ", max_bytes_required: true"])
async def test_the_default_size_shrinks_to_an_accounts_limit_for_one_stream(tmp_path, more):
    with Broker(tmp_path, ACCOUNT.format(f"disk_max_stream_bytes: 50MB{more}")) as broker:
        await store(broker.url, [noise(0)])
        config = broker.stream()["config"]
        assert (config["max_bytes"], config["max_msgs"]) == (16 * MIB, -1)
        async with Reader(broker.url) as reader:
            await reader.through("t0")


async def test_where_a_size_is_required_a_stream_that_was_read_is_not_made_again(tmp_path):
    with Broker(tmp_path, ACCOUNT.format("max_bytes_required: true")) as broker:
        await store(broker.url, [noise(0)])
        async with Reader(broker.url) as reader:
            await reader.through("t0")
        broker.request("$JS.API.STREAM.DELETE.trajectories")
        with pytest.raises(CollectorError, match="delete the stream trajectories-positions"):
            await store(broker.url, [noise(1)])
        broker.request("$JS.API.STREAM.DELETE.trajectories-positions")
        await store(broker.url, [noise(1)])


@pytest.mark.parametrize("left", [{"max_msgs": 2**53 - 1}, {"max_bytes": 24 * GIB + 1}])
async def test_a_sink_finishes_a_stream_that_another_left_half_made(broker, monkeypatch, left):
    monkeypatch.setattr("collector.transport.nats.creation.RETRY_SECONDS", 0.01)
    config = {"name": "trajectories", "subjects": [SUBJECT], "discard": "new"}
    broker.request("$JS.API.STREAM.CREATE.trajectories", config | left)
    broker.request(SUBJECT, b"from a sink that does not know this state")
    await store(broker.url, [noise(0)])
    config = broker.stream()["config"]
    assert (config["max_bytes"], config["max_msgs"], broker.stored()) == (8 * GIB, -1, 2)


async def test_sinks_that_start_together_make_one_stream(tmp_path):
    with Broker(tmp_path, limit="64MB") as broker:
        await asyncio.gather(*(store(broker.url, [noise(n)]) for n in range(6)))
        assert (broker.stream()["config"]["max_bytes"], broker.stored()) == (16 * MIB, 6)
        assert broker.monitor("jsz")["reserved_storage"] // MIB == 16


async def test_the_default_size_shrinks_to_a_small_cluster(tmp_path):
    cluster, backlog = Cluster(tmp_path, limit="64MB"), Backlog([noise(0)])
    try:
        url = f"{cluster.start().url}?replicas=3"
        for _ in range(20):  # as a lane would, while the cluster settles
            try:
                await backlog.drain_into(url)
                break
            except Unavailable:
                await asyncio.sleep(0.5)
        await until(lambda: all(node.stored() == 1 for node in cluster.nodes))
        assert {node.stream()["config"]["max_bytes"] for node in cluster.nodes} == {16 * MIB}
    finally:
        cluster.kill()
