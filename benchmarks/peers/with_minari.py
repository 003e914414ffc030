"""Minari's storage, lossless, in the actor's own process, with no sync: its faster format."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from benchmarks.peers import answer_cases
from benchmarks.workloads import Case, Episode, inputs, load


def _in_its_terms(episode: Episode) -> tuple[Any, Any, Any]:
    """T + 1 observations, actions and rewards. Tokens become one step each."""
    if "ids" in episode:
        ids, logprobs = episode["ids"][0], episode["logprobs"][0]
        return np.append(ids, ids[-1]), ids, logprobs
    return (
        np.concatenate([episode["obs"], episode["obs"][-1:]]),
        episode["action"],
        episode["reward"],
    )


def _whole(observations: Any, actions: Any, rewards: Any) -> EpisodeBuffer:
    ends = np.zeros(len(rewards), bool)
    return EpisodeBuffer(
        observations=observations,
        actions=actions,
        rewards=rewards,
        terminations=ends,
        truncations=ends,
    )


def _by_step(steps: list[Episode]) -> EpisodeBuffer:
    buffer = EpisodeBuffer(observations=steps[0]["obs"])
    for step in steps:
        data = {"observation": step["obs"], "action": step["action"], "reward": step["reward"]}
        buffer = buffer.add_step_data(data | {"terminated": False, "truncated": False, "info": {}})
    return buffer


def _store(case: Case, folder: Path, data_format: str) -> float:
    pool = [_in_its_terms(episode) for episode in load(case.workload)]
    spaces = [Box(0, 255, column.shape[1:], column.dtype) for column in pool[0][:2]]
    storage = MinariStorage.new(folder, *spaces, data_format=data_format, jpeg_encoding=False)
    episodes = inputs(case)
    started = time.perf_counter()
    for number, episode in enumerate(episodes):
        buffer = _by_step(episode) if case.by_step else _whole(*pool[number % len(pool)])
        storage.update_episodes([buffer])
    seconds = time.perf_counter() - started
    assert storage.total_episodes == case.episodes
    return seconds


_formats: dict[str, str] = {}  # the faster for each case, by a trial


def run(case: Case, folder: Path) -> float:
    if str(case) not in _formats:
        trial = replace(case, episodes=8)
        seconds = {name: _store(trial, folder / name, name) for name in ("hdf5", "arrow")}
        _formats[str(case)] = min(seconds, key=seconds.__getitem__)
    return _store(case, folder / "run", _formats[str(case)])


if __name__ == "__main__":
    answer_cases(run)
