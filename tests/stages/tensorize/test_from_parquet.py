import json
import shutil
from itertools import pairwise

import awkward as ak
import ml_dtypes
import numpy as np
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
from collector.stages.tensorize.parquet_columns import to_lists

ELEMENTS = {
    pa.float32(): st.floats(width=32),
    pa.float64(): st.floats(-1e30, 1e30),
    pa.int64(): st.integers(-(2**24), 2**24),
    pa.uint8(): st.integers(0, 255),
    pa.bool_(): st.booleans(),
}


@st.composite
def columns(draw, events):
    """A slice of a longer array: of lists, large lists, lists of two, or plain numbers."""
    element = draw(st.sampled_from(list(ELEMENTS)))
    value = ELEMENTS[element] | st.none()
    kind, row = draw(
        st.sampled_from(
            [
                (pa.list_(element), st.none() | st.lists(value, max_size=5)),
                (pa.large_list(element), st.none() | st.lists(value, max_size=5)),
                (pa.list_(element, 2), st.lists(value, min_size=2, max_size=2)),
                (element, value),
            ]
        )
    )
    before = draw(st.integers(0, 2))
    rows = draw(st.lists(row, min_size=before + events + 1, max_size=before + events + 1))
    return pa.array(rows, kind).slice(before, events)


def as_awkward(column):
    # Rebuilt, as Awkward misreads some sliced arrays.
    array = ak.from_arrow(pa.array(column.to_pylist(), column.type))
    if array.ndim == 1:
        return ak.unflatten(array, 1)
    return ak.fill_none(ak.from_regular(array), [], axis=0)


def by_awkward(tables, sizes):
    names = sorted({name for table in tables.values() for name in table.column_names})
    data, mask = [], []
    for name, table in sorted(tables.items()):
        lists = {column: as_awkward(table[column]) for column in table.column_names}
        size = sizes.get(name) or max(1, *(int(ak.max(ak.num(x))) for x in lists.values()))
        data.append(np.zeros((len(table), size, len(names)), np.float32))
        mask.append(np.zeros(data[-1].shape, bool))
        for column, array in lists.items():
            padded = ak.pad_none(ak.values_astype(array, np.float32), size, clip=True)
            data[-1][..., names.index(column)] = ak.to_numpy(ak.fill_none(padded, 0))
            mask[-1][..., names.index(column)] = ~ak.to_numpy(ak.is_none(padded, axis=1))
    return np.concatenate(data, 1), np.concatenate(mask, 1)


@settings(max_examples=60)
@given(st.data())
def test_the_tensors_equal_awkwards(tmp_path_factory, data):
    folder, events = tmp_path_factory.mktemp("objects"), data.draw(st.integers(1, 9))
    tables, sizes = {}, {}
    for name in data.draw(st.sets(st.sampled_from(["jet", "muon", "jet-b"]), min_size=1)):
        features = st.dictionaries(st.sampled_from("xyz"), columns(events), min_size=1)
        tables[name] = table = pa.table(data.draw(features))
        cuts = sorted({0, events, *data.draw(st.sets(st.integers(0, events)))})
        with pq.ParquetWriter(folder / f"{name}.parquet", table.schema) as writer:
            for start, stop in pairwise(cuts):
                writer.write_table(table[start:stop])
        if size := data.draw(st.integers(0, 6)):
            sizes[name] = size
    out = data.draw(st.sampled_from([None, folder / "out"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fill, "BATCH_BYTES", data.draw(st.sampled_from([1, 300, 1 << 20])))
        built = build(
            Source(folder), out, TensorSettings(sizes=sizes), data.draw(st.integers(1, 3))
        )
    want, want_mask = by_awkward(tables, sizes)
    np.testing.assert_array_equal(built.data, want, strict=True)
    np.testing.assert_array_equal(built.mask, want_mask, strict=True)


def test_what_lies_under_a_null_list_or_off_a_slice_is_not_taken():
    nulls = pa.array([False, True, False])
    column = pa.ListArray.from_arrays(
        [0, 1, 3, 5], pa.array([1, 2, 3, None, 2**60 + 1]), mask=nulls
    )
    lists = to_lists(column.slice(1))
    assert [x.tolist() for x in lists] == [[0, 2], [0, 2**60 + 1], [False, True]]


def test_the_files_hold_objects_and_features_in_alphabetical_order(objects, stage, tmp_path):
    source = objects(
        muon={"pt": [[0.0], []], "charge": [[-1], None]},
        jet={"pt": [[1.0, 2.0, 3.0, 4.0], [float("nan")]]},
        met={"pt": [7.0, None]},
        L1bit={"L1bit": [[1], [0]]},
    )
    report = stage(source, sizes={"jet": 2}).report
    data, mask, accept = (
        np.load(tmp_path / "out" / f"{name}.npy", mmap_mode="r")
        for name in ("data", "mask", "accept")
    )
    assert data[0].tolist() == [[0, 1], [0, 2], [0, 7], [-1, 0]]
    assert mask.tolist() == [[[0, 1], [0, 1], [0, 1], [1, 1]], [[0, 1], [0, 0], [0, 0], [0, 0]]]
    assert (data.dtype, accept.dtype, accept.tolist()) == (np.float32, bool, [True, False])
    assert json.loads((tmp_path / "out" / "feature_map.json").read_text()) == {
        "jet": {"pt": [1, 3]},
        "met": {"pt": [5]},
        "muon": {"charge": [6], "pt": [7]},
    }
    assert report["objects"]["jet"] == {"clipped_events": 1, "clipped_constituents": 2}
    assert [w for w in report["warnings"] if "clipped" not in w] == []


@pytest.mark.parametrize("accept", ["cuts", "cuts.parquet", "cuts.passed", "passed"])
def test_accept_names_a_file_or_a_column_which_is_then_no_feature(objects, stage, accept):
    source = objects(jet={"pt": [1, 2]}, cuts={"passed": [False, True]}, L1bit={"v": [1, 0]})
    built = stage(source, accept=accept)
    assert (built.accept.tolist(), list(built.layout.sizes)) == ([False, True], ["jet"])


def test_with_no_verdicts_all_are_accepted_with_a_warning(objects, stage):
    built = stage(objects(jet={"pt": [[], []]}))
    assert (built.accept.tolist(), built.data.shape) == ([True, True], (2, 1, 1))
    assert "every event is accepted" in built.report["warnings"][0]


def test_files_that_awkward_and_pandas_write(objects, stage, tmp_path):
    source = objects(met={"pt": [1.0, 2.0], "__index_level_0__": [5, 9]})
    ak.to_parquet(ak.Array({"pt": [[3.0, None], None]}), source / "jet.parquet")
    assert stage(source).data.tolist() == [[[3], [0], [1]], [[0], [0], [2]]]


def test_a_split_with_no_events_has_a_shape(objects, stage):
    source = objects(jet={"pt": pa.array([], pa.list_(pa.float32()))})
    assert stage(source, sizes={"jet": 4}).data.shape == (0, 4, 1)


@pytest.mark.parametrize(
    ("values", "dtype", "want"),
    [
        ([2**24, -(2**40)], "float32", [2**24, -(2**40)]),
        ([2**53 + 1, None], "int64", [2**53 + 1, 0]),
        ([0.1], "float16", [float(np.float16(0.1))]),
        ([1.001, 256.0], "bfloat16", [1, 256]),
        ([1.4, 1.6, -127.7], "int8", [1, 2, -128]),
        ([True, False], "bfloat16", [1, 0]),
    ],
)
def test_values_are_rounded_to_the_dtype(objects, stage, values, dtype, want):
    data = stage(objects(jet={"id": [values]}), dtype=dtype).data
    assert data.dtype == (ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    assert data.ravel().tolist() == want


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**24 + 1, "float32"),
        (2**53 + 1, "float64"),
        (2**63 - 1, "float32"),
        (2**64 - 1, "float64"),
        (2**63, "int64"),
        (100_000, "float16"),
        (257, "bfloat16"),
        (-1, "uint8"),
        (2.0**63, "int64"),
        (float("nan"), "int32"),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_names_the_flag(objects, stage, tmp_path, value, dtype):
    column = pa.ListArray.from_arrays([0, 2], np.array([0, value], np.array(value).dtype))
    source = objects(jet={"id": column})
    with pytest.raises(UsageError, match=r"jet\.parquet: column 'id' holds .* --dtype") as error:
        stage(source, dtype=dtype)
    assert str(value) in str(error.value)
    assert not list((tmp_path / "out").glob("*.npy"))
    assert stage(source, dtype=dtype, sizes={"jet": 1}).mask.all()  # clipped away, it is no matter


def test_a_float_that_overflows_is_counted(objects, stage):
    built = stage(objects(jet={"e": [[1e300, float("inf")]]}))
    assert "1 values of 'jet' are too large for float32" in built.report["warnings"][-1]


def test_like_gives_another_split_the_same_layout(objects, stage, tmp_path):
    train = objects("train", jet={"pt": [[1, 2]], "eta": [[3, 4]]}, tau={"pt": [[5]]})
    test = objects("test", jet={"pt": [[6, 7, 8], [9]], "a": [[1], [1]]}, e={"pt": [1, 1]})
    first = stage(train, "a", dtype="float64")
    second = stage(test, "b", like=layout_of(tmp_path / "a"))
    assert second.layout.feature_map() == first.layout.feature_map()
    assert second.data.dtype == np.float64
    assert second.data.tolist() == [[[0, 6], [0, 7], [0, 0]], [[0, 9], [0, 0], [0, 0]]]
    assert np.array_equal(second.mask, second.data != 0)
    masked, left_out, *_ = second.report["warnings"]
    assert masked.endswith("jet.eta, tau.pt")
    assert left_out.endswith("e.pt, jet.a")
    with pytest.raises(UsageError, match="--like"):
        stage(test, "b", like=first.layout, sizes={"jet": 3})


JET = {"jet": {"pt": [[1.0], [2.0]]}}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (JET | {"mu": {"q": [1]}}, {}, r"mu.parquet: column 'q' has 1 events.*jet.parquet.* 2"),
        ({"jet": {"tag": [["b"]]}}, {}, r"jet.parquet: column 'tag' holds text"),
        ({"jet": {"hits": [[[1]]]}}, {}, r"jet.parquet: column 'hits' holds list"),
        ({"jet": {"p": [[{"x": [1]}]]}}, {}, r"jet.parquet: column 'p.x' holds list"),
        (JET, {"sizes": {"jets": 2}}, r"--size 'jets' is not among the objects of .*: jet"),
        (JET, {"sizes": {"jet": 0}}, r"--size of 'jet' must be 1 or more"),
        (JET, {"sizes": {"jet": 10**12}}, r"over the limit"),
        (JET, {"objects": ["mu"]}, r"--object 'mu'"),
        (JET, {"exclude": ["eta"]}, r"--exclude 'eta'"),
        (JET, {"dtype": "object"}, r"--dtype 'object'"),
        (JET, {"sizes": 2}, r"sizes maps objects' names to sizes"),
        (JET, {"workers": "2"}, r"--workers must be from 1 to 256, not '2'"),
        (JET, {"accept": "ok"}, r"--accept 'ok'"),
        (JET, {"workers": 0}, r"--workers"),
        ({}, {}, r"in is empty"),
        ({"L1bit": {"v": [1]}}, {}, r"no object"),
        (JET | {"L1bit": {"v": [1]}}, {}, r"L1bit.parquet: column 'v' has 1 events"),
        (JET | {"L1bit": {"v": [[1], [1, 0]]}}, {}, r"L1bit.parquet: column 'v' has 2 .* event 1"),
        (JET | {"L1bit": {"v": [[], [1, 0]]}}, {}, r"L1bit.parquet: column 'v' has 0 .* event 0"),
        (JET | {"L1bit": {"v": [True, None]}}, {}, r"column 'v' has a null or NaN at event 1"),
        (JET | {"L1bit": {"v": ["y", "n"]}}, {}, r"L1bit.parquet: column 'v' holds text"),
        (JET | {"L1bit": {"a": [1, 1], "b": [0, 0]}}, {}, r"--accept among L1bit.a, L1bit.b"),
    ],
)
def test_bad_input_is_named(objects, stage, files, options, message):
    with pytest.raises(UsageError, match=message):
        stage(objects(**files), **options)


def test_damage_names_the_file_and_the_column(objects, stage):
    path = objects() / "jet.parquet"
    table = pa.table({"eta": np.arange(100.0), "pt": np.arange(100.0)})
    pq.write_table(table, path, write_page_checksum=True, compression="none", use_dictionary=False)
    raw = bytearray(path.read_bytes())
    raw[pq.read_metadata(path).row_group(0).column(1).data_page_offset + 400] ^= 1
    path.write_bytes(raw)
    with pytest.raises(DamagedData, match=r"jet\.parquet: column 'pt' is damaged"):
        stage(path.parent)
    path.write_bytes(raw[:-20])
    with pytest.raises(DamagedData, match=r"jet\.parquet is damaged"):
        stage(path.parent)


@pytest.fixture(params=["made-up", "real"])
def odd_files(request, tmp_path):
    """A folder with three of Apache's test files for Parquet, or with ours of the same kinds."""
    if request.param == "real":
        return request.getfixturevalue("real_data") / "parquet"
    tables = {
        "list_columns": {
            "int64_list": [[1, 2, 3], [None, 1], [4]],
            "utf8_list": [["a", "b"], None, ["c", None]],
        },
        "null_list": {"empty": [[]]},
        "no_rows": {},
    }
    (folder := tmp_path / "odd").mkdir()
    for name, table in tables.items():
        pq.write_table(pa.table(table), folder / f"{name}.parquet")
    return folder


def test_files_with_text_nulls_or_no_columns(odd_files, stage, tmp_path):
    def alone(name):
        (tmp_path / name).mkdir(exist_ok=True)
        shutil.copyfile(odd_files / f"{name}.parquet", tmp_path / name / "o.parquet")
        return tmp_path / name

    with pytest.raises(UsageError, match="column 'utf8_list' holds text"):
        stage(alone("list_columns"))
    built = stage(alone("list_columns"), exclude=["utf8_list"])
    assert built.data[..., 0].tolist() == [[1, 2, 3], [0, 1, 0], [4, 0, 0]]
    assert built.mask[..., 0].tolist() == [[1, 1, 1], [0, 1, 0], [1, 0, 0]]
    assert stage(alone("null_list")).mask.tolist() == [[[False]]]
    with pytest.raises(UsageError, match=r"o\.parquet has no columns"):
        stage(alone("no_rows"))
