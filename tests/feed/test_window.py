"""The window of a ZMQ feed, on a clock that the test moves."""

from types import SimpleNamespace

from collector.feed.zmq import ZmqInlet
from collector.transport.receiver import Link


def windows(round_trip, learning):
    """Each window is filled after `round_trip`, and then taken after `learning`."""
    now, inlet, link = 0.0, ZmqInlet(None), Link({"link": bytes(16)}, False, None, None)
    inlet._loop = SimpleNamespace(time=lambda: now, call_soon=lambda _: None)
    inlet.links[None, None] = link
    for _ in range(14):
        inlet.grant(link)
        yield (count := link.slots - link.received)
        now += round_trip
        inlet.accept(link, SimpleNamespace(count=count, data=b"block"))
        link.count(5, count)
        now += learning
        inlet.update(inlet._arrived.pop()[1], [], [])


def test_the_window_of_a_quick_learner_doubles_however_far_away_the_sender_is():
    assert list(windows(round_trip=0.5, learning=0)) == [4, *(4 << n for n in range(12)), 8192]


def test_the_window_of_a_slow_learner_stays_small():
    assert set(windows(round_trip=0, learning=0.5)) == {4}
