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
