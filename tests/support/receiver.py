import threading

import pytest

import collector
from collector.trajectory import join
from tests.support.processes import free_url


class Receiver:
    """A client, and a live feed that takes all that is sent to its URL."""

    def __init__(self):
        self.url = free_url()
        self._feed = collector.subscribe(self.url)
        self.parts, self._stop = [], threading.Event()
        self._thread = threading.Thread(target=self._take)
        self._thread.start()
        self.client = collector.Client(self.url)

    def _take(self):
        while not self._stop.is_set():
            if (episode := self._feed.get(timeout=0.02)) is not None:
                self.parts.append(episode)
                self._feed.ack(episode)

    def episodes(self):
        self.client.flush(timeout=60)
        parts = list(self.parts)  # a flush sends open episodes too, as early parts
        return [join([p for p in parts if p.id == last.id]) for last in parts if last.last]

    def close(self):
        try:
            self.client.close()
        finally:
            self._stop.set()
            self._thread.join()
            self._feed.close()


@pytest.fixture
def receiver():
    made = Receiver()
    yield made
    made.close()
