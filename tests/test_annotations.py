"""From `annotate` to a folder: through kills, relays, NATS, dead letters and copies."""

import json
import random
import time
from contextlib import closing
from dataclasses import replace

import pytest

import collector
from collector import Client
from collector.dataset.annotations import rows_in
from collector.dataset.check import verify
from collector.stages.episode_reader import read_episodes
from collector.stages.received import gather
from collector.stages.source import Source
from collector.trajectory import split
from tests.support.folders import (
    KINDS,
    annotate,
    annotation_files,
    annotations_in,
    flip_bit,
    listed,
    write,
)
from tests.support.pages import blocks_of
from tests.support.processes import free_url, run, wait_for
from tests.support.trajectories import simple

SINKS = [f"{kind}:{kind}?roll-seconds=0.02" for kind in KINDS]


def drained(served):
    return not any(sink["backlog"] for sink in served.status()["sinks"])


@pytest.mark.parametrize("way", ["zmq", "nats"])
def test_each_is_stored_once_through_a_relay_and_kills(serve, request, way):
    hub = serve(*SINKS)
    url = None if way == "zmq" else request.getfixturevalue("broker").url
    relay = serve(hub.url, url=url)
    rng, expected, calls = random.Random(0), {}, 0
    with Client(relay.url) as actor, Client(relay.url) as judge:
        for number in range(30):
            actor.forward(simple(number))
        for victim in (hub, relay, hub, relay):
            for _ in range(100):
                id, calls = f"actor-{rng.randrange(30)}", calls + 1
                judge.annotate(id, reward=calls)
                expected[id] = {"reward": calls}
                time.sleep(0.001)  # so that the kill falls among several commits
            victim.kill()
            victim.start()
    wait_for(lambda: drained(relay) and drained(hub))
    for folder in (hub.folder / kind for kind in KINDS):
        stored = sorted(row.number for row in rows_in(listed(annotation_files(folder))))
        assert stored == list(range(1, calls + 1))
        assert (annotations_in(folder), verify(folder)) == (expected, [])


@pytest.mark.parametrize("way", ["zmq", "nats"])
def test_a_stage_that_receives_keeps_them(tmp_path, serve, request, way):
    url = free_url() if way == "zmq" else request.getfixturevalue("broker").url
    with Client(serve(url).url) as client:
        for number in range(2):  # the second run gets a score for what the first received
            client.annotate("actor-0", reward=number)
            client.flush(60)
            client.forward(simple(number))
            gather(Source(url, max_episodes=1), tmp_path / "in")
            assert annotations_in(tmp_path / "in")["actor-0"] == {"reward": number}


def test_a_live_stage_that_keeps_nothing_forgets_the_oldest(serve, monkeypatch):
    monkeypatch.setattr("collector.stages.episode_reader._LIVE_ANNOTATION_BYTES", 100_000)
    items = read_episodes(Source(url := free_url(), follow=True))
    with closing(items), Client(serve(url).url) as client:
        client.forward(simple(0))
        next(items)
        for number in range(4):
            client.annotate("actor-0", **{f"key{number}": "x" * 40_000})
            kept = next(items).annotations
    assert sorted(kept) == ["key1", "key2", "key3"]


@pytest.mark.parametrize("origin", ["folder", "shards"])
@pytest.mark.parametrize("option", ["--out", "--to"])
def test_an_import_copies_them_with_their_dates(tmp_path, serve, private_folders, origin, option):
    source = write(tmp_path / "in", [simple(0), simple(1)])
    served = serve(SINKS[0]) if option == "--to" else None
    copy = served.folder / "arrow" if served else tmp_path / "copy"

    def imported(source):
        if origin == "shards":
            collector.shard(source, source := source.with_suffix(".shards"))
        done = run("import", "folder", source, option, served.url if served else copy, "--json")
        assert done.returncode == 0, done.stderr
        return [json.loads(done.stdout)[count] for count in ("episodes", "annotations")]

    assert imported(annotate(source, {"actor-0": {"reward": 1, "why": "a"}})) == [2, 1]
    older = write(tmp_path / "older", [simple(1)])
    annotate(older, {"actor-1": {"reward": 2, "kept": True}})
    annotate(source, {"actor-1": {"reward": 3}})
    assert (imported(source), imported(older)) == ([0, 1], [0, 1])
    wait_for(lambda: not served or drained(served))
    assert annotations_in(copy) == {
        "actor-0": {"reward": 1, "why": "a"},
        "actor-1": {"reward": 3, "kept": True},
    }


def test_an_import_joins_a_judges_folder_and_goes_on_past_its_damage(tmp_path):
    out = write(tmp_path / "out", [simple(0)])
    source = annotate(tmp_path / "in", {"actor-0": {"reward": 1}})
    write(source, [replace(simple(1), annotations={"reward": 2})])
    flip_bit(annotation_files(source)[1], 100)
    done = run("import", "folder", source, "--out", out)
    assert (done.returncode, "no annotation from there on" in done.stderr) == (1, True)
    assert annotations_in(out) == {"actor-0": {"reward": 1}, "actor-1": {}}


def test_a_replayed_dead_letter_replaces_no_newer_value(serve, broker):
    refusing, keeping = serve(f"{broker.url}?max-bytes=1MiB"), serve(SINKS[0])
    with Client(refusing.url) as judge:
        judge.annotate("actor-0", reward=1, why="x" * 1_048_500)
    with Client(keeping.url) as client:
        client.annotate(client.forward(simple(0)), reward=2)
    wait_for(lambda: refusing.status()["sinks"][0]["dead_letters"])
    listed = json.loads(run("dead-letters", "list", refusing.spool, "--json").stdout)
    assert [(row["id"], row["annotation"]) for row in listed["dead_letters"]] == [("actor-0", True)]
    sink = keeping.status()["sinks"][0]["name"]
    done = run("dead-letters", "replay", refusing.spool, "--url", keeping.url, "--to", sink)
    assert (done.returncode, keeping.stop()) == (0, 0), done.stderr
    stored = annotations_in(keeping.folder / "arrow")
    assert stored == {"actor-0": {"reward": 2, "why": "x" * 1_048_500}}


def test_the_page_annotates_reads_and_joins(tmp_path, serve, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = write(tmp_path / "data/arrow", [simple(0, 3), *split(simple(1, 20), 256)])
    annotate(folder, {"actor-0": {"reward": 9}})
    served = serve(f"arrow:{folder}")
    monkeypatch.setenv("COLLECTOR_URL", served.url)
    judging, reading, *joins = blocks_of("docs/annotations.md")
    exec(judging, names := {})
    assert served.stop() == 0
    annotate(write(folder, [simple(2, 4)]), {"actor-1": {"reward": 9}}, created_ns=1)
    exec(reading, names)
    assert capsys.readouterr().out == "actor-0 0.3\nactor-1 2.0\nactor-2 None\n"
    assert len(joins) == 2
    for recipe in joins:
        exec(recipe, names := {})
        expected = [("actor-0", 3, 0.3), ("actor-1", 20, 2.0), ("actor-2", 4, None)]
        assert sorted(names["scored"]) == expected
