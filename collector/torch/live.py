"""A dataset over a live feed.

The feed stays in the training process, since only that can acknowledge, and only one process can
bind an address. A loader's worker asks it for one trajectory at a time over a private Unix socket,
so a worker that dies holds no lock, and what it fetched is delivered again later.
Each answer is pickled, as the loader's own messages are: a trajectory, an error, or None at the
end of a pass.
"""

import logging
import os
import shutil
import socket
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Client, Connection
from typing import Any, Self

from torch.utils.data import IterableDataset

from collector.errors import CollectorError, UsageError
from collector.feed.checkpoints import COMMIT_SECONDS
from collector.feed.feed import Feed, subscribe
from collector.torch.batch import Batch
from collector.torch.epochs import current_rank
from collector.trajectory import Trajectory
from collector.transport.address import Address, default_url
from collector.transport.forks import ForkGuard

_POLL_SECONDS = 0.2  # how soon a wait notices that the dataset has closed or its worker has gone

log = logging.getLogger(__name__)


class LiveDataset(IterableDataset[Trajectory]):
    """The parts of a live feed, for a `DataLoader`. Nothing is acked until you call `ack`.

    ```python
    with LiveDataset("nats://127.0.0.1:4222", name="learner") as live:
        for batch in DataLoader(live, batch_size=8, collate_fn=collate):
            train(batch)
            live.ack(batch)
    ```

    In a process group, the ranks divide a NATS feed among them, unless you pass `worker` or
    `workers`. They cannot divide a ZMQ feed: use `LiveGroupDataset` for that.

    Args:
        url: Where the data comes from, as in `collector.subscribe`.
        timeout: End a loop over the dataset after this many seconds without data. With `None`, it
            ends only when the dataset is closed.
        **options: Any other arguments of `collector.subscribe`, such as `name` or `checkpointed`.

    Attributes:
        feed: The feed, with its `stats` and `problem`.
    """

    feed: Feed

    def __init__(
        self, url: str | None = None, *, timeout: float | None = None, **options: Any
    ) -> None:
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"timeout must be 0 or more, not {timeout}")
        place, scheme = current_rank(), Address.parse(default_url() if url is None else url).scheme
        if place and scheme == "nats" and not options.keys() & {"worker", "workers"}:
            options["worker"], options["workers"] = place
        if place and place[0] == 1 and scheme != "nats":  # so that one rank says it
            log.warning(
                "LiveDataset does not divide a ZMQ feed: ranks whose addresses are sinks of one "
                "collector each get all its data. LiveGroupDataset divides the data of one address"
            )
        self.feed = subscribe(url, **options)
        self._owner = os.getpid()
        self._server = _FeedServer(self.feed, timeout)
        self._address = self._server.address
        self._close = weakref.finalize(self, _close, self._server, self._owner)

    @property
    def policy_version(self) -> int | None:
        """The trainer's version, for `max_lag`. Set it in the training process."""
        return self.feed.policy_version

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        self.feed.policy_version = version

    def __getstate__(self) -> dict[str, Any]:
        return {"_owner": None, "_address": self._address}

    def __iter__(self) -> Iterator[Trajectory]:
        """Iterate over parts, as `Feed.get` gives them. Each goes to one worker of a loader."""
        # A generator holds `self`, which would close if it were collected.
        if os.getpid() == self._owner:
            yield from iter(self._server.take, None)
        else:
            yield from _fetch(self._address)

    def ack(self, done: Batch | Trajectory | Iterable[Trajectory]) -> None:
        """Acknowledge parts that you have trained on, so that they do not come again.

        Args:
            done: A batch that `collate` made, one part, or several parts.
        """
        if isinstance(done, Batch):
            # Not by id and number alone: a worker may have fetched another cut of the episode.
            lengths = done.lengths.tolist()
            for key in zip(done.ids, done.parts, done.first_steps, lengths, done.last, strict=True):
                self.feed.ack(key)
        else:
            for trajectory in [done] if isinstance(done, Trajectory) else done:
                self.feed.ack(trajectory)

    def state_dict(self) -> dict[str, Any]:
        """Like `Feed.state_dict`, for this rank's feed.

        It covers what you have acked, and not what the loader has fetched ahead.
        """
        return self.feed.state_dict()

    def commit(self, state: dict[str, Any], timeout: float | None = COMMIT_SECONDS) -> bool:
        """Like `Feed.commit`. Call it only after every rank has saved its state.

        Args:
            state: What `state_dict` returned in this rank.
            timeout: The most seconds to wait for the senders. `None` waits until all have answered.
        """
        return self.feed.commit(state, timeout)

    def close(self) -> None:
        """Close the feed, and end every loop. What was not acked goes to the next subscriber."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close(server: "_FeedServer", owner: int) -> None:
    if os.getpid() == owner:  # a forked worker's copy owns nothing
        server.close()


def _fetch(address: str) -> Iterator[Trajectory]:
    # The other side goes away when the dataset closes, which ends the pass.
    with suppress(EOFError, ConnectionError, FileNotFoundError), Client(address) as connection:
        while True:
            connection.send_bytes(b"")
            answer = connection.recv()
            if answer is None:
                return
            if isinstance(answer, CollectorError):
                raise answer
            yield answer


class _FeedServer:
    """Hands a feed's trajectories to this process and to its workers, only when they ask."""

    def __init__(self, feed: Feed, timeout: float | None) -> None:
        self._feed = feed
        self._timeout = float("inf") if timeout is None else timeout
        self._returned: deque[Trajectory] = deque()  # taken for a worker that had just gone
        self._closed = threading.Event()
        self._folder = tempfile.mkdtemp(prefix="collector-")  # which only this user can enter
        self.address = os.path.join(self._folder, "feed")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self.address)
        listener.listen()
        listener.settimeout(_POLL_SECONDS)
        guard = ForkGuard(listener)  # or a worker would wait on its own copy after our death
        threading.Thread(target=self._accept, args=[listener, guard], daemon=True).start()

    def take(self, worker: "Connection[Any, Any] | None" = None) -> Trajectory | None:
        """None at the end of a pass, or if the waiting `worker` hangs up."""
        deadline = time.monotonic() + self._timeout
        while not self._closed.is_set() and not (worker and worker.poll()):
            with suppress(IndexError):
                return self._returned.popleft()
            wait = min(max(0.0, deadline - time.monotonic()), _POLL_SECONDS)
            trajectory = self._feed.get(timeout=wait)
            if trajectory is not None or not wait or self._feed._is_closed:
                return trajectory
        return None

    def _accept(self, listener: socket.socket, guard: ForkGuard) -> None:
        with closing(guard), listener:
            while not self._closed.is_set():
                with suppress(TimeoutError):
                    peer, _ = listener.accept()
                    peer.setblocking(True)
                    worker: Connection[Any, Any] = Connection(peer.detach())
                    threading.Thread(target=self._serve, args=[worker], daemon=True).start()

    def _serve(self, worker: "Connection[Any, Any]") -> None:
        with worker, suppress(EOFError, OSError):
            while True:
                worker.recv_bytes()
                self._answer(worker)

    def _answer(self, worker: "Connection[Any, Any]") -> None:
        try:
            trajectory = self.take(worker)
        except CollectorError as error:
            worker.send(CollectorError(str(error)))  # a subclass may not survive pickling
            return
        try:
            worker.send(trajectory)
        except OSError:
            if trajectory is not None:
                self._returned.append(trajectory)
            raise

    def close(self) -> None:
        self._closed.set()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._feed.close()
