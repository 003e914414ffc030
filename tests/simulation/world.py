"""One run from one seed: draw a layout, let things go wrong, heal them, and audit."""

import asyncio
import logging
from collections import defaultdict
from contextlib import ExitStack
from itertools import count, takewhile
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from xxhash import xxh3_64

from tests.simulation.actors import Actor, Judge
from tests.simulation.audit import audit
from tests.simulation.destinations import Files, Learner, Link, Remote, Sabotage
from tests.simulation.loop import Process, Violation, VirtualLoop
from tests.simulation.nemesis import DETOURS, MISHAPS, TRAINING_MISHAPS, heal
from tests.simulation.network import Network
from tests.simulation.node import Node
from tests.simulation.trainer import PATIENT_SECONDS, Trainer

_EPOCH = 1.8e9
_PARTS_PER_SECOND = 10  # keeps a seed cheap
_RECOVERY_SECONDS = 300
# Each collector, upstream first, with those that it sends to.
_ONE_WAY = ({"collector": []}, {"collector": ["hub"], "hub": []})
_SEVERAL_WAYS = (
    {"collector": ["hub"], "neighbour": ["hub"], "hub": []},
    {"collector": ["relay", "hub"], "relay": ["hub"], "hub": []},
    {"collector": ["left", "right"], "left": ["hub"], "right": ["hub"], "hub": []},
)
_READ_THE_CALENDAR = (
    "client.session",
    "client.episode",
    "client.vector.recorder",
    "feed.checkpoints",
)
# So small that these records run into them.
_SMALL_POOLS = {"LEAST_WINDOW_BYTES": 2048, "WINDOW_POOL_BYTES": 8192, "LOAN_POOL_BYTES": 6000}


class World(logging.Handler):
    """`trace` is a digest of every disk operation, frame, mishap and log line, with its time."""

    def __init__(self, seed, show=None):
        super().__init__()
        self.random, self.loop, self._show = Random(seed), VirtualLoop(), show
        self.network = Network(self.loop, self.random, self.note)
        self.trace = xxh3_64()
        self.sent = {}  # parts and annotations
        self.parts = self.groups_trained = 0
        self.blocks = 0  # records of several parts that actors have made
        self.groups = {}  # each group's members, with None for those that have not ended
        self.group_of = {}  # of each episode that has ended
        self.scores = defaultdict(list)  # the annotations of each episode
        self.to_judge, self._free_places = [], []
        self.trainer = None
        self.nodes, self.actors = [], []
        self.calm, self.skew = False, 0.0
        self.poison = self.random.choice((0, 0, 0.05))
        self.has_one_way = self.random.random() < 0.6  # so a writer's order holds
        self.spawn = Process(self.loop).spawn

    def note(self, *event):
        self.trace.update(repr((self.loop.now, event)).encode())
        if self._show:
            self._show(f"{self.loop.now:10.4f}", *event)

    def emit(self, record):
        self.note("log", record.getMessage())
        error = record.exc_info and record.exc_info[1]
        if error and not isinstance(error, Sabotage):  # a lane would retry a bug for ever
            self.loop.fail(error)

    def calendar(self):
        return _EPOCH + self.skew + self.loop.now

    @property
    def allowance(self):
        return 20 + self.loop.now * _PARTS_PER_SECOND

    @property
    def entrances(self):
        """The collectors that a new actor may connect to."""
        return self.nodes[:1] if self.has_one_way else self.nodes[:2]

    def node_at(self, address):
        return next(node for node in self.nodes if node.address == address)

    def replace_actor(self, index):
        old = self.actors[index]
        old.process.kill()
        self.actors[index] = type(old)(self, old.actor_id, old.pause)

    def next_labels(self):
        """For a new episode. Two groups are open at a time, and any actor may add a member."""
        labels = {"policy_version": int(self.loop.now)}
        if self.random.random() < 0.2:
            return labels
        while len(set(self._free_places)) < 2:
            group_id, size = f"group-{len(self.groups)}", self.random.choice((2, 2, 4))
            self.groups[group_id] = [None] * size
            self._free_places += [group_id] * size
        group_id = self._free_places.pop(self.random.randrange(len(self._free_places)))
        return labels | {"group_id": group_id, "group_size": len(self.groups[group_id])}

    def note_ending(self, id, group_id):
        self.group_of[id] = group_id
        self.to_judge.append(id)
        if members := self.groups.get(group_id):
            members[members.index(None)] = id

    def parts_of(self, id):
        return list(takewhile(bool, (self.sent.get((id, number)) for number in count())))

    def run(self):
        """Raises `Violation`, or an error that escaped from the collector."""
        clock = SimpleNamespace(time_ns=lambda: int(self.calendar() * 1e9))
        logger = logging.getLogger("collector")
        with ExitStack() as stack:
            for module in _READ_THE_CALENDAR:
                stack.enter_context(patch(f"collector.{module}.time", clock))
            stack.enter_context(patch("collector.feed.unit_inbox.EPISODE_SECONDS", PATIENT_SECONDS))
            if self.random.random() < 0.5:
                stack.enter_context(patch.multiple("collector.service.memory", **_SMALL_POOLS))
            if self.has_one_way:  # then a folder needs only the writers that a crash can bring back
                stack.enter_context(patch("collector.sinks.stored.REMEMBERED_WRITERS", 0))
            stack.enter_context(patch.multiple(logger, handlers=[self], propagate=False))
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
            self.loop.run(self._story())
        return self

    async def _story(self):
        self._lay_out()
        chores = [self.spawn(self._watch_bounds())]
        chores += [self.spawn(node.tend_dead_letters()) for node in self.nodes]
        await self._storm()
        self.calm = True
        await asyncio.sleep(1)  # for mishaps that are already under way
        heal(self)
        await self._recover()
        for chore in chores:
            chore.cancel()
        for node in self.nodes:
            await self._shut_down(node)
        audit(self)
        self.note("end", len(self.sent))
        self.digest = self.trace.hexdigest()

    def _lay_out(self):
        random = self.random
        destinations = [Files(self, random.choices(("arrow", "csv"), (4, 1))[0])]
        # A commit holds for one spool, so a trainer is promised its data once only on one way.
        if self.has_one_way and random.random() < 0.4:
            self.trainer = Trainer(self)
            destinations.append(self.trainer)
        for make in (Remote,) if self.trainer else (Remote, Learner):
            if random.random() < 0.4:
                destinations.append(make(self, best_effort=random.random() < 0.3))
        if random.random() < 0.3:
            destinations.append(Remote(self, "visitor"))
        weights = (17, 3, 0, 0, 0) if self.has_one_way else (3, 3, 2, 1, 1)
        layout = random.choices((*_ONE_WAY, *_SEVERAL_WAYS), weights)[0]
        for address, onward in layout.items():
            if address != "collector":
                destinations = [] if onward else [Files(self, "arrow")]
            links = [Link(self, target) for target in onward]
            self.nodes.append(Node(self, address, destinations + links))
        for index in range(random.randint(1, 3)):
            self.actors.append(Actor(self, f"actor-{index}", random.choice((0.05, 0.3, 1))))
        if self.trainer or random.random() < 0.3:
            self.actors.append(Judge(self, "judge", random.choice((0.05, 0.3))))

    async def _storm(self):
        random = self.random
        mishaps = random.sample(MISHAPS, random.choice((2, 4, 8, len(MISHAPS))))
        if not self.has_one_way:
            mishaps += random.choices(DETOURS, k=1 + len(mishaps) // 2)
        if self.trainer:
            mishaps += random.choices(TRAINING_MISHAPS, k=1 + len(mishaps) // 2)
        pause, end = random.choice((0.2, 0.5, 1)), random.uniform(3, 9)
        while self.loop.now < end:
            await asyncio.sleep(pause * random.expovariate(1))
            mishap, node = random.choice(mishaps), random.choice(self.nodes)
            self.note("MISHAP", mishap.__name__, node.address)
            mishap(self, node, random)

    async def _watch_bounds(self):
        while True:
            await asyncio.sleep(0.25)
            for node in self.nodes:
                node.check_bounds()

    async def _recover(self):
        await self._until(lambda: all(a.task.done() for a in self.actors), "an actor still waits")
        for node in self.nodes:
            for spool in node.spools if len(node.spools) > 1 else ():  # each gets a last turn
                node.switch_to(spool)
                await self._until(lambda node=node: node.is_empty, "a spool does not empty")
        await self._until(self._is_empty, "the backlog does not empty")
        await self._until(
            lambda: self._is_empty() and all(len(node.segments()) <= 1 for node in self.nodes),
            "the spool does not shrink",
        )

    def _is_empty(self):
        return all(node.is_empty for node in self.nodes)

    async def _shut_down(self, node):
        """A drain with nothing amiss leaves no segment. Then the power goes, for the audit."""
        while not node.stay_down:
            await self._until(lambda: node.is_up, "it does not start")
            node.stay_down = not node.collector.spool.quota.parts
            await asyncio.sleep(0 if node.stay_down else 1)
        node.process.call(node.collector.stop)
        await self._until(node.supervisor.done, "the drain does not end")
        left = [name for name in node.disk.files(node.spool) if name.endswith(".segment")]
        if left and not node.collector.spool.quota.parts:
            raise Violation(f"a drained spool keeps {left}")
        node.disk.lose_power()

    async def _until(self, condition, complaint):
        deadline = self.loop.now + _RECOVERY_SECONDS
        while not condition():
            if self.loop.now > deadline:
                raise Violation(f"stuck: {complaint}, {_RECOVERY_SECONDS} s after the last fault")
            await asyncio.sleep(0.25)
