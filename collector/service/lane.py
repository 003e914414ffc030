"""A lane runs one sink: it is the sink's outbox, and the one place where failures are retried."""

import asyncio
import errno
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from collector.display import printable, quoted
from collector.errors import CollectorError, Unavailable
from collector.ranking import Weights
from collector.service.backlog import Backlog
from collector.sinks.base import Key, Sink
from collector.spool.checkpoint import LaneState
from collector.spool.entry import Entry, route_to
from collector.spool.store import Spool
from collector.tasks import Wakeup
from collector.wire.record import Record

_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.05, 5.0
_PASSING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EIO)
_WARNING_SECONDS = 10.0
# Below half, where quotas begin: a lane that may skip must never be why an actor is held back.
_BEST_EFFORT_SHARE = 3 / 8

Bury = Callable[[str, str, Record], "asyncio.Future[None]"]  # sink, reason, record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SinkPlan:
    name: str  # safe to show; the backlog is stored under it
    make: Callable[[], Sink]
    kind: str = ""
    best_effort: bool = False
    settings: str = ""  # the sink is made anew when these change; they may hold secrets


def _is_passing(error: BaseException) -> bool:
    passing = isinstance(error, Unavailable | TimeoutError | ConnectionError)
    return passing or (isinstance(error, OSError) and error.errno in _PASSING_ERRNOS)


class Lane:
    def __init__(self, name: str, spool: Spool, weights: Weights, bury: Bury) -> None:
        self.name = name
        self.plan: SinkPlan | None = None  # None: it holds the backlog of a sink that is gone
        self.kind = ""  # of its sink, also of one that is gone
        self.until: int | None = None  # set once it gets no new entries
        self.backlog = Backlog(spool, weights)
        self.state = "starting"
        self.problem: str | None = None
        self.last_error: str | None = None
        self.totals: Counter[str] = Counter()
        self.events: Counter[str] = Counter()  # the sink's own
        self.emptied = Wakeup()
        self._spool, self._bury = spool, bury
        self._arrival, self._interruption = Wakeup(), Wakeup()
        self._draining = self._stopping = False
        # The writers with deliveries that no durable checkpoint shows, each with the number of
        # snapshots taken before its latest.
        self._unsaved: dict[bytes, int] = {}
        self._snapshots = 0
        self._failures = self._returns = 0
        self._warned = float("-inf")

    # ---- for the dispatcher ----

    @property
    def required(self) -> bool:
        return self.plan is not None and not self.plan.best_effort and self.until is None

    def offer(self, entries: Sequence[Entry]) -> None:
        if self.until is None:
            route = route_to(self.name)
            self.backlog.add([e for e in entries if not e.route or e.route == route])
            self._arrival.set()

    def shed(self) -> None:
        """If this lane may skip, skip enough that it holds no actor back."""
        if self.required:
            return
        quota = self._spool.quota
        most = int(quota.limit * _BEST_EFFORT_SHARE)
        if self.until is not None:  # its old entries come on top of what the others hold
            most = min(most, quota.limit // 2 - (quota.used - self.backlog.cost))
        self._skip_down_to(most, keep=1)

    def make_room(self) -> None:
        """If this lane may skip, skip half: an actor's record is too large for what is left."""
        if not self.required:
            self._skip_down_to(self.backlog.cost // 2, keep=0)

    def _skip_down_to(self, cost: int, keep: int) -> None:
        if skipped := self.backlog.skip_down_to(cost, keep):
            self.totals["skipped"] += skipped
            self._warn("is too far behind, and has skipped %d so far", self.totals["skipped"])

    def snapshot(self) -> tuple[LaneState, Callable[[], None]]:
        """Its state for a checkpoint, and what to call once that is durable."""
        self._snapshots = number = self._snapshots + 1

        def saved() -> None:
            self._unsaved = {w: n for w, n in self._unsaved.items() if n >= number}

        return LaneState(self.backlog.first_pending(), self.until, self.kind), saved

    def drain(self) -> None:
        """Let the sink finish once it has taken everything."""
        self._draining = True
        self._arrival.set()
        self._interruption.set()

    def stop(self) -> None:
        """Let the sink finish with what it holds."""
        self._stopping = True
        self.drain()

    async def run(self, sink: Sink, prepare: Callable[[], Awaitable[None]] | None) -> None:
        """Run the sink again after every failure, until it has finished."""
        try:
            while not (self._stopping or (self._draining and not self.backlog)):
                try:
                    if prepare:
                        await prepare()
                        prepare = None
                    await sink.run(self)
                    if not self.finished:
                        raise Unavailable("it stopped early")
                except Exception as error:
                    self.give_back()
                    await self._back_off(error)
                self.give_back()
        finally:
            self.give_back()

    def reopen(self) -> None:
        """Before `run` with another sink."""
        self._draining = self._stopping = False
        self.state, self.problem, self.until, self._failures = "starting", None, None, 0

    async def _back_off(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        known = isinstance(error, CollectorError | OSError)
        reason = printable(str(error) if known and str(error) else repr(error), 500)
        if reason != self.last_error or not self._failures:
            log.warning("sink %s: %s", self.name, reason, exc_info=None if known else error)
        self.state = "retrying" if _is_passing(error) else "broken"
        self.problem = self.last_error = reason
        self.totals["retries"] += 1
        self._failures += 1
        longest = _FIRST_BACKOFF_SECONDS * 2 ** min(self._failures - 1, 16)
        jitter = self._spool.host.random.uniform(0.5, 1.0)
        await self._interruption.wait(min(longest, _LONGEST_BACKOFF_SECONDS) * jitter)

    def _warn(self, message: str, *values: object) -> None:
        now = asyncio.get_running_loop().time()
        if now - self._warned > _WARNING_SECONDS:
            self._warned = now
            log.warning(f"sink %s {message}", self.name, *values)

    def status(self) -> dict[str, Any]:
        oldest = self.backlog.oldest
        return {
            "name": self.name,
            "state": self.state,
            "required": self.required,
            "backlog": len(self.backlog),
            "backlog_bytes": self.backlog.cost,
            "oldest_age": max(0.0, self._spool.host.now() - oldest.arrived) if oldest else 0.0,
            **{
                key: self.totals[key] for key in ("delivered", "retries", "skipped", "dead_letters")
            },
            "problem": self.problem,
            "last_error": self.last_error,
            "events": dict(self.events),
        }

    # ---- the outbox ----

    @property
    def finished(self) -> bool:
        return self._stopping or (self._draining and not self.backlog.ranking)

    async def take(self, count: int, size: int, timeout: float | None = None) -> list[Record]:
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        await asyncio.sleep(0)  # a sink that never waits must not keep the loop from the others
        while not self.finished:
            if not self.backlog.ranking:
                if deadline is not None and (loop.time() >= deadline or self._holds_too_much()):
                    break
                await self._arrival.wait(None if deadline is None else deadline - loop.time())
            elif records := await self._load(max(count, 1), size):
                return records
        return []

    def _holds_too_much(self) -> bool:
        """A sink that gathers for a commit must not be why actors wait for room."""
        return bool(self.backlog.taken) and self.backlog.cost >= self._spool.quota.limit // 4

    async def _load(self, count: int, size: int) -> list[Record]:
        backlog, returns = self.backlog, self._returns
        entries = backlog.take(count, size, self._spool.host.now())
        try:
            records = await self._spool.load(entries)
        except BaseException:
            backlog.give_back(entries)
            raise
        if returns != self._returns:  # they were given back meanwhile, behind older ones
            return []
        if None in records:
            self._settle([(e.writer, e.seq) for e in entries if e.damaged])
        taken = backlog.taken
        return [r for r in records if r and (r.writer, r.seq) in taken]

    def delivered(self, keys: Iterable[Key]) -> None:
        if entries := self._settle(keys):
            self.totals["delivered"] += len(entries)
            if self._failures:
                log.info("sink %s delivers again", self.name)
                self._failures = 0
                self.report(None)
            self._unsaved |= dict.fromkeys([entry.writer for entry in entries], self._snapshots)

    async def reject(self, key: Key, reason: str) -> None:
        entry = self.backlog.taken.get(key)
        if entry is None:
            return
        if record := (await self._spool.load([entry]))[0]:
            await self._bury(self.name, reason, record)
            self.totals["dead_letters"] += 1
            self._warn("made a dead letter of %s: %s", quoted(record.id), reason)
        self._settle([key])

    def _settle(self, keys: Iterable[Key]) -> list[Entry]:
        entries = self.backlog.settle(keys)
        if not self.backlog:
            self.emptied.set()
        return entries

    def give_back(self, keys: Iterable[Key] | None = None) -> None:
        taken = self.backlog.taken
        self._returns += 1
        self.backlog.give_back(
            taken.values() if keys is None else [taken[key] for key in keys if key in taken]
        )
        self._arrival.set()

    def charge(self, key: Key, units: int) -> None:
        if entry := self.backlog.taken.get(key):
            self.backlog.ranking.charge(entry.actor_id, units)

    def may_come_again(self, writer: bytes) -> bool:
        return writer in self._unsaved or self.backlog.has_writer(writer)

    def report(self, problem: str | None) -> None:
        if problem is None and self._failures and self.backlog:
            return  # reaching the destination is not yet delivering to it
        if problem != self.problem:
            if problem is None:
                log.info("sink %s is ready", self.name)
            else:
                self._warn("is waiting: %s", problem)
        self.state, self.problem = "waiting" if problem else "ok", problem

    def count(self, event: str, amount: int = 1) -> None:
        self.events[event] += amount
