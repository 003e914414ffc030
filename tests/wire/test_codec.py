import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector.errors import BadMessage
from collector.trajectory import Trajectory, join, split
from collector.wire.codec import decode, encode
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
