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
from collector.feed.addresses import note_feed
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
    """Open a feed, from which a learner reads what the actors record, as it comes.

    ```python
    with collector.subscribe("tcp://127.0.0.1:7777") as feed:
        for trajectory in feed:
            learn(trajectory)
            feed.ack(trajectory)
    ```

    It returns at once, whether or not a collector or broker is there yet. Whatever you have not
    acked comes again after a restart.

    Args:
        url: Where the data comes from. On `tcp://` and `ipc://` the feed listens there, and each
            collector names that address as a sink. On `nats://` it reads that broker's stream.
            `None` means the variable `COLLECTOR_URL`, or else `tcp://127.0.0.1:7776`. Actors send
            to that address too, so name another one if a collector is running.
        name: On NATS, the name under which the broker remembers your acks. Each name gets all the
            data. Prefer letters, digits, `-` and `_`: `collector status` shows any other name as a
            hash.
        worker: Which of the `workers` this feed is, counted from 0.
        workers: On NATS, how many feeds divide the data of this `name` among them.
        max_lag: Skip data that is more than this many versions behind `feed.policy_version`. It
            is acked, and counted in `feed.stats.stale`. `None` never skips data for its age.
        checkpointed: Keep acks in the feed until `commit`, so that a restart gives exactly the
            data that your saved model has not seen.
        resume: The `feed.state_dict()` that you saved with the model. It needs `checkpointed`.
            `None` starts at the last commit.

    Returns:
        The feed. `async with` turns it into an `AsyncFeed`.

    Raises:
        UsageError: An argument or an option of the URL is wrong.
        CollectorError: The feed cannot listen on that address.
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
    if address.scheme != "nats":
        note_feed(str(address))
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
    """Live data for a learner. `collector.subscribe` returns it.

    You read a feed in one of four ways: `get` gives parts, and `episodes`, `groups` and `rollouts`
    give what their names say. The first read decides, and any other way is then an error.

    The sender keeps all that the feed has given until you `ack` it. Several threads may share a
    feed, but a forked process cannot read it. `with` closes it at the end of the block.
    """

    def get(self, timeout: float | None = None) -> Trajectory | None:
        """Wait for the next part. A short episode is one part, and a long one is several.

        Parts come without their annotations. Use `episodes` or `groups` to get those.

        Args:
            timeout: The most seconds to wait. `None` waits until a part comes.

        Returns:
            The part, or `None` if the time ran out or the feed is closed.
        """
        return self._next_part() or self._wait_for(self._next_part, timeout)

    def episodes(
        self,
        *,
        require: str | Iterable[str] | None = None,
        max_lag: int | None = None,
        group_timeout: float | None = GROUP_TIMEOUT,
        timeout: float | None = None,
    ) -> Iterator[Trajectory]:
        """Iterate over whole episodes, each with its parts joined and its `annotations` so far.

        Args:
            require: The annotation that an episode must have before it is given, or a list of
                them. It must be the same in every call.
            max_lag: Use this in place of the `max_lag` of `subscribe`.
            group_timeout: The seconds for which an episode waits for a required annotation. Then
                it is skipped, and counted in `stats.unscored`. `None` waits for ever.
            timeout: End the loop after this many seconds with nothing to give. You may then call
                `episodes` again. With `None`, the loop ends only when the feed is closed.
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
        """Iterate over groups: lists of the whole episodes that share a `group_id`.

        ```python
        for group in feed.groups(require="reward", max_lag=2):
            learn(group, [episode.annotations["reward"] for episode in group])
            feed.ack(group)
        ```

        A group is given once it has `group_size` members. An episode with no `group_id` is a group
        of one.

        Args:
            require: The annotation that every member must have before the group is given, or a
                list of them. It must be the same in every call.
            max_lag: Use this in place of the `max_lag` of `subscribe`.
            group_timeout: The seconds for which a group may get no new member or required
                annotation. Then it is skipped, and counted in `stats.incomplete` or
                `stats.unscored`. `None` waits for ever.
            keep_short: When a group times out, give the members that are ready instead of skipping
                them. `group.short` is then true.
            timeout: End the loop after this many seconds with nothing to give. You may then call
                `groups` again. With `None`, the loop ends only when the feed is closed.
        """
        take = self._read_units("groups", require, max_lag, group_timeout, timeout, keep_short)
        return iter(partial(self._wait_for, take, timeout), None)

    def rollouts(self, timeout: float | None = None) -> Iterator[Rollout]:
        """Iterate over rollouts: one for each call of a vector's `end_rollout`.

        ```python
        for rollout in feed.rollouts():
            learn(rollout.steps["obs"], rollout.done)  # [T, N, ...] and [T, N]
            feed.ack(rollout)
        ```

        Parts that belong to no rollout are acked for you, and counted in `stats.unused`.

        Args:
            timeout: End the loop after this many seconds with nothing to give. You may then call
                `rollouts` again. With `None`, the loop ends only when the feed is closed.

        Raises:
            UsageError: The feed is one of several `workers`.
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
        """Let the collector or broker discard all that a state covers. Save the state first.

        Args:
            state: What `state_dict` returned.
            timeout: The most seconds to wait for the senders. `None` waits until all have answered.

        Returns:
            Whether every sender has stored the commit. `False` loses nothing: the feed keeps
                trying, and later states cover the same data until it succeeds.

        Raises:
            UsageError: The feed is closed or not `checkpointed`, or the state is another run's.
        """
        self._check_may_block()
        ended: SimpleQueue[bool] = SimpleQueue()
        self._start_commit(state, timeout, ended.put)
        is_stored = ended.get()
        self._check_usable()
        return is_stored

    def close(self) -> None:
        """Send the acks given so far, and stop. It waits up to 15 seconds for them to leave.

        Every loop over the feed ends. Any thread, a signal handler or a finalizer may call it.
        """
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
        """Iterate over parts, as `get` gives them, until the feed is closed."""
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
