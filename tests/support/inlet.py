"""A feed whose records the test hands over itself, in any form and order."""

import asyncio
from collections import Counter
from itertools import count

from collector.feed.feed import Feed
from collector.trajectory.parts import split
from collector.transport import background
from tests.support.outbox import annotations, records
from tests.support.processes import wait_for
from tests.support.trajectories import simple

JUDGE = b"j" * 16


class HandInlet:
    """Keeps the state of each ticket, and checks the rules of `Inlet`."""

    def __init__(self):
        self.problem = self.full_store = self.blockage = None
        self.unreadable = 0
        self.is_behind = False
        self.states = {}
        self.reasons = []
        self.broken = []

    def open(self, deliver):
        self._deliver = deliver

    def message_of(self, ticket):
        return ticket[2]

    def update(self, taken, acked, refused):
        self.reasons += [reason for _, reason in refused]
        for tickets, before, after in (
            (taken, "sent", "taken"),
            (acked, "taken", "acked"),
            ([ticket for ticket, _ in refused], "taken", "refused"),
        ):
            for ticket in tickets:
                self.broken += [ticket] * (self.states[ticket] != before)
                self.states[ticket] = after

    async def close(self):
        assert not self.broken

    def send(self, *records):
        arrivals = []
        for record in records:
            tickets = [(record.writer, seq, len(self.states)) for seq in record.seqs]
            self.states |= dict.fromkeys(tickets, "sent")
            arrivals.append((record, tickets))
        background.call(lambda: self._deliver(arrivals))

    def counts(self):
        """Once the feed has reported all that it knows."""
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), background.loop()).result(60)
        background.call(self.feed._inbox.report)
        return background.call(lambda: Counter(self.states.values()))


def open_feed(max_lag=None):
    inlet = HandInlet()
    inlet.feed = Feed(inlet, max_lag)
    return inlet


class Hand:
    """Numbers what it sends, as a client would."""

    def __init__(self, max_lag=None):
        self.inlet = open_feed(max_lag)
        self.feed, self._seqs = self.inlet.feed, count(1)

    def record(self, part):
        return records([part], first=next(self._seqs))[0]

    def note(self, id, created_ns=1, **values):
        return annotations([(id, values)], JUDGE, next(self._seqs), created_ns)

    def send(self, *parts):
        self.inlet.send(*map(self.record, parts))

    def score(self, *episodes, **values):
        self.inlet.send(*[self.note(each.id, **values or {"reward": 1}) for each in episodes])

    def ready(self, way="groups", **options):
        """All that what was sent makes."""
        found, read = [], getattr(self.feed, way)
        while True:
            found += read(timeout=0, **options)
            if not self.inlet.counts()["sent"]:
                return found + list(read(timeout=0, **options))

    def acked(self):
        return self.inlet.counts()["acked"]

    def wait_for_stat(self, name, value, **options):
        wait_for(lambda: not self.ready(**options) and getattr(self.feed.stats, name) == value)


def members(group, size=3, **labels):
    labels = {"group_id": group, "group_size": size} | labels
    return [simple(n, actor_id=group, **labels) for n in range(size)]


def parts_of(episode):
    return list(split(episode, part_bytes=48))


def ids(episodes):
    return [episode.id for episode in episodes]
