from contextlib import suppress

import pytest

import collector
from collector.trajectory import join
from tests.support.processes import free_url
from tests.support.receiver import receiver  # noqa: F401


class Wire:
    """A client that talks straight to a feed, over a real socket."""

    def __init__(self):
        self.url = free_url()
        self.feed = collector.subscribe(self.url)
        self.clients = []

    def client(self, **options):
        self.clients.append(collector.Client(self.url, "actor", **options))
        return self.clients[-1]

    def record(self, values, **options):
        """The field that arrives from an episode with one of these values in each step."""
        episode = self.client(**options).episode()
        for value in values:
            episode.step(x=value)
        episode.end()
        return self.episode().steps["x"]

    def part(self):
        part = self.feed.get(60)
        self.feed.ack(part)
        return part

    def parts(self):
        parts = [self.part()]
        while not parts[-1].last:
            parts.append(self.part())
        return parts

    def episode(self):
        return join(self.parts())


@pytest.fixture
def wire():
    wire = Wire()
    yield wire
    for client in wire.clients:
        with suppress(collector.FlushTimeout):
            client.close(0)
    wire.feed.close()
