"""The tools that we compare with. Each runs in its own environment, and answers on a pipe."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from benchmarks.environments import ROOT, python_with
from benchmarks.workloads import Case

REQUIREMENTS = {
    "Reverb": ("dm-reverb==0.14.0", "tensorflow==2.14.0", "numpy==1.26.4"),
    "TorchRL": ("torch==2.13.0", "torchrl==0.15.0"),
    "Minari": ("minari[create,hdf5,arrow]==0.5.4", "pillow"),
}


class Peer:
    """A peer's process, which stays up between cases so that its imports are paid once."""

    def __init__(self, name: str) -> None:
        self.name = name
        python = python_with(name.lower(), *REQUIREMENTS[name])
        command = [str(python), "-m", f"benchmarks.peers.with_{name.lower()}"]
        if name == "Reverb":  # its server listens on every interface, so it gets none but loopback
            command = ["unshare", "--map-root-user", "--net", *command]
        self._log = python.parents[1] / "log.txt"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._answer()

    def seconds(self, case: Case) -> float:
        assert self._process.stdin
        print(json.dumps(asdict(case)), file=self._process.stdin, flush=True)
        return float(self._answer())

    def close(self) -> None:
        self._process.communicate()

    def _answer(self) -> str:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return line
        raise SystemExit(f"{self.name} failed: see {self._log}")


def answer_cases(run: Callable[[Case, Path], float]) -> None:
    """The peer's side: `run` stores a case under a folder, checks it, and gives its seconds."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the peer's library prints is not an answer
    print("ready", file=answers)
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as folder:
            seconds = run(Case(**json.loads(line)), Path(folder))
        print(seconds, file=answers)
