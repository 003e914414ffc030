import json
import random
import shutil
import tracemalloc
from contextlib import closing
from dataclasses import replace
from operator import attrgetter

import numpy as np
import pyarrow.dataset as ds
import pytest

import collector
from benchmarks.reading import interleaved_parts
from collector import CollectorError, DamagedData, Dataset, UsageError
from collector.cli.formats import examine
from collector.dataset import batches, check
from collector.dataset.store import LocalStore
from collector.errors import NewerFormat
from collector.formats.folder import journal
from collector.formats.folder.listing import COMPACT_LOCK
from collector.formats.folder.reader import StoredFile
from collector.formats.folder.replace import Replacer
from collector.limits import KIB, MIB
from collector.stages.compact import commits, joining
from collector.stages.compact.run import compact
from collector.stages.episode_reader import read_episodes
from collector.stages.source import Source
from collector.storage.filesystem import LOCAL
from collector.torch import EpisodeDataset
from collector.trajectory import split
from tests.support.folders import (
    KINDS,
    annotate,
    annotations_in,
    committed_files,
    cut,
    flip_bit,
    read_files,
    write,
)
from tests.support.processes import run
from tests.support.random_folders import store
from tests.support.trajectories import assert_same, every_kind, simple
from tests.support.videos import lossy_column


def interleaved(folder, kind="arrow"):
    store(folder, list(interleaved_parts(3, 40, 80)), kind, batch_bytes=8 * KIB, commit_parts=4)
    for number, episode in enumerate(collector.read(folder)):
        annotate(folder, {episode.id: {"n": number}}, kind)
    return folder


def commit_each(folder, parts, kind="arrow"):
    return store(folder, list(parts), kind, commit_parts=1)


def stored_parts(folder):
    return list(read_files(committed_files(folder)))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", KINDS)
def test_files_are_merged_and_parts_are_joined_and_a_second_run_changes_nothing(tmp_path, kind):
    folder = commit_each(interleaved(tmp_path / kind, kind), split(every_kind(), 1), kind)
    want, annotations = list(collector.read(folder)), annotations_in(folder)
    report = compact(tmp_path)
    assert (report["files"], report["episodes_joined"]) == (3, len(want))
    assert len(stored_parts(folder)) == len(want)
    assert_same(list(collector.read(folder)), want)
    assert (annotations_in(folder), check.verify(folder)) == (annotations, [])
    before = snapshot(folder)
    compact(folder)
    assert snapshot(folder) == before


def test_other_tools_get_a_row_for_each_episode(tmp_path):
    compact(commit_each(tmp_path, (part for n in range(3) for part in split(simple(n), 48))))
    table = ds.dataset(tmp_path, format="arrow").to_table()
    assert table["reward"].to_pylist() == [simple(n).steps["reward"].tolist() for n in range(3)]


def test_an_open_episode_is_joined_once_it_has_ended(tmp_path):
    compact(commit_each(tmp_path, [cut(0, 2), cut(2, 4, part=1)]))
    assert [part.part for part in stored_parts(tmp_path)] == [0, 1]
    compact(write(tmp_path, [cut(4, 6, part=2, last=True)]))
    assert_same(stored_parts(tmp_path), [cut(0, 6, last=True)])


def test_large_commits_stay_unless_they_have_parts_to_join(tmp_path, monkeypatch):
    monkeypatch.setattr(commits, "SMALL_BYTES", 0)
    parts = [simple(0), cut(0, 2), simple(1), cut(2, 4, part=1, last=True), simple(2)]
    first, *_, last = committed_files(commit_each(tmp_path, parts))
    assert [compact(tmp_path)["episodes_joined"] for _ in range(2)] == [1, 0]
    assert (first.exists(), last.exists(), len(committed_files(tmp_path))) == (True, True, 4)


def test_memory_does_not_follow_an_episodes_size(tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "PART_BYTES", MIB)
    monkeypatch.setattr(batches, "_CACHED_BYTES", 2 * MIB)
    episode = replace(simple(steps=512), steps={"image": np.zeros((512, 64 * KIB), np.uint8)})
    store(tmp_path, list(split(episode, 128 * KIB)), batch_bytes=MIB, commit_parts=64)
    tracemalloc.start()
    try:
        compact(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 12 * MIB
    finally:
        tracemalloc.stop()
    assert [part.part for part in stored_parts(tmp_path)] == list(range(37))
    assert_same(list(collector.read(tmp_path)), [episode])


@pytest.mark.parametrize("most_bytes", [1, MIB])
def test_lossy_images_keep_their_packets(tmp_path, monkeypatch, most_bytes):
    monkeypatch.setattr(joining, "LOSSY_BYTES", most_bytes)
    episode = replace(simple(steps=12), steps={"image": (images := lossy_column(range(12)))})
    parts = list(split(episode, images.nbytes // 3))
    compact(commit_each(tmp_path, parts))
    (stored,) = collector.read(tmp_path)
    assert len(parts) > 2
    assert len(stored_parts(tmp_path)) == (1 if most_bytes == MIB else len(parts))
    assert list(map(bytes, stored.steps["image"].packets())) == list(map(bytes, images.packets()))
    assert stored.steps["image"].table.tolist() == images.table.tolist()


def test_a_csv_folder_still_names_the_fields_that_it_left_out(tmp_path):
    wide = replace(simple(), steps={"t": np.arange(5), "image": np.zeros((5, 5000), np.uint8)})
    assert compact(commit_each(tmp_path, [wide, simple(1)], "csv"))["files"] == 2
    assert check.inspect(tmp_path)["left_out"] == ["image"]


def inspected(folder):
    report = check.inspect(folder)
    return [report[key] for key in ("episodes", "steps", "unfinished", "fields", "annotated")]


def in_any_order(read):
    return lambda folder: [(e, e.annotations) for e in sorted(read(folder), key=attrgetter("id"))]


READERS = {
    "read": in_any_order(collector.read),
    "follow": in_any_order(lambda folder: collector.read(folder, follow=True, timeout=0)),
    "dataset": in_any_order(Dataset),
    "get": in_any_order(lambda folder: [d[n] for d in [Dataset(folder)] for n in range(len(d))]),
    "torch": in_any_order(lambda folder: EpisodeDataset(folder)),
    "stage": in_any_order(lambda folder: read_episodes(Source(folder))),
    "inspect": inspected,
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """It starts with a fragment, whose fuller copy lies in later files."""
    folder = write(tmp_path_factory.mktemp("recorded"), [cut(0, 2, last=True, interrupted=True)])
    return commit_each(interleaved(folder), [cut(0, 3), cut(3, 6, part=1, last=True)])


@pytest.mark.parametrize("name", READERS)
def test_a_reader_that_is_under_way_gets_the_same(tmp_path, monkeypatch, caplog, recorded, name):
    read, reads, at = LocalStore.read, [], None

    def compact_and_read(store, *arguments):
        reads.append(arguments)
        if len(reads) == at:
            compact(store.location)
        return read(store, *arguments)

    monkeypatch.setattr(LocalStore, "read", compact_and_read)
    want = READERS[name](shutil.copytree(recorded, tmp_path / "plain"))
    for at in [3, len(reads), *random.Random(name).sample(range(4, len(reads)), 3)]:
        reads.clear()
        folder = shutil.copytree(recorded, tmp_path / str(at))
        assert_same(READERS[name](folder), want)
        assert journal.read_journal(folder).merges
    assert caplog.text == ""


@pytest.mark.parametrize("opening", [1, 4])
def test_verify_that_is_under_way_finds_nothing_wrong(tmp_path, monkeypatch, opening):
    open_file, opened = StoredFile.__init__, []

    def compact_and_open(self, *arguments):
        opened.append(self)
        if len(opened) == opening:
            compact(tmp_path)
        open_file(self, *arguments)

    want = examine(interleaved(tmp_path))
    monkeypatch.setattr(StoredFile, "__init__", compact_and_open)
    assert (examine(tmp_path), len(committed_files(tmp_path))) == (want, 1)


def test_shard_resumes_with_only_what_is_new(tmp_path):
    folder = commit_each(tmp_path / "in", [simple(0), cut(0, 2), simple(1)])
    collector.shard(folder, tmp_path / "out")
    compact(commit_each(folder, [cut(2, 4, part=1, last=True), simple(2)]))
    collector.shard(folder, tmp_path / "out")
    assert_same(READERS["read"](tmp_path / "out"), READERS["read"](folder))


def test_a_shortened_id_drops_nothing_and_is_explained(tmp_path):
    result = run("compact", commit_each(tmp_path, [simple(0), simple(1)]), "--drop", "a...-1")
    assert (result.returncode, len(Dataset(tmp_path))) == (2, 2)
    assert "whole id, which `collector ls --json` prints" in result.stderr
    assert "#" not in result.stderr
    assert "the id before the #" in run("compact", tmp_path, "--drop", "actor-1#2").stderr


def test_drop_removes_episodes_and_their_annotations(tmp_path):
    first, *kept, last = collector.read(interleaved(tmp_path))
    opened = Dataset(tmp_path)
    result = run("compact", tmp_path, "--json", *(f"--drop={i}" for i in (first.id, "no", last.id)))
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "has no episode ['no']" in result.stderr
    assert json.loads(result.stdout)["dropped"] == [first.id, last.id]
    assert_same(list(collector.read(tmp_path, unfinished=True)), kept)
    assert (check.inspect(tmp_path)["annotated"], check.verify(tmp_path)) == ({"n": len(kept)}, [])
    assert opened.get(kept[0].id).annotations == {"n": 1}
    with pytest.raises(CollectorError, match=f"^episode '{first.id}' was removed from {tmp_path}"):
        opened.get(first.id)


def test_a_sink_goes_on_after_everything_was_dropped_even_without_its_record(tmp_path):
    assert compact(commit_each(tmp_path, map(simple, [0, 1])), ["actor-0", "actor-1"])["files"] == 0
    (tmp_path / "_commit").unlink()
    assert committed_files(write(tmp_path, [simple(2)]))[0].name.startswith("0000000003-")
    compact(tmp_path)
    assert (list(annotations_in(tmp_path)), check.verify(tmp_path)) == (["actor-2"], [])


def test_verify_still_reports_what_was_missing_and_what_goes_later(tmp_path):
    for number in range(5):
        write(tmp_path, [simple(number), replace(cut(0, 2, last=True), id=str(number))])
    files = committed_files(tmp_path)
    for file in (files[0], *files[4:6]):
        file.unlink()
    compact(tmp_path)
    committed_files(tmp_path)[-1].unlink()
    assert [line.partition(" is missing ")[2] for line in check.verify(tmp_path)] == [
        "1 of the 3 files of commit 2",
        "the files of commit 3",
        "1 of the 2 files of commit 5",
    ]


def test_a_second_compact_is_refused(tmp_path):
    commit_each(tmp_path, map(simple, range(2)))
    with (
        closing(LOCAL.lock(tmp_path / COMPACT_LOCK, wait=False)),
        pytest.raises(CollectorError, match="is being compacted by another process"),
    ):
        compact(tmp_path)
    assert len(committed_files(tmp_path)) == 2


def test_what_it_cannot_compact_is_refused(tmp_path):
    (file,) = committed_files(write(tmp_path / "in", [simple()]))
    collector.shard(tmp_path / "in", tmp_path / "shards")
    for target, reason in {
        "s3://bucket/run": "needs a local path, and not a URL",
        file: "needs the folder of an Arrow or CSV sink",
        tmp_path / "shards": "needs the folder of an Arrow or CSV sink",
        tmp_path / "none": "does not exist",
    }.items():
        with pytest.raises(UsageError, match=reason):
            compact(target)
    (empty := tmp_path / "empty").mkdir()
    assert (compact(empty)["files"], list(empty.iterdir())) == (0, [])


def test_a_damaged_file_stops_it_before_anything_changes(tmp_path):
    files = committed_files(commit_each(tmp_path, map(simple, range(3))))
    flip_bit(files[1], files[1].stat().st_size // 2)
    before = snapshot(tmp_path) | {tmp_path / COMPACT_LOCK: b""}
    with pytest.raises(DamagedData, match=files[1].name):
        compact(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_damaged_or_newer_journal_is_named(tmp_path, monkeypatch):
    compact(commit_each(tmp_path, map(simple, range(3))))
    flip_bit(path := tmp_path / journal.JOURNAL, 20)
    assert len(list(collector.read(tmp_path))) == 3
    assert f"{path} is damaged" in check.verify(tmp_path)[0]
    with pytest.raises(DamagedData, match="Delete it to go on"):
        compact(tmp_path)
    with monkeypatch.context() as later:
        later.setattr(journal, "VERSION", journal.VERSION + 1)
        path.write_bytes(journal.Journal().pack())
    with pytest.raises(NewerFormat, match=journal.JOURNAL):
        collector.read(tmp_path)


def test_it_leaves_alone_a_new_folder_in_the_place_of_one_that_was_moved(tmp_path, monkeypatch):
    folder, switch = commit_each(tmp_path / "a", map(simple, [0, 1])), Replacer.switch

    def move_and_switch(*arguments):
        folder.rename(tmp_path / "moved")
        commit_each(folder, map(simple, [2, 3]))
        switch(*arguments)

    monkeypatch.setattr(Replacer, "switch", move_and_switch)
    with pytest.raises(CollectorError, match="moved or removed"):
        compact(folder)
    assert list(annotations_in(folder)) == ["actor-2", "actor-3"]
    assert list(annotations_in(tmp_path / "moved")) == ["actor-0", "actor-1"]
