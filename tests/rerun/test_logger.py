import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from uuid import uuid4

import ml_dtypes
import numpy as np
import pytest
import rerun as rr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rerun.chunk import RrdReader

from collector import InvalidValue, RerunLogger, UsageError
from collector.stages.view.values import entity_path
from tests.support.recordings import pixels, rows, scalars, tensor, texts
from tests.support.trajectories import AWKWARD_NAMES

RGB = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


@pytest.fixture
def logger(tmp_path):
    with RerunLogger("test", save=tmp_path / "run.rrd") as logger:
        yield logger


@pytest.fixture
def logged(logger, tmp_path):
    def close_and_read():
        logger.close()
        return rows(tmp_path / "run.rrd")

    return close_and_read


def test_ids_job_name_and_timeline_are_in_every_file(tmp_path):
    files = [tmp_path / "new/deep/a.rrd", tmp_path / "b.rrd"]
    repeated = [*files, str(tmp_path / "new/../b.rrd")]
    options = {"recording_id": "r1", "job_name": "run 7", "timeline": "update"}
    with RerunLogger("ppo", save=repeated, **options) as logger:
        logger.log_scalar("loss", 0.5, step=3)
    for file in files:
        (store,) = RrdReader(file).recordings()
        assert (store.application_id, store.recording_id) == ("ppo", "r1")
        found = rows(file)
        assert scalars(found["/metrics/loss"], "update") == [(3, 0.5)]
        (job,) = found["/job_name"]
        assert job["TextDocument:text"] == ["run 7"]
        assert "update" not in job


def test_arguments_as_a_training_script_has_them(tmp_path):
    run_id, file = uuid4(), tmp_path / "run.rrd"
    with RerunLogger(recording_id=run_id, save=None, connect=None) as logger:
        logger.log_scalar("loss", 0.5, torch.tensor(3))
        logger.save(file)
    assert [store.recording_id for store in RrdReader(file).recordings()] == [str(run_id)]
    assert scalars(rows(file)["/metrics/loss"]) == [(3, 0.5)]


def test_a_file_is_replaced_only_on_request(tmp_path):
    old, new = tmp_path / "old.rrd", tmp_path / "new.rrd"
    old.write_bytes(b"precious" * 10_000)
    with pytest.raises(UsageError, match=r"old\.rrd.*exists"):
        RerunLogger(save=[new, old])
    with pytest.raises(UsageError, match="Is a directory"):
        RerunLogger(save=[old, tmp_path], overwrite=True)
    assert old.read_bytes() == b"precious" * 10_000
    assert not new.exists()
    with RerunLogger(save=old, overwrite=True) as logger:
        logger.log("x", 1)
    assert scalars(rows(old)["/metrics/x"]) == [(0, 1)]


def test_log_sends_numbers_as_scalars_and_the_rest_as_text_at_the_current_epoch(logger, logged):
    grad = torch.tensor([0.25], requires_grad=True)
    numbers = [
        1,
        2.5,
        True,
        np.float32(4),
        np.bool_(0),
        grad,
        Fraction(1, 2),
        ml_dtypes.bfloat16(3),
    ]
    for value in numbers:
        logger.log("x", value)
    logger.end_epoch(4)
    for value in ["3", None, [1, 2], np.arange(2), 1j, np.str_("a"), "\udcff"]:
        logger.log("x", value)
    logger.end_epoch()
    logger.log_scalar("y", 1, step=-2)
    logger.log("y", 2)
    found = logged()
    assert scalars(found["/metrics/x"]) == [(0, v) for v in (1, 2.5, 1, 4, 0, 0.25, 0.5, 3)]
    expected = ["3", "None", "[1, 2]", "[0 1]", "1j", "a", "\\udcff"]
    assert texts(found["/annotations/x"]) == [(5, text) for text in expected]
    assert scalars(found["/metrics/y"]) == [(-2, 1), (6, 2)]


def test_images_keep_their_pixels_in_any_layout(logger, logged):
    cases = [
        (RGB, RGB),
        (torch.from_numpy(RGB).permute(2, 0, 1), RGB),
        (RGB[..., 0], RGB[..., :1]),
        (RGB[:1], RGB[:1]),
        (RGB[::-1, ::2], RGB[::-1, ::2]),
        (RGB[..., 0] > 40, (RGB[..., :1] > 40) * 255),
    ]
    for step, (image, _) in enumerate(cases):
        logger.log_image("camera", image, step=step)
    logger.log_image("depth", torch.full((2, 2), 0.5, dtype=torch.bfloat16))
    found = logged()
    assert [row["epoch"] for row in found["/images/camera"]] == list(range(len(cases)))
    for row, (_, expected) in zip(found["/images/camera"], cases, strict=True):
        np.testing.assert_array_equal(pixels(row), expected)
    assert pixels(found["/images/depth"][0], np.float32).tolist() == [[[0.5]] * 2] * 2


def test_tensors_are_logged_as_they_were_at_the_call(logger, logged):
    weights = np.arange(6.0).reshape(2, 3)
    layer = torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True)
    for value in (weights, weights.T, layer, np.array([1 + 2j]), 7, np.array([1, 2], ">i4")):
        logger.log_tensor("w", value)
    weights[:] = -1
    assert [tensor(row).tolist() for row in logged()["/tensors/w"]] == [
        [[0, 1, 2], [3, 4, 5]],
        [[0, 3], [1, 4], [2, 5]],
        [[1, 1], [1, 1]],
        [[1, 2]],
        [7],
        [1, 2],
    ]


@pytest.mark.parametrize(
    ("method", "value", "step"),
    [
        ("log_scalar", "1.5", None),
        ("log_scalar", np.zeros(2), None),
        ("log_scalar", 10**400, None),
        ("log_scalar", 1, 1.5),
        ("log_scalar", 1, 2**63),
        ("log_image", np.zeros((5, 5, 5)), None),
        ("log_image", np.zeros(5), None),
        ("log_image", np.zeros((0, 5)), None),
        ("log_image", np.zeros((5, 5), complex), None),
        ("log_tensor", ["a"], None),
        ("log_tensor", [[1], [1, 2]], None),
        ("log_tensor", [], None),
    ],
)
def test_a_value_that_cannot_be_shown_is_refused(logger, logged, method, value, step):
    with pytest.raises(InvalidValue, match="'thing'" if step is None else "step"):
        getattr(logger, method)("thing", value, step=step)
    assert not [path for path in logged() if "thing" in path]


@pytest.mark.parametrize(
    "options",
    [
        {"timeline": "frame"},
        {"timeline": ""},
        {"recording_id": ""},
        {"save": 3},
        {"connect": "no-port"},
        {"connect": 9876},
        {"connect": "tcp://127.0.0.1:1"},
        {"connect": "127.0.0.1:99999"},
        {"connect": "127.0.0.1:1", "spawn": True},
        {"memory_bytes": 0},
        {"viewer_timeout": float("nan")},
    ],
)
def test_bad_options_are_refused_before_a_file_is_made(tmp_path, options):
    with pytest.raises(UsageError):
        RerunLogger(**{"save": tmp_path / "a.rrd"} | options)
    assert not list(tmp_path.iterdir())


def test_names_choose_their_paths(logger, logged):
    for name in ("loss", "train/loss", "/top", "", "/"):
        logger.log_scalar(name, 1)
    logger.log_text("", "a")
    assert logged().keys() - {"/__properties"} == {
        "/metrics/loss",
        "/train/loss",
        "/top",
        "/metrics",
        "/",
        "/annotations",
    }


def test_names_that_look_alike_stay_apart(logger, logged):
    names = [*AWKWARD_NAMES, "a b", "a_b", "a-b", "a\\ b", "a b ", "A b", " ", "~", "~~", "\\"]
    names += ["x/y", "x//y", "x/y/", "x/~/y", "//x/y", "x\\/y", "/__properties", "/~__properties"]
    names += ["\udc80", "\\udc80", "~u\\udc80", "\u00e9", "e\u0301", "\n", "\\n", "\\u{000A}"]
    for number, name in enumerate(names):
        logger.log_scalar(name, number)
    found = logged()
    del found["/__properties"]
    assert sorted(scalars(entity) for entity in found.values()) == [
        [(0, number)] for number in range(len(names))
    ]


_names = st.lists(st.text("a/\\~_u {}0\udc80", max_size=3), max_size=2).map(tuple)


@settings(max_examples=50)
@given(st.sets(_names, min_size=20))
def test_different_names_give_different_paths_once_rerun_has_parsed_them(names):
    chunks = [rr.chunk.Chunk.from_columns(entity_path(name), [], []) for name in names]
    assert len({chunk.entity_path for chunk in chunks}) == len(names)


def test_video_streams_count_their_own_frames_and_never_run_backwards(logger, logged):
    front, back = logger.video_stream("front"), logger.video_stream("rig/back")
    front.log_frame(RGB)
    front.log_frame(RGB + 1, step=7)
    back.log_frame(RGB)
    assert (front.frame_count, back.frame_count) == (2, 1)
    front.reset()
    assert front.frame_count == 0
    front.log_frame(RGB + 2, step=3)
    logger.end_epoch(8)
    front.log_frame(RGB + 3)
    logger.log("after", 1)
    found = logged()
    frames = [(r["frame"], r["epoch"], pixels(r)[0, 0, 0]) for r in found["/video_streams/front"]]
    assert frames == [(0, 0, 0), (1, 7, 1), (0, 7, 2), (1, 9, 3)]
    assert [(r["frame"], r["epoch"]) for r in found["/video_streams/rig/back"]] == [(0, 0)]
    assert "frame" not in found["/metrics/after"][0]


def test_a_video_stream_is_shared_by_name_and_released_with_its_last_handle(logger):
    one, two = logger.video_stream("a"), logger.video_stream("a")
    assert one is two
    one.log_frame(RGB)
    watch = weakref.ref(one)
    del one
    assert logger.video_stream("a").frame_count == 1
    del two
    gc.collect()
    assert watch() is None
    assert logger.video_stream("a").frame_count == 0


def test_the_exposed_stream_logs_at_the_current_epoch(logger, logged):
    stream = logger.stream
    logger.end_epoch(1)
    logger.log_scalar("elsewhere", 0, step=50)
    stream.log("world", rr.Points2D([[1, 2]]))
    (row,) = logged()["/world"]
    assert (row["epoch"], row["Points2D:positions"]) == (2, [[1, 2]])


def test_threads_do_not_mix_their_steps(logger, logged):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: logger.log_scalar("n", n, step=n), range(400)))
    assert sorted(scalars(logged()["/metrics/n"])) == [(n, n) for n in range(400)]


def test_with_no_output_memory_keeps_the_newest_within_its_bound(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (100, 100, 100), np.uint8)
    with RerunLogger(job_name="job", memory_bytes=200_000) as logger:
        for step, image in enumerate(noise):
            logger.log_image("noise", image, step=step)
        logger.save(tmp_path / "kept.rrd")
        assert logger.dropped_bytes > 700_000
    found = rows(tmp_path / "kept.rrd")
    steps = [row["epoch"] for row in found["/images/noise"]]
    assert 5 < len(steps) <= 20
    assert steps == list(range(100 - len(steps), 100))
    assert found["/job_name"][-1]["TextDocument:text"] == ["job"]


def test_a_closed_or_forked_logger_says_so(logger, logged):
    logger.log("before", 1)
    if (child := os.fork()) == 0:
        try:
            logger.log("child", 1)
        except UsageError as error:
            logger.close()
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    logger.log("after", 1)
    assert logged().keys() == {"/__properties", "/metrics/before", "/metrics/after"}
    with pytest.raises(UsageError, match="closed"):
        logger.log("late", 1)


@pytest.mark.filterwarnings("ignore:RRD file has no footer")
def test_flush_makes_an_open_file_readable(logger, tmp_path):
    logger.log("x", 1)
    logger.flush()
    assert scalars(rows(tmp_path / "run.rrd")["/metrics/x"]) == [(0, 1)]
