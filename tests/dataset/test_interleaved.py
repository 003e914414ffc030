"""Episodes whose parts are interleaved, as a vector of environments stores them."""

import errno
import os
import pickle
import random
import shutil
import sqlite3
import tempfile
import tracemalloc
from collections import Counter
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from types import SimpleNamespace

import pytest

import collector
from benchmarks.reading import interleaved_parts
from collector import Dataset, Ragged
from collector.dataset import batches, check, places, spill, waiting
from collector.dataset.dataset import selection_of
from collector.dataset.read import read_parts, read_stretches
from collector.formats.folder.reader import StoredFile
from collector.limits import KIB, MIB
from collector.stages.episode_joiner import EpisodeJoiner
from collector.stages.episode_reader import read_episodes
from collector.stages.source import Source
from collector.trajectory import join
from tests.support.folders import committed_files, cut, write
from tests.support.random_folders import random_parts, store
from tests.support.trajectories import assert_same

ENVS, LENGTH = 48, 320


def joined(parts):
    """The episodes, in the order of their endings."""
    return [join([p for p in parts if p.id == ending.id]) for ending in parts if ending.last]


def with_text(part):
    text = Ragged.of_strings("text", [b"x" * (step % 3) for step in range(len(part))])
    return replace(part, steps=part.steps | {"said": text})


@pytest.fixture(scope="module")
def vector(tmp_path_factory):
    parts = list(interleaved_parts(ENVS, LENGTH, 2 * LENGTH))
    return SimpleNamespace(
        parts=parts, episodes=joined(parts), folder=store(tmp_path_factory.mktemp("v"), parts)
    )


@pytest.fixture
def little_memory(monkeypatch):
    """So that a few MB of open episodes are far more than fits."""
    monkeypatch.setattr(batches, "_CACHED_BYTES", MIB)  # a batch counts as over a quarter of that
    monkeypatch.setattr(spill, "_MEMORY_BYTES", 128 * KIB)
    monkeypatch.setattr(spill, "_STARTS_BYTES", KIB)
    monkeypatch.setattr(waiting, "_HELD_BYTES", 8 * KIB)


@pytest.fixture
def counted(monkeypatch, little_memory):
    """The bytes that are read from stored files and the spill, and the spill's greatest size."""
    counts, read, write_at = Counter(), os.pread, os.pwrite

    def pread(descriptor, size, offset):
        counts["read"] += size
        return read(descriptor, size, offset)

    def pwrite(descriptor, data, offset):
        counts["spilled"] += len(data)
        counts["file"] = max(counts["file"], os.fstat(descriptor).st_blocks * 512)
        return write_at(descriptor, data, offset)

    monkeypatch.setattr(os, "pread", pread)
    monkeypatch.setattr(os, "pwrite", pwrite)
    return counts


def size_of(folder):
    return sum(file.stat().st_size for file in committed_files(folder))


def shuffled(folder):
    index = Dataset(folder)
    order = random.Random(0).sample(range(len(index)), len(index))
    found = dict(zip(order, map(selection_of(index).reader(order), order), strict=True))
    return [found[number] for number in range(len(index))]


READERS = {
    "read": collector.read,
    "stretches": lambda folder: (only for (only,) in read_stretches(folder)),
    "index": Dataset,
    "shuffled": shuffled,
    "stage": lambda folder: read_episodes(Source(folder)),
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_episodes_are_read_in_a_few_passes(vector, counted, reader):
    assert_same(list(reader(vector.folder)), vector.episodes)
    assert counted["read"] < 4 * size_of(vector.folder)  # the heads, the batches, and the spill


@pytest.mark.parametrize(
    "reader", [lambda path: list(read_parts(path)), check.inspect, check.verify]
)
def test_parts_are_read_in_two_passes(vector, counted, reader, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # with an index, inspect reads far less
    reader(vector.folder)
    assert size_of(vector.folder) <= counted["read"] < 2.5 * size_of(vector.folder)


def test_a_shuffled_epoch_of_a_torch_dataset_reads_each_file_once(vector, counted):
    from collector.torch import EpisodeDataset, GroupDataset, WindowDataset

    for dataset in (
        EpisodeDataset(vector.folder, shuffle=True),
        GroupDataset(vector.folder, shuffle=True),
        WindowDataset(vector.folder, LENGTH, shuffle=True, shuffle_bytes=MIB),
    ):
        counted.clear()
        assert len(list(dataset)) == len(vector.episodes)
        assert counted["read"] < 3 * size_of(vector.folder)  # the batches, and the spill


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("arrow", with_text),
        ("arrow", lambda part: replace(part, final={})),
        ("arrow", lambda part: replace(part, interrupted=part.last)),
        ("arrow", lambda part: part if part.part != 3 else None),
        ("csv", lambda part: part),
    ],
    ids=["ragged", "no final", "interrupted", "gaps", "csv"],
)
def test_other_episodes_are_read_in_a_few_passes_too(tmp_path, counted, kind, change):
    parts = list(filter(None, map(change, interleaved_parts(24, LENGTH, LENGTH))))
    store(tmp_path, parts, kind)
    counted.clear()
    assert_same(list(collector.read(tmp_path)), joined(parts))
    assert counted["read"] < 4 * size_of(tmp_path)


def test_a_stages_work_for_a_part_does_not_grow_with_the_parts_that_wait():
    def instructions(parts):
        with closing(sqlite3.connect(":memory:")) as db:
            joiner, ticks = EpisodeJoiner(db, 0), []
            db.set_progress_handler(lambda: ticks.append(1), 10)
            for number in range(parts):
                joiner.add(cut(number, number + 1, part=number), 0)
        return len(ticks)

    assert instructions(400) < 11 * instructions(40)


def test_the_temporary_file_holds_only_the_open_episodes(tmp_path, counted):
    store(tmp_path, list(interleaved_parts(ENVS, 64, 20 * 64)))
    counted.clear()
    assert len(list(collector.read(tmp_path))) == 20 * ENVS
    assert 0 < counted["file"] < counted["spilled"] / 5


def test_a_reader_of_some_episodes_spills_no_others(vector, counted):
    share = range(0, len(vector.episodes), 4)
    at = selection_of(vector.folder).reader(share)
    assert_same(list(map(at, share)), vector.episodes[::4])
    assert 0 < counted["spilled"] < size_of(vector.folder) / 4


def peak_memory(episodes):
    tracemalloc.start()
    try:
        return sum(map(len, episodes)), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("little_memory")
def test_memory_does_not_hold_the_steps_of_open_episodes(vector):
    steps, peak = peak_memory(collector.read(vector.folder))
    assert steps == 2 * ENVS * LENGTH
    assert peak < ENVS * LENGTH * 246 / 3


@pytest.mark.usefixtures("little_memory")
def test_memory_does_not_grow_with_the_number_of_parts_that_wait(tmp_path):
    def peak(length):
        steps = [cut(t, t + 1, part=t) for t in range(length)]
        parts = [replace(part, id=str(env)) for part in steps for env in range(100)]
        folder = store(tmp_path / str(length), parts, commit_parts=len(parts))
        return peak_memory(collector.read(folder))[1]

    assert peak(100) - peak(10) < 9000 * 20  # a place takes 80 bytes, even when it is packed


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("fault", ["full", "nearly full", "absent"])
def test_without_room_for_a_temporary_file_reading_is_only_slower(
    vector, monkeypatch, caplog, tmp_path, fault
):
    write_at = os.pwrite

    def pwrite(descriptor, data, offset):
        if offset > 300 * KIB:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_at(descriptor, data[: 10 * KIB], offset)

    if fault == "full":
        monkeypatch.setattr(os, "pwrite", pwrite)
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300 * KIB))
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert_same(list(collector.read(vector.folder)), vector.episodes)
    assert caplog.text.count("set TMPDIR") == 1


@pytest.mark.usefixtures("little_memory")
def test_a_forked_child_leaves_its_parents_temporary_file_alone(vector):
    index = Dataset(vector.folder)
    assert_same(index[0], vector.episodes[0])
    if not (child := os.fork()):
        try:
            assert_same(list(index), vector.episodes)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    for copy in (index, pickle.loads(pickle.dumps(index))):
        assert_same(list(copy[1:]), vector.episodes[1:])


def test_an_episode_owns_its_arrays(vector):
    for column in next(collector.read(vector.folder)).steps.values():
        assert (column.flags.writeable, column.flags.c_contiguous, column.base) == (
            True,
            True,
            None,
        )


def test_files_that_are_deleted_cost_only_their_steps(vector, tmp_path, monkeypatch):
    folder = shutil.copytree(vector.folder, tmp_path / "copy")
    doomed = committed_files(folder)[1]
    lost = {(part.id, part.part) for part in StoredFile(doomed)}
    load = StoredFile.load
    # It goes once its heads have been scanned.
    monkeypatch.setattr(StoredFile, "load", lambda *args: doomed.unlink(True) or load(*args))
    left = [part for part in vector.parts if (part.id, part.part) not in lost]
    by_id = attrgetter("id")  # those that lost steps come last
    assert_same(sorted(collector.read(folder), key=by_id), sorted(joined(left), key=by_id))


@pytest.mark.parametrize("kind", ["arrow", "csv"])
@pytest.mark.parametrize("versions", [(3, 4, 5), (None, 4, 5), (0, None, None)])
def test_an_episode_has_the_policy_version_of_its_first_step(tmp_path, kind, versions):
    spans = [cut(0, 2), cut(2, 4, part=1), cut(4, 6, part=2, last=True)]
    parts = [replace(part, policy_version=v) for part, v in zip(spans, versions, strict=True)]
    empty = cut(0, 0, policy_version=9)
    for number, stored in enumerate([parts, parts[::-1], [empty, *parts]]):
        folder = write(tmp_path / str(number), stored, kind)
        found = [join(stored), *(e for reader in READERS.values() for e in reader(folder))]
        assert [episode.policy_version for episode in found] == [versions[0]] * 6
    collector.shard(folder, tmp_path / "shards")
    assert [e.policy_version for e in collector.read(tmp_path / "shards")] == [versions[0]]


def everything(folder):
    return [
        list(collector.read(folder)),
        list(collector.read(folder, unfinished=True)),
        [stretch for episode in read_stretches(folder) for stretch in episode],
        shuffled(folder),
    ], check.inspect(folder)


@pytest.mark.parametrize("seed", range(40))
def test_runs_and_the_spill_change_no_episode(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    kind = "arrow" if seed % 8 else "csv"
    sizes = {"batch_bytes": rng.choice([4, 32]) * KIB, "commit_parts": rng.choice([20, 200])}
    store(tmp_path, random_parts(rng), kind, **sizes)
    with monkeypatch.context() as general:
        general.setattr(waiting, "follows_on", lambda *_: False)
        general.setattr(spill.Spill, "add", lambda *_: None)
        want, want_report = everything(tmp_path)
    monkeypatch.setattr(spill, "_MEMORY_BYTES", rng.choice([0, KIB, MIB]))
    monkeypatch.setattr(spill, "_STARTS_BYTES", rng.choice([0, MIB]))
    monkeypatch.setattr(waiting, "_HELD_BYTES", rng.choice([0, KIB, MIB]))
    monkeypatch.setattr(places, "_CHUNK_PLACES", rng.choice([1, 7, 900]))
    got, report = everything(tmp_path)
    assert_same(got, want)
    assert report == want_report
