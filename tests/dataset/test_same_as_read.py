"""A `Dataset` gives what slicing the result of `read` gives, however the folder came about."""

import random
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pytest

import collector
from collector import Dataset, Ragged
from collector.dataset import check, index_cache
from collector.limits import GIB, KIB
from collector.stages.compact import commits, joining
from collector.stages.compact.run import compact
from collector.trajectory import flatten
from collector.trajectory.parts import is_column
from collector.trajectory.reward import reward_of
from tests.support.folders import annotate, committed_files
from tests.support.random_folders import random_parts, store
from tests.support.trajectories import assert_same


def with_reward(rng, part):
    """In halves, whose sums are exact in any order."""
    rewards = np.array([rng.randrange(8) / 2 for _ in range(len(part))], np.float32)
    steps = part.steps if rng.random() < 0.1 else part.steps | {"reward": rewards}
    final = part.final | {"reward": np.float32(9)} if rng.random() < 0.1 else part.final
    stated = {"reward": rng.choice([7, "good", float("nan")])} if rng.random() < 0.1 else {}
    final = final if part.last else {}
    return replace(part, steps=steps, final=final, metadata=part.metadata | stated)


def random_annotations(rng):
    values = [{"reward": 100}, {"reward": "none"}, {"reward": float("inf")}, {"why": "x" * 300}]
    return {str(rng.randrange(12)): rng.choice(values) for _ in range(3)}


def values_of(episode, steps=slice(None)):
    """Each field that has a value at these steps. A window has the types of its own parts."""
    found = {}
    for path, leaf in flatten(episode.steps).items():
        if is_column(leaf):
            values = [v if isinstance(v, str) else np.asarray(v).tolist() for v in leaf[steps]]
            if any(value is not None for value in values):
                found[path] = (
                    repr(values) if isinstance(leaf, Ragged) and leaf.kind == "json" else values
                )
    return found


def assert_same_as_read(rng, folder):
    data, episodes = Dataset(folder), list(collector.read(folder))
    assert (len(data), data.num_steps) == (len(episodes), sum(map(len, episodes)))
    assert data.index.to_pylist() == [
        {n: reward_of(e) if n == "reward" else getattr(e, n) for n in data.index.column_names}
        for e in episodes
    ]
    for copies in (list(data), [data.get(episode.id) for episode in episodes]):
        assert_same(copies, episodes)
        assert [e.annotations for e in copies] == [e.annotations for e in episodes]
    for episode in episodes:
        if episode.id != "every-kind":
            assert_window(data, episode, rng.randint(0, len(episode)), rng.randint(0, 9))
    best = [episode for episode in episodes if (reward_of(episode) or 0) > 8]
    assert_same(list(data.filter(pc.field("reward") > 8)), best)


def assert_window(data, episode, start, length):
    window, steps = data.window(episode.id, start, length), slice(start, start + length)
    assert len(window) == len(range(len(episode))[steps])
    assert values_of(window) == values_of(episode, steps)
    assert window.last == (start + length >= len(episode))
    assert_same(window.final, episode.final if window.last else {})
    for name in ("id", "actor_id", "task_id", "policy_version", "last_policy_version"):
        assert getattr(window, name) == getattr(episode, name), name
    assert (window.interrupted, window.annotations) == (episode.interrupted, episode.annotations)
    if not episode.interrupted:
        assert window.first_step == start


@pytest.mark.parametrize("seed", range(30))
def test_while_a_folder_grows_and_loses_files(tmp_path, seed):
    rng = random.Random(seed)
    kind = "arrow" if seed % 8 else "csv"
    parts = [with_reward(rng, part) for part in random_parts(rng)]
    half = rng.randrange(len(parts))
    for some in (parts[:half], parts[half:]):
        store(tmp_path, some, kind, batch_bytes=8 * KIB, commit_parts=rng.choice([8, 200]))
        annotate(tmp_path, random_annotations(rng), kind)
        assert_same_as_read(rng, tmp_path)
    rng.choice(committed_files(tmp_path)).unlink()
    rng.choice(committed_files(tmp_path / "_annotations")).unlink()
    assert_same_as_read(rng, tmp_path)
    kept_up = Dataset(tmp_path).index
    index_cache.path_of(str(tmp_path.resolve())).unlink()
    assert Dataset(tmp_path).index == kept_up


def as_read(folder):
    """With their annotations. Only the order of the finished ones is promised."""
    episodes = list(collector.read(folder, unfinished=True))
    episodes.sort(key=lambda episode: "" if episode.last else episode.id)
    return episodes, [episode.annotations for episode in episodes]


@pytest.mark.parametrize("seed", range(12))
def test_before_and_after_compact(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(commits, "MERGE_BYTES", rng.choice([60 * KIB, GIB, GIB]))
    monkeypatch.setattr(joining, "PART_BYTES", rng.choice([3 * KIB, GIB]))
    kind, folder, plain = "arrow" if seed % 8 else "csv", tmp_path / "a", tmp_path / "plain"
    parts = [with_reward(rng, part) for part in random_parts(rng)]
    half = rng.randrange(1, len(parts))
    for some in (parts[:half], parts[half:]):
        values = random_annotations(rng)
        for each in (folder, plain):
            annotate(store(each, some, kind, commit_parts=8), values, kind)
        opened, episodes = Dataset(folder), list(collector.read(folder))
        compact(folder)
        assert_same(as_read(folder), as_read(plain))
        assert Dataset(folder).index == Dataset(plain).index
        assert_same_as_read(rng, folder)
        assert_same([opened.get(episode.id) for episode in episodes], episodes)
        assert check.verify(folder) == []


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_shards(tmp_path, format):
    rng = random.Random(1)
    folder = store(tmp_path / "in", [with_reward(rng, part) for part in random_parts(rng)])
    for _ in range(2):
        annotate(folder, random_annotations(rng))
        collector.shard(folder, tmp_path / "out", format=format, shard_size=3)
        assert_same_as_read(rng, tmp_path / "out")
