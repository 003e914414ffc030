"""The rollouts that a feed gives. Gathering stops while a whole one waits for the learner.

A part that no mark has named may still be in a rollout, so it is given up only past a limit.
"""

import asyncio
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from collector.display import format_size, quoted
from collector.feed.blockage import Incomplete
from collector.feed.checkpoints import Checkpoints
from collector.feed.gatherer import REMEMBERED_RUNS, Gatherer
from collector.feed.handover import Waker, drain
from collector.feed.inlet import Inlet
from collector.feed.matching import MAX_WAITING_PARTS, Matcher, RolloutTally, WholeRollout
from collector.feed.rollout import MarkKey
from collector.limits import GIB
from collector.trajectory.ranges import limit_runs
from collector.wire.record import WireRecord

MAX_WAITING_BYTES = 4 * GIB  # of the records of rollouts that are not yet whole
# Past this, the oldest rollouts are forgotten, and come again after a restart; about 400 MB.
MAX_HELD_PARTS = 2_000_000
# These count only the time in which the missing records could have come.
PART_SECONDS = 3600.0  # for a part to get its mark, which is as long as a rollout may take to play
MARK_SECONDS = 300.0  # for a mark to get its parts, which were sent before it
_STALL_SECONDS = 30.0  # without any record, while parts wait
_FIRST_MARK_SECONDS = 60.0  # for which a writer may send parts before its lack of a mark is logged
_SWEEP_SECONDS = 5.0


class RolloutInbox(Gatherer[WholeRollout, Matcher]):
    """Gives each whole rollout once, and acks its parts only after the learner has acked it."""

    _tally: RolloutTally

    def __init__(self, inlet: Inlet, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(inlet, loop, RolloutTally())
        self._held: dict[MarkKey, list[int]] = {}  # the `seq` of each one's parts; oldest first
        self._given: dict[MarkKey, None] = {}  # those that the learner has, and has not yet acked
        self._verdicts: deque[tuple[MarkKey, tuple[WireRecord, str] | None]] = deque()
        self._clock = self._last_arrival = 0.0

    # ---- on any thread ----

    @property
    def waiting_parts(self) -> int:
        return self._tally.waiting_parts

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

    def report(self) -> None:
        super().report()
        if tickets := self._tally.discarded:
            self._tally.discarded = []
            if isinstance(self._inlet, Checkpoints):
                self._inlet.discard(tickets)
            else:
                self._inlet.update((), tickets, ())

    def _new_writer(self) -> Matcher:
        return Matcher(self._tally)

    def _has_room(self) -> bool:
        return not self._waiting

    def _has_verdicts(self) -> bool:
        return bool(self._verdicts)

    def _apply_verdicts(self) -> None:
        for key, refusal in drain(self._verdicts):
            self._settle(key, refusal)

    def _gather(self, record: WireRecord, tickets: Sequence[Any]) -> None:
        tally = self._tally
        if record.is_annotation:
            tally.acked += tickets
            return
        self._writer(record.writer).add(record, tickets, self._clock)
        self._last_arrival = self._clock
        for whole in tally.whole:
            self._held[record.writer, whole.mark.seq] = list(whole.sources)
            self._waiting.append(whole)
            self.wake()
        tally.whole.clear()
        while tally.tickets - tally.waiting_parts > MAX_HELD_PARTS and self._held:
            self._forget_oldest()
        if self._fullness() > 1:
            self._make_room()

    def _settle(self, key: MarkKey, refusal: tuple[WireRecord, str] | None) -> None:
        if (seqs := self._held.pop(key, None)) is None:
            return
        matcher = self._writers[key[0]]
        matcher.settle(seqs)
        if refusal:
            matcher.refuse(*refusal)
            self._tally.count_unused(refusal[0], len(seqs), "their rollout was refused")
        else:
            matcher.settle([key[1]])

    def _forget_oldest(self) -> None:
        writer, seq = key = next(iter(self._held))
        self._writers[writer].forget([*self._held.pop(key), seq])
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
        for matcher in sorted(self._writers.values(), key=share, reverse=True):
            while matcher.waiting_parts and self._fullness() > 0.95:  # so that sorting is rare
                matcher.give_up_oldest(why)

    def _sweep_seconds(self) -> float:
        return _SWEEP_SECONDS

    def _sweep(self) -> None:
        if self._inlet.problem is None and not (self._waiting or self._arrivals):
            self._clock += _SWEEP_SECONDS
        matchers = self._writers
        for matcher in matchers.values():
            if matcher.waiting_parts and self._clock - self._last_arrival >= _STALL_SECONDS:
                self._warn_of_stall(matcher)
            elif not matcher.has_had_mark and matcher.has_waited_since(
                self._clock - _FIRST_MARK_SECONDS
            ):
                self._warn_of_no_mark(matcher)
            matcher.give_up_marks(
                self._clock - MARK_SECONDS, f"its parts did not come in {MARK_SECONDS:g} s"
            )
            while matcher.has_waited_since(self._clock - PART_SECONDS):
                matcher.give_up_oldest(f"no mark named them in {PART_SECONDS:g} s")
        remembered = [runs for each in matchers.values() for runs in (each.settled, each.unwanted)]
        limit_runs(remembered, REMEMBERED_RUNS)

    def _warn_of_stall(self, matcher: Matcher) -> None:
        size, actor = format_size(matcher.waiting_bytes), quoted(matcher.waiting_actor)
        self._tally.warn_once(
            "stall",
            f"{size} of actor {actor} wait for the rest of their rollout, and nothing has come "
            f"for {_STALL_SECONDS:g} s. Check that the actor runs and calls end_rollout. If "
            "`collector status` shows actors held back, their rollouts need a higher --spool-limit",
        )

    def _warn_of_no_mark(self, matcher: Matcher) -> None:
        self._tally.warn_once(
            "no mark",
            f"actor {quoted(matcher.waiting_actor)} has sent steps for {_FIRST_MARK_SECONDS:g} s, "
            "and no rollout yet: the feed gives one only once the actor calls end_rollout",
        )

    def _incomplete(self) -> Iterable[Incomplete]:
        for writer, matcher in self._writers.items():
            for record, seqs in matcher.waiting_records():
                give_up = partial(matcher.give_up_record, record, "the stream was full")
                yield Incomplete([(writer, seq) for seq in seqs], give_up)

    def _let_go(self) -> None:
        super()._let_go()
        self._held.clear()
