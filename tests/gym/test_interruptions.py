"""Ctrl-C, and a handler that closes the wrapper, at every instruction of a step."""

from contextlib import suppress
from functools import partial

import gymnasium
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from collector import UsageError
from collector.gym import Record, RecordVector
from tests.support.instructions import ctrl_c, run_with_handler


class Counting(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.t, {}

    def step(self, action):
        self.t += 1
        return self.t, 0.0, self.t == 3, False, {}


@pytest.mark.filterwarnings("ignore:a step outside an episode")
@pytest.mark.parametrize(
    "before", [0, 1, 2], ids=["the first step", "a middle step", "the last step"]
)
@pytest.mark.parametrize("handler", [ctrl_c, Record.close])
def test_the_final_observation_is_the_one_after_the_last_stored_step(receiver, before, handler):
    env, reached, rounds = Record(Counting(), receiver.client), True, 0
    while reached:
        env.reset()
        for _ in range(before):
            env.step(0)
        with suppress(KeyboardInterrupt, UsageError):
            reached = run_with_handler(partial(env.step, 0), rounds, partial(handler, env))
        env.close()
        rounds += 1
    episodes = receiver.episodes()
    assert len(episodes) == rounds or not before  # an episode with no step is not stored
    assert {len(episode) for episode in episodes} == {before, before + 1} - {0}
    for episode in episodes:
        assert [*episode.steps["obs"], episode.final["obs"]] == list(range(len(episode) + 1))


@pytest.mark.filterwarnings("ignore:a step outside an episode")
@pytest.mark.parametrize("before", [0, 2], ids=["the first step", "the last step"])
@pytest.mark.parametrize("handler", [ctrl_c, RecordVector.close])
def test_the_same_holds_in_a_vector(receiver, before, handler):
    plain = SyncVectorEnv([Counting] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    plain.close = lambda: None  # it is used again
    envs, reached, rounds = RecordVector(plain, receiver.client), True, 0
    while reached:
        envs.reset()
        for _ in range(before):
            envs.step([0, 0])
        with suppress(KeyboardInterrupt, UsageError):
            step = partial(envs.step, [0, 0])
            reached = run_with_handler(step, rounds, partial(handler, envs), skip_local=True)
        envs.close()
        rounds += 1
    episodes = receiver.episodes()
    assert len(episodes) == 2 * rounds or not before
    assert {len(episode) for episode in episodes} == {before, before + 1} - {0}
    for episode in episodes:
        assert [*episode.steps["obs"], episode.final["obs"]] == list(range(len(episode) + 1))
