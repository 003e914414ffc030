"""`feed.groups(require=...)` against plain `get` on the tokens workload, and at ten times the size.

An actor process publishes groups of 8 through `collector serve` to a learner process. For `groups`,
a second client in that process scores each episode 16 groups later, and the learner commits every
100 groups. For `get` there are no scores and no commits. As in asynchronous training, the actor
stays within 1,000 groups of the learner.
"""

import argparse
import multiprocessing
import statistics
import time
from collections import deque
from contextlib import ExitStack
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import collector
from benchmarks.pipeline import child, cpu_seconds, memory_mib
from benchmarks.scale import serving
from benchmarks.workloads import load
from tests.support.processes import free_url, wait_for

SIZE, SCORE_LAG, COMMIT_EVERY, MOST_LEAD = 8, 16, 100, 1000


class Result(NamedTuple):
    micros: float  # for each group, from the first publish to the last ack
    learner_micros: float  # of CPU
    learner_mib: float


def act(pipe: Connection, url: str, groups: int, is_scored: bool, learnt: Any) -> None:
    pool, unscored = cycle(load("tokens")), deque[tuple[str, str]]()
    with collector.Client(url, "actor") as actor, collector.Client(url, "judge") as judge:
        wait_for(lambda: actor.connected and judge.connected)
        pipe.send("ready")
        pipe.recv()
        for number in range(groups):
            while number - learnt.value > MOST_LEAD:
                time.sleep(0.01)
            name = f"group-{number}"
            for steps in islice(pool, SIZE):
                id = actor.publish(steps, group_id=name, group_size=SIZE)
                if is_scored:
                    unscored.append((id, name))
            while len(unscored) > (SCORE_LAG * SIZE if number < groups - 1 else 0):
                id, name = unscored.popleft()
                judge.annotate(id, group_id=name, reward=1.0)
    pipe.recv()


def learn(pipe: Connection, url: str, groups: int, is_scored: bool, learnt: Any) -> None:
    with collector.subscribe(url, checkpointed=is_scored) as feed:
        wait_for(lambda: feed.connected)
        pipe.send("ready")
        if is_scored:
            for group in islice(feed.groups(require="reward", timeout=60), groups):
                assert sum(episode.annotations["reward"] for episode in group) == SIZE
                feed.ack(group)
                learnt.value += 1
                if learnt.value % COMMIT_EVERY == 0:
                    assert feed.commit(feed.state_dict())
        else:
            for _ in range(groups):
                for trajectory in islice(feed, SIZE):
                    feed.ack(trajectory)
                learnt.value += 1
        assert feed.stats.acked == groups * (1 if is_scored else SIZE)
        pipe.send(time.monotonic())
        pipe.recv()


def run(groups: int, *, is_scored: bool) -> Result:
    learnt = multiprocessing.get_context("spawn").RawValue("q")
    with ExitStack() as stack:
        service = stack.enter_context(serving(url := free_url()))
        _, actor = stack.enter_context(child(act, service.url, groups, is_scored, learnt))
        pid, learner = stack.enter_context(child(learn, url, groups, is_scored, learnt))
        actor.recv()
        learner.recv()
        started, cpu = time.monotonic(), cpu_seconds(pid)
        actor.send("go")
        seconds, cpu = learner.recv() - started, cpu_seconds(pid) - cpu
        return Result(seconds / groups * 1e6, cpu / groups * 1e6, memory_mib(pid))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that it runs")
    groups, rounds = (10, 1) if parser.parse_args().tiny else (2000, 3)
    load("tokens")
    cases = [(groups, False), (groups, True), (10 * groups, True)]
    results = [[run(count, is_scored=scored) for count, scored in cases] for _ in range(rounds)]
    print("| read by | groups | µs a group | of the learner's CPU | the learner's peak MiB |")
    print("| --- " * 5 + "|")
    medians = []
    for (count, is_scored), own in zip(cases, zip(*results, strict=True), strict=True):
        medians.append(median := Result(*map(statistics.median, zip(*own, strict=True))))
        cells = " | ".join(f"{value:.0f}" for value in median)
        print(f"| `{'groups' if is_scored else 'get'}` | {count:,} | {cells} |")
    plain, few, many = medians
    print(f"\nThe rate of `groups` against `get`: {plain.micros / few.micros:.2f} (aim: 0.5)")
    print(f"At ten times the groups, time: {many.micros / few.micros:.2f} (aim: under 1.3)")
    print(f"At ten times the groups, memory: {many.learner_mib / few.learner_mib:.2f}")


if __name__ == "__main__":
    main()
