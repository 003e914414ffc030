"""Starts a collector, rollout workers, a judge and two trainer ranks. Run it again to go on."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import collector

RANKS = 2
ONE_MACHINE = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


@contextmanager
def running(role: str, *arguments: object, **env: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", f"examples.grpo.{role}", *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | ONE_MACHINE | env) as process:
        try:
            yield process
        finally:
            process.terminate()


def train(args: argparse.Namespace) -> None:
    checkpoint = args.out / "checkpoint.pt"
    with ExitStack() as stack:
        start = stack.enter_context
        others = [start(running("rollouts", checkpoint)), start(running("judge", args.judge))]
        arguments = [args.trainer, checkpoint, "--updates", args.updates]
        arguments += ["--init-method", f"file://{start(TemporaryDirectory())}/ranks"]
        ranks = [
            start(running("trainer", *arguments, RANK=str(rank), WORLD_SIZE=str(RANKS)))
            for rank in range(RANKS)
        ]
        while any(rank.poll() != 0 for rank in ranks):
            if any(process.poll() for process in ranks + others):
                sys.exit("a process has failed: run this again to go on from the last checkpoint")
            time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the data and the checkpoint")
    parser.add_argument("--updates", type=int, default=200, help="the version at which to stop")
    parser.add_argument("--judge", default="tcp://127.0.0.1:7778", help="the judge's feed")
    parser.add_argument("--trainer", default="tcp://127.0.0.1:7777", help="the trainer's feed")
    args = parser.parse_args()
    sinks = [f"arrow:{args.out / 'arrow'}", *{args.judge, args.trainer}]  # on NATS, the two are one
    with collector.serve(args.out, sinks=sinks, drain_timeout=1) as server:
        train(args)
        server.commit()
        try:
            server.close()
        except collector.CollectorError as error:  # the workers were ahead of the trainer
            print(error)


if __name__ == "__main__":
    main()
