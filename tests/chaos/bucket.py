"""Three collectors write one prefix under kills, then an audit: `python -m tests.chaos.bucket`.

Each has an actor. They and MinIO are killed at random, and MinIO is frozen for longer than a put
may take. A fourth actor moves from one collector to another in mid-episode, after a flush.
"""

import sys
import time
from collections import Counter
from random import Random
from signal import SIGCONT, SIGSTOP

import collector
from tests.chaos.audit import count, promises
from tests.chaos.chaos import PATIENCE_SECONDS, Role, end_without_loss, main
from tests.chaos.roles import is_intact, read_journal, steps, write_journal
from tests.support import processes
from tests.support.minio import BUCKET, Minio
from tests.support.processes import Collector, free_url, wait_for

PREFIX = "chaos"
_PUT_SECONDS = 2
_SINK = f"arrow:s3://{BUCKET}/{PREFIX}?roll-seconds=0.1&timeout={_PUT_SECONDS}"
_MOVER_STEPS = 10  # at each of its two collectors


class BucketRun:
    def __init__(self, folder, minio):
        self.minio, self.journal = minio, folder / "mover"
        self.collectors = [Collector(folder / f"collector-{n}", _SINK) for n in range(3)]
        self.actors = [Role("actor", c.folder / "actor", c.url) for c in self.collectors]
        self.movers_url = free_url()
        self.collectors[0].args = ["--listen", self.movers_url]
        self.kills = Counter()

    def kill(self, victim, random):
        """Mostly while a file waits for its put, since that is when an outcome can be unknown."""
        if random.random() < 0.85:  # else it may be caught starting up, or in recovery
            for member in (victim, self.minio):
                wait_for(member._ready, PATIENCE_SECONDS)
            time.sleep(random.uniform(0.2, 1))
            deadline = time.monotonic() + 5
            while not self._is_uploading(victim) and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(random.uniform(0, 0.02))
        assert victim.process.poll() is None, f"it ended by itself: see {victim.folder}"
        victim.kill()
        self.kills["MinIO" if victim is self.minio else "collectors"] += 1
        victim.start(wait=False)

    def _is_uploading(self, victim):
        watched = self.collectors if victim is self.minio else [victim]
        return any(any(each.spool.glob("staging/*/*.arrow")) for each in watched)

    def freeze(self):
        """Until a put has timed out, which MinIO may then still store."""

        def timed_out():
            return any("took over" in each.get("/healthz")[1] for each in self.collectors)

        self.wait_until_ready()
        wait_for(lambda: all(c.status()["sinks"][0]["state"] == "ok" for c in self.collectors))
        wait_for(lambda: self._is_uploading(self.minio))
        self.minio.process.send_signal(SIGSTOP)
        wait_for(timed_out)
        self.minio.process.send_signal(SIGCONT)

    def move_an_actor(self, random):
        """Its address passes to the second collector. That takes two kills."""
        first, second, _ = self.collectors
        fields = steps(7, 0, 2 * _MOVER_STEPS, 2)
        rows = list(zip(fields["time"], fields["obs"], strict=True))
        with collector.Client(self.movers_url) as client:
            episode = client.episode(metadata={"number": 7, "width": 2})
            for at, obs in rows[:_MOVER_STEPS]:
                episode.step(time=at, obs=obs)
            client.flush(PATIENCE_SECONDS)
            first.args, second.args = second.args, first.args
            for victim in (first, second):
                self.kill(victim, random)
            for at, obs in rows[_MOVER_STEPS:]:
                episode.step(time=at, obs=obs)
            self.moved = episode.end()
            client.annotate(self.moved, reward=1.0)
            client.flush(PATIENCE_SECONDS)
        write_journal(self.journal, f"whole {self.moved} {2 * _MOVER_STEPS}")
        write_journal(self.journal, "flushed")

    def wait_until_ready(self):
        for member in (self.minio, *self.collectors, *self.actors):
            wait_for(member._ready, PATIENCE_SECONDS)

    def settle(self):
        self.wait_until_ready()
        for actor in self.actors:
            end_without_loss(actor)
        for each in self.collectors:
            wait_for(lambda each=each: not each.status()["spool"]["pending"], PATIENCE_SECONDS)
            assert each.stop() == 0, each.log

    def audit(self):
        """Counts the rows that pyarrow finds, and checks their values with our own decoder."""
        journals = [self.journal, *(actor.journal for actor in self.actors)]
        promised = promises(line for path in journals for line in read_journal(path))
        altered = {(p.id, p.part) for p in self.minio.parts(PREFIX) if not is_intact(p)}
        columns = ["id", "part", "length", "last", "interrupted", "__filename"]
        rows = self.minio.dataset(PREFIX).to_table(columns=columns).to_pylist()
        lines = [
            (id, part, length, _ending(last, cut), "ALTERED" if (id, part) in altered else "intact")
            for id, part, length, last, cut, _ in map(dict.values, rows)
        ]
        annotated = self.minio.dataset(f"{PREFIX}/_annotations").to_table()["id"].to_pylist()
        url = f"s3://{BUCKET}/{PREFIX}"
        read = list(collector.read(url))
        whole = {e.id: e for e in read if not e.interrupted and is_intact(e)}
        moved = whole.get(self.moved)
        return count(lines, promised) | {
            "episodes acknowledged": len(promised),
            "uploaders": _count_uploaders(rows),
            "uploaders of the moved episode": _count_uploaders(rows, self.moved),
            "annotations of it": annotated.count(self.moved),
            "steps of it from `read`": len(moved) if moved else 0,
            "reward of it from `read`": moved.annotations.get("reward", 0) if moved else 0,
            "episodes that `read` repeats": len(read) - len({episode.id for episode in read}),
            "failures of `verify`": processes.run("verify", url).returncode,
        }


def _ending(last, interrupted):
    return "interrupted" if interrupted else "ended" if last else "more"


def _count_uploaders(rows, id=None):
    return len({row["__filename"].split("/")[-2] for row in rows if id in (None, row["id"])})


_EXPECTED = {
    "lost": 0,
    "repeated": 0,
    "altered": 0,
    "uploaders": 3,
    "uploaders of the moved episode": 2,
    "annotations of it": 1,
    "steps of it from `read`": 2 * _MOVER_STEPS,
    "reward of it from `read`": 1,
    "episodes that `read` repeats": 0,
    "failures of `verify`": 0,
}


def chaos_in_a_bucket(folder, kills, seed, seconds):
    """Prints a report, and returns what is wrong. There are at least three kills."""
    random, started = Random(seed), time.monotonic()
    with Minio(folder / "minio") as minio:
        run = BucketRun(folder, minio)
        try:
            for member in (*run.collectors, *run.actors):
                member.start(wait=False)
            run.freeze()
            run.move_an_actor(random)
            run.kill(minio, random)
            while run.kills.total() < kills and time.monotonic() - started < seconds:
                run.kill(random.choice([minio, *run.collectors]), random)
                print(f"{run.kills.total()} of {kills}", end="\r", file=sys.stderr, flush=True)
            run.settle()
        finally:
            for member in (*run.collectors, *run.actors):
                member.kill()
        audit, objects = run.audit(), len(minio.names(PREFIX))
    print(f"seed {seed}: a freeze and {run.kills.total()} kills, {dict(run.kills)}")
    print(f"{objects} objects in {time.monotonic() - started:.0f} s")
    print(*(f"{number:7} {key}" for key, number in audit.items()), sep="\n")
    problems = [f"{audit[key]} {key}" for key, number in _EXPECTED.items() if audit[key] != number]
    if run.kills.total() < kills:
        problems.append(f"only {run.kills.total()} kills fitted in {seconds} s")
    return problems


if __name__ == "__main__":
    main(chaos_in_a_bucket, __doc__, kills=30)
