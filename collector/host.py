"""What the service takes from the machine: a disk, a calendar clock, randomness and threads.

Durations come from the running event loop's clock. With a fake `Host` and a loop on virtual time,
the whole service runs deterministically from one seed.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random, SystemRandom
from typing import Any, Protocol, TypeVar, TypeVarTuple

import numpy as np

from collector.storage.filesystem import LOCAL, FileSystem

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Worker(Protocol):
    """Runs blocking calls off the event loop, one at a time and in the order given."""

    def run(self, function: Callable[[*Ts], T], *arguments: *Ts) -> "asyncio.Future[T]":
        """Cancelling the future stops the wait, not the call."""

    def close(self) -> None:
        """End once the calls already given have run."""


class ThreadWorker:
    """A daemon thread of its own: a hung disk holds up neither other workers nor the exit."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=f"collector-{name}", daemon=True).start()

    def run(self, function: Callable[[*Ts], T], *arguments: *Ts) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((future, function, arguments))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            self._call(*call)
            del call  # an idle thread must not keep its last payloads alive

    @staticmethod
    def _call(future: "asyncio.Future[Any]", function: Callable[..., Any], arguments: Any) -> None:
        try:
            settle, outcome = future.set_result, function(*arguments)
        except Exception as error:
            settle, outcome = future.set_exception, error
        with suppress(RuntimeError):  # the loop has closed
            future.get_loop().call_soon_threadsafe(lambda: future.done() or settle(outcome))


def keep_freed_memory() -> None:
    """Have malloc reuse large blocks, where it would hand each back and fault it in again.

    glibc raises its thresholds to the largest block freed so far, up to 32 MiB, so freeing one
    that was never touched is enough. Page faults are otherwise up to half of the work.
    """
    np.empty(31 << 20, np.uint8)


@dataclass(frozen=True)
class Host:
    fs: FileSystem = LOCAL
    now: Callable[[], float] = time.time  # seconds since the Unix epoch; it may jump
    random: Random = field(default_factory=SystemRandom)
    worker: Callable[[str], Worker] = ThreadWorker
