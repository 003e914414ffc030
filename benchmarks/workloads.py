"""What is recorded. The arrays are made once and stored, so every contender gets the same ones.

Peers import this in their own environments, so it needs only numpy to load them.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.environments import TOOLS

Episode = dict[str, Any]
_FOLDER = TOOLS / "workloads"
BATCHED_ENVS, BATCHED_STEPS = 4096, 16


@dataclass(frozen=True)
class Case:
    workload: str
    by_step: bool
    episodes: int

    def __str__(self) -> str:
        return f"{self.workload}, {'by step' if self.by_step else 'whole'}"


def _small(random: np.random.Generator) -> Episode:
    return {
        "obs": random.standard_normal((200, 17), np.float32),
        "action": random.standard_normal((200, 6), np.float32),
        "reward": random.standard_normal(200, np.float32),
        "terminated": np.arange(200) == 199,
        "truncated": np.zeros(200, bool),
    }


def _tokens(random: np.random.Generator) -> Episode:
    shape = (1, int(random.integers(1000, 3001)))
    return {
        "ids": random.integers(0, 50_000, shape, np.int32),
        "logprobs": -random.exponential(size=shape).astype(np.float32),
    }


def _noise(random: np.random.Generator) -> Episode:
    return {
        "obs": random.integers(0, 256, (128, 210, 160, 3), np.uint8),
        "action": random.integers(0, 4, 128),
        "reward": random.random(128, np.float32),
    }


def _batched(random: np.random.Generator) -> Episode:
    """Not an episode, but some steps of all the environments."""
    shape = (BATCHED_STEPS, BATCHED_ENVS)
    return {
        "obs": random.standard_normal((*shape, 48), np.float32),
        "action": random.standard_normal((*shape, 12), np.float32),
        "reward": random.standard_normal(shape, np.float32),
        "terminated": np.zeros(shape, bool),
        "truncated": random.random(shape) < 0.001,
    }


def _atari(game: str, count: int) -> list[Episode]:
    import ale_py
    import gymnasium

    gymnasium.register_envs(ale_py)
    env = gymnasium.make(f"ALE/{game}-v5")
    env.action_space.seed(0)
    obs, rows = env.reset(seed=0)[0], []
    for _ in range(count * 128):
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, np.int64(action), np.float32(reward)))
        obs = env.reset()[0] if terminated or truncated else following
    names = ("obs", "action", "reward")
    chunks = (zip(*rows[start : start + 128], strict=True) for start in range(0, len(rows), 128))
    return [dict(zip(names, map(np.stack, columns), strict=True)) for columns in chunks]


def _make(name: str) -> list[Episode]:
    random = np.random.default_rng(0)
    if name in ("Breakout", "MsPacman"):
        return _atari(name, 12)
    if name == "one Breakout":
        return load("Breakout")[:1]
    if name == "batched":
        return [_batched(random) for _ in range(4)]
    if name == "1 MiB":
        return [{"noise": random.integers(0, 256, (1, 1 << 20), np.uint8)} for _ in range(32)]
    make, count = {"small": (_small, 128), "tokens": (_tokens, 512), "noise": (_noise, 6)}[name]
    return [make(random) for _ in range(count)]


def load(name: str) -> list[Episode]:
    """The workload's distinct episodes. A case sends them in turn, as often as it needs."""
    path = _FOLDER / f"{name}.npz"
    if not path.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        flat = {f"{n} {k}": v for n, episode in enumerate(_make(name)) for k, v in episode.items()}
        np.savez(path.with_suffix(".new.npz"), **flat)
        path.with_suffix(".new.npz").rename(path)
    episodes: dict[str, Episode] = {}
    with np.load(path) as stored:
        for key in stored:
            number, field = key.split()
            # Interned, as the keywords in an actor's source are.
            episodes.setdefault(number, {})[sys.intern(field)] = stored[key]
    return list(episodes.values())


def length(episode: Episode) -> int:
    return len(next(iter(episode.values())))


def steps_of(episode: Episode) -> list[Episode]:
    return [{name: column[t] for name, column in episode.items()} for t in range(length(episode))]


def inputs(case: Case, form: Callable[[Episode], Any] = dict) -> list[Any]:
    """What to send, in order: episodes, or for each a list of its steps in the given form."""
    pool = [list(map(form, steps_of(e))) if case.by_step else e for e in load(case.workload)]
    return [pool[number % len(pool)] for number in range(case.episodes)]
