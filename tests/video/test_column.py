"""A lossy field as a sequence, and its way out of and into MP4 files."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from collector.client.lossy import encode_images, encoder_for
from collector.errors import DamagedData
from collector.trajectory import LossyImages, Ragged, Trajectory, join, split
from collector.trajectory.parts import concatenate
from collector.video import decoding
from collector.video.mp4 import Mp4Writer
from collector.video.reading import Video
from tests.support.trajectories import ragged
from tests.support.videos import (
    SIZE,
    lossy_column,
    lossy_episode,
    number_in,
    numbered,
    plain_decode,
    shown,
    write_video,
)

CODECS = ["h264", "av1", "jpeg"]
X265 = "keyint=12:min-keyint=12:bframes=3:b-adapt=0:scenecut=0:log-level=0"
FILES = {
    "reordered": {},
    "open groups": {"options": {"x264-params": "keyint=12:bframes=3:b-adapt=0:open-gop=1"}},
    "hevc": {"codec": "libx265", "options": {"x265-params": X265}},
    "av1 file": {"codec": "libsvtav1", "options": {"g": "16", "preset": "11"}},
}


def copied(path, frames):
    return LossyImages.of_packets(*Video.listed(path).copy(np.array(frames)))


@pytest.fixture(scope="module", params=[*CODECS, *FILES])
def column(request, tmp_path_factory):
    """Step t shows t, for 40 steps."""
    if request.param in CODECS:
        return lossy_column(range(40), request.param)
    options = FILES[request.param]
    return copied(write_video(tmp_path_factory.mktemp("v") / "v.mp4", 40, **options), range(40))


@pytest.fixture
def decoded(monkeypatch):
    """The number of each packet that has been given to a decoder."""
    numbers, make = [], decoding._packet
    monkeypatch.setattr(decoding, "_packet", lambda data, n: numbers.append(n) or make(data, n))
    return numbers


def part(field):
    return Trajectory(id="e", actor_id="a", steps={"x": field})


def test_it_indexes_as_an_array_does(column):
    whole = np.asarray(column)
    assert (whole.shape, whole.dtype) == (column.shape, column.dtype) == ((40, *SIZE, 3), np.uint8)
    assert shown(whole) == shown(column) == list(range(40))
    keys = [*range(-2, 40), np.int64(7), [9, 3, 9], np.arange(40) % 7 == 0, [[1, 2], [30, 0]], []]
    keys += [np.s_[::-1], np.s_[5:30:4], np.s_[9:9], np.s_[3, 1:4], np.s_[2:6, :, :, 0]]
    for key in [*keys, np.s_[..., 0]]:
        np.testing.assert_array_equal(np.asarray(column[key]), whole[key], strict=True)
    with pytest.raises(IndexError):
        column[40]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 40), max_size=4).map(sorted))
def test_any_cut_decodes_by_itself_and_joins_again(column, cuts):
    spans = list(zip([0, *cuts], [*cuts, 40], strict=True))
    pieces = [pickle.loads(pickle.dumps(column[start:stop])) for start, stop in spans]
    assert [shown(piece) for piece in pieces] == [list(range(*span)) for span in spans]
    assert shown(concatenate(list(map(part, pieces))).steps["x"]) == list(range(40))


def test_cutting_and_joining_decode_nothing_and_give_the_same_packets(decoded):
    whole = lossy_episode(range(40))
    parts = list(split(whole, 700))
    assert len(parts) > 3
    assert any(len(p.steps["obs"]["front"].sizes) > len(p) for p in parts)
    joined, before = join(parts[::-1]).steps["obs"]["front"], whole.steps["obs"]["front"]
    assert (joined.packets(), joined.table.tolist()) == (before.packets(), before.table.tolist())
    assert not decoded


def test_a_step_decodes_only_from_its_keyframe_and_a_loop_each_packet_once(decoded):
    column = lossy_column(range(40))
    assert shown([column[22]]) == [22]
    assert decoded == [20, 21, 22]
    decoded.clear()
    list(column)
    assert decoded == list(range(40))


def test_steps_without_an_image_are_none():
    steps = [None, numbered(1), None, None, numbered(4), None]
    column = encode_images(encoder_for("x", "h264"), ragged(steps))
    joined = concatenate([part(Ragged.absent(2)), part(column)]).steps["x"]
    assert isinstance(joined, LossyImages)
    want = [None, None, None, 1, None, None, 4, None]
    assert shown(joined) == shown(np.asarray(joined)) == shown(Ragged.of(joined)) == want
    assert (joined[0], shown(joined[4:6])) == (None, [None, None])


def test_parts_that_were_stored_in_different_ways_join_as_images():
    columns = [lossy_column([0, 1]), lossy_column([2], "jpeg"), numbered(3)[None]]
    assert shown(concatenate(list(map(part, columns))).steps["x"]) == [0, 1, 2, 3]


def test_threads_and_abandoned_loops_do_not_disturb_one_another():
    column = lossy_column(range(40))
    next(begun := iter(column))
    with ThreadPoolExecutor(4) as pool:
        assert shown(pool.map(column.__getitem__, [*range(40)] * 5)) == [*range(40)] * 5
    assert shown(begun) == list(range(1, 40))


@pytest.mark.parametrize("codec", CODECS)
def test_packets_that_are_no_video_raise(codec):
    good = lossy_column(range(3), codec)
    bad = LossyImages.of_packets(good.form, [b"junk" * 9] * 3, good.table)
    with pytest.raises(DamagedData, match="lossy field"):
        bad[1]
    larger = LossyImages(good.form._replace(shape=(99, 128, 3)), good.data, good.sizes, good.table)
    with pytest.raises(DamagedData, match="smaller frame"):
        larger[0]
    assert shown(good) == [0, 1, 2]


@pytest.mark.parametrize("table", [[[0, 2]], [[1, 0]], [[-1, 0]], [[-2, -2]]])
def test_a_table_must_name_packets_that_exist(table):
    with pytest.raises(DamagedData, match="do not fit"):
        LossyImages.of_packets(lossy_column([0]).form, [b"a", b"b"], table)


def test_its_bytes_are_an_ordinary_video(column):
    with av.open(io.BytesIO(b"".join(column.packets()))) as file:
        assert shown(f.to_ndarray(format="rgb24") for f in file.decode(video=0)) == [*range(40)]


def test_a_packet_of_jpeg_is_an_ordinary_image():
    packets = lossy_column(range(3), "jpeg").packets()
    assert shown(np.asarray(Image.open(io.BytesIO(packet))) for packet in packets) == [0, 1, 2]


@pytest.mark.parametrize("name", FILES)
def test_a_piece_of_a_file_is_copied_exactly(tmp_path, name):
    path = write_video(tmp_path / "v.mp4", 60, **FILES[name])
    pictures = np.stack(plain_decode(path, SIZE)[1]).transpose(0, 2, 3, 1)
    for frames in (range(11, 38), range(47, 60), [30, 30, 33]):
        column = copied(path, frames)
        assert len(column.sizes) < 50
        np.testing.assert_array_equal(column, pictures[list(frames)])


def test_real_av1_is_copied_exactly(real_data):
    (path,) = (real_data / "lerobot/g1_v30").rglob("*.mp4")
    (want,) = Video.listed(path).pictures(np.array([230]), (480, 640))
    np.testing.assert_array_equal(copied(path, range(221, 498))[9], want.transpose(1, 2, 0))


def test_fields_are_copied_end_to_end_into_an_mp4_file(column, tmp_path):
    writer = Mp4Writer(path := tmp_path / "out.mp4", column.form, 30)
    assert [writer.add(column.packets(), column.table) for _ in range(2)] == [0, 40]
    assert writer.add(column[::2].packets(), column[::2].table) is None
    writer.close()
    times, pictures = plain_decode(path, SIZE)
    assert [time * 30 for time in times] == list(range(80))
    assert list(map(number_in, pictures)) == [*range(40)] * 2
    assert list(map(number_in, Video.listed(path).pictures(np.array([63]), SIZE))) == [23]


def test_the_frames_before_a_slice_are_copied_with_it(tmp_path):
    piece = lossy_column(range(20))[6:11]
    writer = Mp4Writer(path := tmp_path / "out.mp4", piece.form, 30)
    assert writer.add(piece.packets(), piece.table) == 2
    writer.close()
    assert list(map(number_in, plain_decode(path, SIZE)[1])) == [4, 5, 6, 7, 8, 9, 10]
