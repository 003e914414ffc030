"""Runs the product for the writers, and keeps what it leaves."""

import shutil
from contextlib import contextmanager

from collector.stages.state import StageDatabase
from tests.support.processes import Collector, run

OWES_RECORDS = 3  # the exit status of a collector that stops with a backlog


@contextmanager
def serving(scratch, *sinks):
    """A collector that does not wait long for an absent learner when it is stopped."""
    server = Collector(scratch, *sinks, args=["--drain-timeout", "5"])
    try:
        yield server.start()
    finally:
        server.kill()


def keep_spool(server, to):
    shutil.copytree(server.spool, to, ignore=shutil.ignore_patterns(".reserve"))


def run_in(folder, *commands):
    for command in commands:
        result = run(*command.split(), cwd=folder)
        assert result.returncode == 0, result.stderr


def hide_source(output):
    """A stage's state has the absolute path of its source. This is as if it had run elsewhere."""
    with StageDatabase(output) as db:
        db.execute("UPDATE files SET source = ?", (ascii("/data/arrow"),))
        db.commit()
        db.execute("VACUUM")
