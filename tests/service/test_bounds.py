"""No number of actors breaks the collector's memory, and no size or schema shuts an actor out."""

import sys
from contextlib import ExitStack

import numpy as np
import pytest

import collector
from collector.limits import MIB
from collector.wire.frame import pack_frame
from tests.support.crowd import peak_mib_under_crowd
from tests.support.peers import RawSender
from tests.support.processes import free_url, wait_for


def noise(size):
    return {"x": np.random.default_rng(0).integers(0, 256, (1, size), np.uint8)}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_crowd_with_large_parts_stays_within_the_stated_memory(serve):
    assert peak_mib_under_crowd(serve("null"), 50) < 400


def test_large_parts_leave_room_in_the_spool_for_a_quiet_actor(serve):
    served = serve(learner := free_url(), args=["--spool-limit", "16MiB"])
    with ExitStack() as stack:
        clients = [
            stack.enter_context(collector.Client(served.url, f"large-{n}", close_timeout=5))
            for n in range(20)
        ]
        for client in clients:
            client.publish(noise(MIB - MIB // 16))
        wait_for(lambda: (s := served.status())["links_held_back"] + s["spool"]["pending"] == 20)
        with collector.Client(served.url, "quiet") as quiet:
            for _ in range(10):
                quiet.publish(noise(1000))
                quiet.flush(20)
        assert served.status()["spool"]["bytes"] <= 17 * MIB
        with collector.subscribe(learner) as feed:
            for _ in range(30):
                feed.ack(feed.get(60))


def test_a_part_that_is_larger_than_the_spool_gets_in_and_shuts_nobody_out(serve):
    served = serve(free_url(), args=["--spool-limit", "1MiB"])
    for restart in (False, True):
        if restart:
            served.kill()
            served.start()
        else:
            with collector.Client(served.url, "large") as large:
                large.publish(noise(3 * MIB))
        with collector.Client(served.url, "quiet", close_timeout=20) as quiet:
            quiet.publish(noise(1000))
    assert served.status()["spool"]["pending"] == 3


def test_large_parts_take_turns_beside_a_flood_of_small_ones(serve):
    served = serve(learner := free_url(), args=["--spool-limit", "1MiB"])
    with ExitStack() as stack:
        actors = ("flood", 20_000, 400), ("a", MIB, 4), ("b", MIB, 3)
        for waiting, (name, size, count) in enumerate(actors, 1):
            client = stack.enter_context(collector.Client(served.url, name, close_timeout=5))
            for _ in range(count):
                client.publish(noise(size))
            wait_for(lambda n=waiting: served.status()["links_held_back"] == n)
        order = []
        with collector.subscribe(learner) as feed:
            for _ in range(407):
                feed.ack(part := feed.get(60))
                order.append(part.actor_id)
    assert order[:200].count("b")
    assert "".join(name for name in order if name != "flood") == "a" + "ababab"


def test_a_best_effort_sink_gives_way_to_large_parts(serve):
    served = serve("null", f"{free_url()}?best-effort", args=["--spool-limit", "1MiB"])
    with collector.Client(served.url, close_timeout=60) as client:
        for size in (300_000, 300_000, 2 * MIB, 1000):
            client.publish(noise(size))
    assert client.stats.acknowledged == 4


def test_a_changing_schema_slows_only_its_own_actor(serve):
    """All of it waits in the spool before the sink starts, so the order is the ranking's alone."""
    served = serve(f"{free_url()}?name=out")
    with collector.Client(served.url, "changing") as changing:
        for number in range(200):
            changing.publish({f"field-{number}": [1.0]})
    with collector.Client(served.url, "steady") as steady:
        for _ in range(2000):
            steady.publish({"x": [1.0]})
    served.kill()
    served.sinks = ["arrow:out?name=out"]
    assert served.start().stop() == 0
    order = [episode.actor_id for episode in collector.read(served.folder / "out")]
    assert len(order) == 2200
    last_steady = max(place for place, name in enumerate(order) if name == "steady")
    assert order[:last_steady].count("changing") < 100


def test_a_learner_that_acks_every_second_part_has_all_those_acks_settled(serve):
    served = serve(learner := free_url())
    with collector.Client(served.url) as client:
        for _ in range(34_000):
            client.publish({"x": np.zeros(1)})
    with collector.subscribe(learner) as feed:
        for number in range(34_000):
            part = feed.get(60)
            if number % 2:
                feed.ack(part)
        wait_for(lambda: served.status()["sinks"][0]["delivered"] == 17_000, 20)


def announce(sender, size):
    sender.link = sender.writer
    sender.socket.send(pack_frame({"type": "hello", "link": sender.link, "announces": True}))
    assert sender.until(lambda ack: True)["announces"]
    head = {"type": "data", "link": sender.link, "prev": 0, "sizes": [], "next": size}
    sender.socket.send(pack_frame(head))


def test_a_flood_of_tiny_parts_has_few_on_their_way_however_wide_its_window(serve):
    url = serve("null").url
    with RawSender(url) as other, RawSender(url) as sender:
        announce(other, 1024)
        announce(sender, 16 * MIB)
        assert sender.until(lambda ack: ack["credit"] >= 16 * MIB)["slots"] == 512


def test_a_sender_that_dies_with_a_loan_holds_up_no_small_part_and_no_large_one_for_long(serve):
    served = serve("null")
    with RawSender(served.url) as dead:
        announce(dead, 100 * MIB)
        dead.until(lambda ack: ack["credit"] >= 100 * MIB)
    with collector.Client(served.url, "large") as large:
        large.publish(noise(20 * MIB))
        with collector.Client(served.url, "small") as small:
            small.publish(noise(MIB))
        assert large.stats.acknowledged == 0
    assert large.stats.acknowledged == 1
