"""Exports are read here as LeRobot reads them. `make lerobot` checks them with LeRobot itself."""

import io
import json
import shlex
import subprocess
import tracemalloc
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

import av
import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import collector
from collector import Trajectory
from collector.client.lossy import encode_images, encoder_for
from collector.errors import UsageError
from collector.lerobot import copying, tables, video_export
from collector.lerobot.exporting import export_lerobot
from collector.lerobot.guessing import parse_map
from collector.lerobot.importing import LeRobotSource
from collector.lerobot.statistics import FeatureStatistics
from collector.trajectory import LossyImages, Ragged, join, split
from collector.video.encoding import ImageEncoder
from tests.support.folders import write
from tests.support.lerobot import CAMERA, LENGTHS, images, write_dataset
from tests.support.processes import COMMAND, run, wait_for
from tests.support.trajectories import assert_same, every_kind, ragged
from tests.support.videos import lossy_column, lossy_episode, number_in, shown

FRONT = "observation.images.front"


class Exported:
    def __init__(self, root, report=None):
        self.root, self.report = root, report
        self.info = json.loads((root / "meta/info.json").read_text())
        self.stats = json.loads((root / "meta/stats.json").read_text())
        self.episodes = self._table("meta/episodes")
        self.rows = self._table("data")
        self.tasks = pq.read_table(root / "meta/tasks.parquet")["task"].to_pylist()

    def _table(self, folder):
        paths = sorted(self.root.glob(f"{folder}/*/*.parquet"))
        return [row for path in paths for row in pq.read_table(path).to_pylist()]

    def column(self, name):
        return [row[name] for row in self.rows]

    def shown(self, camera=FRONT):
        """For each row, the number in the frame that is within 0.1 ms of its time, in float32."""
        files, numbers = {}, []
        for row in self.rows:
            episode = self.episodes[row["episode_index"]]
            place = {k: episode[f"videos/{camera}/{k}"] for k in ("chunk_index", "file_index")}
            name = self.info["video_path"].format(video_key=camera, **place)
            times, frames = files[name] = files.get(name) or _decode(self.root / name)
            time = np.float32(episode[f"videos/{camera}/from_timestamp"] + row["timestamp"])
            (found,) = np.flatnonzero(abs(times - time) < 1e-4)
            numbers.append(frames[found])
        return numbers

    def pictures(self, camera=FRONT):
        return np.stack([Image.open(io.BytesIO(cell["bytes"])) for cell in self.column(camera)])


def _decode(path):
    with av.open(str(path)) as file:
        frames = [(f.time, f.to_ndarray(format="rgb24")) for f in file.decode(video=0)]
    return np.float32([t for t, _ in frames]), [number_in(f.transpose(2, 0, 1)) for _, f in frames]


@pytest.fixture
def export(tmp_path):
    def export(parts, *pairs, fps=30, **options):
        data = collector.Dataset(write(tmp_path / "data", parts))
        report = export_lerobot(data, tmp_path / "out", fps, parse_map(pairs), **options)
        return Exported(tmp_path / "out", report)

    return export


@pytest.fixture
def no_encoding(monkeypatch):
    return lambda: monkeypatch.delattr(ImageEncoder, "encode")


def episode(id, steps, **labels):
    return Trajectory(id=str(id), actor_id="actor", steps=steps, **labels)


def parts_in(root):
    return [part for parts in LeRobotSource(root, pytest.fail) for part in parts]


def test_the_command_prints_its_mapping_and_counts_what_it_leaves_out(tmp_path):
    def played(n, **labels):
        t = np.arange(10 * n, 10 * n + 10)
        steps = {
            "obs": {"front": lossy_column(t), "joints": np.float32(np.outer(t, [1, 2]))},
            "action": np.float32(t),
            "reward": t / 2,
            "terminated": t % 10 == 9,
            "chat": Ragged.of_strings("json", [b"[]"] * 10),
        }
        return episode(n, steps, **labels)

    episodes = [played(0, task_id="lift", final={"n": 1}), played(1, interrupted=True)]
    write(tmp_path / "data", [*episodes, episode("empty", {})])
    done = run("export", "lerobot", tmp_path / "data", "--out", tmp_path / "out", "--fps", 30)
    assert done.returncode == 0
    for line in (
        f"obs.front: {FRONT}",
        "obs.joints: observation.state",
        "reward: next.reward",
        "terminated: next.done",
        "chat: it holds JSON",
        "no steps: 1",
        *(f"\n{name}: 1" for name in ("interrupted", "finals_left_out", "without_task")),
        "videos_copied: 2",
    ):
        assert f"{line}\n" in done.stdout
    assert "left out: chat (it holds JSON)" in done.stderr
    assert "1 of 3 episodes are not in the dataset; the commonest cause: no steps" in done.stderr
    out = Exported(tmp_path / "out")
    assert out.shown() == out.column("action") == out.column("index") == list(range(20))
    assert out.column("observation.state") == [[t, 2 * t] for t in range(20)]
    assert [out.tasks[n] for n in out.column("task_index")] == ["lift"] * 10 + [""] * 10
    assert [(e["dataset_from_index"], e["dataset_to_index"]) for e in out.episodes] == [
        (0, 10),
        (10, 20),
    ]
    assert out.stats["observation.state"]["mean"] == [9.5, 19]
    assert out.episodes[1]["stats/action/min"] == [10]
    pixels = np.asarray(lossy_column(range(10))) / 255
    mean = out.episodes[0][f"stats/{FRONT}/mean"]
    assert np.ravel(mean) == pytest.approx(pixels.mean(axis=(0, 1, 2)), abs=0.01)
    assert np.shape(mean) == (3, 1, 1)


@pytest.mark.parametrize(("setting", "fps"), [("h264", 30), ("av1", 29.97), ("jpeg", 7)])
def test_video_is_copied_also_from_parts_that_are_cut_between_keyframes(
    export, monkeypatch, no_encoding, setting, fps
):
    episodes = [lossy_episode(range(n, n + 50), setting, str(n)) for n in (0, 50)]
    monkeypatch.setattr(copying, "_HELD_BYTES", 1000)
    monkeypatch.setattr("collector.dataset.windows._WHOLE_BYTES", 0)
    no_encoding()
    out = export([part for each in episodes for part in split(each, 700)], fps=fps, lossless=True)
    assert out.shown() == list(range(100))
    assert (out.report.videos_copied, out.report.videos_encoded) == (2, 0)
    assert Fraction(str(out.info["fps"])) == Fraction(str(fps))


def test_only_the_episodes_that_cannot_be_copied_are_encoded(export):
    columns = [
        lossy_column(range(9)),
        lossy_column(range(9, 27))[::2],
        np.asarray(lossy_column(range(27, 36))),
        lossy_column(range(36, 47), "av1")[2:],
    ]
    out = export([episode(n, {"front": column}) for n, column in enumerate(columns)])
    assert out.shown() == [number for column in columns for number in shown(column)]
    assert (out.report.videos_copied, out.report.videos_encoded) == (2, 2)


def test_late_frames_are_found_since_files_are_short_and_a_long_episode_starts_its_own(export):
    starts = [0, 60, 120, 180, 600, 630]
    out = export(
        [lossy_episode(range(a, b), id=str(a)) for a, b in pairwise(starts)],
        fps=0.13,
    )
    assert out.shown() == list(range(630))
    assert [each[f"videos/{FRONT}/file_index"] for each in out.episodes] == [0, 0, 1, 2, 3]


def test_full_files_end_between_episodes(export, monkeypatch):
    monkeypatch.setattr(tables, "DATA_MEGABYTES", 0)
    monkeypatch.setattr(tables, "_GROUP_BYTES", 0)
    monkeypatch.setattr("collector.lerobot.writer._LISTED_AT_ONCE", 1)
    monkeypatch.setattr(video_export, "VIDEO_MEGABYTES", 0)
    monkeypatch.setattr("collector.lerobot.names.FILES_IN_CHUNK", 2)
    out = export([lossy_episode(range(n, n + 5), id=str(n)) for n in (0, 5, 10)])
    assert out.shown() == out.column("t") == list(range(15))
    for kind in ("data", "meta/episodes", f"videos/{FRONT}"):
        places = [(e[f"{kind}/chunk_index"], e[f"{kind}/file_index"]) for e in out.episodes]
        assert places == [(0, 0), (0, 1), (1, 0)]
        assert len(list(out.root.glob(f"{kind}/chunk-001/file-000.*"))) == 1


def test_exact_images_become_video_unless_it_is_to_be_lossless(export):
    out = export([episode(0, {"obs": images(range(9)).transpose(0, 3, 1, 2)})])
    assert out.shown("observation.image") == list(range(9))
    assert out.report.features == {"observation.image": "video [32, 128, 3]"}


@pytest.mark.parametrize(
    ("shape", "lossless"), [((32, 40, 3), True), ((33, 40, 3), False), ((32, 40), False)]
)
def test_lossless_odd_and_grey_images_are_exact_and_import_again(export, shape, lossless):
    noise = np.random.default_rng(0).integers(256, size=(5, *shape), dtype=np.uint8)
    out = export([episode(0, {"front": noise})], lossless=lossless)
    assert_same(out.pictures(), noise)
    assert_same(join(parts_in(out.root)).steps[FRONT], noise.reshape(5, *shape[:2], -1))


def test_lossy_images_of_an_odd_size_are_not_padded(export):
    column = encode_images(encoder_for("front", "h264"), images(range(5))[:, :31])
    assert_same(export([episode(0, {"front": column})]).pictures(), np.asarray(column))


@pytest.mark.parametrize(
    ("fields", "pairs", "features"),
    [
        ("obs actions done", [], "observation.state action next.done"),
        ("obs.goal obs.qpos", [], "observation.goal observation.state"),
        ("obs.a obs.b", [], "observation.a observation.b"),
        ("obs observation.state", [], "obs observation.state"),
        ("done terminated", [], "next.done terminated"),
        ("timestamp index task a/b", [], "recorded.timestamp recorded.index recorded.task a_b"),
        ("obs x", [" x = observation.state"], "obs observation.state"),
        ("info.a info.b x", ["info.b=b", "info="], "- b x"),
    ],
)
def test_names_are_guessed_kept_or_given(export, fields, pairs, features):
    out = export([episode(0, {name: np.ones((3, 2)) for name in fields.split()})], *pairs)
    assert [out.report.mapping.get(name, "-") for name in fields.split()] == features.split()
    assert set(out.report.mapping.values()) <= out.rows[0].keys() & out.info["features"].keys()


def test_vectors_with_one_name_are_joined_and_a_text_field_gives_each_steps_task(export):
    steps = {"arm": np.float32([[1, 2], [3, 4]]), "grip": np.int8([5, 6]), "say": ragged("ab")}
    out = export([episode(0, steps, task_id="c")], "grip=action", "arm=action", "say=task")
    assert out.column("action") == [[5, 1, 2], [6, 3, 4]]
    assert out.tasks == out.episodes[0]["tasks"] == ["a", "b"]
    assert out.column("task_index") == [0, 1]


@pytest.mark.parametrize(
    ("pairs", "fps", "said"),
    [
        (["obs"], 30, "--map takes FIELD=FEATURE"),
        (["nope=x"], 30, "there is no field 'nope'"),
        (["gird=x"], 30, "there is no field 'gird'; the nearest is 'grid'"),
        (["obs=a", "obs=b"], 30, "twice"),
        (["obs=index"], 30, "keeps the name index"),
        (["obs=../../x"], 30, "no slash"),
        (["obs=task"], 30, "task takes text"),
        (["obs=x", "grid=x"], 30, "only numbers and vectors join"),
        (["odd=x"], 30, "cannot hold 'odd': its shape varies"),
        (["obs=", "grid="], 30, "there is no field to export"),
        ([], None, "give --fps"),
        ([], 0, "--fps must be from"),
        ([], float("nan"), "--fps must be from"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_nothing(export, tmp_path, pairs, fps, said):
    steps = {"obs": np.ones(2), "grid": np.ones((2, 2, 2)), "odd": ragged([np.ones(1), np.ones(2)])}
    with pytest.raises(UsageError, match=said):
        export([episode(0, steps)], *pairs, fps=fps)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_an_episode_that_differs_in_an_observation_is_skipped_and_another_field_is_left_out(export):
    def played(n, width=2, **more):
        return episode(n, {"obs": np.full((2, width), n), "reward": np.full(2, n), **more})

    out = export(
        [played(0, note=np.ones(2)), played(1, 3), played(2.5), played(3, note=np.ones(2))]
    )
    assert out.report.skipped == {"'obs': it has another shape than most": 1}
    assert out.report.fields_left_out == {"note": "it is absent from a whole episode"}
    assert out.column("next.reward") == [0, 0, 2.5, 2.5, 3, 3]
    assert out.column("episode_index") == [0, 0, 1, 1, 2, 2]


def test_every_kind_of_field_is_exported_or_named(export):
    out = export([whole := every_kind()])
    leaves = collector.trajectory.flatten(whole.steps)
    names = {".".join(map(str, p)) for p, leaf in leaves.items() if hasattr(leaf, "dtype")}
    assert out.report.mapping.keys() | out.report.fields_left_out.keys() == names
    assert len(out.rows) == len(whole)


def test_values_come_back_exactly_from_an_export(export):
    steps = {
        "grid": np.arange(24, dtype=np.int16).reshape(2, 3, 4),
        "large": np.array([1, 2**64 - 1], np.uint64),
        "flags": np.array([[True, False]] * 2),
        "words": ragged(["é", ""]),
        "wild": np.array([np.nan, np.inf]),
    }
    out = export([episode(0, steps | {"half": np.array([0.5, 3], ml_dtypes.bfloat16)})])
    again = join(parts_in(out.root)).steps
    assert_same({name: again[name] for name in steps}, steps)
    assert_same(again["half"], np.float32([0.5, 3]))
    json.dumps(out.stats, allow_nan=False)


@pytest.mark.parametrize("skip", [False, True])
def test_an_episode_with_a_gap_becomes_two_unless_interrupted_ones_are_skipped(export, skip):
    first, _, *others = split(lossy_episode(range(60)), 900)
    out = export([first, *others, lossy_episode([99], id="whole")], skip_interrupted=skip)
    kept = [] if skip else [t for part in (first, *others) for t in part.steps["t"]]
    assert out.shown() == out.column("t") == [99, *kept]
    counts = out.report.episodes, out.report.split_at_gaps, out.report.interrupted
    assert (counts, out.report.skipped) == (
        ((1, 0, 0), {"interrupted": 1}) if skip else ((3, 1, 1), {})
    )


@pytest.mark.parametrize(("version", "copied"), [("v2.1", 3), ("v3.0", 0)])
def test_reordered_video_from_an_import_is_copied_unless_it_is_cut(
    export, tmp_path, monkeypatch, version, copied
):
    monkeypatch.setattr(copying, "_HELD_BYTES", 500)
    monkeypatch.setattr("collector.dataset.windows._WHOLE_BYTES", 0)
    monkeypatch.setattr("collector.lerobot.parts.PART_BYTES", 600)
    out = export(parts := parts_in(write_dataset(tmp_path / "in", version)), fps=None)
    assert len(parts) > len(LENGTHS)
    assert out.shown(CAMERA) == list(range(sum(LENGTHS)))
    assert out.report.videos_copied == copied
    assert (out.info["fps"], out.info["robot_type"]) == (16, "arm")
    assert out.info["features"]["observation.state"]["names"] == ["elbow", "wrist"]
    assert out.report.mapping == {name: name for name in ("observation.state", "action", CAMERA)}


def test_reordered_video_stays_in_order_beside_an_exact_camera_that_is_filled(
    export, tmp_path, monkeypatch
):
    monkeypatch.setattr("collector.lerobot.filling._VALUES_AT_ONCE", 3 * 32 * 32)
    parts = parts_in(write_dataset(tmp_path / "in", "v2.1"))
    for part in parts:
        part.steps["depth"] = ragged([np.ones((32, 32)), *[None] * (len(part) - 1)])
    out = export(parts, fill_frames=True)
    assert out.shown(CAMERA) == list(range(sum(LENGTHS)))
    assert out.report.frames_filled == sum(LENGTHS) - len(parts)


def test_the_public_dataset_survives_export_and_import(export, real_data, no_encoding):
    no_encoding()
    before = parts_in(real_data / "lerobot/g1_v30")
    out = export(before, fps=None)
    for again, part in zip(parts_in(out.root), before, strict=True):
        # An id has a digest of all the values, and of the packets.
        assert (again.id, again.task_id) == (part.id, part.task_id)
    theirs = json.loads((real_data / "lerobot/g1_v30/meta/stats.json").read_text())
    for name, error in (("action", 1e-5), ("observation.images.cam_high", 0.01)):
        for key in ("mean", "std"):
            assert np.allclose(out.stats[name][key], theirs[name][key], atol=error)


def test_memory_does_not_follow_the_size_of_an_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "_HELD_BYTES", 1 << 18)
    monkeypatch.setattr("collector.dataset.windows._WHOLE_BYTES", 0)
    monkeypatch.setattr("collector.dataset.batches._CACHED_BYTES", 0)
    monkeypatch.setattr("collector.lerobot.statistics._SAMPLED_VALUES", 1000)
    noise = np.random.default_rng(0).integers(256, size=(16, 128, 128, 3), dtype=np.uint8)
    steps = {"copied": encode_images(encoder_for("x", "h264?crf=1"), noise), "raw": noise // 255}
    peaks = []
    for count in (4, 40):
        parts = (
            episode(0, steps, part=n, first_step=16 * n, last=n == count - 1) for n in range(count)
        )
        data = collector.Dataset(write(tmp_path / f"data-{count}", parts))
        tracemalloc.start()
        try:
            export_lerobot(data, tmp_path / f"out-{count}", 30)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] - peaks[0] < 36 * steps["copied"].nbytes / 2


def test_a_killed_export_leaves_no_dataset_and_the_next_one_starts_afresh(tmp_path):
    whole = episode(0, {"front": images(range(400))})
    write(tmp_path / "data", [replace(whole, id=str(n)) for n in range(12)])
    args = ["export", "lerobot", tmp_path / "data", "--out", tmp_path / "out", "--fps", "30"]
    with subprocess.Popen([*COMMAND, *args]) as process:
        wait_for(lambda: list(tmp_path.glob(".out*/videos/*/*/*")))
        process.kill()
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.rglob("info.json"))
    assert run(*args, "--limit", 1, "--map", "front=side").returncode == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out"]
    assert not (tmp_path / "out/videos" / FRONT).exists()
    assert "already exists" in run(*args).stderr


@pytest.mark.parametrize(("rows", "error"), [(1000, 1e-6), (1_000_000, 0.03)])
def test_statistics_are_those_of_numpy_over_the_finite_values(rows, error):
    random = np.random.default_rng(0)
    values = np.sort(random.normal([0, 1e8, 0], size=(rows, 3)), axis=0)
    values[::7, 2] = np.nan
    statistics = FeatureStatistics(3, random)
    for some in np.array_split(values, 13):
        statistics.add(some)
    result = statistics.result()
    assert result["count"] == [rows]
    for key in ("min", "max", "mean", "std"):
        assert result[key] == pytest.approx(getattr(np, f"nan{key}")(values, axis=0), abs=1e-4)
    for key in ("q01", "q10", "q50", "q90", "q99"):
        wanted = np.nanquantile(values, int(key[1:]) / 100, axis=0)
        assert result[key] == pytest.approx(wanted, abs=error)


@pytest.mark.parametrize("order", [1, -1])
def test_the_longest_name_in_a_map_wins_in_either_order(export, order):
    obs = {"arm": {"q": np.ones((2, 2)), "v": np.zeros((2, 1))}, "debug": {"a": np.ones((2, 3, 3))}}
    out = export([episode(0, {"obs": obs})], *["obs=observation.state", "obs.debug="][::order])
    assert out.column("observation.state") == [[1, 1, 0]] * 2
    assert list(out.report.fields_left_out) == ["obs.debug.a"]


def test_a_field_whose_name_only_begins_like_an_action_costs_no_episode(export):
    steps = {"action": np.ones(2)}
    out = export([episode(0, steps | {"action_noise": np.ones(2)}), episode(1, steps)])
    assert (out.report.episodes, list(out.report.fields_left_out)) == (2, ["action_noise"])


def dropping(setting):
    """Parts of an episode whose camera starts late, and later has no image for a whole part."""
    video, none = lossy_column([5, 6, 7], setting), [-1, -1]
    tables = [[none, video.table[0], none, video.table[1]], [none, video.table[2]]]
    early, late = (LossyImages(video.form, video.data, video.sizes, np.array(t)) for t in tables)
    parts, first = [], 0
    for n, (obs, length) in enumerate(
        [({}, 2), ({"front": early}, 4), ({}, 2), ({"front": late}, 2)]
    ):
        steps = {"obs": obs, "action": np.ones(length)}
        parts.append(episode(0, steps, part=n, first_step=first, last=n == 3))
        first += length
    return parts


@pytest.mark.parametrize(("setting", "lossless"), [("h264", False), ("av1", False), ("jpeg", True)])
def test_dropped_frames_are_filled_with_the_latest_image(export, setting, lossless):
    out = export(dropping(setting), fill_frames=True, lossless=lossless)
    numbers = shown(out.pictures()) if lossless else out.shown()
    assert numbers == [0, 0, 0, 5, 5, 6, 6, 6, 6, 7]
    assert (out.report.frames_filled, out.report.videos_copied) == (7, 0)


def test_a_camera_that_drops_frames_is_not_filled_unasked(export):
    report = export(dropping("h264")).report
    assert "--fill-frames" in report.fields_left_out["obs.front"]
    assert report.frames_filled == 0


def slow(image, values):
    """One episode's parts, with `image` times each value. A part of only None lacks the field."""
    parts, first = [], 0
    for n, some in enumerate(values):
        column = ragged([value and (image * value).astype(image.dtype) for value in some])
        steps = {"obs": {"slow": column} if any(some) else {}, "action": np.ones(len(some))}
        parts.append(episode(0, steps, part=n, first_step=first, last=n == len(values) - 1))
        first += len(some)
    return parts


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((32, 32), "u2"), ((32, 32, 1), "f4"), ((32, 32), "?"), ((32, 32, 4), "u1"), ((32, 32), "u1")],
)
def test_exact_images_are_filled_too(export, monkeypatch, shape, dtype, in_parts):
    if in_parts:
        monkeypatch.setattr("collector.dataset.windows._WHOLE_BYTES", 0)
    image = np.random.default_rng(0).integers(9, size=shape).astype(dtype)
    values = [[None], [None, 5, None], [None, None], [6, 7], [None]]
    out = export(slow(image, values), fill_frames=True)
    wanted = np.stack([(image * n).astype(dtype) for n in (0, 0, 5, 5, 5, 5, 6, 7, 7)])
    again = join(parts_in(out.root)).steps[out.report.mapping["obs.slow"]]
    assert_same(again.reshape(wanted.shape), wanted)
    assert out.report.frames_filled == 6


def test_a_rare_exact_image_is_filled_in_bounded_memory_beside_copied_video(export):
    picture = np.kron(images([9])[0], np.ones((8, 8, 1), np.uint8))
    steps = {"front": lossy_column(range(200)), "side": ragged([picture, *[None] * 199])}
    tracemalloc.start()
    try:
        out = export([episode(0, steps)], fill_frames=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * picture.nbytes / 2
    assert out.shown() == list(range(200))
    assert (out.report.frames_filled, out.report.videos_copied) == (199, 1)


@pytest.mark.parametrize(
    ("column", "fill", "why"),
    [
        ([np.ones((32, 32)), None], False, "--fill-frames would fill them"),
        ([np.ones((4, 4)), None], True, "absent on some steps"),  # a pose is no image
        ([np.ones((32, 32)), None, np.ones((32, 33))], True, "absent on some steps"),
        ([np.ones((32, 32), complex), None], True, "absent on some steps"),
    ],
)
def test_only_images_of_one_shape_are_filled_and_only_if_asked(export, column, fill, why):
    steps = {"x": ragged(column), "action": np.ones(len(column))}
    assert why in export([episode(0, steps)], fill_frames=fill).report.fields_left_out["x"]


@pytest.mark.parametrize("dead", [{}, {"front": Ragged.absent(2)}])
def test_an_episode_whose_camera_has_no_image_at_all_is_skipped_and_not_made_black(export, dead):
    cameras = [{"front": lossy_column([1, 2])}, dead]
    parts = [episode(n, {"action": np.ones(2), **each}) for n, each in enumerate(cameras)]
    report = export(parts, fill_frames=True).report
    assert report.skipped == {"'front': it is absent from a whole episode": 1}


@pytest.mark.parametrize(
    ("shape", "lossy", "lossless", "warns"),
    [
        ((33, 40, 3), True, False, True),
        ((33, 40, 3), False, False, True),
        ((8, 40, 3), True, True, True),
        ((32, 40, 3), True, False, False),
        ((33, 40, 3), False, True, False),  # an even one would be PNG too
        ((33, 40), False, False, False),
    ],
)
def test_a_camera_that_is_png_only_for_its_size_gets_a_warning(
    export, shape, lossy, lossless, warns
):
    column, said = np.zeros((2, *shape), np.uint8), []
    column = encode_images(encoder_for("front", "h264"), column) if lossy else column
    steps = {"front": column, "state": np.ones((2, 2)), "action": np.ones(2)}
    export([episode(0, steps)], lossless=lossless, warn=said.append)
    assert [f"{shape[0]} x 40" in each and "even" in each for each in said] == [True] * warns


def test_a_dataset_with_no_action_or_state_gets_a_warning_whose_flags_mend_it(tmp_path):
    arms = {"left": np.ones((2, 2)), "right arm": np.zeros((2, 1))}
    steps = {"obs": arms | {"grid": np.ones((2, 3, 3))}, "action": arms, "reward": np.ones(2)}
    args = ["export", "lerobot", write(tmp_path / "data", [episode(0, steps)]), "--fps", 30]
    warnings = run(*args, "--out", tmp_path / "a").stderr.splitlines()
    flags = [flag for line in warnings for flag in shlex.split(line[line.index("--map") :])]
    assert run(*args, "--out", tmp_path / "b", *flags).stderr == ""
    out = Exported(tmp_path / "b")
    assert out.column("action") == out.column("observation.state") == [[1, 1, 0]] * 2


def test_a_reader_that_is_given_an_export_names_the_command_that_imports_it(export):
    with pytest.raises(UsageError, match="collector import lerobot"):
        collector.Dataset(export([episode(0, {"action": np.ones(2)})]).root)


def test_the_episode_of_a_killed_actor_is_counted_and_can_be_closed_and_exported(tmp_path):
    parts = [lossy_episode(range(4), id="a"), lossy_episode(range(4, 7), id="b", last=False)]
    data, closed = write(tmp_path / "data", parts), tmp_path / "closed"
    done = run("export", "lerobot", data, "--out", tmp_path / "a", "--fps", 30, "--map", "t=")
    assert "unfinished_left_out: 1\n" in done.stdout
    assert "--map" in done.stdout
    assert "fields are left out" not in done.stderr  # that was asked for
    for said in (done.stderr, run("export", "parquet", data, "--out", tmp_path / "p").stderr):
        assert "left out 1 unfinished episode" in said
    assert run("import", "folder", data, "--unfinished", "--out", closed).returncode == 0
    assert export_lerobot(collector.Dataset(closed), tmp_path / "b", 30).interrupted == 1
    assert Exported(tmp_path / "b").shown() == list(range(7))
