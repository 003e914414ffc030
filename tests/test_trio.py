"""An actor and a learner that have no asyncio loop of their own."""

import numpy as np
import pytest
import trio

import collector
from tests.support.processes import free_url
from tests.support.rollouts import assert_rollout, record_some


def test_an_actor_and_a_learner_run_under_trio(serve):
    served = serve(learner := free_url())
    sent, got = [], []

    async def act():
        # So small a budget that most steps wait for the collector.
        async with collector.AsyncClient(served.url, budget_bytes=1, part_bytes=1 << 20) as client:
            for number in range(20):
                sent.append(await client.publish({"obs": np.full((3, 2), number)}))
            await client.flush()
            assert client.stats.acknowledged == 20

    async def learn():
        async with collector.subscribe(learner) as feed:
            async for trajectory in feed:
                got.append((trajectory.id, trajectory.steps["obs"][0, 0]))
                await feed.ack(trajectory)
                if len(got) == 20:
                    break
            assert await feed.get(timeout=0.05) is None

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(act)
            nursery.start_soon(learn)

    trio.run(main)
    assert got == [(name, number) for number, name in enumerate(sent)]
    assert served.stop() == 0  # so the learner's acks have arrived


def test_cancelled_blocks_still_store_their_steps_and_send_their_acks(serve):
    served = serve(learner := free_url(), args=["--drain-timeout", "2"])

    async def main():
        with trio.CancelScope() as scope:
            async with collector.AsyncClient(served.url) as client:
                await client.episode().step(reward=1.0)
                scope.cancel()
                await trio.sleep_forever()
        assert client.stats.acknowledged == 1
        with trio.CancelScope() as scope:
            async with collector.subscribe(learner) as feed:
                feed.ack(episode := await feed.get(60))
                scope.cancel()
                await feed.get()
        return episode, scope.cancelled_caught

    episode, was_cancelled = trio.run(main)
    assert (len(episode), episode.interrupted, was_cancelled) == (1, True, True)
    assert served.stop() == 0


def test_rollouts_under_trio_survive_cancelled_waits(serve):
    served, got = serve(learner := free_url()), []

    async def learn(feed):
        rollouts = feed.rollouts()
        while len(got) < 10:
            with trio.move_on_after(0.001):
                async for rollout in rollouts:
                    got.append(rollout)
                    await feed.ack(rollout)

    async def main():
        async with collector.subscribe(learner) as feed:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(learn, feed)
                played = await trio.to_thread.run_sync(record_some, served.url, 10)
            assert served.stop() == 0
        return played

    played = trio.run(main)
    for rollout, each in zip(got, played, strict=True):
        assert_rollout(rollout, each)


def test_a_flush_times_out_under_trio():
    async def main():
        async with collector.AsyncClient(free_url(), close_timeout=0.05) as client:
            await client.publish({})

    with pytest.raises(collector.FlushTimeout, match="1 unacknowledged"):
        trio.run(main)
