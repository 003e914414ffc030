"""Every way in with every way out, through a real collector."""

import tempfile

import pytest

import collector
from tests.support.processes import free_url
from tests.support.trajectories import assert_same, every_kind, simple

WAYS = ("tcp", "ipc", "nats")


@pytest.fixture
def url_for(request):
    # A socket's path holds 107 bytes, which pytest's own folders can exceed.
    with tempfile.TemporaryDirectory() as folder:

        def make(way, end):
            if way == "nats":
                return request.getfixturevalue("broker").url
            return free_url() if way == "tcp" else f"ipc://{folder}/{end}"

        yield make


def carry(serve, way_in, way_out, episodes):
    with collector.subscribe(way_out) as feed:
        service = serve(way_out, url=way_in)
        with collector.Client(way_in, actor_id="cart.pole *") as client:
            ids = [client.publish(steps, final=final) for steps, final in episodes]
        for sent, (steps, final) in zip(ids, episodes, strict=True):
            got = feed.get(timeout=60)
            assert (got.id, got.actor_id) == (sent, "cart.pole *")
            assert_same((got.steps, got.final), (steps, final))
            feed.ack(got)
        assert service.stop() == 0, service.log
        assert feed.get(timeout=0) is None


@pytest.mark.parametrize("way_out", WAYS)
@pytest.mark.parametrize("way_in", WAYS)
def test_cartpole_arrives_bit_for_bit(serve, url_for, cartpole_episodes, way_in, way_out):
    carry(serve, url_for(way_in, "in"), url_for(way_out, "out"), cartpole_episodes)


@pytest.mark.parametrize(("way_in", "way_out"), [("tcp", "nats"), ("ipc", "tcp"), ("nats", "ipc")])
def test_every_kind_of_value_arrives_bit_for_bit(serve, url_for, way_in, way_out):
    episodes = [(t.steps, t.final) for t in (every_kind(), *map(simple, range(20)))]
    carry(serve, url_for(way_in, "in"), url_for(way_out, "out"), episodes)
