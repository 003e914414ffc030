"""`collector export parquet`, as pyarrow, pandas, DuckDB and Hugging Face `datasets` load it."""

import json
import os
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import collector
from collector import Dataset, Ragged, Trajectory
from collector.client.lossy import encode_images, encoder_for
from collector.dataset import windows
from collector.limits import KIB, MIB
from collector.stages.parquet import columns, export, rows
from collector.stages.parquet.export import export_parquet
from collector.trajectory import flatten, split
from collector.trajectory.json_values import pack_json, unpack_json
from collector.trajectory.mixed import has_values
from tests.support.commands import call, output, refusal
from tests.support.folders import KINDS, annotate, committed_files, cut, flip_bit, write
from tests.support.trajectories import every_kind, ragged, simple, trajectories

CHAT = [{"role": "user", "content": "é?"}, {"role": "assistant", "content": "Yes."}]


def episode(id, final=None, **steps):
    return Trajectory(id=id, actor_id="a", steps=steps, final=final or {})


def json_column(values):
    return Ragged.of_strings("json", [pack_json((), value) for value in values])


def exported(tmp_path, episodes, *args):
    output("export", "parquet", write(tmp_path / "in", episodes), "--out", tmp_path / "out", *args)
    return pq.read_table(tmp_path / "out")


@pytest.fixture
def tiny_files(monkeypatch):
    monkeypatch.setattr(rows, "_GROUP_BYTES", 1)
    monkeypatch.setattr(export, "_FILE_BYTES", 1)


@pytest.fixture
def load_dataset(tmp_path, monkeypatch):
    """Offline, or it would report each use to the Hub."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    return lambda path: datasets.load_dataset(str(path), split="train")


@pytest.mark.usefixtures("tiny_files")
def test_three_tools_load_episodes_that_differ(tmp_path, load_dataset):
    stored = [
        simple(0, steps=2),
        episode("chat", {"extra": 1.5}, action=ragged(["go"]), messages=json_column([CHAT])),
        episode("wide", obs=np.ones((1, 2, 2)), Reward=np.array([3]), id_=np.array([1])),
        episode("none"),
        every_kind(),
    ]
    annotate(write(tmp_path / "in", stored), {"chat": {"reward": 1, "by": {"name": "judge"}}})
    annotate(tmp_path / "in", {"wide": {"reward": 0.5, "": ["odd", 1]}})
    result = call("export", "parquet", tmp_path / "in", "--out", out := tmp_path / "out", "--json")
    assert json.loads(result.stdout) | {"bytes": 0} == {
        "episodes": 5, "steps": 7, "files": 5, "bytes": 0, "mixed": ["action"],
    }  # fmt: skip
    assert "disagree on the type of action" in result.stderr
    assert len({pq.read_schema(path) for path in out.iterdir()}) == 1

    table = pq.read_table(out)
    want = table.to_pydict()
    assert want["step"] == [0, 1, 0, 0, None, 0, 1, 2]
    assert want["last"] == [False, True, True, True, True, False, False, True]
    assert want["obs"][:4] == [*simple(0, steps=2).steps["obs"].tolist(), None, [1] * 4]
    assert want["obs:shape"][:4] == [[3], [3], None, [2, 2]]
    assert (want["action"][2], json.loads(want["messages"][2])) == ('"go"', CHAT)
    assert want["final.extra"] == [None, None, 1.5, *[None] * 5]
    assert want["annotations.reward"][2:4] == want["episode_reward"][2:4] == [1, 0.5]
    assert (want["annotations.by.name"][2], want["Reward~2"][3]) == ("judge", 3)
    assert want["obs.image"][5] == bytes(range(12))
    assert json.loads(want["metadata"][7])["seed"] == 3

    loaded = [
        load_dataset(out).to_dict(),
        pa.table(duckdb.sql(f"SELECT * FROM '{out}/*.parquet'")).to_pydict(),
        pa.table(pd.read_parquet(out, dtype_backend="pyarrow")).to_pydict(),
    ]
    assert [repr(each) for each in loaded] == [repr(want)] * 3  # as text, since NaN is among them
    frame = pd.read_parquet(out)
    assert (frame.shape, frame["obs"][3].tolist()) == (table.shape, [1] * 4)


@pytest.mark.usefixtures("load_dataset")
def test_the_example_in_the_docs_runs(tmp_path, monkeypatch):
    exported(tmp_path, [simple(0), simple(1, steps=7)])
    monkeypatch.chdir(tmp_path)
    Path("out").rename("table")
    page = (Path(__file__).parents[2] / "docs" / "parquet.md").read_text()
    exec(page.partition("```python")[2].partition("```")[0], names := {})
    assert len(names["steps"]) == len(names["frame"]) == 12
    assert [(id, length) for id, length, _ in names["best"]] == [("actor-1", 7), ("actor-0", 5)]


def numbers(dtype, *values):
    return np.array(values, dtype)


@pytest.mark.parametrize(
    ("first", "second", "type_", "values"),
    [
        (numbers("i1", -1), numbers("u1", 200), "int16", [-1, 200]),
        (numbers("i8", 3), numbers("f4", 0.5), "double", [3, 0.5]),
        (numbers("?", True), numbers("i4", 7), "int32", [1, 7]),
        (numbers("f2", 0.5), numbers("f2", 2), "float", [0.5, 2]),
        (numbers("i8", 1), numbers("u8", 2**63), "uint64", [1, 2**63]),
        (numbers("i8", -1), numbers("u8", 2**63), "large_string", ["-1", str(2**63)]),
        (numbers("i8", 0, 2**53 + 3, 2**60), numbers("f8", 0.5), "large_string", None),
        (numbers("f8", 1), numbers("f8", [2]), "double", [1, 2]),
        (numbers("i8", 1), numbers("i8", [2, 3]), "int64", [[1], [2, 3]]),
        (json_column([[]]), numbers("i4", [2, 3]), "int32", [[], [2, 3]]),
        (numbers("f8", []), numbers("i4", [2, 3]), "int32", [[], [2, 3]]),
        (json_column([[]]), json_column([[]]), "large_string", ["[]", "[]"]),
        (ragged(["a"]), ragged([b"\0"]), "large_string", ['"a"', '{"$bytes":"AA=="}']),
        ({"y": numbers("i8", 1)}, json_column([[{}]]), "large_string", ['{"y":1}', "[{}]"]),
    ],
)
def test_a_column_holds_the_values_of_both_types(tmp_path, first, second, type_, values):
    column = exported(tmp_path, [episode("a", x=first), episode("b", x=second)])["x"]
    assert str(getattr(column.type, "value_type", column.type)) == type_
    assert column.to_pylist() == (values or [*map(str, first), "0.5"])


def cell(row, name, form, like):
    """A cell as the value that it stands for."""
    value = row[name]
    if value is None or form in ("text", "bytes"):
        return value
    if form == "json":
        return unpack_json(value.encode())
    if form == "image":
        return np.frombuffer(value, np.uint8).reshape(row[f"{name}:shape"])
    items = value if form == "list" else [value]
    items = [complex(x["real"], x["imag"]) if isinstance(x, dict) else x for x in items]
    return np.array(items, object).reshape(row.get(f"{name}:shape") or np.shape(like))


@settings(max_examples=25, deadline=None, phases=[Phase.generate], derandomize=True)
@given(st.lists(trajectories(), min_size=1, max_size=3, unique_by=lambda each: each.id))
def test_every_value_of_any_episodes_comes_back(tmp_path_factory, stored):
    table = exported(tmp_path := tmp_path_factory.mktemp("any"), stored)
    assert duckdb.sql(f"SELECT * FROM '{tmp_path}/out/*.parquet'").columns == table.column_names
    described = json.loads(table.schema.metadata[b"collector.export"])["columns"]
    by_path = {tuple(each["path"]): (name, each["form"]) for name, each in described.items()}
    found = {(row["id"], row["step"]): row for row in table.to_pylist()}
    assert len(found) == len(table) == sum(max(1, len(each)) for each in stored)
    for each in stored:
        for path, column in flatten({"steps": each.steps}).items():
            is_nested_in_json = any(
                by_path.get(path[:depth], ("", ""))[1] == "json" for depth in range(len(path))
            )
            for step, want in enumerate(column if has_values(column) else ()):
                if is_nested_in_json:
                    continue
                got = cell(found[each.id, step], *by_path[path], want)
                plain = [x.tolist() if hasattr(x, "tolist") else x for x in (got, want)]
                np.testing.assert_equal(*plain)


@pytest.mark.parametrize("kind", [*KINDS, "shards", "parts"])
def test_the_rows_are_the_same_however_episodes_are_stored(tmp_path, monkeypatch, kind):
    stored = [simple(0, steps=50, policy_version=3), replace(every_kind(), group_size=1), simple(1)]
    want = exported(tmp_path, stored)
    source = write(
        tmp_path / "cut", [p for e in stored for p in split(e, 200)], KINDS[kind == "csv"]
    )
    if kind == "shards":
        collector.shard(source, source := tmp_path / "shards")
    if kind == "parts":
        monkeypatch.setattr(windows, "_WHOLE_BYTES", 0)
        monkeypatch.setattr(rows, "_PIECE_BYTES", 100)
    output("export", "parquet", source, "--out", tmp_path / "again", "--sort", "id")
    got, want = pq.read_table(tmp_path / "again"), want.sort_by("id").drop_columns("episode_reward")
    assert repr(got.select(want.column_names).to_pydict()) == repr(want.to_pydict())


def test_steps_keep_their_numbers_across_a_gap(tmp_path):
    table = exported(tmp_path, [cut(0, 2), cut(5, 7, part=2, last=True)]).to_pydict()
    assert table["step"] == table["t"] == [0, 1, 5, 6]
    assert (table["interrupted"], table["final.t"]) == ([True] * 4, [None, None, None, 7])


def test_episodes_and_fields_can_be_chosen(tmp_path):
    stored = [simple(number, steps=number) for number in range(1, 5)]
    args = "--sort", "length", "--limit", 2, "--exclude", "final", "--exclude", "metadata"
    table = exported(tmp_path, stored, *args, "--exclude", "obs")
    assert table["id"].to_pylist() == ["actor-4"] * 4 + ["actor-3"] * 3
    assert table.column_names[:6] == ["id", "step", "last", "action", "reward", "actor_id"]
    assert "metadata" not in table.column_names


def test_lossy_images_are_decoded_a_few_at_a_time(tmp_path, monkeypatch):
    pixels = np.arange(400, dtype=np.uint8)[:, None, None, None] + np.zeros((64, 64, 3), np.uint8)
    images = encode_images(encoder_for("front", "h264"), pixels)
    source = write(tmp_path / "in", [episode("a", front=images), episode("b", front=pixels[:1])])
    assert peak_of_export(source, tmp_path / "out", monkeypatch) < pixels.nbytes / 2
    table = pq.read_table(tmp_path / "out").to_pydict()
    assert table["front"] == [image.tobytes() for image in (*images, pixels[0])]
    assert table["front:shape"] == [[64, 64, 3]] * 401


def peak_of_export(source, out, monkeypatch):
    monkeypatch.setattr(windows, "_WHOLE_BYTES", MIB)
    monkeypatch.setattr(rows, "_GROUP_BYTES", 512 * KIB)
    monkeypatch.setattr(rows, "_PIECE_BYTES", 128 * KIB)
    data = Dataset(source)
    tracemalloc.start()
    try:
        export_parquet(data, out)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_follow_the_size_of_an_episode(tmp_path, monkeypatch):
    huge = episode("huge", image=np.zeros((1024, 256, 256), np.uint8))
    source = write(tmp_path / "in", split(huge, MIB))
    assert peak_of_export(source, tmp_path / "out", monkeypatch) < huge.steps["image"].nbytes / 4
    assert pq.read_table(tmp_path / "out", columns=["step"])["step"].to_pylist() == [*range(1024)]


def test_bad_arguments_get_one_line_and_leave_nothing(tmp_path, monkeypatch):
    source, out = write(tmp_path / "in", [simple()]), tmp_path / "out"
    command = "export", "parquet", source, "--out"
    assert "no episodes to export" in refusal(*command, out, "--task", "nope")
    assert "'ob' is no field. There are obs, action" in refusal(*command, out, "--exclude", "ob")
    assert f"{source} already exists" in refusal(*command, source)
    assert "local path" in refusal(*command, "s3://bucket/out")
    monkeypatch.setattr(columns, "MAX_COLUMNS", 3)
    assert "over 3 different fields, such as 'final.obs'" in refusal(*command, out)
    assert os.listdir(tmp_path) == ["in"]
    out.mkdir()
    monkeypatch.chdir(out)
    assert "give --out one inside it" in refusal(*command, ".")


@pytest.mark.usefixtures("tiny_files")
@pytest.mark.parametrize("fault", ["deleted", "damaged"])
def test_a_file_that_fails_midway_is_named_and_nothing_is_left(tmp_path, fault):
    for number in range(4):
        write(tmp_path / "in", [simple(number)])
    data, file = Dataset(tmp_path / "in"), committed_files(tmp_path / "in")[-1]

    def spoil(done, total):
        if done == total - 5:
            assert list((tmp_path / ".out.building").glob("steps-*"))
            place = file.read_bytes().index(simple(3).steps["obs"].tobytes())
            file.unlink() if fault == "deleted" else flip_bit(file, place)

    with pytest.raises(collector.CollectorError, match=str(file)):
        export_parquet(data, tmp_path / "out", progress=spoil)
    assert os.listdir(tmp_path) == ["in"]


STOPS_MIDWAY = """
import os, pathlib, signal, sys, collector
from collector.stages.parquet import export, rows
rows._GROUP_BYTES = export._FILE_BYTES = 1
stop = lambda done, total: done == total and os.kill(os.getpid(), signal.SIGSTOP)
export.export_parquet(collector.Dataset(sys.argv[1]), pathlib.Path(sys.argv[2]), progress=stop)
"""


def test_a_killed_export_leaves_no_parquet_file_and_the_next_one_clears_up(tmp_path):
    source, out = write(tmp_path / "in", map(simple, range(4))), tmp_path / "out"
    with subprocess.Popen([sys.executable, "-c", STOPS_MIDWAY, source, out]) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            assert "another export" in refusal("export", "parquet", source, "--out", out, status=1)
        finally:
            process.send_signal(signal.SIGKILL)
    assert len(list(tmp_path.rglob("steps-*"))) == 3
    assert (out.exists(), list(tmp_path.rglob("*.parquet"))) == (False, [])
    output("export", "parquet", source, "--out", out)
    assert os.listdir(out) == ["steps-00000-of-00001.parquet"]
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]
