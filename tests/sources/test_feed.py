"""`subscribe` over ZMQ."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import collector
from tests.support.processes import free_url, wait_for
from tests.support.trajectories import assert_same, every_kind, simple


def publish(url, count, actor="actor"):
    with collector.Client(url, actor) as client:
        return [client.publish({"n": [n]}, policy_version=n) for n in range(count)]


def backlog(served):
    return served.status()["sinks"][0]["backlog"]


def test_a_quiet_actor_overtakes_a_backlog_of_5000(serve):
    url = free_url()
    served = serve(url)
    publish(served.url, 5000, "flooder")
    with collector.subscribe(url) as feed, collector.Client(served.url, "quiet") as quiet:

        def take():
            time.sleep(0.01)  # a learner that takes 100 a second
            feed.ack(trajectory := feed.get(60))
            return trajectory.actor_id

        for _ in range(100):
            take()
        quiet.publish({})
        quiet.flush(60)
        assert "quiet" in (take() for _ in range(50))


def test_a_learner_gathers_2000_before_it_acks_any_in_any_order(serve):
    url = free_url()
    served = serve(url)
    sent = publish(served.url, 2000)
    with collector.subscribe(url) as feed:
        batch = [feed.get(60) for _ in sent]
        assert [t.id for t in batch] == sent
        for trajectory in batch[1::2]:
            feed.ack(trajectory)
        wait_for(lambda: backlog(served) == 1000)
        for trajectory in batch[::-1]:
            feed.ack(trajectory)
        assert feed.stats.acked == 2000
    assert served.stop() == 0


LEARNER = """
import collector, sys
feed = collector.subscribe(sys.argv[1])
feed.ack([feed.get(60) for _ in range(10)][3])
print(flush=True)
sys.stdin.read()
"""


def test_a_killed_learner_gets_what_it_had_not_acked_again(serve):
    url = free_url()
    served = serve(url)
    sent = publish(served.url, 10)
    command = [sys.executable, "-c", LEARNER, url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as learner:
        assert learner.stdout.readline()
        wait_for(lambda: backlog(served) == 9)
        learner.kill()
    del sent[3]
    with collector.subscribe(url) as feed:
        assert [feed.get(60).id for _ in sent] == sent


def test_repeats_after_a_collectors_restart_are_dropped_and_still_settled(serve):
    url = free_url()
    served = serve(url)
    sent = publish(served.url, 6)
    with collector.subscribe(url) as feed:
        held = [feed.get(60) for _ in sent]
        served.kill()
        feed.ack(held[0])
        served.start()
        wait_for(lambda: feed.stats.duplicates == 6 and backlog(served) == 5)
        assert feed.get(0) is None
        for trajectory in held[1:]:
            feed.ack(trajectory)
    assert served.stop() == 0


def test_several_collectors_and_a_relay_feed_one_learner(serve):
    url = free_url()
    relay = serve(url)
    edge, direct = serve(relay.url), serve(url)
    sent = publish(edge.url, 50, "far") + publish(direct.url, 50, "near")
    with collector.Client(edge.url) as client:
        client.forward(every_kind())
    with collector.subscribe(url) as feed:
        got = {t.id: t for t in (feed.get(60) for _ in range(101))}
        for trajectory in got.values():
            feed.ack(trajectory)
    assert_same(got.pop("every-kind"), every_kind())
    assert sorted(got, key=lambda name: got[name].actor_id) == sent
    assert [each.stop() for each in (edge, relay, direct)] == [0, 0, 0]


def test_a_writer_that_forwards_several_actors_keeps_its_order(serve):
    url = free_url()
    served = serve(url)
    with collector.Client(served.url) as client:
        sent = [client.forward(simple(n, actor_id=actor)) for n, actor in enumerate("aaabbc")]
    with collector.subscribe(url) as feed:
        assert [feed.get(60).id for _ in sent] == sent


def test_it_tells_idle_from_absent_and_reports_age(serve):
    url = free_url()
    with collector.subscribe(url) as feed:
        assert (feed.connected, feed.problem) == (False, "no collector is connected")
        served = serve(url)
        wait_for(lambda: feed.connected)
        assert feed.get(0.01) is None
        before = time.time()
        publish(served.url, 1)
        assert 0 < feed.get(60).age <= time.time() - before
        served.kill()
        wait_for(lambda: not feed.connected)


@pytest.mark.parametrize(("max_lag", "versions"), [(None, [0, 1, 2, 3, 4]), (2, [3, 4])])
def test_stale_trajectories_are_dropped_only_on_request_and_counted(serve, max_lag, versions):
    url = free_url()
    served = serve(url)
    publish(served.url, 5)
    with collector.subscribe(url, max_lag=max_lag) as feed:
        feed.policy_version = 5
        for version in versions:
            feed.ack(trajectory := feed.get(60))
            assert trajectory.policy_version == version
        assert feed.stats.stale == 5 - len(versions)
    assert served.stop() == 0


def test_closing_ends_an_iteration_in_another_thread_and_frees_the_port():
    url = free_url()
    with ThreadPoolExecutor() as pool:
        with collector.subscribe(url) as feed:
            with pytest.raises(collector.CollectorError, match="already in use"):
                collector.subscribe(url)
            reading = pool.submit(list, feed)
        assert reading.result(60) == []
    collector.subscribe(url).close()


async def test_the_async_feed_loses_nothing_to_timeouts_and_cancellation(serve):
    url = free_url()
    served = serve(url)
    async with collector.subscribe(url) as feed:
        assert await feed.get(0.01) is None
        publishing = asyncio.create_task(asyncio.to_thread(publish, served.url, 300))
        got = []
        while len(got) < 299:
            getting = asyncio.create_task(feed.get())
            await asyncio.wait([getting], timeout=0.0005)
            if not getting.cancel():
                got.append(getting.result())
        async for trajectory in feed:
            got.append(trajectory)
            break
        assert [t.id for t in got] == await publishing
        for trajectory in got:
            await feed.ack(trajectory)
    assert served.stop() == 0


def test_an_ack_just_before_closing_is_not_lost(serve):
    url = free_url()
    served = serve(url)
    for name in publish(served.url, 20):
        with collector.subscribe(url) as feed:
            feed.ack(trajectory := feed.get(60))
        assert trajectory.id == name
