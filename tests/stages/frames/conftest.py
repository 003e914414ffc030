import shutil

import pytest

from collector import FrameCache
from collector.stages.frames.from_videos import from_videos
from collector.stages.frames.settings import VideoSettings
from tests.support.videos import SIZE, write_table, write_video


@pytest.fixture(scope="session")
def ten_seconds(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "ten.mp4"
    return write_video(path, 160, muxer={"movflags": "faststart"})


@pytest.fixture
def videos(tmp_path, ten_seconds):
    """A folder with a.mp4 and b.mp4: ten seconds each, at 16 frames a second."""
    folder = tmp_path / "videos"
    folder.mkdir()
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(ten_seconds, folder / name)
    return folder


@pytest.fixture
def build(tmp_path, videos):
    """`build(rows or a table's path, **settings)` gives the cache, with the run's `report`."""

    def run(table, header="video,time", *, out="cache", folder=videos, run={}, **settings):  # noqa: B006
        if isinstance(table, list):
            table = write_table(tmp_path / "samples.csv", table, header)
        settings = VideoSettings(**{"size": SIZE} | settings)
        report = from_videos(table, folder, tmp_path / out, settings, **run)
        cache = FrameCache(tmp_path / out)
        cache.report = report
        return cache

    return run
