"""Writes this release's fixtures, once: `python -m tests.compatibility.write`.

It runs real collectors, nats-server and MinIO. Each module here fills one folder, and returns what
the tests are to find in it. That goes into `expected.json`, so a writer may change from release to
release. It must come from the writer's own inputs, and never from reading the fixtures.

Afterwards run the tests in `tests/compatibility`, and pin the new digest in `test_fixtures.py`.
"""

import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import collector
from tests.compatibility.fixtures import EXPECTED, RELEASES, files_in
from tests.compatibility.write import (
    basic,
    bucket,
    compacting,
    messages,
    minari,
    recording,
    stages,
    training,
)

WRITERS = {
    "bucket": bucket,
    "compacting": compacting,
    "messages": messages,
    "minari": minari,
    "recording": recording,
    "stages": stages,
    "training": training,
}


def write(out, scratch):
    basic.write(out, scratch / "basic")
    expected = {}
    for name, writer in WRITERS.items():
        (out / name).mkdir()
        expected[name] = writer.write(out / name, scratch / name)
    (out / EXPECTED).write_text(json.dumps(expected, indent=1) + "\n")


def check_nothing_is_local(out, scratch):
    for path in files_in(out):
        for local in (f"{scratch}/", f"{Path.cwd()}/", f"{Path.home()}/", socket.gethostname()):
            assert os.fsencode(local) not in path.read_bytes(), f"{path} names {local}"


def main():
    if (release := RELEASES / collector.__version__).exists():
        sys.exit(f"{release} exists, and a release's fixtures never change")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        write(scratch / "out", scratch)
        check_nothing_is_local(scratch / "out", scratch)
        shutil.copytree(scratch / "out", release)


if __name__ == "__main__":
    main()
