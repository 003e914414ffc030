"""The indexes and the manifest, and what a rerun does to them."""

import hashlib
import itertools
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

import collector
from collector import CollectorError, DamagedData, ShardWriter, Trajectory, UsageError, read, shard
from collector.stages.shard.check import inspect, verify
from collector.stages.source import Source
from tests.support.folders import write
from tests.support.groups import aside, contents, groups, ids_by_group, index, manifest, member
from tests.support.processes import free_url
from tests.support.trajectories import ragged

NAN = float("nan")


def rated():
    shared = {"state_hash": "s1", "scene_id": 3, "instruction": "go", "state_blob_ref": "b/1"}
    metadata = [
        {"reward": 1, "success": True, "candidate_type": "expert"},
        {"reward": 3.5, "success": 1, "candidate_type": "expert", **shared},
        {"reward": NAN, "success": False, "candidate_type": "noisy", "failure_type": "drop"},
        {"reward": None},
        {},
        {},
    ]
    records = [member("g", n, 6, task_id="reach", metadata=m) for n, m in enumerate(metadata)]
    records[3].steps["reward"] = np.array([1, 1, 1, 0.5, 0], np.float32)
    records[4].steps["reward"] = ragged([None, np.float32(-2), None, None, None])
    del records[5].steps["reward"]
    return records


def test_the_indexes_rank_rewards_and_leave_nan_unranked(tmp_path):
    shard(rated(), tmp_path)
    rows = index(tmp_path, "record")
    assert [(r["reward"], r["regret"], r["rank_within_group"]) for r in rows] == [
        (1.0, 2.5, 2),
        (3.5, 0.0, 0),
        (None, None, None),
        (3.5, 0.0, 0),
        (-2.0, 5.5, 3),
        (None, None, None),
    ]
    assert rows[2] == {
        "record_id": "g/2",
        "group_id": "g",
        "shard_path": "shards/shard_000000.parquet",
        "row_index": 2,
        "task_id": "reach",
        "state_hash": None,
        "candidate_type": "noisy",
        "reward": None,
        "success": False,
        "regret": None,
        "rank_within_group": None,
        "failure_type": "drop",
        "num_steps": 5,
    }
    (group,) = index(tmp_path, "group")
    assert group == group | {
        "record_ids": [f"g/{n}" for n in range(6)],
        "num_records": 6,
        "task_id": "reach",
        "state_hash": "s1",
        "max_reward": 3.5,
        "success_count": 2,
        "candidate_type_counts": {"expert": 2, "noisy": 1},
        "scene_id": 3,
        "instruction": "go",
        "state_blob_ref": "b/1",
    }


def test_parquet_indexes_take_metadata_of_any_type(tmp_path):
    odd = {"scene_id": {"a": [NAN]}, "candidate_type": [1], "success": "yes", "task_id": 7}
    shard([*rated(), member("h", 0, 1, metadata=odd)], tmp_path, index_format="parquet")
    table = pq.read_table(tmp_path / manifest(tmp_path)["group_index_path"])
    assert table["scene_id"].to_pylist() == ["3", '{"a":[null]}']
    assert table["candidate_type_counts"].to_pylist()[1] == [("[1]", 1)]
    assert manifest(tmp_path)["task_count"] == 2
    assert verify(tmp_path) == []


def test_the_manifest_describes_a_folder_that_can_move(tmp_path):
    shard(
        [*rated(), *groups("ab")], tmp_path / "made", shard_size=8, backend="sim", seed=np.int64(0)
    )
    out = (tmp_path / "made").rename(tmp_path / "moved")
    listed = manifest(out)
    assert listed == listed | {
        "dataset_name": "made",
        "version": 1,
        "schema_version": 1,
        "backend": "sim",
        "seed": 0,
        "num_groups": 3,
        "num_records": 14,
        "k": 6,
        "task_count": 1,
        "shard_format": "parquet",
        "index_format": "jsonl",
        "shard_size": 8,
        "shard_count": 2,
    }
    digest = hashlib.sha256((out / "shards/shard_000001.parquet").read_bytes()).hexdigest()
    assert listed["shards"][1]["checksum"] == f"sha256:{digest}"
    assert inspect(out)["num_steps"] == 70

    shard([], out, dataset_name="mine", k=9, task_count=0)
    changed = {"dataset_name": "mine", "k": 9, "task_count": 0, "backend": "sim", "shard_size": 8}
    assert manifest(out).items() >= changed.items()


def snapshot(out):
    files = (path for path in out.rglob("*") if path.is_file() and ".state" not in path.parts)
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def test_a_rerun_adds_only_what_is_new(tmp_path):
    source, out = write(tmp_path / "in", groups("abc")[:-1]), tmp_path / "out"
    shard(source, out)
    before = snapshot(out)
    assert shard(source, out)["added_records"] == 0
    assert snapshot(out) == before

    assert shard(write(source, groups("bcd")), out)["added_records"] == 8
    first = out / "shards/shard_000000.parquet"
    assert snapshot(out)[first] == before[first]
    assert contents(out) == ids_by_group(groups("abcd"))


def test_shards_are_a_source_too(tmp_path):
    shard(groups("abc"), tmp_path / "one", shard_size=4)
    shard(tmp_path / "one", tmp_path / "two", format="jsonl")
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_replacing_needs_overwrite_which_touches_only_our_files(tmp_path):
    shard(groups("abc")[:-1], tmp_path, shard_size=4)
    theirs = [tmp_path / name for name in ("notes.txt", "shards/shard_mine.parquet", "side/a")]
    for path in theirs:
        path.write_text("mine")
    with pytest.raises(UsageError, match=r"--format parquet, not jsonl.*--overwrite"):
        shard(groups("x"), tmp_path, format="jsonl")

    shard(groups("a"), tmp_path, format="jsonl", overwrite=True)
    assert list(contents(tmp_path)) == ["a"]
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert list(tmp_path.rglob("*_0*.parquet")) == []


def test_overwrite_removes_nothing_if_the_run_cannot_start(tmp_path):
    shard(groups("a"), tmp_path)
    for source, options, cause in [
        (tmp_path / "typo", {}, "typo does not exist"),
        (tmp_path, {}, "part of --out"),
        (tmp_path / "manifest.json", {}, "part of --out"),
        ([], {"shard_size": 0}, r"\(--shard-size\) is a whole number of at least 1, not 0"),
        ([], {"format": "csv"}, "parquet or jsonl, not 'csv'"),
        ([], {"shard_format": "jsonl"}, "'shard_format' is none of the options format, "),
        (None, {}, "iterable of trajectories, not NoneType"),
    ]:
        with pytest.raises(UsageError, match=cause):
            shard(source, tmp_path, overwrite=True, **options)
    assert list(contents(tmp_path)) == ["a"]


def test_overwrite_removes_nothing_while_the_address_is_in_use(tmp_path):
    shard(groups("a"), tmp_path)
    source = Source(free_url(), idle_timeout=0.01)
    with collector.subscribe(source.location), pytest.raises(CollectorError, match="in use"):
        shard(source, tmp_path, overwrite=True)
    assert list(contents(tmp_path)) == ["a"]
    assert shard(source, tmp_path, overwrite=True)["num_records"] == 0


def test_a_dataset_can_be_repacked_in_place_and_then_added_to(tmp_path):
    shard(groups("abc"), tmp_path)
    report = shard(read(tmp_path), tmp_path, overwrite=True, shard_size=4, format="jsonl")
    assert (report["out"], report["shard_count"]) == (str(tmp_path), 3)
    assert (manifest(tmp_path)["dataset_name"], verify(tmp_path)) == (tmp_path.name, [])
    assert shard(groups("cd"), tmp_path)["added_groups"] == 1
    assert contents(tmp_path) == ids_by_group(groups("abcd"))
    assert [*tmp_path.rglob("*.parquet"), *tmp_path.rglob("draft")] == []


def test_an_iterable_that_fails_replaces_nothing(tmp_path):
    shard(groups("a"), tmp_path)
    with pytest.raises(CollectorError, match="not a str"):
        shard([*groups("xy"), "z"], tmp_path, overwrite=True, shard_size=4)
    assert (list(contents(tmp_path)), verify(tmp_path)) == (["a"], [])
    assert list(tmp_path.rglob("draft")) == []


def test_someone_elses_manifest_is_never_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(UsageError, match="belongs to something else"):
        shard([], tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


def test_a_dataset_that_lost_a_shard_or_its_state_is_not_added_to(tmp_path):
    shard(groups("a"), tmp_path)
    path = tmp_path / "shards/shard_000000.parquet"
    for harm, cause in [(lambda: os.truncate(path, 9), "damaged"), (path.unlink, "missing")]:
        harm()
        for action in (inspect, lambda out: shard(groups("b"), out)):
            with pytest.raises(DamagedData, match=rf"shard_000000\.parquet is {cause}"):
                action(tmp_path)
    shutil.rmtree(tmp_path / ".state")
    with pytest.raises(UsageError, match=r"without its \.state"):
        shard(groups("b"), tmp_path)


def test_a_rerun_restores_a_lost_manifest_or_index(tmp_path):
    shard(groups("ab"), tmp_path)
    for name in (manifest(tmp_path)["record_index_path"], "manifest.json"):
        (tmp_path / name).unlink()
        assert name in verify(tmp_path)[0]
        shard([], tmp_path)
        assert verify(tmp_path) == []


def test_a_rerun_restores_a_damaged_index_and_a_lost_side_folder(tmp_path):
    shard(groups("ab")[:-1], tmp_path)
    rows = index(tmp_path, "group")
    (tmp_path / manifest(tmp_path)["group_index_path"]).write_text("{}")
    shutil.rmtree(tmp_path / "side")
    shard([], tmp_path)
    assert (index(tmp_path, "group"), aside(tmp_path)) == (rows, ["b/0", "b/1", "b/2"])
    assert (inspect(tmp_path)["records_set_aside"], verify(tmp_path)) == ({"short": 3}, [])


def test_a_run_that_fails_at_any_rename_leaves_a_dataset_that_the_next_completes(tmp_path):
    records = [*groups("abcd", 2), member("a", 2, 2), member("e", 0, 2)]
    shard(records[:3], tmp_path / "start", shard_size=4)

    for sound in itertools.count():
        out = shutil.copytree(tmp_path / "start", tmp_path / str(sound))
        outcomes = [mock.DEFAULT] * sound + [OSError("the disk failed")] + [mock.DEFAULT] * 99
        failing = mock.patch("os.replace", wraps=os.replace, side_effect=outcomes)
        with failing as rename, suppress(OSError):
            shard(records, out)
        assert all(len(ids) == 2 for ids in contents(out).values())
        shard(records, out)
        assert contents(out) == ids_by_group(records[:8])
        assert (aside(out), verify(out)) == (["a/2", "e/0"], [])
        assert len(list(out.glob("indexes/*"))) == 2
        if rename.call_count <= sound:
            break
    assert sound > 5


def test_a_second_writer_is_refused(tmp_path):
    with ShardWriter(tmp_path), pytest.raises(CollectorError, match="another run is writing"):
        shard([], tmp_path, overwrite=True)


@pytest.mark.parametrize("index_format", ["jsonl", "parquet"])
def test_the_duckdb_recipe_in_the_docs(tmp_path, monkeypatch, index_format):
    page = (Path(__file__).parents[3] / "docs/shards.md").read_text()
    (recipe,) = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    if index_format == "parquet":
        recipe = recipe.replace("read_json(getvariable", "read_parquet(getvariable")
    other = Trajectory(id="x", actor_id="a", steps={"reward": np.ones(2, np.float32)})
    shard([*rated(), other], tmp_path, shard_size=6, index_format=index_format)
    monkeypatch.chdir(tmp_path)
    best = duckdb.connect().execute(recipe).fetchall()
    assert [row[:3] for row in best] == [("g", "g/1", 3.5), ("g", "g/3", 3.5), ("x", "x", 2.0)]
    assert [row[3] for row in best[1:]] == [[1, 1, 1, 0.5, 0], [1, 1]]
