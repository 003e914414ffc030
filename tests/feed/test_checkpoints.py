"""`checkpointed=True`, through real collectors and a real broker."""

import itertools
import json
import math
import threading
from itertools import islice

import numpy as np
import pytest

import collector
from collector.errors import NewerFormat
from tests.support.processes import free_url, wait_for


class Pipeline:
    """A collector, and the address at which a learner reads it."""

    def __init__(self, served, url):
        self.served, self.url, self._numbers = served, url, itertools.count()

    def publish(self, count, size=1):
        """Scored groups of two. Returns their ids."""
        with collector.Client(self.served.url, "actor") as client:
            names = [f"g{n}" for n in islice(self._numbers, count)]
            for name in names:
                for _ in range(2):
                    steps = {"x": np.random.default_rng().random((1, size))}
                    id = client.publish(steps, group_id=name, group_size=2)
                    client.annotate(id, group_id=name, reward=1.0)
        return names

    def subscribe(self, resume=None):
        return collector.subscribe(self.url, checkpointed=True, resume=resume)

    def rest(self, feed, count):
        """The ids of the groups that are left, which must be that many."""
        names = [group.id for group in take(feed, count)]
        assert self.publish(1) == [take(feed, 1)[0].id]
        assert (feed.stats.waiting_for_members, feed.stats.waiting_for_scores) == (0, 0)
        return names

    def backlog(self):
        return self.served.status()["sinks"][0]["backlog"]


def take(feed, count):
    groups = list(islice(feed.groups(require="reward", timeout=60), count))
    assert len(groups) == count, feed.problem
    return groups


def saved(feed):
    return json.loads(json.dumps(feed.state_dict()))


def saved_after_one(feed):
    feed.ack(take(feed, 1))
    return saved(feed)


@pytest.fixture(params=["zmq", "nats"])
def pipeline(request, serve):
    if request.param == "zmq":
        return Pipeline(serve(url := free_url()), url)
    url = request.getfixturevalue("broker").url
    return Pipeline(serve(f"{url}?format=2"), url)


@pytest.fixture
def zmq(serve):
    return Pipeline(serve(url := free_url()), url)


@pytest.mark.parametrize("commits", [True, False], ids=["committed", "died before commit"])
def test_a_resumed_feed_gives_all_that_its_state_does_not_cover(pipeline, commits):
    names = pipeline.publish(8)
    with pipeline.subscribe() as feed:
        groups = take(feed, 8)
        feed.ack(groups[1:6:2])
        state = saved(feed)
        feed.ack(groups[6])  # trained on, but after the save
        assert not commits or feed.commit(state, 60)
    pipeline.served.kill()
    pipeline.served.start()
    with pipeline.subscribe(state) as feed:
        covered = {group.id for group in groups[1:6:2]}
        assert sorted(pipeline.rest(feed, 5)) == sorted(set(names) - covered)


def test_a_commit_of_parts_that_were_not_read_again_holds_too(pipeline):
    pipeline.publish(6)
    with pipeline.subscribe() as feed:
        feed.ack(take(feed, 6)[1:])
        state = saved(feed)
    with pipeline.subscribe(state) as feed:
        assert feed.commit(state, 60)
        state = saved(feed)
        assert state["sources"] == {}
    pipeline.served.kill()
    pipeline.served.start()
    for resume, left in ((state, ["g0"]), (None, ["g0", "g6"])):
        with pipeline.subscribe(resume) as feed:
            assert pipeline.rest(feed, len(left)) == left


def test_annotations_reach_a_stream_of_the_first_format(serve, broker):
    pipeline = Pipeline(serve(broker.url), broker.url)
    with pipeline.subscribe() as feed:
        assert pipeline.publish(1) == [take(feed, 1)[0].id]


def test_a_state_holds_only_what_is_uncommitted(pipeline):
    pipeline.publish(30)
    with pipeline.subscribe() as feed:
        for _ in range(3):
            feed.ack(take(feed, 10))
            state = saved(feed)
            assert feed.stats.uncommitted == 40
            assert len(json.dumps(state)) < 400
            assert feed.commit(state, 60)
            assert (feed.stats.uncommitted, saved(feed)["sources"]) == (0, {})
        wait_for(lambda: pipeline.backlog() == 0)


def test_a_state_older_than_the_last_commit_is_an_error(pipeline):
    pipeline.publish(3)
    with pipeline.subscribe() as feed:
        states = []
        for _ in range(2):
            feed.ack(take(feed, 1))
            states.append(saved(feed))
            assert feed.commit(states[-1], 60)
    pipeline.served.kill()
    pipeline.served.start()
    with pipeline.subscribe(states[0]) as feed:
        for call in (lambda: take(feed, 1), feed.state_dict, lambda: feed.commit(states[0])):
            with pytest.raises(collector.UsageError, match="older than the last commit"):
                call()
    with pipeline.subscribe(states[1]) as feed:
        assert pipeline.rest(feed, 1) == ["g2"]


def test_saving_again_before_any_connection_does_not_make_an_old_state_new(zmq):
    zmq.publish(2)
    with zmq.subscribe() as feed:
        states = [saved_after_one(feed) for _ in range(2)]
        assert feed.commit(states[1], 60)
    zmq.served.kill()
    with zmq.subscribe(states[0]) as feed:
        again = saved(feed)
        assert not feed.commit(again, 0)
    zmq.served.start()
    with zmq.subscribe(again) as feed, pytest.raises(collector.UsageError, match="older than"):
        next(feed.groups(timeout=20))


def test_a_run_that_went_back_cannot_commit_a_state_that_it_left_behind(pipeline):
    names = pipeline.publish(4)
    with pipeline.subscribe() as feed:
        states = [saved_after_one(feed) for _ in range(3)]
    for resume in (None, states[1]):
        with pipeline.subscribe(resume) as feed:
            take(feed, 1)
            saved(feed)
            with pytest.raises(collector.UsageError, match="has not trained on"):
                feed.commit(states[2])
    with pipeline.subscribe(states[1]) as feed:
        assert feed.commit(states[0], 60)  # as a trainer does that commits late
        assert pipeline.rest(feed, 2) == names[2:]


def test_a_commit_in_several_pieces(pipeline, monkeypatch):
    monkeypatch.setattr("collector.feed.checkpoints.MAX_COMMIT_RUNS", 2)
    names = pipeline.publish(14)
    with pipeline.subscribe() as feed:
        feed.ack(take(feed, 14)[::2])
        assert feed.commit(saved(feed), 60)
        assert saved(feed)["sources"] == {}
    with pipeline.subscribe() as feed:
        assert pipeline.rest(feed, 7) == names[1::2]


def test_a_commit_outlasts_an_absent_collector(zmq):
    zmq.publish(2)
    with zmq.subscribe() as feed:
        feed.ack(take(feed, 2))
        zmq.served.kill()
        assert not feed.commit(state := saved(feed), 0.05)
        assert saved(feed)["sources"] == state["sources"] != {}
        zmq.served.start()
        wait_for(lambda: saved(feed)["sources"] == {} and zmq.backlog() == 0)
        assert zmq.rest(feed, 0) == []


@pytest.mark.parametrize("how", ["the same state again", "no timeout"])
async def test_a_commit_waits_for_a_collector_that_missed_one_only_if_asked(zmq, how, caplog):
    zmq.publish(1)
    with zmq.subscribe() as feed:
        feed.ack(take(feed, 1))
        zmq.served.kill()
        wait_for(lambda: not feed.connected)
        assert not feed.commit(saved(feed), 0.01)
        state = saved(feed)
        assert not feed.commit(state, 3600)
        assert caplog.text.count("a commit cannot reach 1 sender") == 1
        async with feed as awaited:
            is_repeat = how == "the same state again"
            stored = awaited.commit(state, 60) if is_repeat else awaited.commit(saved(feed), None)
            zmq.served.start()
            assert await stored


def test_get_and_rollouts_resume_in_the_middle_of_a_block(zmq):
    with collector.Client(zmq.served.url, "actor") as client, client.vector(4) as vector:
        for version in range(3):
            vector.policy_version = version
            vector.step({"obs": np.zeros(4)}, done=np.ones(4, bool))
            vector.end_rollout()
    with zmq.subscribe() as feed:
        feed.ack(list(islice(feed.rollouts(60), 3))[1])
        state = saved(feed)
    with zmq.subscribe(state) as feed:
        assert [each.policy_version for each in islice(feed.rollouts(60), 2)] == [0, 2]
    with zmq.subscribe(state) as feed:
        parts = [feed.get(60) for _ in range(8)]
        feed.ack(parts[1:7])
        state = saved(feed)
        assert feed.commit(state, 60)
    zmq.served.kill()
    zmq.served.start()
    with zmq.subscribe(state) as feed:
        assert [feed.get(60).id for _ in range(2)] == [parts[0].id, parts[7].id]


async def test_the_async_feed_has_the_same_calls(zmq):
    names = zmq.publish(2)
    async with zmq.subscribe() as feed:
        async for group in feed.groups(require="reward", timeout=60):
            await feed.ack(group)
            break
        state = feed.state_dict()
        assert await feed.commit(state, 60)
    async with zmq.subscribe(state) as feed:
        assert (await anext(feed.episodes(require="reward", timeout=60))).group_id == names[1]


def test_the_feed_says_when_its_own_uncommitted_data_fills_the_spool(serve, caplog, monkeypatch):
    monkeypatch.setattr("collector.feed.core._STALL_CHECK_SECONDS", 0.05)
    served = serve(url := free_url(), args=["--spool-limit", "4MiB"])
    noise = {"x": np.random.default_rng(0).integers(0, 256, (1, 2**18), np.uint8)}
    client = collector.Client(served.url, "actor")
    with collector.subscribe(url, checkpointed=True) as feed, client:
        for _ in range(24):
            client.publish(noise)

        def problem():
            feed.ack(list(feed.episodes(timeout=0)))
            return "spool is full, and this feed has not committed" in (feed.problem or "")

        wait_for(lambda: problem() and "nothing comes: a collector's spool is full" in caplog.text)
        assert feed.connected
        while feed.stats.received < 24:
            assert feed.commit(feed.state_dict(), 60)
            feed.ack(list(feed.episodes(timeout=0.1)))


def test_a_sender_that_stores_no_commits_is_an_error():
    with collector.subscribe(url := free_url(), checkpointed=True) as feed:
        client = collector.Client(url, "actor")
        client.publish({"x": [1]})
        with pytest.raises(collector.CollectorError, match=r"release 0\.1\.0"):
            feed.get(60)
        with pytest.raises(collector.FlushTimeout):
            client.close(0)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"version": 2}, NewerFormat, "version 2"),
        ({"commit": None}, collector.UsageError, "not what feed.state_dict.. gave: commit"),
        ({"sources": {"x": {}}}, collector.UsageError, "not what feed.state_dict"),
        ({"sources": {"a" * 32: {"b" * 32: [[2, 1]]}}}, collector.UsageError, "ends before"),
        ({"reader": "stream s"}, collector.UsageError, "another feed .stream s."),
    ],
)
def test_a_state_that_is_not_this_feeds_is_named(change, error, words):
    with collector.subscribe(url := free_url(), checkpointed=True) as feed:
        state = feed.state_dict() | change
        with pytest.raises(error, match=words):
            feed.commit(state)
    with pytest.raises(error, match=words):
        collector.subscribe(url, checkpointed=True, resume=state)


@pytest.mark.parametrize("rest", [{"model": []}, {"version": 7}])
def test_a_whole_checkpoint_in_place_of_its_state_gets_a_hint(rest):
    with collector.subscribe(url := free_url(), checkpointed=True) as feed:
        saved = rest | {"feed": feed.state_dict()}
    with pytest.raises(collector.UsageError, match=r"pass only the feed's state.* under 'feed'"):
        collector.subscribe(url, checkpointed=True, resume=saved)


def test_checkpoint_calls_need_checkpointed():
    feed = collector.subscribe(url := free_url())
    with feed, pytest.raises(collector.UsageError, match="checkpointed=True"):
        feed.state_dict()
    with pytest.raises(collector.UsageError, match="checkpointed=True"):
        collector.subscribe(url, resume={})
    with pytest.raises(collector.UsageError, match="observe"):
        collector.subscribe(free_url().replace("tcp", "nats") + "?observe=1", checkpointed=True)


def test_a_timeout_may_be_infinite_but_must_be_a_number():
    with collector.subscribe(free_url(), checkpointed=True) as feed:
        with pytest.raises(collector.InvalidValue, match="timeout must be None or seconds"):
            feed.commit(feed.state_dict(), math.nan)
        threading.Timer(0.2, feed.close).start()
        assert list(feed.groups(timeout=math.inf)) == []
