"""`collector.serve` from within this process. `test_embedded_endings.py` has whole programs."""

import asyncio
import json
import multiprocessing
import os
import shutil
import signal
import socket
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import collector
from collector import CollectorError, FlushTimeout, Refused, UsageError
from collector.stages.source import Source
from tests.support.processes import free_url, run, wait_for


def record():
    with collector.Client() as client:
        return client.publish({"reward": [1.0]})


def ids(folder):
    return [episode.id for episode in collector.read(folder)]


def test_it_is_ready_at_once_and_has_drained_when_the_block_ends(tmp_path, capfd):
    with collector.serve(tmp_path) as server:
        assert ids(tmp_path) == []
        path = Path(server.url.removeprefix("ipc://"))
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(str(path))
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        sent = record()
    assert ids(tmp_path) == ids(tmp_path / "arrow") == [sent]
    assert not path.parent.exists()
    with pytest.raises(ProcessLookupError):
        os.kill(server.pid, 0)
    server.close()
    server.commit()
    assert capfd.readouterr() == ("", "")


def test_commit_makes_everything_readable_and_waits_for_no_learner(tmp_path):
    sinks = [f"{kind}:{tmp_path / kind}?roll-seconds=3600" for kind in ("arrow", "csv")]
    server = collector.serve(tmp_path, sinks=[*sinks, learner := free_url()])
    client, sent = collector.Client(), []

    def publish_and_commit(_):
        sent.append(mine := client.publish({"reward": [1.0]}))
        server.commit()
        return mine in ids(tmp_path / "arrow") and mine in ids(tmp_path / "csv")

    server.commit()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(publish_and_commit, range(20)))
    with collector.subscribe(learner) as feed:
        for _ in sent:
            feed.ack(feed.get(timeout=60))
        server.close()


def test_commit_returns_while_another_actor_keeps_sending(tmp_path):
    stop = threading.Event()

    def flood(client):
        while not stop.is_set():
            client.publish({"obs": np.zeros((10, 4))})
            client.flush()

    url, sink = free_url(), f"arrow:{tmp_path / 'arrow'}?roll-seconds=3600"
    with (
        collector.serve(tmp_path, sinks=sink, listen=url) as server,
        collector.Client(url) as flooder,
        ThreadPoolExecutor(1) as pool,
    ):
        flooding = pool.submit(flood, flooder)
        try:
            wait_for(lambda: flooder.stats.acknowledged)
            for _ in range(3):
                acknowledged = flooder.stats.acknowledged
                server.commit()
                assert len(ids(tmp_path)) >= acknowledged
        finally:
            stop.set()
        flooding.result()


def test_commit_tells_of_a_frozen_collector_and_of_a_sink_that_fails(tmp_path):
    with collector.serve(tmp_path) as server:
        os.kill(server.pid, signal.SIGSTOP)
        try:
            with pytest.raises(FlushTimeout, match=r"not committed after 0\.1 s"):
                server.commit(timeout=0.1)
        finally:
            os.kill(server.pid, signal.SIGCONT)
        record()
        server.commit()
        shutil.rmtree(tmp_path / "arrow")
        (tmp_path / "arrow").touch()
        sent = record()
        with pytest.raises(CollectorError, match=r"cannot commit.*the sink arrow:.* fails: .+"):
            server.commit()
        (tmp_path / "arrow").unlink()
    assert ids(tmp_path) == [sent]


def test_clients_that_are_still_open_are_closed_with_their_episodes_stored(tmp_path):
    with collector.serve(tmp_path / "outer"):
        outer = collector.Client()
        with collector.serve(tmp_path / "inner"):
            client = collector.Client()
            client.episode().step(reward=1.0)
            client.vector(2).step({"reward": np.ones(2)}, done=np.array([True, False]))
        with pytest.raises(UsageError, match="is closed"):
            client.episode()
        client.close()
        sent = outer.publish({"reward": [1.0]})
    assert sorted(e.interrupted for e in collector.read(tmp_path / "inner")) == [False, True, True]
    assert ids(tmp_path / "outer") == [sent]


@pytest.mark.parametrize("before", [None, "tcp://127.0.0.1:1"])
def test_the_default_url_comes_back_in_whatever_order_they_close(tmp_path, monkeypatch, before):
    monkeypatch.setenv("COLLECTOR_URL", before or "")
    if before is None:
        monkeypatch.delenv("COLLECTOR_URL")
    with collector.serve(tmp_path / "a") as first:
        with collector.serve(tmp_path / "b") as second:
            assert os.environ["COLLECTOR_URL"] == second.url != first.url
        assert os.environ["COLLECTOR_URL"] == first.url
        third = collector.serve(tmp_path / "c")
    assert os.environ["COLLECTOR_URL"] == third.url
    third.close()
    assert os.environ.get("COLLECTOR_URL") == before


def test_a_second_run_adds_to_the_folder_and_delivers_what_the_first_left(tmp_path):
    sinks = [f"arrow:{tmp_path / 'arrow'}", learner := free_url()]
    server = collector.serve(tmp_path, sinks=sinks, drain_timeout=1)
    first = record()
    left = (
        rf"{learner} has yet to take 1 part \(nothing is listening there\).*next collector\.serve"
    )
    with pytest.raises(CollectorError, match=left):
        server.close()
    server.close()
    with collector.subscribe(learner) as feed, collector.serve(tmp_path, sinks=sinks):
        second = record()
        for expected in (first, second):
            feed.ack(part := feed.get(timeout=60))
            assert part.id == expected
    assert ids(tmp_path) == [first, second]


@pytest.mark.parametrize("cause", ["acked", "committed"])
def test_a_drain_says_what_the_learner_has_not_done(tmp_path, capfd, cause):
    with collector.subscribe(learner := free_url(), checkpointed=True) as feed:
        server = collector.serve(tmp_path, sinks=learner, drain_timeout=4)
        record()
        part = feed.get(60)
        if cause == "committed":
            feed.ack(part)
        with pytest.raises(CollectorError, match=rf"\(it has not {cause} 1 part\)"):
            server.close()
    assert f"waiting up to 4 s (drain_timeout): {learner} has yet to" in capfd.readouterr().err


def test_a_learner_that_has_committed_every_rollout_leaves_the_block_cleanly(tmp_path):
    with (
        collector.subscribe(learner := free_url(), checkpointed=True) as feed,
        collector.serve(tmp_path, sinks=learner, drain_timeout=20),
        collector.Client() as client,
        client.vector(4) as envs,
    ):
        envs.step({"obs": np.zeros(4)}, done=np.zeros(4, bool))
        envs.end_rollout()
        feed.ack(next(feed.rollouts(60)))
        assert feed.commit(feed.state_dict(), 60)


def test_after_an_exception_the_drain_waits_only_for_other_processes(
    tmp_path, serve, caplog, capfd
):
    relay = serve(f"arrow:{tmp_path / 'far'}")
    sinks = [learner := free_url(), relay.url]
    with collector.subscribe(learner) as feed:
        server = collector.serve(tmp_path / "run", sinks=sinks, drain_timeout=60)
        sent = record()
        with pytest.raises(KeyError), server:
            raise KeyError(feed.get(60).id)
    assert f"(drain_timeout): {learner}" not in capfd.readouterr().err
    assert f"{learner} has yet to take 1 part (it has not acked 1 part)." in caplog.text
    assert relay.stop() == 0
    assert ids(tmp_path / "far") == [sent]
    with collector.subscribe(learner) as feed, collector.serve(tmp_path / "run", sinks=sinks[:1]):
        feed.ack(part := feed.get(60))
    assert part.id == sent


def test_two_at_once_on_one_folder_are_refused_and_the_first_goes_on(tmp_path, serve):
    with collector.serve(tmp_path / "a"):
        with pytest.raises(CollectorError, match=r"a is in use by another collector\.serve"):
            collector.serve(tmp_path / "a")
        sent = record()
    assert ids(tmp_path / "a") == [sent]
    with pytest.raises(CollectorError, match="locked by another collector"):
        collector.serve(serve().folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spool_limt": 1}, "'spool_limt' is not a setting: did you mean spool_limit"),
        ({"drain_timeout": "soon"}, "drain_timeout is invalid: it needs a time"),
        ({"sinks": []}, "sinks is invalid"),
        ({"sinks": ["parquet:x"]}, "the sink 'parquet:x' is not arrow:DIR"),
        ({"sinks": "arrow:x?roll-second=1"}, "did you mean roll-seconds"),
        ({"sinks": os.fsdecode(b"arrow:caf\xe9")}, "a sink's folder must be UTF-8"),
    ],
)
def test_a_bad_setting_is_raised_with_its_cause(tmp_path, monkeypatch, capfd, settings, message):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    with pytest.raises(UsageError, match=message):
        collector.serve("a", **settings)
    assert dict(os.environ) == before
    assert capfd.readouterr().err == ""


def test_a_bad_folder_or_port_is_raised_and_leaves_the_folder_free(tmp_path):
    for folder in (None, "", "a\0b", url := "nats://user:secret@127.0.0.1", Path(url)):
        with pytest.raises(UsageError, match=r"^collector\.serve needs[^@]*$"):
            collector.serve(folder)
    (tmp_path / "file").touch()
    with pytest.raises(CollectorError, match=r"cannot write to .*file: it is a file"):
        collector.serve(tmp_path / "file")
    with pytest.raises(CollectorError, match=r"cannot write to .*file/a: Not a directory"):
        collector.serve(tmp_path / "file" / "a")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(CollectorError) as error:
        collector.serve(tmp_path, http=f"127.0.0.1:{taken.getsockname()[1]}")
    assert "in use" in str(error.value)
    with collector.serve(tmp_path):
        record()
    with pytest.raises(UsageError, match="is a sink's folder"):
        collector.serve(tmp_path / "arrow")


def test_a_death_in_mid_run_stops_the_loop_and_is_raised_with_its_cause(tmp_path, caplog):
    def train():
        with collector.serve(tmp_path) as server:
            sent.append(record())
            client = collector.Client(budget_bytes=10_000)
            os.kill(server.pid, signal.SIGKILL)
            for _ in range(1000):  # far more than the budget, so it would wait for ever
                client.publish({"obs": np.arange(100.0)})

    sent = []
    with pytest.raises(CollectorError, match=r"died of signal 9 \(Killed.*is safe") as error:
        train()
    assert isinstance(error.value.__context__, Refused)
    assert "died of signal 9" in caplog.records[0].getMessage()
    with collector.serve(tmp_path) as server:
        server.commit()
        assert ids(tmp_path) == sent


def test_a_death_fails_commit_and_does_not_hide_the_programs_own_error(tmp_path, caplog):
    def train():
        with collector.serve(tmp_path) as server:
            os.kill(server.pid, signal.SIGSTOP)
            collector.Client().publish({"reward": [1.0]})
            os.kill(server.pid, signal.SIGKILL)
            with pytest.raises(CollectorError, match="died of signal 9"):
                server.commit()
            caplog.clear()
            raise KeyError

    with pytest.raises(KeyError):
        train()
    assert "died of signal 9" in caplog.text
    assert "has 1 unacknowledged trajectory" in caplog.text


def test_it_takes_any_path_and_ignores_the_variables_of_the_command(tmp_path, monkeypatch):
    deep = tmp_path.joinpath(*["long name" * 10] * 3)
    deep.mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    monkeypatch.chdir(deep)
    (deep / "pyarrow.py").write_text("raise SystemExit('the working directory was searched')")
    for name in ("SINK", "SPOOL", "LISTEN", "HTTP", "CONFIG", "SPOOL_LIMT", "URL"):
        monkeypatch.setenv(f"COLLECTOR_{name}", "not for this one")
    folder = "lr=0.1?a&b, csv:é 100%"
    with collector.serve(folder):
        monkeypatch.chdir(tmp_path)
        sent = record()
    assert ids(deep / folder) == [sent]
    assert sorted(os.listdir(deep)) == [folder, "pyarrow.py"]


async def test_it_works_in_a_running_event_loop(tmp_path):
    with collector.serve(tmp_path) as server:
        client = collector.AsyncClient()
        first = await client.publish({"reward": [1.0]})
        server.commit()
        assert ids(tmp_path) == [first]
        await asyncio.to_thread(server.commit)
        await (episode := client.episode()).step(reward=1.0)
    assert ids(tmp_path) == [first, episode.id]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_cannot_commit_and_does_not_close_it(tmp_path):
    def in_fork():
        with server, pytest.raises(UsageError, match="only the process that called"):
            server.commit()

    with collector.serve(tmp_path) as server:
        (fork := multiprocessing.get_context("fork").Process(target=in_fork)).start()
        fork.join()
        assert fork.exitcode == 0
        sent = record()
    assert ids(tmp_path) == [sent]


def test_whatever_takes_a_folder_finds_the_sinks_folder_in_it(tmp_path):
    folder = tmp_path / "a"
    with collector.serve(folder):
        sent = collector.Client().publish({"cars": {"speed": np.ones((3, 2))}, "keep": [True] * 3})
    assert json.loads(run("inspect", folder, "--json").stdout)["episodes"] == 1
    assert run("verify", folder).stdout == f"{folder / 'arrow'} is sound\n"
    with pytest.raises(UsageError, match="is part of --out"):
        collector.shard(folder, folder / "arrow")
    collector.shard(folder, folder / "shards")
    assert ids(folder / "shards") == ids(folder) == [sent]
    assert [episode.id for episode in collector.torch.EpisodeDataset(folder)] == [sent]
    assert collector.tensorize(folder, accept="keep").data.sum() == 6


def test_a_stage_follows_a_run_that_has_no_files_yet(tmp_path):
    with collector.serve(tmp_path / "a", sinks="null"):
        pass
    with pytest.raises(UsageError, match="a/arrow does not exist"):
        ids(tmp_path / "a")
    with ThreadPoolExecutor(1) as pool:
        limits = {"follow": True, "max_episodes": 1, "idle_timeout": 60}
        sharding = pool.submit(collector.shard, Source(tmp_path / "a", **limits), tmp_path / "out")
        wait_for(lambda: sharding.done() or (tmp_path / "out").exists())
        with collector.serve(tmp_path / "a", sinks=f"csv:{tmp_path / 'a/csv'}"):
            sent = record()
        sharding.result()
    assert ids(tmp_path / "out") == ids(tmp_path / "a") == [sent]


def test_read_finds_a_folder_in_the_home_directory_as_serve_does(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with collector.serve("~/run"):
        id = collector.Client().publish({"reward": [1.0]})
    assert [episode.id for episode in collector.read("~/run")] == [id]
