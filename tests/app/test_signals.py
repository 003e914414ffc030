import json
import subprocess
import sys

import pytest

from tests.support.processes import free_port, free_url

SIGNAL_WHILE_STARTING = """
import os, signal
from collector.app import server
def signal_first(real):
    return lambda *arguments, **keywords: (
        os.kill(os.getpid(), signal.SIGTERM), real(*arguments, **keywords)
    )[1]
server.{step} = signal_first(server.{step})
"""
STUCK_DRAIN = """
import threading
server._WATCHDOG_SECONDS = 0.1
server.Collector._drain = lambda _: threading.Event().wait()
"""


def serve_with(script, folder, *flags):
    script += "from collector.cli.main import main; main()"
    where = ["--listen", free_url(), "--http", f"127.0.0.1:{free_port()}", "--sink", "null"]
    command = [sys.executable, "-c", script, "serve", "--json", *where, *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("step", ["make_listeners", "HttpServer.serve"])
def test_a_signal_during_start_up_ends_in_a_drain(tmp_path, step):
    done = serve_with(SIGNAL_WHILE_STARTING.format(step=step), tmp_path)
    assert (done.returncode, "draining" in done.stderr) == (0, True), done.stderr
    assert json.loads(done.stdout)["left_in_spool"] == 0


def test_the_watchdog_ends_a_drain_that_hangs(tmp_path):
    script = SIGNAL_WHILE_STARTING.format(step="make_listeners") + STUCK_DRAIN
    done = serve_with(script, tmp_path, "--drain-timeout", "0")
    assert (done.returncode, "the drain is stuck" in done.stderr) == (3, True), done.stderr
