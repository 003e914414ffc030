"""A block coarsens no promise: real collectors, with blocks that are cut, repeated or wrong."""

import json
from dataclasses import replace

import numpy as np
import pytest

import collector
from collector.limits import KIB
from collector.spool.recovery import recover
from collector.storage.filesystem import LOCAL
from collector.trajectory import Ragged
from collector.wire.subsets import subset
from tests.chaos.chaos import stored_parts
from tests.support.blocks import block_bytes
from tests.support.outbox import block
from tests.support.peers import RawSender
from tests.support.processes import free_url, run, wait_for
from tests.support.trajectories import assert_same, simple

PARTS = [simple(number) for number in range(40)]


def send(served, *records):
    with RawSender(served.url) as sender:
        sender.hello()
        counts = [record.count for record in records]
        sender.data(0, *[record.data for record in records], counts=counts)
        assert not sender.settled(sum(counts))["refused"]


def sink_status(served):
    return served.status()["sinks"][0]


def take(feed, count):
    return [feed.get(60) for _ in range(count)]


def test_parts_that_wait_together_are_spooled_as_blocks_and_counted_as_parts(serve):
    served = serve(free_url())
    with collector.Client(served.url, "flood") as client:
        for number in range(2000):
            client.publish({"t": np.arange(number % 3 + 1)})
    assert client.stats.acknowledged == client.stats.sent == 2000
    status = served.status()
    assert status["acknowledged"]["parts"] == status["acknowledged"]["trajectories"] == 2000
    assert status["spool"]["pending"] == status["sinks"][0]["backlog"] == 2000
    assert (status["actors"][0]["backlog"], status["actors"][0]["steps"]) == (2000, 3999)
    served.kill()
    entries = recover(LOCAL, served.spool).entries
    assert sum(entry.count for entry in entries) == 2000 > 5 * len(entries)
    assert json.loads(run("inspect", served.spool, "--json").stdout)["steps"] == 3999


def test_a_quiet_actor_overtakes_one_block_of_5000(serve):
    served = serve(url := free_url())
    send(served, block([simple(number, 1, "flood") for number in range(5000)]))
    with collector.subscribe(url) as feed:
        take(feed, 3)
        with collector.Client(served.url, "quiet") as client:
            client.publish({"t": np.arange(1)})
        assert "quiet" in [part.actor_id for part in take(feed, 50)]


def test_a_block_that_is_partly_known_is_stored_in_part(serve):
    served, whole = serve("arrow:out"), block(PARTS)
    send(served, subset(whole, [range(5, 10), range(20, 21)]), whole, subset(whole, [range(30)]))
    status = served.status()
    assert (status["acknowledged"]["parts"], status["duplicates"]) == (40, 36)
    assert served.stop() == 0
    stored = sorted(stored_parts(served.folder / "out"), key=lambda part: int(part.id[6:]))
    assert_same(stored, PARTS)


def test_the_acked_start_of_a_block_does_not_come_again_after_a_restart(serve):
    served = serve(url := free_url(), args=["--drain-timeout", "0"])
    send(served, block(PARTS))
    with collector.subscribe(url) as feed:
        for part in take(feed, 20)[:15]:
            feed.ack(part)
        wait_for(lambda: sink_status(served)["delivered"] == 15)
    served.stop()
    assert sink_status(served.start())["backlog"] == 25
    with collector.subscribe(url) as feed:
        assert_same(take(feed, 25), PARTS[15:])


def test_a_learner_that_restarts_gets_just_the_parts_that_it_had_not_acked(serve):
    served = serve(url := free_url())
    send(served, block(PARTS))
    with collector.subscribe(url) as feed:
        for part in take(feed, 40)[::2]:
            feed.ack(part)
    with collector.subscribe(url) as feed:
        assert_same(parts := take(feed, 20), PARTS[1::2])
        for part in parts:
            feed.ack(part)
        wait_for(lambda: sink_status(served)["backlog"] == 0)
    assert sink_status(served)["delivered"] == 40


def with_text(number, text):
    part = simple(number, 1)
    return replace(part, steps=part.steps | {"words": Ragged.of_strings("text", [text])})


@pytest.mark.parametrize(
    "bad", [range(3, 4), range(1, 300, 2)], ids=["one", "more than an ack holds"]
)
def test_only_the_bad_parts_of_a_block_become_dead_letters(serve, bad):
    served = serve("arrow:out", url := free_url())
    parts = [with_text(number, b"\xff" if number in bad else b"ok") for number in range(300)]
    good = [part for number, part in enumerate(parts) if number not in bad]
    send(served, block(parts))
    with collector.subscribe(url) as feed:
        while any(sink["backlog"] for sink in served.status()["sinks"]):
            while part := feed.get(0.05):
                feed.ack(part)
        assert feed.stats.received == len(good)
    letters = json.loads(run("dead-letters", "list", served.spool, "--json").stdout)
    assert sorted(row["id"] for row in letters["dead_letters"]) == sorted(
        [parts[number].id for number in bad] * 2
    )
    assert_same(list(collector.read(served.folder / "out")), good)


def test_a_dead_letter_from_a_block_is_replayed_as_that_part(serve):
    served = serve("arrow:out?name=out&roll-seconds=0.1")
    send(served, block([with_text(0, b"ok"), with_text(1, b"\xff")]))
    wait_for(lambda: sink_status(served)["dead_letters"] == 1)
    assert run("dead-letters", "replay", served.spool, "--url", served.url).returncode == 0
    wait_for(lambda: sink_status(served)["dead_letters"] == 2)
    assert served.status()["acknowledged"]["parts"] == 3


@pytest.mark.parametrize(
    ("data", "count", "reason"),
    [(block_bytes(seq=[4, 4, 9]), 3, "do not rise"), (block_bytes(), 500, "its frame says 500")],
    ids=["a wrong header", "a wrong count"],
)
def test_a_wrong_block_is_refused_whole_and_the_link_goes_on(serve, data, count, reason):
    served = serve("null")
    with RawSender(served.url) as sender:
        sender.hello()
        sender.data(0, data, sender.record(1), counts=[count, 1])
        ack = sender.settled(count + 1)
    ((first, last, code, said),) = ack["refused_blocks"]
    assert (first, last, code, ack["reset"]) == (1, count, "malformed", False)
    assert reason in said
    assert served.status()["acknowledged"]["parts"] == 1


def test_blocks_are_cut_to_suit_a_small_spool(serve):
    served = serve(free_url(), args=["--spool-limit", "256KiB"])
    client = collector.Client(served.url, "flood")
    for _ in range(1000):
        client.publish({"x": np.zeros((1, KIB), np.uint8)})
    wait_for(lambda: served.status()["links_held_back"])
    assert 64 * KIB < served.status()["spool"]["pending_bytes"] <= 128 * KIB
    with collector.Client(served.url, "quiet") as quiet:
        quiet.publish({"x": np.zeros((1, KIB), np.uint8)})
    with pytest.raises(collector.FlushTimeout):
        client.close(0)


def test_a_sink_that_may_skip_drops_a_block_that_it_has_begun(serve):
    served = serve(f"{(url := free_url())}?best-effort", args=["--spool-limit", "1MiB"])
    send(served, block(PARTS))
    with collector.subscribe(url) as feed:
        feed.ack(feed.get(60))
        wait_for(lambda: sink_status(served)["delivered"] == 1)
        with collector.Client(served.url, compression="none") as client:
            for _ in range(100):
                client.publish({"x": np.zeros((1, 10 * KIB), np.uint8)})
        sink = sink_status(served)
        assert sink["skipped"] > 39
        assert sink["delivered"] + sink["skipped"] + sink["backlog"] == 140
