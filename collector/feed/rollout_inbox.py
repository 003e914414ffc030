"""Gathers rollouts on a feed's I/O thread, so that the next one arrives while the learner trains.

A part's credit returns as soon as it is gathered, so a rollout may be far larger than the window.
Gathering stops while a whole rollout waits for the learner, and that holds the senders back.

A part that no mark has named may still be in a rollout, so it is given up only past a limit.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

from collector.display import format_size, quoted
from collector.feed.handover import Handover, Waker, drain
from collector.feed.matching import MAX_WAITING_PARTS, Matcher, Tally, WholeRollout
from collector.feed.rollout import MarkKey
from collector.limits import GIB
from collector.trajectory.ranges import limit_runs
from collector.transport.base import Arrival, Inlet
from collector.wire.record import WireRecord

MAX_WAITING_BYTES = 4 * GIB  # of the records of rollouts that are not yet whole
# Past this, the oldest rollouts are forgotten, and come again after a restart; about 400 MB.
MAX_HELD_PARTS = 2_000_000
# These count only the time in which the missing records could have come.
PART_SECONDS = 3600.0  # for a part to get its mark, which is as long as a rollout may take to play
MARK_SECONDS = 300.0  # for a mark to get its parts, which were sent before it
_STALL_SECONDS = 30.0  # without any record, while parts wait
_SWEEP_SECONDS = 5.0
_REMEMBERED_WRITERS = 16_384
_REMEMBERED_RUNS = 200_000


class RolloutInbox(Handover[WholeRollout]):
    """Gives each whole rollout once, and acks its parts only after the learner has acked it."""

    def __init__(self, inlet: Inlet, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(inlet, loop)
        self._arrivals: deque[Arrival] = deque()  # their credit has not returned
        self._tally = Tally()
        self.stats = self._tally.stats
        self._matchers: OrderedDict[bytes, Matcher] = OrderedDict()  # the longest silent first
        self._held: dict[MarkKey, list[int]] = {}  # the `seq` of each one's parts; oldest first
        self._given: dict[MarkKey, None] = {}  # those that the learner has, and has not yet acked
        self._verdicts: deque[tuple[MarkKey, tuple[WireRecord, str] | None]] = deque()
        self._clock = self._last_arrival = 0.0
        self._sweeper: asyncio.TimerHandle | None = None

    # ---- on any thread ----

    def take(self, waker: Waker | None = None) -> WholeRollout | None:
        """The next rollout. If there is none, `waker` is called once when that may have changed."""
        if whole := self._pop(waker):
            self._given[whole.mark.writer, whole.mark.seq] = None
            self._loop.call_soon_threadsafe(self.report)
        return whole

    def ack(self, key: MarkKey, refusal: tuple[WireRecord, str] | None = None) -> bool:
        """False if it was not given, or was acked before. `refusal` is its mark, and the reason."""
        try:
            del self._given[key]
        except KeyError:
            return False
        self._verdicts.append((key, refusal))
        self._plan_report()
        return True

    # ---- on the I/O thread ----

    def deliver(self, arrivals: Sequence[Arrival]) -> None:
        if not self.closed:
            self._arrivals += arrivals
            self._sweeper = self._sweeper or self._loop.call_later(_SWEEP_SECONDS, self._sweep)
            self._loop.call_soon(self.report)

    def report(self) -> None:
        was_closed = self.closed  # before the last acks are read
        for key, refusal in drain(self._verdicts):
            self._settle(key, refusal)
        taken: list[Any] = []
        while self._arrivals and not (self._waiting or self.closed):
            record, tickets = self._arrivals.popleft()
            taken += tickets
            self._gather(record, tickets)
        tally = self._tally
        acked, refused, tally.acked, tally.refused = tally.acked, tally.refused, [], []
        if taken or acked or refused:
            self._inlet.update(taken, acked, refused)
        if was_closed:
            self._let_go()

    def _has_news(self) -> bool:
        return bool(self._verdicts or (self._arrivals and not self._waiting))

    def _gather(self, record: WireRecord, tickets: Sequence[Any]) -> None:
        tally, matchers = self._tally, self._matchers
        if record.is_annotation:
            tally.acked += tickets
            return
        matcher = matchers[record.writer] = matchers.get(record.writer) or Matcher(tally)
        matchers.move_to_end(record.writer)
        matcher.add(record, tickets, self._clock)
        self._last_arrival = self._clock
        for whole in tally.whole:
            self._held[record.writer, whole.mark.seq] = list(whole.sources)
            self._waiting.append(whole)
            self._wake()
        tally.whole.clear()
        while tally.tickets - tally.waiting_parts > MAX_HELD_PARTS and self._held:
            self._forget_oldest()
        if self._fullness() > 1:
            self._make_room()

    def _settle(self, key: MarkKey, refusal: tuple[WireRecord, str] | None) -> None:
        if (seqs := self._held.pop(key, None)) is None:
            return
        matcher = self._matchers[key[0]]
        matcher.settle(seqs)
        if refusal:
            matcher.refuse(*refusal)
            self._tally.count_unused(refusal[0], len(seqs), "their rollout was refused")
        else:
            matcher.settle([key[1]])

    def _forget_oldest(self) -> None:
        writer, seq = key = next(iter(self._held))
        self._matchers[writer].forget([*self._held.pop(key), seq])
        self._given.pop(key, None)
        self._tally.warn_once(
            "forgotten",
            f"over {MAX_HELD_PARTS} parts are not acked: the feed forgets the oldest rollouts, "
            "which come again after a restart even if they are acked later",
        )

    def _fullness(self) -> float:
        tally = self._tally
        # Tickets beyond those of the held can only be repeats of what waits.
        parts = max(tally.waiting_parts, tally.tickets - MAX_HELD_PARTS)
        return max(tally.waiting_bytes / MAX_WAITING_BYTES, parts / MAX_WAITING_PARTS)

    def _make_room(self) -> None:
        """Whoever holds the most pays, so that one that never ends a rollout costs no other."""

        def share(each: Matcher) -> float:
            return each.waiting_bytes / MAX_WAITING_BYTES + each.waiting_parts / MAX_WAITING_PARTS

        why = f"over {format_size(MAX_WAITING_BYTES)} or {MAX_WAITING_PARTS} parts were waiting"
        for matcher in sorted(self._matchers.values(), key=share, reverse=True):
            while matcher.waiting_parts and self._fullness() > 0.95:  # so that sorting is rare
                matcher.give_up_oldest(why)

    def _sweep(self) -> None:
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        if self._inlet.problem is None and not (self._waiting or self._arrivals):
            self._clock += _SWEEP_SECONDS
        matchers = self._matchers
        for matcher in matchers.values():
            if matcher.waiting_parts and self._clock - self._last_arrival >= _STALL_SECONDS:
                self._warn_of_stall(matcher)
            matcher.give_up_marks(
                self._clock - MARK_SECONDS, f"its parts did not come in {MARK_SECONDS:g} s"
            )
            while matcher.has_waited_since(self._clock - PART_SECONDS):
                matcher.give_up_oldest(f"no mark named them in {PART_SECONDS:g} s")
        idle = [writer for writer, matcher in matchers.items() if matcher.is_idle]
        for writer in idle[:-_REMEMBERED_WRITERS]:
            del matchers[writer]
        remembered = [runs for each in matchers.values() for runs in (each.settled, each.unwanted)]
        limit_runs(remembered, _REMEMBERED_RUNS)
        self.report()

    def _warn_of_stall(self, matcher: Matcher) -> None:
        size, actor = format_size(matcher.waiting_bytes), quoted(matcher.waiting_actor)
        self._tally.warn_once(
            "stall",
            f"{size} of actor {actor} wait for the rest of their rollout, and nothing has come "
            f"for {_STALL_SECONDS:g} s. If `collector status` shows actors held back, their "
            "rollouts need a higher --spool-limit",
        )

    def _let_go(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        for table in (self._arrivals, self._held, self._matchers):
            table.clear()
