"""`AsyncFeed`: what `async with collector.subscribe(...)` gives."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from collector.feed.acks import Ackable
from collector.feed.checkpoints import COMMIT_SECONDS
from collector.feed.core import FeedCore, Take
from collector.feed.rollout import Rollout
from collector.feed.stats import FeedStats
from collector.feed.units import Group
from collector.trajectory import Trajectory
from collector.trajectory.grouper import GROUP_TIMEOUT
from collector.transport.foreground import CallerWakeup

T = TypeVar("T")


class _Result(Awaitable[T]):
    """What a call returns that takes effect whether or not it is awaited. A coroutine would not."""

    def __init__(self, wait: Callable[[], Awaitable[T]]) -> None:
        self._wait = wait

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()


async def _nothing() -> None:
    pass


_DONE = _Result(_nothing)


class _Items(AsyncIterator[T]):
    """An async iterator that outlives a cancellation, which would end a generator for good."""

    def __init__(self, wait: Callable[[], Awaitable[T | None]]) -> None:
        self._wait = wait

    async def __anext__(self) -> T:
        await anyio.lowlevel.checkpoint()
        if (item := await self._wait()) is None:
            raise StopAsyncIteration
        return item


class AsyncFeed:
    """A `Feed` for asyncio and trio. `async with collector.subscribe(...)` gives it.

    ```python
    async with collector.subscribe("tcp://127.0.0.1:7777") as feed:
        async for trajectory in feed:
            await learn(trajectory)
            feed.ack(trajectory)
    ```

    Each member takes the same arguments as in `Feed`. A read that is cancelled loses nothing.
    """

    def __init__(self, feed: FeedCore) -> None:
        self._feed = feed

    @property
    def problem(self) -> str | None:
        """The same as `Feed.problem`."""
        return self._feed.problem

    @property
    def connected(self) -> bool:
        """The same as `Feed.connected`."""
        return self._feed.connected

    @property
    def stats(self) -> FeedStats:
        """The same as `Feed.stats`."""
        return self._feed.stats

    @property
    def policy_version(self) -> int | None:
        """The same as `Feed.policy_version`."""
        return self._feed.policy_version

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        self._feed.policy_version = version

    async def get(self, timeout: float | None = None) -> Trajectory | None:
        """Like `Feed.get`, but you await it."""
        await anyio.lowlevel.checkpoint()  # a full feed must not starve the caller's other tasks
        take = self._feed._next_part
        return take() or await self._wait_for(take, timeout)

    def episodes(
        self,
        *,
        require: str | Iterable[str] | None = None,
        max_lag: int | None = None,
        group_timeout: float | None = GROUP_TIMEOUT,
        timeout: float | None = None,
    ) -> AsyncIterator[Trajectory]:
        """Like `Feed.episodes`, for `async for`."""
        take = self._feed._read_episodes(require, max_lag, group_timeout, timeout)
        return _Items(partial(self._wait_for, take, timeout))

    def groups(
        self,
        *,
        require: str | Iterable[str] | None = None,
        max_lag: int | None = None,
        group_timeout: float | None = GROUP_TIMEOUT,
        keep_short: bool = False,
        timeout: float | None = None,
    ) -> AsyncIterator[Group]:
        """Like `Feed.groups`, for `async for`."""
        take = self._feed._read_units(
            "groups", require, max_lag, group_timeout, timeout, keep_short
        )
        return _Items(partial(self._wait_for, take, timeout))

    def rollouts(self, timeout: float | None = None) -> AsyncIterator[Rollout]:
        """Like `Feed.rollouts`, for `async for`."""
        return _Items(partial(self._wait_for, self._feed._read_rollouts(timeout), timeout))

    async def _wait_for(self, take: Take[T], timeout: float | None) -> T | None:
        item, inbox = None, self._feed._inbox
        with anyio.move_on_after(timeout):
            while not (item or inbox.closed):
                woken = CallerWakeup()
                try:
                    if not (item := take(woken.set)) and not inbox.closed:
                        await woken.wait()
                finally:
                    inbox.forget_waker(woken.set)
        return item

    def ack(self, trajectory: Ackable) -> Awaitable[None]:
        """Like `Feed.ack`. It takes effect at once, whether or not you await it."""
        self._feed.ack(trajectory)
        return _DONE

    def state_dict(self) -> dict[str, Any]:
        """Like `Feed.state_dict`. It is not awaited, so no other task can ack in the meantime."""
        return self._feed.state_dict()

    def commit(
        self, state: dict[str, Any], timeout: float | None = COMMIT_SECONDS
    ) -> Awaitable[bool]:
        """Like `Feed.commit`. It starts at once; await it to learn whether it was stored."""
        ended, results = CallerWakeup(), list[bool]()

        def on_end(is_stored: bool) -> None:
            results.append(is_stored)
            ended.set()

        async def wait() -> bool:
            await ended.wait()
            self._feed._check_usable()
            return results[0]

        self._feed._start_commit(state, timeout, on_end)
        return _Result(wait)

    async def close(self) -> None:
        """Like `Feed.close`, but you await it. If that is cancelled, the feed still closes."""
        if self._feed._pid == os.getpid():
            ended = CallerWakeup()
            self._feed._start_closing(ended.set)
            await ended.wait()
            if self._feed._closing:
                self._feed._closing.result()

    async def __aiter__(self) -> AsyncIterator[Trajectory]:
        while trajectory := await self.get():
            yield trajectory
