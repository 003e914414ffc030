"""A file may vanish under any reader, and its parts come back in another."""

import random
from operator import attrgetter

import pytest

import collector
from benchmarks.reading import interleaved_parts
from collector import Dataset
from collector.dataset.store import LocalStore
from collector.limits import KIB
from collector.stages.episode_reader import read_episodes
from collector.stages.source import Source
from tests.support.folders import committed_files, merge_files
from tests.support.random_folders import store
from tests.support.trajectories import assert_same

READERS = {
    "read": collector.read,
    "follow": lambda folder: collector.read(folder, follow=True, timeout=0),
    "dataset": Dataset,
    "get": lambda folder: (data[n] for data in [Dataset(folder)] for n in range(len(data))),
    "stage": lambda folder: read_episodes(Source(folder)),
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_each_episode_still_comes_once_and_whole(tmp_path, monkeypatch, reader, seed):
    rng = random.Random(seed)
    store(tmp_path, list(interleaved_parts(3, 40, 200)), batch_bytes=8 * KIB, commit_parts=4)
    want = list(collector.read(tmp_path))
    read, merges = LocalStore.read, [rng.randrange(16 * (seed + 1)) for _ in range(4)]

    def merge_and_read(*arguments):
        if merges and merges[-1] == 0:
            merges.pop()
            with monkeypatch.context() as plain:
                plain.setattr(LocalStore, "read", read)
                files = committed_files(tmp_path)
                merge_files(tmp_path, files[(first := rng.randrange(len(files))) : first + 6])
        elif merges:
            merges[-1] -= 1
        return read(*arguments)

    monkeypatch.setattr(LocalStore, "read", merge_and_read)
    got = list(reader(tmp_path))
    assert len(merges) < 4
    assert_same(sorted(got, key=attrgetter("id")), sorted(want, key=attrgetter("id")))
