from dataclasses import replace

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector.errors import BadMessage
from collector.limits import MAX_BLOCK_PARTS, MAX_INTEGER, MAX_METADATA_BYTES, MAX_STEPS
from collector.trajectory import Trajectory, split
from collector.trajectory.ranges import runs_of
from collector.wire.codec import columns_of, decode, encode
from collector.wire.record import parse
from collector.wire.subsets import as_version_1, subset
from tests.support.blocks import HEADER, block_bytes, vector_block
from tests.support.outbox import block
from tests.support.trajectories import assert_same, every_kind, simple, trajectories


def parts_of(record):
    return [decode(record, place) for place in range(record.count)]


def assert_holds(record, parts, seqs):
    """However it is taken apart."""
    assert_same(parts_of(record), parts)
    assert list(record.seqs) == seqs
    plain = [parse(as_version_1(record, place)) for place in range(record.count)]
    assert [(each.version, each.writer, each.seq) for each in plain] == [
        (1, record.writer, seq) for seq in seqs
    ]
    assert_same(list(map(decode, plain)), parts)
    assert record.raw_bytes == sum(each.raw_bytes for each in plain)
    assert (record.steps, record.endings) == (sum(map(len, parts)), sum(p.last for p in parts))


@given(trajectories(), st.integers(1, 64), st.data())
def test_any_subset_of_a_block_holds_its_parts_unchanged(trajectory, part_bytes, data):
    pieces = list(split(replace(trajectory, final={}), part_bytes))
    parts = [replace(part, final=trajectory.final) for part in pieces * 2]
    parts = [part for part in parts if columns_of(part).can_join(columns_of(parts[0]))]
    parts[-1] = replace(parts[-1], id="other", policy_version=-1, metadata={"a": [1]})
    record = block(parts, first=7)
    assert_holds(record, parts, list(range(7, 7 + len(parts))))
    for _ in range(2):
        places = sorted(data.draw(st.sets(st.sampled_from(range(record.count)), min_size=1)))
        seqs, parts = ([each[place] for place in places] for each in (record.seqs, parts))
        record = parse(subset(record, runs_of(places)).data)
        assert_holds(record, parts, seqs)


def test_every_kind_of_value_and_compressed_pieces_beside_plain_ones():
    assert_holds(
        block([every_kind("a"), every_kind("b")]), [every_kind("a"), every_kind("b")], [1, 2]
    )
    noise = np.random.default_rng(0).random((1, 20_001))
    arrays = [np.ones((3, 20_000)), noise, np.ones((1, 5)), np.zeros((2, 30_000))]
    parts = [Trajectory(id=str(n), actor_id="a", steps={"x": x}) for n, x in enumerate(arrays)]
    record = block(parts)
    assert len(record.data) < 1.1 * noise.nbytes
    assert_holds(record, parts, [1, 2, 3, 4])
    assert_holds(subset(record, [range(1), range(2, 3)]), parts[::2], [1, 3])
    for part in parts_of(record):
        flags = part.steps["x"].flags
        assert (flags.writeable, flags.aligned) == (True, True)
        assert not np.shares_memory(part.steps["x"], np.frombuffer(record.data, np.uint8))


def test_a_vectors_parts_share_metadata_and_only_some_have_final():
    first, second, third = parts = parts_of(record := vector_block())
    assert_holds(record, parts, [4, 5, 9])
    assert first.metadata == {"env_id": "Reach", "seed": 7, "env_index": 0}
    assert third.metadata == {"env_id": "Reach", "seed": None, "env_index": 2}
    assert [part.task_id for part in parts] == ["reach", None, "reach"]
    assert [part.steps["ids"].shape for part in parts] == [(2, 1), (1, 3), (0, 5)]
    assert (second.final, second.part, second.first_step, second.last) == ({}, 3, 40, False)
    assert [part.final["obs"].tolist() for part in (first, third)] == [[-1, -2], [-3, -4]]


def test_what_parts_share_is_in_a_block_once_and_in_its_subsets():
    documents = [{"spaces": letter * 5000} for letter in "ab"]
    record = block([simple(n, metadata=documents[n % 2], task_id="t" * 1000) for n in range(100)])
    alone = len(encode(simple()))
    assert len(record.data) < 100 * alone + 12_000
    assert len(subset(record, [range(50)]).data) < 50 * alone + 12_000


def test_an_unknown_key_stays_with_its_part():
    record = parse(block_bytes(later=[1, None, "x"], shared=2.5))
    headers = [parse(as_version_1(subset(record, [range(1, 3)]), n)).header for n in range(2)]
    assert [(each.get("later"), each["shared"]) for each in headers] == [(None, 2.5), ("x", 2.5)]


def test_an_unknown_key_need_not_be_text(monkeypatch):
    monkeypatch.setitem(HEADER, b"later", 1)
    assert parse(as_version_1(parse(block_bytes()), 0)).header[b"later"] == 1


RAGGED_FINAL = msgpack.packb([["final", ["x"], "bytes", None]])
LARGE = msgpack.packb({"a": "x" * (MAX_METADATA_BYTES // 2)})
MISTAKES = {
    "has 2 values of 'length'": {"length": [2, 1]},
    "invalid 'count'": {"count": 0},
    "lacks 'seq'": {"seq": ...},
    "invalid 'id'": {"id": ["a", None, "c"]},
    "list an id for each": {"id": "a"},
    "seq do not rise: .4, 4, 9": {"seq": [4, 4, 9]},
    "seq do not rise: 9223": {"seq": MAX_INTEGER - 1},
    "invalid 'length'": {"length": [2, -1, 2]},
    "invalid 'last'": {"last": [1, 0, 1]},
    "invalid 'part'": {"part": [True, 1, 1]},
    "invalid 'group_id'": {"group_id": ["a", "", "c"]},
    "invalid 'task_id'": {"task_id": {"values": ["a"], "indexes": [0, 1, 0]}},
    "invalid 'later'": {"later": [[1], 2, 3]},
    "invalid 'actor_id'": {"actor_id": ["a", "b", "c"]},
    "invalid 'rollout'": {"rollout": bytes(16)},
    "metadata is not a map": {"own_metadata": [None, b"\x01", None]},
    "metadata is over": {"metadata": LARGE, "own_metadata": LARGE},
    "buffers of 40 bytes in a body of 32": {
        "length": [3, 1, 0],
        "buffers": [[None, 3], [None, 1], [None, 2]],
    },
    "2 buffers for a schema that needs 3": {"buffers": [[None, 2], [None, 1]]},
    r"invalid buffer \[None, \[1, 3\]\]": {"buffers": [[None, 2], [None, [1, 3]], [None, 2]]},
    r"invalid buffer \[12, 2\]": {"buffers": [[12, 2], [None, [1, 3, 5]], [None, 2]]},
    r"pieces of \[9, 3, 0\]": {"buffers": [[[9, 3, 0], 2], [None, [1, 3, 5]], [None, 2]]},
    r"pieces of \[8, 0, 0\]": {"buffers": [[[8, 0, 0], 2], [None, [1, 3, 5]], [None, 2]]},
    "final values for a part without": {"schema": RAGGED_FINAL, "buffers": [[None, 2], [None, 1]]},
    "the limit is 65536": {"count": MAX_BLOCK_PARTS + 1},
    "the limit is 16777216": {"length": [1, MAX_STEPS + 1, 1]},
    "declares more than": {"buffers": [[[1, 1, 0], 1 << 62, 4], [None, 1], [None, 2]]},
    "declares more": {"buffers": [[None, 2], [None, [1, 3, 1 << 60]], [None, 2]]},
}


@pytest.mark.parametrize("reason", MISTAKES)
def test_a_block_that_does_not_add_up_is_refused_with_the_reason(reason):
    with pytest.raises(BadMessage, match=reason):
        parse(block_bytes(**MISTAKES[reason]))


def test_a_block_may_have_as_many_parts_as_the_limit_but_not_with_every_field():
    def empty_parts(fields):
        schema = msgpack.packb([["steps", [f"f{n}"], "dense", "bool"] for n in range(fields)])
        header = dict.fromkeys(("part", "first_step", "last", "final", "task_id"), ...)
        header |= {"own_metadata": ..., "env_index": ..., "seq": 1, "length": 0, "schema": schema}
        ids = list(map(str, range(MAX_BLOCK_PARTS)))
        return block_bytes([], count=len(ids), id=ids, buffers=[[None]] * fields, **header)

    assert decode(parse(empty_parts(64)), MAX_BLOCK_PARTS - 1).id == str(MAX_BLOCK_PARTS - 1)
    with pytest.raises(BadMessage, match="over 4194304 pieces"):
        parse(empty_parts(65))
