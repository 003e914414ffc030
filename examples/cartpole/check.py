"""Checks that CartPole is learnt in five minutes, also when the collector is killed mid-run.

Training does not depend on timing, so the run with a kill must repeat the other return for return.
One step lost, repeated or reordered would show.
"""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import collector
from examples.cartpole.train import TARGET, History, train


def run(seed: int, target: float, crash_at: int | None) -> History:
    with TemporaryDirectory() as folder:
        start = time.monotonic()
        try:
            history = train(Path(folder), seed=seed, target=target, crash_at=crash_at, log=_quiet)
        except TimeoutError as error:
            sys.exit(f"seed {seed}: {error}")
        seconds = time.monotonic() - start
        episodes = collector.read(Path(folder, "arrow"))
        stored = [each.steps["reward"].sum() for each in episodes if not each.interrupted]
    print(
        f"{seed:4} {history.crashes:6} {history.versions:9} {len(history.returns):9} "
        f"{history.mean_return:12.1f} {seconds:8.1f}",
        flush=True,
    )
    if sorted(stored) != sorted(history.returns):
        sys.exit(f"seed {seed}: the Arrow copy differs from what the learner got")
    return history


def _quiet(line: str) -> None:
    """The table says enough."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--target", type=float, default=TARGET)
    args = parser.parse_args()
    print("seed  kills  versions  episodes  mean return  seconds")
    for seed in args.seeds:
        calm = run(seed, args.target, None)
        killed = run(seed, args.target, calm.versions // 2)
        if killed.crashes != 1 or killed.returns != calm.returns:
            sys.exit(f"seed {seed}: the run with a kill differs from the run without")


if __name__ == "__main__":
    main()
