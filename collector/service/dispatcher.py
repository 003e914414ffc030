"""Routing: which lanes get each stored record, and which give way when the spool is short."""

import logging
from collections.abc import Sequence

from collector.service.lanes import Lanes
from collector.spool.entry import Entry
from collector.spool.store import Spool

log = logging.getLogger(__name__)


class Dispatcher:
    """Offers every record to every lane. It owns no task, no sink and no backlog.

    A replayed dead letter is for one sink alone, and only that sink's lane takes it.
    """

    def __init__(self, spool: Spool, lanes: Lanes) -> None:
        self._spool, self._lanes = spool, lanes

    def has_sink(self, name: str) -> bool:
        return any(lane.name == name and not lane.is_removed for lane in self._lanes)

    def dispatch(self, entries: Sequence[Entry]) -> None:
        for lane in self._lanes:
            lane.offer(entries)
        if unowned := [entry for entry in entries if not entry.holders]:
            log.error("%d replayed records are for a sink that has just been removed", len(unowned))
            self._spool.release(unowned)
        for lane in self._lanes:
            lane.skip_if_behind()

    def make_room(self) -> None:
        """An actor waits for room. Unless a required sink is to blame, the others give way."""
        little = self._spool.quota.limit // 4
        if all(lane.backlog.cost < little for lane in self._lanes if lane.required):
            for lane in self._lanes:
                lane.make_room()
