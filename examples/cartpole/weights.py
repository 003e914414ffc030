"""The way back from learner to actors: one file, replaced whole."""

import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Weights = list[NDArray[np.float32]]  # each layer's matrix, then its bias


def save(path: Path, version: int, weights: Weights) -> None:
    partial = path.with_name(f".{path.name}")
    np.savez(partial, *weights, version=version)
    partial.replace(path)  # atomic, so no actor reads half of it


def wait_for_newer(path: Path, version: int) -> tuple[int, Weights]:
    while True:
        if path.exists():
            with np.load(path) as saved:
                if saved["version"] > version:
                    return int(saved["version"]), [saved[f"arr_{i}"] for i in range(len(saved) - 1)]
        time.sleep(0.01)
