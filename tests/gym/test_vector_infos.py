"""A vector's infos go to the right environment, and to the right episode."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from collector.gym import RecordVector
from tests.support.environments import Dice, assert_recorded, drive, of, play


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("as_list", [False, True], ids=["dict", "list"])
@pytest.mark.parametrize("key", ["episode", "totals"])
def test_an_episodes_statistics_are_in_its_own_final(receiver, mode, as_list, key):
    # One environment where resets are masked, since Gymnasium then zeroes the others' statistics.
    count = 1 if mode is AutoresetMode.DISABLED else 3
    made = RecordEpisodeStatistics(SyncVectorEnv([Dice] * count, autoreset_mode=mode), 9, key)
    envs = RecordVector(DictInfoToList(made) if as_list else made, receiver.client, infos=True)
    taken = drive(envs, mode, 0, 30)
    episodes = receiver.episodes()
    assert sum(not episode.interrupted for episode in episodes) > 5
    for episode in episodes:
        if not episode.interrupted:
            statistics = episode.final["info"].pop(key)
            assert statistics["r"] == episode.steps["reward"].sum()
            assert statistics["l"] == len(episode)
    for index in range(count):  # and nothing else is out of place
        assert_recorded(of(episodes, index), play(Dice(), index, taken[index]), infos=True)


@pytest.mark.parametrize("inside", [False, True], ids=["of the vector", "of each environment"])
def test_the_statistics_can_be_the_only_info_that_is_recorded(receiver, inside):
    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(Dice()) if inside else Dice()

    made = SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    made = made if inside else RecordEpisodeStatistics(made)
    drive(RecordVector(made, receiver.client, infos=["episode"]), AutoresetMode.SAME_STEP, 0, 20)
    whole = [episode for episode in receiver.episodes() if not episode.interrupted]
    assert [e.final["info"]["episode"]["l"] for e in whole] == [len(e) for e in whole] != []
    assert all(episode.steps["info"] == {} for episode in whole)


class Logs(VectorWrapper):
    """Adds infos as natively vectorised simulators do: with no masks, and some for all at once."""

    def step(self, actions):
        *outcome, _ = self.env.step(actions)
        log = {"mean": 0.5, "phase": "ab", "weights": np.arange(3), "nothing": None}
        return *outcome, {"own": np.array([10, 11]), "_own": 7, "names": ["a", "b"], "log": log}


def test_an_info_of_the_whole_vector_goes_to_every_environment(receiver):
    envs = RecordVector(Logs(gymnasium.make_vec("CartPole-v1", 2)), receiver.client, infos=True)
    drive(envs, AutoresetMode.NEXT_STEP, 0, 1)
    infos = [episode.final["info"] for episode in receiver.episodes()]
    assert [(i["own"], i["_own"], i["names"]) for i in infos] == [(10, 7, "a"), (11, 7, "b")]
    for info in infos:
        assert info["log"].pop("weights").tolist() == [0, 1, 2]
        assert info["log"] == {"mean": 0.5, "phase": "ab", "nothing": None}
