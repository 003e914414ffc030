import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import collector
from collector.gym import Record, RecordVector
from collector.gym.spaces import restore
from tests.support.environments import Dice, assert_recorded, every_space, play
from tests.support.trajectories import assert_same


class Reuses(gymnasium.Env):
    """Overwrites the observation and the info that it returned, and the action that it got."""

    observation_space = action_space = spaces.Box(-99, 99, (2,))

    def __init__(self):
        self.obs = np.zeros(2, np.float32)
        self.info = {"obs": self.obs}

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 0
        return self.obs, self.info

    def step(self, action):
        self.obs += action
        action[:] = 0
        self.result = (self.obs, 1.0, bool(self.obs[0] >= 3), False, self.info)
        return self.result


@pytest.mark.parametrize("infos", [False, True])
def test_episodes_equal_those_of_the_plain_environment(receiver, infos):
    space = every_space()
    space.seed(0)
    actions = [space.sample() for _ in range(40)]
    with Record(Dice(space, space), receiver.client, infos=infos) as env:
        returned = play(env, 5, actions)
    plain = play(Dice(space, space), 5, actions)
    assert_same(returned, plain)
    assert_recorded(receiver.episodes(), plain, infos)
    assert min(map(len, receiver.episodes()[:-1])) == 1


def test_it_returns_the_very_objects_and_copies_before_they_change(receiver):
    env = Record(Reuses(), receiver.client, infos=True)
    assert env.reset()[0] is env.unwrapped.obs
    for _ in range(3):
        assert env.step(np.ones(2, np.float32)) is env.unwrapped.result
    env.reset()
    (episode,) = receiver.episodes()
    assert episode.steps["obs"][:, 0].tolist() == [0, 1, 2]
    assert episode.steps["info"]["obs"][:, 0].tolist() == [0, 1, 2]
    assert episode.steps["action"].tolist() == [[1, 1]] * 3
    assert episode.final["obs"].tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    "make", [lambda: gymnasium.make("FrozenLake-v1"), lambda: Dice(every_space(), every_space())]
)
def test_it_passes_check_env(receiver, make):
    check_env(Record(make(), receiver.client), skip_render_check=True)


def test_metadata_is_enough_to_play_an_episode_again(receiver):
    made = gymnasium.make("CartPole-v1", max_episode_steps=3)
    with Record(made, receiver.client, metadata={"run": "a"}) as env:
        env.reset(seed=2**100, options={"low": 0.01, "high": 0.02})
        env.step(0)
        play(env, None, [1])
    first, second = receiver.episodes()
    metadata = first.metadata
    assert (metadata["env_id"], metadata["run"]) == ("CartPole-v1", "a")
    assert restore(metadata["observation_space"]) == made.observation_space
    assert restore(metadata["action_space"]) == made.action_space
    again = gymnasium.envs.registration.EnvSpec.from_json(metadata["env_spec"]).make()
    obs, _ = again.reset(seed=int(metadata["seed"]), options=metadata["options"])
    assert_same(first.steps["obs"][0], obs)
    assert second.metadata["seed"] is None


def test_an_early_reset_and_close_interrupt_and_leave_the_client_open(receiver):
    env = Record(Reuses(), receiver.client)
    env.reset()
    for _ in range(2):
        env.reset()
        env.step(np.ones(2, np.float32))
    env.close()
    env.close()
    receiver.client.publish({"x": np.zeros(5)})
    episodes = receiver.episodes()
    assert [(len(e), e.interrupted) for e in episodes] == [(1, True), (1, True), (5, False)]
    assert episodes[0].final["obs"].tolist() == [1, 1]


def test_without_a_client_it_makes_one_and_close_delivers(receiver, monkeypatch):
    monkeypatch.setenv("COLLECTOR_URL", receiver.url)
    with Record(Dice()) as env:
        played = play(env, 0, [0] * 9)
    assert_recorded(receiver.episodes(), played)


def test_attached_values_go_on_the_next_step_and_labels_are_those_of_the_first(receiver):
    env = Record(Reuses(), receiver.client)
    env.reset()
    env.policy_version, env.group_id, env.group_size, env.task_id = 7, "g", 4, "t"
    value = torch.ones((), requires_grad=True, dtype=torch.bfloat16)
    env.attach(log_prob=-0.5)
    env.attach(value=value)
    env.step(np.ones(2, np.float32))
    env.policy_version = 8
    env.step(np.full(2, 2, np.float32))
    (episode,) = receiver.episodes()
    assert (episode.policy_version, episode.group_id, episode.group_size) == (7, "g", 4)
    assert (episode.task_id, episode.last_policy_version) == ("t", 8)
    assert list(episode.steps["log_prob"]) == [-0.5, None]
    assert str(episode.steps["value"].dtype) == "bfloat16"


@pytest.mark.parametrize(("name", "value"), [("reward", 1.0), ("extra", object())])
def test_a_bad_attachment_is_refused_at_once_and_the_episode_goes_on(receiver, name, value):
    env = Record(Reuses(), receiver.client)
    env.reset()
    with pytest.raises(collector.InvalidValue, match=name):
        env.attach(**{name: value})
    env.step(np.full(2, 3, np.float32))
    assert [episode.interrupted for episode in receiver.episodes()] == [False]


def test_an_episode_that_misses_a_step_is_interrupted_before_it(receiver):
    env = Record(Reuses(), receiver.client, infos=True)
    env.reset()
    env.attach(value=np.ones(2))
    env.step(np.ones(2, np.float32))
    env.attach(value="high")
    with pytest.raises(collector.InvalidValue, match="field 'value'"):
        env.step(np.ones(2, np.float32))
    with pytest.warns(UserWarning, match="not recorded"):
        env.step(np.ones(2, np.float32))
    (episode,) = receiver.episodes()
    assert (len(episode), episode.interrupted, episode.final["obs"][0]) == (1, True, 1)


@pytest.mark.filterwarnings("ignore:infos lists .never.")
def test_only_the_named_infos_are_recorded(receiver):
    with Record(Dice(), receiver.client, infos=["left", "never"]) as env:
        play(env, 0, [0])
    assert list(receiver.episodes()[0].steps["info"]) == ["left"]


def test_the_reset_of_an_autoreset_wrapper_is_not_a_step(receiver):
    env = Record(gymnasium.wrappers.Autoreset(Dice()), receiver.client)
    env.reset(seed=1)
    for _ in range(30):
        env.step(0)
    env.close()
    got = receiver.episodes()
    assert len(got) > 5
    assert_recorded(got, play(Dice(), 1, [0] * sum(map(len, got))))


def test_the_wrong_thing_is_refused_when_wrapping(receiver):
    with pytest.raises(collector.UsageError, match=r"'action' has the key 0\.5"):
        Record(Dice(action_space=spaces.Dict({0.5: spaces.Discrete(2)})), receiver.client)
    with pytest.raises(collector.UsageError, match="takes RecordVector"):
        Record(gymnasium.vector.SyncVectorEnv([Dice]), receiver.client)
    with pytest.raises(collector.UsageError, match="takes Record"):
        RecordVector(Dice(), receiver.client)
    with pytest.raises(collector.UsageError, match=r"gymnasium.make\('CartPole-v1'\)"):
        Record("CartPole-v1", receiver.client)
    with pytest.raises(collector.UsageError, match=r"gymnasium.make_vec\('CartPole-v1', "):
        RecordVector("CartPole-v1", receiver.client)
    with pytest.raises(collector.UsageError, match="or a URL"):
        Record(Dice(), 7776)
    with pytest.raises(collector.UsageError, match="infos is True, False or a list of keys, not 1"):
        Record(Dice(), receiver.client, infos=1)
    with pytest.raises(collector.UsageError, match="metadata is a dict, not list"):
        Record(Dice(), receiver.client, metadata=["seed"])


def test_any_seed_that_the_environment_takes_is_recorded(receiver):
    with Record(Reuses(), receiver.client) as env:
        for seed in (np.uint64(2**64 - 1), 2**64, "level-3"):
            env.reset(seed=seed)
            env.step(np.ones(2, np.float32))
    seeds = [episode.metadata["seed"] for episode in receiver.episodes()]
    assert seeds == [2**64 - 1, str(2**64), "level-3"]


def test_closing_the_client_first_still_stores_the_open_episode(receiver):
    with collector.Client(receiver.url) as client:
        env = Record(Reuses(), client)
        env.reset()
        env.step(np.ones(2, np.float32))
    env.close()
    assert [(len(e), e.interrupted) for e in receiver.episodes()] == [(1, True)]


@pytest.mark.parametrize("reward", [None, {"speed": 0.5}])
def test_a_reward_that_is_no_number_follows_the_rules_for_values(receiver, reward):
    made = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: reward)
    with Record(made, receiver.client) as env:
        env.reset(seed=0)
        env.step(0)
    got = receiver.episodes()[0].steps["reward"]
    assert (got[0] if reward is None else {"speed": got["speed"][0]}) == reward
