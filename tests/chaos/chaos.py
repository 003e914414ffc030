"""Real processes on loopback under random signals, then an audit: `python -m tests.chaos.chaos`.

Three actors (one over NATS) feed a collector with an Arrow, a CSV, a NATS and a ZMQ sink. A learner
reads the ZMQ sink. One to three workers read the stream, which is small and is reclaimed as they
ack. The broker has default settings. The seed fixes the order of the strikes, but not their timing.
With an odd seed the stream holds blocks, and with an even one plain records.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

from tests.chaos.audit import STARTED, TERMINATED, count, promises
from tests.chaos.roles import CLOSE_SECONDS, READY, describe, read_journal, write_journal
from tests.support.damage import find_damage
from tests.support.folders import committed_files, read_files
from tests.support.nats import Broker
from tests.support.processes import Collector, free_url, wait_for

_ROOT = Path(__file__).parents[2]
# How often each strike comes. "workers" stops all the stream's readers, and starts another number.
_STRIKES = {
    "collector": {SIGKILL: 35, SIGSTOP: 10, SIGTERM: 5},
    "broker": {SIGKILL: 14, SIGSTOP: 4, SIGTERM: 7},
    "actor": {SIGKILL: 14, SIGSTOP: 4, SIGTERM: 10},
    "learner": {SIGKILL: 14, SIGSTOP: 4, SIGTERM: 2},
    "workers": {SIGKILL: 4, SIGTERM: 4},
}
_FIRST_STRIKES = [("actor", SIGTERM), ("broker", SIGTERM), ("workers", SIGTERM)]  # in any run
_MOST_WORKERS = 3
_KILLS_TO_FILL_THE_STREAM = 20  # a run of so many that reclaimed nothing has not tested that
PATIENCE_SECONDS = 180


def stored_parts(folder):
    """With any repeats, which `read` would hide."""
    return read_files(committed_files(folder))


def strikes(random):
    yield from _FIRST_STRIKES
    weights = {(kind, number): n for kind, row in _STRIKES.items() for number, n in row.items()}
    while True:
        yield random.choices(list(weights), list(weights.values()))[0]


class Role:
    def __init__(self, role, journal, *arguments):
        self.command = [sys.executable, "-m", "tests.chaos.roles", role, journal, *arguments]
        self.journal = journal
        self.process = None

    def start(self, wait=False):
        write_journal(self.journal, STARTED)
        self._size = self.journal.stat().st_size
        with open(self.journal.with_suffix(".log"), "ab") as log:
            self.process = subprocess.Popen(self.command, cwd=_ROOT, stdout=log, stderr=log)

    def _ready(self):
        assert self.process.poll() is None, self.journal.with_suffix(".log").read_text()
        return self.journal.stat().st_size > self._size

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def await_death(actor):
    """With a collector or without, an actor dies of its SIGTERM, and on time."""
    assert actor.process.wait(2 * CLOSE_SECONDS) == -SIGTERM, f"see {actor.journal}.log"
    write_journal(actor.journal, TERMINATED)


def end_without_loss(actor):
    def since():
        return read_journal(actor.journal)[before:]

    before = len(read_journal(actor.journal))
    wait_for(lambda: ["flushed"] in since(), PATIENCE_SECONDS)
    actor.process.terminate()
    await_death(actor)
    assert ["loss"] not in since(), f"see {actor.journal}.log"


class Run:
    def __init__(self, folder, record_format):
        self.folder, self.broker, feed = folder, Broker(folder / "broker", limit=None), free_url()
        files = [f"{kind}:{folder / kind}?roll-seconds=0.5" for kind in ("arrow", "csv")]
        stream = f"{self.broker.url}?max-bytes=4MiB&reclaim&format={record_format}"
        args = ["--listen", self.broker.url, "--spool-limit", "64MiB", "--drain-timeout", "2"]
        self.collector = Collector(folder / "collector", *files, stream, feed, args=args)
        urls = (self.collector.url, self.collector.url, self.broker.url)
        self.actors = [Role("actor", folder / f"actor-{n}", url) for n, url in enumerate(urls)]
        self.zmq_learner = Role("learner", folder / "zmq", feed)
        self.workers = self._make_workers(1)
        self.signals = Counter()

    def _make_workers(self, workers):
        return [
            Role("learner", self.folder / f"nats-{n}", self.broker.url, str(n), str(workers))
            for n in range(workers)
        ]

    @property
    def kinds(self):
        return {
            "collector": [self.collector],
            "broker": [self.broker],
            "actor": self.actors,
            "learner": [self.zmq_learner, *self.workers],
        }

    @property
    def everyone(self):
        return [member for members in self.kinds.values() for member in members]

    @property
    def kills(self):
        return sum(times for (name, _), times in self.signals.items() if name == "SIGKILL")

    def strike(self, kind, number, random):
        victims = self.workers if kind == "workers" else [random.choice(self.kinds[kind])]
        if random.random() < 0.85:  # else it may be caught starting up, or in recovery
            for member in (*victims, self.collector):
                wait_for(member._ready, PATIENCE_SECONDS)
        time.sleep(random.uniform(0.05, 0.7))
        for victim in victims:
            assert victim.process.poll() is None, f"the {kind} ended by itself: see {self.folder}"
            victim.process.send_signal(number)
        self.signals[number.name, kind] += 1
        if number == SIGSTOP:
            time.sleep(random.choice((0.2, 0.5, 3)))
            victims[0].process.send_signal(SIGCONT)
            return
        for victim in victims:
            if (kind, number) == ("actor", SIGTERM):
                await_death(victim)
            victim.process.wait(PATIENCE_SECONDS)
        if kind == "workers":
            others = [n for n in range(1, _MOST_WORKERS + 1) if n != len(victims)]
            victims = self.workers = self._make_workers(random.choice(others))
        for victim in victims:
            victim.start(wait=False)

    def settle(self):
        """With no more faults, the actors must store all they hold, and each backlog must empty."""
        for member in self.everyone:
            wait_for(member._ready, PATIENCE_SECONDS)
        for actor in self.actors:
            end_without_loss(actor)
        wait_for(lambda: not self.collector.status()["spool"]["pending"], PATIENCE_SECONDS)
        assert self.collector.stop() == 0, self.collector.log
        state = self.broker.stream()["state"]
        self.reclaimed = state["last_seq"] - state["messages"]
        deadline, promised = time.monotonic() + PATIENCE_SECONDS, self.promised()
        while count(self._learnt("nats-?"), promised)["lost"] and time.monotonic() < deadline:
            time.sleep(0.5)

    def promised(self):
        return promises(line for actor in self.actors for line in read_journal(actor.journal))

    def _learnt(self, pattern):
        lines = (line for path in self.folder.glob(pattern) for line in read_journal(path))
        return [line for line in lines if line not in ([STARTED], [READY])]

    def audit(self):
        found = {
            kind: [describe(part).split() for part in stored_parts(self.folder / kind)]
            for kind in ("arrow", "csv")
        }
        found |= {"zmq learner": self._learnt("zmq"), "nats learner": self._learnt("nats-?")}
        promised = self.promised()
        return {name: count(lines, promised) for name, lines in found.items()}


def chaos(folder, kills, seed, seconds):
    """Prints a report, and returns what is wrong."""
    run, random, started = Run(folder, record_format=1 + seed % 2), Random(seed), time.monotonic()
    try:
        for member in run.everyone:
            member.start(wait=False)
        for kind, number in strikes(random):
            if run.kills >= kills or time.monotonic() - started > seconds:
                break
            run.strike(kind, number, random)
            print(f"{run.kills} of {kills} kills", end="\r", file=sys.stderr, flush=True)
        run.settle()
        version = run.broker.monitor("varz")["version"]
    finally:
        for member in run.everyone:
            member.kill()
    audit, promised = run.audit(), run.promised().values()
    seconds_taken = time.monotonic() - started
    print(f"seed {seed}, nats-server {version}: {run.kills} kills in {seconds_taken:.0f} s")
    for (name, kind), times in sorted(run.signals.items()):
        print(f"  {name:8} {kind:10} {times}")
    cut_short = sum(promise.endings == ("interrupted",) for promise in promised)
    print(f"{len(promised)} episodes were acknowledged, {cut_short} of them cut short by SIGTERM")
    print(f"{run.reclaimed} messages were reclaimed")
    problems = [f"only {run.kills} kills fitted in {seconds} s"] if run.kills < kills else []
    if kills >= _KILLS_TO_FILL_THE_STREAM and not run.reclaimed:
        problems.append("nothing was reclaimed")
    for name, counts in audit.items():
        print(f"  {name:13}", *(f"{number:7} {key}" for key, number in counts.items()))
        forbidden = ("lost", "altered") if "learner" in name else ("lost", "altered", "repeated")
        problems += [f"{name}: {counts[key]} {key}" for key in forbidden if counts[key]]
    for path in (folder / "arrow", folder / "csv", run.collector.spool):
        problems += find_damage(path)
    return problems


def main(run=chaos, description=__doc__, kills=200):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--kills", type=int, default=kills)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1800, help="the most time for the kills")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    if problems := run(folder, options.kills, options.seed, options.seconds):
        sys.exit("\n".join([*problems, f"FAILED; everything is kept in {folder}"]))
    shutil.rmtree(folder)
    print("passed")


if __name__ == "__main__":
    main()
