"""Annotations in a dataset, also those that come after their shard was written."""

import pickle
import random
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import collector
from collector import Client, InvalidValue, ShardReader, ShardWriter
from collector.errors import DamagedData
from collector.stages.shard.check import inspect, verify
from collector.trajectory.reward import reward_of
from tests.stages.shard.test_command import following, stop, wait_for_records
from tests.support.folders import annotate, annotations_in, flip_bit, write
from tests.support.groups import groups, index, manifest, member
from tests.support.processes import free_url, wait_for


def rewards(out):
    return {row["record_id"]: row["reward"] for row in index(out, "record")}


def scores(values):
    return {id: {"reward": reward} for id, reward in values.items()}


def annotated(out):
    return {id: values for id, values in annotations_in(out).items() if values}


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_later_score_ranks_its_group_again_and_changes_no_shard(tmp_path, kind):
    source, out = write(tmp_path / "in", groups("abc", 2)), tmp_path / "out"
    annotate(source, scores({"a/0": 10, "c/0": 7}))
    collector.shard(source, out, shard_size=2, format=kind)
    before, recorded = manifest(out)["shards"], rewards(out)
    fingerprint = ShardReader(out).fingerprint

    annotate(source, {"a/1": {"reward": 12, "why": ["é"]}, "nobody": {"reward": 1}})
    report = collector.shard(source, out)

    assert (report["added_records"], report["annotated_records"]) == (0, 3)
    ranks = [(r["reward"], r["regret"], r["rank_within_group"]) for r in index(out, "record")]
    assert (ranks[:2], index(out, "group")[0]["max_reward"]) == ([(10, 2, 1), (12, 0, 0)], 12)
    assert (
        rewards(out) == recorded | {"a/1": 12} == {t.id: reward_of(t) for t in collector.read(out)}
    )
    reader = pickle.loads(pickle.dumps(ShardReader(out)))
    assert [t.annotations for t in reader.load_group("a")] == [
        {"reward": 10},
        {"reward": 12, "why": ["é"]},
    ]
    assert [reader.record_at(n).annotations for n in (5, 4, 2)] == [{}, {"reward": 7}, {}]
    after = manifest(out)["shards"]
    assert [shard["checksum"] for shard in after] == [shard["checksum"] for shard in before]
    assert after[2]["annotations"] == before[2]["annotations"]
    assert len(list((out / "annotations").iterdir())) == 2
    assert reader.fingerprint != fingerprint
    assert (verify(out), inspect(out)["annotated_records"]) == ([], 3)
    version = manifest(out)["version"]
    collector.shard(source, out)
    assert manifest(out)["version"] == version


def test_a_score_that_is_taken_back_leaves_the_recorded_reward(tmp_path):
    ended = replace(member("a", 0, 1), final={"reward": np.float32(3)})
    source, out = write(tmp_path / "in", [ended]), tmp_path / "out"
    for score, expected in ((10, 10), (None, 3), (float("nan"), None), (0, 0)):
        collector.shard(annotate(source, scores({"a/0": score})), out)
        assert rewards(out) == {"a/0": expected}


def test_a_score_waits_for_its_episode_and_its_group_from_run_to_run(tmp_path):
    first, second = groups("a", 2)
    out = tmp_path / "out"
    collector.shard(annotate(tmp_path / "scores", scores({"a/0": 1, "a/1": 2})), out)
    assert collector.shard(write(tmp_path / "one", [first]), out)["short_groups"] == 1
    collector.shard(write(tmp_path / "two", [second]), out)
    assert rewards(out) == {"a/0": 1, "a/1": 2}


def test_a_folder_of_annotations_alone_replaces_no_dataset(tmp_path):
    collector.shard(groups("a"), out := tmp_path / "out")
    report = collector.shard(annotate(tmp_path / "in", scores({"a/0": 1})), out, overwrite=True)
    assert (report["kept_old_dataset"], ShardReader(out).num_records) == (True, 4)


def test_each_record_of_a_large_shard_finds_its_own(tmp_path):
    records = groups(range(60))
    given = {t.id: {"why": t.id * 400} if n % 3 else {} for n, t in enumerate(records)}
    collector.shard([replace(t, annotations=given[t.id]) for t in records], tmp_path)
    assert annotations_in(tmp_path) == given


def test_trajectories_bring_their_annotations_and_a_rerun_brings_new_ones(tmp_path):
    record = member("a", 0, 1, annotations={"reward": 1, "why": "first"})
    with ShardWriter(tmp_path) as writer:
        with pytest.raises(InvalidValue, match="annotations"):
            writer.write(replace(record, annotations={"x": object()}))
        writer.write(record)
    collector.shard([record], tmp_path)
    assert manifest(tmp_path)["version"] == 1
    collector.shard([replace(record, annotations={"reward": 2})], tmp_path)
    collector.shard(collector.read(tmp_path), tmp_path, overwrite=True, format="jsonl")
    assert annotations_in(tmp_path) == {"a/0": {"reward": 2, "why": "first"}}
    assert (rewards(tmp_path), verify(tmp_path)) == ({"a/0": 2}, [])


def test_shards_made_from_shards_get_later_scores_too(tmp_path):
    source = write(tmp_path / "in", [member("a", 0, 1, created_ns=100)])
    for date, score in ((10, 1), (20, 2)):  # both while the episode was still open
        collector.shard(annotate(source, scores({"a/0": score}), created_ns=date), tmp_path / "one")
        collector.shard(tmp_path / "one", tmp_path / "two")
        assert rewards(tmp_path / "two") == {"a/0": score}


def test_a_reader_outlives_the_file_of_annotations_that_it_knew(tmp_path):
    source, out = write(tmp_path / "in", groups("a", 1)), tmp_path / "out"
    collector.shard(annotate(source, scores({"a/0": 1})), out)
    reader = ShardReader(out)
    collector.shard(annotate(source, scores({"a/0": 2})), out)
    assert reader.record_at(0).annotations == {"reward": 2}


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: flip_bit(path, 20)])
def test_a_lost_or_damaged_file_is_named_and_a_rerun_writes_it_again(tmp_path, harm):
    collector.shard([member("a", 0, 1, annotations={"reward": 1})], tmp_path)
    harm(file := tmp_path / manifest(tmp_path)["shards"][0]["annotations"]["path"])
    (damage,) = verify(tmp_path)
    assert damage.startswith(str(file))
    with pytest.raises(DamagedData, match=file.name):
        annotations_in(tmp_path)
    collector.shard([], tmp_path)
    assert (annotated(tmp_path), verify(tmp_path)) == (scores({"a/0": 1}), [])


def test_a_dataset_of_the_first_release_takes_scores(tmp_path):
    stored = Path(__file__).parents[2] / "compatibility/releases/0.1.0/shards-jsonl"
    out = shutil.copytree(stored, tmp_path / "out")
    id = ShardReader(out).record_at(-1).id
    collector.shard(annotate(tmp_path / "in", scores({id: 99})), out)
    assert (annotated(out), verify(out)) == (scores({id: 99}), [])


def test_a_score_that_was_acknowledged_outlives_a_kill(tmp_path, serve):
    collector.shard(groups("a", 1), out := tmp_path / "out")
    served = serve(url := free_url())
    with Client(served.url) as judge:
        judge.annotate("a/0", reward=4)
    with following(url, out):
        wait_for(lambda: served.status()["sinks"][0]["backlog"] == 0)
    collector.shard([], out)
    assert rewards(out) == {"a/0": 4}


@pytest.mark.parametrize("way", ["folder", "zmq", "nats"])
def test_every_score_reaches_its_shard_through_kills(tmp_path, serve, request, way):
    if way == "folder":
        source = tmp_path / "in"
        sink = f"arrow:{source}?roll-seconds=0.05"
    else:
        source = sink = free_url() if way == "zmq" else request.getfixturevalue("broker").url
    rng, out, expected = random.Random(0), tmp_path / "out", {}
    url, records = serve(sink).url, groups(range(20))
    with Client(url) as actor, Client(url) as judge:
        for turn in range(5):
            with following(source, out, "--shard-size", "12"):
                for record in records[16 * turn : 16 * turn + 16]:
                    actor.forward(record)
                for record in rng.sample(records, 30):  # before, soon after, long after, and again
                    expected[record.id] = rng.random()
                    judge.annotate(record, reward=expected[record.id])
                time.sleep(rng.uniform(0.3, 0.8))  # it commits after 0.5 s
    with following(source, out) as process:
        wait_for_records(out, len(records))
        wait_for(lambda: annotated(out) == scores(expected))
        stop(process)
    assert expected.items() <= rewards(out).items()
    assert verify(out) == []
