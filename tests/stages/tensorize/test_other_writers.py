"""Parquet as Awkward, Polars and DuckDB write it, and in the layouts of pandas and Spark."""

import json
from decimal import Decimal

import awkward as ak
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collector.errors import DamagedData, UsageError
from collector.stages.source import Source
from collector.stages.tensorize import fill
from collector.stages.tensorize.build import build, layout_of
from collector.stages.tensorize.layout import TensorSettings

X, HP = [[1.5, 2.5], [], [3.5]], [[10, 20], [], [30]]
ENEMIES = ak.zip({"x": X, "hp": HP})
SPARK = "part-{:05}-8d8ecc2b-d2ec-483d-afc6-84dd069c6aaa-c000.snappy.parquet"


def unpadded(built):
    """Each feature's values that are not masked, by event."""
    data, mask = (array.reshape(len(array), -1) for array in (built.data, built.mask))
    return {
        f"{name}/{feature}": [
            row[at][real[at]].tolist() for row, real in zip(data, mask, strict=True)
        ]
        for name, features in built.layout.feature_map().items()
        for feature, at in features.items()
    }


def write(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def as_spark(folder, *parts):
    """Each part is the folder of its partition, and its columns."""
    for number, (partition, columns) in enumerate(parts):
        path = write(folder / partition / SPARK.format(0 if partition else number), columns)
        path.with_name(f".{path.name}.crc").write_bytes(b"crc\0")
    (folder / "_SUCCESS").touch()
    (folder / "._SUCCESS.crc").write_bytes(b"crc\0")
    return folder


@pytest.mark.parametrize(
    "array",
    [
        ENEMIES,
        ak.zip({"x": X, "hp": HP}, depth_limit=1),
        ak.with_name(ENEMIES, "Enemy"),
        ak.mask(ENEMIES, [True, False, True]),
        ak.pad_none(ENEMIES, 3),
        ak.pad_none(ENEMIES, 2, clip=True),
        ak.Array({"seen": ENEMIES}),
    ],
    ids=lambda array: str(array.type),
)
@pytest.mark.parametrize("extensionarray", [True, False])
def test_awkwards_records_are_an_object(tmp_path, stage, array, extensionarray):
    (folder := tmp_path / "in").mkdir()
    ak.to_parquet(array, folder / "enemies.parquet", extensionarray=extensionarray)
    ak.to_parquet(ak.Array([1, 0, 1]), folder / "L1bit.parquet")
    built = stage(folder)
    assert unpadded(built) == {"enemies/hp": HP, "enemies/x": X}
    assert built.accept.tolist() == [True, False, True]


def test_each_column_of_records_is_an_object_named_for_its_place(tmp_path, stage):
    coins = ak.zip({"pos": ak.zip({"x": X}), "name": [["a", "b"], [], ["c"]]}, depth_limit=2)
    obs = ak.Array({"enemies": ENEMIES, "coins": coins, "hp": [7, 8, 9]})
    (folder := tmp_path / "in").mkdir()
    steps = ak.Array({"obs": obs, "reward": [0, 1, 2], "won": [False, False, True]})
    ak.to_parquet(steps, folder / "steps.parquet")
    within = {
        "obs/hp": [[7], [8], [9]],
        "obs.coins/pos.x": X,
        "obs.enemies/hp": HP,
        "obs.enemies/x": X,
    }
    reward = {"steps/reward": [[0], [1], [2]]}

    with pytest.raises(
        UsageError, match=r"'obs.coins.name' holds text.*--exclude 'obs.coins.name'"
    ):
        stage(folder / "steps.parquet")
    alone = stage(folder / "steps.parquet", accept="won", exclude=["name"])
    assert (unpadded(alone), alone.accept.tolist()) == (within | reward, [False, False, True])
    beside = stage(folder, accept="won", exclude=["name"])
    assert unpadded(beside) == {f"steps.{name}": rows for name, rows in within.items()} | reward
    assert unpadded(stage(folder, objects=["steps.obs.enemies"], exclude=["hp"])) == {
        "steps.obs.enemies/x": X
    }
    assert unpadded(stage(folder / "steps.parquet", exclude=["steps", "name"])) == within
    for source in (folder, folder / "steps.parquet"):
        for column in ("obs", "steps.obs"):
            assert unpadded(stage(source, accept="won", exclude=[column])) == reward


def test_like_lays_out_the_records_of_another_file(tmp_path, stage):
    for split, enemies in (("train", ENEMIES), ("test", ENEMIES[2:])):
        ak.to_parquet(ak.Array({"enemies": enemies}), tmp_path / f"{split}.parquet")
    stage(tmp_path / "train.parquet", "a")
    built = stage(tmp_path / "test.parquet", "b", like=layout_of(tmp_path / "a"))
    assert built.data.tolist() == [[[30, 3.5], [0, 0]]]


def test_one_field_is_read_from_records_of_an_extension_type(tmp_path, stage):
    records = pa.array([{"tags": [["a"]], "x": 1.0, "y": 2.0}])
    kind = pa.opaque(records.type, "pose", "robots")
    column = pa.ExtensionArray.from_storage(kind, records)
    path = write(
        tmp_path / "t.parquet",
        {"m": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), "pose": column},
    )
    assert unpadded(stage(path, exclude=["m", "tags", "x"])) == {"pose/y": [[2]]}


NUMBER = st.none() | st.integers(-9, 9)
RECORD = st.none() | st.fixed_dictionaries({"a": NUMBER, "b": NUMBER})
ROW = st.fixed_dictionaries({"many": st.none() | st.lists(RECORD, max_size=3), "one": RECORD})


@settings(max_examples=40)
@given(st.lists(st.lists(ROW, max_size=4), min_size=1, max_size=4).filter(any), st.booleans())
def test_parts_of_records_with_nulls_equal_a_plain_loop(tmp_path_factory, parts, small_batches):
    record = pa.struct({"a": pa.int64(), "b": pa.float32()})
    schema = pa.schema({"many": pa.list_(record), "one": record})
    tables = (("", pa.Table.from_pylist(rows, schema)) for rows in parts)
    folder = as_spark(tmp_path_factory.mktemp("parts"), *tables)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fill, "BATCH_BYTES", 1 if small_batches else 1 << 20)
        built = build(Source(folder), None, TensorSettings(sizes={"many": 3}))
    want = [
        [
            [(item or {}).get(name) for name in "ab"]
            for item in [*many, *[None] * (3 - len(many)), one]
        ]
        for rows in parts
        for many, one in ((row["many"] or [], row["one"]) for row in rows)
    ]
    assert np.ma.array(built.data, mask=~built.mask).tolist() == want


@pytest.mark.parametrize(
    "index",
    [{"episode": ["a", "b"]}, {"episode": [7, 7], "step": [0, 1]}, {"index": [4, 2]}],
    ids=str,
)
def test_a_data_frames_index_is_no_feature(tmp_path, stage, index):
    described = {"index_columns": [*index, {"kind": "range", "name": None}]}
    table = pa.table({"hp": [1, None], **index}, metadata={"pandas": json.dumps(described)})
    path = write(tmp_path / "t.parquet.gzip", table)
    assert unpadded(stage(path)) == {"t/hp": [[1], []]}
    assert unpadded(stage(path, exclude=list(index))) == {"t/hp": [[1], []]}


def test_categories_and_decimals_are_numbers(tmp_path, stage):
    columns = {
        "level": pa.array([10, None]).dictionary_encode(),
        "price": [[Decimal("0.07"), None], [Decimal("-1234567.89")]],
        "id": pa.array([2**60 + 1, None], pa.decimal128(38)),
    }
    path = write(tmp_path / "t.parquet", columns)
    assert unpadded(stage(path, exclude=["id"], dtype="float64")) == {
        "t/level": [[10], []],
        "t/price": [[0.07], [-1234567.89]],
    }
    assert unpadded(stage(path, exclude=["price"], dtype="int64"))["t/id"] == [[2**60 + 1], []]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array(["a"]).dictionary_encode(), "holds text"),
        (pa.array([0], pa.timestamp("us")), "holds timestamp"),
        (pa.array([10**30], pa.decimal128(38)), "cannot be stacked"),
    ],
)
def test_what_is_no_number_is_named(tmp_path, stage, column, message):
    with pytest.raises(UsageError, match=f"t.parquet: column 'c' {message}"):
        stage(write(tmp_path / "t.parquet", {"c": column}))


@pytest.mark.parametrize(
    "name",
    [
        SPARK,
        "part.{}.parquet",
        "part-{}.parq",
        "data_{}.parquet",
        "{:08}.parquet",
        "69cd52c9dc514820ab094fd595e00dec-{}.parquet",
        "train-{:05}-of-00012.parquet",
    ],
)
def test_a_folder_of_parts_is_one_table_in_the_order_of_their_numbers(tmp_path, stage, name):
    for number in range(12):
        write(tmp_path / "in" / "coins" / name.format(number), {"x": [[number]]})
    want = {"coins/x": [[number] for number in range(12)]}
    assert unpadded(stage(tmp_path / "in" / "coins")) == unpadded(stage(tmp_path / "in")) == want


def test_parts_with_any_names_are_known_by_their_folder_or_its_summary(
    tmp_path, stage, monkeypatch
):
    (folder := tmp_path / "in" / "enemies.parquet").mkdir(parents=True)
    ak.to_parquet(ENEMIES[:1], folder / "early.parquet")
    ak.to_parquet(ENEMIES[1:], folder / "late.parquet")
    write(tmp_path / "in" / "old" / "enemies.parquet", {"x": [1]})  # not parts, so not a table
    want = {"enemies/hp": HP, "enemies/x": X}
    assert unpadded(stage(tmp_path / "in")) == want
    ak.to_parquet_dataset(folder)
    monkeypatch.chdir(folder)
    assert unpadded(stage(".")) == want


def test_tables_are_aligned_whatever_their_parts(tmp_path, stage):
    folder = tmp_path / "in"
    as_spark(
        folder / "a.parquet", *(("", {"x": pa.array(x, pa.int8())}) for x in ([1], [], [2, 3]))
    )
    as_spark(folder / "b", ("", {"y": [4, 5]}), ("", {"y": [6]}))
    as_spark(folder / "L1bit", ("", {"pass": [True, False, True]}))
    built = stage(folder)
    assert unpadded(built) == {"a/x": [[1], [2], [3]], "b/y": [[4], [5], [6]]}
    assert built.accept.tolist() == [True, False, True]


def test_parts_may_differ_in_their_columns_and_types(tmp_path, stage):
    parts = [
        {"seen": [[]], "hp": [None], "note": [1]},
        {"seen": [[{"x": 1}]], "hp": [2]},
        {"seen": [[{"x": 1.5, "y": 3}]], "hp": [2.5], "note": ["late"]},
        {"note": [1]},
    ]
    folder = as_spark(tmp_path / "t", *(("", part) for part in parts))
    with pytest.raises(UsageError, match="column 'note' holds text"):
        stage(folder)
    assert unpadded(stage(folder, exclude=["note"])) == {
        "seen/x": [[], [1], [1.5], []],
        "seen/y": [[], [], [3], []],
        "t/hp": [[], [2], [2.5], []],
    }


def test_hive_partitions_are_columns(tmp_path, stage):
    folder = as_spark(
        tmp_path / "t",
        ("level=10/won=true/my%20rate=0.5/day=a", {"x": [3]}),
        ("level=2/won=false/my%20rate=1/day=b", {"x": [1, 2]}),
        ("level=__HIVE_DEFAULT_PARTITION__/won=true/my%20rate=2/day=c", {"x": [4]}),
    )
    with pytest.raises(UsageError, match=r"column 'day' holds text.*--exclude 't.day'"):
        stage(folder)
    built = stage(folder, accept="won", exclude=["day"])
    assert built.accept.tolist() == [False, False, True, True]
    assert unpadded(built) == {
        "t/level": [[2], [2], [10], []],
        "t/my rate": [[1], [1], [0.5], [2]],
        "t/x": [[1], [2], [3], [4]],
    }


@pytest.mark.parametrize("writer", ["pyarrow", "polars", "duckdb"])
def test_each_writers_partitions_give_the_rows_back(tmp_path, stage, writer):
    table, folder = pa.table({"x": X, "level": [2, 10, None]}), tmp_path / "t"
    if writer == "pyarrow":  # which is what pandas calls
        pq.write_to_dataset(table, folder, partition_cols=["level"])
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(folder, partition_by="level")
    else:
        duckdb.from_arrow(table).to_parquet(str(folder), partition_by=["level"])
    assert unpadded(stage(folder)) == {"t/level": [[2], [10], []], "t/x": X}


def test_tables_that_are_not_partitioned_alike_are_refused(tmp_path, stage):
    for name in "ab":
        as_spark(tmp_path / "in" / name, ("k=0", {"x": [1]}), ("k=1", {"x": [2, 3]}))
    assert stage(tmp_path / "in").data.shape == (3, 2, 2)
    write(tmp_path / "in" / "L1bit.parquet", {"v": [1, 0, 1]})
    with pytest.raises(UsageError, match=r"L1bit.parquet and .*a are not partitioned alike"):
        stage(tmp_path / "in")


def test_a_change_to_any_partition_or_to_its_name_rebuilds(tmp_path, stage):
    folder = as_spark(tmp_path / "t", ("k=0", {"x": [1]}), ("k=1", {"x": [2]}))
    assert [stage(folder).reused for _ in range(2)] == [False, True]
    write(folder / "k=0" / SPARK.format(0), {"x": [5]})  # the name that the other part has too
    assert unpadded(stage(folder))["t/x"] == [[5], [2]]
    (folder / "k=1").rename(folder / "k=7")
    assert unpadded(stage(folder))["t/k"] == [[0], [7]]


def test_a_file_is_known_by_its_bytes_too(tmp_path, stage):
    assert unpadded(stage(write(tmp_path / "000000_0", {"x": [1]}))) == {"000000_0/x": [[1]]}


def test_a_folder_that_is_not_exactly_one_table_is_refused(tmp_path, stage):
    def folder(name):
        return as_spark(tmp_path / name, ("", {"x": [1]}), ("", {"x": [2]}))

    (folder("delta") / "_delta_log").mkdir()
    (folder("running") / "_SUCCESS").unlink()
    (tmp_path / "running" / "_temporary").mkdir()
    (tmp_path / "hollow" / "t.parquet").mkdir(parents=True)
    for name in ("coins", "enemies"):
        write(tmp_path / "splits" / "split=train" / f"{name}.parquet", {"x": [1]})
    for name in ("train", "test"):
        write(tmp_path / "hub" / f"{name}-00000-of-00001.parquet", {"x": [1]})
    for name in ("t.parquet", "t.pq"):
        write(tmp_path / "twice" / name, {"x": [1]})
    write(tmp_path / "clash" / "t.parquet", {"x": [1], "u": [{"x": 1}]})
    write(tmp_path / "clash" / "t.u.parquet", {"x": [1]})
    for name, message in {
        "delta": "is a Delta table",
        "running": "is still running, or has failed",
        "hollow": "t.parquet is a folder with no Parquet file",
        "splits": "coins.parquet and enemies.parquet look like two tables",
        "hub": "the parts of both 'test' and 'train'",
        "twice": "differ only in their suffix",
        "clash": "are both 't.u.x'",
    }.items():
        with pytest.raises(UsageError, match=message):
            stage(tmp_path / name)
    (folder("torn") / SPARK.format(1)).write_bytes(b"")
    with pytest.raises(DamagedData, match=f"{SPARK.format(1)} is damaged"):
        stage(tmp_path / "torn")
