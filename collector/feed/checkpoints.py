"""Keeps a feed's acks from their senders until the learner has saved them with its model.

It stands between the inlet and the inbox, so every way of reading gets it. A part that the inbox
acks goes through three states:

    uncommitted   it is in every state that is taken, and its ticket is kept
    committing    a state with it was passed to `commit`; it is still in every state
    committed     its source has stored that; it leaves later states, and its ticket is acked

In all three, it is hidden from the inbox if it comes again. So after a crash each part is covered
either by the saved state or by its source, whether or not the last commit got through.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice, repeat
from operator import itemgetter
from typing import Any, TypeAlias

from collector.display import counted
from collector.errors import CollectorError, UsageError
from collector.feed.blockage import Blockage
from collector.feed.inlet import Arrival, CommitInlet
from collector.feed.state import FeedState
from collector.trajectory.ranges import runs_of
from collector.wire.news import MAX_COMMIT_RUNS, FeedCommit, ReaderCounts
from collector.wire.part_set import PartSet, Run, pack_runs, parse_runs
from collector.wire.subsets import subset

COMMIT_SECONDS = 10.0  # that `commit` waits by default
REMEMBERED_RUNS = 100_000  # of committed parts, which their source no longer sends anyway

_Ticket: TypeAlias = tuple[Any, bytes, bytes, int]  # the inlet's own, source, writer, `seq`
_OnEnd: TypeAlias = Callable[[bool], None]
_OWN, _ORIGIN, _SEQ = itemgetter(0), itemgetter(1, 2), itemgetter(3)

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _CommitSource:
    """One collector's sink, or the broker. A large commit goes to it in several *pieces*."""

    uncommitted: PartSet = field(default_factory=PartSet)  # with those that are committing
    tickets: list[_Ticket] = field(default_factory=list)  # of those
    unsent: PartSet = field(default_factory=PartSet)  # committing, and in no piece yet
    is_sending: bool = False
    wanted: int = 0  # the number of the latest commit that is for it
    stored: int = 0  # of the latest that it has stored whole
    is_known: bool = False  # it has been heard from
    missed: int = 0  # the number of the latest commit that ended while it was away


@dataclass(eq=False)
class _Waiter:
    """A call of `commit` that has not returned."""

    number: int
    on_end: _OnEnd
    timer: asyncio.TimerHandle | None = None


class Checkpoints:
    """An inlet that passes acks on only once they are committed. Runs on the I/O thread."""

    def __init__(
        self, inlet: CommitInlet, resume: FeedState | None, on_error: Callable[[Exception], None]
    ) -> None:
        self.reader_counts: Callable[[], ReaderCounts] = ReaderCounts
        self.uncommitted = 0  # the parts whose tickets are kept
        self._inlet, self._on_error = inlet, on_error
        self._resumed = resume.number if resume else None
        self._number = self._resumed or 0  # the highest that is known
        self._first_number: int | None = None  # of the states that this feed has numbered
        self._acked = PartSet()  # in any of the three states
        self._sources: defaultdict[bytes, _CommitSource] = defaultdict(_CommitSource)
        self._waiters: list[_Waiter] = []
        self._has_ended = False  # by an error, or by closing
        for source, parts in resume.sources.items() if resume else ():
            self._acked.add(parts)
            self._sources[source].uncommitted = parts
        inlet.committer, inlet.reader_counts = self, lambda: self.reader_counts()

    @property
    def reader(self) -> str:
        return self._inlet.reader

    def state(self) -> dict[str, Any]:
        # Until a source has accepted the resumed state, a new number could hide that it is too old.
        if self._resumed is None or any(source.is_known for source in self._sources.values()):
            # By the clock too, so that a run which went on from an older state counts as later.
            self._number = max(self._number + 1, time.time_ns() // 1000)
            self._first_number = self._first_number or self._number
        sources = {name: source.uncommitted for name, source in self._sources.items()}
        return FeedState(self.reader, self._number, sources).as_dict()

    def check_is_own(self, state: FeedState) -> None:
        """On any thread. Another run's state may cover what this one has not trained on."""
        is_before_resume = state.number <= (self._resumed or 0)
        first = self._first_number
        if not (is_before_resume or (first and first <= state.number <= self._number)):
            raise UsageError(
                "this feed neither gave that state nor resumed from it or a later one, so it may "
                "cover data that this run has not trained on: pass it to subscribe as resume="
            )

    def commit(self, state: FeedState, timeout: float | None, on_end: _OnEnd) -> None:
        """`on_end` hears whether all sources have stored it in time."""
        if self._has_ended:
            on_end(False)
            return
        for name in state.sources.keys() | filter(self._inlet.is_connected, self._sources):
            source, parts = self._sources[name], state.sources.get(name, ())
            self._acked.add(parts)
            source.unsent.add(parts)
            source.wanted = max(source.wanted, state.number)
            if not source.is_sending:
                self._send_piece(name, source)
        self._waiters.append(waiter := _Waiter(state.number, on_end))
        if timeout is not None:
            waiter.timer = asyncio.get_running_loop().call_later(timeout, self._tell, waiter)
        self._tell_waiters()

    def _tell(self, waiter: _Waiter) -> None:
        self._waiters.remove(waiter)
        if waiter.timer:
            waiter.timer.cancel()
        lacking = self._lacking(waiter.number)
        if not self._has_ended:
            self._note_absence(lacking, waiter.number)
        waiter.on_end(not lacking)

    def _note_absence(self, lacking: list[bytes], number: int) -> None:
        away = [self._sources[name] for name in lacking if not self._inlet.is_connected(name)]
        if not all(source.missed for source in away):
            log.warning(
                "a commit cannot reach %s, so commit() returns False for now. Nothing is lost. "
                "If a collector's spool is gone for good, commit and restart with resume=None",
                counted(len(away), "sender"),
            )
        for source in away:
            source.missed = max(source.missed, number)

    def _lacking(self, number: int) -> list[bytes]:
        return [name for name, it in self._sources.items() if it.stored < min(number, it.wanted)]

    def _tell_waiters(self) -> None:
        for waiter in self._waiters.copy():
            lacking = self._lacking(waiter.number)
            if self._has_ended or not any(self._waits_for(waiter, name) for name in lacking):
                self._tell(waiter)

    def _waits_for(self, waiter: _Waiter, name: bytes) -> bool:
        """A source that is gone for good must not cost every later commit its timeout.

        But a caller that repeats a commit, or that sets no timeout, has asked to wait.
        """
        has_missed_an_earlier = 0 < self._sources[name].missed < waiter.number
        return not has_missed_an_earlier or waiter.timer is None or self._inlet.is_connected(name)

    def _send_piece(self, name: bytes, source: _CommitSource) -> None:
        runs = list(islice(source.unsent, MAX_COMMIT_RUNS))
        source.unsent.discard(runs)
        source.is_sending = True
        self._inlet.commit(name, FeedCommit(source.wanted, pack_runs(runs)))

    # ---- as the inlet's committer ----

    def on_source(self, source: bytes, number: int, committed: Iterable[Run] = ()) -> None:
        known = self._sources[source]
        if not known.is_known and self._resumed is not None and number > self._resumed:
            self._fail(
                UsageError(
                    "the state that the feed resumes from is older than the last commit, so what "
                    "was trained on in between is gone: resume from the latest checkpoint, or "
                    "pass resume=None to go on from the last commit"
                )
            )
            return
        known.is_known, known.missed = True, 0
        self._number = max(self._number, number)
        self._acked.add(committed)

    def on_stored(self, source: bytes, commit: FeedCommit) -> None:
        known, parts = self._sources[source], PartSet(parse_runs(commit.runs))
        known.uncommitted.discard(parts)
        done, known.tickets, known.is_sending = known.tickets, [], False
        if known.uncommitted:
            done, known.tickets = _divided(done, [parts])
        self.uncommitted -= len(done)
        self._inlet.update((), list(map(_OWN, done)), ())
        if not known.unsent:
            known.stored = commit.number
        if known.stored < known.wanted or known.unsent:
            self._send_piece(source, known)
        self._forget_oldest()
        self._tell_waiters()

    def on_failure(self, reason: str) -> None:
        self._fail(CollectorError(f"checkpointed=True cannot work: {reason}"))

    def _fail(self, error: Exception) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._on_error(error)
            self._tell_waiters()

    def _forget_oldest(self) -> None:
        if sum(own.run_count for own in self._acked.by_writer.values()) > 2 * REMEMBERED_RUNS:
            newest = reversed(self._acked.newest(REMEMBERED_RUNS))
            self._acked = PartSet(chain(newest, *(s.uncommitted for s in self._sources.values())))

    # ---- as the inbox's inlet ----

    @property
    def problem(self) -> str | None:
        return self._inlet.problem

    @property
    def is_behind(self) -> bool:
        return self._inlet.is_behind

    @property
    def full_store(self) -> str | None:
        return self._inlet.full_store

    @property
    def unreadable(self) -> int:
        return self._inlet.unreadable

    @property
    def blockage(self) -> Blockage | None:
        return self._inlet.blockage

    def message_of(self, ticket: _Ticket) -> int:
        return self._inlet.message_of(ticket[0])

    def open(self, deliver: Callable[[Sequence[Arrival]], None]) -> None:
        self._deliver = deliver
        self._inlet.open(self._pass_on)

    def update(
        self,
        taken: Sequence[_Ticket],
        acked: Sequence[_Ticket],
        refused: Sequence[tuple[_Ticket, str]],
    ) -> None:
        self._keep(acked)
        if taken or refused:
            self._inlet.update(list(map(_OWN, taken)), (), [(t[0], why) for t, why in refused])

    def discard(self, tickets: Sequence[_Ticket]) -> None:
        """Ack these at once. The learner would never get them, whatever state it resumed from."""
        self._inlet.update((), list(map(_OWN, tickets)), ())

    async def close(self) -> None:
        try:
            await self._inlet.close()
        finally:
            self._has_ended = True
            self._tell_waiters()

    def _keep(self, tickets: Sequence[_Ticket]) -> None:
        self.uncommitted += len(tickets)
        for (name, writer), alike in groupby(tickets, _ORIGIN):
            source, own = self._sources[name], list(alike)
            runs = [(writer, r.start, r.stop - 1) for r in runs_of(sorted(set(map(_SEQ, own))))]
            source.tickets += own
            source.uncommitted.add(runs)
            self._acked.add(runs)

    def _pass_on(self, arrivals: Sequence[Arrival]) -> None:
        if self._has_ended:
            return
        new: list[Arrival] = []
        for record, own in arrivals:
            source, writer, seqs = self._inlet.source_of(own[0]), record.writer, record.seqs
            tickets = list(zip(own, repeat(source), repeat(writer), seqs))
            places = self._acked.places_missing(writer, seqs)
            if sum(map(len, places)) < record.count:
                self._hide([t for t in tickets if self._acked.has(writer, t[3])])
                tickets = [tickets[place] for place in chain(*places)]
            if tickets:
                new.append((subset(record, places), tickets))
        self._deliver(new)

    def _hide(self, tickets: list[_Ticket]) -> None:
        """These have come again after their ack."""
        waiting, committed = _divided(tickets, [s.uncommitted for s in self._sources.values()])
        self._keep(waiting)
        self._inlet.update(list(map(_OWN, tickets)), list(map(_OWN, committed)), ())


def _divided(tickets: list[_Ticket], sets: list[PartSet]) -> tuple[list[_Ticket], list[_Ticket]]:
    """Those whose parts are in any of the sets, and the others."""
    inside: list[_Ticket] = []
    for parts in sets:
        outside: list[_Ticket] = []
        for ticket in tickets:
            (inside if parts.has(ticket[2], ticket[3]) else outside).append(ticket)
        tickets = outside
    return inside, tickets
