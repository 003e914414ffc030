from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector.errors import BadMessage, InvalidValue
from collector.limits import MAX_FIELDS, MAX_STEPS
from collector.trajectory import Ragged, Trajectory, join, split
from collector.wire.codec import checked_copy, decode, encode
from collector.wire.compression import inflate, shrink
from collector.wire.record import parse
from tests.support.trajectories import assert_same, every_kind, trajectories


def round_trip(trajectory):
    return decode(parse(encode(trajectory)))


def test_every_kind_of_value_comes_back():
    assert_same(round_trip(every_kind()), every_kind())


@given(trajectories())
def test_any_trajectory_comes_back(trajectory):
    assert_same(round_trip(trajectory), trajectory)


@given(trajectories(), st.integers(1, 64))
def test_parts_join_into_the_episode_they_were_cut_from(trajectory, part_bytes):
    assert_same(join([round_trip(part) for part in split(trajectory, part_bytes)]), trajectory)


def test_only_what_compresses_is_compressed():
    noise = np.random.default_rng(0).integers(0, 256, (4, 100_000), np.uint8)
    steps = {"noise": noise, "flat": np.ones((100_000, 4), np.uint8).T}
    trajectory = Trajectory(id="i", actor_id="a", steps=steps)
    record = parse(encode(trajectory))
    stored = [entry[0] for entry in record.header["buffers"]]
    assert stored[0] == 400_000
    assert stored[1] < 1000
    back = decode(record)
    assert_same(back, trajectory)
    assert all(array.flags.writeable and array.flags.aligned for array in back.steps.values())


@pytest.mark.parametrize("size", [99_999, 100_001])
def test_a_buffer_must_inflate_to_exactly_its_declared_size(size):
    with pytest.raises(BadMessage, match=f"inflate to its {size} bytes"):
        inflate(shrink(bytes(100_000)), size)


@given(trajectories())
def test_a_checked_copy_is_what_the_wire_would_give(trajectory):
    copy, size = checked_copy(trajectory)
    assert_same(copy, round_trip(trajectory))
    assert size == len(encode(trajectory, compress=False))


@pytest.mark.parametrize("size", [3, 1 << 20])
def test_a_checked_copy_shares_no_memory(size):
    steps, final = {"x": np.ones((2, size))}, {"x": np.ones(size)}
    given = Trajectory(id=np.str_("i"), actor_id="a", steps=steps, final=final, metadata={"n": [1]})
    copy, _ = checked_copy(given)
    steps["x"][:], final["x"][:], given.metadata["n"][0] = 0, 0, 0
    assert (copy.steps["x"].all(), copy.final["x"].all(), copy.metadata) == (True, True, {"n": [1]})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"actor_id": ""}, "invalid actor_id"),
        ({"task_id": "\ud800"}, "cannot hold"),
        ({"group_size": 0}, "invalid group_size"),
        ({"length": 4}, "does not fit a part of 4 steps"),
        ({"steps": {}, "length": MAX_STEPS + 1}, "steps; the limit is"),
        ({"steps": {str(n): {} for n in range(MAX_FIELDS + 1)}}, "fields; the limit is"),
        ({"steps": {"": np.ones(3)}}, "invalid field"),
        ({"steps": {"x": Ragged.of_strings("text", [b"\xff"] * 3)}}, "not valid UTF-8"),
        ({"metadata": {"x": object()}}, "not JSON-like"),
    ],
)
def test_a_checked_copy_is_refused_where_the_wire_would_refuse(change, cause):
    with pytest.raises(InvalidValue, match=cause):
        checked_copy(replace(every_kind(), **change))
