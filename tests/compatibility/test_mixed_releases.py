"""A client, a collector and a learner of release 0.1.0 each work with the other two of today."""

import json
import os
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import collector
from tests.support.folders import write
from tests.support.processes import free_url, run, wait_for
from tests.support.trajectories import simple
from tests.support.videos import lossy_episode, numbered, shown

COMMIT = "12a23a9"
ROOT = Path(__file__).parents[2]
ROLES = Path(__file__).with_name("roles.py")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The folder into which that commit is installed. It uses this environment's libraries."""
    folder = tmp_path_factory.mktemp("release")
    source, target = folder / "source.tar.gz", folder / "installed"
    archive = ["git", "archive", "--prefix=source/", "--output", source, COMMIT]
    if subprocess.run(archive, cwd=ROOT).returncode:
        pytest.skip(f"this copy lacks the git history with commit {COMMIT}")
    install = ["pip", "install", "--quiet", "--no-deps", "--target", target, source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return target


def start(role, url, home):
    command = [sys.executable, ROLES, role, url]
    env = os.environ | {"PYTHONPATH": str(home)}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def finish(process, home):
    try:
        assert process.communicate(timeout=120)[0].strip() == str(home / "collector/__init__.py")
    finally:
        process.kill()


@pytest.mark.parametrize("transport", ["zmq", "nats"])
@pytest.mark.parametrize("old", ["client", "collector", "learner"])
def test_one_of_the_three_is_of_the_release(release, serve, request, old, transport):
    home = dict.fromkeys(("client", "collector", "learner"), ROOT) | {old: release}
    url = free_url() if transport == "zmq" else request.getfixturevalue("broker").url
    served = serve(url, env={"PYTHONPATH": str(home["collector"])})
    finish(start("act", served.url, home["client"]), home["client"])
    finish(start("learn", url, home["learner"]), home["learner"])
    wait_for(lambda: served.status()["sinks"][0]["backlog"] == 0)
    assert served.status()["sinks"][0]["dead_letters"] == 0
    version = (served.spool / "checkpoint").read_bytes()[8]
    assert version == (1 if old == "collector" else 2)  # so it was the release that ran


def test_todays_relay_feeds_a_hub_of_the_release(release, serve):
    hub = serve(url := free_url(), env={"PYTHONPATH": str(release)})
    relay = serve(hub.url)
    finish(start("act", relay.url, ROOT), ROOT)
    finish(start("learn", url, ROOT), ROOT)


def test_a_collector_of_the_release_gets_a_vectors_episodes_and_no_mark(release, serve, caplog):
    served = serve("arrow:out", env={"PYTHONPATH": str(release)})
    with collector.Client(served.url) as client, client.vector(3) as envs:
        for t in range(4):
            envs.step({"t": np.full(3, t)}, done=np.arange(3) == t)
            envs.end_rollout()
    assert (client.stats.skipped, client.stats.refused) == (4, 0)
    assert caplog.text.count("gets no rollouts") == 1
    assert served.stop() == 0
    stored = collector.read(served.folder / "out")
    assert sorted((e.metadata["env_index"], e.steps["t"].tolist()) for e in stored) == [
        *((0, [0]), (0, [1, 2, 3])),
        *((1, [0, 1]), (1, [2, 3])),
        *((2, [0, 1, 2]), (2, [3])),
    ]


def test_the_release_takes_json_as_text_and_passes_it_on_whole(release, serve):
    served = serve("arrow:out", url := free_url(), env={"PYTHONPATH": str(release)})
    chat, point = [{"role": "user"}], namedtuple("Point", "x y")(1, 2)
    with collector.Client(served.url) as client:
        ids = [client.publish({"chat": [chat], "at": [point]}) for _ in range(20)]
    with collector.subscribe(url) as feed:
        for _ in ids:
            feed.ack(live := feed.get(60))
            assert (live.steps["chat"][0], live.steps["at"].y) == (chat, 2)
        assert served.stop() == 0
    for stored in collector.read(served.folder / "out"):
        assert (stored.steps["chat"][0], type(stored.steps["at"])) == ('[{"role":"user"}]', tuple)


@pytest.mark.parametrize("kind", ["arrow", "csv"])
def test_the_release_reads_todays_files_unless_they_have_what_it_lacks(release, tmp_path, kind):
    def verify(value):
        episode = collector.Trajectory(id="a", actor_id="a", steps={}, final={"x": value})
        folder = write(tmp_path / str(len(value)), [episode], kind)
        return run("verify", folder, env=os.environ | {"PYTHONPATH": str(release)}, cwd=tmp_path)

    assert verify([1]).returncode == 0
    refused = verify(["a", "b"])
    assert "has format version 2" in refused.stdout + refused.stderr


@pytest.mark.parametrize("kind", ["arrow", "csv"])
def test_the_release_reads_the_episodes_of_a_folder_with_annotations(release, tmp_path, kind):
    folder = write(tmp_path / "out", [simple(n, annotations={"reward": n}) for n in (0, 1)], kind)
    assert (folder / "_annotations").is_dir()
    old = {"env": os.environ | {"PYTHONPATH": str(release)}, "cwd": tmp_path}
    report = json.loads(run("inspect", folder, "--json", **old).stdout)
    assert (report["episodes"], report["steps"], "annotations" in report) == (2, 10, False)
    assert run("verify", folder, **old).returncode == 0
    collector.shard(folder, shards := tmp_path / "shards")
    assert json.loads(run("inspect", shards, "--json", **old).stdout)["num_records"] == 2
    assert run("verify", shards, **old).returncode == 0


def test_a_collector_of_the_release_is_refused_video_with_the_reason(release, serve):
    served = serve("arrow:out", env={"PYTHONPATH": str(release)})
    with collector.Client(served.url, lossy={"front": "h264"}) as client:
        client.publish({"front": [numbered(1)]})
        plain = client.publish({"t": [1]})
        with pytest.raises(collector.Refused, match=r"'front' is lossy.*0\.1\.0.*upgrade"):
            client.flush(60)
    assert served.stop() == 0
    assert [episode.id for episode in collector.read(served.folder / "out")] == [plain]


def test_video_for_a_learner_of_the_release_waits_in_dead_letters(release, serve):
    served = serve(url := free_url())
    with collector.Client(served.url) as client:
        client.forward(lossy_episode(range(5)))
    finish(start("act", served.url, ROOT), ROOT)
    finish(start("learn", url, release), release)
    wait_for(lambda: served.status()["sinks"][0]["dead_letters"] == 1)
    assert "is lossy" in run("dead-letters", "list", served.spool, "--json").stdout
    with collector.subscribe(url) as feed:
        assert run("dead-letters", "replay", served.spool, "--url", served.url).returncode == 0
        assert shown(feed.get(60).steps["obs"]["front"]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", ["arrow", "csv", "parquet", "jsonl"])
def test_the_release_names_the_version_of_a_file_with_video(release, tmp_path, kind):
    path = write(tmp_path / "out", [lossy_episode(range(3))], "csv" if kind == "csv" else "arrow")
    if kind in ("parquet", "jsonl"):
        collector.shard(path, path := tmp_path / "shards", format=kind)
    refused = run("verify", path, env=os.environ | {"PYTHONPATH": str(release)}, cwd=tmp_path)
    assert refused.returncode == 1
    assert "has format version 2" in refused.stdout + refused.stderr


READ_UNTIL_LOGGED = """
import logging.handlers, sys, collector
logging.getLogger().addHandler(logged := logging.handlers.BufferingHandler(100))
with collector.subscribe(sys.argv[1]) as feed:
    while not logged.buffer:
        assert feed.get(0.05) is None
print(logged.buffer[0].getMessage())
"""


def test_a_stream_of_plain_records_keeps_video_that_the_release_cannot_read(release, serve, broker):
    served = serve(broker.url)
    with collector.Client(served.url) as client:
        client.forward(lossy_episode(range(5)))
    old = {"env": os.environ | {"PYTHONPATH": str(release)}, "cwd": served.folder}
    command = [sys.executable, "-c", READ_UNTIL_LOGGED, broker.url]
    assert "has format version 2" in subprocess.check_output(command, text=True, timeout=60, **old)
    with collector.subscribe(broker.url) as feed:
        assert shown(feed.get(60).steps["obs"]["front"]) == [0, 1, 2, 3, 4]
