"""The two ends of a link: the acknowledged exchange between a sender and a receiver, with no I/O.

The rules:

1. A link has a random id, and numbers its records from 1. Each data frame names the record before
   its first, and is accepted only right after that one. So a receiver never sees a gap.
2. An ack states all that is known about the link, so any ack may be lost or repeated.
3. The sender may send a record while the link's bytes are below `credit` and its number is within
   `slots`. The last record may overshoot, so any credit admits one record of any size.
4. There is one recovery, for every kind of loss: the receiver answers `reset`, and the sender
   opens a new link and sends again, in order, all that was not settled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from collector.filesystem import Buffer
from collector.text import printable
from collector.wire.frame import MAX_ITEMS, Head, pack_frame
from collector.wire.ranges import Ranges

T = TypeVar("T")

# Every ack repeats the link's refusals, lest a later ack pass a refused record off as stored.
# A link that has gathered this many is reset, which clears them.
MAX_REFUSALS = 64
_REASON_CHARS = 300


@dataclass(slots=True)
class Outcome(Generic[T]):
    """What one ack told a sender, in terms of the tokens that it gave with its records."""

    accepted: list[T] = field(default_factory=list)
    refused: list[tuple[T, str]] = field(default_factory=list)


class SendingEnd(Generic[T]):
    def __init__(self, link: bytes, sink: str | None = None) -> None:
        self.link = link
        self.answered = False
        self.unsettled: dict[int, T] = {}
        self._sink = sink
        self._settled = Ranges()
        self._sent = self._sent_bytes = self._credit = self._slots = 0

    def room(self) -> tuple[int, int]:
        """How many records and bytes may be sent now; both are 0 if either is."""
        count, size = self._slots - self._sent, self._credit - self._sent_bytes
        return (min(count, MAX_ITEMS), size) if count > 0 and size > 0 else (0, 0)

    def data(self, tokens: Sequence[T], records: Sequence[Buffer]) -> bytes:
        sizes = list(map(len, records))
        head = {"type": "data", "link": self.link, "prev": self._sent, "sizes": sizes}
        self.unsettled.update(enumerate(tokens, self._sent + 1))
        self._sent += len(sizes)
        self._sent_bytes += sum(sizes)
        return pack_frame(head, records)

    def probe(self) -> bytes:
        """A frame that draws an ack, and reveals the loss of anything sent before it."""
        if self.answered:
            return self.data((), ())
        route = {"sink": self._sink} if self._sink else {}
        return pack_frame({"type": "hello", "link": self.link} | route)

    def bye(self, writer: bytes | None) -> bytes:
        closing = {"writer": writer} if writer and not self.unsettled else {}
        return pack_frame({"type": "bye", "link": self.link} | closing)

    def on_ack(self, ack: Head) -> Outcome[T]:
        self.answered = True
        self._credit = max(self._credit, ack["credit"])
        self._slots = max(self._slots, ack["slots"])
        outcome: Outcome[T] = Outcome()
        unsettled = self.unsettled
        for number, code, reason in ack["refused"]:
            if number in unsettled:
                outcome.refused.append((unsettled.pop(number), printable(f"{reason} ({code})")))
        for first, last in ack["settled"]:
            if 1 <= first <= last <= self._sent:
                for run in self._settled.add(first, last):
                    outcome.accepted += [unsettled.pop(n) for n in run if n in unsettled]
        return outcome


class ReceivingEnd:
    def __init__(self, link: bytes, sink: str | None = None) -> None:
        self.link = link
        self.sink = sink  # the one sink that this link's records are for, if any
        self.received = self.received_bytes = 0
        self.credit = self.slots = 0
        self.reset = False  # no more is accepted; the sender must open a new link
        self._settled = Ranges()
        self._refused: list[tuple[int, str, str]] = []

    def follows(self, head: Head) -> bool:
        """Whether a data frame is the next. A repeat is not, and a gap resets the link."""
        previous: int = head["prev"]
        if previous != self.received and previous + len(head["sizes"]) > self.received:
            self.reset = True
        return previous == self.received

    def has_credit(self) -> bool:
        return not self.reset and self.received_bytes < self.credit and self.received < self.slots

    def grant(self, credit: int, slots: int) -> None:
        """Credit is counted from the start of the link, and never shrinks."""
        self.credit, self.slots = max(self.credit, credit), max(self.slots, slots)

    def settle(self, first: int, last: int) -> None:
        self._settled.add(first, last)

    def refuse(self, number: int, code: str, reason: str) -> None:
        if len(self._refused) < MAX_REFUSALS:  # else it stays unsettled, and comes again
            self._refused.append((number, code, reason[:_REASON_CHARS]))
            self.settle(number, number)
        self.reset |= len(self._refused) == MAX_REFUSALS

    def ack(self) -> bytes:
        return pack_frame(
            {
                "type": "ack",
                "link": self.link,
                "settled": self._settled.runs(MAX_ITEMS),
                "refused": self._refused,
                "credit": self.credit,
                "slots": self.slots,
                "reset": self.reset,
            }
        )


def refusal(code: str, reason: str) -> bytes:
    """The answer to a frame that could not be used at all. It settles nothing."""
    return pack_frame({"type": "refusal", "code": code, "reason": reason[:_REASON_CHARS]})
