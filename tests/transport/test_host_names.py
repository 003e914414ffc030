"""Host names in `tcp://` addresses. Python's resolver is told what `localhost` has."""

import socket

import pytest

import collector
from tests.support.processes import free_port


@pytest.fixture
def localhost_has(monkeypatch):
    real, addresses = socket.getaddrinfo, []

    def look_up(host, *args, **options):
        hosts = addresses if host == "localhost" else [host]
        return [found for each in hosts for found in real(each, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return addresses


def take(feed):
    trajectory = feed.get(30)
    assert trajectory, "it never connected"
    feed.ack(trajectory)
    return trajectory.id


@pytest.mark.parametrize(
    ("addresses", "listening", "connecting"),
    [
        (["::1"], "[::1]", "localhost"),
        (["::1"], "localhost", "[::1]"),
        (["::1", "127.0.0.1"], "localhost", "127.0.0.1"),
    ],
)
def test_a_name_means_its_ipv4_address_or_else_its_ipv6_one(
    localhost_has, addresses, listening, connecting
):
    localhost_has += addresses
    port = free_port()
    with (
        collector.subscribe(f"tcp://{listening}:{port}") as feed,
        collector.Client(f"tcp://{connecting}:{port}") as client,
    ):
        name = client.publish({})
        assert take(feed) == name


def test_a_name_is_followed_from_one_family_to_the_other(localhost_has):
    port = free_port()
    with collector.Client(f"tcp://localhost:{port}") as client:
        for addresses, host in [(["::1"], "[::1]"), (["::1", "127.0.0.1"], "127.0.0.1")]:
            localhost_has[:] = addresses
            with collector.subscribe(f"tcp://{host}:{port}") as feed:
                assert client.publish({}) == take(feed)
