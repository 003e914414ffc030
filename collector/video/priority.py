"""Undoes what SVT-AV1 does to the scheduling of threads.

Where it may, as under root, opening it gives the calling thread and its own threads the highest
real-time priority. Processes inherit that. One busy thread then starves the whole machine.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def keeping_priority() -> Iterator[None]:
    """Afterwards this thread, and the real-time threads that began meanwhile, have its old one."""
    if sys.platform != "linux":
        yield
        return
    before, policy, priority = _threads(), os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        for thread in (0, *_threads() - before):
            with suppress(ProcessLookupError):  # it has ended
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread, policy, priority)


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))
