# mypy: allow-untyped-calls
"""The ways through NATS, beside the bare library and the bare disk moving the same bytes.

Every case gets a new broker, and where it has one a new collector, each in a process of its own.
The cases take turns, and the table has the median of the rounds. The bytes do not compress.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import nats
import numpy as np

import collector
from collector.display import format_size
from collector.limits import KIB, MIB
from tests.support.nats import Broker
from tests.support.processes import Collector, wait_for

DISK, BARE = "write + fdatasync", "js.publish, 8 MiB in flight"
IN_FLIGHT_BYTES, IN_FLIGHT_MESSAGES = 8 * MIB, 512


def disk(folder: Path, blobs: list[bytes]) -> float:
    with open(folder / "plain", "wb", buffering=0) as file:
        start = time.perf_counter()
        for blob in blobs:
            file.write(blob)
            os.fdatasync(file.fileno())
        return time.perf_counter() - start


def bare(folder: Path, blobs: list[bytes], *, windowed: bool) -> float:
    async def publish(url: str) -> float:
        client = await nats.connect(url)
        stream = client.jetstream()
        await stream.add_stream(name="trajectories", subjects=["bare"])
        waiting = iter(blobs)

        async def lane() -> None:
            for blob in waiting:
                await stream.publish("bare", blob, timeout=60)

        lanes = min(IN_FLIGHT_BYTES // len(blobs[0]), IN_FLIGHT_MESSAGES) if windowed else 1
        start = time.perf_counter()
        await asyncio.gather(*(lane() for _ in range(lanes)))
        seconds = time.perf_counter() - start
        await client.close()
        return seconds

    with Broker(folder) as broker:
        seconds = asyncio.run(publish(broker.url))
        assert broker.stored() == len(blobs)
    return seconds


@contextmanager
def serving(folder: Path, *, ingest: bool) -> Iterator[tuple[Broker, Collector]]:
    with Broker(folder / "broker") as broker:
        sink, url = ("null", broker.url) if ingest else (f"{broker.url}?format=2", None)
        service = Collector(folder / "collector", sink, url=url)
        try:
            service.start()
            wait_for(lambda: ingest or broker.stream())
            yield broker, service
        finally:
            service.kill()


def act(url: str, blobs: list[bytes]) -> float:
    """Publish all, and wait for the collector's acks. Returns when it began."""
    steps = [{"noise": np.frombuffer(blob, np.uint8)[None]} for blob in blobs]
    with collector.Client(url, compression="none") as client:
        client.publish({"warm": [0]})
        client.flush(60)
        start = time.perf_counter()
        for fields in steps:
            client.publish(fields)
    return start


def learn(url: str, count: int, parent: Connection) -> None:
    """Sends the parent a word when connected, and then the bytes that it got."""
    size = 0
    with collector.subscribe(url) as feed:
        wait_for(lambda: feed.connected)
        parent.send(None)
        for _ in range(count + 1):
            trajectory = feed.get(timeout=60)
            assert trajectory is not None, feed.problem
            size += trajectory.steps["noise"].size if "noise" in trajectory.steps else 0
            feed.ack(trajectory)
        parent.send(size)


def ingest(folder: Path, blobs: list[bytes]) -> float:
    with serving(folder, ingest=True) as (_, service):
        start = act(service.url, blobs)
        return time.perf_counter() - start


def to_stream(folder: Path, blobs: list[bytes]) -> float:
    with serving(folder, ingest=False) as (broker, service):
        start = act(service.url, blobs)
        while service.status()["sinks"][0]["delivered"] <= len(blobs):
            time.sleep(0.005)
        seconds = time.perf_counter() - start
        assert broker.stream()["state"]["bytes"] > sum(map(len, blobs))
    return seconds


def to_learner(folder: Path, blobs: list[bytes]) -> float:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with serving(folder, ingest=False) as (broker, service):
        learner = context.Process(target=learn, args=(broker.url, len(blobs), theirs), daemon=True)
        learner.start()
        theirs.close()
        ours.recv()
        start = act(service.url, blobs)
        assert ours.recv() == sum(map(len, blobs))
        seconds = time.perf_counter() - start
        learner.join()
    return seconds


CASES: dict[str, Callable[[Path, list[bytes]], float]] = {
    DISK: disk,
    "js.publish, one at a time": partial(bare, windowed=False),
    BARE: partial(bare, windowed=True),
    "actor > NATS > collector": ingest,
    "actor > collector > stream": to_stream,
    "actor > collector > stream > learner": to_learner,
}


def measure(
    cases: dict[str, Callable[[Path, list[bytes]], float]],
    yardsticks: tuple[str, str],
    size: int,
    count: int,
    rounds: int,
) -> None:
    """Each case is compared with the slower of the yardsticks."""
    random = np.random.default_rng(0)
    blobs = [random.bytes(size) for _ in range(count)]
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                seconds[name].append(case(Path(folder), blobs))
    rates = {name: count / statistics.median(times) for name, times in seconds.items()}
    yardstick = min(yardsticks, key=rates.__getitem__)
    print(f"\n{count} trajectories of {format_size(size)}; the yardstick is {yardstick}")
    print(f"{'':38}{'per second':>12}{'MiB/s':>8}{'of yardstick':>14}")
    for name, rate in rates.items():
        print(f"{name:38}{rate:12,.0f}{rate * size / MIB:8.0f}{rate / rates[yardstick]:14.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that it runs")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    workloads = [(MIB, 4)] if arguments.tiny else [(MIB, 400), (20 * KIB, 5000)]
    for size, count in workloads:
        measure(CASES, (DISK, BARE), size, count, 1 if arguments.tiny else arguments.rounds)


if __name__ == "__main__":
    main()
