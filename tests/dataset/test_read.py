import pickle
import shutil
import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import collector
from collector import Dataset
from collector.dataset import batches
from collector.dataset.read import read_parts
from collector.errors import InvalidValue, UsageError
from collector.formats.folder.listing import committed_names, temporary_name
from collector.formats.folder.writer import FolderWriter
from collector.storage.filesystem import LOCAL
from collector.trajectory import Trajectory, split
from tests.support.folders import KINDS, committed_files, write
from tests.support.trajectories import assert_same, every_kind, simple


def long(number):
    whole = simple(number, steps=40)
    return whole, list(split(whole, 256))


def ids(trajectories):
    return [trajectory.id for trajectory in trajectories]


@pytest.mark.parametrize("kind", KINDS)
def test_interleaved_parts_in_many_files_come_back_as_episodes(tmp_path, kind):
    (first, first_parts), (second, second_parts) = long(0), long(1)
    for pair in zip(second_parts, first_parts, strict=True):
        write(tmp_path, pair, kind)
    for got, want in zip(collector.read(str(tmp_path)), [second, first], strict=True):
        assert_same(got, want)
    assert [part.part for part in read_parts(tmp_path)] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_part_that_comes_late_completes_its_episode(tmp_path):
    whole, parts = long(0)
    write(tmp_path, [parts[0], *parts[2:]])
    (holed,) = collector.read(tmp_path)
    assert (holed.interrupted, len(holed)) == (True, 30)
    (got,) = collector.read(write(tmp_path, [parts[1]]))
    assert_same(got, whole)


def test_an_unfinished_episode_comes_only_when_asked_for(tmp_path):
    write(tmp_path, [*long(0)[1][:2], simple(1)])
    assert ids(collector.read(tmp_path)) == ["actor-1"]
    _, got = collector.read(tmp_path, unfinished=True)
    assert (got.id, got.last, len(got)) == ("actor-0", False, 20)


def test_a_repeated_part_comes_once(tmp_path):
    whole, parts = long(0)
    write(tmp_path, [*parts[:2], *parts, simple(1)])
    write(tmp_path, [simple(1), *parts])
    got = list(collector.read(tmp_path, unfinished=True))
    assert ids(got) == ["actor-0", "actor-1"]
    assert_same(got[0], whole)
    assert len(list(read_parts(tmp_path))) == 5


def test_waiting_parts_are_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_CACHED_BYTES", 1 << 20)
    steps = {"x": np.zeros((1, 1 << 20), np.uint8)}
    parts = [
        Trajectory(id=str(n), actor_id="a", steps=steps, part=part, last=bool(part))
        for part in (0, 1)
        for n in range(60)
    ]
    write(tmp_path, parts)
    reader = collector.read(tmp_path)
    tracemalloc.start()
    try:
        lengths = [len(trajectory) for trajectory in reader]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert lengths == [2] * 60
    assert peak < 20 << 20


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_can_be_followed_while_it_is_written(tmp_path, kind):
    sent = [every_kind(str(n)) if n % 2 else simple(n) for n in range(60)]

    def produce():
        for start in range(0, len(sent), 3):
            write(tmp_path, sent[start : start + 3], kind)

    writer = threading.Thread(target=produce)
    writer.start()
    followed = []
    while True:
        done = not writer.is_alive()
        followed += committed_files(tmp_path)[len(followed) :]
        so_far = ids(collector.read(tmp_path))
        assert so_far == ids(sent[: len(so_far)])
        if done:
            break
    assert so_far == ids(sent)
    assert followed == sorted(tmp_path.glob(f"*.{kind}"))


def test_a_half_renamed_commit_shows_only_once_it_is_recovered(tmp_path):
    write(write(tmp_path, [simple(0)]), [simple(1), every_kind()])
    committed_files(tmp_path)[1].rename(tmp_path / temporary_name(2, 1))
    assert ids(collector.read(tmp_path)) == ["actor-0"]
    FolderWriter(tmp_path).close()
    assert ids(collector.read(tmp_path)) == ["actor-0", "actor-1", "every-kind"]


@pytest.mark.parametrize("kind", KINDS)
def test_files_can_be_read_away_from_their_folder(tmp_path, kind):
    write(write(tmp_path, [simple(0)], kind), [simple(1)], kind)
    (tmp_path / "_commit").unlink()
    assert ids(collector.read(tmp_path)) == ["actor-0", "actor-1"]
    alone = committed_files(tmp_path)[1].rename(tmp_path / f"mine.{kind}")
    assert ids(collector.read(alone)) == ["actor-1"]


def test_files_that_are_ahead_of_the_commit_record_are_read(tmp_path):
    for number in range(3):
        write(tmp_path / "merged", [simple(number)])
    shutil.copytree(write(tmp_path / "b", [every_kind()]), tmp_path / "merged", dirs_exist_ok=True)
    got = sorted(ids(collector.read(tmp_path / "merged")))
    assert got == ["actor-0", "actor-1", "actor-2", "every-kind"]


@pytest.mark.parametrize("before", [0, 1])
def test_a_commit_that_races_with_the_listing_is_left_for_the_next(tmp_path, before):
    class Racing(type(LOCAL)):
        def list(self, directory):
            write(tmp_path, [simple(1), every_kind()])
            return [name for name in super().list(directory) if "-1of2-" not in name]

    for _ in range(before):
        write(tmp_path, [simple(0)])
    earlier = committed_names(tmp_path)
    assert committed_names(tmp_path, Racing()) == earlier


def test_a_relative_path_outlives_a_change_of_directory(tmp_path, monkeypatch):
    write(tmp_path / "data", [simple(0)])
    monkeypatch.chdir(tmp_path)
    reader, index = collector.read("data"), Dataset("data")
    monkeypatch.chdir("data")
    assert ids(reader) == ids(index) == ["actor-0"]


def test_a_wrong_path_is_refused_at_the_call(tmp_path):
    assert list(collector.read(tmp_path)) == []
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(UsageError, match="absent does not exist"):
        collector.read(tmp_path / "absent")
    with pytest.raises(UsageError, match=r"notes\.txt is not a folder"):
        collector.read(tmp_path / "notes.txt")
    with pytest.raises(UsageError, match=r"^[^@]*collector\.subscribe[^@]*$"):
        collector.read("nats://user:secret@127.0.0.1")
    write(tmp_path / "mine", [simple()])
    with pytest.raises(UsageError, match=r"not a folder of trajectories: did you mean .*/mine"):
        collector.read(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_an_index_fetches_any_episode_in_any_process(tmp_path, kind):
    whole, parts = long(9)
    write(write(tmp_path, [simple(0), *parts[:2]], kind), [every_kind(), *parts[2:]], kind)
    index = Dataset(tmp_path)
    assert tuple(index.index[name].to_pylist() for name in ("id", "length")) == (
        ["actor-0", "every-kind", "actor-9"],
        [5, 3, 40],
    )
    index[0].steps["obs"][:] = 0
    for copy in (index, pickle.loads(pickle.dumps(index))):
        for number, want in ((-1, whole), (0, simple(0)), (1, every_kind())):
            assert_same(copy[number], want)


def test_a_writers_state_and_parts_are_stored_together_or_not_at_all(tmp_path):
    def interrupted():
        with FolderWriter(tmp_path, file_bytes=1) as writer:
            writer.add(simple(0))
            writer.commit(state={"next": 1})
            writer.add(simple(1, steps=100_000))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    with FolderWriter(tmp_path) as writer:
        assert writer.state == {"next": 1}
        with pytest.raises(InvalidValue, match="invalid actor_id"):
            writer.add(replace(simple(2), actor_id=""))
        writer.add(simple(3))
    assert writer.state == {"next": 1}
    assert ids(collector.read(tmp_path)) == ["actor-0", "actor-3"]
    with pytest.raises(UsageError, match="is closed"):
        writer.add(simple(4))
