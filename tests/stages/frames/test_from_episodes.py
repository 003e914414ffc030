import json
import subprocess
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import collector
from collector import FrameCache, Trajectory
from collector.errors import UsageError
from collector.formats.folder.writer import FolderWriter
from collector.stages.frames import check
from collector.stages.frames.from_episodes import from_episodes
from collector.stages.frames.images import resized
from collector.stages.frames.settings import EpisodeSettings
from collector.stages.source import Source
from collector.trajectory import split
from tests.support.processes import COMMAND, free_url, run
from tests.support.trajectories import ragged
from tests.support.videos import SIZE, number_in, numbered

FRAME_BYTES = numbered(0).nbytes


def episode(number, length, **labels):
    """Step t shows 100 * number + t."""
    pixels = np.stack([numbered(100 * number + step) for step in range(length)])
    steps = {"obs": {"pixels": pixels}, "action": np.arange(length) % 3}
    return Trajectory(id=str(number), actor_id="actor", steps=steps, **labels)


def with_field(pixels):
    return Trajectory(id="0", actor_id="actor", steps={"obs": {"pixels": pixels}})


def histories(cache):
    return [
        [number_in(rgb) if shown else None for rgb, shown in zip(s["rgb"], s["mask"], strict=True)]
        for s in cache
    ]


def expected(lengths, offsets=(-8, -4, -2, -1)):
    return [
        [100 * number + step + offset if step + offset >= 0 else None for offset in offsets]
        for number, length in lengths.items()
        for step in range(length)
    ]


@pytest.fixture
def cache_of(tmp_path):
    def build(parts, progress=lambda done, total: None, source=tmp_path / "data", **settings):
        if parts:
            with FolderWriter(tmp_path / "data") as writer:
                for part in parts:
                    writer.add(part)
        chosen = EpisodeSettings(**{"field": "obs.pixels", "size": SIZE} | settings)
        report = from_episodes(Source(source), tmp_path / "cache", chosen, progress=progress)
        cache = FrameCache(tmp_path / "cache")
        cache.report = report
        return cache

    return build


def test_offsets_cross_parts_and_never_episodes(cache_of):
    first, second = (split(episode(n, 12), 4 * FRAME_BYTES) for n in (1, 2))
    cache = cache_of([part for pair in zip(first, second, strict=True) for part in pair])
    assert histories(cache) == expected({1: 12, 2: 12})
    assert cache[17]["frame_index"].tolist() == [-1, 1, 3, 4]
    assert cache[17]["labels"] == {
        "trajectory_id": "2",
        "step": 5,
        "actor_id": "actor",
        "action": 2,
    }
    assert cache.audit["stored_frames"] == 22


def test_a_lost_part_is_masked_and_an_unfinished_episode_left_out(cache_of):
    broken, running = (list(split(episode(n, 6), 3 * FRAME_BYTES)) for n in (1, 2))
    cache = cache_of([broken[2], running[0], broken[0]], offsets=(-3, -1))
    assert histories(cache) == [[None, None], [None, 100], [101, None], [None, 104]]
    assert cache.audit["not_selected"] == {"unfinished episode": 2}


def test_a_chosen_step_keeps_its_whole_history(cache_of):
    parts = [episode(n, 7, metadata={"split": name}) for n, name in enumerate(["test", "train"])]
    options = {"offsets": (-1, 0), "allow_current_frame": True}
    cache = cache_of(parts, where=(("metadata.split", "train"), ("action", "2")), **options)
    assert histories(cache) == [[101, 102], [104, 105]]
    assert cache.audit["stored_frames"] == 4
    drawn = cache_of([], max_samples=6, balance_by="action")
    assert drawn.audit["labels"]["action"] == {"0": 2, "1": 2, "2": 2}


def test_steps_are_chosen_by_the_policy_version_of_their_episodes_first_step(cache_of):
    parts = [
        replace(part, policy_version=number + part.part)
        for number in range(2)
        for part in split(episode(number, 3), 1)
    ]
    cache = cache_of(parts[::-1], where=(("policy_version", "1"),), offsets=(-1,))
    assert [cache.origin(n)["trajectory_id"] for n in range(len(cache))] == [parts[-1].id] * 3


@pytest.mark.parametrize(
    "arrange",
    [
        lambda pixels: pixels.transpose(0, 3, 1, 2),
        lambda pixels: pixels[..., 0],
        lambda pixels: pixels[..., :1],
        lambda pixels: pixels[:, None, :, :, 0],
        lambda pixels: ragged([pixels[0].repeat(2, 0), *pixels[1:]]),
    ],
)
def test_layouts(cache_of, arrange):
    cache = cache_of([with_field(arrange(episode(0, 4).steps["obs"]["pixels"]))], offsets=(-1,))
    assert np.array_equal(cache[3]["rgb"][0].transpose(1, 2, 0), numbered(2))
    assert histories(cache) == expected({0: 4}, [-1])


def test_a_step_without_an_image_is_masked(cache_of):
    pixels = ragged([numbered(0), None, numbered(2), numbered(3)])
    assert histories(cache_of([with_field(pixels)], offsets=(-1,))) == [[None], [0], [None], [2]]


def test_an_ambiguous_layout_is_settled_by_the_flag(cache_of):
    pixels = np.arange(2 * 27, dtype=np.uint8).reshape(2, 3, 3, 3)
    with pytest.raises(UsageError, match="ambiguous: pass --channels first or --channels last"):
        cache_of([with_field(pixels)])
    first, last = (cache_of([], size=(3, 3), channels=c)[1]["rgb"][-1] for c in ("first", "last"))
    assert np.array_equal(first, pixels[0])
    assert np.array_equal(last, pixels[0].transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("part", "settings", "message"),
    [
        (episode(1, 2), {"field": "pixels"}, r"has 'pixels'; they have \['action', 'obs.pixels'\]"),
        (episode(1, 2), {"where": (("split", "a"),)}, "has 'split'"),
        (episode(1, 2), {"field": "action"}, "is int64"),
        (episode(1, 2), {"channels": "first"}, "without 1 or 3 channels first"),
        (with_field(np.zeros((2, 8, 8, 4), np.uint8)), {}, "without 1 or 3 channels"),
        (with_field(np.zeros((2, 8, 8), np.float32)), {}, "an image is uint8"),
        (with_field(ragged(["a", "b"])), {}, "an image is uint8"),
    ],
)
def test_a_field_that_is_no_image_is_named(cache_of, part, settings, message):
    with pytest.raises(UsageError, match=message):
        cache_of([part], **settings)


def test_small_fields_travel_as_labels(cache_of):
    part = episode(1, 2)
    extra = {
        "joints": np.float32([[1, 2], [3, 4]]),
        "value": np.array([0.5, 1.5], ml_dtypes.bfloat16),
        "say": ragged(["go", None]),
        "depth": np.zeros((2, 100, 100)),
    }
    cache = cache_of([replace(part, steps=part.steps | extra)])
    labels = cache[1]["labels"]
    assert (labels["joints"].dtype, labels["joints"].tolist()) == (np.float32, [3, 4])
    assert (labels["value"], labels["say"]) == (1.5, "")
    assert cache.audit["fields_left_out"] == ["depth"]


def test_labels_are_alike_when_episodes_differ(cache_of):
    extras = [
        {"enemies": np.ones((1, 2)), "goal": np.ones((1, 2)), "bonus": np.array([2.5])},
        {"enemies": np.ones((1, 3)), "say": ragged(["go"])},
    ]
    parts = [episode(n, 1) for n in range(2)]
    for part, extra in zip(parts, extras, strict=True):
        part.steps |= extra
    cache = cache_of([*parts, Trajectory(id="blind", actor_id="a", steps={"action": np.ones(3)})])
    labels = torch.utils.data.default_collate(list(cache))["labels"]
    assert labels["say"] == ["", "go"]
    assert np.array_equal(labels["bonus"], [2.5, np.nan], equal_nan=True)
    assert cache.audit["fields_left_out"] == ["enemies", "goal"]
    assert cache.audit["missing"] == {"episode without images": 3}


def test_it_resumes_reuses_and_sees_new_episodes(cache_of):
    done = []

    def note(count, total):
        if total:
            done.append(count)
            if done == list(range(1, 13)):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache_of([episode(1, 10), episode(2, 10)], note)
    assert histories(cache_of([], note)) == expected({1: 10, 2: 10})
    assert done[12:] == list(range(12, 19))
    assert cache_of([]).report["reused"]
    assert histories(cache_of([episode(3, 2)])) == expected({1: 10, 2: 10, 3: 2})


def with_wrist(number, length):
    """The wrist camera is larger and has its channels first. Step t shows 1000 more."""
    whole = episode(number, length)
    wrist = episode(number + 10, length).steps["obs"]["pixels"]
    whole.steps["wrist"] = wrist.repeat(2, 1).transpose(0, 3, 1, 2).copy()
    return whole


def test_each_field_is_a_camera(cache_of, tmp_path):
    first, second = (split(with_wrist(n, 6), 7 * FRAME_BYTES) for n in (1, 2))
    cache_of([*(part for pair in zip(first, second, strict=True) for part in pair), episode(3, 4)])
    flags = ["--field", "wrist", "--field", "obs.pixels", "--size", "16x128"]
    result = run("frames", tmp_path / "data", *flags, "--out", tmp_path / "cache")
    assert "skipped 4 of 16 samples: episode without images" in result.stderr
    cache = FrameCache(tmp_path / "cache")
    assert cache.cameras == ("wrist", "obs.pixels")
    for camera, lengths in enumerate([{11: 6, 12: 6}, {1: 6, 2: 6}]):
        samples = ({key: sample[key][camera] for key in ("rgb", "mask")} for sample in cache)
        assert histories(samples) == expected(lengths)
    assert cache.audit["fields_left_out"] == []
    with pytest.raises(UsageError, match="has 'top'"):
        cache_of([], field=("wrist", "top"))


def test_max_episodes_takes_the_first_that_ended_as_shard_does(cache_of, tmp_path):
    running, slow, late = (list(split(episode(n, 4), 3 * FRAME_BYTES)) for n in (1, 2, 3))
    cache_of([running[0], slow[0], late[1], episode(4, 2), slow[1], late[0], episode(5, 2)])

    def first(count, source):
        flags = ["--field", "obs.pixels", "--size", "16x128", "--max-episodes", count]
        assert run("frames", tmp_path / source, *flags, "--out", tmp_path / "cache").returncode == 0
        return histories(FrameCache(tmp_path / "cache"))

    assert first(2, "data") == expected({2: 4, 4: 2})
    assert first(9, "data") == expected({2: 4, 3: 4, 4: 2, 5: 2})
    run("shard", tmp_path / "data", "--max-episodes", 2, "--out", tmp_path / "shards")
    ids = [each.id for each in collector.read(tmp_path / "shards")]
    assert sorted(ids) == ["2", "4"]
    assert first(1, "shards") == expected({int(ids[0]): {"2": 4, "4": 2}[ids[0]]})


def test_shards_are_a_source(cache_of, tmp_path):
    cache_of([episode(1, 3), episode(2, 5)], offsets=(-2,))
    assert run("shard", tmp_path / "data", "--out", tmp_path / "shards").returncode == 0
    assert histories(cache_of([], source=tmp_path / "shards")) == expected({1: 3, 2: 5})


def test_episodes_through_a_collector_from_a_folder_and_live(serve, tmp_path):
    url, lengths = free_url(), {1: 20, 2: 3, 3: 11}
    service = serve(f"arrow:{tmp_path / 'data'}", url)
    flags = ["--field", "obs", "--size", "16x128", "--json", "--out"]
    command = [*COMMAND, "frames", url, "--max-episodes", "3", *flags, tmp_path / "live"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as live:
        try:
            with collector.Client(service.url, part_bytes=4 * FRAME_BYTES) as client:
                for number, length in lengths.items():
                    recording = client.episode()
                    for step in range(length):
                        recording.step(obs=numbered(100 * number + step), reward=1.0)
                    recording.end(obs=numbered(0))
            assert json.loads(live.communicate(timeout=100)[0])["kept"] == 34
        finally:
            live.kill()
    assert service.stop() == 0
    assert run("frames", tmp_path / "data", *flags, tmp_path / "stored").returncode == 0
    for name in ("live", "stored"):
        assert histories(FrameCache(tmp_path / name)) == expected(lengths)
    assert check.verify(tmp_path / "live") == []
    only_copy = next((tmp_path / "live" / "received").glob("*.arrow"))
    only_copy.write_bytes(only_copy.read_bytes()[:-1])
    assert only_copy.name in "".join(check.verify(tmp_path / "live"))


@given(st.tuples(*[st.integers(1, 12)] * 4), st.integers(0, 99))
def test_resampling_takes_the_mean_of_each_area(sides, seed):
    height, width, new_height, new_width = sides
    planes = np.random.default_rng(seed).integers(0, 256, (3, height, width), np.uint8)
    fine = planes.repeat(new_height, 1).repeat(new_width, 2)
    means = fine.reshape(3, new_height, height, new_width, width).mean(axis=(2, 4))
    assert np.abs(resized(planes, (new_height, new_width)) - means).max() < 0.501
