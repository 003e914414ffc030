"""`compact` is killed again and again, while a collector writes and readers follow."""

import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import collector
from collector.cli.formats import examine
from collector.formats.folder.journal import read_journal
from collector.stages.compact.run import compact
from tests.support.processes import wait_for

KILLS = int(os.environ.get("COMPACT_KILLS", "6"))  # `make chaos` asks for 20
STEPS = 6
COMPACT_FOR_EVER = """
import sys
from collector.stages.compact.run import compact
while True:
    compact(sys.argv[1])
"""


def record(url, stop):
    """Three interleaved episodes at a time, in three parts each. Returns their ids, by number."""
    ids = []
    with collector.Client(url, part_bytes=16) as client:
        while not stop.wait(0.1):
            episodes = [client.episode() for _ in range(3)]
            for step in range(STEPS):
                for number, episode in enumerate(episodes, len(ids)):
                    episode.step(t=np.int64(100 * number + step))
                time.sleep(0.03)
            for episode in episodes:
                episode.end()
                client.annotate(episode.id, number=len(ids))
                ids.append(episode.id)
        client.flush()
    return ids


def follow(folder):
    episodes = []
    for episode in collector.read(folder, follow=True, timeout=120):
        if episode.actor_id == "the end":
            break
        episodes.append(episode)
    return episodes


def leftovers(folder):
    found = {"drafts"} if any(folder.glob(".compact-*.tmp")) else set()
    return found | ({"hidden files"} if read_journal(folder).hidden else set())


def kill_at_work(folder, rng, stage):
    """Returns what the kill left."""
    turn = read_journal(folder).turn
    process = subprocess.Popen([sys.executable, "-c", COMPACT_FOR_EVER, folder])
    try:
        deadline = time.monotonic() + 60
        while not (read_journal(folder).turn > turn + 2 and stage in leftovers(folder)):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.002)
        time.sleep(rng.choice([0, 0, rng.random() / 50]))
    finally:
        process.kill()
        process.wait()
    return leftovers(folder)


def steps_of(episodes):
    return sorted((e.id, e.interrupted, e.steps["t"].tolist()) for e in episodes)


@pytest.mark.timeout(600)
def test_kills_change_nothing(tmp_path, serve, caplog):
    folder, rng, stop = tmp_path / "arrow", random.Random(0), threading.Event()
    server, left = serve(f"arrow:{folder}?roll-seconds=0.1"), Counter()
    wait_for(folder.exists)
    with ThreadPoolExecutor() as threads:
        actor, follower = threads.submit(record, server.url, stop), threads.submit(follow, folder)
        try:
            early = wait_for(lambda: collector.Dataset(folder))
            for kill in range(KILLS):
                stage = ["drafts", "hidden files"][kill % 2]
                left.update(kill_at_work(folder, rng, stage))
                if kill == KILLS // 2:  # its memory of what it has stored must still be right
                    server.kill()
                    server.start()
        finally:
            stop.set()
            ids = actor.result()
            wait_for(lambda: len(collector.Dataset(folder)) >= len(ids))
            with collector.Client(server.url, actor_id="the end") as client:
                client.publish({"t": np.arange(1)})
        followed = follower.result()
    assert server.stop() == 0
    assert set(left) == {"drafts", "hidden files"}
    want = sorted((id, False, [100 * n + t for t in range(STEPS)]) for n, id in enumerate(ids))
    assert steps_of(followed) == want
    assert steps_of(early) == [each for each in want if each[0] in early]
    for _ in range(2):  # as the last kill left it, and then finished
        stored = list(collector.read(folder))[:-1]
        assert steps_of(stored) == want
        assert {e.id: e.annotations["number"] for e in stored} == dict(zip(ids, count()))
        damage, findings = examine(folder)
        assert (damage, [kind for kind in findings if findings[kind]["count"]]) == ([], [])
        report = compact(folder)
    assert (report["files"], leftovers(folder)) == (2, set())
    assert "deleted" not in caplog.text
