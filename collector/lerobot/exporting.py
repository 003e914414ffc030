"""Episodes as a LeRobot v3.0 dataset. They are read twice: to survey them, and to write them.

The steps on the two sides of a gap do not follow one another. So each stretch of an episode
becomes an episode of its own.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import groupby
from pathlib import Path

import numpy as np

from collector.dataset.dataset import Dataset, selection_of
from collector.dataset.windows import EpisodeWindows
from collector.display import Progress, quoted
from collector.errors import UsageError
from collector.lerobot.advice import advice_on
from collector.lerobot.filling import with_every_frame
from collector.lerobot.mapping import FeatureMap, map_features
from collector.lerobot.names import TASK
from collector.lerobot.survey import FieldSurvey
from collector.lerobot.writer import LeRobotWriter
from collector.storage.atomic import new_folder
from collector.trajectory import Array, Trajectory, path_name

LEAST_FPS, MOST_FPS = 0.01, 5000  # LeRobot finds a frame by its time, to within 0.1 ms


@dataclass
class LeRobotReport:
    """What `collector export lerobot` prints."""

    fps: float
    mapping: dict[str, str]  # from each field to its feature
    features: dict[str, str]  # the type of each
    fields_left_out: dict[str, str]  # with the reason
    episodes: int = 0
    steps: int = 0
    tasks: int = 0
    without_task: int = 0  # this and the following count episodes
    interrupted: int = 0
    split_at_gaps: int = 0
    finals_left_out: int = 0
    videos_copied: int = 0  # one for each camera of each episode
    videos_encoded: int = 0
    frames_filled: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason


def export_lerobot(
    data: Dataset,
    out: Path,
    fps: float | None = None,
    names: Mapping[str, str] | None = None,
    *,
    lossless: bool = False,
    fill_frames: bool = False,
    skip_interrupted: bool = False,
    progress: Progress = lambda done, total: None,
    warn: Callable[[str], None] = lambda message: None,
) -> LeRobotReport:
    """`out` appears whole, or not at all. `names` is `--map`. `progress` counts each step twice."""
    skipped: Counter[str] = Counter()
    data = _without(data, data.index["length"].to_numpy() == 0, "no steps", skipped)
    if skip_interrupted:
        data = _without(data, data.index["interrupted"].to_numpy(), "interrupted", skipped)
    _require_episodes(len(data), skipped)
    with new_folder(out) as draft:
        source, survey = _Passes(data, progress), FieldSurvey(fps, fill_frames)
        for number, windows in source:
            survey.add(number, windows)
            fps = _rate(survey)  # which fails at the first episode that shows it is unknown
        assert fps
        mapping = map_features(survey, names or {}, lossless)
        kept = {n: found for n, found in survey.episodes.items() if found not in mapping.skipped}
        skipped.update(filter(None, map(mapping.skipped.get, survey.episodes.values())))
        _require_episodes(len(kept), skipped)
        if not mapping.features:
            raise UsageError(f"there is no field to export: {quoted(mapping.left_out)}")
        report = _new_report(mapping, fps, skipped)
        videos = [feature.paths[0] for feature in mapping.features if feature.dtype == "video"]
        written = {feature.paths[0] for feature in mapping.features}
        rate = Fraction(fps).limit_denominator(1001)
        with closing(LeRobotWriter(draft, mapping, rate)) as writer:
            for number, windows in source:
                if found := kept.get(number):
                    copies = dict(found.copies)
                    if filled := {path: form for path, form in found.filled if path in written}:
                        windows = with_every_frame(windows, filled)
                        report.frames_filled += sum(
                            survey.missing_images[number][p] for p in filled
                        )
                    report.without_task += "" in writer.add(windows, source.lengths[number], copies)
                    report.finals_left_out += found.has_final
                    report.videos_copied += sum(path in copies for path in videos)
            writer.finish(*_from_origin(survey, mapping))
    report.episodes, report.steps, report.tasks = writer.episodes, writer.steps, len(writer.tasks)
    report.videos_encoded = len(videos) * writer.episodes - report.videos_copied
    positions = source.positions[list(kept)]
    report.interrupted = int(data.index["interrupted"].to_numpy()[np.unique(positions)].sum())
    report.split_at_gaps = int((np.bincount(source.positions) > 1)[np.unique(positions)].sum())
    for message in advice_on(mapping.features):
        warn(message)
    return report


class _Passes:
    """Gives each stretch that has steps: its number, and its windows."""

    def __init__(self, data: Dataset, progress: Progress) -> None:
        episodes = selection_of(data)
        stretches = episodes.stretches()
        self.positions, self.lengths = stretches.episodes, stretches.lengths.tolist()
        self._ends = np.cumsum(stretches.lengths)
        self._windows, self._progress, self._passes = EpisodeWindows(episodes), progress, 0

    def __iter__(self) -> Iterator[tuple[int, Iterator[Trajectory]]]:
        done, total = 0, int(self._ends[-1])

        def stretch_of(window: Trajectory) -> int:
            nonlocal done
            done += len(window)
            self._progress(self._passes * total + done, 2 * total)
            return int(self._ends.searchsorted(done))

        yield from groupby(filter(len, self._windows), stretch_of)
        self._passes += 1


def _without(data: Dataset, mask: Array, reason: str, skipped: Counter[str]) -> Dataset:
    if not mask.any():
        return data
    skipped[reason] = int(mask.sum())
    return data.filter(~mask)


def _require_episodes(episodes: int, skipped: Counter[str]) -> None:
    if not episodes:
        reasons = "".join(f"; {count} skipped: {reason}" for reason, count in skipped.items())
        raise UsageError(f"there are no episodes to export{reasons}")


def _rate(survey: FieldSurvey) -> float:
    """That of `--fps`, or else the one that all episodes were imported with."""
    rates = {origin["fps"] for origin in survey.origins}
    if survey.fps is None and (len(rates) != 1 or survey.has_recorded):
        raise UsageError("give --fps: LeRobot needs the number of steps in a second")
    fps = float(rates.pop()) if survey.fps is None else survey.fps
    if not LEAST_FPS <= fps <= MOST_FPS:
        raise UsageError(f"--fps must be from {LEAST_FPS} to {MOST_FPS}, not {fps:g}")
    return fps


def _from_origin(survey: FieldSurvey, mapping: FeatureMap) -> tuple[str | None, dict[str, object]]:
    """The robot's type and the names of each feature's numbers, if imported episodes agree."""

    def agreed(values: list[object]) -> object:
        return values[0] if values and values.count(values[0]) == len(values) else None

    robot = agreed([origin["robot_type"] for origin in survey.origins])
    return robot if isinstance(robot, str) else None, {
        each.name: agreed([origin["names"].get(each.paths[0][0]) for origin in survey.origins])
        for each in mapping.features
        if len(each.paths) == 1
    }


def _new_report(mapping: FeatureMap, fps: float, skipped: Counter[str]) -> LeRobotReport:
    names = {path_name(path): each.name for each in mapping.features for path in each.paths}
    if mapping.task:
        names[path_name(mapping.task)] = TASK
    types = {each.name: f"{each.dtype} {list(each.shape)}" for each in mapping.features}
    return LeRobotReport(fps, names, types, mapping.left_out, skipped=skipped)
