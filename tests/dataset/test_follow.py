import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import collector
from collector import UsageError
from collector.dataset import stream
from tests.support.folders import KINDS, annotate, committed_files, cut, merge_files, write
from tests.support.pages import blocks_of
from tests.support.processes import wait_for
from tests.support.trajectories import assert_same, simple


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_there_then_what_comes_each_once(tmp_path, kind):
    write(tmp_path, [simple(0), cut(0, 4)], kind)
    episodes = collector.read(tmp_path, follow=True, timeout=0.2)
    assert next(episodes).id == "actor-0"
    annotate(tmp_path, {"e": {"reward": 1}}, kind)
    write(tmp_path, [simple(0), cut(4, 10, part=1, last=True)], kind)
    assert_same(whole := next(episodes), cut(0, 10, last=True))
    assert whole.annotations == {"reward": 1}
    # This one goes into a file with the others before the follower has seen its own.
    merge_files(tmp_path, committed_files(write(tmp_path, [simple(1)], kind)), kind)
    assert [episode.id for episode in episodes] == ["actor-1"]


@pytest.mark.parametrize("exists", [False, True])
def test_it_waits_for_a_runs_first_file(tmp_path, caplog, exists):
    folder = tmp_path if exists else tmp_path / "run"
    assert list(collector.read(folder, follow=True, timeout=0)) == []
    episodes = collector.read(folder, follow=True)
    (later := threading.Timer(0.2, write, [folder / "csv", [simple()], "csv"])).start()
    assert next(episodes).id == "actor-0"
    later.join()
    assert ("waiting for" in caplog.text) != exists


def test_an_episode_with_a_gap_waits_for_its_steps_but_not_for_ever(tmp_path, monkeypatch):
    holed = [cut(0, 2), cut(4, 6, part=2, last=True)]
    filled = collector.read(write(tmp_path / "a", [*holed, simple()]), follow=True)
    next(filled)
    (later := threading.Timer(0.3, write, [tmp_path / "a", [cut(2, 4, part=1)]])).start()
    assert_same(next(filled), cut(0, 6, last=True))
    later.join()
    monkeypatch.setattr(stream, "GAP_SECONDS", 0.2)
    given_up = collector.read(write(tmp_path / "b", holed), follow=True)
    assert next(given_up).steps["t"].tolist() == [0, 1, 4, 5]
    write(tmp_path / "b", [cut(2, 4, part=1)])
    assert ((rest := next(given_up)).id, rest.steps["t"].tolist()) == ("e#1", [2, 3])


def test_what_cannot_be_followed_is_refused_at_the_call(tmp_path):
    folder = write(tmp_path / "a", [simple()])
    collector.shard(folder, tmp_path / "shards")
    for path, options, message in [
        ([folder], {}, "needs one folder, and not a list"),
        (tmp_path / "shards", {}, "needs a sink's folder"),
        (tmp_path, {}, "did you mean"),
        ("tcp://127.0.0.1:1", {}, "not a URL"),
        (folder, {"unfinished": True}, "takes no unfinished"),
        (folder, {"timeout": float("nan")}, "not nan"),
        (folder, {"timeout": 1, "follow": False}, "give follow=True too"),
    ]:
        with pytest.raises(UsageError, match=message):
            collector.read(path, **{"follow": True} | options)


LEARNER = """
class Buffer(list):
    def add(self, episode):
        self.append(episode)
        print(episode.id, len(episode), flush=True)
    def sample(self, count):
        return self[-count:]
buffer, train = Buffer(), lambda batch: time.sleep(0.01)
import time
"""


def test_the_pages_learner_refills_after_a_kill_and_has_each_episode_once(tmp_path):
    (recipe,) = (block for block in blocks_of("docs/datasets.md") if "follow=True" in block)
    sent = []

    def record(count):
        for _ in range(count):
            sent.append(client.publish({"obs": np.zeros((3, 2))}))
        client.flush()

    def learn(output, meanwhile):
        command = [sys.executable, "-c", LEARNER + recipe]
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        with output.open("w") as file:
            learner = subprocess.Popen(command, cwd=tmp_path, stdout=file, env=env)
        try:
            wait_for(output.read_text, 60)
            meanwhile()
        finally:
            learner.send_signal(signal.SIGKILL)
            learner.wait()
        return output.read_text().splitlines()

    def go_on():
        record(10)
        server.commit()
        wait_for(lambda: sent[-1] in (tmp_path / "second").read_text())

    with collector.serve(tmp_path / "runs/a") as server, collector.Client(server.url) as client:
        record(10)
        server.commit()
        learn(tmp_path / "first", lambda: record(10))
        record(5)  # acknowledged, and not yet in a file, as the learner starts again
        assert learn(tmp_path / "second", go_on) == [f"{id} 3" for id in sent]
