"""Nothing is destroyed before its replacement exists."""

import errno
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import collector
from collector import Client, CollectorError, DamagedData, ShardWriter, UsageError, shard
from collector.stages.frames.from_episodes import from_episodes
from collector.stages.frames.settings import EpisodeSettings
from collector.stages.source import Source
from collector.stages.tensorize import check as tensors
from collector.stages.tensorize.build import TensorSettings, build
from tests.support.damage import find_damage
from tests.support.folders import committed_files, flip_bit, write
from tests.support.groups import contents, groups, manifest
from tests.support.processes import COMMAND, free_port, free_url, run, wait_for
from tests.support.trajectories import simple

STEPS = {"image": np.ones((5, 4, 4, 3), np.uint8), "jets": {"pt": np.ones((5, 2))}}
FRAMES = EpisodeSettings(field="image", offsets=(-1,), size=(4, 4))

# How to build each output, and how to count its steps.
STAGES = {
    "shard": (
        lambda source, out: shard(source, out, overwrite=True, shard_size=1),
        lambda out: sum(map(len, collector.read(out))),
    ),
    "repack": (
        lambda source, out: shard(collector.read(source), out, overwrite=True),
        lambda out: sum(map(len, collector.read(out / "manifest.json"))),
    ),
    "frames": (
        lambda source, out: from_episodes(Source(source), out, FRAMES),
        lambda out: len(list(collector.FrameCache(out))),
    ),
    "tensorize": (
        lambda source, out: build(Source(source), out, TensorSettings()),
        lambda out: tensors.inspect(out)["shape"][0],
    ),
}


def folder_of(path, episodes):
    return write(path, [replace(simple(number), steps=STEPS) for number in range(episodes)])


def moments(out, action, monkeypatch):
    """A copy of `out` as a kill would leave it, before each name that `action` changes."""
    copies, copying = [], []

    def watch(call):
        def watched(*arguments, **options):
            if not copying:
                copying.append(True)
                copies.append(shutil.copytree(out, out.with_name(f"moment-{len(copies)}")))
                copying.clear()
            return call(*arguments, **options)

        return watched

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "link", "unlink", "rmdir"):
            patch.setattr(os, name, watch(getattr(os, name)))
        action()
    return copies


@pytest.mark.parametrize("stage", STAGES)
def test_a_kill_at_any_moment_leaves_the_old_output_or_the_new(tmp_path, monkeypatch, stage):
    (make, count), out = STAGES[stage], tmp_path / "out"
    make(folder_of(tmp_path / "old", 3), out)
    (out / "notes.txt").write_text("mine")
    new = folder_of(tmp_path / "new", 2)
    copies = moments(out, lambda: make(new, out), monkeypatch)
    counts = list(map(count, copies))
    assert counts == sorted(counts, reverse=True)
    assert set(counts) == {15, 10}
    assert [find_damage(copy) for copy in copies] == [[]] * len(copies)
    for copy in copies[::3]:
        make(new, copy)
        assert (count(copy), find_damage(copy)) == (10, [])
        assert not (copy / ".replacement").exists()
    assert (out / "notes.txt").read_text() == "mine"
    assert not {".building", ".replacement", ".replaced"} & set(os.listdir(out))


def test_a_half_installed_dataset_can_be_read_while_the_next_run_adds_to_it(tmp_path, monkeypatch):
    shard(groups("a"), out := tmp_path / "out")
    copies = moments(out, lambda: shard(groups("b"), out, overwrite=True), monkeypatch)
    copy = next(copy for copy in copies if not (copy / "manifest.json").exists())
    reader = collector.ShardReader(copy)
    shard(groups("c"), copy)
    assert [group[0].group_id for group in reader.iterate_groups()] == ["b"]
    assert list(contents(copy)) == ["b", "c"]


def test_an_output_is_replaced_on_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    for name in "ab":
        shard(groups(name), tmp_path, overwrite=True)
    assert (list(contents(tmp_path)), find_damage(tmp_path)) == (["b"], [])


@pytest.mark.parametrize("follow", [False, True])
def test_a_damaged_folder_replaces_nothing(tmp_path, follow):
    source = write(write(tmp_path / "in", groups("x")), groups("y"))
    flip_bit(committed_files(source)[1], 20)
    shard(groups("a"), out := tmp_path / "out")
    with pytest.raises(DamagedData):
        shard(Source(source, follow=follow), out, overwrite=True, shard_size=4)
    assert (list(contents(out)), find_damage(out)) == (["a"], [])


def test_an_empty_folder_replaces_nothing(tmp_path):
    shard(folder_of(tmp_path / "old", 2), out := tmp_path / "out")
    (tmp_path / "not-mounted").mkdir()
    result = run("shard", tmp_path / "not-mounted", "--out", out, "--overwrite")
    assert (result.returncode, "old dataset" in result.stderr) == (1, True)
    assert len(list(collector.read(out))) == 2


@pytest.mark.parametrize("scheme", ["nats", "tcp"])
def test_a_feed_that_gives_nothing_replaces_nothing(tmp_path, scheme):
    shard(groups("a"), tmp_path)
    url = f"{scheme}://127.0.0.1:{free_port()}"
    done = run("shard", url, "--out", tmp_path, "--overwrite", "--idle-timeout", 0.2)
    assert (list(contents(tmp_path)), done.returncode) == (["a"], 1)
    assert "old dataset" in done.stderr.splitlines()[-1]
    assert shard(groups("b"), tmp_path)["num_groups"] == 2


def test_a_broker_replaces_the_dataset_at_the_end_of_the_run(tmp_path, serve, broker):
    shard(groups("a"), out := tmp_path / "out")
    with Client(serve(broker.url).url) as client:
        for record in groups("bc"):
            client.forward(record)
    meanwhile = set()
    source = Source(broker.url, max_episodes=8)
    shard(source, out, overwrite=True, progress=lambda *_: meanwhile.update(contents(out)))
    assert (meanwhile, sorted(contents(out))) == ({"a"}, ["b", "c"])
    again = shard(Source(broker.url, idle_timeout=2), out, overwrite=True)
    assert (again["kept_old_dataset"], sorted(contents(out))) == (True, ["b", "c"])


def test_a_writer_replaces_the_dataset_at_its_first_flush(tmp_path):
    shard(groups("a"), tmp_path)
    with pytest.raises(KeyError), ShardWriter(tmp_path, overwrite=True):
        raise KeyError
    with ShardWriter(tmp_path, overwrite=True) as writer:
        for record in groups("bc"):
            writer.write(record)
            if record.id == "c/0":
                assert list(contents(tmp_path)) == ["a"]
                writer.flush()
                assert list(contents(tmp_path)) == ["b"]
    assert (list(contents(tmp_path)), writer.report["added_groups"]) == (["b", "c"], 2)


def test_a_followed_folder_replaces_the_dataset_and_goes_on(tmp_path):
    source, out = write(tmp_path / "in", groups("b")), tmp_path / "out"
    shard(groups("a"), out)

    def add_more(*_):
        if list(contents(out)) == ["b"]:
            write(source, groups("c"))

    following = Source(source, follow=True, max_episodes=8, idle_timeout=60)
    assert shard(following, out, overwrite=True, progress=add_more)["added_groups"] == 2
    assert (list(contents(out)), find_damage(out)) == (["b", "c"], [])


def test_what_a_feed_was_told_is_safe_outlives_kills_before_and_after_the_change(tmp_path):
    url, records = free_url(), groups("bc")
    shard(groups("a"), tmp_path)

    def feed(sent, until, signal):
        command = [*COMMAND, "shard", url, "--out", tmp_path, "--overwrite", "--follow"]
        with subprocess.Popen(command) as process:
            try:
                with Client(url, close_timeout=60) as client:  # it closes once all is acknowledged
                    for record in sent:
                        client.forward(record)
                wait_for(until)
            finally:
                getattr(process, signal)()
        return process.returncode

    def listed():
        return [
            name for entry in manifest(tmp_path).get("shards", []) for name in entry["group_ids"]
        ]

    feed(records[:2], lambda: True, "kill")
    assert list(contents(tmp_path)) == ["a"]
    with pytest.raises(UsageError, match="only copy"):
        shard(groups("x"), tmp_path, overwrite=True)
    feed(records[2:6], lambda: listed() == ["b"], "kill")
    assert feed(records[6:], lambda: listed() == ["b", "c"], "terminate") == 0
    assert (collector.ShardReader(tmp_path).num_records, find_damage(tmp_path)) == (8, [])
    assert feed(groups("d"), lambda: listed() == ["d"], "terminate") == 0


def test_tensors_outlive_a_rebuild_that_fails(tmp_path):
    source, out = folder_of(tmp_path / "in", 1), tmp_path / "out"
    build(Source(source), out, TensorSettings())

    def fail(done, total):
        raise CollectorError("the disk is full")

    with pytest.raises(CollectorError, match="is full"):
        build(Source(source), out, TensorSettings(dtype="int8"), progress=fail)
    assert build(Source(source), out, TensorSettings()).reused


def test_a_recording_outlives_a_damaged_folder_and_a_feed_that_gives_nothing(tmp_path):
    source = write(write(tmp_path / "in", [simple(0)]), [simple(1)])
    flip_bit(committed_files(source)[1], 20)
    (file := tmp_path / "old.rrd").write_bytes(b"precious")
    for arguments in ([source], [free_url(), "--idle-timeout", 0.2]):
        done = run("view", *arguments, "--save", file, "--overwrite")
        assert (done.returncode, file.read_bytes()) == (1, b"precious"), done.stderr
    assert sorted(os.listdir(tmp_path)) == ["in", "old.rrd"]
