"""`read` of the batched workload, against the same episodes stored whole.

Each of 4,096 environments has obs float32[48], action float32[12], a reward and two flags. Episodes
are staggered, and 1,000 steps long. In the interleaved folder every environment gives a part each
16 steps, as a vector recorder's do. Each reading has a process of its own.
"""

import argparse
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from collector import Trajectory, read
from collector.dataset.store import LocalStore
from collector.formats.folder.writer import FILE_BYTES, FolderWriter
from collector.limits import KIB, MIB

PART_STEPS = 16


class Reading(NamedTuple):
    cpu_seconds: float
    kernel_seconds: float  # of those: reading the files, and the temporary file
    bytes_read: int
    memory_bytes: int  # the process's peak, above what it had at the start
    digest: str


def interleaved_parts(envs: int, length: int, steps: int) -> Iterator[Trajectory]:
    """The parts of the episodes that start within `steps`. Each of them runs to its end."""
    random = np.random.default_rng(0)
    starts = [env * length // envs for env in range(envs)]
    for now in range(0, steps + length, PART_STEPS):
        obs = random.standard_normal((envs, PART_STEPS + 1, 48), np.float32)
        action = random.standard_normal((envs, PART_STEPS, 12), np.float32)
        reward = random.standard_normal((envs, PART_STEPS), np.float32)
        for env in range(envs):
            while starts[env] < min(steps, now + PART_STEPS):
                start = starts[env]
                low, high = max(start, now), min(start + length, now + PART_STEPS)
                last, rows = high == start + length, slice(low - now, high - now)
                yield Trajectory(
                    id=f"env-{env}-{start}",
                    actor_id="simulator",
                    steps={
                        "obs": obs[env, rows],
                        "action": action[env, rows],
                        "reward": reward[env, rows],
                        "terminated": np.zeros(high - low, bool),
                        "truncated": np.arange(low, high) == start + length - 1,
                    },
                    final={"obs": obs[env, rows.stop]} if last else {},
                    metadata={"env_index": env},
                    policy_version=now // PART_STEPS,
                    part=now // PART_STEPS - start // PART_STEPS,
                    first_step=low - start,
                    last=last,
                )
                if not last:
                    break
                starts[env] = high


def store(folder: Path, trajectories: Iterator[Trajectory]) -> None:
    with FolderWriter(folder) as writer:
        for trajectory in trajectories:
            writer.add(trajectory)
            if writer.pending_bytes >= FILE_BYTES:
                writer.commit()


def make_folders(root: Path, envs: int, length: int, steps: int) -> None:
    store(root / "interleaved", interleaved_parts(envs, length, steps))
    store(root / "whole", read(root / "interleaved"))


def peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * KIB


def measure(folder: Path) -> Reading:
    read_at, bytes_read = LocalStore.read, 0

    def counted(self: LocalStore, name: str, offset: int, size: int) -> bytes:
        nonlocal bytes_read
        bytes_read += size
        return read_at(self, name, offset, size)

    LocalStore.read = counted  # type: ignore[method-assign]
    digest, memory, started = xxh3_64(), peak_memory(), time.process_time()
    kernel_started = os.times().system
    for episode in read(folder):
        digest.update(episode.steps["reward"].data)
    seconds, kernel = time.process_time() - started, os.times().system - kernel_started
    return Reading(seconds, kernel, bytes_read, peak_memory() - memory, digest.hexdigest())


def in_own_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(root: Path, runs: int) -> None:
    readings: dict[str, list[Reading]] = {"whole": [], "interleaved": []}
    for _ in range(runs):
        for name, done in readings.items():
            done.append(in_own_process(measure, root / name))
    if len({reading.digest for done in readings.values() for reading in done}) > 1:
        sys.exit("the two folders gave different episodes")
    print("| stored | size | CPU | of that, in the kernel | bytes read | peak memory |")
    print("| --- " * 6 + "|")
    seconds = {}
    for name, done in readings.items():
        size = sum(file.stat().st_size for file in (root / name).iterdir())
        seconds[name] = statistics.median(reading.cpu_seconds for reading in done)
        print(
            f"| {name} | {size / MIB:,.0f} MiB | {seconds[name]:.2f} s "
            f"| {statistics.median(reading.kernel_seconds for reading in done):.2f} s "
            f"| {done[0].bytes_read / size:.2f} times its size "
            f"| {max(reading.memory_bytes for reading in done) / MIB:.0f} MiB |"
        )
    print(f"Interleaved takes {seconds['interleaved'] / seconds['whole']:.2f} times the CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    tiny = parser.parse_args().tiny
    with tempfile.TemporaryDirectory() as root:
        in_own_process(make_folders, Path(root), *((16, 100, 200) if tiny else (4096, 1000, 2000)))
        report(Path(root), 1 if tiny else 3)


if __name__ == "__main__":
    main()
