"""Tables with several cameras, and videos that hold several episodes."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from collector import FrameCache
from collector.errors import CollectorError
from collector.stages.frames import check
from collector.stages.frames.cache import FILES
from collector.stages.frames.contact_sheet import draw_contact_sheet
from tests.support.processes import run
from tests.support.videos import number_in, write_table, write_video

CAMERAS = {"video_column": ("front", "wrist")}
EVERY_QUARTER = {"offsets": (-2, -1, 0), "frame_in_cell": (0, 1, 2, 3), "allow_current_frame": True}


def shown(sample):
    """The number that each slot's picture shows, or -1 where it is masked."""
    pictures = sample["rgb"].reshape(-1, *sample["rgb"].shape[-3:])
    numbers = np.reshape([number_in(picture) for picture in pictures], sample["mask"].shape)
    assert np.array_equal(np.where(sample["mask"], numbers, -1), sample["frame_index"])
    return sample["frame_index"].tolist()


def test_each_camera_has_the_slots_of_its_own_video(build, videos, tmp_path):
    write_video(videos / "slow.mp4", 80, rate=8)
    rows = [("a.mp4", "slow.mp4", 1, "up"), ("slow.mp4", "a.mp4", 3, "down")]
    cache = build(rows, "front,wrist,time,move", offsets=(-8, -1), **CAMERAS)
    assert cache.cameras == ("front", "wrist")
    assert [shown(sample) for sample in cache] == [[[-1, 14], [-1, 7]], [[9, 23], [18, 46]]]
    assert cache.origin(0) == {"video": ["a.mp4", "slow.mp4"], "time": 1}
    assert (cache.audit["slots"], cache.audit["masked_slots"]) == (8, 2)
    batch = torch.utils.data.default_collate(list(cache))
    assert (batch["rgb"].shape, batch["labels"]) == (
        (2, 2, 2, 3, 16, 128),
        {"move": ["up", "down"]},
    )
    draw_contact_sheet(cache.path, tmp_path / "sheet.png")
    sheet = np.asarray(Image.open(tmp_path / "sheet.png")).transpose(2, 0, 1)
    assert [number_in(sheet[:, y : y + 16, 140:268]) for y in range(34, 224, 56)] == [14, 7, 23, 46]


def test_only_a_cache_of_several_cameras_needs_the_new_version(build):
    rows, header = [("a.mp4", "b.mp4", 1)], "front,wrist,time"
    assert check.inspect(build(rows, header, video_column="front").path)["version"] == 1
    assert check.inspect(build(rows, header, **CAMERAS).path)["version"] == 2


@pytest.mark.parametrize("options", [{}, {"max_samples": 2}])
def test_a_sample_needs_every_camera_and_is_counted_once(build, videos, options):
    write_video(videos / "short.mp4", 32)
    (videos / "bad.mp4").write_bytes(b"nothing")
    rows = [
        ("a.mp4", "short.mp4", 1),
        ("a.mp4", "short.mp4", 5),
        ("a.mp4", "short.mp4", 50),
        ("a.mp4", "bad.mp4", 6),
        ("a.mp4", "gone.mp4", 7),
        ("b.mp4", "b.mp4", 2),
    ]
    options = options | CAMERAS | {"offsets": (-1,)}
    cache = build(rows, "front,wrist,time", **options)
    assert [shown(sample) for sample in cache] == [[[14], [14]], [[30], [30]]]
    missing = {"missing video": 1, "time past the end": 2, "unreadable video": 1}
    assert (cache.audit["missing"], cache.audit["cell_range"]) == (missing, [4, 8])
    counts = [(video["kept"], video["requested"]) for video in cache.audit["videos"].values()]
    assert counts == [(1, 5), (1, 3), (0, 1), (0, 1), (1, 1)]
    spread = build(rows, "front,wrist,time", out="spread", run={"workers": 2}, **options)
    for name in FILES:
        assert (cache.path / name).read_bytes() == (spread.path / name).read_bytes()


def test_no_sample_sees_the_episode_before_its_own(build):
    # The second episode's first row is neither first in the table nor chosen.
    rows = [("a.mp4", 5.5, "y", 1), ("a.mp4", 4.75, "x", 1), ("a.mp4", 5, "y", 0)]
    rows += [("a.mp4", 0, "x", 0), ("b.mp4", 3, "y", 0), ("b.mp4", 5, "y", 1), ("a.mp4", 1, "", 1)]
    cache = build(rows, "video,time,take,use", episode_column="take", where=(("use", "1"),))
    assert [shown(s) for s in cache] == [[-1, -1, 82, 86], [46, 62, 70, 74], [50, 66, 74, 78]]
    assert cache.audit["missing"] == {"empty episode": 1}


@pytest.mark.parametrize("rounded", [float, np.float32, lambda s: int(s * 1000) / 1000])
def test_with_start_times_an_episode_gives_what_a_file_of_its_own_would(build, videos, rounded):
    write_video(videos / "both.mp4", 120, rate=30)
    write_video(videos / "own.mp4", 49, rate=30)
    times = [step / 30 for step in range(49)]
    own = build([("own.mp4", time) for time in times], out="own", **EVERY_QUARTER)
    rows = [("both.mp4", time, float(rounded(71 / 30))) for time in times]
    shared = build(rows, "video,time,from", start_column="from", **EVERY_QUARTER)
    assert len(shared) == 49
    for alone, sample in zip(own, shared, strict=True):
        assert shown(sample) == [frame + 71 if frame >= 0 else -1 for frame in shown(alone)]


def test_each_camera_may_have_its_own_start(build):
    rows = [("a.mp4", "b.mp4", 0.5, *starts) for starts in [(2, 7), (9.75, 0), (0, 99), (0, "NA")]]
    options = CAMERAS | {"offsets": (-4, -1)}
    cache = build(rows, "front,wrist,time,f,w", start_column=("f", "w"), **options)
    assert [shown(sample) for sample in cache] == [[[-1, 38], [-1, 118]]]
    assert cache.audit["missing"] == {"start not a time": 1, "time past the end": 2}
    cache = build(rows[:1], "front,wrist,time,f,w", start_column="f", **options)
    assert shown(cache[0]) == [[-1, 38], [-1, 38]]
    with pytest.raises(CollectorError, match="row 5 has w nan"):
        build(rows, "front,wrist,time,f,w", start_column="w", strict=True, **options)


def test_the_command_warns_of_a_shared_video_and_takes_the_flags(videos, tmp_path):
    rows = [("a.mp4", "b.mp4", 0, 0), ("a.mp4", "b.mp4", 5, 1)]
    table = write_table(tmp_path / "t.csv", rows, "video,wrist,time,episode_index")
    arguments = ["frames", "--samples", table, "--videos", videos, "--out", tmp_path / "cache"]
    result = run(*arguments, "--max-episodes", 1)
    assert result.returncode == 0
    assert "--max-episodes is for SOURCE" in result.stderr
    assert "'a.mp4' has several values of 'episode_index'" in result.stderr
    cameras = ["--video-column", "video", "--video-column", "wrist"]
    result = run(*arguments, *cameras, "--episode-column", "episode_index", "--json")
    assert (result.stderr, json.loads(result.stdout)["masked_slots"]) == ("", 16)
    assert FrameCache(tmp_path / "cache").cameras == ("video", "wrist")


def test_the_episodes_of_a_real_lerobot_video(build, real_data, tmp_path):
    root, camera = real_data / "lerobot/g1_v30", "videos/observation.images.cam_high"
    episodes = pq.read_table(root / "meta/episodes/chunk-000/file-000.parquet")
    steps = pq.read_table(root / "data/chunk-000/file-000.parquet").slice(219, 8)
    starts = episodes[f"{camera}/from_timestamp"].take(steps["episode_index"])
    steps = steps.append_column("start", starts)
    pq.write_table(steps.append_column("video", pa.array(["file-000.mp4"] * 8)), tmp_path / "t")
    cache = build(
        tmp_path / "t",
        folder=root / camera / "chunk-000",
        time_column="timestamp",
        start_column="start",
        cell_seconds=1 / 30,
        offsets=(-2, -1),
    )
    assert [sample["frame_index"].tolist() for sample in cache][:5] == [
        [217, 218],
        [218, 219],
        [-1, -1],
        [-1, 221],
        [221, 222],
    ]
    assert cache[0]["labels"]["action"].dtype == np.float32
