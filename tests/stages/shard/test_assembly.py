"""Which records end up in which group and shard."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collector import InvalidValue, ShardReader, ShardWriter, UsageError, shard
from collector.stages.shard.check import verify
from collector.trajectory import split
from tests.support.groups import (
    aside,
    contents,
    groups,
    ids_by_group,
    index,
    manifest,
    member,
    shuffled,
)
from tests.support.trajectories import assert_same, simple


@st.composite
def arrivals(draw):
    """Groups that are short, whole or overfull, shuffled, with some trajectories sent twice."""
    counts = draw(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6)), max_size=8))
    sent = [(f"g{g}", n, size) for g, (size, count) in enumerate(counts) for n in range(count)]
    repeats = draw(st.lists(st.sampled_from(sent), max_size=3)) if sent else []
    return draw(st.permutations(sent + repeats))


@settings(max_examples=40)
@given(arrivals(), st.integers(1, 7), st.integers(0, 30), st.sampled_from(["parquet", "jsonl"]))
def test_groups_are_whole_and_packed_in_the_order_that_they_complete(
    tmp_path_factory, sent, shard_size, cut, kind
):
    out = tmp_path_factory.mktemp("out")
    filling, complete, expected = {}, [], []
    for run in (sent[:cut], sent):  # the second run sees the source grown
        shard([member(*one) for one in run], out, shard_size=shard_size, format=kind)
        room = 0
        for name, number, size in run:
            ids = filling.setdefault(name, [])
            if f"{name}/{number}" in ids:
                continue
            ids.append(f"{name}/{number}")
            if len(ids) == size:
                complete.append(list(ids))
                if size > room:
                    expected.append([])
                    room = shard_size
                expected[-1].append(name)
                room -= size

    assert [entry["group_ids"] for entry in manifest(out)["shards"]] == expected
    assert [[t.id for t in group] for group in ShardReader(out).iterate_groups()] == complete
    everything = {name for ids in filling.values() for name in ids}
    assert aside(out) == sorted(everything.difference(*complete))
    assert manifest(out)["num_records"] == sum(map(len, complete))
    assert verify(out) == []


def test_what_cannot_join_is_set_aside_and_reported(tmp_path):
    records = [*groups("ab", 2), member("a", 2, 2), member("c", 0, 3), member("c", 1, 2)]
    report = shard(records, tmp_path)

    assert contents(tmp_path) == ids_by_group(groups("ab", 2))
    assert report["records_set_aside"] == {"short": 1, "surplus": 1, "conflict": 1, "late": 0}
    rows = map(json.loads, (tmp_path / "side/report.jsonl").read_text().splitlines())
    assert [(row["reason"], row["record_ids"], row["paths"]) for row in rows] == [
        ("conflict", ["c/1"], ["side/conflict_000000.parquet"]),
        ("short", ["c/0"], ["side/short_000000.parquet"]),
        ("surplus", ["a/2"], ["side/surplus_000000.parquet"]),
    ]


def test_a_short_group_is_promoted_when_its_members_turn_up(tmp_path):
    records = groups("ab")
    assert shard(records[:3] + records[4:6], tmp_path)["short_groups"] == 2
    assert shard(records[3:4], tmp_path)["added_records"] == 4
    assert aside(tmp_path) == ["b/0", "b/1"]
    shard(records, tmp_path)
    assert contents(tmp_path) == ids_by_group(records)
    assert not (tmp_path / "side").exists()


def test_keep_short_admits_and_marks_even_an_earlier_runs_short_groups(tmp_path):
    records = groups("abc")
    shard(records[:7], tmp_path)
    assert shard(records[8:9], tmp_path, keep_short=True)["short_groups_kept"] == 2
    marks = {row["group_id"]: row["short"] for row in index(tmp_path, "group")}
    assert marks == {"a": False, "b": True, "c": True}
    assert shard(records[7:8], tmp_path)["records_set_aside"]["late"] == 1
    assert len(ShardReader(tmp_path).load_group("b")) == 3


def test_no_group_is_a_group_of_one_and_no_size_closes_at_the_end(tmp_path):
    alone = simple(1, group_size=8)
    shard([member("g", 0, None), alone, member("g", 1, None)], tmp_path)
    reader = ShardReader(tmp_path)
    assert reader.group_ids == [alone.id, "g"]
    assert_same(reader.load_group(alone.id)[0], alone)
    assert [row["short"] for row in index(tmp_path, "group")] == [False, False]


def test_an_id_that_is_also_a_groups_name_never_joins_that_group(tmp_path):
    alone = simple(1)
    shard([member(alone.id, 0, 2), alone, member(alone.id, 1, 2)], tmp_path)
    assert aside(tmp_path) == [alone.id]
    assert manifest(tmp_path)["num_records"] == 2


def test_the_byte_limit_starts_a_shard_and_an_oversized_group_has_its_own(tmp_path):
    steps = [100, 100, 100, 2000, 100]  # of 24 bytes each
    shard([simple(n, count) for n, count in enumerate(steps)], tmp_path, shard_bytes=6000)
    assert [entry["record_count"] for entry in manifest(tmp_path)["shards"]] == [2, 1, 1, 1]


def test_parts_are_joined_and_an_unfinished_episode_waits_for_the_next_run(tmp_path):
    whole = simple(steps=40)
    parts = shuffled(list(split(whole, 200)))
    last = next(part for part in parts if part.last)
    parts.remove(last)
    assert shard(parts, tmp_path)["unfinished_episodes"] == 1
    shard([last], tmp_path)
    assert_same(ShardReader(tmp_path).record_at(0), whole)


def test_an_episode_too_large_for_one_row_of_the_state_is_one_record(tmp_path, monkeypatch):
    monkeypatch.setattr("collector.stages.state._ROW_BYTES", 200)
    shard([simple(1, 40), simple(2, 40)], tmp_path)
    assert_same(ShardReader(tmp_path).record_at(1), simple(2, 40))


def test_the_writer_refuses_a_closed_group_and_stays_usable(tmp_path):
    with ShardWriter(tmp_path) as writer:
        for record in [member("a", 0, None), *groups("b")[:3], *groups("c")]:
            writer.write(record)
        for late in (member("a", 1, None), member("b", 3)):
            with pytest.raises(UsageError, match=f"group '{late.group_id}' is closed"):
                writer.write(late)
        with pytest.raises(UsageError, match="'c/0' is already"):
            writer.write(member("c", 0))
        with pytest.raises(InvalidValue, match=r"'d/0'.*group_size"):
            writer.write(member("d", 0, 0))
        writer.write(member("d", 0, 1))
    assert list(contents(tmp_path)) == ["a", "c", "d"]
    assert writer.report["short_groups"] == 1
    with pytest.raises(UsageError, match="is closed"):
        writer.write(member("e", 0))


def test_a_writer_left_by_an_exception_keeps_what_it_flushed(tmp_path):
    writer = ShardWriter(tmp_path, shard_size=8)
    for record in groups("abcde"):
        writer.write(record)
        if record.id == "a/3":
            writer.flush()
    with pytest.raises(KeyError), writer:
        raise KeyError
    assert list(contents(tmp_path)) == ["a"]
    shard([], tmp_path)
    assert [path.name for path in (tmp_path / "shards").iterdir()] == ["shard_000000.parquet"]
    assert list(contents(tmp_path)) == ["a"]
    assert verify(tmp_path) == []
