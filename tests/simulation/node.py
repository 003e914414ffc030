"""A machine: a disk, and the real collector on it, which is started again whenever it ends.

It may have several spools, for collectors that take over one another's address and folders.
"""

import asyncio
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path

from collector.errors import CollectorError, FlushTimeout, Refused
from collector.host import Host
from collector.service import memory
from collector.service.collector import Collector, Policy
from collector.service.replay import replay
from collector.spool.dead import DeadLetters
from tests.simulation.actors import LARGEST_RECORD_BYTES, name_in
from tests.simulation.disk import Disk, Mount
from tests.simulation.loop import FakeWorker, Process, Violation
from tests.simulation.network import FakeChannel, FakeListener

_REMEMBERED_SECONDS = 60  # a writer that has closed is forgotten after this
_READING = ("read", "list", "exists")
_MOST_OPEN_FILES = 16


class Node:
    def __init__(self, world, address, destinations):
        random = world.random
        self.world, self.address = world, address
        self.destinations = destinations  # all that it ever has
        self.absent = set()  # those that are not in the settings now
        self.disk = Disk(random, world.note)
        self.spool = Path("/data/spool")  # the one that its next life opens
        self.spools = {self.spool: {}}  # each with the time at which it stored each record
        self.limit = random.choice((16_384, 16_384, 65_536, 1 << 30))
        self._disk_seconds = random.choice((0.0002, 0.005, 0.05))
        self.disk_is_slow = False
        self.fuse = None  # (operations that count, how many are left, whether power fails)
        self.crash_on_ack = self.stay_down = False
        self.process = self.collector = None
        self.lives = self._reloads = 0
        self._power_fails = False
        self.supervisor = world.spawn(self._supervise())

    # ---- its lives ----

    async def _supervise(self):
        while not self.stay_down:
            self.lives += 1
            self.process, ended = Process(self.world.loop), asyncio.Event()
            self._mount = Mount(self.disk, self._burn_fuse)
            self.process.on_death += [partial(setattr, self._mount, "alive", False), ended.set]
            self.collector = None
            self.process.spawn(self._serve(self.process))
            await ended.wait()
            if self._power_fails:
                self._power_fails = False
                self.disk.lose_power()
            await asyncio.sleep(self.world.random.uniform(0.01, 0.3))

    async def _serve(self, process):
        world, listener = self.world, FakeListener(self.world.network, process, self.address)
        worker = partial(FakeWorker, process, self._disk_delay)
        self.host = Host(self._mount, world.calendar, world.random, lambda name: worker())
        self.collector = collector = Collector(self.spool, [listener], self._policy(), self.host)
        spool = collector.spool
        spool.on_durable = partial(self._on_durable, self.spools[self.spool], spool.on_durable)
        process.spawn(self._once_running(collector, self._reloads))
        try:
            await collector.run()
        except CollectorError as error:
            world.note("exit", self.address, str(error))
        process.kill()

    def _on_durable(self, stored, then, batch, seconds):
        """A folder drops repeats too, so only here can it show that the spool has missed one."""
        now = self.world.loop.now
        for entry, _ in batch:
            for key in product([entry.writer], entry.seqs):
                if key in stored and now - stored[key] < _REMEMBERED_SECONDS:
                    raise Violation(f"twice: the spool of {self.address} stored a part again")
                stored[key] = now
        then(batch, seconds)

    async def _once_running(self, collector, reloads):
        await collector.running.wait()
        if problems := [problem for problem in collector.problems() if "damage" in problem]:
            raise Violation(f"no disk was damaged, and yet: {problems[0]}")
        self._promise(reloads)

    def _promise(self, reloads):
        """A new sink is owed what comes from now on, unless the settings have changed again."""
        for destination in self._present() if reloads == self._reloads else ():
            if destination.owed_since is None:
                destination.owed_since = self.world.loop.now

    def _disk_delay(self):
        return (0.5 if self.disk_is_slow else self._disk_seconds) * self.world.random.expovariate(1)

    def _present(self):
        return [each for each in self.destinations if each not in self.absent]

    def _policy(self):
        plans = [destination.plan(self) for destination in self._present()]
        return Policy(plans, self.limit, drain_seconds=self.world.random.choice((0, 0.5, 30)))

    @property
    def is_up(self):
        running = self.process.running and self.collector and self.collector.state == "running"
        return running and self.collector.spool.directory == self.spool

    @property
    def is_empty(self):
        return self.is_up and not self.collector.spool.quota.parts

    @property
    def may_skip(self):
        return self.limit < 1 << 30

    def add_spool(self, *, copy):
        """An empty one, or a copy of the present one. Nothing opens it before `switch_to`."""
        path = self.spool.with_name(f"spool-{len(self.spools)}")
        self.spools[path] = {}
        if copy and self.is_up:
            self.disk.copy(self.spool, path)
            self.spools[path] |= self.spools[self.spool]
        return path

    def switch_to(self, spool):
        if spool != self.spool:
            self.spool = spool
            self.crash(power=False)

    def crash(self, *, power):
        self.world.note("power cut" if power else "kill", self.address)
        if self.process.alive:
            self._power_fails = power  # once the write that it may be in has ended
            self.process.kill()
        elif power:
            self.disk.lose_power()

    def _burn_fuse(self, operation, path):
        if self.fuse and operation not in _READING:
            (awaited, suffix), left, power = self.fuse
            if awaited in (None, operation) and fnmatch(str(path), f"*{suffix}"):
                self.fuse = (None, ""), left - 1, power
                if not left:
                    self.fuse = None
                    self.crash(power=power)

    def on_ack(self):
        if self.crash_on_ack:
            self.crash_on_ack = False
            self.crash(power=True)

    def reload(self):
        """Like SIGHUP. If that fails, a restart brings in the new settings."""

        async def apply(collector):
            await collector.running.wait()
            reloads = self._reloads
            try:
                await collector.reconfigure(self._policy())
            except (CollectorError, OSError):
                self.crash(power=False)
            if collector.state == "running" and self.process.alive:
                self._promise(reloads)

        self._reloads += 1
        if self.collector and self.process.alive:
            self.process.spawn(apply(self.collector))

    # ---- seen from outside ----

    def segments(self):
        files = self.disk.find(self.spool).cached.items() if self.is_up else ()
        return [len(file.cached) for name, file in files if name.endswith(".segment")]

    def check_bounds(self):
        # Copying forward needs room for the copy, and any room admits one record.
        if (size := sum(self.segments())) > self.limit * 1.25 + 2 * LARGEST_RECORD_BYTES:
            raise Violation(f"the spool takes {size} bytes, and its limit is {self.limit}")
        if self._mount.open_files > _MOST_OPEN_FILES:
            raise Violation(f"{self._mount.open_files} files are open")
        if self.is_up:
            self._check_credit()
            for lane in self.collector.lanes:
                if bool(lane.status()["unacked"]) != bool(lane.backlog.taken):
                    raise Violation(f"{lane.name} miscounts what it has sent")

    def _check_credit(self):
        alive_since = self.world.loop.now - 2
        total = sum(
            max(0, link.credit - link.freed_bytes - memory.LEAST_WINDOW_BYTES)
            for link in self.collector.ingest.links.values()
            if link.announces and not link.reset and link.heard > alive_since
        )
        if total > memory.WINDOW_POOL_BYTES + max(memory.LOAN_POOL_BYTES, LARGEST_RECORD_BYTES):
            raise Violation(f"senders have credit for {total} bytes")

    def letters(self):
        """Each dead letter, with its store, its path and its destination."""
        for spool in list(self.spools):
            store = DeadLetters(Mount(self.disk), spool)
            for path in store.paths():
                letter = store.read(path)
                destination = next(d for d in self.destinations if letter.sink in d.names)
                yield store, path, letter, destination

    async def tend_dead_letters(self):
        """As an operator would: replay those that may do better, and take the rest away."""
        while True:
            await asyncio.sleep(2)
            with suppress(OSError, Refused):  # its sink may just have moved
                for store, path, letter, destination in list(self.letters()):
                    key = name_in(letter.record)
                    hopeful = destination.gets_replays and destination.owed_since == 0
                    hopeful &= not self.world.sent[key].poisoned
                    if not (hopeful and await self._replay(store, path, destination.names[-1])):
                        destination.buried.add(key)
                        store.remove(path)

    async def _replay(self, store, path, sink):
        """False if it timed out: full dead letters can leave the spool no room for it."""
        world = self.world
        channel = FakeChannel(world.network, Process(world.loop), self.address)
        try:
            await replay(
                store, [path], channel, world.random, destination="", sink=sink, timeout=100
            )
        except FlushTimeout:
            return False
        return True
