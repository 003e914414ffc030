"""A trainer that reads whole scored groups, saves the feed's state with its model, and commits."""

import asyncio
import json
from collections import defaultdict
from pathlib import Path

from collector.errors import UsageError
from collector.feed.feed import Feed
from collector.feed.zmq import ZmqInlet
from collector.storage.atomic import replace_file
from collector.storage.filesystem import read_file
from tests.simulation.destinations import Link
from tests.simulation.disk import Disk, Mount
from tests.simulation.loop import FakeWorker, Process, Violation
from tests.simulation.network import FakeListener

PATIENT_SECONDS = 30  # longer than the mishaps can keep a member or a score away
MOMENTS = ("trained", "write", "sync", "rename", "sync_directory", "saved", "sent", "committed")
_CHECKPOINT = Path("/checkpoint")


def _load(fs):
    """The model is a list of the groups that it was trained on, and of the parts it skipped."""
    if fs.exists(_CHECKPOINT):
        return json.loads(read_file(fs, _CHECKPOINT))
    return {"trained": [], "skipped": [], "feed": None}


class Trainer(Link):
    """It has a disk of its own. A kill loses all that it has trained on since its last save."""

    gets_replays = False  # it refuses a group whole, and the sound members are no use alone

    def __init__(self, world):
        super().__init__(world, "learner")
        random = world.random
        self.disk = Disk(random, world.note)
        self.fuse = None  # one of `MOMENTS`, and what happens when the trainer next gets there
        self.process = None
        self._groups_per_save = random.choice((1, 3, 10))
        self._group_timeout = random.choice((0.5, 3, PATIENT_SECONDS, PATIENT_SECONDS))
        self._max_lag = random.choice((None, None, None, 1))
        self.restart()

    def restart(self, *, power=False):
        if self.process:
            self.world.note("kill", "trainer")
            self.process.kill()
            self._fs.alive = False
        self.process = Process(self.world.loop)
        self._fs = Mount(self.disk, lambda operation, path: self._reach(operation))
        self._disk_worker = FakeWorker(self.process, lambda: self.world.random.expovariate(100))
        self.process.spawn(self._live(self.process, power))

    def _reach(self, moment):
        if self.fuse and self.fuse[0] == moment:
            (_, blow), self.fuse = self.fuse, None
            blow()

    async def _pass(self, moment):
        self._reach(moment)
        await asyncio.sleep(0)  # from which a dead process does not wake

    async def _live(self, process, after_power_cut):
        world = self.world
        if after_power_cut:
            self.disk.lose_power()
        await asyncio.sleep(world.random.uniform(0, 0.5))
        if world.nodes[0].may_skip:  # a small spool empties only as fast as groups are given up
            self._group_timeout = min(self._group_timeout, 3)
        model = _load(Mount(self.disk))
        inlet = ZmqInlet(FakeListener(world.network, process, self.kind))
        core = Feed(inlet, self._max_lag, checkpointed=True, resume=model["feed"], loop=world.loop)
        _note_skips(core._inboxes["groups"], model["skipped"])
        async with core as feed:
            try:
                while True:
                    if await self._train(feed, model) or feed.stats.uncommitted:
                        await self._checkpoint(feed, model)
            except UsageError as error:
                raise Violation(f"lost: {error}") from error

    async def _train(self, feed, model):
        """Returns on how many groups."""
        groups = feed.groups(require="reward", group_timeout=self._group_timeout, timeout=0.5)
        count = 0
        while count < self._groups_per_save and (group := await anext(groups, None)):
            self._check_whole(group)
            await asyncio.sleep(self.world.random.expovariate(50))
            model["trained"].append([episode.id for episode in group])
            feed.ack(group)
            count += 1
            await self._pass("trained")
        return count

    async def _checkpoint(self, feed, model):
        model["feed"] = feed.state_dict()
        await self._save(model)
        await self._commit(feed, model["feed"])

    async def _save(self, model):
        await self._disk_worker.run(replace_file, self._fs, _CHECKPOINT, json.dumps(model).encode())
        await self._pass("saved")

    async def _commit(self, feed, state):
        stored = feed.commit(state, self.world.random.choice((0.01, 10, 10)))
        await asyncio.sleep(0.001)
        await self._pass("sent")
        if await stored:
            await self._pass("committed")

    def _check_whole(self, group):
        world = self.world
        if {episode.id for episode in group} != set(world.groups.get(group.id, [group.id])):
            raise Violation(f"torn: the trainer got {group}, which has other members")
        for episode in group:
            parts = world.parts_of(episode.id)
            steps = parts[0].obs[: sum(part.place[1] for part in parts)]
            if not parts[-1].last or len(episode) != len(steps):
                raise Violation(f"torn: the trainer got only some steps of {episode.id}")
            is_same = not len(steps) or episode.steps["obs"].tobytes() == steps.tobytes()
            given = [sent.values for sent in world.scores[episode.id]]
            if not is_same or episode.annotations not in given:
                raise Violation(f"altered: the trainer got a {episode.id} that nobody sent")

    def audit(self):
        """Only what is in its last checkpoint counts."""
        self.process.kill()
        self.disk.lose_power()
        model, world = _load(Mount(self.disk)), self.world
        fates = defaultdict(list)
        for id, number in model["skipped"]:
            fates[id, number].append("skipped")
        for id in (id for group in model["trained"] for id in group):
            for number in range(len(world.parts_of(id))):
                fates[id, number].append("trained on")
        for key, sent in world.sent.items():
            own = fates[key]
            if len(own) > 1:
                raise Violation(f"twice: {key} was {', and '.join(own)}")
            if sent.acknowledged and not (own or sent.is_annotation or key in self.buried):
                raise Violation(f"lost: {key} was acknowledged, and not trained on or skipped")
        if self._group_timeout == PATIENT_SECONDS and not self._max_lag:
            self._check_nothing_sound_is_skipped({id for ids in model["trained"] for id in ids})
        world.groups_trained = len(model["trained"])

    def _check_nothing_sound_is_skipped(self, trained):
        world = self.world

        def is_sound(id):
            parts = world.parts_of(id)
            is_stored = all(part.acknowledged and not part.poisoned for part in parts)
            is_scored = any(sent.acknowledged for sent in world.scores[id])
            return is_scored and is_stored and parts[-1].last

        for id, group_id in world.group_of.items():
            members = world.groups.get(group_id, [id])
            if id not in trained and None not in members and all(map(is_sound, members)):
                raise Violation(f"lost: {id} was whole and scored in time, and yet was skipped")


def _note_skips(inbox, skipped):
    """A feed tells only how many it skips. This notes which parts, if it does count them."""
    judge, on_unused, stats = inbox._judge, inbox.assembler._on_unused, inbox.stats
    add_part, keys = inbox.assembler.add_part, {}

    def note_key(part, now):
        keys[part.name] = part.id, part.part
        add_part(part, now)

    def note(names, call, *arguments):
        before = stats.stale + stats.incomplete + stats.unscored + stats.unused
        result = call(*arguments)
        if stats.stale + stats.incomplete + stats.unscored + stats.unused > before:
            skipped.extend(keys[name] for name in names if name in keys)
        return result

    inbox.assembler.add_part = note_key
    inbox._judge = lambda unit, *rest: note(unit.names, judge, unit, *rest)
    inbox.assembler._on_unused = lambda names, why: note(names, on_unused, names, why)
