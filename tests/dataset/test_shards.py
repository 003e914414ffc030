import json
import pickle
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collector import DamagedData, ShardReader, ShardWriter, Trajectory, UsageError, read, shard
from collector.errors import NewerFormat
from collector.formats.shards import manifest as manifests
from collector.formats.shards.index import pack_rows, write_index
from collector.stages.shard.check import inspect, recognises, verify
from tests.support.groups import groups, index, manifest, member
from tests.support.processes import run
from tests.support.trajectories import (
    assert_same,
    every_kind,
    ragged,
    simple,
    trajectories,
)


@pytest.fixture(params=["parquet", "jsonl"])
def kind(request):
    return request.param


def assert_round_trip(records, out, kind):
    for number, record in enumerate(records):
        record.id, record.group_id, record.group_size = f"{number}{record.id}", "g", None
    shard(records, out, format=kind)
    assert_same(ShardReader(out).load_group("g"), records)
    assert [t.created_ns for t in read(out)] == [t.created_ns for t in records]


@settings(max_examples=30)
@given(st.lists(trajectories(), min_size=1, max_size=4))
def test_any_records_may_meet_in_a_shard_of_either_format(tmp_path_factory, records):
    for kind in ("parquet", "jsonl"):
        assert_round_trip(records, tmp_path_factory.mktemp("out"), kind)


def test_one_name_may_have_another_type_in_each_record(tmp_path, kind):
    image = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    values = [image, np.ones(2), ragged(["a", None]), image + 1, ragged([None, image[0]]), {}]
    records = [Trajectory(id="r", actor_id="a", steps={"x": value}) for value in values]
    records += [every_kind(), Trajectory(id="r", actor_id="a", steps={"X": np.zeros((3, 70_000))})]
    assert_round_trip(records, tmp_path, kind)


def test_cartpole_comes_back_bit_for_bit(tmp_path, kind, cartpole_episodes):
    episodes = [Trajectory(id="", actor_id="a", steps=s, final=f) for s, f in cartpole_episodes]
    assert_round_trip(episodes, tmp_path, kind)


def test_jsonl_is_strict_json(tmp_path):
    record = every_kind()
    record.metadata |= {"reward": float("inf"), "state_hash": float("nan"), "text": "\u2028"}
    shard([record], tmp_path, format="jsonl", keep_short=True)
    files = list(tmp_path.rglob("*.jsonl"))
    assert len(files) == 3
    for line in (line for path in files for line in path.read_text().splitlines()):
        assert json.loads(line, parse_constant=pytest.fail)["group_id"] == record.group_id


@pytest.mark.parametrize("index_format", ["parquet", "jsonl"])
def test_groups_and_records_are_found_by_id_and_by_position(tmp_path, kind, index_format):
    made = [[member(f"g{g}", n, 1 + g % 5) for n in range(1 + g % 5)] for g in range(40)]
    records = [record for group in made for record in group]
    shard(records, tmp_path, format=kind, index_format=index_format, shard_size=50)
    reader = ShardReader(tmp_path)
    assert_same(reader.load_group("g7"), made[7])
    reader = pickle.loads(pickle.dumps(reader))

    assert (reader.num_groups, reader.num_records) == (40, 120)
    assert_same([reader.group_at(n) for n in range(40)], made)
    assert_same([reader.record_at(n) for n in reversed(range(120))], records[::-1])
    assert reader.record_lengths().tolist() == [5] * 120
    with pytest.raises(KeyError, match="has no group 'nope'"):
        reader.load_group("nope")
    with pytest.raises(IndexError, match="no record 120 among 120"):
        reader.record_at(120)


def test_shuffling_the_group_ids_does_not_change_what_an_id_loads(tmp_path):
    shard(groups("abc"), tmp_path)
    reader = ShardReader(tmp_path)
    reader.group_ids.reverse()
    assert [reader.load_group(name)[0].group_id for name in reader.group_ids] == ["c", "b", "a"]


def test_a_tilde_means_the_home_folder_to_writers_as_to_readers(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    shard(groups("ab"), "~/shards")
    assert ShardReader("~/shards").group_ids == ["a", "b"]
    assert run("tensorize", "~/shards", "--out=~/tensors", "--object", "reward").returncode == 0
    assert (tmp_path / "home/tensors/data.npy").exists()
    assert not (tmp_path / "~").exists()


def test_the_manifest_or_one_shard_may_stand_for_the_folder(tmp_path, kind):
    shard(groups("abc"), tmp_path / "out", format=kind, shard_size=8)
    assert_same(list(read(tmp_path / "out/manifest.json")), groups("abc"))
    alone = (tmp_path / f"out/shards/shard_000000.{kind}").rename(tmp_path / f"shard_000000.{kind}")
    assert recognises(alone)
    assert_same(list(read(alone)), groups("ab"))
    assert_same(ShardReader(alone).load_group("b"), groups("b"))
    assert_same(ShardReader(alone).record_at(5), member("b", 1))
    assert inspect(alone)["num_groups"] == 2
    with pytest.raises(UsageError, match="is not a sharded dataset"):
        ShardReader(tmp_path / "out/indexes")


def test_a_shard_may_be_copied_under_any_name(tmp_path, kind):
    shard(groups("ab"), tmp_path, format=kind, index_format=kind)
    copy = ShardReader(tmp_path).files[0].rename(tmp_path / f"train.{kind}")
    assert_same(list(read(copy)), groups("ab"))
    assert (inspect(copy)["num_groups"], verify(copy)) == (2, [])
    assert not recognises(tmp_path / manifest(tmp_path)["group_index_path"])


def test_load_group_needs_only_its_own_part_of_the_shard(tmp_path, kind):
    shard(groups(range(64)), tmp_path, format=kind)
    path = tmp_path / f"shards/shard_000000.{kind}"
    with open(path, "r+b") as file:
        file.seek(4)
        file.write(bytes(path.stat().st_size // 3))
    assert_same(ShardReader(tmp_path).load_group("63"), groups([63]))
    with pytest.raises(DamagedData, match=f"{path} is damaged"):
        ShardReader(tmp_path).load_group("0")


@pytest.mark.parametrize("index_format", ["parquet", "jsonl"])
def test_a_reader_keeps_its_view_while_the_writer_replaces_files(tmp_path, kind, index_format):
    with ShardWriter(tmp_path, format=kind, index_format=index_format) as writer:
        readers = []
        for name in "abc":
            for record in groups(name):
                writer.write(record)
            writer.flush()
            readers.append(ShardReader(tmp_path))
            assert verify(tmp_path) == []
    assert not any(reader.files[0].exists() for reader in readers)
    for reader, names in zip(readers, ("a", "ab", "abc"), strict=True):
        assert_same(list(reader.iterate_records()), groups(names))
        assert len(reader.record_lengths()) == reader.num_records


def test_verify_finds_a_flipped_bit_in_any_file(tmp_path, kind):
    shard([*groups("abc")[:-1], simple()], tmp_path, format=kind, index_format=kind, shard_size=5)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) == 9
    rng = random.Random(0)
    for path in sorted(files):
        sound = path.read_bytes()
        for at in (0, len(sound) - 1, len(sound) - 6, *rng.sample(range(len(sound)), 12)):
            path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
            assert recognises(tmp_path)
            assert path.name in " ".join(verify(tmp_path)), at
        path.write_bytes(sound)
    assert verify(tmp_path) == []


def test_a_shard_on_its_own_vouches_for_every_byte(tmp_path, kind):
    shard(groups("a", 2), tmp_path, format=kind)
    path = tmp_path / f"shards/shard_000000.{kind}"
    sound = path.read_bytes()
    for at in range(0, len(sound), 3):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        assert verify(path), at
    for size in (0, 5, sound.index(b"\n") + 1, len(sound) - 1):
        path.write_bytes(sound[:size])
        assert verify(path), size


def test_a_missing_or_swapped_shard_is_named(tmp_path, kind):
    shard(groups("ab"), tmp_path, format=kind, shard_size=4)
    first, second = ShardReader(tmp_path).files
    second.replace(first)
    with pytest.raises(DamagedData, match=f"index .* disagrees with {first}"):
        ShardReader(tmp_path).load_group("a")
    with pytest.raises(DamagedData, match=f"{second} is missing"):
        ShardReader(tmp_path).load_group("b")
    assert len(verify(tmp_path)) == 2


@pytest.mark.parametrize("count", [3, 5])
def test_an_index_that_miscounts_is_named_even_with_valid_checksums(tmp_path, kind, count):
    shard(groups("a"), tmp_path, format=kind)
    listed = manifest(tmp_path)
    path, rows = tmp_path / listed["group_index_path"], index(tmp_path, "group")
    written, (place,) = write_index(path, "group", [pack_rows([rows[0] | {"num_records": count}])])
    with pytest.raises(DamagedData, match=f"{path} is damaged"):
        ShardReader(tmp_path).load_group("a")

    shards = [listed.pop("shards")[0] | {"group_index_block": place}]
    head = listed | {"group_index_checksum": written.checksum}
    (tmp_path / "manifest.json").write_bytes(b"".join(manifests.pack(head, shards)))
    with pytest.raises(DamagedData, match=f"the index {path} disagrees"):
        ShardReader(tmp_path).load_group("a")
    assert "disagrees" in verify(tmp_path)[0]


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"schema_version": 3}, NewerFormat, "schema_version, has format version 3"),
        ({"group_index_path": "/data/other"}, DamagedData, "'/data/other', which leaves"),
        ({"shards": [{"path": "shards/../../x"}]}, DamagedData, "x', which leaves its folder"),
        ({"shards": 3}, DamagedData, "is not a manifest"),
        ({"num_groups": 3}, DamagedData, "does not match its checksum"),
    ],
)
def test_a_bad_manifest_is_refused_by_name(tmp_path, change, error, cause):
    shard(groups("a"), tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest(tmp_path) | change))
    with pytest.raises(error, match=f"manifest.json.*{cause}"):
        ShardReader(tmp_path)
    assert cause in verify(tmp_path)[0]
