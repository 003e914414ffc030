"""`collector shard` as a process: from a folder and live, followed, stopped and killed."""

import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from collector import Client, ShardReader
from collector.stages.shard.check import verify
from tests.support.folders import flip_bit, write
from tests.support.groups import aside, contents, groups, ids_by_group, manifest, member, shuffled
from tests.support.processes import COMMAND, free_url, run, wait_for
from tests.support.trajectories import assert_same


@contextmanager
def following(source, out, *args):
    """A run that has opened its source. It is killed on leaving, if it has not ended."""
    command = [*COMMAND, "shard", str(source), "--out", str(out), "--follow", "--json", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert "taking from" in process.stderr.readline()
            yield process
        finally:
            process.kill()


def stop(process):
    process.terminate()
    report, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    return json.loads(report)


def wait_for_records(out, count):
    wait_for(lambda: manifest(out).get("num_records") == count)


@pytest.mark.parametrize(
    ("way", "kind"),
    [("folder", "parquet"), ("folder", "jsonl"), ("zmq", "parquet"), ("nats", "jsonl")],
)
def test_shuffled_groups_come_out_whole_and_the_short_one_is_reported(
    tmp_path, serve, request, way, kind
):
    records, out = shuffled(groups(range(12))[:-1]), tmp_path / "out"
    if way == "folder":
        source, ending = write(tmp_path / "in", records), []
    else:
        source = free_url() if way == "zmq" else request.getfixturevalue("broker").url
        url, ending = serve(source).url, ["--max-episodes", len(records)]
        with ExitStack() as stack:
            actors = {f"actor-{n}": stack.enter_context(Client(url)) for n in range(4)}
            for record in records:
                actors[record.actor_id].forward(record)

    done = run(
        "shard", source, "--out", out, "--format", kind, "--shard-size", 10, "--json", *ending
    )

    assert done.returncode == 0, done.stderr
    assert "records set aside (3 short)" in done.stderr
    short = {"group_id": "11", "reason": "short", "group_size": 4, "records": 3}
    assert json.loads(done.stdout)["set_aside"] == [short]
    assert aside(out) == ["11/0", "11/1", "11/2"]
    assert [entry["record_count"] for entry in manifest(out)["shards"]] == [8] * 5 + [4]
    for name in range(11):
        group = ShardReader(out).load_group(str(name))
        assert_same(sorted(group, key=lambda record: record.id), groups([name]))


def test_sigterm_leaves_open_groups_for_the_next_run(tmp_path):
    records, out = groups("ab"), tmp_path / "out"
    with following(write(tmp_path / "one", records[2:]), out) as process:
        wait_for_records(out, 4)  # the straggler holds up no other group
        report = stop(process)
    assert (report["open_groups"], report["short_groups"], aside(out)) == (1, 0, [])
    assert run("shard", write(tmp_path / "two", records[:2]), "--out", out).returncode == 0
    assert contents(out) == ids_by_group(records)


def test_a_group_that_timed_out_is_promoted_by_the_same_run(tmp_path):
    records, source, out = groups("a"), tmp_path / "in", tmp_path / "out"
    write(source, [*records[:3], member("unsized", 0, None)])
    with following(source, out, "--group-timeout", "0.05") as process:
        wait_for_records(out, 1)
        wait_for((out / "side/report.jsonl").exists)
        write(source, records[3:])
        wait_for_records(out, 5)
        assert stop(process)["short_groups"] == 0
    assert aside(out) == []


def test_a_group_times_out_after_its_sender_has_left(tmp_path):
    url = free_url()
    with following(url, tmp_path, "--group-timeout", "1.5") as process:
        with Client(url) as client:
            client.forward(member("unsized", 0, None))
        wait_for_records(tmp_path, 1)
        assert stop(process)["open_groups"] == 0


def test_twenty_kills_leave_the_groups_of_an_unbroken_run(tmp_path):
    rng, source, out = random.Random(0), tmp_path / "in", tmp_path / "out"
    whole = groups(range(300))
    records = sorted(whole, key=lambda record: int(record.group_id) + 30 * rng.random())
    for turn in range(20):
        write(source, records[60 * turn : 60 * turn + 60])
        with following(source, out, "--shard-size", "50"):
            time.sleep(rng.uniform(0, 0.1) + 0.48 * (turn % 4 == 3))  # it commits after 0.5 s
        if manifest(out):
            assert {len(group) for group in ShardReader(out).iterate_groups()} <= {4}

    with following(source, out) as process:
        wait_for_records(out, len(whole))
        stop(process)
    assert contents(out) == ids_by_group(whole)
    assert verify(out) == []
    left = {path.name for path in out.iterdir()}
    assert left == {".state", "indexes", "manifest.json", "shards"}


def test_an_empty_source_gives_an_empty_dataset_and_says_so(tmp_path):
    (tmp_path / "in").mkdir()
    done = run("shard", tmp_path / "in", "--out", tmp_path / "out", "--index-format", "parquet")
    assert done.returncode == 0
    assert done.stderr.endswith("the dataset is empty: no trajectory came from the source\n")
    assert list(ShardReader(tmp_path / "out").iterate_groups()) == []
    assert verify(tmp_path / "out") == []


def test_mistakes_and_damage_get_one_line_and_their_exit_status(tmp_path):
    source, out = write(tmp_path / "in", groups("a")), tmp_path / "out"
    done = run("shard", source, "--out", out, "--shard-size", 0)
    assert (done.returncode, done.stderr.count("\n"), out.exists()) == (2, 1, False)
    assert "--shard-size" in done.stderr

    assert run("shard", source, "--out", out).returncode == 0
    flip_bit(out / "shards/shard_000000.parquet", 100)
    done = run("verify", out)
    assert done.returncode == 1
    assert "shard_000000.parquet is damaged" in done.stdout + done.stderr


def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.shards", "--tiny"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr
    assert "times as fast as read and filter" in done.stdout
