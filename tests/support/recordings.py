"""Reading `.rrd` files back, and Rerun's own server in place of a viewer."""

import socket
import subprocess
import warnings
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import rerun_cli
from rerun.chunk import RrdReader

from tests.support.processes import wait_for


def rows(path, store=None):
    """Entity path -> its rows in the order logged, each a dict of timelines and components."""
    found = defaultdict(list)
    for chunk in RrdReader(path).stream(store=store):
        batch = chunk.to_record_batch()
        names = [name for name in batch.schema.names if name != "log_time"]
        found[chunk.entity_path] += batch.select(names).to_pylist()
    order = "rerun.controls.RowId"
    return {entity: sorted(rs, key=lambda row: row[order]) for entity, rs in found.items()}


def scalars(entity, timeline="epoch"):
    return [(row[timeline], *row["Scalars:scalars"]) for row in entity]


def texts(entity, timeline="epoch"):
    return [(row[timeline], *row["TextLog:text"]) for row in entity]


def pixels(row, dtype=np.uint8):
    shape = row["Image:format"][0]["height"], row["Image:format"][0]["width"], -1
    return np.frombuffer(bytes(row["Image:buffer"][0]), dtype).reshape(shape)


def tensor(row):
    return np.reshape(row["Tensor:data"][0]["buffer"], row["Tensor:data"][0]["shape"])


@contextmanager
def viewer(port, path):
    """What a viewer would get is written to `path`. Yields a function that reads it so far."""

    def received():
        with warnings.catch_warnings(action="ignore"):  # the file has no footer yet
            try:
                return rows(path)
            except (RuntimeError, ValueError, OSError):  # nor, perhaps, a whole message
                return {}

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    program = Path(rerun_cli.__file__).with_name("rerun")
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(listening)
            yield received
        finally:
            process.kill()


@contextmanager
def stuck_viewer():
    """The address of a listener that never reads."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
