"""The time that recording adds to a Gymnasium loop: `Record` against Minari's `DataCollector`.

    python -m benchmarks.recorders [--tiny]

Each method plays the same seed and actions, in turn. The table has the median, over the rounds, of
the wall time beyond the plain loop's. Ours runs until a collector, which shares the machine and
writes Arrow, has synced and acknowledged every step. Minari syncs nothing, and its `create_dataset`
is not timed. The ratio is to the faster of Minari's default (JPEG) and its lossless setting.
"""

import argparse
import os
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import minari
import numpy as np
from xxhash import xxh3_64_intdigest

import collector
from collector.gym import Record
from examples.local import LocalCollector

Env = gymnasium.Env[Any, Any]
STEPS = {"CartPole-v1": 4000, "ALE/Breakout-v5": 2000}
ROUNDS = 5
# Minari would otherwise seed every reset, and seeding makes Breakout load its ROM again.
NO_AUTOSEED = {"minari_autoseed": False}


def play(env: Env, actions: list[int], finish: Callable[[], object] = lambda: None) -> float:
    """Seconds for `actions`, and for the reset that makes a recorder store the last episode."""
    env.reset(seed=0)
    start = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset(options=NO_AUTOSEED)
    env.reset(options=NO_AUTOSEED)
    finish()
    return time.perf_counter() - start


def with_minari(env: Env, actions: list[int], *, jpeg: bool, check: bool) -> float:
    recorder = minari.DataCollector(env, jpeg_encoding=jpeg)
    seconds = play(recorder, actions)
    if check and recorder.create_dataset(f"{uuid.uuid4().hex}-v0").total_steps != len(actions):
        raise SystemExit("Minari did not store every step")
    return seconds


def observations(env: Env, actions: list[int]) -> Iterator[Any]:
    obs, _ = env.reset(seed=0)
    for action in actions:
        yield obs
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()


def digests(arrays: Iterable[Any]) -> list[int]:
    return [xxh3_64_intdigest(array.tobytes()) for array in arrays]


def compare(env_id: str, steps: int, rounds: int, folder: Path) -> list[float]:
    """Microseconds a step: plain, and what ours, Minari's default and lossless Minari add."""
    env: Env = gymnasium.make(env_id)
    env.action_space.seed(0)
    actions = [int(env.action_space.sample()) for _ in range(steps)]
    times = []
    with LocalCollector(folder) as service, collector.Client(service.url) as client:
        client.publish({"obs": np.zeros(0)})  # so that the collector's start is not timed
        client.flush(60)
        for number in range(rounds):
            plain = play(env, actions)
            recorded = (
                play(Record(env, client), actions, client.flush),
                with_minari(env, actions, jpeg=True, check=not number),
                with_minari(env, actions, jpeg=False, check=not number),
            )
            times.append([plain, *(seconds - plain for seconds in recorded)])
    stored = (obs for episode in collector.read(service.arrow) for obs in episode.steps["obs"])
    if digests(stored) != digests(observations(env, actions)) * rounds:
        raise SystemExit("the stored observations differ from the environment's")
    return list(np.median(times, axis=0) / steps * 1e6)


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
            plain, ours, default, lossless = compare(env_id, *size, Path(folder, env_id))
            print(
                f"{env_id:16} {plain:7.1f} {ours:13.1f} {default:13.1f} {lossless:15.1f} "
                f"{ours / min(default, lossless):7.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
