"""Signals actors at random moments, and checks that no step whose call had returned is lost.

    python -m tests.client.signals --count 500

That many actors get SIGTERM, as many get Ctrl-C, and as many close in a handler of their own. Each
is a fork that records flat out to one real collector, and counts in shared memory the steps whose
call has returned. Every observation spells out its actor, episode and step.
"""

import argparse
import asyncio
import itertools
import mmap
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress

import gymnasium
import numpy as np

import collector
import collector.gym
from tests.support.processes import Collector

EPISODES, LENGTH = 4096, 25  # for one actor, at most
PATIENCE = 60


class Actor:
    def __init__(self, number, url, ending):
        self.number, self.url, self.ending = number, url, ending
        self.returned = np.frombuffer(mmap.mmap(-1, 8 * EPISODES), np.int64)  # for each episode
        self.closable = None

    def obs(self, episode, t, width=3):
        return np.resize(np.array([self.number, episode, t]), width)

    def client(self, kind=collector.Client):
        self.closable = kind(self.url, part_bytes=random.choice((512, 1 << 24)))
        return self.closable

    def by_step(self, wrap, at_once=1, width=3):
        with self.client() as client:
            for first in range(0, EPISODES, at_once):
                episodes = {number: client.episode() for number in range(first, first + at_once)}
                for t, (number, episode) in itertools.product(range(LENGTH), episodes.items()):
                    episode.step(obs=wrap(self.obs(number, t, width)), action=t, reward=0.5)
                    self.returned[number] += 1
                for episode in episodes.values():
                    episode.end()
                if random.random() < 0.05:
                    client.flush()

    def plain_fields(self):
        self.by_step(np.asarray)

    def dict_observations(self):
        self.by_step(lambda obs: {"state": obs})

    def large_arrays(self):
        self.by_step(np.asarray, width=2049)

    def several_open_episodes(self):
        self.by_step(np.asarray, at_once=8)

    def publish(self):
        with self.client() as client:
            for number in range(EPISODES):
                obs = np.column_stack(np.broadcast_arrays(self.number, number, np.arange(LENGTH)))
                client.publish({"obs": obs})
                self.returned[number] = LENGTH

    def async_client(self):
        async def act():
            async with self.client(collector.AsyncClient) as client:
                if self.ending == "own handler":  # it cannot await, so it has the block left
                    cancel = asyncio.current_task().cancel
                    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, cancel)
                for number in range(EPISODES):
                    async with client.episode() as episode:
                        for t in range(LENGTH):
                            await episode.step(obs=self.obs(number, t))
                            self.returned[number] += 1
                            await asyncio.sleep(0)

        try:
            asyncio.run(act())
        except asyncio.CancelledError:
            os._exit(0)

    def gym(self):
        with collector.gym.Record(Counting(self, itertools.count()), self.url) as env:
            self.closable = env
            for number in range(EPISODES):
                env.reset()
                for _ in range(LENGTH):
                    env.step(0)
                    self.returned[number] += 1

    def gym_vector(self):
        numbers = itertools.count()
        plain = gymnasium.vector.SyncVectorEnv([lambda: Counting(self, numbers)] * 4)
        envs = self.closable = collector.gym.RecordVector(plain, self.url)  # closed by the exit
        envs.reset()
        for _ in range(EPISODES // 4 * LENGTH):
            for _, number, t in envs.step(np.zeros(4, int))[0]["state"]:
                self.returned[number] = t


class Counting(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(state=gymnasium.spaces.Box(0, 1 << 30, (3,), int))
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, actor, numbers):
        self.actor, self.numbers = actor, numbers

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = next(self.numbers), 0
        return {"state": self.actor.obs(self.episode, 0)}, {}

    def step(self, action):
        self.t += 1
        return {"state": self.actor.obs(self.episode, self.t)}, 0.0, self.t == LENGTH, False, {}


STYLES = (
    Actor.plain_fields,
    Actor.dict_observations,
    Actor.large_arrays,
    Actor.several_open_episodes,
    Actor.publish,
    Actor.async_client,
    Actor.gym,
    Actor.gym_vector,
)
# The signal, and the exit status that follows.
ENDINGS = {
    "SIGTERM": (signal.SIGTERM, -signal.SIGTERM),
    "Ctrl-C": (signal.SIGINT, 0),
    "own handler": (signal.SIGTERM, 0),
}


def live(actor, style):
    def close(*_):
        actor.closable.close()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if actor.ending == "own handler":
        signal.signal(signal.SIGTERM, close)
    with suppress(KeyboardInterrupt):
        style(actor)
        time.sleep(PATIENCE)


def run_one(actor, style, rng):
    """Returns what is wrong with the way in which it ended."""
    process = multiprocessing.get_context("fork").Process(target=live, args=(actor, style))
    number, status = ENDINGS[actor.ending]
    process.start()
    try:
        deadline = time.monotonic() + PATIENCE
        while not actor.returned[0] and process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.005 if style is Actor.large_arrays else 0.02))
        os.kill(process.pid, number)
        process.join(PATIENCE / 3)
        if process.exitcode != status:
            return [f"actor {actor.number}, {style.__name__}: status {process.exitcode}"]
        return []
    finally:
        process.kill()
        process.join()


def state(fields):
    return fields["obs"]["state"] if isinstance(fields["obs"], dict) else fields["obs"]


def audit(folder, returned, acknowledged):
    problems, stored = [], Counter()
    for episode in collector.read(folder):
        if not len(episode):
            problems.append(f"episode {episode.id} has no steps")
            continue
        obs = state(episode.steps)
        actor, number = key = tuple(obs[0, :2].tolist())
        want = np.column_stack(np.broadcast_arrays(actor, number, np.arange(len(obs) + 1)))
        final_is_wrong = "obs" in episode.final and (state(episode.final) != want[-1]).any()
        if (
            key in stored
            or final_is_wrong
            or (obs.reshape(len(obs), -1, 3) != want[:-1, None]).any()
        ):
            problems.append(f"actor {actor}, episode {number}: repeated or altered")
        if len(obs) < LENGTH and not episode.interrupted:
            problems.append(f"actor {actor}, episode {number}: cut short, and not marked")
        stored[key] = len(obs)
    problems += [f"actor {a}, episode {e}: {n} lost" for (a, e), n in (returned - stored).items()]
    if acknowledged != stored.total():
        problems.append(f"{acknowledged} steps were acknowledged, and {stored.total()} are stored")
    print(f"{returned.total()} steps had returned, and {stored.total()} are stored")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=500, help="actors for each way of ending")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, numbers, returned, problems = random.Random(args.seed), itertools.count(), Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        served = Collector(folder, "arrow:out").start()
        try:
            for ending in ENDINGS:
                for style in itertools.islice(itertools.cycle(STYLES), args.count):
                    actor = Actor(next(numbers), served.url, ending)
                    problems += run_one(actor, style, rng)
                    for number in np.flatnonzero(actor.returned).tolist():
                        returned[actor.number, number] = int(actor.returned[number])
                print(f"{ending}: {args.count} actors", flush=True)
            acknowledged = served.status()["acknowledged"]["steps"]
            assert served.stop() == 0, served.log
        finally:
            served.kill()
        problems += audit(served.folder / "out", returned, acknowledged)
    print(*problems[:20], f"{len(problems)} problems", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
