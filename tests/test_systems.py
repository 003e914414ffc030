"""Other operating systems and file systems, as far as their differences can be played here."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

import collector
from collector.formats.folder.writer import FolderWriter
from tests.support import processes
from tests.support.trajectories import simple

MAIN = "from collector.cli.main import main; main()"
WINDOWS = """
import asyncio, os, signal, sys
sys.modules["fcntl"] = sys.modules["resource"] = None
del signal.SIGHUP, os.fork
"""
EVERY_NAME = """
import collector
for name in [*collector.__all__, "gym", "pettingzoo", "sb3", "torch"]:
    try:
        getattr(collector, name)
    except ImportError as error:
        print(name, error)
"""


def python(script, *args):
    command = [sys.executable, "-c", script, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_on_windows_every_name_that_cannot_work_says_to_use_wsl():
    done = python("import rerun" + WINDOWS + EVERY_NAME)  # it knows that this is Linux
    errors = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert errors.keys() >= {"Client", "read", "subscribe", "gym", "torch"}, done.stderr
    assert [name for name, error in errors.items() if "inside WSL" not in error] == []


@pytest.mark.parametrize("args", [["serve"], ["inspect", "."]])
def test_on_windows_a_command_gives_one_line_that_says_to_use_wsl(args):
    done = python(WINDOWS + MAIN, *args)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert "inside WSL" in done.stderr


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def write(folder):
    with FolderWriter(folder) as writer:
        writer.add(simple())


@pytest.fixture
def synced(monkeypatch):
    """As on macOS. Gives the inodes that got a plain `fsync`."""
    inodes, fsync = [], os.fsync
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(os, "fsync", lambda fd: (inodes.append(os.fstat(fd).st_ino), fsync(fd)))
    return inodes


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.ENOTTY, errno.EINVAL])
def test_a_file_system_without_a_full_sync_gets_a_plain_one(tmp_path, monkeypatch, synced, code):
    monkeypatch.setattr(fcntl, "fcntl", failing(code))
    write(tmp_path)
    (file,) = tmp_path.glob("*.arrow")
    assert file.stat().st_ino in synced
    assert len(list(collector.read(tmp_path))) == 1


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_a_full_sync_that_fails_is_not_hidden_by_a_plain_one(tmp_path, monkeypatch, synced, code):
    monkeypatch.setattr(fcntl, "fcntl", failing(code))
    with pytest.raises((OSError, collector.CollectorError), match=os.strerror(code)):
        write(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named_as_the_cause(tmp_path, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    with pytest.raises(collector.CollectorError, match=r"gives no locks .* use a local disk"):
        write(tmp_path)


MACOS_LIMITS = """
import resource
def set_limit(_, limits):
    if not 0 <= limits[0] <= 24_576:
        raise ValueError("current limit exceeds maximum limit")
    print("open files:", limits[0], flush=True)
resource.getrlimit, resource.setrlimit = lambda _: (256, resource.RLIM_INFINITY), set_limit
"""


def test_the_open_file_limit_rises_where_the_hard_limit_is_infinite(serve, monkeypatch):
    monkeypatch.setattr(processes, "COMMAND", [sys.executable, "-c", MACOS_LIMITS + MAIN])
    lines = serve("null").log.splitlines()
    limits = [int(line.split()[-1]) for line in lines if line.startswith("open files:")]
    assert max(limits, default=256) > 16_384
