import copy
import pickle
import subprocess
import sys
import warnings
from copy import deepcopy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

import collector
from collector import InvalidValue, UsageError
from collector.sb3 import RecordVecEnv
from tests.support.environments import Dice, assert_recorded, play, row_at
from tests.support.trajectories import assert_same

COUNT = 2
ZEROS = np.zeros(COUNT, np.int64)
SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 5}
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
NAMED = spaces.Dict(image=IMAGE, speed=spaces.Box(-1, 1, (2,), np.float64))
each_path = pytest.mark.parametrize("infos", [False, True], ids=["all at once", "with infos"])


def dice(*both_spaces):
    venv = DummyVecEnv([lambda: Dice(*both_spaces)] * COUNT)
    venv.seed(5)
    return venv


def run(venv, steps):
    for _ in range(steps):
        venv.step(ZEROS)


def of_env(episodes, index):
    own = [episode for episode in episodes if episode.metadata["env_index"] == index]
    return sorted(own, key=lambda episode: episode.created_ns)


def rows_of(batch, length):
    return [row_at({"all": batch}, index)["all"] for index in range(length)]


def assert_replays(episodes, make, steps, infos):
    """Each environment's episodes are what a plain loop gets, from its seed and its actions."""
    for index in range(COUNT):
        own = of_env(episodes, index)
        actions = [row for e in own for row in rows_of(e.steps["action"], len(e))]
        assert (len(actions), own[0].metadata["seed"]) == (steps, 5 + index)
        assert_recorded(own, play(make(), 5 + index, actions), infos)


def short_cartpole():
    return Told(gymnasium.make("CartPole-v1", max_episode_steps=14))


class Told(gymnasium.Wrapper):
    """Gives infos, and never both flags, which a `VecEnv` cannot tell."""

    def reset(self, **arguments):
        obs, _ = self.env.reset(**arguments)
        return obs, {"angle": obs[2], "fresh": True}

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return (
            obs,
            reward,
            terminated,
            truncated and not terminated,
            {"angle": obs[2], "fresh": False},
        )


@each_path
def test_ppo_on_a_dummy_vec_env_equals_a_plain_replay(receiver, infos):
    venv = RecordVecEnv(DummyVecEnv([short_cartpole] * COUNT), receiver.client, infos=infos)
    PPO("MlpPolicy", venv, **SMALL).learn(128 * COUNT)
    venv.close()
    episodes = receiver.episodes()
    assert_replays(episodes, short_cartpole, 128, infos)
    assert all(any(e.steps[flag][-1] for e in episodes) for flag in ("terminated", "truncated"))
    assert {episode.metadata["env_id"] for episode in episodes} == {"CartPole-v1"}


NEVER_CLOSED = f"""
import sys
import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import SubprocVecEnv
import collector
from tests.support.environments import Dice

gymnasium.register("Dice-v0", Dice)
workers = SubprocVecEnv([lambda: gymnasium.make("Dice-v0")] * {COUNT}, start_method="fork")
venv = collector.sb3.RecordVecEnv(workers, sys.argv[1], infos=True)
PPO("MlpPolicy", venv, **{SMALL}).learn(64 * {COUNT})
"""


def test_ppo_on_a_subproc_vec_env_that_is_never_closed_equals_a_plain_replay(serve, tmp_path):
    service = serve(f"arrow:{tmp_path / 'stored'}")
    subprocess.run([sys.executable, "-c", NEVER_CLOSED, service.url], check=True, timeout=110)
    assert service.stop() == 0
    episodes = list(collector.read(tmp_path / "stored"))
    assert any(episode.interrupted for episode in episodes)
    assert {episode.metadata["env_id"] for episode in episodes} == {"Dice-v0"}
    for index in range(COUNT):
        own = of_env(episodes, index)
        actions = np.concatenate([episode.steps["action"] for episode in own])
        assert len(actions) == 64
        played = play(Dice(), 5 + index, actions)
        played = [
            (rows, {} if e.interrupted else final)
            for e, (rows, final) in zip(own, played, strict=True)
        ]
        assert_recorded(own, played, infos=True)


@each_path
@pytest.mark.parametrize(
    ("obs_space", "action_space"),
    [
        (NAMED, spaces.Box(-1, 1, (2,))),
        (spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(3)]), spaces.MultiDiscrete([2, 3])),
        (spaces.Discrete(9), spaces.Dict(go=spaces.Discrete(2), aim=spaces.Box(-1, 1, (2,)))),
    ],
    ids=["dict", "tuple", "dict actions"],
)
def test_nested_spaces_equal_a_plain_replay(receiver, obs_space, action_space, infos):
    venv = RecordVecEnv(dice(obs_space, action_space), receiver.client, infos=infos)
    venv.reset()
    for _ in range(12):
        venv.step([action_space.sample() for _ in range(COUNT)])
    venv.close()
    assert_replays(receiver.episodes(), lambda: Dice(obs_space, action_space), 12, infos)


WRAPPERS = pytest.mark.parametrize(
    ("wrap", "space"),
    [
        (VecNormalize, spaces.Box(-9, 9, (3,), np.int32)),
        (lambda venv: VecNormalize(venv, norm_obs_keys=["speed"]), NAMED),
        (lambda venv: VecFrameStack(venv, 3), IMAGE),
        (lambda venv: VecFrameStack(venv, 3), NAMED),
        (VecTransposeImage, IMAGE),
        (VecMonitor, IMAGE),
    ],
    ids=["normalize", "normalize a dict", "stack", "stack a dict", "transpose", "monitor"],
)


@each_path
@WRAPPERS
def test_inside_a_wrapper_it_records_the_environments_own_values(receiver, wrap, space, infos):
    venv = wrap(RecordVecEnv(dice(space), receiver.client, infos=infos))
    venv.reset()
    run(venv, 12)
    venv.close()
    assert_replays(receiver.episodes(), lambda: Dice(space), 12, infos)


@each_path
@WRAPPERS
def test_around_a_wrapper_it_records_what_the_policy_sees(receiver, wrap, space, infos):
    venv, plain = RecordVecEnv(wrap(dice(space)), receiver.client, infos=infos), wrap(dice(space))
    venv.reset()
    run(venv, 12)
    venv.close()
    seen, rewards = [rows_of(deepcopy(plain.reset()), COUNT)[1]], []
    for _ in range(12):
        obs, reward, dones, step_infos = deepcopy(plain.step(ZEROS))
        if dones[1]:
            seen.append(step_infos[1]["terminal_observation"])
        seen.append(rows_of(obs, COUNT)[1])
        rewards.append(float(reward[1]))
    own = of_env(receiver.episodes(), 1)
    stored = [obs for e in own for obs in [*rows_of(e.steps["obs"], len(e)), e.final["obs"]]]
    assert_same({"obs": tuple(stored)}, {"obs": tuple(seen[: len(seen) - int(dones[1])])})
    assert [reward for episode in own for reward in episode.steps["reward"]] == rewards


@pytest.mark.parametrize(
    "make", [lambda: VecMonitor(dice()), lambda: make_vec_env(Dice, COUNT)], ids=["vec", "each"]
)
def test_a_monitors_statistics_are_in_their_own_episodes_final(receiver, make):
    venv = RecordVecEnv(make(), receiver.client, infos=True)
    venv.reset()
    run(venv, 12)
    episodes = receiver.episodes()
    assert len(episodes) >= 6
    for episode in episodes:
        stated = episode.final["info"]["episode"]
        assert (stated["l"], stated["r"]) == (len(episode), episode.steps["reward"].sum())
        assert episode.steps["info"].keys() == {"left", "inner"}


def test_it_returns_the_objects_that_the_vec_env_returned(receiver):
    class Keep(VecEnvWrapper):
        def reset(self):
            self.result = self.venv.reset()
            return self.result

        def step_wait(self):
            self.result = self.venv.step_wait()
            return self.result

    inner = Keep(dice())
    venv = RecordVecEnv(inner, receiver.client, infos=True)
    assert venv.reset() is inner.result
    for _ in range(4):
        assert venv.step(ZEROS) is inner.result
        assert all("TimeLimit.truncated" in info for info in inner.result[3])


@each_path
def test_a_reset_in_mid_episode_interrupts_and_takes_the_new_seed_and_options(receiver, infos):
    plain = VecMonitor(DummyVecEnv([short_cartpole] * COUNT))
    venv = RecordVecEnv(plain, receiver.client, infos=infos)
    venv.reset()
    latest = [venv.step(ZEROS)[0] for _ in range(2)][-1]
    venv.seed(40)
    venv.set_options([{"low": 0.0}, {"low": 0.01}])
    venv.reset()
    run(venv, 1)
    venv.reset()
    venv.close()
    for index, low in enumerate([0.0, 0.01]):
        first, second = of_env(receiver.episodes(), index)
        assert [(len(e), e.interrupted) for e in (first, second)] == [(2, True), (1, True)]
        assert first.final["obs"].tolist() == latest[index].tolist()
        assert (first.metadata["seed"], "options" in first.metadata) == (None, False)
        assert (second.metadata["seed"], second.metadata["options"]) == (40 + index, {"low": low})


@each_path
def test_labels_and_attached_values_reach_it_through_other_wrappers(receiver, infos):
    recorder = RecordVecEnv(dice(), receiver.client, infos=infos, metadata={"run": 1})
    venv = VecMonitor(VecNormalize(recorder))
    venv.set_attr("policy_version", 7)
    venv.set_attr("task_id", "left")
    venv.set_attr("task_id", "right", indices=1)
    recorder.group_id = ["a", "b"]
    assert venv.has_attr("task_id")
    assert (venv.get_attr("task_id"), venv.get_attr("group_id", [1])) == (["left", "right"], ["b"])
    venv.reset()
    for step in range(8):
        venv.attach(clock=np.array([step, -step]))
        actions = np.ones(COUNT, np.int64)
        venv.step_async(actions)
        actions[:] = 0
        venv.step_wait()
    venv.close()
    for index, labels in enumerate([(7, "left", "a", 1), (7, "right", "b", 1)]):
        own = of_env(receiver.episodes(), index)
        assert {(e.policy_version, e.task_id, e.group_id, e.metadata["run"]) for e in own} == {
            labels
        }
        assert [t for e in own for t in e.steps["clock"]] == [t * (1 - 2 * index) for t in range(8)]
        assert all(episode.steps["action"].all() for episode in own)


def test_the_environments_own_attributes_stay_within_reach(receiver):
    class Tasks(Dice):
        task_id = "reach"

    plain = DummyVecEnv([Tasks] * COUNT)
    venv = RecordVecEnv(plain, receiver.client)
    assert venv.get_attr("task_id") == ["reach", "reach"]
    venv.set_attr("task_id", "push", 0)
    venv.set_attr("gravity", 2)
    assert [(env.task_id, env.gravity) for env in plain.envs] == [("push", 2), ("reach", 2)]
    assert (venv.task_id, venv.has_attr("wind")) == (["push", None], False)


def test_a_saved_model_holds_no_recorder_and_records_again_when_loaded(receiver, tmp_path):
    def recorded(task):
        venv = RecordVecEnv(dice(), receiver.client)
        venv.task_id = task
        return venv

    venv = VecNormalize(recorded("first"))
    evaluate = EvalCallback(VecNormalize(recorded("eval")), eval_freq=32, warn=False, verbose=0)
    PPO("MlpPolicy", venv, **SMALL).learn(32 * COUNT, evaluate).save(tmp_path / "ppo")
    venv.save(tmp_path / "statistics")
    venv.close()
    assert b"collector" not in (tmp_path / "statistics").read_bytes()
    venv = VecNormalize.load(tmp_path / "statistics", recorded("second"))
    PPO.load(tmp_path / "ppo", venv).learn(32 * COUNT)
    venv.close()
    episodes = receiver.episodes()
    steps = {
        t: sum(len(e) for e in episodes if e.task_id == t) for t in ("first", "second", "eval")
    }
    assert steps["first"] == steps["second"] == 32 * COUNT
    assert steps["eval"] >= 5


@each_path
def test_an_environment_that_raises_interrupts_those_that_had_stepped(receiver, infos):
    venv = RecordVecEnv(DummyVecEnv([short_cartpole] * COUNT), receiver.client, infos=infos)
    venv.reset()
    run(venv, 2)
    with pytest.raises(AssertionError):
        venv.step(np.array([0, 9]))
    with pytest.warns(UserWarning, match="outside an episode"):
        run(venv, 1)
    venv.close()
    assert [(len(e), e.interrupted) for e in receiver.episodes()] == [(2, True)] * COUNT


def test_bad_input_is_refused_with_its_cause(receiver):
    class Forgets(VecMonitor):
        def step_wait(self):
            return *self.venv.step_wait()[:3], [{}] * COUNT

    with pytest.raises(UsageError, match=r"not Dice; .* collector\.gym\.Record"):
        RecordVecEnv(Dice(), receiver.client)
    venv = RecordVecEnv(Forgets(dice()), receiver.client)
    venv.reset()
    with pytest.raises(InvalidValue, match="one entry for each of 2 environments"):
        venv.attach(value=np.zeros(3))
    with pytest.raises(UsageError, match="has no 'terminal_observation'"):
        run(venv, 4)


@each_path
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda venv: pickle.loads(pickle.dumps(venv))],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_steps_and_records_nothing(receiver, duplicate, infos):
    venv = RecordVecEnv(dice(), receiver.url, infos=infos)  # with a client of its own
    venv.reset()
    for _ in range(6):
        ahead = VecMonitor(duplicate(duplicate(venv)))
        ahead.set_attr("policy_version", 1, indices=0)
        ahead.attach(guess=np.ones(COUNT))
        foreseen = ahead.step(ZEROS)
        ahead.reset()
        run(ahead, 5)
        ahead.close()
        assert_same(venv.step(ZEROS)[:3], foreseen[:3])
    venv.close()
    assert_replays(receiver.episodes(), Dice, 6, infos)


def test_a_recorder_in_each_environment_takes_labels_as_the_gymnasium_page_says(receiver):
    venv = make_vec_env(lambda: collector.gym.Record(Dice(), receiver.client), COUNT)
    venv.env_method("set_wrapper_attr", "policy_version", 5)
    venv.reset()
    run(venv, 4)
    assert {episode.policy_version for episode in receiver.episodes()} == {5}


def test_an_info_that_cannot_be_recorded_is_left_out_with_one_warning_and_counted(receiver):
    class Leaky(Dice):
        def _info(self):
            return super()._info() | {"engine": object()}

    venv = VecMonitor(RecordVecEnv(DummyVecEnv([Leaky] * COUNT), receiver.client, infos=True))
    venv.seed(5)
    with warnings.catch_warnings(record=True, action="always") as caught:
        venv.reset()
        run(venv, 12)
    venv.close()
    assert ["'info.engine'" in str(warning.message) for warning in caught] == [True]
    episodes = receiver.episodes()
    assert_replays(episodes, Dice, 12, infos=True)
    resets = COUNT + sum(not episode.interrupted for episode in episodes)
    assert venv.left_out == {"info.engine": 12 * COUNT + resets}


@each_path
def test_a_version_may_change_within_an_episode(receiver, infos):
    venv = RecordVecEnv(make_vec_env("CartPole-v1", 2), receiver.client, infos=infos)
    venv.reset()
    for version in range(3):
        venv.set_attr("policy_version", version)
        venv.step(np.zeros(2, int))
    venv.close()
    assert [(e.policy_version, e.last_policy_version) for e in receiver.episodes()] == [(0, 2)] * 2
