"""`subscribe`: live trajectories for a learner, over ZMQ or NATS."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

import anyio
import anyio.lowlevel

from collector.display import quoted
from collector.errors import BadMessage, UsageError
from collector.feed.handover import Waker
from collector.feed.inbox import FeedStats, Inbox, PartKey, PartName, TakenPart
from collector.feed.rollout import Rollout, assemble_rollout
from collector.feed.rollout_inbox import RolloutInbox
from collector.trajectory import Trajectory
from collector.trajectory.annotations import Annotation
from collector.transport import background
from collector.transport.address import Address, default_url
from collector.transport.base import Arrival, Inlet
from collector.transport.foreground import CallerWakeup
from collector.wire.codec import decode, decode_annotations

# Far longer than an inlet takes to close. It runs out only if the I/O thread is held up, as by a
# lock of the very code that a signal handler has interrupted.
_CLOSE_SECONDS = 15.0

T = TypeVar("T")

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

        return Feed(NatsInlet(address, name, worker, workers), max_lag, workers=workers)
    if workers != 1:
        raise UsageError(f"{address}: only a NATS feed can be divided among workers")
    from collector.feed.zmq import ZmqInlet
    from collector.transport.zmq import ZmqListener

    return Feed(ZmqInlet(ZmqListener(address)), max_lag)


class Feed:
    """Gives a learner live parts or rollouts, and tells their sender which the learner has acked.

    What is not acked comes again after a restart. You can take any number before you ack them. The
    first read decides whether it gives parts or rollouts. It is safe from several threads, and
    `async with` gives an `AsyncFeed`.
    """

    def __init__(
        self,
        inlet: Inlet,
        max_lag: int | None,
        *,
        workers: int = 1,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """`loop` is the caller's running loop, if that is to do the I/O in place of our thread.

        Such a feed is read through `AsyncFeed`, and nothing closes it at exit.
        """
        #: The learner's version, for `max_lag`. While it is None, the highest seen stands in.
        self.policy_version: int | None = None
        self._highest_version: int | None = None
        self._max_lag, self._workers = max_lag, workers
        self._inlet = inlet
        self._loop = loop or background.loop()
        self._parts = Inbox(inlet, self._loop)
        self._rollouts = RolloutInbox(inlet, self._loop)
        self._choice: dict[None, Inbox | RolloutInbox] = {}  # `setdefault` chooses without a lock
        self._gives_parts = False
        self._receiving: Inbox | RolloutInbox = self._parts
        self._unread: list[Arrival] | None = []  # all that comes before the first read
        # For stages, which set it before their first `get`. That then calls it for annotations.
        self._on_annotations: Callable[[list[Annotation], Callable[[], None]], None] | None = None
        self._pid = os.getpid()
        self._closing: asyncio.Task[None] | None = None
        self._cancel_exit: Callable[[], None] = lambda: None
        if loop:
            inlet.open(self._deliver)
        else:
            background.call(partial(inlet.open, self._deliver))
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
        return self._next_part() or self._wait_for(self._next_part, timeout)

    def rollouts(self, timeout: float | None = None) -> Iterator[Rollout]:
        """One rollout for each `end_rollout` of a vector, as soon as all its parts have come.

            for rollout in feed.rollouts():
                learn(rollout.steps["obs"], rollout.done)  # [T, N, ...] and [T, N]
                feed.ack(rollout)

        It ends after `timeout` seconds with none to give, or once the feed is closed. Parts that
        are in no rollout are acked, and counted in `stats.unused`.
        """
        self._choose(self._rollouts)
        return iter(partial(self._wait_for, self._next_rollout, timeout), None)

    def _wait_for(self, take: Callable[[Waker], T | None], timeout: float | None) -> T | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        # Not an Event, whose lock a signal handler could find taken by the code it interrupted.
        woken: SimpleQueue[None] = SimpleQueue()
        waker = partial(woken.put, None)
        try:
            while not (item := take(waker)) and not self._inbox.closed:
                seconds = None if deadline is None else max(0.0, deadline - time.monotonic())
                if seconds != 0 and self._on_own_loop():
                    raise UsageError("a feed cannot block the loop that does its I/O: await it")
                woken.get(timeout=seconds)
        except Empty:
            return None
        finally:
            self._inbox.forget_waker(waker)
        return item

    def ack(self, trajectory: Trajectory | Rollout | PartName | PartKey) -> None:
        """Say that a part or a rollout need not come again. Any order will do.

        An `(id, part)` stands for every part with that id and number that `get` has given.
        """
        if self._parts.closed:
            raise UsageError("the feed is closed: what was not acked will come again")
        if isinstance(part := trajectory, Trajectory):
            part = (part.id, part.part, part.first_step, part.length, part.last)
        elif isinstance(part, Rollout):
            count = int(self._rollouts.ack(part._mark))
            self._rollouts.stats.acked += count
            return
        if not self._gives_parts and self._inbox is self._rollouts:
            raise UsageError("this feed is read by rollouts(): ack the rollout itself")
        count = self._parts.ack(part)
        self._parts.stats.acked += count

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

    @property
    def _inbox(self) -> Inbox | RolloutInbox:
        return self._choice.get(None, self._parts)

    def _choose(self, inbox: Inbox | RolloutInbox) -> None:
        """Decide how the feed is read, unless that is decided."""
        self._check_process()
        if inbox is self._rollouts and self._workers > 1:
            raise UsageError(
                f"rollouts() needs workers=1, not {self._workers}: "
                "a rollout's parts are spread over all partitions"
            )
        if self._choice.setdefault(None, inbox) is not inbox:
            first, second = ("rollouts", "get") if inbox is self._parts else ("get", "rollouts")
            raise UsageError(f"this feed is read by {first}(), so {second}() cannot be used on it")
        self._parts.keeps_annotations = self._on_annotations is not None
        if not self._parts.closed:
            self._loop.call_soon_threadsafe(self._start_reading)
        self._gives_parts = inbox is self._parts

    def _start_reading(self) -> None:
        """On the I/O thread. Parts are ready from the start, so that a first `get(0)` finds one."""
        if (unread := self._unread) is not None:
            self._unread, self._receiving = None, self._inbox
            if self._receiving is self._rollouts:
                self._parts.clear()
                self._rollouts.deliver(unread)
            self._receiving.start()

    def _deliver(self, arrivals: Sequence[Arrival]) -> None:
        if self._unread is not None:
            self._unread += arrivals
        self._receiving.deliver(arrivals)

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise UsageError("a feed does not survive a fork: subscribe in the process that reads")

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

        self._parts.close()
        self._rollouts.close()
        self._loop.call_soon_threadsafe(start)

    async def _close_inlet(self) -> None:
        try:
            self._unread = None
            self._inbox.report()
            await self._inlet.close()
        finally:
            self._cancel_exit()  # not sooner: an exit must wait for a close that is under way

    def _next_part(self, waker: Waker | None = None) -> Trajectory | None:
        inbox = self._parts
        if not self._gives_parts:
            self._choose(inbox)
        if waker:
            self._check_process()
        while taken := self._take_part(waker) if self._on_annotations else inbox.take(waker):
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

    def _take_part(self, waker: Waker | None) -> TakenPart | None:
        """The annotations that came before a part are passed on before it is given."""
        taken = self._parts.take(waker)
        for record, ack in self._parts.take_annotations() if self._on_annotations else ():
            self._on_annotations(decode_annotations(record), ack)  # type: ignore[misc]
        return taken

    def _next_rollout(self, waker: Waker) -> Rollout | None:
        inbox = self._rollouts
        self._check_process()
        while whole := inbox.take(waker):
            mark = whole.mark
            if self._is_stale(mark.value("policy_version")):
                inbox.ack((mark.writer, mark.seq))
                inbox.stats.stale += 1
                continue
            try:
                rollout = assemble_rollout(mark, whole.records())
            except BadMessage as error:
                inbox.ack((mark.writer, mark.seq), (mark, str(error)))
                continue
            inbox.stats.received += 1
            return rollout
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


class _AsyncRollouts(AsyncIterator[Rollout]):
    """Not a generator, which a cancellation would end for good."""

    def __init__(self, wait: Callable[[], Awaitable[Rollout | None]]) -> None:
        self._wait = wait

    async def __anext__(self) -> Rollout:
        await anyio.lowlevel.checkpoint()
        if (rollout := await self._wait()) is None:
            raise StopAsyncIteration
        return rollout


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
        take = self._feed._next_part
        return take() or await self._wait_for(take, timeout)

    def rollouts(self, timeout: float | None = None) -> AsyncIterator[Rollout]:
        """For `async for`. Cancelling it loses nothing, and it can go on afterwards."""
        self._feed._choose(self._feed._rollouts)
        return _AsyncRollouts(partial(self._wait_for, self._feed._next_rollout, timeout))

    async def _wait_for(self, take: Callable[[Waker], T | None], timeout: float | None) -> T | None:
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

    def ack(self, trajectory: Trajectory | Rollout | PartName | PartKey) -> Awaitable[None]:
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
