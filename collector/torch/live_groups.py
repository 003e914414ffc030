"""Equal batches of whole groups for all ranks, from one live feed that rank 0 holds."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NoReturn, Self, TypeVar

from torch.utils.data import IterableDataset

from collector.errors import InvalidValue, UsageError
from collector.feed.checkpoints import COMMIT_SECONDS
from collector.feed.feed import Feed, subscribe
from collector.feed.options import check_seconds, required_keys
from collector.feed.units import Group
from collector.torch.batch import Batch, collate
from collector.torch.ranks import Ranks
from collector.trajectory import Trajectory
from collector.trajectory.arguments import whole_number
from collector.trajectory.grouper import GROUP_TIMEOUT

# Rank 0 answers this often while it waits for data, so that no wait runs into a collective's
# timeout, and every rank soon notices a signal or a rank that has died.
_POLL_SECONDS = 0.5
_NO_WORKERS = (
    "LiveGroupDataset cannot be read by a loader's workers: iterate over it in the training "
    "process, or use DataLoader(dataset, batch_size=None) with num_workers=0"
)

T = TypeVar("T")


class LiveGroupDataset(IterableDataset[Any]):
    """Batches of whole groups from one live feed, with the same number of groups for every rank.

    ```python
    with LiveGroupDataset(url, groups_per_rank=2, require="reward", checkpointed=True) as live:
        for batch in live:
            train(batch)
            live.ack(batch)
            state = live.state_dict()
            save(model, state)
            live.commit(state)
    ```

    Rank 0 holds the feed, and sends each group to one rank. Without a process group, this process
    is the only rank.

    Every rank must make the same calls in the same order: making the dataset, each turn of the
    loop, `ack`, `state_dict` and `commit`. Each call returns in all ranks, or raises in all. Only
    rank 0's arguments count, except that each rank uses its own `collate_fn`.

    Args:
        url: Where the data comes from, as in `collector.subscribe`.
        groups_per_rank: How many groups each rank gets in one batch.
        require: The annotation that every member must have, or a list, as in `Feed.groups`.
        group_timeout: The seconds that a group waits for a member or score, as in `Feed.groups`.
        keep_short: Give a group that timed out with the members it has, as in `Feed.groups`.
        timeout: End the loop, in all ranks, after this many seconds with no new group. Groups that
            were too few for a batch start the next loop. `None` waits until the feed is closed.
        collate_fn: Makes a rank's batch from its list of groups. `list` gives the groups as such.
        **options: Any other arguments of `collector.subscribe`, such as `max_lag` or `resume`.

    Attributes:
        feed: In rank 0 the feed, with its `stats` and `problem`, and elsewhere `None`. Closing it
            ends the loop in all ranks.
    """

    feed: Feed | None

    def __init__(
        self,
        url: str | None = None,
        *,
        groups_per_rank: int = 1,
        require: str | Iterable[str] | None = None,
        group_timeout: float | None = GROUP_TIMEOUT,
        keep_short: bool = False,
        timeout: float | None = None,
        collate_fn: Callable[[list[Group]], Any] = collate,
        **options: Any,
    ) -> None:
        self.feed = None
        self._collate, self._pid, self._closed = collate_fn, os.getpid(), False
        self._version: int | None = None
        self._ranks = Ranks()

        def start(_: object) -> list[None]:
            size = whole_number("groups_per_rank", groups_per_rank, 1)
            check_seconds("timeout", timeout)
            self.feed = feed = subscribe(url, **options)
            read = partial(
                feed.groups,
                require=required_keys(require),
                group_timeout=group_timeout,
                keep_short=keep_short,
            )
            read()  # which checks the arguments
            self._dealer = _Dealer(feed, read, size, self._ranks.count, timeout)
            return [None] * self._ranks.count

        try:
            self._ranks.call("LiveGroupDataset()", _nothing, start)
        except BaseException:
            self.close()
            raise

    @property
    def policy_version(self) -> int | None:
        """The trainer's version, for `max_lag`. Any rank may set it, but only rank 0's counts."""
        return self._version

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        self._version = version
        if self.feed:
            self.feed.policy_version = version

    def __iter__(self) -> Iterator[Any]:
        """Iterate over this rank's batches, in the training process: a loader's workers cannot."""
        if os.getpid() != self._pid:
            raise UsageError(_NO_WORKERS)
        while groups := self._next_groups():
            yield self._batch_of(groups)

    def ack(self, done: Batch | Trajectory | Sequence[Batch | Group | Trajectory]) -> None:
        """Acknowledge what this rank has trained on. No state covers those groups before then.

        Args:
            done: A batch that `collate` made, a group, an episode, or a list of those.
        """

        def ack_all(ids: list[list[str]]) -> None:
            self._dealer.feed.ack(list(chain(*ids)))

        self._call("ack()", partial(_episode_ids, done), ack_all)

    def state_dict(self) -> dict[str, Any]:
        """Like `Feed.state_dict`. All ranks get the same, and any number of ranks can resume it."""
        return self._call("state_dict()", _nothing, lambda _: self._dealer.feed.state_dict())

    def commit(self, state: dict[str, Any], timeout: float | None = COMMIT_SECONDS) -> bool:
        """Like `Feed.commit`. It starts once all ranks have called it, so each can save first.

        Args:
            state: What `state_dict` returned.
            timeout: The most seconds to wait for the senders. `None` waits until all have answered.
        """
        return self._call("commit()", _nothing, lambda _: self._dealer.feed.commit(state, timeout))

    def close(self) -> None:
        """Close it without waiting for the other ranks. Their next call on it raises an error."""
        if os.getpid() == self._pid:
            self._closed = True
            self._ranks.close()
            if self.feed:
                self.feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise UsageError(_NO_WORKERS)

    def _next_groups(self) -> list[Group]:
        """This rank's share of the next batch; none at the end of a pass."""
        if self.feed:
            self._dealer.start_waiting()
        while not self._closed:
            groups = self._ranks.call("the loop", _nothing, lambda _: self._dealer.deal())
            if groups is not None:
                return groups
        return []

    def _batch_of(self, groups: list[Group]) -> Any:
        """Each rank collates its own groups, and gets its batch only if all of them could."""
        made: list[Any] = []
        self._call("collate_fn", lambda: made.append(self._collate(groups)), lambda _: None)
        return made[0]

    def _call(self, name: str, request: Callable[[], Any], act: Callable[[list[Any]], T]) -> T:
        """Rank 0 acts on the requests of all ranks, and all get the result."""
        if self._closed:
            raise UsageError("the dataset is closed: what was not acked will come again")
        return self._ranks.call(name, request, lambda requests: [act(requests)] * len(requests))


class _Dealer:
    """In rank 0: keeps groups, unacked, until there are enough to give every rank its share."""

    def __init__(
        self,
        feed: Feed,
        read: Callable[..., Iterator[Group]],
        per_rank: int,
        ranks: int,
        timeout: float | None,
    ) -> None:
        self.feed = feed
        self._read, self._per_rank, self._ranks = read, per_rank, ranks
        self._timeout = math.inf if timeout is None else timeout
        self._deadline = math.inf
        self._groups: list[Group] = []  # those left at the end of a pass start the next one

    def start_waiting(self) -> None:
        self._deadline = time.monotonic() + self._timeout

    def deal(self) -> Sequence[list[Group] | None]:
        """For each rank: its groups, an empty list at the end of a pass, or None to ask again."""
        answer_by = time.monotonic() + _POLL_SECONDS
        while len(self._groups) < self._per_rank * self._ranks:
            wait = min(self._deadline, answer_by) - time.monotonic()
            if group := next(self._read(timeout=max(0.0, wait)), None):
                self._groups.append(group)
                self.start_waiting()
            elif self.feed._is_closed or time.monotonic() >= self._deadline:
                return [[]] * self._ranks
            else:
                return [None] * self._ranks
        groups, self._groups = self._groups, []
        return [groups[rank :: self._ranks] for rank in range(self._ranks)]


def _nothing() -> None:
    pass


def _episode_ids(done: object) -> list[str]:
    if isinstance(done, Batch):
        return done.ids
    if isinstance(done, Group):
        return done._ids
    if isinstance(done, Trajectory):
        return [done.id]
    if isinstance(done, list | tuple):
        return [id for each in done for id in _episode_ids(each)]
    raise InvalidValue(
        f"ack takes a Batch, a group, an episode, or a list of those; not {type(done).__name__}"
    )
