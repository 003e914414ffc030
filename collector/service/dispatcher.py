"""Fans entries out to the lanes, and keeps the set of lanes in step with the settings.

No backlog is dropped in silence. A sink that is replaced by another of its kind has moved, and its
backlog follows. One that is removed delivers what it still has; if it is not there at the next
start either, sinks that are wholly new inherit its backlog, or else that waits while there is room.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from collector.ranking import Weights
from collector.service.lane import Lane, SinkPlan
from collector.sinks.base import Sink
from collector.spool.checkpoint import LaneState
from collector.spool.dead import DeadLetters, Letter
from collector.spool.entry import Entry, route_to
from collector.spool.recovery import Recovered
from collector.spool.store import Spool
from collector.wire.record import Record

_GOODBYE_SECONDS = 0.25  # for a sink that has nothing left, to close in its own way
_HANDOVER_SECONDS = 10.0  # for a sink that is being replaced, to settle what it holds
_COMMIT_SECONDS = 2.0  # the end of a drain, in which sinks get no more and only settle
_RECOUNT_SECONDS, _LISTED_PER_SECOND = 1.0, 10_000  # a large folder of dead letters lists slowly

log = logging.getLogger(__name__)


@dataclass
class _Running:
    sink: Sink
    task: "asyncio.Task[None]"


def _sources_of_backlogs(
    plans: Sequence[SinkPlan], saved: Mapping[str, LaneState]
) -> dict[str, list[str]]:
    """For each lane to make at the start, the saved lanes whose backlogs it gets."""
    sources = {plan.name: [plan.name] for plan in plans}
    gone = [name for name in saved if name not in sources]
    new = [plan for plan in plans if plan.name not in saved]
    unclaimed = [name for name in gone if all(saved[name].kind != plan.kind for plan in new)]
    for plan in new:
        sources[plan.name] = [name for name in gone if saved[name].kind == plan.kind] or unclaimed
    inherited = {name for names in sources.values() for name in names}
    return sources | {name: [name] for name in gone if name not in inherited}


class Dispatcher:
    def __init__(self, spool: Spool, weights: Weights) -> None:
        self.lanes: dict[str, Lane] = {}
        self.dead_letters = 0  # on disk, as of a moment ago
        self._spool, self._weights = spool, weights
        self._running: dict[Lane, _Running] = {}
        self._letters = DeadLetters(spool.host.fs, spool.directory)
        self._worker = spool.host.worker("lanes")

    async def start(self, plans: Sequence[SinkPlan], recovered: Recovered) -> None:
        sinks = await self._prepare(plans)
        saved = recovered.checkpoint
        sources = _sources_of_backlogs(plans, saved.lanes)
        # Dead letters that were replayed to a sink which has moved twice since the checkpoint.
        strays = {entry.route for entry in recovered.entries if entry.serial > saved.through}
        strays -= {route_to(name) for name in (*sources, *saved.lanes)}
        for name, own in sources.items():
            routes = {0, route_to(name), *map(route_to, own), *(() if name in own else strays)}
            states = [saved.lanes[source] for source in own] or [LaneState({})]
            lane = self._add_lane(name)
            lane.backlog.add(
                entry
                for entry in recovered.entries
                # Up to the checkpoint, the state itself says which lane holds a routed entry.
                if (entry.route in routes or entry.serial <= saved.through)
                and any(saved.is_pending(state, entry.writer, entry.serial) for state in states)
            )
            if name not in sinks:
                self._park(lane, saved.lanes[name])
            elif lane.backlog and own and name not in own:
                log.info("sink %s takes over %d from %s", name, len(lane.backlog), ", ".join(own))
        self._spool.release([entry for entry in recovered.entries if not entry.holders])
        for plan in plans:
            self._run(self.lanes[plan.name], plan, sinks[plan.name])

    def dispatch(self, entries: Sequence[Entry]) -> None:
        for lane in self.lanes.values():
            lane.offer(entries)
        if orphans := [entry for entry in entries if not entry.holders]:
            log.error("%d replayed records are for a sink that has just been removed", len(orphans))
            self._spool.release(orphans)
        for lane in self.lanes.values():
            lane.shed()

    def make_room(self) -> None:
        """An actor waits for room. Unless a required sink is to blame, the others give way."""
        lanes, little = self.lanes.values(), self._spool.quota.limit // 4
        if all(lane.backlog.cost < little for lane in lanes if lane.required):
            for lane in lanes:
                lane.make_room()

    async def count_dead_letters(self) -> None:
        """Until cancelled. A replay, or a person, removes them without telling this process."""
        while True:
            with suppress(OSError):
                self.dead_letters = len(await self._worker.run(self._letters.paths))
            await asyncio.sleep(_RECOUNT_SECONDS + self.dead_letters / _LISTED_PER_SECOND)

    def takes_new(self, name: str) -> bool:
        return name in self.lanes and self.lanes[name].until is None

    def snapshot(self) -> tuple[dict[str, LaneState], Callable[[], None]]:
        for lane in list(self.lanes.values()):
            if lane.until is not None and not lane.backlog:
                self._remove(lane)
        states = {name: lane.snapshot() for name, lane in self.lanes.items()}

        def saved() -> None:
            for _, lane_saved in states.values():
                lane_saved()

        return {name: state for name, (state, _) in states.items()}, saved

    async def reconfigure(self, plans: Sequence[SinkPlan], weights: Weights) -> None:
        """Raises, with nothing changed, if a new sink is refused."""
        active = {n: lane for n, lane in self.lanes.items() if lane.plan and lane.until is None}
        fresh = [plan for plan in plans if self._settings_of(plan.name) != plan.settings]
        # A sink that only changes its options may need a lock that the old one still holds.
        later = [plan for plan in fresh if self._settings_of(plan.name) is not None]
        sinks = {plan.name: plan.make() for plan in later}
        sinks |= await self._prepare([plan for plan in fresh if plan not in later])
        removed = [lane for name, lane in active.items() if name not in {p.name for p in plans}]
        self._weights = weights
        for plan in plans:
            lane = self.lanes.get(plan.name) or self._moved(plan, removed)
            if lane is None:
                log.info("sink %s is added", plan.name)
                self._run(self._add_lane(plan.name), plan, sinks[plan.name])
            elif plan in fresh or lane.until is not None:
                await self._replace(lane, plan, sinks.get(plan.name), prepared=plan not in later)
            else:
                lane.plan = plan
        for lane in removed:
            owed = f", once it has its last {len(lane.backlog)}" if lane.backlog else ""
            log.info("sink %s is removed%s", lane.name, owed)
            lane.until = self._spool.durable
            lane.drain()
        for lane in self.lanes.values():
            lane.backlog.ranking.reweigh(weights)
        self._spool.changed = True

    async def drain(self, seconds: float) -> None:
        """Deliver until the lanes are empty or the time is up. Cancelling it stops them at once."""
        try:
            await asyncio.gather(*(self._drain(lane, seconds) for lane in list(self._running)))
        finally:
            await self.stop()

    async def stop(self) -> None:
        running, self._running = list(self._running.values()), {}
        for each in running:
            each.task.cancel()
        if running:
            await asyncio.wait([each.task for each in running], timeout=_COMMIT_SECONDS)
        for each in running:
            each.sink.close()

    def close(self) -> None:
        self._worker.close()

    async def _drain(self, lane: Lane, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        last_call = deadline - min(_COMMIT_SECONDS, seconds / 4)
        lane.drain()
        while lane.backlog and loop.time() < last_call:
            await lane.emptied.wait(last_call - loop.time())
        await self._finish(lane, deadline - loop.time())

    async def _finish(self, lane: Lane, seconds: float) -> None:
        """Give a lane's sink this long to settle what it holds, then end it."""
        if running := self._running.get(lane):
            lane.stop()
            patience = max(seconds, 0) if lane.backlog.taken else _GOODBYE_SECONDS
            await asyncio.wait([running.task], timeout=patience)
            running.task.cancel()
            await asyncio.wait([running.task], timeout=_COMMIT_SECONDS)
            if self._running.pop(lane, None):
                running.sink.close()

    async def _prepare(self, plans: Sequence[SinkPlan]) -> dict[str, Sink]:
        sinks: dict[str, Sink] = {}
        try:
            for plan in plans:
                sinks[plan.name] = plan.make()
                await self._worker.run(sinks[plan.name].prepare)
        except BaseException:
            for sink in sinks.values():
                sink.close()
            raise
        return sinks

    def _settings_of(self, name: str) -> str | None:
        """Those of the sink that runs under this name, if one does."""
        lane = self.lanes.get(name)
        return lane.plan.settings if lane and lane.plan and lane in self._running else None

    def _moved(self, plan: SinkPlan, removed: list[Lane]) -> Lane | None:
        lane = next((each for each in removed if each.kind == plan.kind), None)
        if lane:
            removed.remove(lane)
        return lane

    async def _replace(
        self, lane: Lane, plan: SinkPlan, sink: Sink | None, *, prepared: bool
    ) -> None:
        lane.until = None  # it must not be removed meanwhile
        await self._finish(lane, _HANDOVER_SECONDS)
        log.info("sink %s is now %s, with its %d waiting", lane.name, plan.name, len(lane.backlog))
        del self.lanes[lane.name]
        lane.name = plan.name
        self.lanes[lane.name] = lane
        lane.reopen()
        self._run(lane, plan, sink or plan.make(), prepared=prepared and sink is not None)

    def _add_lane(self, name: str) -> Lane:
        self.lanes[name] = Lane(name, self._spool, self._weights, self._bury)
        return self.lanes[name]

    def _park(self, lane: Lane, saved: LaneState) -> None:
        lane.kind = saved.kind
        lane.until = self._spool.durable if saved.until is None else saved.until
        lane.state, lane.problem = "removed", "it is not in the settings"
        if lane.backlog:
            kept = "they are kept for it while the spool has room"
            log.warning(
                "sink %s is gone with %d undelivered; %s", lane.name, len(lane.backlog), kept
            )

    def _run(self, lane: Lane, plan: SinkPlan, sink: Sink, *, prepared: bool = True) -> None:
        lane.plan, lane.kind = plan, plan.kind
        prepare = None if prepared else lambda: self._worker.run(sink.prepare)
        self._running[lane] = _Running(sink, asyncio.create_task(lane.run(sink, prepare)))

    def _remove(self, lane: Lane) -> None:
        del self.lanes[lane.name]
        if running := self._running.pop(lane, None):
            running.task.cancel()
            running.task.add_done_callback(lambda _: running.sink.close())

    def _bury(self, sink: str, reason: str, record: Record) -> "asyncio.Future[None]":
        letter = Letter(sink, reason, self._spool.host.now(), record)
        return self._worker.run(self._letters.add, letter, self._spool.quota.limit // 4)
