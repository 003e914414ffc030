"""What tasks share: waking one, the pause between its tries, and running and stopping jobs.

`Wakeup`, `Backoff` and `raising_first_error` are plain asyncio, and safe in the simulated core.
`run_until_first_ends` and `BackgroundTask` are not: anyio cancels tasks in no fixed order. They are
for code that calls a library that can swallow a cancellation, which anyio repeats until it works.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from random import Random
from typing import TypeAlias

from anyio import CancelScope, create_task_group
from anyio._core._eventloop import get_async_backend
from anyio.lowlevel import checkpoint_if_cancelled

log = logging.getLogger("collector.tasks")

Job: TypeAlias = Callable[[], Awaitable[object]]


class Wakeup:
    """Wakes the one task that waits on it. A `set` with no waiter is kept for the next `wait`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        self._event.set()

    async def wait(self, timeout: float | None = None) -> bool:
        """Returns True when set, or False after `timeout` seconds."""
        if timeout is None or self._is_set:
            await self._event.wait()
        else:
            timer = asyncio.get_running_loop().call_later(timeout, self._event.set)
            try:
                await self._event.wait()
            finally:
                timer.cancel()
        was_set, self._is_set = self._is_set, False
        self._event.clear()
        return was_set


class Backoff:
    """The pause after each failure in a row: `first` seconds, doubling up to `longest`.

    Each pause is shortened by up to half at random, so that many who failed together spread out.
    """

    def __init__(self, first: float, longest: float, random: Random) -> None:
        self.failures = 0  # since the last `reset`
        self._first, self._longest, self._random = first, longest, random

    def next_pause(self) -> float:
        self.failures += 1
        full = min(self._first * 2.0 ** min(self.failures - 1, 32), self._longest)
        return full * self._random.uniform(0.5, 1.0)

    def reset(self) -> None:
        self.failures = 0


def first_error(error: BaseException) -> BaseException:
    """The failure that ended a task group. The others in the group only followed from it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


@contextmanager
def raising_first_error() -> Iterator[None]:
    """Around a task group, so that callers can catch its failure by its own type."""
    try:
        yield
    except BaseExceptionGroup as group:
        error = first_error(group)
        raise error from error.__cause__


class UnexpectedCancellation(RuntimeError):
    """A job ended as cancelled though nobody stopped it: something that it awaited was."""


def load_anyio_backend() -> None:
    """Import now what anyio would import on first use. It has no public call for that.

    First use may be a client's last flush, for which a signal handler waits while the main thread
    holds the import lock.
    """
    get_async_backend("asyncio")


async def run_until_first_ends(*jobs: Job) -> None:
    """Run the jobs together. When one ends, cancel the others, and return or raise as it did.

    No job outlives the call, and it raises `CancelledError` only if its caller was cancelled.
    """
    # The group's own scope is left alone. Cancelling it would cancel the caller too, and an asyncio
    # cancellation that arrived in the same turn of the loop would be taken for ours, and lost.
    scopes = [CancelScope() for _ in jobs]
    outcomes: list[Exception | None] = []

    async def run(job: Job, scope: CancelScope) -> None:
        outcome: Exception | None = None
        try:
            with scope:
                await job()
        except asyncio.CancelledError:
            if group.cancel_scope.cancel_called:
                raise
            outcome = UnexpectedCancellation("an operation was cancelled unexpectedly")
        except Exception as error:
            outcome = error
            if outcomes:
                log.debug("a job failed while it was being stopped", exc_info=True)
        outcomes.append(outcome)
        for each in scopes:
            each.cancel()

    with raising_first_error():
        async with create_task_group() as group:
            for job, scope in zip(jobs, scopes, strict=True):
                group.start_soon(run, job, scope)
    await checkpoint_if_cancelled()
    if outcomes and outcomes[0] is not None:
        raise outcomes[0]


class BackgroundTask:
    """Runs a job for an object that is opened by a plain call, and so cannot hold a task group.

    The object must await `stop`. The job then goes on until `finish` returns, but for at most
    `grace` seconds, and is cancelled.
    """

    def __init__(self, job: Job, finish: Job, grace: float) -> None:
        self._finish, self._grace = finish, grace
        self._stopping = asyncio.Event()
        # In a context of its own: the caller's may tell anyio that it runs on trio.
        self._task = asyncio.create_task(
            run_until_first_ends(job, self._until_stopped), context=Context()
        )

    async def stop(self) -> None:
        """Returns when the job has ended. Raises its error, if it failed."""
        self._stopping.set()
        if not self._task.cancelled():
            await self._task

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        await run_until_first_ends(self._finish, partial(asyncio.sleep, self._grace))
