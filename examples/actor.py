"""An endless actor that needs only the base install: a point that steers toward a goal.

    COLLECTOR_URL=tcp://127.0.0.1:7776 python examples/actor.py

Each goal is tried by a group of episodes. On SIGTERM or Ctrl-C it finishes its group, waits until
all is acknowledged, and exits with status 0.
"""

import argparse
import signal
import sys
import time
import uuid

import numpy as np
from numpy.typing import NDArray

import collector

MAX_STEPS = 50


def play(
    client: collector.Client, goal: NDArray[np.float32], group_id: str, group_size: int
) -> None:
    rng = np.random.default_rng()
    episode = client.episode(group_id=group_id, group_size=group_size, task_id="reach")
    offset = goal.copy()
    for step in range(1, MAX_STEPS + 1):
        action = 0.1 * offset + 0.03 * rng.standard_normal(2, np.float32)
        distance = np.linalg.norm(offset - action)
        terminated, truncated = distance < 0.05, step == MAX_STEPS
        episode.step(
            obs=offset, action=action, reward=-distance, terminated=terminated, truncated=truncated
        )
        offset -= action
        if terminated:
            break
    episode.end(obs=offset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actor-id")
    parser.add_argument("--group-size", type=int, default=4)
    parser.add_argument("--groups", type=int, help="stop after this many")
    parser.add_argument("--pause", type=float, default=0.2, help="seconds between groups")
    args = parser.parse_args()

    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, frame: signals.append(received))
    rng = np.random.default_rng()
    groups = 0
    with collector.Client(actor_id=args.actor_id) as client:
        while not signals and groups != args.groups:
            goal = rng.uniform(-1, 1, 2).astype(np.float32)
            group_id = uuid.uuid4().hex  # unique among actors, and across restarts
            for _ in range(args.group_size):
                play(client, goal, group_id, args.group_size)
            groups += 1
            time.sleep(args.pause)
    print(f"published {groups * args.group_size} episodes in {groups} groups")


if __name__ == "__main__":
    try:
        main()
    except collector.CollectorError as error:
        sys.exit(f"actor: {error}")
