"""Starting one of our own modules as a child process."""

import os
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path


def start_module(name: str, connection: Connection) -> "subprocess.Popen[bytes]":
    """Not by `multiprocessing`, which would run the program's main module again, or fork it.

    The child has `connection` as its standard input.
    """
    # It imports what this process does, even if the program has changed its path or its directory.
    paths = [*filter(None, sys.path), Path(__file__).parents[1]]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", name],
        stdin=connection.fileno(),
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        start_new_session=True,  # so that nothing sent to the program's group reaches it
    )
