"""What recording costs the actor: the time of a `step` call, and the wait for the learner.

The yardstick is a bare loop that appends the same values' bytes to bytearrays. Both are timed an
episode at a time, in turn, with a real collector behind the client.
"""

import argparse
import os
import statistics
import struct
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import collector
from benchmarks import pipeline
from benchmarks.pipeline import Rows, record_pixels, record_small
from benchmarks.workloads import Case, load
from tests.support.processes import Collector


def bare_small(rows: Rows) -> None:
    a, b, c, d, e = (bytearray() for _ in range(5))
    for obs, action, reward, terminated, truncated in rows:
        a += obs.tobytes()
        b += action.tobytes()
        c += reward.tobytes()
        d += terminated.tobytes()
        e += truncated.tobytes()


def bare_python_scalars(rows: Rows) -> None:
    a, b, c, d, e = (bytearray() for _ in range(5))
    pack = struct.Struct("<d").pack
    for obs, action, reward, terminated, truncated in rows:
        a += obs.tobytes()
        b += action.tobytes()
        c += pack(reward)
        d.append(terminated)
        e.append(truncated)


def bare_pixels(rows: Rows) -> None:
    a, b, c = (bytearray() for _ in range(3))
    for obs, action, reward in rows:
        a += obs.data
        b += action.tobytes()
        c += reward.tobytes()


def _nanoseconds(function: Callable[..., None], *arguments: Any) -> int:
    started = time.perf_counter_ns()
    function(*arguments)
    return time.perf_counter_ns() - started


def _rows(workload: str, python_scalars: bool) -> Rows:
    episode = load(workload)[0]
    columns = [c.tolist() if python_scalars and c.ndim == 1 else c for c in episode.values()]
    return list(zip(*columns, strict=True))


def _each_call(client: Any, names: list[str], rows: Rows, episodes: int) -> list[int]:
    """Flat out, so that the tail shows the waits for the interpreter lock and the budget."""
    steps, times = [dict(zip(names, row, strict=True)) for row in rows], []
    for _ in range(episodes):
        episode = client.episode()
        for step in steps:
            started = time.perf_counter_ns()
            episode.step(**step)
            times.append(time.perf_counter_ns() - started)
        episode.end()
    client.flush()
    return times


def report(client: Any, title: str, workload: str, bare: Any, step: Any, episodes: int) -> None:
    rows = _rows(workload, python_scalars=bare is bare_python_scalars)
    plain, ours = [], []
    for _ in range(episodes):
        plain.append(_nanoseconds(bare, rows) / len(rows))
        episode = client.episode()
        ours.append(_nanoseconds(step, episode, rows) / len(rows))
        episode.end()
        client.flush()
    a, b = statistics.median(plain) / 1000, statistics.median(ours) / 1000
    calls = _each_call(client, list(load(workload)[0]), rows, episodes)
    p50, p99 = np.percentile(calls, [50, 99]) / 1000
    print(f"| {title} | {a:.2f} | {b:.2f} | {b / a:.2f} | {p50:.2f} | {p99:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that it runs")
    tiny = parser.parse_args().tiny
    print(
        "| µs a step | bare loop | `step` | ratio | one call, p50 | p99 |"
        + "\n"
        + "| --- " * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        service = Collector(folder, "null")
        try:
            with collector.Client(service.start().url) as client:
                count = 3 if tiny else 500
                report(client, "small", "small", bare_small, record_small, count)
                title = "small, with Python scalars"
                report(client, title, "small", bare_python_scalars, record_small, count)
                if not tiny:
                    report(client, "Breakout", "Breakout", bare_pixels, record_pixels, 50)
        finally:
            service.kill()
    os.sync()  # or the spool's syncs would wait behind what others left unsynced
    p50, p99 = pipeline.run(Case("small", False, 5 if tiny else 500), "zmq", pause=0.01).latency_ms
    print(f"\nPublish to learner, at 100 episodes a second: p50 {p50:.1f} ms, p99 {p99:.1f} ms")


if __name__ == "__main__":
    main()
