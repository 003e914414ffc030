"""A copy of a recorded environment steps, and records nothing."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest

from collector.gym import Record, RecordVector
from tests.support.environments import Dice, assert_recorded, every_space, play
from tests.support.trajectories import assert_same

each_way = pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))],
    ids=["deepcopy", "pickle"],
)


@each_way
def test_a_planner_looks_ahead_on_copies(receiver, duplicate):
    recorded = Record(Dice(every_space()), receiver.url, infos=True)  # with a client of its own
    env = gymnasium.wrappers.TimeLimit(recorded, 99)
    env.reset(seed=3)
    recorded.policy_version = 4
    for _ in range(12):
        ahead = duplicate(duplicate(env))
        assert ahead.get_wrapper_attr("policy_version") == 4
        ahead.env.attach(guess=1.0)
        foreseen = ahead.step(0)
        play(ahead, 0, [1] * 9)
        ahead.close()
        assert_same(env.step(0), foreseen)
        if foreseen[2] or foreseen[3]:
            env.reset()
    env.close()
    assert_recorded(receiver.episodes(), play(Dice(every_space()), 3, [0] * 12), infos=True)


@each_way
@pytest.mark.parametrize("infos", [False, True])
def test_a_copy_of_a_vector(receiver, duplicate, infos):
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2), receiver.url, infos=infos)
    envs.reset(seed=0)
    for _ in range(3):
        ahead = duplicate(envs)
        ahead.attach(guess=np.ones(2))
        foreseen = ahead.step(np.arange(2))
        ahead.reset()
        ahead.step(np.arange(2))
        ahead.close()
        assert_same(envs.step(np.arange(2)), foreseen)
    envs.close()
    assert [(len(e), "guess" in e.steps) for e in receiver.episodes()] == [(3, False)] * 2


def test_a_shallow_copy_steps_the_same_environment_and_so_records(receiver):
    with copy.copy(Record(Dice(), receiver.client)) as env:
        played = play(env, 0, [0] * 9)
    assert_recorded(receiver.episodes(), played)
