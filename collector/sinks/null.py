"""The sink that keeps nothing. What it takes is counted like any other delivery."""

from collector.limits import MIB
from collector.sinks.base import Outbox, key_of


class NullSink:
    def prepare(self) -> None:
        pass

    async def run(self, outbox: Outbox) -> None:
        outbox.report(None)
        while not outbox.finished:
            outbox.delivered(map(key_of, await outbox.take(1024, 16 * MIB)))

    def close(self) -> None:
        pass
