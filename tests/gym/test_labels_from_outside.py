"""The documented ways to set a label on a recorder that other wrappers or processes enclose."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from collector.gym import Record

# The workers fork beside the threads of the receiver, which they never use.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
each_vec_env = pytest.mark.parametrize(
    "vec_env", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")], ids=["dummy", "subproc"]
)


def inside_monitor(url):
    return Monitor(Record(gymnasium.make("CartPole-v1"), url))


def outside_monitor(url):
    return Record(Monitor(gymnasium.make("CartPole-v1")), url)


def versions(receiver, venv):
    venv.reset()
    venv.step(np.zeros(2, int))
    venv.close()
    return [episode.policy_version for episode in receiver.episodes()]


@each_vec_env
def test_sb3_reaches_an_inner_recorder_by_set_wrapper_attr(receiver, vec_env):
    venv = vec_env([partial(inside_monitor, receiver.url)] * 2)
    venv.env_method("set_wrapper_attr", "policy_version", 5)
    assert versions(receiver, venv) == [5, 5]


@each_vec_env
def test_sb3_reaches_an_outermost_recorder_by_set_attr(receiver, vec_env):
    venv = vec_env([partial(outside_monitor, receiver.url)] * 2)
    venv.set_attr("policy_version", 5)
    assert versions(receiver, venv) == [5, 5]


def test_gymnasiums_set_attr_reaches_an_inner_recorder(receiver):
    envs = gymnasium.vector.SyncVectorEnv([partial(inside_monitor, receiver.url)] * 2)
    envs.set_attr("policy_version", [5, 6])
    assert versions(receiver, envs) == [5, 6]
