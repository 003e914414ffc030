"""Old files may be deleted while anything reads their folder."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import collector
from collector import CollectorError
from collector.dataset import check
from collector.dataset.store import LocalStore
from collector.formats.folder.reader import StoredFile
from collector.stages.episode_reader import read_episodes
from collector.stages.frames.from_episodes import from_episodes
from collector.stages.frames.settings import EpisodeSettings
from collector.stages.source import Source
from collector.stages.tensorize.build import TensorSettings, build
from tests.support.folders import KINDS, committed_files, cut, write
from tests.support.trajectories import simple


def delete_after_listing(monkeypatch, file):
    listing = LocalStore.listing
    monkeypatch.setattr(LocalStore, "listing", lambda *args: (listing(*args), file.unlink(True))[0])


def three_files(folder, kind="arrow"):
    for number in range(3):
        write(folder, [simple(number)], kind)
    return committed_files(folder)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reader", [collector.read, lambda path: read_episodes(Source(path))])
def test_a_reader_gives_what_is_left(tmp_path, caplog, reader, kind):
    files = three_files(tmp_path, kind)
    episodes = reader(tmp_path)
    assert next(episodes).id == "actor-0"
    files[1].unlink()
    assert [episode.id for episode in episodes] == ["actor-2"]
    assert f"{files[1]} was deleted" in caplog.text


def test_an_episode_whose_start_is_deleted_while_it_waits_is_interrupted(tmp_path):
    for part in (cut(0, 4), simple(), cut(4, 10, part=1, last=True)):
        write(tmp_path, [part])
    episodes = collector.read(tmp_path)
    next(episodes)
    committed_files(tmp_path)[0].unlink()
    assert [(t.first_step, len(t), t.interrupted) for t in episodes] == [(4, 6, True)]


def test_a_follower_outlives_a_file_that_goes_just_after_the_listing(tmp_path, monkeypatch):
    files = three_files(tmp_path / "in")
    delete_after_listing(monkeypatch, files[0])
    source = Source(tmp_path / "in", follow=True, max_episodes=2)
    assert collector.shard(source, tmp_path / "out")["num_records"] == 2


def test_inspect_counts_what_is_left(tmp_path, monkeypatch):
    files = three_files(tmp_path)
    delete_after_listing(monkeypatch, files[0])
    assert check.inspect(tmp_path)["episodes"] == 2


@pytest.mark.parametrize("stage", ["frames", "tensorize"])
@pytest.mark.parametrize("opening", [2, 5])  # of a file: in the first reading, or the second
def test_a_stage_that_reads_twice_uses_what_is_left_or_says_to_run_again(
    tmp_path, monkeypatch, stage, opening
):
    source, out, opened = tmp_path / "in", tmp_path / "out", []
    steps = {"image": np.ones((5, 4, 4, 3), np.uint8), "jets": {"pt": np.ones((5, 2))}}
    for number in range(2):
        write(source, [replace(simple(number), steps=steps)])
    doomed, open_file = committed_files(source)[1], StoredFile.__init__

    def open_or_delete(self, *arguments):
        opened.append(self)
        if len(opened) == opening:
            doomed.unlink()
        open_file(self, *arguments)

    def count():
        if stage == "tensorize":
            return len(build(Source(source), out, TensorSettings()).data)
        settings = EpisodeSettings(field="image", offsets=(-1,), size=(4, 4))
        return from_episodes(Source(source), out, settings)["kept"]

    monkeypatch.setattr(StoredFile, "__init__", open_or_delete)
    if (stage, opening) != ("frames", 2):
        with pytest.raises(CollectorError, match="while it was read: run this again"):
            count()
    assert count() == 5


def test_a_follower_outlives_its_whole_folder(tmp_path):
    write(write(tmp_path / "in", [simple(0)]), [simple(1)])
    episodes = read_episodes(Source(tmp_path / "in", follow=True, idle_timeout=0.3))
    assert next(episodes).id == "actor-0"
    shutil.rmtree(tmp_path / "in")
    assert list(episodes) == []
