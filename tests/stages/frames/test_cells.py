import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from collector.stages.frames.cells import Moments, cells_of, frames_for, tolerances_of
from collector.stages.frames.settings import VideoSettings
from collector.video.timeline import Timeline

DTYPES = st.sampled_from([np.float16, np.float32, np.float64])


def cells(times, dtype, length):
    times = np.asarray(times, np.float64)
    return cells_of(times, tolerances_of(times, dtype, length), length).tolist()


@settings(max_examples=500)
@given(
    time=st.just(0.0) | st.floats(0, 3) | st.floats(0, 60_000),
    dtype=DTYPES,
    length=st.sampled_from([0.001, 0.1, 0.25, 1 / 30]) | st.floats(0.001, 100),
    near=st.lists(st.floats(-2, 2) | st.floats(-1e-3, 1e-3), max_size=20),
    offsets=st.lists(st.integers(-9, 0), min_size=1, max_size=4),
)
@example(time=0.0, dtype=np.float32, length=0.25, near=[0.001], offsets=[-1, 0])
@example(time=2048.0, dtype=np.float16, length=8.0, near=[], offsets=[0])
def test_no_slot_is_later_than_its_sample(time, dtype, length, near, offsets):
    stored = dtype(time)
    times = np.array([stored], np.float64)
    starts = np.unique(np.clip([0, *(times + near if near else times), *times], 0, None))
    chosen = VideoSettings(
        offsets=tuple(offsets),
        frame_in_cell=(0, 1, 2, 3),
        cell_seconds=length,
        allow_current_frame=True,
    )
    timeline = Timeline(starts, starts[-1] + 1)
    moments = Moments(times, tolerances_of(times, dtype, length), np.zeros(1))
    frames = frames_for(moments, timeline, chosen)[0]
    for offset, frame in zip(np.repeat(offsets, 4), frames, strict=True):
        if offset < 0:
            assert frame == -1 or starts[frame] < times[0]
        else:  # at most a moment that is stored as the very same time
            coarsest = np.float32 if np.float32(stored) == stored else np.float64
            step = max(float(np.spacing(stored)), float(np.spacing(coarsest(stored))))
            assert frame >= 0
            assert starts[frame] <= times[0] + max(step / 2, 1e-9)


@pytest.mark.parametrize("length", [0.1, 0.25, 0.04, 1 / 30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_time_on_a_boundary_starts_its_cell(dtype, length):
    numbers = np.arange(0, 150_000, 7)
    times = (numbers * length).astype(dtype)
    assert cells(times, dtype, length) == numbers.tolist()
    assert cells(times, np.float64, length) == numbers.tolist()  # widened on its way to the table


def test_a_time_just_before_a_boundary_does_not():
    assert cells([0.2499999, 3599.9999], np.float64, 0.25) == [0, 14399]
    below = np.nextafter(np.float32([0.25, 3600]), np.float32(0))
    assert cells(below, np.float32, 0.25) == [0, 14399]


def test_slots_outside_the_video_are_masked_and_never_clamped(build):
    options = {"offsets": (-2, -1, 0), "allow_current_frame": True}
    cache = build([("a.mp4", 0), ("a.mp4", 0.25), ("a.mp4", 10)], **options)
    assert [s["frame_index"].tolist() for s in cache] == [[-1, -1, 0], [-1, 2, 4], [154, 158, -1]]
    assert not any(sample["rgb"][~sample["mask"]].any() for sample in cache)
    assert cache.audit["masked_slots"] == 4
    assert cache.audit["settings"]["allow_current_frame"] is True


def test_a_cache_may_have_no_frames_at_all(build):
    cache = build([("a.mp4", 0)])
    assert cache[0]["rgb"].shape == (4, 3, 16, 128)
    assert not cache[0]["mask"].any()
