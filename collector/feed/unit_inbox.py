"""The episodes or groups that a feed gives: what waits, what the learner holds, and its acks.

A timeout counts only the time in which the feed is connected, and is applied only when the feed has
caught up. Otherwise what is missing may just be further back in a backlog.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from collector.display import printable, quoted
from collector.errors import DamagedData
from collector.feed.assembler import UnitAssembler
from collector.feed.blockage import Incomplete
from collector.feed.gatherer import REMEMBERED_RUNS, Gatherer
from collector.feed.handover import Waker, drain
from collector.feed.inlet import Inlet
from collector.feed.pace import Pace
from collector.feed.payloads import Payloads
from collector.feed.skips import SkipLog
from collector.feed.staleness import Staleness
from collector.feed.tickets import Tally, WriterTickets
from collector.feed.units import Group, PartId, Unit, held_parts
from collector.trajectory.grouper import GROUP_TIMEOUT
from collector.trajectory.ranges import limit_runs
from collector.wire.codec import decode_annotations
from collector.wire.record import WireRecord

EPISODE_SECONDS = 3600.0  # without a part, after which an episode is taken as it stands
MAX_WAITING_PARTS = 500_000  # with annotations; about 600 MB of Python objects when full
# Past this, the oldest units are forgotten, and come again after a restart; about 200 MB.
MAX_HELD_PARTS = 500_000
_LEAST_READY, _MOST_READY = 2, 1024
_LEAST_SWEEP_SECONDS, _MOST_SWEEP_SECONDS = 0.01, 1.0


class UnitInbox(Gatherer[Unit, WriterTickets]):
    """Gives each unit once, and acks its parts and annotations only after the learner has."""

    def __init__(self, inlet: Inlet, loop: asyncio.AbstractEventLoop, *, by_group: bool) -> None:
        super().__init__(inlet, loop, Tally())
        self.noun = "group" if by_group else "episode"
        self.timeout: float | None = GROUP_TIMEOUT
        self._payloads = Payloads()
        self.assembler = UnitAssembler(
            self._payloads, self._on_ready, self._on_unused, by_group=by_group
        )
        self._unsettled: dict[Unit, None] = {}  # those that are ready or held; oldest first
        self._held: dict[Unit, set[str]] = {}  # by the learner, each with its unacked members
        self._given: dict[str, Unit] = {}  # by those members
        # What was acked or skipped; or refused, with the reason.
        self._verdicts: deque[tuple[Unit, str | None]] = deque()
        self._taken: deque[None] = deque()  # an entry for each unit taken since the last report
        self._pace, self._skips = Pace(), SkipLog()
        self._swept = self._away_seconds = 0.0

    # ---- on any thread ----

    def take(self, waker: Waker, staleness: Staleness, max_lag: int | None) -> Group | None:
        """The next unit. If there is none, `waker` is called once when that may have changed.

        Skips are counted and settled here, so that a state agrees with the stats read beside it.
        """
        while unit := self._pop(waker):
            self._taken.append(None)
            group = self._judge(unit, staleness, max_lag)
            unit.episodes = []
            if group is not None:
                self._held[unit] = set(group._ids)
                self._given |= dict.fromkeys(group._ids, unit)
                self.stats.received += 1
            self._plan_report()
            if group is not None:
                return group
        return None

    def _judge(self, unit: Unit, staleness: Staleness, max_lag: int | None) -> Group | None:
        refusal = None
        if skip := unit.skip:
            setattr(self.stats, skip, getattr(self.stats, skip) + 1)
            self._skips.note(skip, self.noun, unit.id, _why_skipped(unit))
        elif max_lag is not None and staleness.is_stale(*unit.newest(), max_lag):
            self.stats.stale += 1
            staleness.note_skip(self.noun, unit.id, max_lag)
        else:
            try:
                episodes = [episode.decoded(self._payloads.load) for episode in unit.episodes]
                return Group(episodes, unit.id, unit.state)
            except DamagedData as error:
                refusal = printable(str(error))
                self.stats.refused += 1
                self._skips.note("refused", self.noun, unit.id, f"it was refused: {refusal}")
        self._verdicts.append((unit, refusal))
        return None

    def ack_id(self, id: str) -> bool:
        """Of an episode, or else of a group. False if the learner holds nothing with that id."""
        if id in self._given:
            self.ack_members([id])
            return True
        members = [member for unit in list(self._held) if unit.id == id for member in unit.ids]
        self.ack_members(members)
        return bool(members)

    def ack_members(self, ids: Iterable[str]) -> None:
        """A unit is settled once all its members are acked."""
        for id in ids:
            if (unit := self._given.pop(id, None)) and (unacked := self._held.get(unit)):
                unacked.discard(id)
                if not unacked and self._held.pop(unit, None) is not None:
                    self._verdicts.append((unit, None))
                    self.stats.acked += 1
                    self._plan_report()

    # ---- on the I/O thread ----

    def _new_writer(self) -> WriterTickets:
        return WriterTickets(self._tally)

    def _has_room(self) -> bool:
        return len(self._waiting) < min(max(_LEAST_READY, self._pace.count), _MOST_READY)

    def _has_verdicts(self) -> bool:
        return bool(self._verdicts or self._taken)

    def _apply_verdicts(self) -> None:
        self._pace.add(len(drain(self._taken)), self._loop.time())
        for unit, refusal in drain(self._verdicts):
            if unit not in self._unsettled:
                continue
            if refusal is None:
                self._each_writer(self._release(unit, is_acked=True), WriterTickets.settle)
            else:
                self._refuse(self._release(unit, is_acked=False), refusal)

    def _gather(self, record: WireRecord, tickets: Sequence[Any]) -> None:
        writer, assembler = self._writer(record.writer), self.assembler
        new, now = writer.note_arrival(record, tickets), self._now()
        if record.is_mark:
            writer.settle(new.keys())
        elif record.is_annotation:
            for annotation in decode_annotations(record):
                if annotation.seq in new:
                    assembler.add_annotation(annotation, now)
        elif new:
            for part in held_parts(record, self._payloads.keep(record, len(new))):
                if part.name[1] in new:
                    assembler.add_part(part, now)
        while assembler.waiting > MAX_WAITING_PARTS or self._payloads.is_over_limit:
            why = self._payloads.problem or f"over {MAX_WAITING_PARTS} parts wait"
            self._tally.warn_once("full", f"the feed gives up on the oldest {self.noun}s: {why}")
            assembler.expire_oldest(now)
        while self._tally.tickets - assembler.waiting > MAX_HELD_PARTS and self._forget_oldest():
            pass

    def _on_ready(self, unit: Unit) -> None:
        self._unsettled[unit] = None
        self._waiting.append(unit)
        if self._wakers:
            self.wake()

    def _on_unused(self, names: list[PartId], why: str | None) -> None:
        if why is None:
            self.stats.duplicates += len(names)
        else:
            self.stats.unused += len(names)
        if why:
            self._tally.warn_once(why, why)
        self._each_writer(names, WriterTickets.settle)

    def _release(self, unit: Unit, *, is_acked: bool) -> list[PartId]:
        del self._unsettled[unit]
        self.assembler.release(unit, is_acked=is_acked)
        return unit.names

    def _each_writer(
        self, names: list[PartId], act: Callable[[WriterTickets, Collection[int]], object]
    ) -> None:
        for writer, own in groupby(sorted(names), itemgetter(0)):
            act(self._writers[writer], [seq for _, seq in own])

    def _refuse(self, names: list[PartId], reason: str) -> None:
        def refuse(writer: WriterTickets, seqs: Collection[int]) -> None:
            self._tally.refused += [(ticket, reason) for ticket in writer.forget(seqs)]

        self._each_writer(names, refuse)

    def _forget_oldest(self) -> bool:
        unit = next(iter(self._unsettled), None)
        if unit is None or self._held.pop(unit, None) is None:
            return False
        for id in unit.ids:
            self._given.pop(id, None)
        self._each_writer(self._release(unit, is_acked=False), WriterTickets.forget)
        self._tally.warn_once(
            "forgotten",
            f"over {MAX_HELD_PARTS} parts are not acked: the feed forgets the oldest {self.noun}s, "
            "which come again after a restart even if they are acked later",
        )
        return True

    def _now(self) -> float:
        return self._loop.time() - self._away_seconds

    def _sweep_seconds(self) -> float:
        seconds = (self.timeout or EPISODE_SECONDS) / 8
        return min(max(seconds, _LEAST_SWEEP_SECONDS), _MOST_SWEEP_SECONDS)

    def _sweep(self) -> None:
        if self._inlet.problem is not None:
            self._away_seconds += self._sweep_seconds()
        elif not (self._arrivals or self._inlet.is_behind):
            now = self._now()
            seconds = float("inf") if self.timeout is None else self.timeout
            self.assembler.expire(now, now - seconds, now - EPISODE_SECONDS)
        if self._loop.time() - self._swept >= _MOST_SWEEP_SECONDS:
            self._swept = self._loop.time()
            limit_runs([writer.settled for writer in self._writers.values()], REMEMBERED_RUNS)

    def _incomplete(self) -> Iterable[Incomplete]:
        return self.assembler.incomplete(self._now())

    def _let_go(self) -> None:
        super()._let_go()
        self._unsettled.clear()
        old, self._payloads = self.assembler, Payloads()
        self.assembler = UnitAssembler(
            self._payloads, self._on_ready, self._on_unused, by_group=old.by_group
        )


def _why_skipped(unit: Unit) -> str:
    if unit.skip == "incomplete":
        return "its other members did not come in time. keep_short=True gives such groups"
    keys = " and ".join(map(quoted, sorted(unit.missing_keys)))
    return (
        f"the annotation {keys} did not come in time. Check that the judge runs and uses that "
        "key. If it is slow or has a backlog, raise group_timeout"
    )
