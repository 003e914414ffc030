"""What is in no rollout must not fill the spool of a collector whose learner reads rollouts."""

import gymnasium
import numpy as np
import pytest

import collector
from collector.gym import RecordVector
from tests.support.processes import free_url, wait_for


def step(envs, count):
    for _ in range(count):
        envs.step({"obs": np.zeros((4, 2))}, done=np.zeros(4, bool))


@pytest.fixture
def learning(serve):
    served = serve(url := free_url())
    with collector.subscribe(url) as feed, collector.Client(served.url, "sim") as client:
        assert list(feed.rollouts(timeout=0)) == []
        yield client, feed, lambda: served.status()["sinks"][0]["backlog"]


def test_a_vector_that_closes_before_its_first_rollout_lets_go_of_its_parts(learning):
    client, feed, backlog = learning
    with client.vector(4) as envs:
        step(envs, 3)
    client.flush()
    wait_for(lambda: not backlog())
    assert feed.stats.unused == 4


@pytest.mark.parametrize("infos", [False, True], ids=["as arrays", "one by one"])
def test_the_episodes_of_record_vector_are_acked_while_it_is_open(learning, infos):
    client, feed, backlog = learning
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 1, "sync"), client, infos=infos)
    envs.reset(seed=0)
    envs.step([0])
    client.flush()
    wait_for(lambda: not backlog())
    envs.close()
    client.flush()
    wait_for(lambda: feed.stats.unused == client.stats.sent == 2)


def test_a_rollout_whose_rest_does_not_come_is_warned_of(monkeypatch, caplog, request):
    monkeypatch.setattr("collector.feed.rollout_inbox._SWEEP_SECONDS", 0.05)
    monkeypatch.setattr("collector.feed.rollout_inbox._STALL_SECONDS", 0.1)
    client, _, _ = request.getfixturevalue("learning")
    step(client.vector(4), 3)
    client.flush()
    wait_for(lambda: "of actor 'sim' wait for the rest of their rollout" in caplog.text)
    assert "--spool-limit" in caplog.text
    assert "end_rollout" in caplog.text


def test_an_actor_that_keeps_stepping_and_never_ends_a_rollout_is_named(
    monkeypatch, caplog, request
):
    monkeypatch.setattr("collector.feed.rollout_inbox._SWEEP_SECONDS", 0.05)
    monkeypatch.setattr("collector.feed.rollout_inbox._FIRST_MARK_SECONDS", 0.1)
    client, feed, _ = request.getfixturevalue("learning")
    step(envs := client.vector(4), 3)
    client.flush()
    wait_for(lambda: feed.problem == "4 parts wait for an actor to call end_rollout")
    wait_for(lambda: "actor 'sim' has sent steps" in caplog.text)
    envs.end_rollout()
    feed.ack(next(feed.rollouts(60)))
    assert feed.problem is None


@pytest.mark.parametrize("transport", ["zmq", "nats"])
def test_what_is_in_no_rollout_needs_no_commit(serve, request, transport):
    url = free_url() if transport == "zmq" else request.getfixturevalue("broker").url
    served = serve(url)
    with collector.Client(served.url) as client, client.vector(4) as envs:
        step(envs, 2)
        envs.end_rollout()
        client.publish({"x": [1]})
        step(envs, 1)
    with collector.subscribe(url, name="learner", checkpointed=True) as feed:
        next(feed.rollouts(60))
        wait_for(lambda: feed.stats.unused == 5)
        assert feed.stats.uncommitted == 0
    with collector.subscribe(url, name="learner", checkpointed=True) as feed:
        feed.ack(rollout := next(feed.rollouts(60)))  # again, since it was not committed
        assert rollout.done.shape == (2, 4)
        assert feed.commit(feed.state_dict(), 60)
    assert served.stop() == 0


def test_a_stream_of_plain_records_gets_no_mark_from_a_vector_without_rollouts(serve, broker):
    served = serve(broker.url)
    with collector.Client(served.url) as client:
        with client.vector(4) as envs:
            step(envs, 3)
        client.flush()
        wait_for(lambda: served.status()["sinks"][0]["delivered"] == 5)
        with collector.subscribe(broker.url) as feed:
            assert list(feed.rollouts(timeout=1)) == []
            assert feed.stats.unused == 0  # as it would be 4 with the mark
