"""A lane runs one sink: it is the sink's outbox, and the one place where failures are retried."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from collector.errors import Unavailable
from collector.ranking import Weights
from collector.service.backlog import Backlog, Portion
from collector.service.commits import Commits
from collector.service.lane_state import (
    ENDS_WHEN_EMPTY,
    GIVES_RECORDS,
    REMOVED,
    LaneEvent,
    LaneState,
)
from collector.service.readers import Readers
from collector.service.sink_health import SinkHealth
from collector.sinks.base import Key, Sink
from collector.spool.checkpoint import SavedLane
from collector.spool.entry import Entry, route_to
from collector.spool.store import Spool
from collector.tasks import Backoff, Wakeup, first_error
from collector.transport.base import StreamLag
from collector.wire.news import FeedCommit, ReaderCounts, SinkNews
from collector.wire.record import WireRecord
from collector.wire.subsets import subset

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
_STALL_SECONDS = 2.0  # a receiver that settles sooner than this is merely the slowest stage
_GOODBYE_SECONDS = 0.25  # for a sink that holds nothing, to close in its own way
_COMMIT_SECONDS = 2.0  # the end of a drain, in which a sink gets no more and only settles
_CANCEL_SECONDS = 2.0  # for a cancelled sink to end
# Below half, where quotas begin: a lane that may skip must never be why an actor is held back.
_BEST_EFFORT_SHARE = 3 / 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SinkPlan:
    """One sink of the settings, and how to make it."""

    name: str  # safe to show; the backlog is stored under it
    make: Callable[[], Sink]
    kind: str = ""
    best_effort: bool = False
    settings: str = ""  # the sink is made anew when these change; they may hold secrets


class Lane:
    """One sink's backlog, the sink itself, and the task that runs it.

    - A part leaves the backlog only when the sink has settled it, when it has become a dead
      letter, or when a lane that may skip has counted it as skipped.
    - Whenever the sink's run ends, all that it had taken goes back, in its old order.
    - A sink that fails is run again after a pause, for ever.
    - A sink that was given to `start` is closed exactly once, when its task has ended.

    `state` says where the lane is in its life (`lane_state.py`). `health` is what users are told
    of its sink (`sink_health.py`).
    """

    def __init__(self, name: str, spool: Spool, weights: Weights) -> None:
        self.name = name
        self.state = LaneState.IDLE
        self.plan: SinkPlan | None = None  # None until it has had a sink in this process
        self.kind = ""
        self.commits = Commits(spool)
        self.backlog = Backlog(spool, weights, self.commits.parts)
        self.readers = Readers()
        self.health = SinkHealth()
        self._spool = spool
        self._task: asyncio.Task[None] | None = None
        self._last_serial = 0  # of the records that a removed sink is still owed
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, spool.host.random)
        self._arrival, self._state_changed, self._emptied = Wakeup(), Wakeup(), Wakeup()
        self._flush_through = 0  # the last serial that `flush` waits for, while it waits
        self._flush_progress = Wakeup()
        # The writers with deliveries that no durable checkpoint shows, each with the number of
        # snapshots taken before its latest.
        self._unsaved: dict[bytes, int] = {}
        self._snapshots = self._give_backs = 0

    # ---- its life ----

    @property
    def is_removed(self) -> bool:
        return self.state in REMOVED

    @property
    def has_sink(self) -> bool:
        return self.state not in (LaneState.IDLE, LaneState.PARKED)

    @property
    def required(self) -> bool:
        return self.plan is not None and not self.plan.best_effort and not self.is_removed

    def start(
        self, plan: SinkPlan, sink: Sink, prepare: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Take over a sink. `prepare`, if that is still to do, is retried like a delivery."""
        self.name, self.kind, self.plan = plan.name, plan.kind, plan
        self.health.note_start(plan.name)
        self._backoff.reset()
        self._change(LaneEvent.START)
        self._state_changed = Wakeup()
        self._task = asyncio.create_task(self._run(sink, prepare))
        self._task.add_done_callback(lambda task: self._on_task_ended(task, sink))

    def remove(self) -> None:
        """Take no new records. The sink still delivers those that are here."""
        self._last_serial = self._spool.durable
        self._change(LaneEvent.REMOVE)

    def park(self, saved: SavedLane) -> None:
        """At the start, keep the backlog of a sink that is not in the settings."""
        self.remove()
        self.kind = saved.kind
        self._last_serial = self._last_serial if saved.until is None else saved.until
        self.health.note_absence(self.name)

    def restore(self) -> None:
        self._change(LaneEvent.RESTORE)

    async def drain(self, seconds: float) -> None:
        """Deliver until the backlog is empty or the time is up, and then stop."""
        now = asyncio.get_running_loop().time
        deadline = now() + seconds
        last_call = deadline - min(_COMMIT_SECONDS, seconds / 4)
        self._change(LaneEvent.DRAIN)
        while self.has_sink and self.backlog and now() < last_call:
            await self._emptied.wait(last_call - now())
        await self.stop(deadline - now())

    async def stop(self, seconds: float) -> None:
        """Give the sink this long to settle what it holds, and then cancel it."""
        self._change(LaneEvent.STOP)
        await self._await_task(max(seconds, 0) if self.backlog.taken else _GOODBYE_SECONDS)
        self.cancel()
        await self.cancelled()

    def cancel(self) -> None:
        self._change(LaneEvent.STOP)
        if self._task:
            self._task.cancel()

    async def cancelled(self) -> None:
        """After `cancel`, wait a short while for the sink to end, and go on without it."""
        await self._await_task(_CANCEL_SECONDS)
        self._let_go_of_task()

    async def _await_task(self, seconds: float) -> None:
        if self._task:
            await asyncio.wait([self._task], timeout=seconds)

    def _change(self, event: LaneEvent) -> None:
        if (state := self.state.after(event)) is not self.state:
            self.state = state
            self._arrival.set()
            self._state_changed.set()

    async def _run(self, sink: Sink, prepare: Callable[[], Awaitable[None]] | None) -> None:
        while not self.finished:
            try:
                if prepare:
                    await prepare()
                    prepare = None
                await sink.run(self)
                if not self.finished:
                    raise Unavailable("it ended with parts still to deliver")
            except Exception as error:
                self.give_back()
                self._note_failure(first_error(error))
                await self._state_changed.wait(self._backoff.next_pause())
            self.give_back()

    def _on_task_ended(self, task: "asyncio.Task[None]", sink: Sink) -> None:
        if task is self._task:
            self._let_go_of_task()
        if not task.cancelled() and (error := task.exception()):
            self._note_failure(error)
        sink.close()

    def _let_go_of_task(self) -> None:
        self._task, self.readers = None, Readers()
        self.health.cancel_wait_warning()
        self.give_back()
        self._change(LaneEvent.SINK_ENDED)

    def _note_failure(self, error: BaseException) -> None:
        self.health.note_failure(error, is_first=not self._backoff.failures)
        self._flush_progress.set()

    # ---- its backlog ----

    def offer(self, entries: Sequence[Entry]) -> None:
        if not self.is_removed:
            route = route_to(self.name)
            for entry in entries:
                if not entry.route or entry.route == route:
                    self.backlog.add(entry)
            self._arrival.set()

    async def flush(self) -> None:
        """Have the sink settle all that is here now, without gathering more first.

        Raises `Unavailable` if the sink fails meanwhile. One call at a time.
        """
        self._flush_through, failures = self._spool.durable, self.health.failures
        self._arrival.set()
        try:
            while self._owes_flush():
                if self.health.failures > failures:
                    raise Unavailable(f"the sink {self.name} fails: {self.health.last_error}")
                await self._flush_progress.wait()
        finally:
            self._flush_through = 0

    def _owes_flush(self) -> bool:
        oldest = self.backlog.oldest
        return oldest is not None and oldest.serial <= self._flush_through

    @property
    def fills_spool(self) -> bool:
        """Whether actors wait for room because its sink holds on to what it has taken."""
        backlog = self.backlog
        holds_most = bool(backlog.taken) and 2 * backlog.cost >= self._spool.quota.used
        return holds_most and not backlog.ranking and self._spool.holds_actors_back()

    def skip_if_behind(self) -> None:
        """If this lane may skip, skip enough that it holds no actor back."""
        if self.required:
            return
        quota = self._spool.quota
        most = int(quota.limit * _BEST_EFFORT_SHARE)
        if self.is_removed:  # its old entries come on top of what the others hold
            most = min(most, quota.limit // 2 - (quota.used - self.backlog.cost))
        self._skip_down_to(most, keep=1)

    def make_room(self) -> None:
        """If this lane may skip, skip half: an actor's record is too large for what is left."""
        if not self.required:
            self._skip_down_to(self.backlog.cost // 2, keep=0)

    def _skip_down_to(self, cost: int, keep: int) -> None:
        if skipped := self.backlog.skip_down_to(cost, keep):
            self.health.note_skipped(skipped)
            self._flush_progress.set()

    def snapshot(self) -> tuple[SavedLane, Callable[[], None]]:
        """What a checkpoint keeps of it, and what to call once that is durable."""
        self._snapshots = number = self._snapshots + 1
        commits, commits_saved = self.commits.snapshot(self.backlog.has_writer)

        def saved() -> None:
            commits_saved()
            self._unsaved = {w: n for w, n in self._unsaved.items() if n >= number}

        until = self._last_serial if self.is_removed else None
        serials, settled_parts = self.backlog.first_pending()
        return SavedLane(serials, until, self.kind, settled_parts, commits), saved

    def status(self) -> dict[str, Any]:
        stall, health = self._stall(), self.health
        return {
            "name": self.name,
            "state": "stalled" if stall else health.state,
            "required": self.required,
            "backlog": len(self.backlog),
            "backlog_bytes": self.backlog.cost,
            "unsent": self.backlog.ranking.count,
            "unacked": len(self.backlog) - self.backlog.ranking.count,
            "oldest_age": self._oldest_age(),
            "delivered": health.delivered,
            "retries": health.failures,
            "skipped": health.skipped,
            "dead_letters": health.dead_letters,
            "problem": health.problem or stall,
            "last_error": health.last_error,
            "last_error_age": health.last_error_age,
            "events": dict(health.events),
            **self.readers.status(self._spool.host.now(), is_connected=health.state == "ok"),
        }

    @property
    def problem(self) -> str | None:
        return self.health.problem or self._stall()

    def _stall(self) -> str | None:
        """Why actors wait for a receiver that is there, and has been sent everything."""
        if self.health.state == "ok" and self._oldest_age() > _STALL_SECONDS and self.fills_spool:
            return self.readers.why_spool_is_full(len(self.backlog))
        return None

    def _oldest_age(self) -> float:
        oldest = self.backlog.oldest
        return max(0.0, self._spool.host.now() - oldest.arrived) if oldest else 0.0

    # ---- the outbox, as `sinks/base.py` describes it ----

    @property
    def finished(self) -> bool:
        if self.state in ENDS_WHEN_EMPTY:
            return not self.backlog.ranking
        return self.state not in GIVES_RECORDS

    async def take(
        self, count: int, size: int, timeout: float | None = None, *, cut: bool = False
    ) -> list[WireRecord]:
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        await asyncio.sleep(0)  # a sink that never waits must not keep the loop from the others
        while not self.finished:
            if not self.backlog.ranking:
                if deadline is not None and (loop.time() >= deadline or self._must_settle()):
                    break
                await self._arrival.wait(None if deadline is None else deadline - loop.time())
            elif records := await self._load(max(count, 1), size, cut):
                return records
        return []

    def _must_settle(self) -> bool:
        """A sink that gathers for a commit must not keep actors waiting for room, or a flush."""
        holds_much = self.backlog.cost >= self._spool.quota.limit // 4
        return bool(self.backlog.taken) and (holds_much or self._owes_flush())

    async def _load(self, count: int, size: int, cut: bool) -> list[WireRecord]:
        backlog, give_backs = self.backlog, self._give_backs
        portions = backlog.take(count, size, self._spool.host.now(), cut=cut)
        if not backlog:  # all that it had was committed
            self._emptied.set()
        try:
            loaded = await self._spool.load([portion.entry for portion in portions])
        except BaseException:
            backlog.give_back(portions)
            raise
        if give_backs != self._give_backs:  # they were given back meanwhile, behind older ones
            return []
        records = []
        for portion, record in zip(portions, loaded, strict=True):
            if not backlog.is_taken(portion):  # it was skipped meanwhile
                continue
            if record:
                records.append(self._record_of(portion, record))
            else:
                self._settle(portion.key, None)
        return records

    def _record_of(self, portion: Portion, whole: WireRecord) -> WireRecord:
        if portion.count == whole.count:
            return whole
        self._spool.keep_at_hand(portion.entry, whole)
        return subset(whole, [portion.places])

    def delivered(self, keys: Iterable[Key]) -> None:
        self.delivered_parts((key, None) for key in keys)

    def delivered_parts(self, shares: Iterable[tuple[Key, range | None]]) -> None:
        count = 0
        for key, parts in shares:
            if settled := self._settle(key, parts):
                count += settled
                self._unsaved[key[0]] = self._snapshots
        self.health.delivered += count
        if count and self._backoff.failures:
            log.info("sink %s delivers again", self.name)
            self._backoff.reset()
            self.report(None)

    async def reject(self, key: Key, reason: str, parts: range | None = None) -> None:
        if (portion := self.backlog.taken.get(key)) is None:
            return
        whole = (await self._spool.load([portion.entry]))[0]
        for place in range(portion.count) if parts is None else parts:
            if not self.backlog.is_taken(portion):
                break
            if whole:
                letter = subset(whole, [portion.places[place : place + 1]])
                await self._spool.dead_letters.write(self.name, reason, letter)
                self.health.note_dead_letter(letter.id, reason)
            if self.backlog.is_taken(portion):
                self._settle(key, range(place, place + 1))

    def _settle(self, key: Key, parts: range | None) -> int:
        count = self.backlog.settle(key, parts)
        if not self.backlog:
            self._emptied.set()
        if self._flush_through:
            self._flush_progress.set()
        return count

    def give_back(self, keys: Iterable[Key] | None = None) -> None:
        taken = self.backlog.taken
        self._give_backs += 1
        self.backlog.give_back(
            taken.values() if keys is None else [taken[key] for key in keys if key in taken]
        )
        self._arrival.set()

    def charge(self, key: Key, units: int) -> None:
        if portion := self.backlog.taken.get(key):
            self.backlog.ranking.charge(portion.actor_id, units)

    def may_come_again(self, writer: bytes) -> bool:
        return writer in self._unsaved or self.backlog.has_writer(writer)

    def news(self) -> SinkNews:
        has_more = bool(self.backlog.ranking)
        return SinkNews(self.commits.source, self.commits.number, has_more, self.fills_spool)

    async def commit(self, commit: FeedCommit) -> None:
        await self.commits.store(commit)

    def note_reader(self, counts: ReaderCounts) -> None:
        self.readers.counts = counts

    def note_lag(self, lag: StreamLag) -> None:
        self.readers.lag = lag

    def report(self, problem: str | None) -> None:
        if problem is not None:
            self.health.note_wait(problem)
        elif not (self._backoff.failures and self.backlog):  # else it has yet to deliver again
            self.health.note_ready()

    def count(self, event: str, amount: int = 1) -> None:
        self.health.events[event] += amount
