"""Whoever waits for a port in the ephemeral range may be given that very port to connect from."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import run

ISOLATED = ["unshare", "--map-root-user", "--net"]


def connect_to_itself(*arguments):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("this system gives no network namespace")
    ours = os.readlink("/proc/self/ns/net")
    result = subprocess.run(
        [*ISOLATED, sys.executable, "-m", "tests.transport.self_connection", ours, *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=180,
        check=False,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("who", ["tcp", "nats", "status"])
def test_a_connection_to_itself_leaves_the_port_free(who):
    connect_to_itself(who)


def test_so_does_one_with_keys(tmp_path):
    for name in ("actor", "server"):
        assert run("keygen", name, cwd=tmp_path).returncode == 0
    connect_to_itself(
        "tcp",
        f"?key={tmp_path}/actor.key&server-key={tmp_path}/server.pub",
        f"?key={tmp_path}/server.key&allow={tmp_path}/actor.pub",
    )
