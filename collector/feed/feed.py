"""`subscribe`: live trajectories for a learner, over ZMQ or NATS."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

import anyio
import anyio.lowlevel

from collector.display import quoted
from collector.errors import BadMessage, UsageError
from collector.feed.inbox import FeedStats, Inbox, PartKey, PartName
from collector.trajectory import Trajectory
from collector.transport import background
from collector.transport.address import Address, default_url
from collector.transport.base import Inlet
from collector.transport.foreground import CallerWakeup
from collector.wire.codec import decode

# Far longer than an inlet takes to close. It runs out only if the I/O thread is held up, as by a
# lock of the very code that a signal handler has interrupted.
_CLOSE_SECONDS = 15.0

log = logging.getLogger(__name__)


def subscribe(
    url: str | None = None,
    *,
    name: str = "default",
    worker: int = 0,
    workers: int = 1,
    max_lag: int | None = None,
) -> "Feed":
    """Get trajectories as they come, part by part. What is not acked comes again after a restart.

        with collector.subscribe("tcp://127.0.0.1:7777") as feed:
            for trajectory in feed:
                learn(trajectory)
                feed.ack(trajectory)

    On `tcp://` and `ipc://` the feed listens, and collectors name it as their sink. On `nats://`
    each `name` gets everything, and its `workers` divide that; `worker` says which one this is.
    With `max_lag`, a trajectory more than that many versions behind `feed.policy_version` is
    acked, counted and not given. Inside `async with`, `get` and `close` are awaited.
    """
    if max_lag is not None and max_lag < 0:
        raise UsageError(f"max_lag must be 0 or more, not {max_lag}")
    if not 0 <= worker < workers:
        raise UsageError(f"worker must be from 0 to workers - 1, not {worker} of {workers}")
    address = Address.parse(default_url() if url is None else url)
    if address.scheme == "nats":
        from collector.feed.nats import NatsInlet

        return Feed(NatsInlet(address, name, worker, workers), max_lag)
    if workers != 1:
        raise UsageError(f"{address}: only a NATS feed can be divided among workers")
    from collector.feed.zmq import ZmqInlet
    from collector.transport.zmq import ZmqListener

    return Feed(ZmqInlet(ZmqListener(address)), max_lag)


class Feed:
    """Gives a learner live parts, and tells their sender which of them the learner has acked.

    A part that is not acked comes again after a restart. You can take any number of parts before
    you ack them. It is safe from several threads, and `async with` gives an `AsyncFeed`.
    """

    def __init__(
        self, inlet: Inlet, max_lag: int | None, *, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        """`loop` is the caller's running loop, if that is to do the I/O in place of our thread.

        Such a feed is read through `AsyncFeed`, and nothing closes it at exit.
        """
        #: The learner's version, for `max_lag`. While it is None, the highest seen stands in.
        self.policy_version: int | None = None
        self._highest_version: int | None = None
        self._max_lag = max_lag
        self._inlet = inlet
        self._loop = loop or background.loop()
        self._inbox = Inbox(inlet, self._loop)
        self._pid = os.getpid()
        self._closing: asyncio.Task[None] | None = None
        self._cancel_exit: Callable[[], None] = lambda: None
        if loop:
            inlet.open(self._inbox.deliver)
        else:
            background.call(partial(inlet.open, self._inbox.deliver))
            self._cancel_exit = background.at_exit(self.close)

    @property
    def problem(self) -> str | None:
        """Why nothing can arrive now, or None if the feed is connected, however idle."""
        return "the feed is closed" if self._inbox.closed else self._inlet.problem

    @property
    def connected(self) -> bool:
        return self.problem is None

    @property
    def stats(self) -> FeedStats:
        return replace(self._inbox.stats)

    def get(self, timeout: float | None = None) -> Trajectory | None:
        """The next part; None after `timeout` seconds, or once the feed is closed."""
        if trajectory := self._next():
            return trajectory
        deadline = None if timeout is None else time.monotonic() + timeout
        # Not an Event, whose lock a signal handler could find taken by the code it interrupted.
        woken: SimpleQueue[None] = SimpleQueue()
        waker = partial(woken.put, None)
        try:
            while not (trajectory := self._next(waker)) and not self._inbox.closed:
                seconds = None if deadline is None else max(0.0, deadline - time.monotonic())
                if seconds != 0 and self._on_own_loop():
                    raise UsageError("a feed cannot block the loop that does its I/O: await it")
                woken.get(timeout=seconds)
        except Empty:
            return None
        finally:
            self._inbox.forget_waker(waker)
        return trajectory

    def ack(self, trajectory: Trajectory | PartName | PartKey) -> None:
        """Say that a part need not come again. Any order will do.

        An `(id, part)` stands for every part with that id and number that `get` has given.
        """
        if self._inbox.closed:
            raise UsageError("the feed is closed: what was not acked will come again")
        if isinstance(part := trajectory, Trajectory):
            part = (part.id, part.part, part.first_step, part.length, part.last)
        count = self._inbox.ack(part)
        self._inbox.stats.acked += count

    def close(self) -> None:
        """Send the acks given so far, and stop. Safe in a signal handler and in a finalizer."""
        if self._pid != os.getpid():
            return
        ended: SimpleQueue[asyncio.Task[None]] = SimpleQueue()
        self._start_closing(ended.put)
        if self._on_own_loop():  # which can finish the job only after this call returns
            return
        try:
            ended.get(timeout=_CLOSE_SECONDS).result()
        except Empty:
            log.warning("the feed is slow to close: the parts that were acked last may come again")

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self.get, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncIterator[Trajectory]:
        return aiter(AsyncFeed(self))

    async def __aenter__(self) -> "AsyncFeed":
        return AsyncFeed(self)

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):  # a block that is cancelled still sends its acks
            await AsyncFeed(self).close()

    def _on_own_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def _start_closing(self, on_end: Callable[[asyncio.Task[None]], None]) -> None:
        """Takes no lock and never waits. However often it is called, the inlet closes once."""

        def start() -> None:
            self._closing = self._closing or self._loop.create_task(self._close_inlet())
            self._closing.add_done_callback(on_end)

        self._inbox.close()
        self._loop.call_soon_threadsafe(start)

    async def _close_inlet(self) -> None:
        try:
            self._inbox.report()
            await self._inlet.close()
        finally:
            self._cancel_exit()  # not sooner: an exit must wait for a close that is under way

    def _next(self, waker: Callable[[], None] | None = None) -> Trajectory | None:
        inbox = self._inbox
        if waker and self._pid != os.getpid():
            raise UsageError("a feed does not survive a fork: subscribe in the process that reads")
        while taken := inbox.take(waker):
            key, record, place = taken
            if record.is_mark:
                inbox.ack(key)
                continue
            if self._max_lag is not None and self._is_stale(record.value("policy_version", place)):
                inbox.ack(key)
                inbox.stats.stale += 1
                continue
            try:
                trajectory = decode(record, place)
            except BadMessage as error:
                log.warning("refused trajectory %s: %s", quoted(key[0]), error)
                inbox.refuse(key, str(error))
                continue
            inbox.stats.received += 1
            return trajectory
        return None

    def _is_stale(self, version: int | None) -> bool:
        if version is None or self._max_lag is None:
            return False
        if self._highest_version is None or version > self._highest_version:
            self._highest_version = version
        current = self._highest_version if self.policy_version is None else self.policy_version
        return current - version > self._max_lag


class _Done:
    """The result of a call that never waits, for callers who await it all the same."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


class AsyncFeed:
    """`Feed`, for asyncio and trio."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    @property
    def problem(self) -> str | None:
        return self._feed.problem

    @property
    def connected(self) -> bool:
        return self._feed.connected

    @property
    def stats(self) -> FeedStats:
        return self._feed.stats

    @property
    def policy_version(self) -> int | None:
        return self._feed.policy_version

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        self._feed.policy_version = version

    async def get(self, timeout: float | None = None) -> Trajectory | None:
        """Cancelling it loses nothing."""
        await anyio.lowlevel.checkpoint()  # a full feed must not starve the caller's other tasks
        feed = self._feed
        if trajectory := feed._next():
            return trajectory
        with anyio.move_on_after(timeout):
            while not (trajectory or feed._inbox.closed):
                trajectory = await self._next_or_wait()
        return trajectory

    async def _next_or_wait(self) -> Trajectory | None:
        feed, woken = self._feed, CallerWakeup()
        try:
            if not (trajectory := feed._next(woken.set)) and not feed._inbox.closed:
                await woken.wait()
            return trajectory
        finally:
            feed._inbox.forget_waker(woken.set)

    def ack(self, trajectory: Trajectory | PartName | PartKey) -> Awaitable[None]:
        """Takes effect at once, whether or not it is awaited."""
        self._feed.ack(trajectory)
        return _Done()

    async def close(self) -> None:
        """Cancelling it stops the wait, not the closing."""
        if self._feed._pid == os.getpid():
            ended = CallerWakeup()
            self._feed._start_closing(ended.set)
            await ended.wait()
            if self._feed._closing:
                self._feed._closing.result()

    async def __aiter__(self) -> AsyncIterator[Trajectory]:
        while trajectory := await self.get():
            yield trajectory
