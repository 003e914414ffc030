"""Every slot holds what a plain full decode gives."""

from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from collector.stages.frames.settings import VideoSettings
from collector.video import reading as video_module
from collector.video.reading import Video
from tests.support.videos import (
    SIZE,
    expected_frames,
    number_in,
    numbered,
    plain_decode,
    write_video,
)

EVERY_QUARTER = {"offsets": (-3, -1, 0), "frame_in_cell": (0, 1, 2, 3), "allow_current_frame": True}
UNEVEN = np.cumsum(np.random.default_rng(0).choice([7, 33, 34, 120, 400], 300))
X265 = {"x265-params": "keyint=24:bframes=4:log-level=none:pools=none", "preset": "ultrafast"}
GENERATED = {
    "b-frames.mp4": {},
    "open-groups.mp4": {"options": {"x264-params": "keyint=24:open-gop=1:b-adapt=0:scenecut=0"}},
    "intra-refresh.mp4": {"options": {"x264-params": "keyint=24:intra-refresh=1"}},
    "variable-rate.mp4": {"stamps": UNEVEN, "rate": 1000},
    "variable-rate.mkv": {"stamps": UNEVEN, "rate": 1000},
    "late-start.mkv": {"stamps": range(80, 380)},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc.mp4": {"codec": "libx265", "options": X265},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "24", "deadline": "realtime"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "b-frames.avi": {},
    "b-frames.ts": {},
}


# Videos with the same traits and numbers of frames as the public ones.
MADE_UP = {
    "edit_list": {"stamps": range(-5, 25)},  # the muxer hides the frames before time 0
    "hevc": {"stamps": 10, "codec": "libx265", "options": X265},
    "late_start": {"stamps": range(8, 20)},
    "pusht": {"stamps": 161, "rate": 10},
    "rotated": {"stamps": 17, "prepare": lambda stream: stream.set_display_rotation(90)},
    "variable_rate": {"stamps": [0, 50, 100, 400, 450, 900, 950], "rate": 1000},
}


@pytest.fixture(params=["made-up", "real"])
def origin(request):
    return request.param


@pytest.fixture
def video_named(origin, request, tmp_path):
    """The path of a public video, or of one that is written to be like it."""
    if origin == "real":
        folder = request.getfixturevalue("real_data") / "video"
        return lambda name: folder / f"{name}.mp4"
    return lambda name: write_video(tmp_path / f"{name}.mp4", **MADE_UP[name])


@pytest.fixture
def pusht_table(origin, request):
    if origin == "real":
        path = request.getfixturevalue("real_data") / "trajectories/pusht.arrow"
        return pa.ipc.open_stream(path).read_all()
    return pa.table({"timestamp": (np.arange(161) / 10).astype(np.float32)})


@pytest.fixture
def compare(build, tmp_path):
    def run(path, times, dtype=np.float64, size=SIZE, **options):
        stored = np.array([float(time) for time in times], dtype)
        table = tmp_path / "samples.parquet"
        pq.write_table(pa.table({"video": [path.name] * len(times), "time": stored}), table)
        cache = build(table, folder=path.parent, size=size, strict=True, **options)
        starts, pictures = plain_decode(path, size)
        assert cache.audit["videos"][path.name]["frames"] == len(starts)
        for time, sample in zip(times, cache, strict=True):
            frames = expected_frames(time, starts, VideoSettings(**options))
            assert sample["frame_index"].tolist() == frames, time
            assert sample["mask"].tolist() == [frame >= 0 for frame in frames]
            for frame, rgb in zip(frames, sample["rgb"], strict=True):
                assert np.array_equal(rgb, pictures[frame] * (frame >= 0))
        return cache

    return run


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("name", GENERATED)
def test_generated_videos(compare, tmp_path, name, dense):
    path = write_video(tmp_path / name, **{"stamps": 300} | GENERATED[name])
    times = [Fraction(n, 100) for n in (range(0, 1800, 17) if dense else (1790, 610, 1215))]
    for sample in compare(path, times, **EVERY_QUARTER):
        shown = [number_in(rgb) for rgb in sample["rgb"][sample["mask"]]]
        assert shown == sample["frame_index"][sample["mask"]].tolist()


@pytest.mark.parametrize(
    ("name", "frames"),
    [
        ("edit_list", 25),
        ("hevc", 10),
        ("late_start", 12),
        ("pusht", 161),
        ("rotated", 17),
        ("variable_rate", 7),
    ],
)
def test_unusual_videos(compare, origin, video_named, name, frames):
    path = video_named(name)
    starts, _ = plain_decode(path, SIZE)
    times = [starts[-1] * Fraction(n, 50) for n in range(51)] + starts
    cache = compare(path, times, size=(48, 84), cell_seconds=0.04, **EVERY_QUARTER)
    facts = cache.audit["videos"][path.name]
    assert facts["frames"] == cache.audit["stored_frames"] == frames
    upright = (270, 480) if origin == "real" else SIZE
    assert name != "rotated" or (facts["width"], facts["height"]) == upright


def test_float32_times_find_their_own_frames_in_pusht(build, video_named, pusht_table, tmp_path):
    table = pusht_table.append_column("video", pa.array(["pusht.mp4"] * 161))
    pq.write_table(table, tmp_path / "t")
    options = {"offsets": (0,), "frame_in_cell": (3,), "allow_current_frame": True}
    cache = build(
        tmp_path / "t",
        folder=video_named("pusht").parent,
        time_column="timestamp",
        cell_seconds=0.1,
        **options,
    )
    assert [sample["frame_index"][0] for sample in cache] == list(range(161))


def test_float32_times_past_the_first_hour(compare, tmp_path):
    stamps = [*range(0, 37_000, 10), *range(37_000, 37_400)]
    path = write_video(tmp_path / "long.mp4", stamps, rate=10)
    times = [Fraction(n, 10) for n in (*range(0, 37_000, 997), *range(37_000, 37_400))]
    compare(path, times, np.float32, cell_seconds=0.1, **EVERY_QUARTER)


def test_at_16_fps_a_quarter_is_a_frame(build):
    sample = build([("a.mp4", 3.1)], offsets=(-8, -1), frame_in_cell=(3, 0))[0]
    assert [number_in(rgb) for rgb in sample["rgb"]] == [19, 16, 47, 44]


@pytest.mark.parametrize("size", [(192, 336), (84, 84), (33, 77), (48, 64), (24, 32)])
def test_resizing_keeps_white_grey_and_black(build, videos, size):
    with av.open(str(videos / "flat.mp4"), "w") as container:
        stream = container.add_stream("libx264", 4, {"qp": "0"}, height=48, width=64)
        for level in (255, 128, 0):
            picture = np.full((48, 64, 3), level, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode(None))
    sample = build([("flat.mp4", 0.75)], offsets=(-3, -2, -1), size=size)[0]
    assert [np.unique(rgb).tolist() for rgb in sample["rgb"]] == [[255], [128], [0]]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_turned_as_a_player_shows_them(build, videos, degrees, mirrored):
    def turn(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    write_video(videos / "turned.mp4", 16, prepare=turn)
    shown = np.rot90(numbered(6), degrees // 90)[:, :: -1 if mirrored else 1]
    sample = build([("turned.mp4", 0.5)], offsets=(-1,), size=shown.shape[:2])[0]
    assert np.array_equal(sample["rgb"][0].transpose(1, 2, 0) > 127, shown > 127)


def test_the_first_of_two_streams_is_taken(build, videos):
    with av.open(str(videos / "two.mkv"), "w") as container:
        streams = [container.add_stream("libx264", 16, height=h, width=128) for h in (16, 64)]
        for number in range(16):
            for stream, shown in zip(streams, (number, 999), strict=True):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered(shown))))
        for stream in streams:
            container.mux(stream.encode(None))
    assert number_in(build([("two.mkv", 0.5)], offsets=(-1,))[0]["rgb"][0]) == 6


@pytest.mark.parametrize("name", ["b-frames.mp4", "open-groups.mp4", "hevc.mp4", "vp9.webm"])
def test_long_gaps_are_jumped_and_nothing_is_decoded_twice(tmp_path, monkeypatch, name):
    path = write_video(tmp_path / name, 480, **GENERATED[name])
    decoded, decode = [], video_module._decode

    def spy(*arguments):
        return (decoded.append(frame.pts) or frame for frame in decode(*arguments))

    monkeypatch.setattr(video_module, "_decode", spy)
    wanted = [119, 120, 130, 407]
    pictures = Video.listed(path).pictures(np.array(wanted), SIZE)
    assert [number_in(picture) for picture in pictures] == wanted
    assert decoded == sorted(set(decoded))
    assert len(decoded) < 100
