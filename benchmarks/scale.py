"""The collector against its own limits: the disk, the socket, many actors, a long run, idling and
recovery. Each figure is a median, beside its yardstick from the same run."""

import argparse
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection

import zmq

import collector
from benchmarks import pipeline
from benchmarks.pipeline import child, cpu_seconds, memory_mib
from benchmarks.workloads import Case, inputs, length, load
from collector.trajectory import Trajectory
from collector.wire.codec import encode
from tests.support.crowd import peak_mib_under_crowd
from tests.support.processes import Collector, free_url, wait_for

Figures = dict[str, float]
_ACTOR_PROCESSES = 10


@contextmanager
def serving(*sinks: str) -> Iterator[Collector]:
    with tempfile.TemporaryDirectory() as folder:
        service = Collector(folder, *sinks)
        try:
            yield service.start()
        finally:
            service.kill()


def wire_bytes(case: Case) -> list[bytes]:
    pool = [encode(Trajectory(id="i", actor_id="a", steps=steps)) for steps in load(case.workload)]
    return [pool[number % len(pool)] for number in range(case.episodes)]


def write_seconds(blobs: list[bytes], sync_bytes: int) -> float:
    os.sync()
    with tempfile.TemporaryFile(buffering=0) as file:
        started, unsynced = time.perf_counter(), 0
        for blob in blobs:
            unsynced += file.write(blob)
            if unsynced >= sync_bytes:
                os.fdatasync(file.fileno())
                unsynced = 0
        os.fdatasync(file.fileno())
        return time.perf_counter() - started


def _pull(pipe: Connection, url: str, count: int) -> None:
    socket = zmq.Context().socket(zmq.PULL)
    socket.bind(url)
    pipe.send("ready")
    for _ in range(count):
        socket.recv(copy=False)
    pipe.send(time.monotonic())


def _push(blobs: list[bytes]) -> float:
    url = free_url()
    with child(_pull, url, len(blobs)) as (_, pipe), zmq.Context() as context:
        pipe.recv()
        with context.socket(zmq.PUSH) as socket:
            socket.connect(url)
            started = time.monotonic()
            for blob in blobs:
                socket.send(blob, copy=False)
            return float(pipe.recv()) - started


def disk(scale: float) -> Figures:
    figures = {}
    for case in (
        Case("small", False, 20_000),
        Case("Breakout", True, 300),
        Case("1 MiB", False, 800),
    ):
        if scale < 1 and case.workload == "Breakout":
            continue
        case = Case(case.workload, case.by_step, max(2, int(case.episodes * scale)))
        blobs, steps = wire_bytes(case), case.episodes * length(load(case.workload)[0])
        seconds = {
            "write, fdatasync each": write_seconds(blobs, 0),
            "write, fdatasync each 8 MiB": write_seconds(blobs, 8 << 20),
            "acknowledged": pipeline.run(case, "null").seconds,
        }
        if case.workload == "1 MiB":
            seconds["bare pyzmq"] = _push(blobs)
            seconds["at a ZMQ learner"] = pipeline.run(case, "zmq").seconds
        figures |= {f"{case.workload}: {name}, steps/s": steps / s for name, s in seconds.items()}
    return figures


def _act_as_many(pipe: Connection, url: str, actors: int, episodes: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    clients = [collector.Client(url, f"{os.getpid()}-{number}") for number in range(actors)]
    steps = inputs(Case("small", False, episodes))
    wait_for(lambda: all(client.connected for client in clients))
    pipe.send("ready")
    pipe.recv()
    for number, episode in enumerate(steps):
        clients[number % actors].publish(episode)
    for client in clients:
        client.flush()
    pipe.send(time.monotonic())
    pipe.recv()


def many_actors(scale: float) -> Figures:
    """Ten processes, with one client each and then a hundred."""
    figures, processes = {}, max(1, int(_ACTOR_PROCESSES * scale))
    for each in (1, 100):
        episodes = max(100, int(4000 * scale))
        with serving("null") as service, ExitStack() as stack:
            work = (_act_as_many, service.url, each, episodes)
            pipes = [stack.enter_context(child(*work))[1] for _ in range(processes)]
            for pipe in pipes:
                pipe.recv()
            started = time.monotonic()
            for pipe in pipes:
                pipe.send("go")
            seconds = max(pipe.recv() for pipe in pipes) - started
            status = service.status()
            assert status["acknowledged"]["trajectories"] == episodes * processes
            assert status["links"] == each * processes
        figures[f"{each * processes} actors, steps/s"] = status["acknowledged"]["steps"] / seconds
    return figures


def crowd(scale: float) -> Figures:
    count = max(2, int(200 * scale))
    with serving("arrow:out") as service:
        return {f"{count} actors with 15 MiB each, peak MiB": peak_mib_under_crowd(service, count)}


def long_run(scale: float) -> Figures:
    """Into Arrow files. A tenth ends once its episodes are acknowledged."""
    tenth, rates = inputs(Case("small", False, max(2, int(10_000 * scale)))), []
    with serving("arrow:out") as service, collector.Client(service.url) as client:
        for _ in range(10):
            started = time.perf_counter()
            for episode in tenth:
                client.publish(episode)
            client.flush()
            rates.append(200 * len(tenth) / (time.perf_counter() - started))
    return {"first tenth, steps/s": rates[0], "last tenth, steps/s": rates[-1]}


def idle(scale: float) -> Figures:
    with serving("arrow:out") as service, collector.Client(service.url) as client:
        wait_for(lambda: client.connected)
        pids = {"collector": service.process.pid, "client": os.getpid()}
        time.sleep(scale)
        before, seconds = {name: cpu_seconds(pid) for name, pid in pids.items()}, 5 * scale
        time.sleep(seconds)
        used = {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}
        figures = {f"idle {name}, % of a core": 100 * cpu / seconds for name, cpu in used.items()}
        return figures | {"idle collector, MB": memory_mib(service.process.pid, "VmRSS") * 1.048576}


def recovery(scale: float) -> Figures:
    """From the start of the process to ready, less what that takes with an empty spool."""
    figures, held = {}, 0
    with serving(free_url()) as service:
        for count in (0, max(2, int(5000 * scale)), max(20, int(50_000 * scale))):
            with collector.Client(service.url) as client:
                for episode in inputs(Case("small", False, count - held)):
                    client.publish(episode)
            service.kill()
            started, held = time.perf_counter(), count
            service.start()
            figures[count] = time.perf_counter() - started
            assert service.status()["spool"]["pending"] == count
    empty = figures.pop(0)
    return {"start, s": empty} | {
        f"recovery of {n} episodes, s": s - empty for n, s in figures.items()
    }


PARTS: dict[str, Callable[[float], Figures]] = {
    part.__name__: part for part in (disk, many_actors, crowd, long_run, idle, recovery)
}


def print_table(measure: Callable[[str], Figures], names: list[str], count: int) -> None:
    """Measure each of the named parts that many times."""
    print("| figure | median | range |\n| --- | --- | --- |")
    for name in names:
        rounds = [measure(name) for _ in range(count)]
        for figure in rounds[0]:
            values = [each[figure] for each in rounds]
            shown = [statistics.median(values), min(values), max(values)]
            cells = [f"{value:,.0f}" if value > 100 else f"{value:.3g}" for value in shown]
            print("| {} | {} | {}-{} |".format(figure, *cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that it runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    arguments = parser.parse_args()
    scale, count = (0.002, 1) if arguments.tiny else (1.0, arguments.rounds)
    print_table(lambda name: PARTS[name](scale), arguments.parts, count)


if __name__ == "__main__":
    main()
