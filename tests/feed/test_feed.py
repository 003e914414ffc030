"""`subscribe` over ZMQ."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import collector
from collector.feed.feed import Feed
from collector.feed.zmq import ZmqInlet
from collector.transport.address import Address
from collector.transport.zmq import ZmqListener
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


def test_threads_that_share_a_feed_get_each_part_once(serve):
    url = free_url()
    served = serve(url)
    got, interval = [], sys.getswitchinterval()

    def learn():
        for trajectory in feed:
            feed.ack(trajectory)
            got.append(trajectory.id)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor() as pool, collector.subscribe(url) as feed:
            learners = [pool.submit(learn) for _ in range(4)]
            sent = publish(served.url, 3000)
            wait_for(lambda: len(got) >= len(sent))
    finally:
        sys.setswitchinterval(interval)
    assert [learner.result() for learner in learners] == [None] * 4
    assert sorted(got) == sorted(sent)
    assert served.stop() == 0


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


def cut(first_step, length, last=False):
    """Part 1 of one episode, as some way of cutting it gives."""
    steps = {"n": np.arange(first_step, first_step + length)}
    return collector.Trajectory(
        id="episode", actor_id="a", steps=steps, part=1, first_step=first_step, last=last
    )


def forward(url, *parts):
    with collector.Client(url) as client:
        for part in parts:
            client.forward(part)


def test_a_part_that_was_cut_another_way_is_no_repeat_and_has_its_own_ack(serve):
    url = free_url()
    served = serve(url)
    cuts = [cut(4, 4), cut(2, 4), cut(4, 6), cut(4, 4, last=True)]
    forward(served.url, *cuts, cuts[1])
    with collector.subscribe(url) as feed:
        got = [feed.get(60)]
        wait_for(lambda: feed.stats.duplicates)
        assert feed.stats.duplicates == 1
        got += [feed.get(60) for _ in cuts[1:]]
        for each, sent in zip(got, cuts, strict=True):
            assert_same(each, sent)
        for each in (got[0], got[1], got[3], got[0]):
            feed.ack(each)
        wait_for(lambda: backlog(served) == 1)
        feed.ack(got[0])  # again, when only another cut is left
        assert feed.stats.acked == 3
    with collector.subscribe(url) as feed:
        assert_same(feed.get(60), cuts[2])


def test_an_id_and_number_ack_every_cut_that_was_given_and_none_that_waits(serve):
    url = free_url()
    served = serve(url)
    forward(served.url, cut(4, 4), cut(2, 4), cut(3, 4), cut(4, 4))
    with collector.subscribe(url) as feed:
        wait_for(lambda: feed.stats.duplicates)  # so all have come
        feed.ack(("episode", 1))
        assert feed.stats.acked == 0
        assert [feed.get(60).first_step for _ in range(2)] == [4, 2]
        feed.ack(("episode", 1))
        assert feed.stats.acked == 2
    with collector.subscribe(url) as feed:
        assert feed.get(60).first_step == 3


def test_a_part_that_the_learner_cropped_can_still_be_acked(serve):
    url = free_url()
    served = serve(url)
    forward(served.url, cut(4, 4))
    with collector.subscribe(url) as feed:
        feed.ack(replace(feed.get(60), steps={"n": np.arange(2)}, length=2))
    assert served.stop() == 0


def test_a_reader_that_does_not_ack_is_bounded_and_the_oldest_come_again(
    serve, broker, monkeypatch, caplog
):
    monkeypatch.setattr("collector.feed.inbox.MAX_UNACKED_PARTS", 50, raising=False)
    sent = publish(serve(broker.url).url, 200)
    with collector.subscribe(broker.url) as feed:
        got = [feed.get(60) for _ in sent]
        assert [t.id for t in got] == sent
        for trajectory in got:
            feed.ack(trajectory)
        assert feed.stats.acked == 50
    assert caplog.text.count("over 50 parts are not acked") == 1
    with collector.subscribe(broker.url) as feed:
        assert [feed.get(60).id for _ in range(150)] == sent[:150]


async def test_a_feed_on_the_callers_loop_needs_no_thread_and_no_exit_hook(serve, monkeypatch):
    url = free_url()
    served = serve(url)
    sent = publish(served.url, 20)
    monkeypatch.setattr("collector.feed.core.background", None)
    inlet = ZmqInlet(ZmqListener(Address.parse(url)))
    blocking = Feed(inlet, None, loop=asyncio.get_running_loop())
    assert blocking.get(0) is None
    with pytest.raises(collector.UsageError, match="cannot block the loop"):
        blocking.get()
    async with blocking as feed:
        for name in sent:
            feed.ack(trajectory := await feed.get(60))
            assert trajectory.id == name
    assert served.stop() == 0


@pytest.mark.parametrize("share", [{"worker": "0"}, {"workers": "2"}, {"workers": 2.0}])
def test_a_worker_count_that_is_no_whole_number_is_named(broker, share):
    with pytest.raises(collector.UsageError, match=f"{next(iter(share))} must be a whole number"):
        collector.subscribe(broker.url, **share).close()
