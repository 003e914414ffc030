"""Reverb at its fastest: `client.writer`, into the RAM of a server in another process."""

import fcntl
import multiprocessing
import socket
import struct
import time
from pathlib import Path

import reverb

from benchmarks.peers import answer_cases
from benchmarks.workloads import Case, inputs

_PORT, _TABLE = 8000, "episodes"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def serve() -> None:
    table = reverb.Table(
        _TABLE,
        sampler=reverb.selectors.Uniform(),
        remover=reverb.selectors.Fifo(),
        max_size=10**7,
        rate_limiter=reverb.rate_limiters.MinSize(1),
    )
    reverb.Server([table], port=_PORT).wait()


def run(case: Case, _: Path) -> float:
    episodes, client = inputs(case), reverb.Client(f"localhost:{_PORT}")
    span = len(episodes[0]) if case.by_step else 1
    chunk = 1 if not case.by_step else 32 if case.workload == "small" else 8
    started = time.perf_counter()
    with client.writer(span, chunk_length=chunk, max_in_flight_items=25) as writer:
        for episode in episodes:
            for step in episode if case.by_step else (episode,):
                writer.append(step)
            writer.create_item(_TABLE, span, 1.0)
        writer.flush()
        seconds = time.perf_counter() - started
    assert client.server_info()[_TABLE].current_size == case.episodes
    client.reset(_TABLE)
    return seconds


if __name__ == "__main__":
    with socket.socket() as probe:  # a new network namespace has its loopback down
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    server = multiprocessing.get_context("spawn").Process(target=serve, daemon=True)
    server.start()
    reverb.Client(f"localhost:{_PORT}").server_info(timeout=300)
    answer_cases(run)
    server.kill()
