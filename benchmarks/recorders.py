"""The time that recording adds to a Gymnasium loop: `Record` against Minari's `DataCollector`.

    python -m benchmarks.recorders [--tiny]

Each method plays the same seed and actions, in turn, and its median wall time is set against the
plain loop's. Ours runs until a collector, which shares the machine and writes Arrow, has synced and
acknowledged every step. Minari's ends with its last step: it syncs nothing, and `create_dataset` is
not timed. The ratio is to the faster of Minari's default (JPEG) and its lossless setting.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import minari
import numpy as np
from xxhash import xxh3_64

import collector
from collector.gym import Record
from examples.local import LocalCollector

Env = gymnasium.Env[Any, Any]
STEPS = {"CartPole-v1": 10_000, "ALE/Breakout-v5": 2000}
ROUNDS = 5
# Minari would otherwise seed every reset, and seeding makes Breakout load its ROM again.
NO_AUTOSEED = {"minari_autoseed": False}


def play(env: Env, actions: list[int], finish: Callable[[], object] = lambda: None) -> float:
    """Seconds for `actions`, after the first reset."""
    env.reset(seed=0)
    start = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset(options=NO_AUTOSEED)
    finish()
    return time.perf_counter() - start


def with_ours(env: Env, actions: list[int], folder: Path, wanted: str) -> float:
    with LocalCollector(folder) as service, collector.Client(service.url) as client:
        client.publish({"obs": np.zeros(0)})  # so that the collector's start is not timed
        client.flush(60)
        seconds = play(Record(env, client), actions, client.flush)
    stored = xxh3_64()
    for episode in collector.read(service.arrow):
        stored.update(episode.steps["obs"].tobytes())
    if stored.hexdigest() != wanted:
        raise SystemExit("the stored observations differ from the environment's")
    return seconds


def with_minari(env: Env, actions: list[int], *, jpeg: bool) -> float:
    recorder = minari.DataCollector(env, jpeg_encoding=jpeg)
    seconds = play(recorder, actions)
    dataset = recorder.create_dataset("benchmark-v0")
    if dataset.total_steps != len(actions):
        raise SystemExit(f"Minari stored {dataset.total_steps} of {len(actions)} steps")
    shutil.rmtree(dataset.storage.data_path.parent)
    return seconds


def digest_of_observations(env: Env, actions: list[int]) -> str:
    digest = xxh3_64()
    obs, _ = env.reset(seed=0)
    for action in actions:
        digest.update(obs.tobytes())
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()
    return digest.hexdigest()


def compare(env_id: str, steps: int, rounds: int, folder: Path) -> list[float]:
    """Microseconds a step: plain, and what ours, Minari's default and lossless Minari add."""
    env: Env = gymnasium.make(env_id)
    env.action_space.seed(0)
    actions = [int(env.action_space.sample()) for _ in range(steps)]
    wanted = digest_of_observations(env, actions)
    times = [
        (
            play(env, actions),
            with_ours(env, actions, Path(tempfile.mkdtemp(dir=folder)), wanted),
            with_minari(env, actions, jpeg=True),
            with_minari(env, actions, jpeg=False),
        )
        for _ in range(rounds)
    ]
    plain, *recorded = (
        statistics.median(column) / steps * 1e6 for column in zip(*times, strict=True)
    )
    return [plain, *(total - plain for total in recorded)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    warnings.filterwarnings("ignore", module="minari")  # about the dataset's author and such
    print("µs a step          plain   Record adds   Minari adds   lossless adds   ratio")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = f"{folder}/minari"
        for env_id, steps in STEPS.items():
            size = (40, 1) if tiny else (steps, ROUNDS)
            plain, ours, default, lossless = compare(env_id, *size, Path(folder))
            print(
                f"{env_id:16} {plain:7.1f} {ours:13.1f} {default:13.1f} {lossless:15.1f} "
                f"{ours / min(default, lossless):7.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
