"""The two ends of a link: the acknowledged exchange between a sender and a receiver, with no I/O.

The rules:

1. A link has a random id, and numbers its parts from 1, so a block takes several numbers. Each data
   frame names the part before its first, and is accepted only right after that one. So a receiver
   never sees a gap.
2. Any ack may be lost or repeated. It states all that is settled; or, if that takes many runs, what
   is newly settled, while the answers to probes go through the rest in turn.
3. The sender may send a record whose first number is within `slots`, and whose bytes end within
   `credit`. It announces the size of a record that does not fit, and waits. Both ends must have
   said that they do this; otherwise the last record may overshoot, and any credit admits any size.
4. There is one recovery, for every kind of loss: the receiver answers `reset`, and the sender
   opens a new link and sends again, in order, all that was not settled.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from collector.display import printable
from collector.storage.filesystem import Buffer
from collector.trajectory.ranges import Ranges
from collector.wire.frame import MAX_FRAME_BYTES, MAX_ITEMS, FrameHead, pack_frame, part_counts
from collector.wire.news import SinkNews
from collector.wire.record import PLAIN_VERSION

T = TypeVar("T")

# Every ack repeats the link's refusals, or a later ack could show a refused record as stored.
# A link that has gathered this many is reset, which clears them.
MAX_REFUSALS = 64
_REASON_CHARS = 300
_FEW_RUNS = 64  # up to this many, every ack lists them all


class Outgoing(NamedTuple, Generic[T]):
    """A record to send. Its sender knows its parts by a token of its own, and these places."""

    token: T
    parts: range
    data: Buffer


@dataclass(slots=True)
class Outcome(Generic[T]):
    """What a sender has learnt of its parts. Each part is in one outcome, once."""

    accepted: list[tuple[T, range]] = field(default_factory=list)
    refused: list[tuple[T, range, str]] = field(default_factory=list)
    skipped: list[tuple[T, range]] = field(default_factory=list)  # an older receiver lacks them
    skipped_annotations: int = 0  # among those; the rest are rollout marks

    def __bool__(self) -> bool:
        return bool(self.accepted or self.refused or self.skipped)


@dataclass(slots=True)
class _SentRecord(Generic[T]):
    token: T
    parts: range
    unsettled: int


class SendingEnd(Generic[T]):
    """Makes a link's frames, and tracks each record until acks have settled all its parts."""

    def __init__(
        self, link: bytes, sink: str | None = None, news: Callable[[], SinkNews] | None = None
    ) -> None:
        self.link = link
        self.answered = False
        # What the receiver takes, as its acks say.
        self.versions: Sequence[int] = (PLAIN_VERSION,)
        self.block_bytes = MAX_FRAME_BYTES
        self._sink, self._news = sink, news
        self._records: dict[int, _SentRecord[T]] = {}  # the unsettled, by their first numbers
        self._first_numbers: list[int] = []  # of those, and of some that are settled
        self._settled = Ranges()
        self._sent = self._sent_bytes = self._credit = self._slots = 0
        self._announces = False
        self._announced: Outgoing[T] | None = None  # it waits for credit

    @property
    def has_unsettled(self) -> bool:
        return bool(self._records) or self._announced is not None

    def unsettled(self) -> list[tuple[T, range]]:
        """The parts that are not settled, in their order."""
        found = [
            share
            for run in self._settled.missing(1, self._sent)
            for _, share in self._records_in(run)
        ]
        return [*found, self._announced[:2]] if self._announced else found

    def room(self) -> tuple[int, int]:
        """How many parts and bytes may be given to `data` now; both are 0 if either is."""
        count, size = self._slots - self._sent, self._credit - self._sent_bytes
        if self._announced is not None:
            return 0, 0
        if count > 0 and size > 0:
            return min(count, MAX_ITEMS), size
        return (1, 1) if self._announces else (0, 0)

    def data(self, records: Sequence[Outgoing[T]]) -> bytes:
        """The last record may lack credit. It is then announced, and waits for `resume`."""
        if self._announces and not self._covers(records):
            records, self._announced = records[:-1], records[-1]
        return self._frame(records)

    def resume(self) -> bytes | None:
        """The frame of the record that was announced, once there is credit for it."""
        if (record := self._announced) is None or not self._covers([record]):
            return None
        self._announced = None
        return self._frame([record])

    def _covers(self, records: Sequence[Outgoing[T]]) -> bool:
        end = self._sent_bytes + sum([len(record.data) for record in records])
        before_last = self._sent + sum([len(record.parts) for record in records[:-1]])
        return end <= self._credit and before_last < self._slots

    def _frame(self, records: Sequence[Outgoing[T]]) -> bytes:
        sizes = [len(record.data) for record in records]
        head = {"type": "data", "link": self.link, "prev": self._sent, "sizes": sizes}
        counts = [len(record.parts) for record in records]
        if sum(counts) > len(counts):
            head["counts"] = counts
        if self._announced is not None:
            head["next"] = len(self._announced.data)
        for token, parts, _ in records:
            self._records[self._sent + 1] = _SentRecord(token, parts, len(parts))
            self._first_numbers.append(self._sent + 1)
            self._sent += len(parts)
        self._sent_bytes += sum(sizes)
        return pack_frame(self._with_news(head), [record.data for record in records])

    def probe(self) -> bytes:
        """A frame that draws an ack, and reveals the loss of anything sent before it."""
        if self.answered:
            return self._frame(())
        route = {"sink": self._sink} if self._sink else {}
        hello = {"type": "hello", "link": self.link, "announces": True}
        return pack_frame(self._with_news(hello | route))

    def _with_news(self, head: FrameHead) -> FrameHead:
        return head | {"news": self._news()} if self._news else head

    def bye(self, writer: bytes | None) -> bytes:
        closing = {"writer": writer} if writer and not self.has_unsettled else {}
        return pack_frame({"type": "bye", "link": self.link} | closing)

    def on_ack(self, ack: FrameHead) -> Outcome[T]:
        self.answered, self._announces = True, bool(ack.get("announces"))
        self.versions = ack.get("versions") or (PLAIN_VERSION,)
        self.block_bytes = ack.get("block_bytes") or MAX_FRAME_BYTES
        self._credit = max(self._credit, ack["credit"])
        self._slots = max(self._slots, ack["slots"])
        outcome: Outcome[T] = Outcome()
        refused = [(number, number, *why) for number, *why in ack["refused"]]
        for first, last, code, reason in refused + (ack.get("refused_blocks") or []):
            why = printable(f"{reason} ({code})")
            outcome.refused += [(*share, why) for share in self._settle(first, last)]
        for first, last in ack["settled"]:
            outcome.accepted += self._settle(first, last)
        if len(self._first_numbers) > 2 * len(self._records):
            self._first_numbers = list(self._records)
        return outcome

    def _settle(self, first: int, last: int) -> list[tuple[T, range]]:
        """Returns those of the parts with these numbers that were not settled before."""
        shares = []
        for run in self._settled.add(first, last) if 1 <= first <= last <= self._sent else ():
            for number, share in self._records_in(run):
                shares.append(share)
                record = self._records[number]
                record.unsettled -= len(share[1])
                if not record.unsettled:
                    del self._records[number]
        return shares

    def _records_in(self, run: range) -> Iterator[tuple[int, tuple[T, range]]]:
        """For a run of unsettled numbers: each record's first number, and its share of the run."""
        numbers = self._first_numbers
        low, high = bisect_right(numbers, run.start) - 1, bisect_right(numbers, run.stop - 1)
        for number in numbers[low:high]:
            record = self._records[number]
            yield (
                number,
                (record.token, record.parts[max(0, run.start - number) : run.stop - number]),
            )


class ReceivingEnd:
    """Counts what a link has brought, and makes the acks that say what is settled."""

    def __init__(self, link: bytes, sink: str | None = None, announces: bool = False) -> None:
        self.link = link
        self.sink = sink  # the one sink that this link's records are for, if any
        self.announces = announces  # the sender keeps within its credit
        self.next_size = 0  # of the next record, if that is known
        self.terms: dict[str, Any] = {}  # the further keys of its acks
        self.news: SinkNews | None = None  # the sender's latest, if it is a collector's sink
        self.received = self.received_bytes = 0  # `received` counts parts, as `slots` does
        self.credit = self.slots = 0
        self.reset = False  # no more is accepted; the sender must open a new link
        self._settled = Ranges()
        self._untold: list[tuple[int, int]] = []  # settled since the last ack
        self._probed = False
        self._repeat_from = 0  # where the next answer to a probe goes on through the settled
        self._refused: list[tuple[int, int, str, str]] = []

    def follows(self, head: FrameHead) -> bool:
        """Whether a data frame is the next. A repeat is not, and a gap resets the link."""
        previous: int = head["prev"]
        self._probed |= not head["sizes"]
        if previous != self.received and previous + sum(part_counts(head)) > self.received:
            self.reset = True
        return previous == self.received

    def count(self, size: int, parts: int) -> None:
        """Note a record as received."""
        self.received += parts
        self.received_bytes += size
        self.next_size = 0

    def expect(self, size: int) -> None:
        self.next_size = min(size, MAX_FRAME_BYTES)

    @property
    def is_blocked(self) -> bool:
        """Whether the sender waits for credit. One that announces nothing may just be idle."""
        if self.announces and not self.next_size:
            return False
        lacks_bytes = self.announces and self.received_bytes + self.next_size > self.credit
        return lacks_bytes or not self.has_credit()

    def has_credit(self) -> bool:
        return not self.reset and self.received_bytes < self.credit and self.received < self.slots

    def grant(self, credit: int, slots: int) -> None:
        """Credit is counted from the start of the link, and never shrinks."""
        self.credit, self.slots = max(self.credit, credit), max(self.slots, slots)

    def settle(self, first: int, last: int) -> None:
        self._settled.add(first, last)
        self._untold.append((first, last))

    def refuse(self, first: int, last: int, code: str, reason: str) -> None:
        if len(self._refused) < MAX_REFUSALS:  # else it stays unsettled, and comes again
            self._refused.append((first, last, code, reason[:_REASON_CHARS]))
            self.settle(first, last)
        self.reset |= len(self._refused) == MAX_REFUSALS

    def acks(self) -> list[bytes]:
        """Nearly always one frame. Only the last can end the link."""
        runs = self._runs_to_tell()
        starts = range(0, len(runs) or 1, MAX_ITEMS)
        return [self._ack(runs[at : at + MAX_ITEMS], last=at == starts[-1]) for at in starts]

    def _runs_to_tell(self) -> list[tuple[int, int]]:
        untold, probed, self._untold, self._probed = self._untold, self._probed, [], False
        if self._settled.run_count <= _FEW_RUNS or self.reset:
            return self._settled.runs()
        repeated = []
        if probed:
            repeated = self._settled.runs(MAX_ITEMS, self._repeat_from)
            self._repeat_from = repeated[-1][1] + 1 if len(repeated) == MAX_ITEMS else 0
        return Ranges(repeated + untold).runs()

    def _ack(self, settled: list[tuple[int, int]], *, last: bool) -> bytes:
        head = {
            "type": "ack",
            "link": self.link,
            "settled": settled,
            "refused": [row[1:] for row in self._refused if row[0] == row[1]],
            "credit": self.credit,
            "slots": self.slots,
            "reset": self.reset and last,
        }
        if blocks := [row for row in self._refused if row[0] != row[1]]:
            head["refused_blocks"] = blocks
        if self.announces:
            head["announces"] = True
        return pack_frame(head | self.terms)


def refusal(code: str, reason: str) -> bytes:
    """The answer to a frame that could not be used at all. It settles nothing."""
    return pack_frame({"type": "refusal", "code": code, "reason": reason[:_REASON_CHARS]})
