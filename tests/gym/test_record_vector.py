from functools import partial
from types import SimpleNamespace

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import collector
from collector.gym import RecordVector
from tests.support.environments import Dice, assert_recorded, drive, every_space, of, play
from tests.support.trajectories import assert_same

# The workers fork beside the threads of the client, which they never use.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

KINDS = {
    "sync": SyncVectorEnv,
    "sync-no-copy": partial(SyncVectorEnv, copy=False),
    "async-no-copy": partial(AsyncVectorEnv, copy=False),
    "async-pipes": partial(AsyncVectorEnv, shared_memory=False),
}


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("kind", KINDS)
def test_episodes_equal_those_of_plain_single_environments(receiver, kind, mode):
    # Gymnasium's shared memory does not carry text.
    make = partial(Dice, every_space(text=kind != "async-no-copy"), every_space())
    envs = RecordVector(KINDS[kind]([make] * 3, autoreset_mode=mode), receiver.client, infos=True)
    taken = drive(envs, mode, 10, 30)
    episodes = receiver.episodes()
    for index in range(3):
        own = of(episodes, index)
        assert_recorded(own, play(make(), 10 + index, taken[index]), infos=True)
        assert [e.metadata["seed"] for e in own] == [10 + index] + [None] * (len(own) - 1)
    assert any(len(episode) == 1 and not episode.interrupted for episode in episodes)


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
def test_cartpole_with_a_list_of_seeds(receiver, mode):
    made = gymnasium.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": mode})
    taken = drive(RecordVector(made, receiver.client), mode, [7, 3], 80)
    for index, seed in enumerate([7, 3]):
        own = of(receiver.episodes(), index)
        assert_recorded(own, play(gymnasium.make("CartPole-v1"), seed, taken[index]))
        assert (own[0].metadata["env_id"], own[0].metadata["seed"]) == ("CartPole-v1", seed)


def test_a_natively_vectorised_environment_claims_no_seed_for_an_episode(receiver):
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2), receiver.client)
    taken = drive(envs, AutoresetMode.NEXT_STEP, 4, 80)
    own = of(receiver.episodes(), 1)
    assert np.concatenate([episode.steps["action"] for episode in own]).tolist() == taken[1]
    assert all(episode.steps["reward"].all() for episode in own)
    metadata = own[0].metadata
    assert [metadata[key] for key in ("env_id", "seed", "vector_seed")] == ["CartPole-v1", None, 4]


def test_it_changes_nothing_that_is_returned(receiver):
    plain = SyncVectorEnv([Dice] * 2)
    wrapped = RecordVector(SyncVectorEnv([Dice] * 2), receiver.client, infos=True)
    assert_same(wrapped.reset(seed=0), plain.reset(seed=0))
    for _ in range(10):
        assert_same(wrapped.step([0, 1]), plain.step([0, 1]))


def test_a_masked_reset_interrupts_only_its_own_episodes(receiver):
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2, "sync"), receiver.client)
    envs.reset(seed=0)
    obs, *_ = envs.step([0, 1])
    envs.reset(seed=5, options={"reset_mask": np.array([False, True])})
    (early,) = receiver.episodes()
    assert (early.metadata["env_index"], early.interrupted) == (1, True)
    assert_same(early.final["obs"], obs[1])
    envs.step([0, 1])
    envs.close()
    late = receiver.episodes()[1:]
    assert [(len(e), e.metadata["seed"], e.interrupted) for e in late] == [
        (2, 0, True),
        (1, 6, True),
    ]


@pytest.mark.parametrize("kind", ["sync", "async-no-copy", "async-pipes"])
def test_a_reset_just_after_an_episode_ends_is_not_followed_by_a_false_step(receiver, kind):
    make = partial(gymnasium.make, "CartPole-v1", max_episode_steps=2)
    envs = RecordVector(KINDS[kind]([make]), receiver.client)
    for steps in (2, 3):
        envs.reset(seed=0)
        for _ in range(steps):
            envs.step([0])
    envs.close()
    assert [episode.steps["reward"].tolist() for episode in receiver.episodes()] == [[1, 1]] * 2


def test_each_environment_gets_its_own_attached_values_and_labels(receiver):
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2, "sync"), receiver.client)
    envs.policy_version, envs.group_id = 3, ["a", "b"]
    envs.reset()
    with pytest.raises(collector.InvalidValue, match="'value' needs one entry for each of 2"):
        envs.attach(value=1.0)
    envs.attach(value=np.array([0.5, 1.5]), note={"why": ["x", "y"]})
    envs.step([0, 0])
    envs.close()
    assert [
        (e.policy_version, e.group_id, e.steps["value"][0], e.steps["note"]["why"][0])
        for e in receiver.episodes()
    ] == [(3, "a", 0.5, "x"), (3, "b", 1.5, "y")]


def test_each_entry_of_an_attached_list_keeps_its_own_dtype(receiver):
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2), receiver.client)
    envs.reset()
    envs.attach(value=[0.5, 1])
    envs.step(np.zeros(2, int))
    envs.close()
    assert [e.steps["value"].dtype for e in receiver.episodes()] == [np.float64, np.int64]


def test_attached_values_of_other_kinds_have_an_entry_for_each_environment_too(receiver):
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2), receiver.client)
    envs.reset()
    chats = [[{"role": "user"}], []]
    envs.attach(chat=chats, out=SimpleNamespace(tool=np.array(["add", "mul"])), ids=[[1], [2, 3]])
    chats[0][0]["role"] = "changed"
    envs.step(np.zeros(2, int))
    envs.close()
    assert [
        (list(e.steps["chat"][0]), e.steps["out"]["tool"][0], e.steps["ids"][0].tolist())
        for e in receiver.episodes()
    ] == [([{"role": "user"}], "add", [1]), ([], "mul", [2, 3])]


@pytest.mark.parametrize("kind", ["sync", "async-no-copy"])
def test_the_id_is_found_in_environments_that_cannot_be_pickled(receiver, kind):
    def make():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: 2 * r)

    for maker in (make, lambda: gymnasium.Wrapper(Dice())):
        drive(RecordVector(KINDS[kind]([maker]), receiver.client), AutoresetMode.NEXT_STEP, 0, 1)
    assert [e.metadata["env_id"] for e in receiver.episodes()] == ["CartPole-v1", None]


def test_a_vector_that_steps_only_some_environments_is_refused_when_wrapping(receiver):
    some = ale_py.AtariVectorEnv("breakout", 3, batch_size=2, num_threads=1)
    with pytest.raises(collector.UsageError, match=r"all 3 .* 2 at a time: make it without batch"):
        RecordVector(gymnasium.vector.VectorWrapper(some), receiver.client)
    other = SyncVectorEnv([Dice] * 3)
    other.batch_size = 2  # which means something else
    drive(RecordVector(other, receiver.client), AutoresetMode.NEXT_STEP, 0, 1)
    assert len(receiver.episodes()) == 3


@pytest.mark.parametrize("infos", [False, True], ids=["all at once", "one by one"])
def test_an_environment_that_raises_interrupts_those_that_had_stepped(receiver, infos):
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2, "sync"), receiver.client, infos=infos)
    envs.reset(seed=0)
    envs.step([0, 0])
    with pytest.raises(AssertionError):
        envs.step([0, 9])
    with pytest.warns(UserWarning, match="outside an episode"):
        envs.step([0, 0])
    envs.close()
    assert [(len(e), e.interrupted) for e in receiver.episodes()] == [(1, True)] * 2
