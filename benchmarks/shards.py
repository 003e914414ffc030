"""The shard stage at 10,000 and 100,000 records, and `load_group` against reading a whole shard.

A record is 32 steps of obs float32[17], action float32[6], reward and two flags. Groups of eight
arrive in an Arrow folder, shuffled 256 groups at a time. Each build has a process of its own.
"""

import argparse
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from collector import ShardReader, Trajectory, read, shard
from collector.formats.folder.writer import FolderWriter

GROUP_SIZE, STEPS, WINDOW = 8, 32, 2048


def group_name(number: int) -> str:
    return f"{number * 0x9E3779B97F4A7C15 % (1 << 64):016x}"  # in no order, as hashes are


def make_record(number: int, rng: np.random.Generator) -> Trajectory:
    group, member = divmod(number, GROUP_SIZE)
    return Trajectory(
        id=f"actor-{member}-{group}",
        actor_id=f"actor-{member}",
        steps={
            "obs": rng.standard_normal((STEPS, 17), np.float32),
            "action": rng.standard_normal((STEPS, 6), np.float32),
            "reward": rng.random(STEPS, np.float32),
            "terminated": np.arange(STEPS) == STEPS - 1,
            "truncated": np.zeros(STEPS, bool),
        },
        metadata={"candidate_type": "sampled", "success": member == 0},
        group_id=group_name(group),
        group_size=GROUP_SIZE,
        task_id=f"task-{group % 50}",
    )


def make_source(folder: Path, records: int) -> None:
    rng = np.random.default_rng(0)
    with FolderWriter(folder) as writer:
        for start in range(writer.state or 0, records, WINDOW):
            stop = min(records, start + WINDOW)
            for number in rng.permutation(range(start, stop)).tolist():
                writer.add(make_record(number, rng))
            writer.commit(stop)


def peak_mib() -> float:
    if sys.platform == "linux":  # whose `ru_maxrss` starts at the parent's
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def build(source: Path, out: Path, records: int, kind: str) -> tuple[float, float]:
    """Microseconds for each record, and the peak resident memory."""
    started = time.perf_counter()
    report = shard(source, out, format=kind, overwrite=True)
    seconds = time.perf_counter() - started
    assert (report["num_records"], report["num_groups"]) == (records, records // GROUP_SIZE), report
    return seconds / records * 1e6, peak_mib()


def by_index(reader: ShardReader, _: Path, name: str) -> list[str]:
    return [record.id for record in reader.load_group(name)]


def by_reading(_: ShardReader, path: Path, name: str) -> list[str]:
    return [record.id for record in read(path) if record.group_id == name]


def by_pyarrow(_: ShardReader, path: Path, name: str) -> list[str]:
    """This makes no trajectories and checks no checksum."""
    table = pq.read_table(path)
    return list(table.filter(pc.equal(table["group_id"], name))["id"].to_pylist())


def time_lookup(
    method: Callable[[ShardReader, Path, str], list[str]], reader: ShardReader, rng: random.Random
) -> float:
    """Milliseconds to get one group, chosen at random."""
    number = rng.randrange(max(1, len(reader.files) - 1))  # the last shard is not full
    name = rng.choice(reader.manifest["shards"][number]["group_ids"])
    path = reader.files[number]
    started = time.perf_counter()
    ids = method(reader, path, name)
    seconds = time.perf_counter() - started
    assert len(ids) == GROUP_SIZE, ids
    assert {group_name(int(one.rpartition("-")[2])) for one in ids} == {name}, ids
    return seconds * 1e3


def measure(work: Path, sizes: tuple[int, int], kind: str, rounds: int) -> dict[str, list[float]]:
    builds = []
    for records in sizes:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            places = work / f"source-{records}", work / f"shards-{records}"
            builds.append(pool.submit(build, *places, records, kind).result())
    results = {
        "shard, µs a record": [micros for micros, _ in builds],
        "shard, peak MiB": [peak for _, peak in builds],
    }
    readers = [ShardReader(work / f"shards-{records}") for records in sizes]
    methods = {"load_group": (by_index, 30 * rounds), "read and filter": (by_reading, rounds)}
    if kind == "parquet":
        methods["pyarrow and filter"] = (by_pyarrow, rounds)
    for label, (method, count) in methods.items():
        timed = partial(time_lookup, method, rng=random.Random(0))
        turns = [[timed(reader) for reader in readers] for _ in range(count)]
        results[f"{label}, ms"] = list(map(statistics.median, zip(*turns, strict=True)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    parser.add_argument("--format", choices=("parquet", "jsonl"), default="parquet")
    parser.add_argument("--work", type=Path, help="keep the inputs here, for the next run")
    arguments = parser.parse_args()
    sizes = (16, 160) if arguments.tiny else (10_000, 100_000)
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.work or Path(temporary)
        for records in sizes:
            make_source(work / f"source-{records}", records)
        results = measure(work, sizes, arguments.format, 1 if arguments.tiny else 9)

    print(f"{arguments.format + ', records':<26}{sizes[0]:>10,}{sizes[1]:>10,}{'growth':>8}")
    for label, (small, large) in results.items():
        print(f"{label:<26}{small:>10.2f}{large:>10.2f}{large / small:>8.2f}")
    for label in filter(lambda label: "filter" in label, results):
        ratio = results[label][1] / results["load_group, ms"][1]
        print(f"load_group is {ratio:.1f} times as fast as {label.removesuffix(', ms')}")


if __name__ == "__main__":
    main()
