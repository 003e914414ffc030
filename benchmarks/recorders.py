"""The time that recording adds to a Gymnasium loop: `Record` against Minari's `DataCollector`.

    python -m benchmarks.recorders [--tiny]

Each method plays the same seed and actions, in turn, after a warm-up. The table has the median,
over the rounds, of the wall time beyond the plain loop's. Ours sends to a collector, which shares
the machine and writes Arrow; "flushed" also counts the wait, after the loop, until the last step is
synced and acknowledged. Minari syncs nothing, and its `create_dataset` is not timed. The ratios are
to the faster of Minari's default (JPEG) and its lossless setting.
"""

import argparse
import gc
import os
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import minari
import numpy as np
from xxhash import xxh3_64_intdigest

import collector
from collector.gym import Record

Env = gymnasium.Env[Any, Any]
STEPS = {"CartPole-v1": 4000, "ALE/Breakout-v5": 2000}
ROUNDS = 5
# Minari would otherwise seed every reset, and seeding makes Breakout load its ROM again.
NO_AUTOSEED = {"minari_autoseed": False}


def play(env: Env, actions: list[int]) -> float:
    """Seconds for `actions`, and for the reset that makes a recorder store the last episode."""
    env.reset(seed=0)
    start = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset(options=NO_AUTOSEED)
    env.reset(options=NO_AUTOSEED)
    return time.perf_counter() - start


def warm_up(actions: list[int]) -> list[int]:
    return actions[: len(actions) // 4]


def timed(env: Env, actions: list[int]) -> float:
    """After a warm-up: the method before left garbage, and gave its memory back to the system."""
    gc.collect()
    play(env, warm_up(actions))
    return play(env, actions)


def with_minari(env: Env, actions: list[int], *, jpeg: bool, check: bool) -> float:
    recorder = minari.DataCollector(env, jpeg_encoding=jpeg)
    seconds = timed(recorder, actions)
    steps = len(warm_up(actions)) + len(actions)
    if check and recorder.create_dataset(f"{uuid.uuid4().hex}-v0").total_steps != steps:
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
    """Microseconds a step: plain, then what each method adds, in the order of the table."""
    env: Env = gymnasium.make(env_id)
    env.action_space.seed(0)
    actions = [int(env.action_space.sample()) for _ in range(steps)]
    times = []
    with collector.serve(folder), collector.Client() as client:
        client.publish({"obs": np.zeros(0)})  # so that connecting is not timed
        client.flush(60)
        for number in range(rounds):
            plain = timed(env, actions)
            ours = timed(Record(env, client), actions)
            start = time.perf_counter()
            client.flush()
            recorded = (
                ours,
                ours + time.perf_counter() - start,
                with_minari(env, actions, jpeg=True, check=not number),
                with_minari(env, actions, jpeg=False, check=not number),
            )
            times.append([plain, *(seconds - plain for seconds in recorded)])
    stored = (obs for episode in collector.read(folder) for obs in episode.steps["obs"])
    wanted = digests(observations(env, actions))
    if digests(stored) != (warm_up(wanted) + wanted) * rounds:
        raise SystemExit("the stored observations differ from the environment's")
    return list(np.median(times, axis=0) / steps * 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    warnings.filterwarnings("ignore", module="minari")  # about the dataset's author and such
    print("µs a step          plain  Record  flushed  Minari  lossless  ratio  flushed")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = f"{folder}/minari"
        for env_id, steps in STEPS.items():
            size = (40, 1) if tiny else (steps, ROUNDS)
            plain, ours, flushed, default, lossless = compare(env_id, *size, Path(folder, env_id))
            peer = min(default, lossless)
            print(
                f"{env_id:16} {plain:7.1f} {ours:+7.1f} {flushed:+8.1f} {default:+7.1f} "
                f"{lossless:+9.1f} {ours / peer:6.2f} {flushed / peer:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
