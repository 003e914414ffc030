"""What a feed holds unfinished must not keep a stream with `reclaim` full."""

from contextlib import ExitStack

import numpy as np
import pytest

import collector
from collector.feed import blockage, rollout_inbox
from collector.feed.blockage import Blockage
from collector.limits import GIB
from collector.transport import background
from tests.support.inlet import Hand, ids, members, parts_of
from tests.support.jetstream import noisy_part
from tests.support.outbox import records
from tests.support.processes import wait_for
from tests.support.trajectories import simple

COUNT = 40  # of 50 kB each, which is twice what the stream holds


@pytest.fixture
def served(serve, broker, monkeypatch):
    monkeypatch.setattr(blockage, "SILENT_SECONDS", 0)
    monkeypatch.setattr(blockage, "LIVE_SECONDS", 3600)
    monkeypatch.setattr(rollout_inbox, "_SWEEP_SECONDS", 0.2)
    return serve(f"{broker.url}?format=2&reclaim&max-bytes=1MiB&partitions=2")


def forward(served, parts):
    with collector.Client(served.url) as client:
        for part in parts:
            client.forward(part)


@pytest.mark.parametrize(
    ("way", "kept", "workers", "checkpointed"),
    [
        ("episodes", slice(0, 1), 2, False),
        ("episodes", slice(1, None), 1, False),
        ("groups", slice(0, 1), 1, True),
    ],
    ids=["a dead actor", "reclaimed starts", "checkpointed groups"],
)
def test_episodes_that_will_never_be_whole_starve_no_other_actor(
    served, broker, caplog, way, kept, workers, checkpointed
):
    forward(served, [part for n in range(16) for part in parts_of(simple(n))[kept]])
    wait_for(lambda: broker.stored() and not served.status()["sinks"][0]["backlog"])
    forward(served, [noisy_part(n, 50_000) for n in range(COUNT)])
    with ExitStack() as stack:
        options = {"workers": workers, "checkpointed": checkpointed}
        feeds = [
            stack.enter_context(collector.subscribe(broker.url, worker=n, **options))
            for n in range(workers)
        ]
        got = []

        def has_the_others():
            for feed in feeds:
                for unit in getattr(feed, way)(timeout=0.1):
                    got.append(unit.id)
                    feed.ack(unit)
                if checkpointed:
                    feed.commit(feed.state_dict())
            return {f"t{n}" for n in range(COUNT)} <= set(got)

        wait_for(has_the_others, 60)
        assert len(set(got)) == len(got)
        assert len(got) > COUNT if way == "episodes" else feeds[0].stats.unused == 16
    assert "the stream trajectories is full, so the feed gives up on" in caplog.text


def test_a_rollout_that_is_never_ended_starves_no_other_actor(served, broker):
    def play(client):
        envs = client.vector(8)
        noise = np.random.default_rng(0).integers(0, 256, (8, 6000), np.uint8)
        envs.step({"noise": noise}, done=np.ones(8, bool))
        return envs

    dead = collector.Client(served.url)
    _unended = play(dead)
    dead.flush()
    with dead, collector.subscribe(broker.url) as feed:
        wait_for(lambda: broker.stored())
        with collector.Client(served.url) as client:
            for _ in range(COUNT):
                play(client).end_rollout()
        rollouts = feed.rollouts(60)
        for _ in range(COUNT):
            feed.ack(next(rollouts))
        assert feed.stats.unused >= 8


@pytest.fixture
def hand():
    hand = Hand()
    with hand.feed:
        yield hand


def block(hand, oldest, seconds, way="episodes", size=GIB, **options):
    """What the feed gives once a stream of 100 messages has been full for so long."""
    hand.feed.ack(hand.ready(way, **options))
    hand.inlet.blockage = Blockage("the stream", oldest, oldest + 100, size, seconds)
    background.call(hand.feed._inbox._unblock_stream)
    return hand.ready(way, **options)


def send_as(hand, writer, parts, first=1):
    hand.inlet.send(*records(parts, writer=writer.encode().ljust(16), first=first))


def test_a_live_actor_is_spared_until_its_own_episode_keeps_the_stream_full(hand):
    dead, early, late = (simple(n) for n in (100, 101, 102))
    send_as(hand, "dead", parts_of(dead)[:1])
    send_as(hand, "live", parts_of(early)[:1])
    hand.send(*[simple(n) for n in range(90)])
    send_as(hand, "live", parts_of(late)[:1], first=2)
    assert not block(hand, 0, 0)
    assert not block(hand, 2, 3600), "somebody else needs the oldest message"
    assert ids(block(hand, 0, 3600)) == [dead.id]
    assert not block(hand, 1, blockage.SILENT_SECONDS)
    assert ids(block(hand, 1, blockage.LIVE_SECONDS)) == [early.id]
    assert hand.feed.stats.waiting_for_members == 1


def test_an_actor_is_silent_if_a_few_large_messages_came_after_its_many_small_ones(hand):
    send_as(hand, "dead", [parts_of(simple(n))[0] for n in range(98)])
    hand.send(noisy_part(0, 50_000), noisy_part(1, 50_000))
    assert len(block(hand, 0, blockage.SILENT_SECONDS, size=150_000)) == 98


def test_a_short_group_is_skipped_and_one_that_waits_for_a_slow_judge_is_not(hand):
    short, unscored = members("short"), members("unscored")
    hand.send(*short[:2], *unscored)
    hand.score(simple(actor_id="reclaimed"))
    for oldest in (0, 2):
        assert not block(hand, oldest, 3600, "groups", require="reward")
    stats = hand.feed.stats
    assert (stats.incomplete, stats.unused, stats.waiting_for_scores) == (1, 1, 1)


def test_an_episode_that_was_given_up_does_not_wait_long_for_its_score(hand):
    hand.send(parts_of(simple())[0])
    for _ in range(2):
        assert not block(hand, 0, 3600, require="reward")
    assert (hand.feed.stats.unscored, hand.acked()) == (1, 1)
