"""A collector of an example's own. In real use, `collector serve` runs apart from its actors."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self


class LocalCollector:
    """Stores what it gets in `folder / "arrow"` and, if `live`, also sends it to `learner_url`.

    It needs no time to start: a client keeps what it records until the collector answers.
    """

    def __init__(self, folder: Path, *, live: bool = False) -> None:
        if folder.exists() and any(folder.iterdir()):
            sys.exit(f"{folder} holds an earlier run: delete it, or give another folder")
        folder.mkdir(parents=True, exist_ok=True)
        self._log = folder / "collector.log"
        self._sockets = TemporaryDirectory()
        self.arrow = folder / "arrow"
        self.url = f"ipc://{self._sockets.name}/actors"
        self.learner_url = f"ipc://{self._sockets.name}/learner"
        self._command = [sys.executable, "-m", "collector", "serve", "--http", "off"]
        self._command += ["--listen", self.url, "--spool", str(folder / "spool")]
        self._command += ["--sink", f"arrow:{self.arrow}"]
        if live:
            self._command += ["--sink", self.learner_url, "--drain-timeout", "5"]
        self._process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            return subprocess.Popen(self._command, stdout=log, stderr=log)

    def crash(self) -> None:
        """`kill -9`, then a new start on the same spool."""
        self._process.kill()
        self._process.wait()
        self._process = self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        """SIGTERM makes the collector deliver what it holds, and commit its files."""
        self._process.terminate()
        status = self._process.wait()
        self._sockets.cleanup()
        if status and error is None:
            sys.exit(f"the collector ended with status {status}: see {self._log}")
