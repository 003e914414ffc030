"""The service, from start to drain. It is given its listeners, sinks and host, and picks none."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from collector.display import counted
from collector.formats.folder.listing import KINDS
from collector.host import Host
from collector.limits import GIB
from collector.ranking import Weights
from collector.service.activity import Activity
from collector.service.dispatcher import Dispatcher
from collector.service.ingest import Ingest
from collector.service.lane import SinkPlan
from collector.service.lanes import Lanes
from collector.spool.store import NewRecords, Spool
from collector.spool.upkeep import Upkeep
from collector.tasks import raising_first_error
from collector.transport.base import Listener

# A drain first takes the records that are already on their way.
_LULL_SECONDS = 0.25  # it stops once none has come for this long
_LAST_ARRIVALS_SECONDS = 1.0  # or after this long in all
_CLOSING_SECONDS = 3.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Policy:
    """The settings that may change while it runs."""

    sinks: Sequence[SinkPlan]
    spool_limit: int = 8 * GIB
    weights: Weights = field(default_factory=Weights)
    forget_seconds: float = 3 * 86_400
    drain_seconds: float = 30.0


class Collector:
    """Joins the parts of the service, and runs them from the start to the end of a drain.

        listeners -> Ingest -> Spool -> Dispatcher -> a Lane for each sink

    `run` owns the spool's tasks, and each lane its own. However `run` ends, every sink is closed
    and the spool unlocked, and all that was acknowledged is delivered or still in the spool.
    """

    def __init__(
        self, spool: Path, listeners: Sequence[Listener], policy: Policy, host: Host
    ) -> None:
        self.state = "starting"  # then running, draining and stopped
        self.policy = policy
        self.on_sync: Callable[[float], None] = lambda seconds: None
        self.on_ack: Callable[[float], None] = lambda seconds: None
        self.spool = Spool(spool, policy.spool_limit, host)
        self.lanes = Lanes(self.spool, policy.weights)
        self.dispatcher = Dispatcher(self.spool, self.lanes)
        self.ingest = Ingest(
            listeners,
            self.spool,
            self.dispatcher.has_sink,
            lambda seconds: self.on_ack(seconds),
            self.dispatcher.make_room,
        )
        self.activity = Activity()
        self.running = asyncio.Event()
        self._upkeep = Upkeep(self.spool, self.lanes.snapshot, policy.forget_seconds)
        self._stop, self._hurry = asyncio.Event(), asyncio.Event()
        self._changing, self._committing = asyncio.Lock(), asyncio.Lock()
        self._checkpoint_lost = False
        self.spool.on_durable, self.spool.on_room = self._on_durable, self.ingest.on_room
        self.spool.holds_actors_back = lambda: bool(self.ingest.held_back())

    def stop(self) -> None:
        """Drain; or, the second time, stop at once. Either way, what is left stays in the spool."""
        (self._hurry if self._stop.is_set() else self._stop).set()

    async def run(self) -> None:
        """Serve until `stop`. Raises `CollectorError` if it cannot start, or a sync fails."""
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._close)
            recovered = await self.spool.open()
            self._checkpoint_lost = recovered.checkpoint_lost
            await self.lanes.start(self.policy.sinks, recovered)
            del recovered
            await self._upkeep.checkpoint()
            self.ingest.listen()
            self.state = "running"
            self.running.set()
            with raising_first_error():
                async with asyncio.TaskGroup() as tasks:
                    work = self.spool.run, self._upkeep.run, self.spool.dead_letters.keep_counting
                    chores = [tasks.create_task(each()) for each in work]
                    await self._stop.wait()
                    await self._drain_unless_hurried(tasks)
                    for chore in chores:
                        chore.cancel()
            await _briefly(partial(self._upkeep.checkpoint, closing=True))

    async def reconfigure(self, policy: Policy) -> None:
        """Raises `CollectorError`, with the old policy still in force, if a sink is refused."""
        async with self._changing:
            if self.state != "running":
                return
            await self.lanes.reconfigure(policy.sinks, policy.weights)
            self.policy = policy
            self.spool.set_limit(policy.spool_limit)
            self._upkeep.forget_seconds = policy.forget_seconds
            await self._upkeep.checkpoint()

    async def commit(self) -> None:
        """Return once each file sink has committed all that is acknowledged by now.

        Raises `Unavailable` if one of them fails first. Other sinks are not waited for: a learner
        settles when it likes, and may be the very caller.
        """
        async with self._committing:
            for lane in [lane for lane in self.lanes if lane.kind in KINDS and lane.has_sink]:
                await lane.flush()

    async def _drain_unless_hurried(self, tasks: asyncio.TaskGroup) -> None:
        self.state = "draining"
        log.info("draining: sinks get up to %g s for their backlogs", self.policy.drain_seconds)
        either = [tasks.create_task(self._drain()), tasks.create_task(self._hurry.wait())]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        for task in either:
            task.cancel()
        await self.lanes.stop()

    async def _drain(self) -> None:
        loop, ingest = asyncio.get_running_loop(), self.ingest
        started, seconds = loop.time(), self.policy.drain_seconds
        last_call = started + min(_LAST_ARRIVALS_SECONDS, seconds / 2)
        lull_ends = float("-inf")
        while loop.time() < last_call and ingest.last_arrival + _LULL_SECONDS > lull_ends:
            lull_ends = max(ingest.last_arrival, started) + _LULL_SECONDS
            await asyncio.sleep(min(lull_ends, last_call) - loop.time())
        ingest.accepting = False
        with suppress(TimeoutError):
            async with asyncio.timeout(1.0 if self.spool.problem else max(seconds / 2, 1.0)):
                await self.spool.synced()
        await _briefly(ingest.close)
        async with self._changing:
            await self.lanes.drain(started + seconds - loop.time())

    async def _close(self) -> None:
        self.state = "stopped"
        self.ingest.accepting = False
        async with AsyncExitStack() as steps:  # last to first, each whatever became of the others
            steps.callback(self._upkeep.close)
            steps.callback(self.lanes.close)
            for close in (self.spool.close, self.lanes.stop, self.ingest.close):
                steps.push_async_callback(_briefly, close)

    def _on_durable(self, batch: NewRecords, sync_seconds: float) -> None:
        self.on_sync(sync_seconds)
        self.ingest.settle_synced()
        self.activity.add([record for _, record in batch], asyncio.get_running_loop().time())
        self.dispatcher.dispatch([entry for entry, _ in batch])

    # ---- health ----

    @property
    def undelivered(self) -> int:
        """The largest backlog of a sink that is in the settings, in parts."""
        return max((len(lane.backlog) for lane in self.lanes if lane.plan), default=0)

    def unready(self) -> str | None:
        """Why actors cannot publish now, if so."""
        if self.state != "running":
            return f"it is {self.state}"
        problems = [listener.problem for listener in self.ingest.listeners]
        return self.spool.problem or (problems[0] if all(problems) else None)

    def problems(self) -> list[str]:
        spool, lanes = self.spool, self.lanes
        found = [listener.problem for listener in self.ingest.listeners if self.state == "running"]
        found += [spool.problem, self._upkeep.problem]
        found += [f"{lane.name}: {why}" for lane in lanes if (why := lane.problem)]
        if damaged := spool.damaged_records:
            found.append(f"damage in the spool cost {counted(damaged, 'part')}: check its disk")
        if letters := spool.dead_letters.count:
            found.append(
                f"the spool holds {counted(letters, 'dead letter')}: "
                "see `collector dead-letters list`"
            )
        if self._checkpoint_lost:
            found.append("the spool's checkpoint was damaged, so sinks may get some parts twice")
        return list(filter(None, found))

    def status(self, *, actors: bool = True) -> dict[str, Any]:
        spool, ingest, activity = self.spool, self.ingest, self.activity
        totals = ("trajectories", "parts", "steps", "bytes")
        return {
            "state": self.state,
            "problems": self.problems(),
            "acknowledged": {key: getattr(activity, key) for key in totals},
            "duplicates": ingest.duplicates,
            "refusals": dict(ingest.refusals),
            "links": len(ingest.links),
            "links_held_back": len(ingest.held_back()),
            "spool": {
                "path": str(spool.directory),
                "bytes": spool.disk_bytes,
                "limit": spool.quota.limit,
                "pending": spool.quota.parts,
                "pending_bytes": spool.quota.used,
                "writers": len(spool.writers),
                "damaged_records": spool.damaged_records,
            },
            "sinks": [lane.status() for lane in self.lanes],
            "actor_count": activity.actor_count(spool.quota),
            "actors": activity.by_actor(spool, self.lanes, ingest.held_back()) if actors else [],
        }


async def _briefly(close: Callable[[], Awaitable[object]]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_CLOSING_SECONDS):
            await close()
