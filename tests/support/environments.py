"""Environments that are hard to record, and the episodes that a plain loop sees in them."""

from copy import deepcopy

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from collector.trajectory import flatten, nest
from collector.trajectory.parts import is_column
from tests.support.trajectories import assert_same


def every_space(text=True):
    return spaces.Dict(
        {
            "image": spaces.Box(0, 255, (32, 32, 3), np.uint8),
            "pair": spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiBinary([2, 3])]),
            "deep": spaces.Dict(
                dials=spaces.MultiDiscrete([3, 4], start=[1, -1]),
                speed=spaces.Box(np.array([-np.inf, 0]), np.array([2, np.inf]), dtype=np.float64),
            ),
            **({"say": spaces.Text(6, min_length=0, charset="abé ")} if text else {}),
        }
    )


class Dice(gymnasium.Env):
    """Random observations, in episodes of 1 to 4 steps that end either way."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = deepcopy(observation_space or spaces.Box(-1, 1, (3,)))
        self.action_space = deepcopy(action_space or spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.left = int(self.np_random.integers(1, 5))
        return self.observation_space.sample(), self._info()

    def _info(self):
        return {"left": self.left, "inner": {"where": np.full(2, self.left, np.float32)}}

    def step(self, action):
        self.left -= 1
        ended, failed = not self.left, bool(self.np_random.integers(2))
        reward = 0 if failed else 0.5
        outcome = (reward, ended and failed, ended and not failed)
        return self.observation_space.sample(), *outcome, self._info()


def play(env, seed, actions):
    """The (steps, final) of each episode that `actions` lead to, with each step as a dict."""
    episodes, rows = [], []
    obs, info = deepcopy(env.reset(seed=seed))
    for action in actions:
        row = {"obs": obs, "info": info, "action": deepcopy(action)}
        obs, reward, terminated, truncated, info = deepcopy(env.step(action))
        rows.append(
            row | {"reward": float(reward), "terminated": terminated, "truncated": truncated}
        )
        if terminated or truncated:
            episodes.append((rows, {"obs": obs, "info": info}))
            rows = []
            obs, info = deepcopy(env.reset())
    return episodes + ([(rows, {"obs": obs, "info": info})] if rows else [])


def drive(envs, mode, seed, steps):
    """Random actions. Returns those that each environment really took."""
    taken = [[] for _ in range(envs.num_envs)]
    envs.action_space.seed(0)
    envs.reset(seed=seed)
    ended = np.zeros(envs.num_envs, bool)
    for _ in range(steps):
        actions = envs.action_space.sample()
        for index, action in enumerate(iterate(envs.action_space, actions)):
            if not (mode is AutoresetMode.NEXT_STEP and ended[index]):
                taken[index].append(action)
        _, _, terminated, truncated, _ = envs.step(actions)
        ended = terminated | truncated
        if mode is AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
    envs.close()
    return taken


def of(episodes, index):
    return [episode for episode in episodes if episode.metadata["env_index"] == index]


def row_at(fields, index):
    """One entry of every column. An empty dict has no column, and stays as it is."""
    return nest(
        {p: leaf[index] if is_column(leaf) else leaf for p, leaf in flatten(fields).items()}
    )


def at(field, index):
    """As `row_at`, for one field. A list is a column too, as Minari gives text."""
    leaves = flatten({"": field}).items()
    return nest({p: c if isinstance(c, dict | tuple) else c[index] for p, c in leaves})[""]


def assert_recorded(got, played, infos=False):
    def wanted(fields):
        return {name: value for name, value in fields.items() if infos or name != "info"}

    assert [len(episode) for episode in got] == [len(rows) for rows, _ in played]
    for episode, (rows, final) in zip(got, played, strict=True):
        for step, row in enumerate(rows):
            assert_same(row_at(episode.steps, step), wanted(row), f"step {step}")
        assert_same(episode.final, wanted(final), "final")
        assert episode.interrupted == (not (rows[-1]["terminated"] or rows[-1]["truncated"]))
