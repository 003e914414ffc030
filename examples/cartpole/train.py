"""Trains CartPole through a collector, plots the return, and keeps an Arrow copy."""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.figure import Figure

import collector
from examples.cartpole import weights
from examples.cartpole.ppo import Learner
from examples.folders import new_folder

ACTORS = 2
WINDOW = 20
TARGET = 450.0


@dataclass
class History:
    returns: list[float] = field(default_factory=list)
    versions: int = 0
    crashes: int = 0

    @property
    def mean_return(self) -> float:
        """Of the last `WINDOW` episodes. Those that are yet to be played count as 0."""
        return sum(self.returns[-WINDOW:]) / WINDOW


@contextmanager
def crashable_collector(out: Path, url: str, learner_url: str) -> Iterator[Callable[[], None]]:
    """Gives a function that kills the collector, and starts another at the same addresses."""
    sinks = [f"arrow:{out / 'arrow'}", learner_url]
    start = partial(collector.serve, out, sinks=sinks, listen=url, drain_timeout=5)
    with ExitStack() as stack:
        server = stack.enter_context(start())

        def crash() -> None:
            nonlocal server
            os.kill(server.pid, signal.SIGKILL)
            with suppress(collector.CollectorError):  # which says that it has died
                server.close()
            server = stack.enter_context(start())

        yield crash


@contextmanager
def actors(url: str, weights_file: Path, seed: int) -> Iterator[None]:
    command = [sys.executable, "-m", "examples.cartpole.actor", url, str(weights_file), str(seed)]
    processes = [subprocess.Popen([*command, str(number)]) for number in range(ACTORS)]
    try:
        yield
    finally:
        for process in processes:  # idle by now, and the learner has all that they played
            process.terminate()
            process.wait()


def train(
    out: Path,
    *,
    seed: int = 0,
    target: float = TARGET,
    seconds: float = 300,
    crash_at: int | None = None,
    log: Callable[[str], None] = print,
) -> History:
    """Runs until the mean return reaches `target`. Raises `TimeoutError` after `seconds`."""
    deadline = time.monotonic() + seconds
    history, learner, weights_file = History(), Learner(seed), out / "weights.npz"
    sockets = TemporaryDirectory()
    url, learner_url = f"ipc://{sockets.name}/actors", f"ipc://{sockets.name}/learner"
    # The feed closes last, so that it acks what the actors send as they stop.
    with (
        sockets,
        collector.subscribe(learner_url) as feed,
        crashable_collector(out, url, learner_url) as crash,
        actors(url, weights_file, seed),
    ):
        while history.mean_return < target:
            weights.save(weights_file, history.versions, learner.weights)
            rollouts = list(islice(feed.rollouts(timeout=deadline - time.monotonic()), ACTORS))
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"the mean return is {history.mean_return:.0f} after {seconds:g} s"
                )
            if history.versions == crash_at:
                log("killing the collector")
                crash()
                history.crashes += 1
            rollouts.sort(key=attrgetter("actor_id"))  # so that timing decides nothing
            learner.update(rollouts)
            for rollout in rollouts:
                feed.ack(rollout)
                history.returns += rollout.final["score"].tolist()
            log(f"version {history.versions:3}: mean return {history.mean_return:5.1f}")
            history.versions += 1
    plot(history.returns, out / "returns.png")
    return history


def plot(returns: list[float], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(returns, ".", alpha=0.4, label="episode")
    means = np.convolve(returns, np.ones(WINDOW) / WINDOW, "valid")
    axes.plot(np.arange(len(means)) + WINDOW - 1, means, label=f"mean of {WINDOW}")
    axes.set(xlabel="episode", ylabel="return", title="CartPole-v1")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=new_folder, help="a new folder for the data, weights and plot")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", type=float, default=TARGET, help="the mean return to reach")
    parser.add_argument("--seconds", type=float, default=300, help="when to give up")
    parser.add_argument("--crash-at", type=int, metavar="VERSION", help="kill -9 the collector")
    args = parser.parse_args()
    try:
        history = train(**vars(args))
    except TimeoutError as error:
        sys.exit(str(error))
    arrow, picture = args.out / "arrow", args.out / "returns.png"
    print(f"{len(history.returns)} whole episodes are in {arrow}; see {picture}")


if __name__ == "__main__":
    main()
