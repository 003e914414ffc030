"""`subscribe`: live trajectories for a learner, over ZMQ or NATS."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

import anyio

from collector.errors import UsageError
from collector.feed.asynchronous import AsyncFeed
from collector.feed.checkpoints import COMMIT_SECONDS
from collector.feed.core import FeedCore, Take
from collector.feed.inlet import Inlet
from collector.feed.options import check_lag
from collector.feed.rollout import Rollout
from collector.feed.units import Group
from collector.trajectory import Trajectory
from collector.trajectory.arguments import whole_number
from collector.trajectory.grouper import GROUP_TIMEOUT
from collector.transport import background
from collector.transport.address import Address, default_url

# Far longer than an inlet takes to close. It runs out only if the I/O thread is held up, as by a
# lock of the very code that a signal handler has interrupted.
_CLOSE_SECONDS = 15.0
_LONGEST_TIMEOUT = 1e9  # 31 years; a queue cannot wait for infinity

T = TypeVar("T")

log = logging.getLogger(__name__)


def subscribe(
    url: str | None = None,
    *,
    name: str = "default",
    worker: int = 0,
    workers: int = 1,
    max_lag: int | None = None,
    checkpointed: bool = False,
    resume: dict[str, Any] | None = None,
) -> "Feed":
    """Get trajectories as they come. What is not acked comes again after a restart.

        with collector.subscribe("tcp://127.0.0.1:7777") as feed:
            for trajectory in feed:
                learn(trajectory)
                feed.ack(trajectory)

    On `tcp://` and `ipc://` the feed listens, and collectors name it as their sink. On `nats://`
    each `name` gets everything, and its `workers` divide that; `worker` says which one this is.
    With `max_lag`, an episode or group that is more than that many versions behind
    `feed.policy_version` is acked, counted and not given.

    With `checkpointed`, acks stay in the feed until `commit`, and `resume` takes the `state_dict`
    that was saved with the model. Inside `async with`, the calls that wait are awaited.
    """
    check_lag(max_lag)
    if resume is not None and not checkpointed:
        raise UsageError("resume= needs checkpointed=True")
    worker, workers = whole_number("worker", worker), whole_number("workers", workers, 1)
    if worker >= workers:
        raise UsageError(f"worker must be from 0 to workers - 1, not {worker} of {workers}")
    address = Address.parse(default_url() if url is None else url)
    inlet = _inlet(address, name, worker, workers)
    feed = Feed(inlet, max_lag, workers=workers, checkpointed=checkpointed, resume=resume)
    feed._cancel_exit = background.at_exit(feed.close)
    return feed


def _inlet(address: Address, name: str, worker: int, workers: int) -> Inlet:
    if address.scheme == "nats":
        from collector.feed.nats import NatsInlet

        return NatsInlet(address, name, worker, workers)
    if workers != 1:
        raise UsageError(f"{address}: only a NATS feed can be divided among workers")
    from collector.feed.zmq import ZmqInlet
    from collector.transport.zmq import ZmqListener

    return ZmqInlet(ZmqListener(address))


class Feed(FeedCore):
    """Gives a learner live data, and tells its sender what the learner has acked.

    What is not acked comes again after a restart. You can take any amount before you ack it. The
    first read decides whether it gives parts, episodes, groups or rollouts. It is safe from several
    threads, and `async with` gives an `AsyncFeed`.
    """

    def get(self, timeout: float | None = None) -> Trajectory | None:
        """The next part; None after `timeout` seconds, or once the feed is closed."""
        return self._next_part() or self._wait_for(self._next_part, timeout)

    def episodes(
        self,
        *,
        require: str | Iterable[str] | None = None,
        max_lag: int | None = None,
        group_timeout: float | None = GROUP_TIMEOUT,
        timeout: float | None = None,
    ) -> Iterator[Trajectory]:
        """Whole episodes, each with its parts joined and its `annotations` so far.

        With `require`, an episode waits until it has that annotation, or those. It is skipped and
        counted after `group_timeout` seconds without. The other arguments are as in `groups`.
        """
        take = self._read_episodes(require, max_lag, group_timeout, timeout)
        return iter(partial(self._wait_for, take, timeout), None)

    def groups(
        self,
        *,
        require: str | Iterable[str] | None = None,
        max_lag: int | None = None,
        group_timeout: float | None = GROUP_TIMEOUT,
        keep_short: bool = False,
        timeout: float | None = None,
    ) -> Iterator[Group]:
        """Lists of whole episodes, each once all its `group_size` members are there.

            for group in feed.groups(require="reward", max_lag=2):
                learn(group, [episode.annotations["reward"] for episode in group])
                feed.ack(group)

        With `require`, every member must have that annotation, or those. A group that gets nothing
        new for `group_timeout` seconds is skipped and counted; or, with `keep_short`, given with
        the members that are ready, and `group.short` true. `max_lag` replaces the feed's own, and
        judges a group by its newest step.

        It ends after `timeout` seconds with none to give, or once the feed is closed.
        """
        take = self._read_units("groups", require, max_lag, group_timeout, timeout, keep_short)
        return iter(partial(self._wait_for, take, timeout), None)

    def rollouts(self, timeout: float | None = None) -> Iterator[Rollout]:
        """One rollout for each `end_rollout` of a vector, as soon as all its parts have come.

            for rollout in feed.rollouts():
                learn(rollout.steps["obs"], rollout.done)  # [T, N, ...] and [T, N]
                feed.ack(rollout)

        It ends after `timeout` seconds with none to give, or once the feed is closed. Parts that
        are in no rollout are acked, and counted in `stats.unused`.
        """
        return iter(partial(self._wait_for, self._read_rollouts(timeout), timeout), None)

    def _wait_for(self, take: Take[T], timeout: float | None) -> T | None:
        deadline = None if timeout is None else time.monotonic() + min(timeout, _LONGEST_TIMEOUT)
        # Not an Event, whose lock a signal handler could find taken by the code it interrupted.
        woken: SimpleQueue[None] = SimpleQueue()
        waker = partial(woken.put, None)
        try:
            while not (item := take(waker)) and not self._inbox.closed:
                seconds = None if deadline is None else max(0.0, deadline - time.monotonic())
                if seconds != 0:
                    self._check_may_block()
                woken.get(timeout=seconds)
        except Empty:
            return None
        finally:
            self._inbox.forget_waker(waker)
        return item

    def _check_may_block(self) -> None:
        if self._on_own_loop():
            raise UsageError("a feed cannot block the loop that does its I/O: await it")

    def commit(self, state: dict[str, Any], timeout: float | None = COMMIT_SECONDS) -> bool:
        """Let the senders forget all that a saved state covers. Call it only after the save.

        True once they have stored that. False after `timeout` seconds, which loses nothing: the
        feed keeps trying, and until then later states cover the same data.
        """
        self._check_may_block()
        ended: SimpleQueue[bool] = SimpleQueue()
        self._start_commit(state, timeout, ended.put)
        is_stored = ended.get()
        self._check_usable()
        return is_stored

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

    async def __aenter__(self) -> AsyncFeed:
        return AsyncFeed(self)

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):  # a block that is cancelled still sends its acks
            await AsyncFeed(self).close()
