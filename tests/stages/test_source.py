"""Whole episodes, once each, from a folder or a feed."""

import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from collector import Client, CollectorError, DamagedData, UsageError, read, shard, subscribe
from collector.errors import NewerFormat
from collector.stages import state
from collector.stages.episode_joiner import EpisodeJoiner, is_remainder
from collector.stages.episode_reader import EpisodeReader, read_episodes
from collector.stages.received import gather
from collector.stages.source import Source
from collector.trajectory import split
from tests.support.folders import committed_files, read_files, write
from tests.support.processes import free_url, wait_for
from tests.support.trajectories import assert_same, simple


def four_parts(number=0):
    return list(split(simple(number, 40), 240))


def stored_ids(folder):
    """With any repeats, which `read` would hide."""
    return [part.id for part in read_files(committed_files(folder))] if folder.exists() else []


@pytest.fixture
def episodes():
    with closing(sqlite3.connect(":memory:")) as db:
        yield EpisodeJoiner(db, 0)


def test_parts_in_any_order_and_repeated_make_one_episode(episodes):
    a, b, c, d = four_parts()
    assert [episodes.add(part, 0) for part in (d, b, d, a, b)] == [None] * 5
    assert_same(episodes.add(c, 0), simple(0, 40))
    assert [episodes.add(part, 0) for part in (a, b, c, d, simple(0, 40))] == [None] * 5
    assert episodes.unfinished == 0


def test_steps_that_come_after_the_timeout_are_kept_under_another_id(episodes):
    a, b, c, d = four_parts()
    episodes.add(a, 1)
    episodes.add(b, 5)
    assert list(episodes.overdue(4)) == []
    (early,) = episodes.overdue(5)
    assert (len(early), early.interrupted, early.last, is_remainder(early)) == (
        20,
        True,
        True,
        False,
    )

    assert [episodes.add(part, 6) for part in (a, b, c)] == [None] * 3
    rest = episodes.add(d, 6)
    assert (rest.id, rest.first_step, is_remainder(rest)) == ("actor-0#2", 20, True)
    assert_same(rest.steps["obs"], simple(0, 40).steps["obs"][20:])


@pytest.mark.parametrize("kind", ["arrow", "csv"])
def test_a_folder_that_stands_still_gives_what_read_gives(tmp_path, kind):
    gap, unfinished = four_parts(1), four_parts(2)
    write(tmp_path, [simple(0), gap[0], *unfinished[:3], *four_parts(3)], kind)
    write(tmp_path, [gap[3], simple(0)], kind)
    by_id = sorted(read_episodes(Source(tmp_path)), key=lambda episode: episode.id)
    assert_same(by_id, sorted(read(tmp_path), key=lambda episode: episode.id))
    assert [episode.interrupted for episode in by_id] == [False, True, False]
    assert gather(Source(tmp_path), tmp_path / "spill") == tmp_path


def test_a_followed_folder_may_appear_and_grow_and_times_out_an_episode(tmp_path):
    folder, spill, said = tmp_path / "in", tmp_path / "spill", []
    source = Source(folder, follow=True, episode_timeout=0.05, notify=said.append)
    with ThreadPoolExecutor() as pool:
        gathered = pool.submit(gather, source, spill)
        try:
            wait_for(lambda: any("to appear" in line for line in said))
            write(folder, [simple(1)])
            wait_for(lambda: stored_ids(spill))
            write(folder, [simple(1), four_parts(2)[0]])
            wait_for(lambda: len(stored_ids(spill)) == 2)
        finally:
            source.stop.set()
    assert [(t.id, t.interrupted) for t in read(gathered.result())] == [
        ("actor-1", False),
        ("actor-2", True),
    ]


def test_a_failure_between_the_two_commits_of_a_spill_repeats_nothing(tmp_path, monkeypatch):
    folder, spill = write(tmp_path / "in", map(simple, range(5))), tmp_path / "spill"
    with monkeypatch.context() as patch:
        patch.setattr(EpisodeReader, "commit", lambda self: 1 / 0)
        for count in (3, 1, 4):
            with pytest.raises(ZeroDivisionError):
                gather(Source(folder, follow=True, max_episodes=count), spill)
    gather(Source(folder, follow=True, max_episodes=5), spill)
    assert stored_ids(spill) == [f"actor-{n}" for n in range(5)]


def test_a_killed_receiver_loses_and_repeats_nothing(tmp_path, serve):
    url, spill = free_url(), tmp_path / "spill"
    script = (
        "import sys, pathlib; from collector.stages.source import Source;"
        "from collector.stages.received import gather;"
        "gather(Source(sys.argv[1], follow=True), pathlib.Path(sys.argv[2]))"
    )
    sent = [simple(number, 40) for number in range(30)]
    with Client(serve(url).url) as client:
        for turn in range(3):
            with subprocess.Popen([sys.executable, "-c", script, url, spill]) as receiver:
                try:
                    for episode in sent[10 * turn : 10 * turn + 10]:
                        for part in split(episode, 240):
                            client.forward(part)
                    least = 30 if turn == 2 else 10 * turn + 1
                    wait_for(lambda least=least: len(stored_ids(spill)) >= least)
                finally:
                    receiver.terminate() if turn == 2 else receiver.kill()
    assert receiver.returncode == 0
    assert stored_ids(spill) == [episode.id for episode in sent]
    assert_same(list(read(spill)), sent)


def test_by_default_a_zmq_feed_waits_for_its_first_trajectory_and_then_ends_when_idle(
    serve, monkeypatch
):
    monkeypatch.setattr("collector.stages.episode_reader.IDLE_TIMEOUT", 0.01)
    url = free_url()
    collector = serve(url)
    with Client(collector.url) as client:
        sender = threading.Timer(1, client.forward, [simple()])
        sender.start()
        assert_same(list(read_episodes(Source(url))), [simple()])


def test_a_broker_that_is_out_of_reach_is_not_taken_for_an_idle_one(tmp_path, broker, monkeypatch):
    monkeypatch.setattr("collector.stages.episode_reader.CONNECT_SECONDS", 1)
    with pytest.raises(CollectorError, match="has no stream named trajectories"):
        gather(Source(broker.url, idle_timeout=0.1), tmp_path / "received")
    broker.kill()
    with pytest.raises(CollectorError, match=r"no broker at .* connection refused"):
        shard(Source(broker.url, idle_timeout=0.1), tmp_path / "out")


def test_by_default_a_nats_feed_with_nothing_new_ends(tmp_path, serve, broker, monkeypatch):
    serve(broker.url)
    monkeypatch.setattr("collector.stages.episode_reader.IDLE_TIMEOUT", 0.01)
    assert list(read(gather(Source(broker.url), tmp_path))) == []


@pytest.mark.parametrize(
    ("location", "options", "cause"),
    [
        ("http://127.0.0.1", {}, "is not a local path, s3://BUCKET/PREFIX, tcp://"),
        (" tcp://127.0.0.1:1", {}, "' tcp://127.0.0.1:1' is not a local path"),
        ("arrow:s3://runs/a", {"follow": True}, "starts with s3://: remove"),
        ("", {}, "SOURCE is empty"),
        ("data", {"workers": 2}, "divides a NATS feed"),
        ("nats://127.0.0.1", {"worker": 2, "workers": 2}, "--feed-worker counts from 0"),
        ("data", {"episode_timeout": float("nan")}, "--episode-timeout must be above 0"),
        ([], {}, "a folder or a URL, not list"),
        ("data", {"max_episodes": 0}, "--max-episodes must be above 0"),
    ],
)
def test_a_bad_source_is_refused(location, options, cause):
    with pytest.raises(UsageError, match=cause):
        Source(location, **options)


def test_a_port_in_use_fails_the_call_that_asks_for_episodes():
    url = free_url()
    with subscribe(url), pytest.raises(CollectorError, match="in use"):
        read_episodes(Source(url))


def test_a_source_shows_no_secret():
    assert str(Source("nats://me:secret@127.0.0.1?token=secret")) == "nats://127.0.0.1:4222"


def test_state_that_is_damaged_newer_or_out_of_room_is_refused_by_name(tmp_path):
    def fill():
        with state.StageDatabase(tmp_path) as db:
            db.executescript("PRAGMA max_page_count = 3; CREATE TABLE t AS SELECT zeroblob(99999)")

    path = tmp_path / ".state/state.sqlite"
    with closing(state.lock(tmp_path)):
        with pytest.raises(CollectorError, match=f"{path}: database or disk is full"):
            fill()
        with state.StageDatabase(tmp_path) as db:
            db.execute("PRAGMA user_version = 3")
        with pytest.raises(NewerFormat, match=f"{path} has format version 3"):
            fill()
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(DamagedData, match=f"{path} is damaged"):
            fill()
