"""Many short-lived clients against a collector that must not grow: `python -m tests.chaos.soak`.

Each client has its own actor id, and one in ten vanishes without a goodbye. The first third of the
run is warm-up; the peaks of the last third are held against those of the second. Needs Linux.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import collector
from tests.chaos.chaos import stored_parts
from tests.chaos.roles import steps
from tests.support.peers import RawSender
from tests.support.processes import Collector

_EPISODES = 3  # for each client
# How far a peak may rise and still count as level: by a share, or else by an amount.
_LEVEL = {
    "memory MiB": (0.03, 3),
    "open files": (0, 16),
    "spool KiB": (0.5, 1024),
    "writers": (0.5, 20),
    "links": (0.5, 20),
}


def visit(url, number):
    if number % 10 == 9:
        with RawSender(url) as sender:
            sender.hello()
            seqs = range(1, _EPISODES + 1)
            sender.data(0, *(sender.record(n, actor_id=f"vanishing-{number}") for n in seqs))
            sender.settled(_EPISODES)
        return
    with collector.Client(url, f"visitor-{number}", close_timeout=120) as client:
        for _ in range(_EPISODES):
            client.publish(steps(number, 0, 50, 8))


def measure(server):
    process, status = Path(f"/proc/{server.process.pid}"), server.status()
    pages = int((process / "statm").read_text().split()[1])
    return {
        "memory MiB": pages * os.sysconf("SC_PAGESIZE") / 2**20,
        "open files": len(os.listdir(process / "fd")),
        "spool KiB": sum(map(_size, server.spool.iterdir())) / 1024,
        "writers": status["spool"]["writers"],
        "links": status["links"],
    }


def _size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _drive(server, clients, seconds):
    """The samples, in order."""
    samples, visits, started = [], [], time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        for number in range(clients):
            time.sleep(max(0, started + seconds * number / clients - time.monotonic()))
            visits.append(pool.submit(visit, server.url, number))
            if number % max(1, clients // 150) == 0:
                visits.pop().result()
                samples.append(measure(server))
    for each in visits:
        each.result()
    return samples


def soak(folder, clients, seconds):
    """Prints a report, and returns what is wrong."""
    server = Collector(folder, f"arrow:{folder / 'arrow'}", args=["--forget-after", "20s"])
    try:
        started = time.monotonic()
        samples = _drive(server.start(), clients, seconds)
        assert server.stop() == 0, server.log
    finally:
        server.kill()
    stored = sum(1 for _ in stored_parts(folder / "arrow"))
    print(f"{clients} clients in {time.monotonic() - started:.0f} s; {stored} episodes stored")
    problems = [] if stored == clients * _EPISODES else [f"{clients * _EPISODES} were sent"]
    print(f"{'peak in each third':20}{'first':>10}{'second':>10}{'last':>10}")
    size = len(samples)
    thirds = [samples[size * n // 3 : size * (n + 1) // 3] for n in range(3)]
    for name, (share, amount) in _LEVEL.items():
        peaks = [max(sample[name] for sample in third) for third in thirds]
        print(f"{name:20}", *(f"{peak:10.1f}" for peak in peaks), sep="")
        if peaks[2] - peaks[1] > max(share * peaks[1], amount):
            problems.append(f"{name} keeps growing")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=900)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        problems = soak(Path(folder), options.clients, options.seconds)
    if problems:
        sys.exit("\n".join([*problems, "FAILED"]))
    print("passed")


if __name__ == "__main__":
    main()
