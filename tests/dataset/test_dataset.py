import os
import pickle
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest

import collector
from collector import CollectorError, DamagedData, Dataset, UsageError
from collector.dataset import index_cache
from collector.dataset.store import LocalStore
from collector.stages.source import Source
from collector.stages.tensorize.build import TensorSettings, build
from tests.support.folders import (
    KINDS,
    annotate,
    annotation_files,
    committed_files,
    cut,
    flip_bit,
    write,
)
from tests.support.trajectories import assert_same, simple

RELEASE = Path(__file__).parents[1] / "compatibility/releases/0.1.0"


def ids(data):
    return data.index["id"].to_pylist()


def five(folder, kind="arrow"):
    """A file for each episode. The reward of `actor-N` is N."""
    for n in range(5):
        write(folder, [simple(n, metadata={"reward": n})], kind)
    return folder


def index_file(folder):
    return index_cache.path_of(str(folder.resolve()))


@pytest.fixture
def reads(monkeypatch):
    """The bytes that are read from each stored file."""
    counts, read = Counter(), LocalStore.read

    def counted(self, name, offset, size):
        counts[name] += size
        return read(self, name, offset, size)

    monkeypatch.setattr(LocalStore, "read", counted)
    return counts


def test_queries_give_datasets_that_can_be_queried(tmp_path):
    data = Dataset(annotate(five(tmp_path), {"actor-0": {"reward": 9}}))
    best = data.filter(pc.field("reward") > 2)
    assert (ids(best), best.num_steps) == (["actor-0", "actor-3", "actor-4"], 15)
    assert ids(best.filter([False, True, True])[::-1]) == ["actor-4", "actor-3"]
    ranked = data.select(data.index.sort_by([("reward", "descending")])["id"][:2])
    assert [episode.id for episode in collector.read(ranked)] == ["actor-0", "actor-4"]
    assert ("actor-3" in best, "actor-1" in best, ranked[-1].id) == (True, False, "actor-4")
    nothing = data.filter(pc.field("task_id") == "none")
    assert (len(nothing), list(nothing), ids(nothing.filter(pc.field("length") > 0))) == (0, [], [])


def test_an_opening_reads_only_the_files_that_are_new(tmp_path, reads):
    before = Dataset(annotate(five(write(tmp_path, [cut(0, 4)])), {"e": {"a": 1}}))
    reads.clear()
    assert Dataset(tmp_path).index == before.index
    assert not reads
    annotate(write(tmp_path, [cut(4, 6, part=1, last=True)]), {"e": {"b": 2}})
    after = Dataset(tmp_path)
    assert len(reads) == 2
    assert (len(before), len(after), after.get("e").annotations) == (5, 6, {"a": 1, "b": 2})


def test_a_window_reads_only_its_parts(tmp_path, reads):
    for n in range(5):
        write(tmp_path, [cut(10 * n, 10 * n + 10, part=n, last=n == 4)])
    data = Dataset(tmp_path)
    reads.clear()
    window = data.window("e", 18, 4)
    assert (window.steps["t"].tolist(), window.first_step) == ([18, 19, 20, 21], 18)
    assert set(reads) == {file.name for file in committed_files(tmp_path)[1:3]}
    assert data.window("e", 20, 2).steps["t"].base is None


@pytest.mark.parametrize("name", ["arrow", "csv", "shards-parquet", "shards-jsonl"])
def test_what_the_first_release_stored_opens_and_is_not_written_to(name):
    before = {path: path.stat().st_mtime_ns for path in RELEASE.rglob("*")}
    data, episodes = Dataset(RELEASE / name), list(collector.read(RELEASE / name))
    assert ids(data) == [episode.id for episode in episodes] != []
    assert_same([data.get(episode.id) for episode in episodes], episodes)
    assert {path: path.stat().st_mtime_ns for path in RELEASE.rglob("*")} == before


def test_several_folders_and_shards_are_one_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    collector.shard(Dataset(five(tmp_path / "a/arrow"))[3:], tmp_path / "shards")
    write(tmp_path / "b", [simple(7)], "csv")
    data = Dataset(["~/shards", Dataset("~/b"), "~/a"])  # the copies in `a` are left out
    want = [f"actor-{n}" for n in (3, 4, 7, 0, 1, 2)]
    for copy in (data, pickle.loads(pickle.dumps(data))):
        assert ids(copy) == [e.id for e in copy] == [copy.get(id).id for id in want] == want
    assert [episode.id for episode in collector.read(["~/b", "~/shards"])] == [want[2], *want[:2]]
    assert len(Dataset([]).index) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_list_of_one_folders_files_has_whole_episodes(tmp_path, kind):
    for parts in ([cut(0, 4)], [simple(1)], [cut(4, 6, part=1, last=True)], [simple(2)]):
        write(tmp_path / "a", parts, kind)
    *files, _ = committed_files(tmp_path / "a")
    other = write(tmp_path / "b", [simple(3)])
    want = [*Dataset(tmp_path / "a")[:2], *Dataset(other)]
    assert_same(list(Dataset([files[2], other, *files])), want)
    assert [len(Dataset(some)) for some in (files[1:2], files, tmp_path / "a")] == [1, 2, 3]
    with pytest.raises(UsageError, match="holds annotations"):
        Dataset(annotation_files(annotate(other, {"actor-3": {"a": 1}})))


def test_an_id_from_the_index_is_in_the_dataset(tmp_path):
    data = Dataset(five(tmp_path))
    assert [id in data[:2] for id in data.index["id"]] == [True, True, False, False, False]


def test_different_episodes_with_one_id_are_refused_by_name(tmp_path):
    first, second = five(tmp_path / "a"), write(tmp_path / "b", [simple(2, steps=9)])
    with pytest.raises(UsageError, match=f"^{first} and {second} have different .* 'actor-2'"):
        Dataset([first, second])
    assert len(Dataset([Dataset(first).filter(pc.field("id") != "actor-2"), second])[-1]) == 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.get("nope"), "has no episode 'nope'"),
        (lambda data: data.select(["actor-0", "no\npe"]), r"has no episode 'no\\npe'"),
        (lambda data: data.get("...r-0"), "has no episode .*whole id.*collector ls --json"),
        (lambda data: data.window("a…-0", 0, 1), "has no episode .*whole id"),
        (lambda data: data.filter(pc.field("score") > 0), "only a number named reward enters it"),
        (lambda data: data.get(3), "id is text, and not 3"),
        (lambda data: data["actor-0"], "`get` takes an id"),
        (lambda data: data.window("actor-0", 6, 1), "has 5 steps, so none starts at 6"),
        (lambda data: data.window("actor-0", -1, 1), "start must be a whole number"),
        (lambda data: data.filter(pc.field("score") > 0), r"\(score\)\. The index has id, actor"),
        (lambda data: data.filter(pc.field("id") > 0), "cannot filter by .*string"),
        (lambda data: data.filter(pc.field("reward")), "cannot filter by reward: .*bool"),
        (lambda data: data.filter("reward > 0"), "takes an expression"),
        (lambda data: data.filter([True]), "or 5 bools"),
        (lambda data: Dataset([data, None]), "not NoneType"),
        (lambda data: Dataset("/no/such/folder"), "does not exist"),
        (lambda data: collector.read(data, unfinished=True), "needs one folder"),
    ],
)
def test_a_mistake_is_named_in_one_line(tmp_path, call, message):
    with pytest.raises(UsageError, match=message) as caught:
        call(Dataset(five(tmp_path)))
    assert "\n" not in str(caught.value)
    assert isinstance(caught.value, KeyError) == ("has no episode" in message)


def test_a_damaged_index_is_made_again(tmp_path):
    want, file = Dataset(five(tmp_path)).index, index_file(tmp_path)
    intact = file.read_bytes()
    for offset in range(0, len(intact), len(intact) // 12):
        flip_bit(file, offset)
        assert Dataset(tmp_path).index == want
        assert file.read_bytes() == intact
    file.write_bytes(intact[:9])
    assert Dataset(tmp_path).index == want


def test_with_nowhere_to_keep_an_index_it_only_warns(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert len(Dataset(five(tmp_path / "data"))) == 5
    assert "set XDG_CACHE_HOME" in caplog.text


def test_an_index_that_was_long_unused_is_deleted(tmp_path):
    for name in "abc":
        Dataset(five(tmp_path / name))
        if name == "b":
            os.utime(index_file(tmp_path / "a"), (0, 0))
    assert [index_file(tmp_path / name).exists() for name in "abc"] == [False, True, True]


def test_a_folder_that_was_made_anew_is_not_taken_for_the_old_one(tmp_path):
    Dataset(write(tmp_path / "a", [simple(1)]))
    shutil.rmtree(tmp_path / "a")
    assert ids(Dataset(write(tmp_path / "a", [simple(2)]))) == ["actor-2"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_silent", [True, False])
def test_damaged_bytes_are_never_returned(tmp_path, kind, is_silent):
    data = Dataset(five(tmp_path, kind))
    status = (file := committed_files(tmp_path)[2]).stat()
    flip_bit(file, status.st_size // 2)
    if is_silent:  # as a failing disk does it
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    for fetch in (lambda: data.get("actor-2"), lambda: data.window("actor-2", 1, 1)):
        with pytest.raises(DamagedData, match=f"^{file} is damaged"):
            fetch()
    assert data[3].id == "actor-3"


def test_a_deleted_file_is_named_and_costs_only_its_episodes(tmp_path):
    data = Dataset(five(tmp_path))
    (file := committed_files(tmp_path)[1]).unlink()
    for fetch in (lambda: data.get("actor-1"), lambda: list(data)):
        with pytest.raises(CollectorError, match=f"^{file} was deleted"):
            fetch()
    assert (data[2].id, len(Dataset(tmp_path))) == ("actor-2", 4)


def test_a_long_annotation_is_found_after_its_file_was_replaced(tmp_path):
    long = {"actor-1": {"why": "x" * 1000}}
    data = Dataset(annotate(five(tmp_path), long))
    annotation_files(annotate(tmp_path, long))[0].unlink()
    assert data[1].annotations == long["actor-1"]


def test_tensorize_takes_a_dataset_or_the_first_episodes(tmp_path):
    steps = {"jets": {"pt": np.ones((5, 2))}}
    data = Dataset(write(tmp_path / "in", [replace(simple(n), steps=steps) for n in range(4)]))
    runs = [data, data[:1], data[:1], *(Source(tmp_path / "in", max_episodes=n) for n in (2, 3, 3))]
    built = [build(source, tmp_path / "out", TensorSettings()) for source in runs]
    assert [len(each.data) for each in built] == [20, 5, 5, 10, 15, 15]
    assert [each.reused for each in built] == [False, False, True, False, False, True]
    with pytest.warns(UserWarning, match="every event is accepted"):
        assert len(collector.tensorize([data[:1], data[3:]]).data) == 10
