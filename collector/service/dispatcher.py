"""Routing: which lanes get each stored record, and which give way when the spool is short."""

import asyncio
import logging
from collections.abc import Sequence

from collector.display import counted
from collector.service.lanes import Lanes
from collector.spool.entry import Entry
from collector.spool.store import Spool
from collector.throttle import Throttle

_SHORTAGE_LOG_SECONDS = 60.0

log = logging.getLogger(__name__)


class Dispatcher:
    """Offers every record to every lane. It owns no task, no sink and no backlog.

    A replayed dead letter is for one sink alone, and only that sink's lane takes it.
    """

    def __init__(self, spool: Spool, lanes: Lanes) -> None:
        self._spool, self._lanes = spool, lanes
        self._shortage_logs = Throttle(_SHORTAGE_LOG_SECONDS)

    def has_sink(self, name: str) -> bool:
        return any(lane.name == name and not lane.is_removed for lane in self._lanes)

    def dispatch(self, entries: Sequence[Entry]) -> None:
        for lane in self._lanes:
            lane.offer(entries)
        if unowned := [entry for entry in entries if not entry.holders]:
            lost = counted(len(unowned), "replayed dead letter")
            log.error("%s went nowhere, because the sink has just been removed", lost)
            self._spool.release(unowned)
        for lane in self._lanes:
            lane.skip_if_behind()

    def make_room(self) -> None:
        """An actor waits for room. Unless a required sink is to blame, the others give way."""
        little = self._spool.quota.limit // 4
        if all(lane.backlog.cost < little for lane in self._lanes if lane.required):
            for lane in self._lanes:
                lane.make_room()
        else:
            self._log_shortage()

    def _log_shortage(self) -> None:
        """It is no warning, since a small spool is also a way to pace actors to their learner."""
        if self._shortage_logs.lets_through(asyncio.get_running_loop().time()):
            lane = max(self._lanes, key=lambda lane: lane.backlog.cost)
            message = "actors are waiting for room in the spool: sink %s has a backlog of %s"
            log.info(message, lane.name, counted(len(lane.backlog), "part"))
