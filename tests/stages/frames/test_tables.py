import json
import math
from collections import Counter
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from collector.errors import CollectorError, UsageError
from collector.stages.frames.cache import FILES

ROWS = [
    {"video": "b.mp4", "time": 7.5, "move": "left", "score": 0.5, "count": 3, "code": "007"},
    {"video": "a.mp4", "time": 2.25, "move": "café", "score": 2.0, "count": -1, "code": "12"},
    {"video": "b.mp4", "time": 3.0, "move": None, "score": None, "count": 0, "code": "1"},
]
CSV = (
    "video,time,move,score,count,code\n"
    "b.mp4,7.5,left,0.5,3,007\na.mp4,2.25,café,2,-1,12\nb.mp4,3,,,0,1\n"
)
EXCEL = (
    "Moves, run 4;;\r\n\r\nVideo ;TIME;Move;Score;Count;Code\r\n"
    "b.mp4;7,5;left;0,5;3;007\r\n;;;\r\na.mp4;2,25;café;2;-1;12\r\nb.mp4;3;;;0;1\r\n"
)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in ROWS)


def write_arrow(opener):
    def write(path):
        table = pa.Table.from_pylist(ROWS)
        with opener(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=2)

    return write


WRITERS = {
    "excel": lambda path: path.write_bytes(EXCEL.encode("utf-8-sig")),
    "jsonl": lambda path: path.write_text("\n\n".join(map(json.dumps, ROWS)), "utf-8-sig"),
    "windows-1252": lambda path: path.write_bytes(EXCEL.encode("cp1252")),
    "utf-16 jsonl": lambda path: path.write_text(JSONL, "utf-16"),
    "windows-1252 jsonl": lambda path: path.write_text(JSONL, "cp1252"),
    "parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=2),
    "arrow file": write_arrow(pa.ipc.new_file),
    "arrow stream": write_arrow(pa.ipc.new_stream),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_of_a_table_gives_the_same_cache(build, tmp_path, form):
    (tmp_path / "plain.csv").write_text(CSV, "utf-8")
    WRITERS[form](tmp_path / "other")
    plain, other = build(tmp_path / "plain.csv"), build(tmp_path / "other", out="second")
    for name in FILES:
        assert (plain.path / name).read_bytes() == (other.path / name).read_bytes(), name
    assert plain.audit == other.audit
    assert other[0]["labels"] == {"move": "left", "score": 0.5, "count": 3, "code": "007"}
    assert other[2]["labels"]["move"] == ""
    assert math.isnan(other[2]["labels"]["score"])
    assert [other.origin(i)["time"] for i in range(3)] == [7.5, 2.25, 3]


def test_labels_that_only_look_like_numbers_stay_text(build):
    row = ("a.mp4", 2.5, '"1,2"', 2**70, "10.0.0.1", "TRUE")
    labels = build([row], "video,time,keys,id,host,won")[0]["labels"]
    assert labels == {"keys": "1,2", "id": str(2**70), "host": "10.0.0.1", "won": True}


def test_a_typographic_minus_sign_leaves_a_label_a_number(build, tmp_path):
    table = "video,time,count,score\na.mp4,1,\N{MINUS SIGN}3,\N{MINUS SIGN}0.5\n"
    (tmp_path / "t").write_text(table, "utf-8")
    assert repr(build(tmp_path / "t")[0]["labels"]) == "{'count': -3, 'score': -0.5}"


def test_a_row_of_units_does_not_turn_numbers_into_text(build):
    cache = build([("", "s", "points", "m"), ("a.mp4", 1, 7, 0.5)], "video,time,score,height")
    assert cache[0]["labels"] == {"score": 7, "height": 0.5}


def label_column(build, cells, time=2.5):
    cache = build([("a.mp4", time, f'"{cell}"') for cell in cells], "video,time,x")
    return [sample["labels"]["x"] for sample in cache], cache.audit.get("warnings", [])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "NA", "#N/A", "null", "None", "<NA>"], [1, *[math.nan] * 5]),
        (["TRUE", "NA"], [True, math.nan]),
        (["NA", "DE", "None"], ["NA", "DE", "None"]),
        (["0.5", "1,250.5", "-2,000", "n/a"], [0.5, 1250.5, -2000.0, math.nan]),
        (["0,5", "1.250,5", "2.000"], [0.5, 1250.5, 2000.0]),
        (["900", "1,250,000", "1,250"], [900, 1_250_000, 1250]),
        (["900", "1\N{NARROW NO-BREAK SPACE}250"], [900, 1250]),
        (["1\N{RIGHT SINGLE QUOTATION MARK}250.5"], [1250.5]),
        (["900", "12,000"], [900, 12_000]),
        (["+1", "-1", ".5"], [1.0, -1.0, 0.5]),
        (["007", "12", "13"], ["007", "12", "13"]),
    ],
)
def test_numbers_as_people_write_them(build, cells, values):
    assert repr(label_column(build, cells)) == repr((values, []))


@pytest.mark.parametrize(
    ("cell", "cause"), [("12 kg", "'12 kg' is not a number"), ("1,250", "'1,250' is ambiguous")]
)
def test_a_cell_that_makes_numbers_text_is_named(build, cell, cause):
    values, (warning,) = label_column(build, ["7", cell, "8"], time=2)  # with no decimal mark
    assert values == ["7", cell, "8"]
    assert f"row 3: column 'x' is read as text, because {cause}" in warning


def write_rows(path, rows):
    rows = [{"video": "a.mp4", "time": 1} | row for row in rows]
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def test_na_among_json_numbers_is_absent_and_other_text_is_named(build, tmp_path):
    cache = build(write_rows(tmp_path / "t.jsonl", [{"x": "NA", "y": 1}, {"x": 2, "y": "two"}]))
    assert repr([sample["labels"]["x"] for sample in cache]) == "[nan, 2]"
    (warning,) = cache.audit["warnings"]
    assert "row 2: column 'y' has the text 'two'" in warning


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_lists_of_numbers_batch_as_one_tensor(build, tmp_path, name):
    rows = [
        {"keys": [1, 2], "arm": {"xy": [0, 1]}, "grid": [[True], [False]], "goal": None},
        {"keys": [3, 4], "arm": {"xy": [0.5, 2]}, "grid": [[True], [True]], "goal": [7, None]},
    ]
    cache = build(write_rows(tmp_path / name, rows))
    labels = torch.utils.data.default_collate(list(cache))["labels"]
    assert (labels["keys"].dtype, labels["keys"].tolist()) == (torch.int64, [[1, 2], [3, 4]])
    assert labels["arm"]["xy"].tolist() == [[0, 1], [0.5, 2]]
    assert (labels["grid"].dtype, labels["grid"].shape) == (torch.bool, (2, 2, 1))
    assert np.array_equal(labels["goal"], [[np.nan, np.nan], [7, np.nan]], equal_nan=True)


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_lists_that_cannot_be_arrays_stay_lists(build, tmp_path, name):
    rows = [{"keys": [1], "words": ["1"]}, {"keys": [2, 3], "words": ["2"]}]
    cache = build(write_rows(tmp_path / name, rows))
    assert [sample["labels"] for sample in cache] == rows
    (warning,) = cache.audit["warnings"]
    assert "'keys' stays a list" in warning


def test_a_list_keeps_the_dtype_that_its_file_states(build, tmp_path):
    action = pa.array([[0.1, 2]], pa.list_(pa.float32(), 2))
    pq.write_table(pa.table({"video": ["a.mp4"], "time": [1], "action": action}), tmp_path / "t")
    label = build(tmp_path / "t")[0]["labels"]["action"]
    assert (label.dtype, label[0]) == (np.float32, np.float32(0.1))


def test_other_column_names_and_types(build, tmp_path):
    row = {"Clip": "a.mp4", "t": timedelta(seconds=2.5), "day": date(2020, 1, 2), "xy": [1, 2]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "t")
    sample = build(tmp_path / "t", video_column="clip", time_column="t")[0]
    assert sample["frame_index"].tolist() == [10, 26, 34, 38]
    assert (sample["labels"]["day"], sample["labels"]["xy"].tolist()) == ("2020-01-02", [1, 2])


def test_nanoseconds_and_paths_stored_as_bytes(build, tmp_path):
    columns = {
        "video": [b"a.mp4"] * 2,
        "time": pa.array([2_499_999_001, None], pa.duration("ns")),
        "taken": pa.array([1, 2], pa.timestamp("ns")),
        "waited": pa.array([1500, 0], pa.duration("ms")),
    }
    pq.write_table(pa.table(columns), tmp_path / "t")
    cache = build(tmp_path / "t")
    assert cache.origin(0) == {"video": "a.mp4", "time": 2.499999001}
    assert cache[0]["labels"] == {"taken": "1970-01-01 00:00:00.000000001", "waited": 1.5}
    assert cache.report["missing"] == {"empty time": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"video,when\na.mp4,1\n", "no column 'time'"),
        (b'{"clip": "a.mp4", "time": 1}', "no column 'video'"),
        (b'{"video": "a.mp4", "time": 1}\n{"video": ', "row 2 is not a line of JSON"),
        (b'{"video": "a.mp4", "time": 1}\n[1]', "row 2 is not a JSON object"),
        (b'{"video": "a.mp4", "time": 1, "say": "\\ud800"}', "row 1"),
        (b"{}\n", "is empty"),
        (b"video;time;n\na.mp4;2,5;3\na.mp4;3;12.000\n", "row 3: '12.000' in column 'n' is ambig"),
        (b"PAR1 and nothing more", "cannot be read as a table"),
        (b'video,time\na.mp4,"1,250"\n', "row 2: '1,250' in column 'time' is ambiguous"),
    ],
)
def test_a_bad_table_is_named(build, tmp_path, content, message):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        build(tmp_path / "t")


MOVES = [
    ("a.mp4" if n % 2 else "b.mp4", n / 10, n, "rare" if n < 4 else "up" if n < 30 else "down")
    for n in range(100)
]
HEADER = "video,time,n,move"


def numbers(cache):
    return [sample["labels"]["n"] for sample in cache]


def test_where_takes_any_value_given_for_each_column(build):
    where = (("Move", "rare"), ("video", "a.mp4"), ("n", "1.0"), ("n", "2"), ("n", "3"), ("n", "5"))
    cache = build(MOVES, HEADER, where=where)
    assert numbers(cache) == [1, 3]
    assert cache.audit["not_selected"] == {"--where": 98}
    with pytest.raises(UsageError, match="no column 'split'"):
        build(MOVES, HEADER, where=(("split", "train"),))
    with pytest.raises(CollectorError, match=r"no sample was kept.*--where"):
        build(MOVES, HEADER, where=(("move", "left"),))


def test_the_draw_is_seeded_balanced_and_among_usable_samples(build):
    rows = [*MOVES, *[(video, 99, -1, "up") for video in ("a.mp4", "gone.mp4")] * 50]
    first, again, other = (
        build(rows, HEADER, out=f"cache-{n}", max_samples=24, balance_by="move", seed=seed)
        for n, seed in enumerate((1, 1, 2))
    )
    assert Counter(s["labels"]["move"] for s in first) == {"rare": 4, "up": 10, "down": 10}
    assert numbers(first) == numbers(again) == sorted(numbers(first)) != numbers(other)
    assert first.audit["missing"] == {"missing video": 50, "time past the end": 50}
    assert first.audit["not_selected"] == {"--max-samples": 76}


def test_the_audit_counts_what_was_kept(build):
    audit = build(MOVES, HEADER).audit
    assert (audit["requested"], audit["kept"], audit["slots"]) == (100, 100, 400)
    assert audit["masked_slots"] == 20 + 10 + 5 + 3
    assert (audit["cell_range"], audit["frame_range"]) == ([0, 39], [2, 154])
    assert audit["labels"]["move"] == {"down": 70, "up": 26, "rare": 4}
    assert audit["videos"]["a.mp4"] == {
        "requested": 50,
        "kept": 50,
        "width": 128,
        "height": 16,
        "rate": 16,
        "frames": 160,
        "seconds": 10,
        "codec": "h264",
        "rotation": 0,
    }
