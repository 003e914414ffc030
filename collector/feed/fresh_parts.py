"""`max_lag` for a feed that gives parts: it skips an episode or a group whole, or not at all.

Once one part is given, so are the rest. A stale part that may have fresh company is held back until
that is known: all of it is given if a fresh part comes, and skipped if it gets whole without one.
"""

import asyncio
import threading
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from collector.feed.handover import Waker
from collector.feed.inbox import Inbox, TakenPart
from collector.feed.payloads import RECORD_OVERHEAD_BYTES, own_copy
from collector.feed.staleness import Staleness
from collector.feed.units import UnitKey
from collector.limits import MIB
from collector.wire.subsets import subset

# Past either, what is held back is given after all: stale data does less harm than torn data.
HOLD_SECONDS = 60.0
MAX_HELD_BYTES = 256 * MIB
_REMEMBERED_UNITS = 100_000


@dataclass(slots=True)
class _HeldBack:
    since: float
    parts: list[TakenPart] = field(default_factory=list)
    open: set[str] = field(default_factory=set)  # episodes that have begun and not ended
    ended: int = 0
    size: int | None = None
    bytes: int = 0


class FreshParts:
    """Takes parts from the inbox, and passes on those that are not skipped."""

    def __init__(
        self, inbox: Inbox, staleness: Staleness, max_lag: int, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._inbox, self._staleness, self._max_lag, self._loop = inbox, staleness, max_lag, loop
        self._lock = threading.Lock()  # among readers only, so `close` never needs it
        self._held: OrderedDict[UnitKey, _HeldBack] = OrderedDict()  # oldest first
        self._held_bytes = 0
        self._begun: OrderedDict[UnitKey, int] = OrderedDict()  # given in part, with its endings
        self._passed: deque[TakenPart] = deque()
        self._wakes_at = 0.0

    def take(self, waker: Waker | None = None) -> TakenPart | None:
        with self._lock:
            while not self._passed:
                if self._held and self._is_overdue():
                    self._stop_holding(next(iter(self._held)))
                elif taken := self._inbox.take(waker):
                    self._judge(taken)
                else:
                    self._plan_wake()
                    return None
            return None if self._inbox.closed else self._passed.popleft()

    def _judge(self, taken: TakenPart) -> None:
        (id, part, first_step, _, last), record, place = taken
        if record.is_mark:
            self._passed.append(taken)
            return
        group, version = record.value("group_id", place), record.value("last_policy_version", place)
        key, size = (
            ((False, group), record.value("group_size", place)) if group else ((True, id), 1)
        )
        version = record.value("policy_version", place) if version is None else version
        created_ns = record.value("created_ns", place)
        is_stale = self._staleness.is_stale(version, created_ns, self._max_lag)
        held = self._held.get(key)
        # Its start may have been given before a restart.
        lacks_start = (part or first_step) and not (held and id in held.open)
        if not is_stale or lacks_start or key in self._begun:
            if held:
                self._pass_all(key)
            self._passed.append(taken)
            self._note_given(key, last, size)
        elif not held and last and size == 1:  # nearly always
            self._skip(key, [taken])
        else:
            self._hold(key, taken, size)

    def _hold(self, key: UnitKey, taken: TakenPart, size: int | None) -> None:
        held = self._held.setdefault(key, _HeldBack(self._loop.time()))
        part_key, record, place = taken
        record = own_copy(subset(record, [range(place, place + 1)]))
        held.parts.append((part_key, record, 0))
        held.size = held.size or size
        held.bytes += (cost := len(record.data) + RECORD_OVERHEAD_BYTES)
        self._held_bytes += cost
        if part_key[4]:
            held.open.discard(part_key[0])
            held.ended += 1
        else:
            held.open.add(part_key[0])
        if held.ended == held.size and not held.open:
            self._skip(key, self._pop(key).parts)

    def _is_overdue(self) -> bool:
        since = next(iter(self._held.values())).since
        return self._held_bytes > MAX_HELD_BYTES or self._loop.time() >= since + HOLD_SECONDS

    def _stop_holding(self, key: UnitKey) -> None:
        held = self._held[key]
        if held.size is None and not held.open:  # only time can tell that such a group is whole
            self._skip(key, self._pop(key).parts)
        else:
            self._pass_all(key)

    def _pass_all(self, key: UnitKey) -> None:
        held = self._pop(key)
        self._passed += held.parts
        self._note_given(key, held.ended, held.size)

    def _pop(self, key: UnitKey) -> _HeldBack:
        held = self._held.pop(key)
        self._held_bytes -= held.bytes
        return held

    def _note_given(self, key: UnitKey, endings: int, size: int | None) -> None:
        endings += self._begun.pop(key, 0)
        if size is None or endings < size:
            self._begun[key] = endings
            if len(self._begun) > _REMEMBERED_UNITS:
                self._begun.popitem(last=False)

    def _skip(self, key: UnitKey, parts: list[TakenPart]) -> None:
        for part_key, _, _ in parts:
            self._inbox.ack(part_key)
        self._inbox.stats.stale += len(parts)
        noun = "episode" if key[0] else "group"
        self._staleness.note_skip(noun, key[1], self._max_lag)

    def _plan_wake(self) -> None:
        """A learner that waits must come back for what becomes overdue."""
        if self._held and self._wakes_at <= self._loop.time():
            self._wakes_at = next(iter(self._held.values())).since + HOLD_SECONDS
            self._loop.call_soon_threadsafe(
                self._loop.call_at, self._wakes_at + 0.001, self._inbox.wake
            )
