"""The GRPO example under `kill -9`, then an audit: `python -m tests.chaos.training`.

The trainer, the judge and the collector are killed at random moments, and around the trainer's save
and commit. At the end the workers stop, and one rank with batches of one group uses up the rest.
The seed fixes the order of the kills, but not their timing.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from random import Random

import collector
from examples.grpo.policy import load
from examples.grpo.run import ONE_MACHINE
from tests.chaos.roles import read_journal
from tests.chaos.training_audit import MUST_BE_NONE, count, stored_digests, surviving
from tests.support.nats import Broker
from tests.support.processes import Collector, free_url, wait_for

# It has imported torch, so that a process is back within moments of its kill.
_FORK_SERVER = multiprocessing.get_context("forkserver")
# Who is killed, and when. A run goes through all of these before any comes again.
STRIKES = [
    ("trainer", "after-save"),
    ("trainer", "before-save"),
    ("trainer", "in-commit"),
    ("trainer", "any"),
    ("collector", "after-save"),
    ("collector", "in-commit"),
    ("collector", "any"),
    ("collector trainer", "after-save"),
    ("collector trainer", "any"),
    *[("judge", "any")] * 4,
]
# By turns, a life of the trainer skips the backlog of its downtime, or trains on it.
_MAX_LAGS, _LAST_MAX_LAG = (60, 5), 500
_PATIENCE_SECONDS = 180


class EndedByItself(Exception):
    pass


def _run_module(module, arguments, env, log):
    os.environ |= env
    sys.argv[1:] = arguments
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import_module(module).main()


class Run:
    def __init__(self, folder, judge_url, trainer_url, faults):
        self.folder, self.checkpoint = folder, folder / "checkpoint.pt"
        self.judge_url, self.trainer_url, self.faults = judge_url, trainer_url, faults
        arrow = f"arrow:{folder / 'arrow'}?roll-seconds=0.5"
        self.collector = Collector(folder / "collector", arrow, *{judge_url, trainer_url})
        self.processes, self.life = {}, 0

    def _spawn(self, name, module, *arguments, **env):
        env |= {"COLLECTOR_URL": self.collector.url}
        call = module, list(map(str, arguments)), env, self.folder / f"{name}.log"
        self.processes[name] = _FORK_SERVER.Process(target=_run_module, args=call)
        self.processes[name].start()

    def start(self, role):
        if role == "collector":
            self.collector.start(wait=False)
        elif role == "trainer":
            self._start_trainer(2, "--max-lag", _MAX_LAGS[self.life % 2])
        else:
            argument = self.judge_url if role == "judge" else self.checkpoint
            self._spawn(role, f"examples.grpo.{role}", argument)

    def _start_trainer(self, ranks, *options):
        self.life += 1
        arguments = [self.folder, self.life, self.faults, self.trainer_url, self.checkpoint]
        arguments += ["--init-method", f"file://{self.folder}/meet-{self.life}"]
        arguments += ["--updates", 10**9, *options]
        for rank in range(ranks):
            place = {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
            self._spawn(f"rank-{rank}", "tests.chaos.training_rank", *arguments, **place)

    def _wait_for(self, condition):
        def check():
            assert self.collector.process.poll() is None, self.collector.log
            for name, process in self.processes.items():
                if process.exitcode:
                    log = (self.folder / f"{name}.log").read_text().strip()
                    raise EndedByItself(f"{name} ended by itself: {log.splitlines()[-1]}")
            return condition()

        return wait_for(check, _PATIENCE_SECONDS)

    def _updates(self):
        """Of the trainer's present life."""
        return sum(line[1] == str(self.life) for line in read_journal(self.folder / "rank-0"))

    def _kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.join()

    def strike(self, victims, moment, random):
        if moment != "any" or random.random() < 0.75:  # else it may catch a start or a recovery
            enough = self._updates() + random.randint(1, 12)
            self._wait_for(lambda: self._updates() >= enough)
        hold = self.folder / ("after-save" if moment == "in-commit" else moment)
        if moment == "any":
            time.sleep(random.uniform(0, 1))
        else:
            hold.touch()
            self._wait_for((self.folder / "holding").exists)
        if moment == "in-commit":
            hold.unlink()
            time.sleep(random.uniform(0, 0.015))
        for victim in victims:
            if victim == "trainer":
                self._kill_trainer(random.randrange(2) if moment == "any" else 0)
            elif victim == "judge":
                self._kill("judge")
            else:
                self.collector.kill()
        hold.unlink(missing_ok=True)
        (self.folder / "holding").unlink(missing_ok=True)
        for victim in victims:
            time.sleep(random.choice((0, 0, 0.5, 2)))  # in which a backlog grows
            self.start(victim)

    def _kill_trainer(self, rank):
        """The other rank must end by itself, unless the two had not met yet."""
        has_met, other = self._updates(), f"rank-{1 - rank}"
        self._kill(f"rank-{rank}")
        if has_met:
            wait_for(lambda: self.processes[other].exitcode, _PATIENCE_SECONDS)
        self._kill(other)

    def finish(self):
        """Returns the audit, once the trainer finds nothing more to train on."""
        self._wait_for(self._updates)
        self.processes["rollouts"].terminate()
        self._wait_for(lambda: self.processes["rollouts"].exitcode == 0)
        self._kill_trainer(0)
        stored, counts = stored_digests(self._wait_for(self._all_scored)), None
        while True:  # more than once only if a group is missing, or was slow to come
            self._start_trainer(
                1, "--groups-per-rank", 1, "--max-lag", _LAST_MAX_LAG, "--timeout", 2
            )
            self._wait_for(lambda: self.processes["rank-0"].exitcode == 0)
            before, counts = counts, self._audit(stored)
            if not counts["lost"] or counts == before:
                return counts

    def _all_scored(self):
        """The Arrow sink's episodes, once it has all of them and their rewards."""
        if not self._wait_for(self.collector._ready):
            return None
        sinks = self.collector.status()["sinks"]
        if any(sink["backlog"] for sink in sinks if sink["name"].startswith("arrow")):
            return None
        episodes = list(collector.read(self.folder / "arrow"))
        return all("reward" in episode.annotations for episode in episodes) and episodes

    def _audit(self, stored):
        saved = load(self.checkpoint)
        journal = read_journal(self.folder / "rank-0") + read_journal(self.folder / "rank-1")
        trained, rolled_back = surviving(journal, saved["version"])
        counts = count(trained, saved["skipped_groups"].split(), saved["skipped"], stored)
        return counts | {"rolled back": rolled_back}

    def end(self):
        self.collector.kill()
        for name in list(self.processes):
            self._kill(name)


def plan(kills, random):
    """Strikes that add up to that many kills."""
    while kills:
        for victims, moment in random.sample(STRIKES, len(STRIKES)):
            if (more := len(victims.split())) <= kills:
                kills -= more
                yield victims, moment


def chaos(folder, transport, strikes, random, faults="", seconds=1800):
    """Prints a report, and returns what is wrong."""
    started, urls = time.monotonic(), [free_url(), free_url()]
    with ExitStack() as stack:
        if transport == "nats":
            urls = [f"{stack.enter_context(Broker(folder / 'broker')).url}?format=2"] * 2
        run = Run(folder, *urls, faults)
        stack.callback(run.end)
        for role in ("collector", "trainer", "judge", "rollouts"):
            run.start(role)
        try:
            for done, (victims, moment) in enumerate(strikes):
                if time.monotonic() - started > seconds:
                    return [f"only {done} of {len(strikes)} strikes fitted in {seconds} s"]
                print(f"{done} of {len(strikes)} strikes", end="\r", file=sys.stderr, flush=True)
                run.strike(victims.split(), moment, random)
            counts = run.finish()
        except EndedByItself as error:
            return [str(error)]
    kills = Counter((victim, moment) for victims, moment in strikes for victim in victims.split())
    print(f"{transport}: {kills.total()} kills in {time.monotonic() - started:.0f} s")
    for (victim, moment), times in sorted(kills.items()):
        print(f"  {victim:10} {moment:12} {times}")
    print("  groups:", ", ".join(f"{number} {key}" for key, number in counts.items()))
    return [f"{counts[key]} {key}" for key in MUST_BE_NONE if counts[key]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1800, help="the most time for the kills")
    parser.add_argument("--transport", choices=["zmq", "nats"], help="by default, each in turn")
    parser.add_argument("--folder", help="where to work; by default in the temporary folder")
    parser.add_argument(
        "--plant",
        choices=["commit-first", "no-resume"],
        action="append",
        default=[],
        help="a mistake in the trainer, with which the run must fail",
    )
    parser.add_argument(
        "--strike",
        nargs=2,
        action="append",
        metavar=("VICTIMS", "MOMENT"),
        help="in place of the random ones, as in: --strike 'collector trainer' after-save",
    )
    options = parser.parse_args()
    os.environ |= ONE_MACHINE
    _FORK_SERVER.set_forkserver_preload(
        ["torch._dynamo", "tests.chaos.training_rank", "tests.support.nats"]
    )
    for transport in [options.transport] if options.transport else ["zmq", "nats"]:
        folder = Path(tempfile.mkdtemp(prefix="chaos-", dir=options.folder))
        random = Random(options.seed)
        strikes = options.strike or list(plan(options.kills, random))
        faults = ",".join(options.plant)
        if problems := chaos(folder, transport, strikes, random, faults, options.seconds):
            sys.exit("\n".join([*problems, f"FAILED; everything is kept in {folder}"]))
        shutil.rmtree(folder)
    print("passed")


if __name__ == "__main__":
    main()
