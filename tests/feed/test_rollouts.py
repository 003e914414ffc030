"""`rollouts` over ZMQ, from `client.vector` through a real collector."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

import collector
from tests.support.processes import free_url, wait_for
from tests.support.rollouts import assert_rollout, made_up, record, record_some


def backlog(served):
    return served.status()["sinks"][0]["backlog"]


def test_several_actors_and_vectors_through_a_relay_among_ordinary_episodes(serve):
    relay = serve(url := free_url())
    edge, rng, played = serve(relay.url), np.random.default_rng(0), {}
    with (
        collector.Client(edge.url, "far", part_bytes=4096) as far,
        collector.Client(relay.url, "near") as near,
        far.vector(4) as first,
        far.vector(4) as second,
        near.vector(4) as third,
    ):
        for _ in range(3):
            vectors = {first: "far", second: "far", third: "near"}
            rollouts = [
                made_up(rng, 20, width=100, version=len(played) + place, missing=0.5 * place)
                for place in range(3)
            ]
            record(*zip(vectors, rollouts, strict=True))
            far.publish({"n": [1]})
            for each, actor_id in zip(rollouts, vectors.values(), strict=True):
                each.actor_id, played[each.policy_version] = actor_id, each
    with collector.subscribe(url) as feed:
        rollouts = feed.rollouts(60)
        while played:
            rollout = next(rollouts)
            assert_rollout(rollout, played.pop(rollout.policy_version))
            feed.ack(rollout)
        assert [edge.stop(), relay.stop()] == [0, 0]
        assert list(feed.rollouts(0.01)) == []
        assert (feed.stats.received, feed.stats.acked, feed.stats.incomplete) == (9, 9, 0)
        assert feed.stats.unused >= 3


def test_a_rollout_of_many_windows_arrives_and_is_not_acked_before_the_learner_does(serve):
    served = serve(url := free_url())
    (played,) = record_some(served.url, 1, steps=64, envs=2048, ending=0.2)
    with collector.subscribe(url) as feed:
        assert_rollout(rollout := next(feed.rollouts(60)), played)
        assert backlog(served) > played.done.sum() > 20_000
        feed.ack(rollout)
        assert served.stop() == 0


def test_a_rollout_in_which_nothing_ends_has_the_final_fields_with_no_rows(serve):
    served = serve(url := free_url())
    with collector.Client(served.url) as client, client.vector(2) as envs:
        envs.step({"n": np.arange(2)}, done=np.zeros(2, bool), final={"score": np.ones((2, 3))})
        envs.end_rollout()
    with collector.subscribe(url) as feed:
        rollout = next(feed.rollouts(60))
    assert {name: rows.shape for name, rows in rollout.final.items()} == {"score": (0, 3)}
    assert (rollout.next, rollout.policy_version) == ({}, None)


def test_final_has_no_field_that_the_actor_did_not_pass(serve):
    served = serve(url := free_url())
    with collector.Client(served.url) as client, client.vector(2) as envs:
        for final in (None, {"last": np.ones(2)}, None):
            envs.step({"obs": np.arange(2)}, done=np.full(2, bool(final)), final=final)
            envs.end_rollout()
    with collector.subscribe(url) as feed:
        finals = [next(feed.rollouts(60)).final for _ in range(3)]
    rows = [{name: len(rows) for name, rows in final.items()} for final in finals]
    assert rows == [{}, {"last": 2}, {"last": 0}]


def test_frames_that_travel_as_changed_words_come_back(serve):
    served = serve(url := free_url())
    frames = np.zeros((24, 3, 84, 84), np.uint8) + np.random.default_rng(0).integers(
        0, 256, (84, 84), np.uint8
    )
    frames[:, :, 0, :3] = np.arange(24 * 9).reshape(24, 3, 3)
    done = np.arange(72).reshape(24, 3) % 23 == 22
    with collector.Client(served.url) as client, client.vector(3) as envs:
        envs.extend({"obs": frames}, done=done, final={"obs": ~frames})
        envs.end_rollout(obs=frames[0])
    with collector.subscribe(url) as feed:
        rollout = next(feed.rollouts(60))
    np.testing.assert_array_equal(rollout.steps["obs"], frames)
    np.testing.assert_array_equal(rollout.final["obs"], ~frames[done])


LEARNER = """
import collector, sys
feed = collector.subscribe(sys.argv[1])
rollouts = feed.rollouts(60)
feed.ack([next(rollouts) for _ in range(3)][1])
print(flush=True)
sys.stdin.read()
"""


def test_a_killed_learner_gets_the_rollouts_that_it_had_not_acked_again(serve):
    served = serve(url := free_url())
    played = record_some(served.url, 3)
    before, command = backlog(served), [sys.executable, "-c", LEARNER, url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as learner:
        assert learner.stdout.readline()
        wait_for(lambda: backlog(served) < before - 5)  # the vector's closing makes up to 5
        learner.kill()
    with collector.subscribe(url) as feed:
        for each in played[::2]:
            assert_rollout(rollout := next(feed.rollouts(60)), each)
            feed.ack(rollout)
        assert served.stop() == 0


def test_a_killed_collector_repeats_no_rollout_and_all_are_settled(serve):
    served = serve(url := free_url())
    played = record_some(served.url, 5, steps=32, envs=64)
    with collector.subscribe(url) as feed:
        rollouts = feed.rollouts(60)
        got = [next(rollouts) for _ in range(2)]
        served.kill()
        feed.ack(got[0])
        served.start()
        got += [next(rollouts) for _ in range(3)]
        for rollout, each in zip(got, played, strict=True):
            assert_rollout(rollout, each)
            feed.ack(rollout)
        assert served.stop() == 0
        assert feed.stats.duplicates > played[0].done.sum()
        assert list(feed.rollouts(0.01)) == []


def test_after_both_are_killed_an_unacked_rollout_comes_whole(serve):
    served = serve(url := free_url())
    played = record_some(served.url, 3)
    with collector.subscribe(url) as feed:
        next(feed.rollouts(60))
        served.kill()
    served.start()
    with collector.subscribe(url) as feed:
        for each in played:
            assert_rollout(next(feed.rollouts(60)), each)


def test_a_wrong_mark_becomes_a_dead_letter(serve, monkeypatch):
    served = serve(url := free_url())
    monkeypatch.setattr("collector.feed.rollout.MAX_ROLLOUT_STEPS", 23)
    record_some(served.url, 1)
    (small,) = record_some(served.url, 1, steps=2)
    with collector.subscribe(url) as feed:
        assert_rollout(rollout := next(feed.rollouts(60)), small)
        feed.ack(rollout)
        wait_for(lambda: not list(feed.rollouts(0)) and not backlog(served))
    (letter,) = (served.spool / "dead").glob("*.letter")
    assert b"it has 24 steps in all; the limit is 23" in letter.read_bytes()


async def test_cancelling_the_async_iteration_loses_nothing(serve):
    served = serve(url := free_url())
    async with collector.subscribe(url) as feed:
        assert [rollout async for rollout in feed.rollouts(timeout=0.01)] == []
        recording = asyncio.create_task(asyncio.to_thread(record_some, served.url, 40))
        rollouts, got = feed.rollouts(), []
        while len(got) < 40:
            getting = asyncio.ensure_future(anext(rollouts))
            await asyncio.wait([getting], timeout=0.0005)
            if not getting.cancel():
                got.append(getting.result())
        for rollout, each in zip(got, await recording, strict=True):
            assert_rollout(rollout, each)
            await feed.ack(rollout)
        with pytest.raises(collector.UsageError, match="read by rollouts"):
            await feed.get(0)
        assert served.stop() == 0
    assert [rollout async for rollout in rollouts] == []
