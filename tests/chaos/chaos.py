"""Real processes on loopback under random signals, then an audit: `python -m tests.chaos.chaos`.

Three actors (one over NATS) feed a collector with an Arrow, a CSV, a NATS and a ZMQ sink, and a
learner reads each transport. The seed fixes the order of the signals, but not their timing.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

from collector.cli.formats import find_damage
from collector.files.folder import committed_files
from collector.sources.read import read_files
from tests.chaos.roles import READY, describe, read_journal
from tests.support.nats import Broker
from tests.support.processes import Collector, free_url, wait_for

_ROOT = Path(__file__).parents[2]
_SIGNALS = {signal.SIGKILL: 7, signal.SIGSTOP: 2, signal.SIGTERM: 1}
_PATIENCE_SECONDS = 180


def stored_parts(folder):
    """With any repeats, which `read` would hide."""
    return read_files(committed_files(folder))


class Role:
    def __init__(self, role, url, journal):
        self.command = [sys.executable, "-m", "tests.chaos.roles", role, url, journal]
        self.journal = journal
        self.process = None

    def start(self, wait=False):
        self.journal.touch()
        self._size = self.journal.stat().st_size
        with open(self.journal.with_suffix(".log"), "ab") as log:
            self.process = subprocess.Popen(self.command, cwd=_ROOT, stdout=log, stderr=log)

    def _ready(self):
        assert self.process.poll() is None, self.journal.with_suffix(".log").read_text()
        return self.journal.stat().st_size > self._size

    def lines(self):
        return [line for line in read_journal(self.journal) if line != [READY]]

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Run:
    def __init__(self, folder):
        self.folder, self.broker, feed = folder, Broker(folder / "broker"), free_url()
        files = [f"{kind}:{folder / kind}?roll-seconds=0.5" for kind in ("arrow", "csv")]
        args = ["--listen", self.broker.url, "--spool-limit", "64MiB", "--drain-timeout", "2"]
        self.collector = Collector(folder / "collector", *files, self.broker.url, feed, args=args)
        urls = (self.collector.url, self.collector.url, self.broker.url)
        self.actors = [Role("actor", url, folder / f"actor-{n}") for n, url in enumerate(urls)]
        self.learners = {
            "zmq learner": Role("learner", feed, folder / "zmq"),
            "nats learner": Role("learner", self.broker.url, folder / "nats"),
        }
        self.kinds = {
            "collector": [self.collector],
            "broker": [self.broker],
            "actor": self.actors,
            "learner": list(self.learners.values()),
        }
        self.everyone = [member for members in self.kinds.values() for member in members]
        self.signals = Counter()

    def strike(self, random):
        kind = random.choices(list(self.kinds), (5, 2, 2, 2))[0]
        victim = random.choice(self.kinds[kind])
        number = random.choices(list(_SIGNALS), list(_SIGNALS.values()))[0]
        if random.random() < 0.85:  # else it may be caught starting up, or in recovery
            wait_for(victim._ready, _PATIENCE_SECONDS)
            wait_for(self.collector._ready, _PATIENCE_SECONDS)
        time.sleep(random.uniform(0.05, 0.7))
        assert victim.process.poll() is None, f"the {kind} ended by itself: see {self.folder}"
        victim.process.send_signal(number)
        self.signals[number.name, kind] += 1
        if number == signal.SIGSTOP:
            time.sleep(random.choice((0.2, 0.5, 3)))
            victim.process.send_signal(signal.SIGCONT)
            return
        with suppress(subprocess.TimeoutExpired):  # an actor may be waiting for a dead broker
            victim.process.wait(4)
        victim.kill()
        victim.start(wait=False)

    @property
    def kills(self):
        return sum(count for (name, _), count in self.signals.items() if name == "SIGKILL")

    def settle(self):
        """With no more faults, the actors must finish and every backlog must empty."""
        for member in self.everyone:
            wait_for(member._ready, _PATIENCE_SECONDS)
        for actor in self.actors:
            wait_for(actor.lines, _PATIENCE_SECONDS)
            actor.process.terminate()
        for actor in self.actors:
            assert actor.process.wait(_PATIENCE_SECONDS) == 0, f"see {actor.journal}.log"
        wait_for(lambda: not self.collector.status()["spool"]["pending"], _PATIENCE_SECONDS)
        assert self.collector.stop() == 0, self.collector.log
        deadline, learner = time.monotonic() + _PATIENCE_SECONDS, self.learners["nats learner"]
        while self._lost(learner.lines()) and time.monotonic() < deadline:
            time.sleep(0.5)

    def acknowledged(self):
        return {id: int(length) for actor in self.actors for id, length in actor.lines()}

    def _lost(self, lines):
        parts = defaultdict(dict)
        for id, part, length, _ in lines:
            parts[id][part] = int(length)
        return sum(sum(parts[id].values()) != n for id, n in self.acknowledged().items())

    def audit(self):
        """For each destination: parts, episodes lost, parts repeated, parts altered."""
        found = {
            kind: [describe(part).split() for part in stored_parts(self.folder / kind)]
            for kind in ("arrow", "csv")
        }
        found |= {name: learner.lines() for name, learner in self.learners.items()}
        return {
            name: {
                "parts": len(lines),
                "lost": self._lost(lines),
                "repeated": len(lines) - len({(id, part) for id, part, *_ in lines}),
                "altered": sum(line[-1] != "intact" for line in lines),
            }
            for name, lines in found.items()
        }


def chaos(folder, kills, seed, seconds):
    """Prints a report, and returns what is wrong."""
    run, random, started = Run(folder), Random(seed), time.monotonic()
    with ExitStack() as stack:
        for member in run.everyone:
            stack.callback(member.kill)
            member.start(wait=False)
        while run.kills < kills and time.monotonic() - started < seconds:
            run.strike(random)
            print(f"{run.kills} of {kills} kills", end="\r", file=sys.stderr, flush=True)
        run.settle()
    audit = run.audit()
    print(f"seed {seed}: {run.kills} kills in {time.monotonic() - started:.0f} s")
    for (name, kind), count in sorted(run.signals.items()):
        print(f"  {name:8} {kind:10} {count}")
    print(f"{len(run.acknowledged())} episodes were acknowledged")
    problems = [f"only {run.kills} kills fitted in {seconds} s"] if run.kills < kills else []
    for name, counts in audit.items():
        print(f"  {name:13}", *(f"{count:7} {key}" for key, count in counts.items()))
        forbidden = ("lost", "altered") if name in run.learners else ("lost", "altered", "repeated")
        problems += [f"{name}: {counts[key]} {key}" for key in forbidden if counts[key]]
    for path in (folder / "arrow", folder / "csv", run.collector.spool):
        problems += find_damage(path)
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1200, help="the most time for the kills")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    if problems := chaos(folder, options.kills, options.seed, options.seconds):
        sys.exit("\n".join([*problems, f"FAILED; everything is kept in {folder}"]))
    shutil.rmtree(folder)
    print("passed")


if __name__ == "__main__":
    main()
