"""Keeps the set of lanes in step with the settings, at the start and at each reload."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from collector.display import counted
from collector.ranking import Weights
from collector.service.lane import Lane, SinkPlan
from collector.sinks.base import Sink
from collector.spool.checkpoint import SavedLane
from collector.spool.entry import Entry, route_to
from collector.spool.recovery import Recovered
from collector.spool.store import Spool

_HANDOVER_SECONDS = 10.0  # for a sink that is being replaced, to settle what it holds
_REPLAY_POLL_SECONDS = 0.01

log = logging.getLogger(__name__)


class Lanes:
    """A lane for each sink of the settings, and for each removed sink that is still owed records.

    No backlog is dropped in silence:

    - A sink that is replaced by another of its kind has moved, and its backlog follows.
    - One that is removed delivers what it still has.
    - If it is not there at the next start either, sinks that are wholly new inherit its backlog.
      If there are none, the backlog waits for as long as the spool has room.
    """

    def __init__(self, spool: Spool, weights: Weights) -> None:
        self._spool, self._weights = spool, weights
        self._lanes: list[Lane] = []
        self._worker = spool.host.worker("sinks")

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._lanes)

    async def start(self, plans: Sequence[SinkPlan], recovered: Recovered) -> None:
        sinks = await self._prepare(plans)
        sources = _sources_of_backlogs(plans, recovered.checkpoint.lanes)
        lanes = {name: self._add(name) for name in sources}
        saved = recovered.checkpoint.lanes
        for name, lane in lanes.items():
            lane.commits.restore(saved[source].commits for source in sources[name])
            for entry, first_part in _owed_to(name, sources, recovered):
                lane.backlog.add(entry, first_part)
            if name not in sinks:
                lane.park(saved[name])
                if lane.backlog:
                    log.warning(
                        "sink %s is not in the settings; its backlog of %s is kept while the "
                        "spool has room",
                        name,
                        _parts_of(lane),
                    )
            elif lane.backlog and sources[name] not in ([], [name]):
                earlier = ", ".join(sources[name])
                log.info(
                    "sink %s takes over a backlog of %s from %s", name, _parts_of(lane), earlier
                )
        self._spool.release([entry for entry in recovered.entries if not entry.holders])
        for plan in plans:
            lanes[plan.name].start(plan, sinks[plan.name])

    async def reconfigure(self, plans: Sequence[SinkPlan], weights: Weights) -> None:
        """Raises, with nothing changed, if a new sink is refused."""
        running = {lane.name for lane in self if lane.has_sink}
        # One that only changes its options may need a lock that the old one still holds, so its
        # lane prepares it later.
        changed = {p.name: p.make() for p in plans if p.name in running and not self._runs(p)}
        prepared = await self._prepare([plan for plan in plans if plan.name not in running])
        names = {plan.name for plan in plans}
        removed = [lane for lane in self if not lane.is_removed and lane.name not in names]
        self._weights = weights
        for plan in plans:
            if sink := prepared.get(plan.name):
                (await self._free_lane(plan, removed)).start(plan, sink)
            elif sink := changed.get(plan.name):
                prepare = partial(self._worker.run, sink.prepare)
                (await self._free_lane(plan, removed)).start(plan, sink, prepare)
            elif lane := self._named(plan.name):
                lane.plan = plan
        if removed:
            await self._let_replays_arrive()
        for lane in removed:
            owed = f", and still gets its backlog of {_parts_of(lane)}" if lane.backlog else ""
            log.info("sink %s is removed%s", lane.name, owed)
            lane.remove()
        for lane in self:
            lane.backlog.ranking.reweigh(weights)
        self._spool.note_change()

    def snapshot(self) -> tuple[dict[str, SavedLane], Callable[[], None]]:
        """What a checkpoint keeps of the lanes, and what to call once that is durable."""
        for lane in [lane for lane in self if lane.is_removed and not lane.backlog]:
            lane.cancel()
            self._lanes.remove(lane)
        snapshots = {lane.name: lane.snapshot() for lane in self}

        def saved() -> None:
            for _, lane_saved in snapshots.values():
                lane_saved()

        return {name: state for name, (state, _) in snapshots.items()}, saved

    async def drain(self, seconds: float) -> None:
        """Deliver until the lanes are empty or the time is up."""
        async with asyncio.TaskGroup() as tasks:
            for lane in self:
                tasks.create_task(lane.drain(seconds))

    async def stop(self) -> None:
        """End every sink at once."""
        async with asyncio.TaskGroup() as tasks:
            for lane in self:
                lane.cancel()
                tasks.create_task(lane.cancelled())

    def close(self) -> None:
        self._worker.close()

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

    async def _free_lane(self, plan: SinkPlan, removed: list[Lane]) -> Lane:
        """The lane for a new sink, once its old sink has ended. It is taken out of `removed`."""
        lane = self._named(plan.name) or next((x for x in removed if x.kind == plan.kind), None)
        if lane is None:
            log.info("sink %s is added", plan.name)
            return self._add(plan.name)
        if lane in removed:
            removed.remove(lane)
        change = "is back in the settings" if lane.is_removed else "has new settings"
        lane.restore()
        await lane.stop(_HANDOVER_SECONDS)
        if lane.name != plan.name:
            await self._let_replays_arrive()
            change = f"replaces {lane.name}"
        kept = f", and gets its backlog of {_parts_of(lane)}" if lane.backlog else ""
        log.info("sink %s %s%s", plan.name, change, kept)
        return lane

    async def _let_replays_arrive(self) -> None:
        """A replayed dead letter finds its lane by name once it is synced, so names must wait."""
        while self._spool.durable < self._spool.last_routed:  # noqa: ASYNC110 (rare and short)
            await asyncio.sleep(_REPLAY_POLL_SECONDS)

    def _named(self, name: str) -> Lane | None:
        return next((lane for lane in self if lane.name == name), None)

    def _runs(self, plan: SinkPlan) -> bool:
        """Whether this very sink, with these settings, is running and is to go on."""
        lane = self._named(plan.name)
        return bool(
            lane and lane.plan and not lane.is_removed and lane.plan.settings == plan.settings
        )

    def _add(self, name: str) -> Lane:
        self._lanes.append(lane := Lane(name, self._spool, self._weights))
        return lane


def _parts_of(lane: Lane) -> str:
    return counted(len(lane.backlog), "part")


def _sources_of_backlogs(
    plans: Sequence[SinkPlan], saved: Mapping[str, SavedLane]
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


def _owed_to(
    name: str, sources: Mapping[str, list[str]], recovered: Recovered
) -> Iterator[tuple[Entry, int]]:
    """Each entry, with the place of its first part that is owed."""
    saved, own = recovered.checkpoint, sources[name]
    states = [saved.lanes[source] for source in own] or [SavedLane({})]
    routes = {0, route_to(name), *map(route_to, own)}
    known_routes = {route_to(other) for other in (*sources, *saved.lanes)}
    for entry in recovered.entries:
        # Up to the checkpoint, the saved lanes say which of them holds a replayed dead letter. One
        # for an unknown sink was replayed after a move, and goes to the sinks that are new.
        is_unknown = entry.route not in known_routes and name not in own
        if entry.route in routes or entry.serial <= saved.through or is_unknown:
            firsts = [
                saved.first_pending_part(state, entry.writer, entry.serial)
                for state in states
                if saved.is_pending(state, entry.writer, entry.serial)
            ]
            if firsts:
                yield entry, max(0, min(*firsts, entry.count - 1))
