"""`collector demo`: real actors and a learner, a collector that is killed, and a final check."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from collector.app.pendulum import digest
from collector.dataset.read import read
from collector.errors import CollectorError
from collector.feed.feed import Feed, subscribe
from collector.trajectory import Trajectory

_PAUSES = {"flooder": 0.002, "walker-1": 0.1, "walker-2": 0.1, "walker-3": 0.1}  # seconds
_TIMEOUT_SECONDS = 120.0

Episodes = dict[str, list[tuple[str, str]]]  # actor -> each episode's id and digest


class Demo:
    """Runs the demo in `folder`. No process that it starts outlives `run`."""

    def __init__(
        self, folder: Path, say: Callable[[str], None], progress: Callable[[int, int], None]
    ) -> None:
        self._folder, self._say, self._progress = folder, say, progress
        self._ingest, self._learner = _free_urls(2)
        self._sent: Episodes = {actor: [] for actor in _PAUSES}
        self._learned: Episodes = {actor: [] for actor in _PAUSES}
        self._threads: list[threading.Thread] = []
        self._cleanup = ExitStack()

    def run(self, seconds: float) -> dict[str, Any]:
        with self._cleanup:
            self._run_scenario(seconds)
        self._say("Reading the files back.")
        found = {kind: _by_actor(read(self._folder / kind)) for kind in ("arrow", "csv")}
        found["learner"] = self._learned
        rows = {
            actor: {"sent": len(sent)}
            | {place: len(episodes[actor]) for place, episodes in found.items()}
            | {"same": all(sorted(each[actor]) == sorted(sent) for each in found.values())}
            for actor, sent in self._sent.items()
        }
        ok = all(row["same"] and row["sent"] for row in rows.values())
        return {"ok": ok, "actors": rows, "folder": str(self._folder)}

    def _run_scenario(self, seconds: float) -> None:
        feed = self._cleanup.enter_context(subscribe(self._learner))
        self._in_thread(self._learn, feed)
        self._say("Starting a collector, a learner and four actors, one of which floods.")
        collector = self._start_collector()
        actors = [self._start_actor(name, pause) for name, pause in _PAUSES.items()]
        self._wait(lambda: all(self._learned.values()), [collector, *actors])
        self._run_for(seconds * 0.4, [collector, *actors])
        self._say(f"Killing the collector with SIGKILL, at {_count(self._sent)} episodes.")
        collector.kill()
        self._run_for(seconds * 0.2, actors)
        self._say(f"The actors went on to {_count(self._sent)}. Starting the collector again.")
        collector = self._start_collector()
        self._run_for(seconds * 0.4, [collector, *actors])
        self._say("Stopping the actors, then draining the collector with SIGTERM.")
        for actor in actors:
            assert actor.stdin
            actor.stdin.close()
        self._wait(lambda: all(actor.poll() is not None for actor in actors), [collector])
        collector.terminate()
        self._wait(lambda: collector.poll() is not None, [])
        if any(process.returncode for process in (collector, *actors)):
            raise self._failure("a process failed")
        feed.close()
        for thread in self._threads:
            thread.join()

    def _start(self, *arguments: object, **streams: Any) -> "subprocess.Popen[str]":
        with open(self._folder / "log.txt", "a") as log:
            streams = {"stdout": log, "stderr": log} | streams
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                text=True,
                # The settings of a real collector are not the demo's.
                env={k: v for k, v in os.environ.items() if not k.startswith("COLLECTOR_")},
                **streams,
            )
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def _start_collector(self) -> "subprocess.Popen[str]":
        flags = ["--listen", self._ingest, "--spool", self._folder / "spool", "--http", "off"]
        for sink in ("arrow:arrow", "csv:csv", self._learner):
            flags += ["--sink", sink]
        return self._start("collector", "serve", *flags, cwd=self._folder)

    def _start_actor(self, name: str, pause: float) -> "subprocess.Popen[str]":
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        actor = self._start("collector.app.pendulum", self._ingest, name, pause, **pipes)
        self._in_thread(self._note_sent, name, actor.stdout)
        return actor

    def _in_thread(self, function: Callable[..., None], *arguments: object) -> None:
        self._threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        self._threads[-1].start()

    def _note_sent(self, actor: str, lines: IO[str]) -> None:
        for line in lines:
            episode_id, _, content = line.strip().partition(" ")
            self._sent[actor].append((episode_id, content))

    def _learn(self, feed: Feed) -> None:
        for trajectory in feed:
            self._learned[trajectory.actor_id].append(_summary(trajectory))
            feed.ack(trajectory)

    def _run_for(self, seconds: float, alive: "list[subprocess.Popen[str]]") -> None:
        end = time.monotonic() + seconds
        self._wait(lambda: time.monotonic() >= end, alive, seconds + _TIMEOUT_SECONDS)

    def _wait(
        self,
        done: Callable[[], bool],
        alive: "list[subprocess.Popen[str]]",
        timeout: float = _TIMEOUT_SECONDS,
    ) -> None:
        deadline = time.monotonic() + timeout
        while not done():
            if any(process.poll() is not None for process in alive):
                raise self._failure("a process ended early")
            if time.monotonic() > deadline:
                raise self._failure("it made no progress")
            self._progress(_count(self._learned), _count(self._sent))
            time.sleep(0.05)

    def _failure(self, what: str) -> CollectorError:
        return CollectorError(f"the demo stopped because {what}: see {self._folder / 'log.txt'}")


def _free_urls(count: int) -> list[str]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"tcp://127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def _summary(trajectory: Trajectory) -> tuple[str, str]:
    return trajectory.id, digest(np.vstack([trajectory.steps["obs"], trajectory.final["obs"]]))


def _by_actor(trajectories: Iterable[Trajectory]) -> Episodes:
    episodes: Episodes = {actor: [] for actor in _PAUSES}
    for trajectory in trajectories:
        episodes[trajectory.actor_id].append(_summary(trajectory))
    return episodes


def _count(episodes: Episodes) -> int:
    return sum(map(len, episodes.values()))
