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
    """Gives every rank a batch of `groups_per_rank` whole groups at a time, each group to one rank.

        with LiveGroupDataset(url, groups_per_rank=2, require="reward", checkpointed=True) as live:
            for batch in live:
                train(batch)
                live.ack(batch)
                state = live.state_dict()
                save(model, state)
                live.commit(state)

    Every rank makes the same calls in the same order, from making the dataset on. Each call returns
    in all ranks or raises in all. A state covers a group only once the rank that got it has acked
    it. Without a process group, this process is the only rank.

    A batch is `collate_fn(groups)`. The other arguments are those of `subscribe` and `Feed.groups`,
    and only rank 0's count. Its `feed` is the feed; in other ranks that is None.
    """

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
        self.feed: Feed | None = None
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
        """The trainer's version, for `max_lag`. Any rank may set it, and rank 0's counts."""
        return self._version

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        self._version = version
        if self.feed:
            self.feed.policy_version = version

    def __iter__(self) -> Iterator[Any]:
        """A pass ends after `timeout` seconds with no new group, or once the feed is closed."""
        if os.getpid() != self._pid:
            raise UsageError(_NO_WORKERS)
        while groups := self._next_groups():
            yield self._batch_of(groups)

    def ack(self, done: Batch | Trajectory | Sequence[Batch | Group | Trajectory]) -> None:
        """Say that this rank has trained on that batch, or on those groups."""

        def ack_all(ids: list[list[str]]) -> None:
            self._dealer.feed.ack(list(chain(*ids)))

        self._call("ack()", partial(_episode_ids, done), ack_all)

    def state_dict(self) -> dict[str, Any]:
        """`Feed.state_dict`, the same in every rank. It may be resumed with any number of ranks."""
        return self._call("state_dict()", _nothing, lambda _: self._dealer.feed.state_dict())

    def commit(self, state: dict[str, Any], timeout: float | None = COMMIT_SECONDS) -> bool:
        """`Feed.commit`. It starts once all ranks have called it, and so have done their saving."""
        return self._call("commit()", _nothing, lambda _: self._dealer.feed.commit(state, timeout))

    def close(self) -> None:
        """It waits for no other rank. One that makes a further call gets an error."""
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
