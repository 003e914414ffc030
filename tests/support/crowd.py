"""Many actors that each send one large part at the same moment."""

import subprocess
import sys

from collector.limits import MIB
from tests.support.processes import wait_for

_ACTORS = """
import os, sys, numpy as np, collector
url, count, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
noise = np.frombuffer(os.urandom(size), np.uint8)[None]
clients = [collector.Client(url, f"actor-{n}", compression="none") for n in range(count)]
for client in clients:
    client.publish({"x": noise})
print(flush=True)
for client in clients:
    client.close(250)
"""


def peak_mib_under_crowd(served, count):
    """The collector's peak memory. It starts again once every actor is ready to send 15 MiB."""
    served.kill()
    command = [sys.executable, "-c", _ACTORS, served.url, str(count), str(15 * MIB)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as actors:
        actors.stdout.readline()
        served.start()
    assert actors.returncode == 0
    assert served.status()["acknowledged"]["parts"] == count
    wait_for(lambda: not served.status()["spool"]["pending"])
    with open(f"/proc/{served.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
