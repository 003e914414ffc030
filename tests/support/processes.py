"""Real `collector` processes on loopback."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

COMMAND = [sys.executable, "-m", "collector"]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_PORT_COUNTER = Path(tempfile.gettempdir(), f"collector-test-ports-{os.getuid()}")


def _next_port():
    """All of a user's test processes count in one file, so that no two are given the same port.

    A probe cannot see a port that another test was given and has not bound yet, or whose
    collector is killed for the moment.
    """
    with open(os.open(_PORT_COUNTER, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as counter:
        fcntl.lockf(counter, fcntl.LOCK_EX)
        count = int.from_bytes(counter.read(8)) + 1
        os.pwrite(counter.fileno(), count.to_bytes(8), 0)
    return 10_000 + count % 22_000


def free_port():
    """Below the ephemeral range, so that no outgoing connection takes it before its user binds."""
    while True:
        port = _next_port()
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def free_url():
    return f"tcp://127.0.0.1:{free_port()}"


def wait_for(condition, timeout=60):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


def run(*args, **options):
    """Run `collector ARGS` to its end."""
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


class Collector:
    """`collector serve`, which can be killed and started again on the same spool and ports."""

    def __init__(self, folder, *sinks, url=None, args=(), env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.spool = self.folder / "spool"
        self.sinks = list(sinks)
        self.url = url or free_url()
        self.http = f"127.0.0.1:{free_port()}"
        self.args = list(args)
        self.env = env or {}
        self.process = None

    def start(self, wait=True):
        command = [*COMMAND, "serve", "--listen", self.url, "--spool", self.spool]
        command += ["--http", self.http, *self.args]
        for sink in self.sinks:
            command += ["--sink", sink]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                stdout=log,
                stderr=log,
                env=os.environ | self.env,
            )
        if wait:
            wait_for(self._ready)
        return self

    def _ready(self):
        assert self.process.poll() is None, self.log
        try:
            return self.get("/readyz")[0] == 200
        except OSError:
            return False

    def get(self, route):
        """The status code and the body."""
        try:
            with _direct.open(f"http://{self.http}{route}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def status(self):
        return json.loads(self.get("/status")[1])

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def stop(self):
        """SIGTERM; returns the exit status after the drain."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(90)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
