"""`collector serve` as its users meet it: real processes, sockets and signals."""

import json
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest

import collector
from tests.support.processes import Collector, free_port, free_url, run, wait_for

ACTOR = """
import collector, select, sys
with collector.Client(sys.argv[1], sys.argv[2], close_timeout=200) as client:
    count = 0
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        episode = client.episode()
        for t in range(5):
            episode.step(number=count, t=t)
        episode.end()
        count += 1
print(count)
"""


def publish(url, count, actor="actor", size=1):
    noise = np.random.default_rng(0).integers(0, 256, (1, size), np.uint8)
    with collector.Client(url, actor) as client:
        return [client.publish({"x": noise}) for _ in range(count)]


def ids(folder):
    return [t.id for t in collector.read(folder)]


def start_actor(url, name):
    command = [sys.executable, "-c", ACTOR, url, name]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def numbers_by_actor(*folders):
    """From the parts in the files themselves, since `read` would hide a repeat."""
    from tests.support.folders import committed_files, read_files

    found = {}
    for part in [part for folder in folders for part in read_files(committed_files(folder))]:
        found.setdefault(part.actor_id, []).append(int(part.steps["number"][0]))
    return found


def test_twenty_kills_lose_nothing_and_repeat_nothing(serve):
    served = serve("arrow:a?roll-seconds=0.1", "csv:c?roll-seconds=0.1")
    actors = {name: start_actor(served.url, name) for name in "wxyz"}
    rng = random.Random(0)
    try:
        wait_for(lambda: served.status()["actor_count"] == 4)
        for _ in range(20):
            time.sleep(rng.uniform(0, 0.5))
            served.kill()
            served.start(wait=rng.random() < 0.85)
        sent = {name: list(range(int(a.communicate(b"\n", 200)[0]))) for name, a in actors.items()}
    finally:
        for actor in actors.values():
            actor.kill()
    assert served.stop() == 0
    assert numbers_by_actor(served.folder / "a") == sent
    assert numbers_by_actor(served.folder / "c") == sent


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_seven_trajectories_and_an_immediate_signal(serve, number):
    served = serve("arrow:out", args=["--json"])
    sent = publish(served.url, 7)
    served.process.send_signal(number)
    assert served.process.wait(60) == 0
    assert ids(served.folder / "out") == sent
    report = json.loads(served.log.splitlines()[-1])
    assert (report["acknowledged"]["trajectories"], report["left_in_spool"]) == (7, 0)
    assert not list(served.spool.glob("*.segment"))


def test_a_stalled_sink_ends_the_drain_with_3_and_the_next_start_delivers(serve):
    learner = free_url()
    served = serve("arrow:out", learner, args=["--drain-timeout", "1"])
    sent = publish(served.url, 7)
    assert served.stop() == 3
    assert "left_in_spool: 7" in served.log
    assert json.loads(run("inspect", served.spool, "--json").stdout)["backlog"][learner] == 7
    served.start()
    with collector.subscribe(learner) as feed:
        got = [feed.get(60) for _ in sent]
        for trajectory in got:
            feed.ack(trajectory)
    assert [t.id for t in got] == sent
    wait_for(lambda: served.status()["spool"]["pending"] == 0)
    assert served.stop() == 0
    assert ids(served.folder / "out") == sent


def test_a_second_signal_stops_at_once_and_a_new_sink_inherits_the_backlog(serve):
    served = serve(free_url(), args=["--drain-timeout", "1h"])
    sent = publish(served.url, 3)
    served.process.terminate()
    wait_for(lambda: served.get("/readyz")[0] == 503)
    assert served.get("/healthz")[0] == 200
    assert served.stop() == 3
    served.sinks = ["csv:out"]
    assert served.start().stop() == 0
    assert ids(served.folder / "out") == sent


def test_a_backlog_waits_for_a_sink_that_was_left_out(serve):
    learner = free_url()
    served = serve("null", learner, args=["--drain-timeout", "0.5"])
    sent = publish(served.url, 3)
    assert served.stop() == 3
    served.sinks = ["null"]
    publish(served.start().url, 2)
    assert {s["name"]: s["backlog"] for s in served.status()["sinks"]}[learner] == 3
    assert served.stop() == 0
    assert "is not in the settings; its backlog of 3 parts" in served.log
    served.sinks = ["null", learner]
    served.start()
    with collector.subscribe(learner) as feed:
        assert [feed.get(60).id for _ in sent] == sent


def test_with_no_flags_data_is_readable_under_data_without_a_drain(tmp_path):
    served = Collector(tmp_path).start()
    try:
        sent = publish(served.url, 2)
        assert wait_for(lambda: ids(tmp_path / "data" / "arrow")) == sent
    finally:
        served.kill()


def test_a_flooder_runs_out_of_credit_while_a_quiet_actor_gets_in(serve):
    learner = free_url()
    served = serve(learner, args=["--spool-limit", "1MiB"])
    noise = np.random.default_rng(0).integers(0, 256, (1, 20_000), np.uint8)
    with (
        collector.Client(served.url, "flooder") as first,
        collector.Client(served.url, "flooder") as again,
    ):
        for _ in range(100):
            first.publish({"x": noise})
        wait_for(lambda: served.status()["links_held_back"] == 1)
        again.publish({"x": noise})  # another connection earns nothing
        wait_for(lambda: served.status()["links_held_back"] == 2)
        assert len(publish(served.url, 5, "quiet", 20_000)) == 5
        assert 20 <= first.stats.acknowledged <= 27
        assert again.stats.acknowledged == 0
        with collector.subscribe(learner) as feed:
            got = Counter()
            while got.total() < 106:
                trajectory = feed.get(60)
                got[trajectory.actor_id] += 1
                feed.ack(trajectory)
                assert served.status()["spool"]["bytes"] < 1.2 * (1 << 20)
    assert got == {"flooder": 101, "quiet": 5}


def test_a_best_effort_sink_skips_its_oldest_and_holds_nobody_back(serve):
    learner = free_url()
    served = serve("arrow:out", f"{learner}?best-effort", args=["--spool-limit", "1MiB"])
    sent = publish(served.url, 200, size=20_000)
    lane = served.status()["sinks"][1]
    assert lane["skipped"] > 150
    assert lane["skipped"] + lane["backlog"] == 200
    with collector.subscribe(learner) as feed:
        assert [feed.get(60).id for _ in range(lane["backlog"])] == sent[lane["skipped"] :]
        for name in sent[lane["skipped"] :]:
            feed.ack((name, 0))
    assert served.stop() == 0
    assert ids(served.folder / "out") == sent


def anonymous_mib(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) / 1024


LONG_EPISODE = """
import collector, numpy as np, sys
frame = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)
with collector.Client(sys.argv[1], budget_bytes=20_000_000) as client:
    episode = client.episode()
    while sys.stdin.readline():
        for _ in range(2000):
            episode.step(frame=frame)
        print(flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_levels_off_with_a_stalled_sink_and_an_episode_far_over_the_budget(serve):
    served = serve(free_url())
    command = [sys.executable, "-c", LONG_EPISODE, served.url]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as actor:
        sizes = []
        for _ in range(3):  # each round is ten times the budget
            actor.stdin.write(b"\n")
            assert actor.stdout.readline()
            sizes.append([anonymous_mib(process.pid) for process in (actor, served.process)])
    assert (np.array(sizes[-1]) - sizes[0] < 64).all(), sizes  # while 400 MB went through
    assert served.status()["acknowledged"]["steps"] == 6000
    served.kill()
    for segment in served.spool.glob("*.segment"):
        segment.unlink()


def test_reload_adds_and_moves_sinks_under_load(serve, tmp_path):
    config = tmp_path / "collector.toml"

    def reload(text, outcome):
        before = served.status()["reload"][outcome]
        config.write_text(text)
        served.process.send_signal(signal.SIGHUP)
        wait_for(lambda: served.status()["reload"][outcome] > before)
        more = served.status()["acknowledged"]["trajectories"] + 30
        wait_for(lambda: served.status()["acknowledged"]["trajectories"] > more)

    absent, learner = free_url(), free_url()
    config.write_text(f'sink = ["arrow:old", "{absent}"]')
    served = serve(args=["--config", config])
    actor = start_actor(served.url, "a")
    with collector.subscribe(learner) as feed:
        try:
            wait_for(lambda: served.status()["acknowledged"]["trajectories"] > 20)
            reload(f'sink = ["arrow:new", "{absent}", "csv:added"]', "successes")
            reload('sink = ["null"]\nburden_wieght = 1', "failures")
            reload('sink = ["null", "arrow:/dev/null/x"]', "failures")
            reload(f'sink = ["arrow:new?roll-seconds=1", "{learner}", "csv:added"]', "successes")
            sent = list(range(int(actor.communicate(b"\n", 200)[0])))
        finally:
            actor.kill()
        got = [feed.get(60) for _ in sent]
        for trajectory in got:
            feed.ack(trajectory)
        assert served.stop() == 0
        assert feed.stats.duplicates == 0
    assert "did you mean burden_weight" in served.log
    assert [int(t.steps["number"][0]) for t in got] == sent
    assert numbers_by_actor(served.folder / "old", served.folder / "new") == {"a": sent}
    assert len(ids(served.folder / "old")) > 20
    added = numbers_by_actor(served.folder / "added")["a"]
    assert len(added) > 100
    assert added == sent[-len(added) :]


def test_a_sink_removed_by_reload_still_gets_its_backlog(serve, tmp_path):
    config, learner = tmp_path / "collector.toml", free_url()
    config.write_text(f'sink = ["null", "{learner}"]')
    served = serve(args=["--config", config])
    sent = publish(served.url, 3)
    config.write_text('sink = "null"\nspool-limit = "1GiB"')
    served.process.send_signal(signal.SIGHUP)
    wait_for(lambda: served.status()["spool"]["limit"] == 1 << 30)
    publish(served.url, 2)
    with collector.subscribe(learner) as feed:
        for name in sent:
            assert feed.get(60).id == name
            feed.ack((name, 0))
        wait_for(lambda: len(served.status()["sinks"]) == 1)
        assert feed.get(0) is None


def test_each_mistake_at_start_gets_one_line(serve, tmp_path):
    served = serve("null", args=["--listen", f"ipc://{tmp_path}/s"])
    (tmp_path / "file").write_text("precious")
    cases = [
        (1, "--listen", ["--listen", served.url]),
        (1, "already in use", ["--listen", f"ipc://{tmp_path}/s"]),
        (1, "--listen", ["--listen", f"ipc://{tmp_path}/s"]),
        (1, "already running", ["--http", served.http]),
        (1, "not a socket", ["--listen", f"ipc://{tmp_path}/file"]),
        (1, served.http, ["--http", served.http]),
        (1, "locked", ["--spool", served.spool]),
        (1, "file/spool", ["--spool", "file/spool"]),
        (1, "file/out", ["--sink", "arrow:file/out"]),
        (2, "'parquet:x' is not", ["--sink", "parquet:x"]),
        (2, "twice", ["--sink", "null"]),
        (2, "best-effort", ["--sink", "csv:x?best-efort"]),
        (2, "--insecure", ["--listen", f"tcp://0.0.0.0:{free_port()}"]),
        (2, "--spool-limit", ["--spool-limit", "lots"]),
    ]
    for status, cause, flags in cases:
        base = ["--listen", free_url(), "--http", "off", "--sink", "null", "--log-level", "error"]
        result = run("serve", *base, *flags, cwd=tmp_path)
        assert (result.returncode, result.stderr.count("\n")) == (status, 1), result.stderr
        assert cause in result.stderr
    assert (tmp_path / "file").read_text() == "precious"
    assert publish(f"ipc://{tmp_path}/s", 1)


def test_health_tells_of_a_waiting_sink_and_survives_nonsense(serve):
    learner = free_url()
    served = serve(learner, args=["--log-format", "json"])
    host, port = served.http.split(":")
    for nonsense in (b"", b"\xff\r\n\r\n", b"x" * 100_000):
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(nonsense)
    assert served.get("/nothing")[0] == 404
    health = json.loads(served.get("/healthz")[1])
    assert health == {"status": "degraded", "problems": [f"{learner}: nothing is listening there"]}
    with collector.subscribe(learner):
        wait_for(lambda: json.loads(served.get("/healthz")[1])["status"] == "ok")
    assert served.stop() == 0
    assert all(json.loads(line) for line in served.log.splitlines())
