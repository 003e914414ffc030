"""All of a feed that never waits for data. `Feed` and `AsyncFeed` add the waiting."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

from collector.display import quoted
from collector.errors import BadMessage, UsageError
from collector.feed.acks import Ackable, Given, each_given, key_of
from collector.feed.checkpoints import Checkpoints
from collector.feed.fresh_parts import FreshParts
from collector.feed.handover import Waker
from collector.feed.inbox import Inbox, TakenPart
from collector.feed.inlet import Arrival, CommitInlet, Inlet
from collector.feed.options import check_lag, check_seconds, required_keys
from collector.feed.problem import why_nothing_comes
from collector.feed.rollout import Rollout, assemble_rollout
from collector.feed.rollout_inbox import RolloutInbox
from collector.feed.staleness import Staleness
from collector.feed.state import parse_state
from collector.feed.stats import FeedStats
from collector.feed.unit_inbox import UnitInbox
from collector.feed.units import Group
from collector.trajectory import Trajectory
from collector.trajectory.annotations import Annotation
from collector.transport import background
from collector.wire.codec import decode, decode_annotations
from collector.wire.news import ReaderCounts

_STALL_CHECK_SECONDS = 5.0

T = TypeVar("T")
Take: TypeAlias = Callable[[Waker], T | None]
_AnyInbox: TypeAlias = Inbox | RolloutInbox | UnitInbox

log = logging.getLogger(__name__)


class FeedCore:
    """Joins an inlet, which brings records, to an inbox, which holds them for the learner.

    There is an inbox for each way of reading, and the first read decides which one is used.
    """

    def __init__(
        self,
        inlet: Inlet,
        max_lag: int | None,
        *,
        workers: int = 1,
        checkpointed: bool = False,
        resume: object = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """`loop` is the caller's running loop, if that is to do the I/O in place of our thread.

        Such a feed is read through `AsyncFeed`.
        """
        self._max_lag, self._workers = max_lag, workers
        self._staleness = Staleness()
        self._error: Exception | None = None  # every call raises it from then on
        self._checkpoints: Checkpoints | None = None
        if checkpointed:
            inlet = cast(CommitInlet, inlet)
            state = None if resume is None else parse_state(resume, inlet.reader)
            inlet = self._checkpoints = Checkpoints(inlet, state, self._on_error)
        self._inlet = inlet
        inlet.reader_counts = self._reader_counts
        self._loop = loop or background.loop()
        self._parts = Inbox(inlet, self._loop)
        self._rollouts = RolloutInbox(inlet, self._loop)
        self._inboxes: dict[str, _AnyInbox] = {
            "get": self._parts,
            "rollouts": self._rollouts,
            "episodes": UnitInbox(inlet, self._loop, by_group=False),
            "groups": UnitInbox(inlet, self._loop, by_group=True),
        }
        self._choice: dict[None, str] = {}  # `setdefault` chooses without a lock
        self._gives_parts = False
        self._take_part: Callable[[Waker | None], TakenPart | None] = self._parts.take
        if max_lag is not None:
            self._take_part = FreshParts(self._parts, self._staleness, max_lag, self._loop).take
        self._receiving: _AnyInbox = self._parts
        self._unread: list[Arrival] | None = []  # all that comes before the first read
        self._required: frozenset[str] | None = None  # by the first `episodes` or `groups`
        self._has_warned_of_id = False
        # For stages, which set it before their first `get`. That then calls it for annotations.
        self._on_annotations: Callable[[list[Annotation], Callable[[], None]], None] | None = None
        self._pid = os.getpid()
        self._closing: asyncio.Task[None] | None = None
        self._cancel_exit: Callable[[], None] = lambda: None
        if loop:
            inlet.open(self._deliver)
        else:
            background.call(partial(inlet.open, self._deliver))

    @property
    def policy_version(self) -> int | None:
        """The version of the learner's policy, which `max_lag` counts back from. You set it.

        While it is `None`, the feed guesses. An item is then stale if an actor had already recorded
        with a version more than `max_lag` above the item's own, by the time the item was recorded.
        """
        return self._staleness.policy_version

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        self._staleness.policy_version = version

    @property
    def connected(self) -> bool:
        """Whether a collector or the broker is there now."""
        return not self._is_closed and self._inlet.problem is None

    @property
    def problem(self) -> str | None:
        """Why nothing comes now, in words, such as `3 groups wait for more members`.

        It is `None` if data is ready, or if the feed is connected and only waits for the actors.
        """
        if self._is_closed:
            return "the feed is closed"
        if self._error:
            return str(self._error)
        return why_nothing_comes(self._inlet, self._inbox, self.stats)

    @property
    def stats(self) -> FeedStats:
        """A copy of the feed's counts as they stand now."""
        counted = self._inbox.stats
        refused = counted.refused + self._inlet.unreadable
        return replace(counted, refused=refused, **self._reader_counts()._asdict())

    def ack(self, trajectory: Ackable) -> None:
        """Acknowledge data that you have finished with, so that it does not come again.

        You may ack in any order. The call does not wait, and a second ack does nothing.

        Args:
            trajectory: A part, episode, group or rollout that the feed gave, or a list of them.
                An episode's id, a group's id or an `(id, part)` also works, and stands for all
                that the feed has given under that name.

        Raises:
            UsageError: The feed is closed, or the argument is none of these.
        """
        if self._parts.closed:  # saves the call, for each part
            raise UsageError("the feed is closed: what was not acked will come again")
        if self._gives_parts and isinstance(it := trajectory, Trajectory):  # nearly always
            count = self._parts.ack((it.id, it.part, it.first_step, it.length, it.last))
            self._parts.stats.acked += count
            return
        for each in each_given(trajectory):
            self._ack(each)

    def state_dict(self) -> dict[str, Any]:
        """Say what has been acked or skipped, and not yet committed. Save this with your model.

        Pass it to `commit` once it is saved, and to `subscribe` as `resume` after a restart.

        Returns:
            Dicts, lists, text and integers, which JSON or `torch.save` can store.

        Raises:
            UsageError: The feed is not `checkpointed`.
        """
        checkpoints = self._checked_checkpoints()

        def state() -> dict[str, Any]:
            self._report()
            return checkpoints.state()

        return self._call(state)

    # ---- the ways of reading ----

    @property
    def _inbox(self) -> _AnyInbox:
        return self._inboxes[self._choice.get(None, "get")]

    def _choose(self, way: str) -> None:
        """Decide how the feed is read, unless that is decided."""
        self._check_usable()
        if (first := self._choice.setdefault(None, way)) != way:
            raise UsageError(f"this feed is read by {first}(), so {way}() cannot be used on it")

    def _start_soon(self) -> None:
        if not self._is_closed:
            self._loop.call_soon_threadsafe(self._start_reading)

    def _start_reading(self) -> None:
        """On the I/O thread. Parts are ready from the start, so that a first `get(0)` finds one."""
        if (unread := self._unread) is not None:
            self._unread, self._receiving = None, self._inbox
            if self._receiving is not self._parts:
                self._parts.clear()
                self._receiving.deliver(unread)
            self._receiving.start()
            if self._checkpoints:
                self._watch_for_stall()

    def _deliver(self, arrivals: Sequence[Arrival]) -> None:
        if self._unread is not None:
            self._unread += arrivals
        self._receiving.deliver(arrivals)

    def _report(self) -> None:
        """On the I/O thread. Nothing is settled before the first read."""
        if self._choice:
            self._start_reading()
            self._inbox.report()

    def _next_part(self, waker: Waker | None = None) -> Trajectory | None:
        inbox = self._parts
        if not self._gives_parts:
            inbox.keeps_annotations = self._on_annotations is not None
            self._choose("get")
            self._start_soon()
            self._gives_parts = True
        if waker or self._error:
            self._check_usable()
        take = self._take_after_annotations if self._on_annotations else self._take_part
        while taken := take(waker):
            key, record, place = taken
            if record.is_mark:
                inbox.ack(key)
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

    def _take_after_annotations(self, waker: Waker | None) -> TakenPart | None:
        """The annotations that came before a part are passed on before it is given."""
        taken = self._take_part(waker)
        for record, ack in self._parts.take_annotations() if self._on_annotations else ():
            self._on_annotations(decode_annotations(record), ack)  # type: ignore[misc]
        return taken

    def _read_rollouts(self, timeout: float | None) -> Take[Rollout]:
        check_seconds("timeout", timeout)
        if self._workers > 1:
            raise UsageError(
                f"rollouts() needs workers=1, not {self._workers}: "
                "a rollout's parts are spread over all partitions"
            )
        self._choose("rollouts")
        self._start_soon()
        return self._next_rollout

    def _next_rollout(self, waker: Waker) -> Rollout | None:
        inbox = self._rollouts
        self._check_usable()
        while whole := inbox.take(waker):
            mark = whole.mark
            if self._max_lag is not None and self._staleness.is_stale(
                whole.newest_version(), mark.value("created_ns"), self._max_lag
            ):
                inbox.ack((mark.writer, mark.seq))
                inbox.stats.stale += 1
                self._staleness.note_skip("a rollout of", mark.actor_id, self._max_lag)
                continue
            try:
                rollout = assemble_rollout(mark, whole.records())
            except BadMessage as error:
                inbox.ack((mark.writer, mark.seq), (mark, str(error)))
                continue
            inbox.stats.received += 1
            return rollout
        return None

    def _read_episodes(
        self,
        require: str | Iterable[str] | None,
        max_lag: int | None,
        group_timeout: float | None,
        timeout: float | None,
    ) -> Take[Trajectory]:
        take = self._read_units("episodes", require, max_lag, group_timeout, timeout)
        return lambda waker: group[0] if (group := take(waker)) else None

    def _read_units(
        self,
        way: str,
        require: str | Iterable[str] | None,
        max_lag: int | None,
        group_timeout: float | None,
        timeout: float | None,
        keep_short: bool = False,
    ) -> Take[Group]:
        keys, inbox = required_keys(require), cast(UnitInbox, self._inboxes[way])
        check_lag(max_lag)
        check_seconds("group_timeout", group_timeout, above_zero=True)
        check_seconds("timeout", timeout)
        self._choose(way)
        if (first := self._required) is not None and keys != first:
            raise UsageError(f"this feed is read with require={sorted(first)}, which cannot change")
        inbox.assembler.require, inbox.assembler.keep_short = keys, keep_short
        inbox.timeout, self._required = group_timeout, keys
        self._start_soon()
        lag = self._max_lag if max_lag is None else max_lag

        def take(waker: Waker) -> Group | None:
            self._check_usable()
            return inbox.take(waker, self._staleness, lag)

        return take

    def _ack(self, given: Given) -> None:
        inbox = self._inbox
        if isinstance(given, Rollout):
            self._rollouts.stats.acked += self._rollouts.ack(given._mark)
        elif isinstance(inbox, RolloutInbox):
            raise UsageError("this feed is read by rollouts(): ack the rollout itself")
        elif isinstance(given, str):
            self._ack_id(inbox, given)
        elif isinstance(inbox, UnitInbox):
            ids = given._ids if isinstance(given, Group) else [key_of(given)[0]]
            inbox.ack_members(ids)
        elif not isinstance(given, Group):  # which can only be another feed's
            count = inbox.ack(key_of(given))
            inbox.stats.acked += count

    def _ack_id(self, inbox: Inbox | UnitInbox, id: str) -> None:
        if not inbox.ack_id(id) and not self._has_warned_of_id:
            self._has_warned_of_id = True
            log.warning("ack(%s) did nothing: no such id is given and not yet acked", quoted(id))

    def _reader_counts(self) -> ReaderCounts:
        uncommitted = self._checkpoints.uncommitted if self._checkpoints else 0
        if not isinstance(inbox := self._inbox, UnitInbox):
            return ReaderCounts(uncommitted=uncommitted)
        assembler = inbox.assembler
        return ReaderCounts(
            assembler.waiting_for_members, assembler.waiting_for_scores, uncommitted
        )

    # ---- checkpoints ----

    def _checked_checkpoints(self) -> Checkpoints:
        self._check_usable()
        if self._checkpoints is None:
            raise UsageError("this feed has no state: subscribe with checkpointed=True")
        return self._checkpoints

    def _start_commit(
        self, state: object, timeout: float | None, on_end: Callable[[bool], None]
    ) -> None:
        """`on_end` is called once, on the I/O thread."""
        checkpoints = self._checked_checkpoints()
        parsed = parse_state(state, checkpoints.reader)
        checkpoints.check_is_own(parsed)
        check_seconds("timeout", timeout)
        if self._is_closed:
            raise UsageError("the feed is closed: commit that state in a feed that resumes from it")
        self._loop.call_soon_threadsafe(checkpoints.commit, parsed, timeout, on_end)

    def _watch_for_stall(self) -> None:
        """Warns once. A learner that commits only after a read is stuck, and cannot ask why."""
        inlet, inbox = self._inlet, self._inbox
        if inbox.closed:
            return
        if inlet.full_store and self.stats.uncommitted and not (inbox.has_ready or inlet.is_behind):
            log.warning("nothing comes: %s", self.problem)
        else:
            self._loop.call_later(_STALL_CHECK_SECONDS, self._watch_for_stall)

    def _on_error(self, error: Exception) -> None:
        self._error = error
        self._inbox.wake()

    # ---- threads and processes ----

    @property
    def _is_closed(self) -> bool:
        return self._parts.closed  # all inboxes close together

    def _check_usable(self) -> None:
        if self._pid != os.getpid():
            raise UsageError("a feed does not survive a fork: subscribe in the process that reads")
        if self._error:
            raise self._error.with_traceback(None)

    def _on_own_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def _call(self, function: Callable[[], T]) -> T:
        """Run it on the I/O thread."""
        return function() if self._on_own_loop() else background.call(function)

    def _start_closing(self, on_end: Callable[[asyncio.Task[None]], None]) -> None:
        """Takes no lock and never waits. However often it is called, the inlet closes once."""

        def start() -> None:
            self._closing = self._closing or self._loop.create_task(self._close_inlet())
            self._closing.add_done_callback(on_end)

        for inbox in self._inboxes.values():
            inbox.close()
        self._loop.call_soon_threadsafe(start)

    async def _close_inlet(self) -> None:
        try:
            self._unread = None
            self._report()
            await self._inlet.close()
        finally:
            self._cancel_exit()  # not sooner: an exit must wait for a close that is under way
