"""What goes into a folder comes out, in both formats."""

import tempfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collector
from collector.formats.folder.writer import FolderWriter
from collector.trajectory import Ragged, Trajectory, flatten
from collector.trajectory.dtypes import BY_NAME
from tests.support.folders import KINDS, committed_files, parse_file, write
from tests.support.trajectories import (
    AWKWARD_NAMES,
    assert_same,
    every_kind,
    ragged,
    simple,
    trajectories,
)

pytestmark = pytest.mark.parametrize("kind", KINDS)


def assert_round_trip(folder, kind, given):
    write(folder, given, kind)
    for got, want in zip(collector.read(folder), given, strict=True):
        assert_same(got, want)
        assert got.created_ns == want.created_ns
        forms = [[(p, type(v)) for p, v in flatten(t.steps).items()] for t in (got, want)]
        assert forms[0] == forms[1]


def test_every_kind_of_value_comes_back(tmp_path, kind):
    given = [simple(0), every_kind("a"), simple(1, steps=0), every_kind("b"), simple(2, steps=9)]
    assert_round_trip(tmp_path, kind, given)


@settings(max_examples=120)
@given(st.lists(trajectories(), min_size=1, max_size=2))
def test_any_trajectories_come_back(kind, drawn):
    twice = [replace(t, id=f"{t.id}{n}") for n, t in enumerate(drawn * 2)]
    with tempfile.TemporaryDirectory() as folder:
        assert_round_trip(folder, kind, twice)


@pytest.mark.parametrize("name", [name for name in BY_NAME if name != "bool"])
def test_bit_patterns_of_every_dtype_survive(tmp_path, kind, name):
    dtype = BY_NAME[name]
    if dtype.itemsize <= 2:  # all of them
        values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    else:
        values = np.frombuffer(np.random.default_rng(0).bytes(1 << 17), dtype)
    wide = values.reshape(-1, min(len(values), 1024))
    given = [
        Trajectory(id="scalars", actor_id="a", steps={"x": values}),
        Trajectory(id="arrays", actor_id="a", steps={"x": wide}, final={"x": values[-1]}),
        Trajectory(id="ragged", actor_id="a", steps={"x": ragged([values[-1], None, values[1]])}),
    ]
    assert_round_trip(tmp_path, kind, given)


def test_any_name_is_a_field_name(tmp_path, kind):
    ours = ["id", "ID", "step", "metadata", "arrival", "ragged", "part_info", "file_info", "length"]
    alike = ["a", "A", "A~2", "a:shape", "a[0]", "steps.id", "final.a", "a%2Eb", "__filename", "0"]
    names = [*AWKWARD_NAMES, *ours, *alike, "^a$", "*"]
    steps = {name: np.full((2, 1), number) for number, name in enumerate(names)}
    nested = {"steps": {"id": np.arange(2)}, "final": {"a": np.ones(2)}, "n": {"0": np.ones(2)}}
    final = {name: np.int8(number) for number, name in enumerate(names)}
    given = Trajectory(id="x", actor_id="a", steps=steps | nested, final=final)
    assert_round_trip(tmp_path, kind, [given])


def test_lengths_and_shapes_do_not_make_a_file_each(tmp_path, kind):
    def rollout(n):
        ids = np.arange(n, dtype=np.int32)
        steps = {"ids": ids[None] if n % 2 else ragged([ids, None, ids[:1]])}
        return Trajectory(id=str(n), actor_id="a", steps=steps)

    assert_round_trip(tmp_path, kind, [rollout(n) for n in range(0, 900, 7)])
    assert len(committed_files(tmp_path)) == {"arrow": 1, "csv": 5}[kind]


def test_parts_with_no_steps_or_no_fields_come_back(tmp_path, kind):
    empty = {"wide": np.zeros((0, 700), np.uint8), "say": Ragged.of_strings("text", [])}
    given = [
        Trajectory(id="bare", actor_id="a", steps={}),
        Trajectory(id="counted", actor_id="a", steps={}, length=3),
        Trajectory(id="empty", actor_id="a", steps=empty, final={"none": None, "d": {}, "t": ()}),
    ]
    assert_round_trip(tmp_path, kind, given)


def test_arrays_are_the_readers_own(tmp_path, kind):
    given = simple()
    with FolderWriter(tmp_path, kind) as writer:
        writer.add(given)
        given.steps["obs"][:] = 0
    (got,) = collector.read(tmp_path)
    assert_same(got, simple())
    assert all(array.flags.writeable and array.flags.aligned for array in got.steps.values())


def test_a_files_bytes_are_enough_to_read_it(tmp_path, kind):
    (path,) = committed_files(write(tmp_path, [every_kind()], kind))
    (got,) = parse_file(f"renamed.{kind}", path.read_bytes())
    assert_same(got, every_kind())
