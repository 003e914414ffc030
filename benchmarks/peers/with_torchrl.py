"""TorchRL's replay buffer on memory-mapped files, in the actor's own process, with no sync."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, ReplayBuffer

from benchmarks.peers import answer_cases
from benchmarks.workloads import Case, Episode, inputs, length

_MOST_TOKENS = 3000


def _padded(episode: Episode) -> Episode:
    """Its storage has one shape for all rows."""
    padded = {name: np.zeros((1, _MOST_TOKENS), column.dtype) for name, column in episode.items()}
    for name, column in episode.items():
        padded[name][:, : column.shape[1]] = column
    return padded


def _tensors(fields: Episode, batch: list[int]) -> TensorDict:
    return TensorDict({name: torch.as_tensor(value) for name, value in fields.items()}, batch)


def _add(buffer: ReplayBuffer, case: Case, episodes: list[Any]) -> None:
    for episode in episodes:
        if case.by_step:
            for step in episode:
                buffer.add(_tensors(step, []))
        else:
            fields = _padded(episode) if case.workload == "tokens" else episode
            buffer.extend(_tensors(fields, [length(fields)]))


def run(case: Case, folder: Path) -> float:
    episodes = inputs(case)
    total = sum(map(len if case.by_step else length, [episodes[0], *episodes]))
    buffer = ReplayBuffer(storage=LazyMemmapStorage(total, scratch_dir=folder))
    _add(buffer, case, episodes[:1])  # the first write makes the files, and is not timed
    started = time.perf_counter()
    _add(buffer, case, episodes)
    seconds = time.perf_counter() - started
    assert len(buffer) == total
    return seconds


if __name__ == "__main__":
    torch.set_num_threads(1)  # faster than two, on copies of this size
    answer_cases(run)
