"""What a plan holds for videos: each sample's moment in the video of each camera.

A clip is one video file. A sample is kept only if all its clips can show it. Worker processes read
the moments while results come in, so a sample that fails is only marked at first, in the plan's
other file, and is removed once they have finished.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from collector.stages.frames.cells import Moments
from collector.stages.frames.plan import SamplePlan, chunks
from collector.trajectory import Array

_SCHEMA = """
    CREATE TABLE moments (
        clip INTEGER, camera INTEGER, id INTEGER, time REAL, tolerance REAL, episode_start REAL,
        PRIMARY KEY (clip, camera, id)
    ) WITHOUT ROWID;
    CREATE TABLE later.failed (id INTEGER PRIMARY KEY);
"""
_LEFT = "moments CROSS JOIN samples USING (id)"  # of the samples that have not been removed


class PlannedMoment(NamedTuple):
    clip: int
    camera: int
    id: int  # the sample's
    time: float
    tolerance: float
    episode_start: float


class VideoPlan:
    """The tables that a build from videos adds to its `SamplePlan`."""

    def __init__(self, plan: SamplePlan) -> None:
        self._database = plan.database
        self._database.executescript(_SCHEMA)

    def add(self, moments: Iterable[PlannedMoment]) -> None:
        self._database.executemany("INSERT INTO moments VALUES (?, ?, ?, ?, ?, ?)", moments)

    def count(self, clip: int) -> int:
        query = f"SELECT count(DISTINCT id) FROM {_LEFT} WHERE clip = ?"
        return int(self._database.execute(query, [clip]).fetchone()[0])

    def mark_failed(self, ids: Array) -> int:
        """Returns how many of these samples had not already failed in another camera."""
        query = "INSERT OR IGNORE INTO failed VALUES (?)"
        return self._database.executemany(query, ids[:, None].tolist()).rowcount

    def remove_failed(self) -> None:
        self._database.execute("DELETE FROM samples WHERE id IN failed")

    def extremes(self) -> tuple[Array, Array]:
        """The times and tolerances of the earliest and the latest sample, if there are any."""
        query = f"SELECT time, tolerance FROM {_LEFT} ORDER BY time + tolerance {{}} LIMIT 1"
        rows = [row for way in ("ASC", "DESC") for row in self._database.execute(query.format(way))]
        times, tolerances = np.reshape(rows, (-1, 2)).T
        return times, tolerances


def moments_of(plan_path: Path, clip: int, cameras: int) -> Iterator[tuple[int, Array, Moments]]:
    """A clip's committed samples in chunks, each with its camera and ids. For any process."""
    query = f"SELECT id, time, tolerance, episode_start FROM {_LEFT} WHERE clip = ? AND camera = ?"
    with closing(sqlite3.connect(plan_path)) as database:
        for camera in range(cameras):
            for ids, *columns in chunks(database.execute(query, [clip, camera])):
                yield camera, np.array(ids), Moments(*map(np.array, columns))
