"""`subscribe`: live trajectories for a learner, over ZMQ or NATS."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from collector.errors import BadMessage, UsageError
from collector.sources.inbox import FeedStats, Inbox, PartKey
from collector.text import quoted
from collector.trajectory import Trajectory
from collector.transport import background
from collector.transport.address import Address, default_url
from collector.transport.base import Inlet
from collector.wire.codec import decode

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
        from collector.sources.nats import NatsInlet

        return Feed(NatsInlet(address, name, worker, workers), max_lag)
    if workers != 1:
        raise UsageError(f"{address}: only a NATS feed can be divided among workers")
    from collector.sources.zmq import ZmqInlet
    from collector.transport.zmq import ZmqListener

    return Feed(ZmqInlet(ZmqListener(address)), max_lag)


class Feed:
    """A blocking feed, safe from several threads. `async with` gives its asynchronous twin."""

    def __init__(self, inlet: Inlet, max_lag: int | None) -> None:
        #: The learner's version, for `max_lag`. While it is None, the highest seen stands in.
        self.policy_version: int | None = None
        self._highest_version: int | None = None
        self._max_lag = max_lag
        self._inlet = inlet
        self._inbox = Inbox(inlet, background.loop())
        self._pid = os.getpid()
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
        woken = threading.Event()
        try:
            while not (trajectory := self._next(woken.set)) and not self._inbox.closed:
                if not woken.wait(None if deadline is None else deadline - time.monotonic()):
                    break
                woken.clear()
        finally:
            self._inbox.forget_waker(woken.set)
        return trajectory

    def ack(self, trajectory: Trajectory | PartKey) -> None:
        """Say that a part, or an `(id, part)`, need not come again. Any order will do."""
        if self._inbox.closed:
            raise UsageError("the feed is closed: what was not acked will come again")
        key = (trajectory.id, trajectory.part) if isinstance(trajectory, Trajectory) else trajectory
        if self._inbox.ack(key):
            self._inbox.stats.acked += 1

    def close(self) -> None:
        """Send the acks given so far, and stop."""
        if self._pid == os.getpid():
            background.submit(self._close()).result()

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
        await AsyncFeed(self).close()

    async def _close(self) -> None:
        if not self._inbox.closed:
            self._cancel_exit()
            self._inbox.close()
            self._inbox.report()
            await self._inlet.close()

    def _next(self, waker: Callable[[], None] | None = None) -> Trajectory | None:
        inbox = self._inbox
        if waker and self._pid != os.getpid():
            raise UsageError("a feed does not survive a fork: subscribe in the process that reads")
        while taken := inbox.take(waker):
            key, record = taken
            if self._max_lag is not None and self._is_stale(record.header.get("policy_version")):
                inbox.ack(key)
                inbox.stats.stale += 1
                continue
            try:
                trajectory = decode(record)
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
    """`Feed`, for asyncio."""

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
        await asyncio.sleep(0)  # a full feed must not starve the caller's other tasks
        feed, loop, woken = self._feed, asyncio.get_running_loop(), asyncio.Event()

        def waker() -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(woken.set)

        try:
            async with asyncio.timeout(timeout):
                while not (trajectory := feed._next(waker)) and not feed._inbox.closed:
                    await woken.wait()
                    woken.clear()
                return trajectory
        except TimeoutError:
            return None
        finally:
            feed._inbox.forget_waker(waker)

    def ack(self, trajectory: Trajectory | PartKey) -> Awaitable[None]:
        """Takes effect at once, whether or not it is awaited."""
        self._feed.ack(trajectory)
        return _Done()

    async def close(self) -> None:
        await asyncio.shield(asyncio.wrap_future(background.submit(self._feed._close())))

    async def __aiter__(self) -> AsyncIterator[Trajectory]:
        while trajectory := await self.get():
            yield trajectory
