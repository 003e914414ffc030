"""The files as other tools see them, by the recipes in the docs."""

import csv
import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import collector
from collector.formats.arrow.parts import TableParts
from collector.formats.arrow.table import to_batch
from collector.formats.folder.listing import temporary_name
from collector.formats.rows import FileRow
from collector.trajectory import Trajectory, split
from tests.support.folders import KINDS, annotate, committed_files, write
from tests.support.trajectories import (
    AWKWARD_NAMES,
    assert_same,
    every_kind,
    ragged,
    simple,
)

PAGE = Path(__file__).parents[2] / "docs" / "formats.md"
OURS, PYARROW, POLARS, DUCKDB, UNIFIED, CSV = re.findall(
    r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL
)


def run(recipe):
    exec(recipe, names := {})
    return names


def assert_recipes_read(sent):
    """`sent` is in data/arrow and data/csv, under the working directory."""
    returns = pytest.approx({t.id: t.steps["reward"].sum(dtype=float) for t in sent}, rel=1e-5)
    obs = np.concatenate([t.steps["obs"] for t in sent])
    assert_same(run(PYARROW)["obs"], sent[0].steps["obs"])
    polars = run(POLARS)
    assert dict(polars["returns"].iter_rows()) == returns
    assert_same(np.array(polars["steps"]["obs"].to_list(), np.float32), obs)
    assert dict(run(DUCKDB)["returns"]) == returns
    finals = run(UNIFIED)["table"]["final.obs"].to_pylist()
    assert finals == [t.final["obs"].tolist() for t in sent]
    assert_same(run(CSV)["steps"]["obs[0]"].to_numpy().astype(np.float32), obs[:, 0])


def test_the_recipes_read_a_folder_that_is_being_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sent = [simple(n, steps=3 + n) for n in range(4)]
    for kind in KINDS:
        folder = write(write(tmp_path / "data" / kind, sent[:2], kind), sent[2:], kind)
        annotate(folder, {sent[0].id: {"reward": 100}}, kind)
        (folder / temporary_name(3, 1)).write_bytes(b"half a file")
    assert_recipes_read(sent)
    run(OURS)
    assert len(capsys.readouterr().out.splitlines()) == 4
    alone = ["import sys; sys.modules['collector'] = None", PYARROW, POLARS, DUCKDB, UNIFIED, CSV]
    subprocess.run([sys.executable, "-c", "\n".join(alone)], check=True)


def test_unified_schemas_show_the_fields_of_every_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = simple(steps=20)
    parts = list(split(whole, 256))
    parts[0].steps["bonus"], parts[1].steps["bonus"] = ragged([None] * 10), np.ones((10, 2))
    write("data/arrow", parts)
    table = run(UNIFIED)["table"]
    assert table["final.obs"].to_pylist() == [None, whole.final["obs"].tolist()]
    assert table["bonus"].to_pylist() == [[None] * 10, [[1, 1]] * 10]


@pytest.mark.parametrize("compression", ["none", "zstd", "lz4"])
def test_every_tool_reads_every_kind_of_column(tmp_path, compression):
    given = every_kind()
    names = [*AWKWARD_NAMES, "id", "a", "A", "__filename", "^a$", "*"]
    given.steps |= {name: np.arange(3) for name in names if name != "a.b"}
    write(tmp_path, [given], compression=compression)
    parts = ds.dataset(tmp_path, format="arrow")
    result = duckdb.from_arrow(parts)
    for row in (
        parts.to_table().to_pylist()[0],
        pl.scan_ipc(tmp_path / "*.arrow").collect().row(0, named=True),
        dict(zip(result.columns, result.fetchall()[0], strict=True)),
    ):
        assert list(row) == parts.schema.names
        assert (row["id"], row["steps.id"], row["A~2"]) == ("every-kind", [0, 1, 2], [0, 1, 2])
        assert row["tokens"] == [[0, 1], [], [0, 1, 2]]
        assert row["bonus"] == [None, 0.1, None]
        assert row["half"] == [0.5, 0, 3]
        assert row["say"] == list(given.steps["say"])
        assert row["wave"][0] == {"real": 1, "imag": 2}


def test_a_table_of_trajectories_survives_parquet_and_slicing():
    given = [every_kind("a"), every_kind("b"), replace(every_kind("c"), metadata={})]
    given[1].steps["obs"]["image"] = given[1].steps["obs"]["image"].transpose(0, 3, 1, 2)
    made = list(map(FileRow.of, given))
    assert made[0].file_schema == made[1].file_schema == made[2].file_schema
    assert made[0].file_schema != FileRow.of(simple()).file_schema
    pq.write_table(pa.table(to_batch(made)), file := io.BytesIO(), row_group_size=2)
    for start in range(3):
        rows = TableParts(pq.read_table(file).slice(start))
        for got, want in zip(rows, given[start:], strict=True):
            assert_same(got, want)


def csv_rows(folder, trajectory):
    (path,) = committed_files(write(folder, [trajectory], "csv"))
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, strict=True))


def test_csv_has_a_plain_row_for_each_step(tmp_path):
    steps = {
        "obs": np.array([[0.1, 1], [np.nan, -0.0]], np.float32),
        "done": np.array([False, True]),
        "logp": ragged([np.array([-np.inf, 2]), None]),
    }
    given = Trajectory(id="e", actor_id="a", steps=steps, final={"obs": steps["obs"][0]})
    rows = csv_rows(tmp_path, given)
    assert [list(row.values())[:9] for row in rows] == [
        ["e", "a", "0", "0.1", "1.0", "false", "[-Infinity,2.0]", "", ""],
        ["e", "a", "1", "nan", "-0.0", "true", "", "0.1", "1.0"],
    ]
    assert list(rows[0])[2:8] == ["step", "obs[0]", "obs[1]", "done", "logp", "final.obs[0]"]
    assert json.loads(rows[0]["logp"]) == [-np.inf, 2]


def test_csv_text_opens_as_text(tmp_path):
    formulas = ["=1+1", "+1", "-x", "@a", "\t=1", "\r=1", " =1", "＝1", "#N/A", "'quoted"]
    converted = [
        "007",
        "1e5",
        "1/2",
        "12:30 pm",
        "$5",
        "50%",
        "Mar-1",
        "1 apr",
        "2026-01-02",
        "TRUE",
        "NA",
    ]
    risky, plain = [*formulas, *converted, ""], ["a-1", "3fa9", "a;=1", 'say "hi",\n', "<think>"]
    steps = {"say": ragged(risky + plain), "=A1": np.zeros(len(risky + plain))}
    given = Trajectory(id="007", actor_id="=cmd()", task_id="-1", steps=steps)
    rows = csv_rows(tmp_path, given)
    assert [row["say"] for row in rows] == ["'" + text for text in risky] + plain
    assert [rows[0][name] for name in ("id", "actor_id", "task_id")] == ["'007", "'=cmd()", "'-1"]
    assert all(name[0].isalpha() for name in rows[0])
    assert_same(next(collector.read(tmp_path)), given)


def test_cartpole_goes_through_a_collector_bit_for_bit(
    tmp_path, monkeypatch, serve, cartpole_episodes
):
    monkeypatch.chdir(tmp_path)
    server = serve(*(f"{kind}:{tmp_path}/data/{kind}" for kind in KINDS))
    with collector.Client(server.url, actor_id="expert") as client:
        sent = [
            Trajectory(
                id=client.publish(steps, final=final), actor_id="expert", steps=steps, final=final
            )
            for steps, final in cartpole_episodes
        ]
    assert server.stop() == 0
    assert (len(sent), sum(map(len, sent))) == (57, 26_964)
    for kind in KINDS:
        for got, want in zip(collector.read(f"data/{kind}"), sent, strict=True):
            assert_same(got, want)
    assert_recipes_read(sent)
