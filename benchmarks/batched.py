"""Recording 4,096 environments at once, through `collector serve`. Each figure is a median, and
each ratio is to a yardstick from the same round."""

import argparse
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection

import gymnasium
import numpy as np

import collector
from benchmarks.peers import Peer
from benchmarks.pipeline import child, commit
from benchmarks.scale import Figures, print_table, serving, write_seconds
from benchmarks.workloads import BATCHED_ENVS, BATCHED_STEPS, Case, Episode, load, steps_of
from tests.support.processes import wait_for

_EPISODE_STEPS = 1000
Work = Callable[[], None]


def _steps(count: int) -> list[Episode]:
    """No block holds the same values twice, and each environment's episode ends at its own time."""
    pool = [step for rollout in load("batched") for step in steps_of(rollout)]
    ends = np.arange(BATCHED_ENVS) % _EPISODE_STEPS
    return [pool[t % len(pool)] | {"truncated": ends == t % _EPISODE_STEPS} for t in range(count)]


def as_vector(client: collector.Client, count: int) -> Work:
    steps = _steps(count)

    def work() -> None:
        with client.vector(BATCHED_ENVS) as envs:
            for step in steps:
                envs.step(step, done=step["truncated"], final={"obs": step["obs"]})

    return work


def as_one_episode(client: collector.Client, count: int) -> Work:
    steps = _steps(count)

    def work() -> None:
        with client.episode() as episode:
            for step in steps:
                episode.step(**step)

    return work


def cartpole(client: collector.Client | None, count: int) -> Work:
    envs = gymnasium.make_vec("CartPole-v1", BATCHED_ENVS, "vector_entry_point")
    envs = collector.gym.RecordVector(envs, client) if client else envs
    actions = np.random.default_rng(0).integers(2, size=(count, BATCHED_ENVS))

    def work() -> None:
        envs.reset(seed=0)
        for action in actions:
            envs.step(action)
        envs.close()

    return work


def bare_cartpole(_: collector.Client, count: int) -> Work:
    return cartpole(None, count)


def _act(pipe: Connection, url: str, prepare: Callable[..., Work], count: int) -> None:
    with collector.Client(url, "actor") as client:
        work = prepare(client, count)
        wait_for(lambda: client.connected)
        started, cpu = time.monotonic(), time.process_time()
        work()
        client.flush()
        pipe.send((started, time.monotonic(), time.process_time() - cpu))


def run(prepare: Callable[..., Work], count: int, sink: str = "null") -> tuple[float, float]:
    """The seconds until all is acknowledged, or in Arrow files; and the actor's CPU seconds."""
    os.sync()  # what the last contender left unsynced is not this one's to write
    with serving(sink) as service, child(_act, service.url, prepare, count) as (_, pipe):
        started, ended, cpu = pipe.recv()
        steps = service.status()["acknowledged"]["steps"]
        if prepare is as_vector:
            assert steps == count * BATCHED_ENVS
        elif prepare is cartpole:  # the call after an episode's end is no step
            assert steps > 0.9 * count * BATCHED_ENVS
        if sink != "null":
            ended = commit(service)
            assert service.process.wait() == 0
            assert sum(map(len, collector.read(service.folder / "out"))) == steps
        return ended - started, cpu


def actor(count: int, _: Peer | None) -> Figures:
    vector, episode = (run(prepare, count)[1] for prepare in (as_vector, as_one_episode))
    return {
        "the actor's CPU as a vector, ms a step": 1e3 * vector / count,
        "the actor's CPU as one episode, ms a step": 1e3 * episode / count,
        "vector / one episode": vector / episode,
    }


def disk(count: int, reverb: Peer | None) -> Figures:
    pool = [b"".join(array.tobytes() for array in step.values()) for step in _steps(min(count, 64))]
    seconds = {
        "write + fdatasync": write_seconds([pool[t % len(pool)] for t in range(count)], 8 << 20),
        "acknowledged": run(as_vector, count)[0],
        "into Arrow": run(as_vector, count, "arrow:out")[0],
    }
    ratios = [("acknowledged", "write + fdatasync"), ("into Arrow", "write + fdatasync")]
    if reverb:  # into memory, with a step of all environments as one step of its own
        cases = [Case("batched", by_step, count // BATCHED_STEPS) for by_step in (True, False)]
        seconds["Reverb"] = min(map(reverb.seconds, cases))
        ratios.append(("acknowledged", "Reverb"))
    figures = {f"{name}, steps/s": count * BATCHED_ENVS / s for name, s in seconds.items()}
    return figures | {f"{ours} / {other}": seconds[other] / seconds[ours] for ours, other in ratios}


def record_vector(count: int, _: Peer | None) -> Figures:
    recorded, bare = (run(prepare, 2 * count)[1] for prepare in (cartpole, bare_cartpole))
    return {
        "CartPole's CPU under RecordVector, ms a step": 1e3 * recorded / (2 * count),
        "CartPole's CPU, bare, ms a step": 1e3 * bare / (2 * count),
        "RecordVector / bare": recorded / bare,
    }


PARTS = {part.__name__: part for part in (actor, disk, record_vector)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that our side runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=800, help="of all environments; 1 MB each")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--no-reverb", action="store_true")
    arguments = parser.parse_args()
    count, rounds = (2, 1) if arguments.tiny else (arguments.steps, arguments.rounds)
    if not arguments.tiny:
        count = max(1, count // BATCHED_STEPS) * BATCHED_STEPS
    load("batched")
    with ExitStack() as stack:
        wanted = "disk" in arguments.parts and not (arguments.tiny or arguments.no_reverb)
        reverb = stack.enter_context(closing(Peer("Reverb"))) if wanted else None
        print_table(lambda name: PARTS[name](count, reverb), arguments.parts, rounds)


if __name__ == "__main__":
    main()
