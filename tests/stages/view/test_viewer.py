import re
import subprocess
import sys
from contextlib import nullcontext

import pytest
import rerun as rr
from rerun.chunk import RrdReader

from collector import RerunLogger
from collector.stages.view.viewer import viewer_url
from tests.support.processes import free_port, wait_for
from tests.support.recordings import rows, scalars, stuck_viewer, viewer

# Far more than Rerun's own queues take before they block. It leaves closing to the exit.
FLOOD = """
import sys, numpy as np, collector
logger = collector.RerunLogger(save=sys.argv[1], connect=sys.argv[2], viewer_timeout=0.2)
noise = np.random.default_rng(0).integers(0, 256, (1024, 1024), np.uint8)
for step in range(300):
    logger.log_image("noise", noise, step=step)
    logger.log_scalar("step", step, step=step)
"""


@pytest.mark.parametrize("kind", ["stuck", "absent"])
def test_a_viewer_that_takes_nothing_holds_up_neither_the_file_nor_the_exit(tmp_path, kind):
    file = tmp_path / "run.rrd"
    with stuck_viewer() if kind == "stuck" else nullcontext(f"127.0.0.1:{free_port()}") as address:
        command = [sys.executable, "-c", FLOOD, file, address]
        # The pipes close only when the child that holds the connection has gone too.
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    missed = re.search(r"is absent or too slow, and missed ([\d.]+) MiB", done.stderr)
    # The connection to a stuck viewer may take the first piece, which has at most nine images.
    assert (290 if kind == "stuck" else 300) <= float(missed[1]) < 310
    counts = dict.fromkeys(["/images/noise", "/metrics/step"], 0)
    for chunk in RrdReader(file).store().stream():  # `store` needs the footer
        if chunk.entity_path in counts:
            counts[chunk.entity_path] += chunk.num_rows
    assert list(counts.values()) == [300, 300]
    file.unlink()


def test_the_file_and_the_viewer_get_the_same(tmp_path):
    port = free_port()
    with viewer(port, tmp_path / "seen.rrd") as seen:
        options = {"connect": f"127.0.0.1:{port}", "viewer_timeout": 60}
        with RerunLogger(job_name="job", save=tmp_path / "run.rrd", **options) as logger:
            logger.log_scalar("loss", 0.5, step=2)
            logger.stream.log("world", rr.Points2D([[1, 2]]))
        assert logger.dropped_bytes == 0
        saved = rows(tmp_path / "run.rrd")
        assert saved.keys() >= {"/job_name", "/metrics/loss", "/world"}
        wait_for(lambda: seen() == saved)


def test_a_viewer_may_come_late_and_come_again(tmp_path):
    port = free_port()
    with RerunLogger(connect=f"http://127.0.0.1:{port}", viewer_timeout=0) as logger:
        logger.log("early", 1)
        with viewer(port, tmp_path / "first.rrd") as seen:
            assert scalars(wait_for(lambda: seen().get("/metrics/early"))) == [(0, 1)]
        with viewer(port, tmp_path / "second.rrd") as seen:
            wait_for(lambda: logger.log("late", 2) or "/metrics/late" in seen())


def test_a_stuck_viewer_is_warned_of_though_its_connection_took_everything(caplog):
    with stuck_viewer() as address, RerunLogger(connect=address) as logger:
        logger.log("loss", 1)
    assert "is absent or too slow" in caplog.text


@pytest.mark.parametrize("leaves_first", [False, True])
def test_a_viewer_that_got_everything_is_not_warned_of(tmp_path, caplog, leaves_first):
    port = free_port()
    with viewer(port, tmp_path / "seen.rrd") as seen:
        logger = RerunLogger(connect=f"127.0.0.1:{port}", viewer_timeout=60)
        logger.log("loss", 1)
        logger.flush()
        wait_for(lambda: "/metrics/loss" in seen())
        if not leaves_first:
            logger.close()
    logger.close()
    assert "missed" not in caplog.text


def test_the_connection_ends_with_a_killed_program():
    program = (
        "import os, sys, collector\n"
        "logger = collector.RerunLogger(connect=sys.argv[1], viewer_timeout=0)\n"
        "logger.flush()\n"
        "os.kill(os.getpid(), 9)\n"
    )
    with stuck_viewer() as address:
        command = [sys.executable, "-c", program, address]
        # Its child shares the pipes, so this returns once both have ended.
        done = subprocess.run(command, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (-9, b"")


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("localhost:9876", "rerun+http://localhost:9876/relay"),
        ("[::1]:9876", "rerun+http://[::1]:9876/relay"),
        ("https://localhost:1/", "rerun+https://localhost:1/relay"),
        ("rerun+http://127.0.0.1:1/proxy", "rerun+http://127.0.0.1:1/proxy"),
    ],
)
def test_a_viewer_is_an_address_or_a_url(address, url):
    assert viewer_url(address) == url
