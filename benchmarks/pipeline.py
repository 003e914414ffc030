"""Our side, as shipped: an actor process, `collector serve`, and a learner process or files."""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import collector
from benchmarks.workloads import Case, inputs, length, load
from tests.support.nats import Broker
from tests.support.processes import Collector, free_url, wait_for
from tests.support.trajectories import assert_same

Rows = list[tuple[Any, ...]]


@dataclass
class Result:
    seconds: float
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    peak_mib: dict[str, float] = field(default_factory=dict)
    latency_ms: list[float] = field(default_factory=list)  # p50 and p99, publish to learner


def cpu_seconds(pid: int) -> float:
    """Of all its threads, from `schedstat`, which counts nanoseconds where `stat` has ticks."""
    files = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def memory_mib(pid: int, kind: str = "VmHWM") -> float:
    return int(re.findall(rf"{kind}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


@contextmanager
def child(work: Callable[..., None], *arguments: Any) -> Iterator[tuple[int, Connection]]:
    """Runs `work(pipe, *arguments)` in a fresh process. Yields its pid and our end of the pipe."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        assert process.pid
        yield process.pid, ours
    finally:
        process.kill()
        process.join()


def record_small(episode: Any, rows: Rows) -> None:
    for obs, action, reward, terminated, truncated in rows:
        episode.step(
            obs=obs, action=action, reward=reward, terminated=terminated, truncated=truncated
        )


def record_pixels(episode: Any, rows: Rows) -> None:
    for obs, action, reward in rows:
        episode.step(obs=obs, action=action, reward=reward)


def act(pipe: Connection, url: str, case: Case, pause: float) -> None:
    episodes = inputs(case, lambda step: tuple(step.values()))
    record = record_small if case.workload == "small" else record_pixels
    with collector.Client(url, "actor") as client:
        wait_for(lambda: client.connected)
        pipe.send("ready")
        pipe.recv()
        for steps in episodes:
            if case.by_step:
                episode = client.episode()
                record(episode, steps)
                episode.end()
            else:
                client.publish(steps)
            if pause:
                time.sleep(pause)
        client.flush()
        pipe.send(time.monotonic())
        pipe.recv()


def check(case: Case, trajectories: Iterator[Any], *, ordered: bool = True) -> Callable[[], None]:
    """Take what arrives. Returns the check: every id, order and length, and the last's bytes."""
    seen = []
    for last in islice(trajectories, case.episodes):
        seen.append((last.id, len(last)))

    def number(name: str) -> int:
        return int(name.rpartition("-")[2]) - 1

    def finish() -> None:
        pool = load(case.workload)
        got = [(number(name), steps) for name, steps in seen]
        expected = [(n, length(pool[n % len(pool)])) for n in range(case.episodes)]
        assert (got if ordered else sorted(got)) == expected
        assert_same(last.steps, pool[number(last.id) % len(pool)])

    return finish


def learn(pipe: Connection, url: str, case: Case) -> None:
    ages = []

    def arrivals() -> Iterator[Any]:
        while trajectory := feed.get(timeout=60):
            ages.append(trajectory.age)
            feed.ack(trajectory)
            yield trajectory

    with collector.subscribe(url) as feed:
        wait_for(lambda: feed.connected)
        pipe.send("ready")
        finish = check(case, arrivals(), ordered=not url.startswith("nats"))
        pipe.send(time.monotonic())
        pipe.recv()
        finish()
        pipe.send(list(np.percentile(ages, [50, 99]) * 1000))
        pipe.recv()


def run(case: Case, sink: str, pause: float = 0.0) -> Result:
    """Timed to the learner for "zmq" and "nats", the commit for "arrow", the ack for "null"."""
    load(case.workload)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = {"zmq": free_url(), "arrow": "arrow:out", "null": "null"}.get(sink)
        url = url or stack.enter_context(Broker(folder / "broker")).url + "?format=2"
        service = Collector(folder, url)
        stack.callback(service.kill)
        processes = {"actor": stack.enter_context(child(act, service.start().url, case, pause))}
        if sink in ("zmq", "nats"):
            processes["learner"] = stack.enter_context(child(learn, url, case))
        pipes = [pipe for _, pipe in processes.values()]
        pids = {name: pid for name, (pid, _) in processes.items()} | {
            "collector": service.process.pid
        }
        for pipe in pipes:
            pipe.recv()
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        started = time.monotonic()
        pipes[0].send("go")
        ended = max(pipe.recv() for pipe in pipes)
        result = Result(
            ended - started,
            {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()},
            {name: memory_mib(pid) for name, pid in pids.items()},
        )
        if sink == "arrow":
            result.seconds = commit(service) - started
            assert service.process.wait() == 0
            check(case, collector.read(folder / "out"))()
        elif sink == "null":
            assert service.status()["acknowledged"]["trajectories"] == case.episodes
        else:
            pipes[1].send("check")
            result.latency_ms = pipes[1].recv()
        return result


def commit(service: Collector) -> float:
    """Drain, since the last file would wait for its age. Returns when nothing was pending."""
    service.process.terminate()
    try:
        while service.status()["spool"]["pending"]:
            time.sleep(0.02)
    except OSError:  # it has drained and gone
        pass
    return time.monotonic()
