"""What a row of the table asks for: a time, in an episode, in the video of each camera."""

import math
import os
from typing import Any, NamedTuple

from collector.display import quoted
from collector.errors import UsageError
from collector.stages.frames.labels import as_text
from collector.stages.frames.settings import VideoSettings
from collector.stages.frames.table import SampleTable, seconds

PAST_THE_END = "time past the end"

_USUAL_EPISODE_COLUMNS = ("episode", "episode_index", "episode_id", "trajectory_id")


class VideoRow(NamedTuple):
    videos: list[str]  # by camera
    time: float
    episode_starts: list[float]  # by camera, in seconds from the video's first frame
    problem: tuple[str, str] | None  # why it cannot be a sample: a reason, and what the row has


class VideoRows:
    """Reads the columns that the settings name."""

    def __init__(self, table: SampleTable, settings: VideoSettings) -> None:
        self._table = table
        self._videos = [table.column(name) for name in settings.cameras]
        self._time = table.column(settings.time_column)
        self._starts = [table.column(name) for name in settings.start_columns]
        self._episode = settings.episode_column and table.column(settings.episode_column)
        if self._time in self._videos:
            raise UsageError("--video-column and --time-column name the same column")
        self._earliest = self._earliest_times(self._episode) if self._episode else {}
        # Without either flag, look out for a table that needs one: each video's first episode.
        usual = [name for name in table.columns if name.lower() in _USUAL_EPISODE_COLUMNS]
        self._watched = usual[0] if usual and not (self._starts or self._episode) else None
        self._first_episodes: dict[str, str] = {}

    def read(self, values: dict[str, Any]) -> VideoRow:
        videos, time = self._video_names(values), seconds(values[self._time])
        if self._watched:
            self._warn_of_shared_video(self._watched, videos[0], values)
        if time is None or not 0 <= time < math.inf:
            return VideoRow(videos, 0, [], (_time_problem(time), _cell("time", values[self._time])))
        if self._episode:
            if not (episode := as_text(values[self._episode])):
                return VideoRow(videos, 0, [], ("empty episode", f"no {quoted(self._episode)}"))
            return VideoRow(videos, time, [self._earliest[v, episode] for v in videos], None)
        starts = []
        for column in self._starts:
            if (start := seconds(values[column])) is None or not 0 <= start < math.inf:
                return VideoRow(videos, 0, [], ("start not a time", _cell(column, values[column])))
            starts.append(start)
        return VideoRow(videos, time, starts or [0] * len(videos), None)

    def labels(self, values: dict[str, Any]) -> dict[str, Any]:
        return {c: v for c, v in values.items() if c != self._time and c not in self._videos}

    def _video_names(self, values: dict[str, Any]) -> list[str]:
        cells = (values[column] for column in self._videos)
        return [os.fsdecode(c) if isinstance(c, str | bytes) else as_text(c) for c in cells]

    def _earliest_times(self, episode_column: str) -> dict[tuple[str, str], float]:
        """By video and episode. Every row counts, so that `--where` moves no episode's start."""
        earliest: dict[tuple[str, str], float] = {}
        for _, values in self._table.rows():
            if (time := seconds(values[self._time])) is not None and time >= 0:
                for video in self._video_names(values):
                    key = video, as_text(values[episode_column])
                    earliest[key] = min(time, earliest.get(key, time))
        return earliest

    def _warn_of_shared_video(self, column: str, video: str, values: dict[str, Any]) -> None:
        episode = as_text(values[column])
        if episode and self._first_episodes.setdefault(video, episode) != episode:
            self._watched = None
            self._table.warnings.append(
                f"{quoted(video)} has several values of {quoted(column)}, so a sample may see an "
                "earlier episode's frames: pass --episode-column or --start-column"
            )


def _cell(column: str, value: Any) -> str:
    return f"{column} {quoted(value)}"


def _time_problem(time: float | None) -> str:
    if time is None:
        return "time not a number"
    if math.isnan(time):
        return "empty time"
    return "negative time" if time < 0 else PAST_THE_END
