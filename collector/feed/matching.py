"""Finds which of a writer's parts make up which rollout, with no I/O.

A part that has come is in one of three states, by its `seq`:

    waiting   for a mark that names it, or for that mark's other parts
    held      in a whole rollout, until the learner acks that
    settled   acked; a repeat of it is acked at once

A mark goes through the same states. It may come before its parts, and it may never be whole: after
a restart, what comes again can be any share of a rollout whose acks got through only in part. So no
mark stands in another's way, and a rollout is whole only once every part that it names is waiting.

The work for each part is done by dicts and sets, a record at a time.
"""

import logging
import struct
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, repeat
from typing import Any, NamedTuple

from collector.display import quoted
from collector.errors import BadMessage
from collector.feed.payloads import RECORD_OVERHEAD_BYTES, own_copy
from collector.feed.rollout import env_indexes
from collector.feed.staleness import newest_versions
from collector.feed.tickets import Tally, WriterTickets, among
from collector.trajectory.ranges import Ranges, runs_of
from collector.wire.record import WireRecord
from collector.wire.subsets import subset

MAX_WAITING_PARTS = 2_000_000  # of all writers; about 1 GB of Python objects when full
_RUN = struct.Struct("<qq")

log = logging.getLogger(__name__)


class WholeRollout(NamedTuple):
    """A mark with all its parts."""

    mark: WireRecord
    sources: dict[int, WireRecord]  # for each `seq` that it names

    def newest_version(self) -> int | None:
        records = self.mark, *self.records()
        versions = chain.from_iterable(map(newest_versions, records))
        return max((version for version in versions if version is not None), default=None)

    def records(self) -> list[WireRecord]:
        """Its records, cut down to its own parts."""
        found = []
        for record, count in Counter(self.sources.values()).items():
            if count < record.count:
                own = [at for at, seq in enumerate(record.seqs) if self.sources.get(seq) is record]
                record = subset(record, runs_of(own))
            found.append(record)
        return found


class RolloutTally(Tally):
    """Adds what waits for all writers together, and the rollouts that have just become whole."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting_parts = self.waiting_bytes = 0
        self.whole: list[WholeRollout] = []
        self.discarded: list[Any] = []  # tickets to ack, for which no checkpoint has to wait

    def count_unused(self, record: WireRecord, count: int, why: str) -> None:
        self.stats.unused += count
        if record.steps:  # every recorder closes with endings that have none
            self.warn_once(why, f"acked parts of actor {quoted(record.actor_id)} unused: {why}")


@dataclass(slots=True)
class _WaitingRecord:
    since: float
    parts: int  # of its own that wait


class _OpenMark(NamedTuple):
    record: WireRecord
    unchecked: Iterator[int]  # the rest of the numbers that it names


class Matcher(WriterTickets):
    """One writer's unsettled parts and marks. What becomes of them goes into the shared tally."""

    _tally: RolloutTally

    def __init__(self, tally: RolloutTally) -> None:
        super().__init__(tally)
        self.waiting_bytes = 0
        self.has_had_mark = False
        self.unwanted = Ranges()  # in no rollout, by a mark; they need not have come yet
        self._waiting: dict[int, WireRecord] = {}
        self._records: OrderedDict[WireRecord, _WaitingRecord] = OrderedDict()  # oldest first
        self._marks: dict[int, _OpenMark] = {}  # that wait, each under the `seq` that it needs next

    @property
    def waiting_parts(self) -> int:
        return len(self._waiting)

    def add(self, record: WireRecord, tickets: Sequence[Any], now: float) -> None:
        new = self.note_arrival(record, tickets)
        if new and record.is_mark:
            self._add_mark(record, now)
        elif new:
            self._add_parts(record, new, now)
        for seq in self._marks.keys() & new:
            self._advance(self._marks.pop(seq), [seq])

    def refuse(self, mark: WireRecord, reason: str) -> None:
        self._tally.refused += zip(self.forget([mark.seq]), repeat(reason))
        self._tally.stats.refused += 1
        log.warning("refused a rollout of actor %s: %s", quoted(mark.actor_id), reason)

    def give_up_oldest(self, why: str) -> None:
        """Settle what waits of the oldest record."""
        self.give_up_record(next(iter(self._records)), why)

    def waiting_records(self) -> Iterator[tuple[WireRecord, list[int]]]:
        """Each with the `seq` of its parts that wait."""
        for record in self._records:
            yield record, [seq for seq in record.seqs if self._waiting.get(seq) is record]

    def give_up_record(self, record: WireRecord, why: str) -> None:
        """Settle what still waits of it, if anything."""
        if record.is_mark:
            needed = next(seq for seq, mark in self._marks.items() if mark.record is record)
            self._give_up(self._marks.pop(needed).record, why)
        else:
            self._drop([seq for seq in record.seqs if self._waiting.get(seq) is record], why)

    def give_up_marks(self, before: float, why: str) -> None:
        for seq, mark in list(self._marks.items()):
            if self._records[mark.record].since < before:
                self._give_up(self._marks.pop(seq).record, why)

    @property
    def waiting_actor(self) -> str:
        return next(iter(self._records)).actor_id

    def has_waited_since(self, before: float) -> bool:
        return bool(self._records) and next(iter(self._records.values())).since < before

    def _add_parts(self, record: WireRecord, new: Collection[int], now: float) -> None:
        envs = env_indexes(record)
        if None in envs:
            env_of = dict(zip(record.seqs, envs, strict=True))
            ordinary = [seq for seq in new if env_of[seq] is None]
            self._tally.count_unused(record, len(ordinary), "they were not recorded for a rollout")
            self._discard(ordinary)
            new = [seq for seq in new if env_of[seq] is not None]
        if new:
            self._start_waiting(own_copy(record), new, now)
            self._drop(among(self.unwanted, new), "they came after their mark was settled")

    def _add_mark(self, record: WireRecord, now: float) -> None:
        self.has_had_mark = True
        try:
            runs = _checked_runs(record)
        except BadMessage as error:
            self.refuse(record, str(error))
            return
        if not record.steps:
            unused = self._release(runs, "their recorder put them in no rollout")
            self._discard([*unused, record.seq])
            return
        self._start_waiting(record := own_copy(record), [record.seq], now)
        self._advance(_OpenMark(record, _named_by(record)), [])

    def _advance(self, mark: _OpenMark, arrived: list[int]) -> None:
        """Let the mark wait for its next missing part, or complete it, or give it up."""
        record = mark.record
        missing = filterfalse(self._waiting.__contains__, chain(arrived, mark.unchecked))
        if (needed := next(missing, None)) is None:
            # Those that it has passed may have been given up since.
            seqs = list(_named_by(record))
            sources: dict[int, Any] = dict(zip(seqs, map(self._waiting.get, seqs), strict=True))
            if all(source and not source.is_mark for source in set(sources.values())):
                self._stop_waiting([*seqs, record.seq])
                self._tally.whole.append(WholeRollout(record, sources))
                return
        elif not (needed in self._tickets or needed in self.settled or needed in self._marks):
            self._marks[needed] = mark
            return
        self._give_up(record, "some of its parts are acked, or are in another rollout")

    def _give_up(self, mark: WireRecord, why: str) -> None:
        self._tally.stats.incomplete += 1
        self._tally.warn_once(
            f"incomplete: {why}", f"gave up a rollout of actor {quoted(mark.actor_id)}: {why}"
        )
        self._stop_waiting([mark.seq])
        self.settle([*self._release(_checked_runs(mark), "their rollout is incomplete"), mark.seq])

    def _release(self, runs: list[tuple[int, int]], why: str) -> list[int]:
        """These parts are in no rollout, whether they are waiting or are yet to come.

        Returns those that were waiting, for the caller to settle.
        """
        for run in runs:
            self.unwanted.add(*run)
        if _count(runs) < len(self._waiting):
            seqs = list(filter(self._waiting.__contains__, _numbers(runs)))
        else:
            seqs = list(filter(Ranges(runs).__contains__, self._waiting))
        seqs = [seq for seq in seqs if not self._waiting[seq].is_mark]
        self._note_unused(seqs, why)
        return seqs

    def _drop(self, seqs: list[int], why: str) -> None:
        if seqs:
            self._note_unused(seqs, why)
            self.settle(seqs)

    def _note_unused(self, seqs: list[int], why: str) -> None:
        if seqs:
            self._tally.count_unused(self._waiting[seqs[0]], len(seqs), why)
            self._stop_waiting(seqs)

    def _discard(self, seqs: list[int]) -> None:
        """Settle what its own recorder has put in no rollout.

        No restart can make a rollout of it, so it need not be kept until a commit. And a learner
        could not commit a vector's closing parts, which come after its last rollout.
        """
        self._tally.discarded += self.forget(seqs)
        self.settled.add_all(sorted(seqs))

    def _start_waiting(self, record: WireRecord, seqs: Collection[int], now: float) -> None:
        self._waiting |= dict.fromkeys(seqs, record)
        self._records[record] = _WaitingRecord(now, len(seqs))
        self._tally.waiting_parts += len(seqs)
        self._charge(len(record.data) + RECORD_OVERHEAD_BYTES)

    def _stop_waiting(self, seqs: list[int]) -> None:
        self._tally.waiting_parts -= len(seqs)
        for record, count in Counter(map(self._waiting.pop, seqs)).items():
            self._records[record].parts -= count
            if not self._records[record].parts:
                del self._records[record]
                self._charge(-len(record.data) - RECORD_OVERHEAD_BYTES)

    def _charge(self, size: int) -> None:
        self.waiting_bytes += size
        self._tally.waiting_bytes += size


def _checked_runs(mark: WireRecord) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = list(_RUN.iter_unpack(mark.header["rollout"]))
    previous = 0
    for first, last in runs:
        if not previous < first <= last < mark.seq:
            raise BadMessage(f"its mark has the run {first} to {last}, which is out of order")
        previous = last
    if mark.steps and (count := _count(runs)) >= MAX_WAITING_PARTS:
        raise BadMessage(f"it names {count} parts; a feed takes under {MAX_WAITING_PARTS}")
    return runs


def _count(runs: Iterable[tuple[int, int]]) -> int:
    return sum(last - first + 1 for first, last in runs)


def _numbers(runs: Iterable[tuple[int, int]]) -> Iterator[int]:
    return chain.from_iterable(range(first, last + 1) for first, last in runs)


def _named_by(mark: WireRecord) -> Iterator[int]:
    return _numbers(_RUN.iter_unpack(mark.header["rollout"]))
