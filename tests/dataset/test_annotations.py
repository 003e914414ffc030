"""How a folder's annotations are read."""

import math
import pickle
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collector
from collector import Dataset
from collector.dataset.annotations import LatestValues
from collector.dataset.check import inspect, verify
from collector.dataset.dataset import selection_of
from collector.dataset.taken import scratch_database
from collector.errors import DamagedData, InvalidValue, NewerFormat, UsageError
from collector.formats.annotations import annotations_of, rows_of
from collector.trajectory.annotations import Annotation, merged
from tests.support.folders import (
    KINDS,
    annotate,
    annotation_files,
    annotations_in,
    flip_bit,
    write,
)
from tests.support.trajectories import simple

VALUES = {
    "reward": 0.1,
    "count": (1 << 64) - 1,
    "passed": True,
    "why": '=1+1 "é"\n\0',
    "": None,
    "rubric": {"parts": [1, 2.0, {"worst": -math.inf}]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_gives_what_was_annotated_before_or_after(tmp_path, kind):
    folder, long = tmp_path / kind, {"why": "x" * 1000}
    annotate(folder, {"actor-0": VALUES, "never-comes": {"reward": 1}}, kind)
    write(folder, map(simple, range(3)), kind)
    annotate(folder, {"actor-2": long}, kind)
    expected = {"actor-0": VALUES, "actor-1": {}, "actor-2": long}
    assert annotations_in(folder) == annotations_in(tmp_path) == expected
    types = {key: type(value) for key, value in annotations_in(folder)["actor-0"].items()}
    assert types == {key: type(value) for key, value in VALUES.items()}
    index = pickle.loads(pickle.dumps(Dataset(tmp_path)))
    for episodes in (index, map(selection_of(index).reader(range(3)), range(3))):
        assert {episode.id: episode.annotations for episode in episodes} == expected


_annotation = st.builds(
    Annotation,
    st.integers(0, 2),
    st.sampled_from([b"\x09" * 16, b"\x0a" * 16, b"\xf0" * 16]),
    st.integers(0, 2),
    st.sampled_from(["1", "01"]),
    st.dictionaries(st.sampled_from("ab"), st.integers(0, 9), min_size=1),
)


@settings(max_examples=100)
@given(st.lists(_annotation, unique_by=lambda annotation: annotation[:3]))
def test_the_stored_rule_is_that_of_a_feed_and_repeats_change_nothing(annotations):
    rows = [row for annotation in annotations for row in rows_of(annotation)]
    assert list(annotations_of(rows)) == annotations
    latest = LatestValues(scratch_database())
    latest.add(rows)
    assert latest.add(rows[::-1]) == 0
    for id in ("1", "01"):
        assert latest.of(id) == merged(each for each in annotations if each.id == id)
    latest.close()


def test_a_copy_of_an_episode_replaces_no_later_value(tmp_path):
    episode = simple(created_ns=10, annotations={"reward": 1, "why": "old"})
    annotate(tmp_path, {episode.id: {"reward": 2}}, created_ns=11)
    write(tmp_path, [episode])
    write(tmp_path, [replace(episode, annotations={"why": "new"})])
    assert annotations_in(tmp_path) == {episode.id: {"reward": 2, "why": "new"}}


def test_an_episode_with_a_bad_annotation_is_not_written(tmp_path):
    with pytest.raises(InvalidValue, match=r"annotations\['x'\] is of type object"):
        write(tmp_path, [simple(annotations={"x": object()})])
    assert annotations_in(tmp_path) == {}


def test_inspect_counts_them(tmp_path):
    assert "annotations" not in inspect(write(tmp_path, map(simple, range(2))))
    annotate(tmp_path, {"actor-0": {"reward": 1, "why": "a"}, "actor-1": {"reward": 2}})
    report = inspect(annotate(tmp_path, {"actor-0": {"reward": 3}}))
    assert (report["episodes"], report["annotations"]) == (2, 3)
    assert report["annotated"] == {"reward": 2, "why": 1}


def test_no_damaged_byte_is_given_as_a_value(tmp_path):
    (file,) = annotation_files(write(tmp_path, [simple(annotations={"reward": 1})]))
    for offset in range(0, file.stat().st_size, 7):
        flip_bit(file, offset)
        with pytest.raises((DamagedData, NewerFormat), match=file.name):
            annotations_in(tmp_path)
        flip_bit(file, offset)
    flip_bit(file, 100)
    (damage,) = verify(tmp_path)
    assert damage.startswith(f"{file} is damaged")


def test_a_deleted_file_of_annotations_is_passed_over_and_verify_names_it(tmp_path, caplog):
    write(tmp_path, [simple(annotations={"first": 1})])
    annotate(tmp_path, {"actor-0": {"second": 2}})
    episodes = collector.read(tmp_path)
    annotation_files(tmp_path)[0].unlink()
    assert next(episodes).annotations == {"second": 2}
    assert "deleted" in caplog.text
    (missing,) = verify(tmp_path)
    assert "_annotations" in missing


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("collector.formats.annotations.VERSION", 9)
    write(tmp_path, [simple(annotations={"reward": 1})])
    with pytest.raises(NewerFormat, match=r"_annotations.*version 9"):
        annotations_in(tmp_path)


@pytest.mark.parametrize("reader", [collector.read, inspect, verify])
def test_the_inner_folder_is_not_taken_for_episodes(tmp_path, reader):
    (file,) = annotation_files(write(tmp_path, [simple(annotations={"reward": 1})]))
    for path in (file, file.parent):
        with pytest.raises(UsageError, match="give their episodes' folder"):
            reader(path)
