"""A cache from a table of moments in videos."""

import math
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from collector.display import printable, quoted
from collector.errors import UsageError
from collector.formats.npy import fingerprint
from collector.stages.frames import cells, extraction, labels
from collector.stages.frames.build import Extracted, Fingerprints, MinMax, Progress, build
from collector.stages.frames.extraction import ExtractionResult, VideoJob
from collector.stages.frames.plan import CHUNK, Sample, SamplePlan, times_of
from collector.stages.frames.settings import VideoSettings
from collector.stages.frames.table import SampleTable, open_table, seconds
from collector.stages.frames.video_files import MISSING, locate

MAX_WORKERS = 256
PAST_THE_END = "time past the end"

_TABLE = "samples"
_VIDEO = "videos/"  # among the inputs, the prefix of a video's name in the table


def from_videos(
    samples: Path,
    videos: Path,
    out: Path,
    settings: VideoSettings,
    *,
    workers: int = 1,
    progress: Progress = lambda done, total: None,
) -> dict[str, Any]:
    if not samples.is_file():
        raise UsageError(f"--samples: {samples} is not a file")
    if not videos.is_dir():
        raise UsageError(f"--videos: {videos} is not a folder")
    if not 1 <= workers <= MAX_WORKERS:
        raise UsageError(f"--workers must be from 1 to {MAX_WORKERS}, not {workers}")
    return build(_VideoInput(samples, videos.resolve(), settings, workers, progress), out, settings)


@dataclass
class _Clip:
    """One file, which the table may call by several names."""

    number: int
    path: Path | None
    names: list[str] = field(default_factory=list)
    fingerprint: dict[str, str] | None = None
    audit: dict[str, Any] = field(default_factory=lambda: {"requested": 0, "kept": 0})


class _VideoInput:
    """Lists a table's rows as samples, and decodes their frames one video at a time."""

    def __init__(
        self, samples: Path, folder: Path, settings: VideoSettings, workers: int, progress: Progress
    ) -> None:
        self._samples = samples
        self._folder = folder
        self._settings = settings
        self._workers = workers
        self._progress = progress
        self._by_name: dict[str, _Clip] = {}
        self._clips: dict[Path | str, _Clip] = {}
        self._cell_range = MinMax()

    def fingerprints(self, known: Fingerprints) -> Fingerprints:
        found: Fingerprints = {_TABLE: fingerprint(self._samples, known.get(_TABLE))}
        for key in known.keys() - {_TABLE}:
            try:
                path = locate(self._folder, key.removeprefix(_VIDEO))
                found[key] = fingerprint(path, known[key]) if path else None
            except (OSError, UsageError):  # the build says why, if the table still names it
                found[key] = None
        return found

    def extract(self, plan: SamplePlan, work: Path) -> Extracted:
        inputs: Fingerprints = {_TABLE: fingerprint(self._samples)}
        self._list_samples(plan)
        if self._settings.max_samples is not None:
            # Only usable samples may be drawn, so first find out where each video ends.
            ends = [
                (clip, result.problem, result.timeline.end)
                for clip, result in self._results(plan, decode=False)
            ]
            for clip, problem, end in ends:
                self._skip(plan, clip, plan.remove(clip.number, -1 if problem else end), problem)
            plan.draw()
        frame_files, stored = [], 0
        with closing(self._results(plan, decode=True)) as results:
            for clip, result in results:
                if result.frame_file:
                    self._assign(plan, clip, result, stored)
                    frame_files.append(result.frame_file)
                    stored += len(result.frames)
                skipped = plan.count(clip.number) - clip.audit["kept"]
                self._skip(plan, clip, skipped, result.problem)
        inputs |= {_VIDEO + name: clip.fingerprint for name, clip in self._by_name.items()}
        videos = {clip.names[0]: clip.audit for clip in self._clips.values()}
        return Extracted(
            frame_files, inputs, {"cell_range": self._cell_range.bounds, "videos": videos}
        )

    def _list_samples(self, plan: SamplePlan) -> None:
        settings = self._settings
        table = open_table(self._samples, settings.video_column, settings.time_column)
        samples = self._usable(plan, table)
        while chunk := list(islice(samples, CHUNK)):
            times = np.array([sample.time for sample in chunk])
            tolerances = cells.tolerances_of(times, table.time_type, settings.cell_seconds)
            plan.add(
                sample._replace(tolerance=tolerance)
                for sample, tolerance in zip(chunk, tolerances.tolist(), strict=True)
            )

    def _usable(self, plan: SamplePlan, table: SampleTable) -> Iterator[Sample]:
        settings = self._settings
        video_column, time_column = map(table.column, (settings.video_column, settings.time_column))
        if video_column == time_column:
            raise UsageError("--video-column and --time-column name the same column")
        chosen = labels.WhereFilter(
            (table.column(column), value) for column, value in settings.where
        )
        stratum_column = settings.balance_by and table.column(settings.balance_by)
        for place, (row, values) in enumerate(table.rows):
            plan.requested += 1
            if not chosen.passes(values):
                plan.not_selected["--where"] += 1
                continue
            stratum = labels.as_text(values[stratum_column]) if stratum_column else ""
            video, cell = values.pop(video_column), values.pop(time_column)
            name = os.fsdecode(video) if isinstance(video, str | bytes) else labels.as_text(video)
            time = seconds(cell)
            try:
                record = labels.pack(values, {"video": name, "time": time})
                clip = self._clip(name)
            except ValueError as error:  # also a label that is nested too deeply, or broken text
                raise UsageError(f"{table.path}, row {row}: {error}") from None
            clip.audit["requested"] += 1
            if clip.path is None:
                plan.skip(1, MISSING, f"row {row}: {quoted(name)} is not a file in {self._folder}")
            elif time is None or not 0 <= time < math.inf:
                plan.skip(1, _time_problem(time), f"row {row} has time {quoted(cell)}")
            else:
                yield Sample(place, clip.number, time, 0, stratum, record)

    def _clip(self, name: str) -> _Clip:
        if name not in self._by_name:
            path = locate(self._folder, name)
            clip = self._clips.setdefault(path or name, _Clip(len(self._clips), path))
            clip.names.append(name)
            if path is None:
                clip.audit["problem"] = MISSING
            self._by_name[name] = clip
        return self._by_name[name]

    def _results(
        self, plan: SamplePlan, *, decode: bool
    ) -> Generator[tuple[_Clip, ExtractionResult], None, None]:
        """The plan's samples must not change while this runs."""
        plan.database.commit()
        # A video with no samples left is still described in the audit, but only once.
        clips = [
            (clip, VideoJob(clip.number, clip.path, plan.path, self._settings, decode), count)
            for clip in self._clips.values()
            if clip.path and ((count := plan.count(clip.number)) or not clip.fingerprint)
        ]
        done, total = 0, sum(count for _, _, count in clips)

        def advance(share: float) -> None:
            self._progress(done + int(share * count), total)

        jobs = [job for _, job, _ in clips]
        with closing(extraction.run_all(jobs, self._workers, advance)) as results:
            for clip, _, count in clips:
                result = next(results)
                done += count
                advance(0)
                clip.fingerprint = result.fingerprint
                clip.audit |= result.facts
                if result.problem:
                    clip.audit["problem"] = ": ".join(result.problem)
                yield clip, result

    def _assign(
        self, plan: SamplePlan, clip: _Clip, result: ExtractionResult, first_row: int
    ) -> None:
        for ids, times, tolerances in times_of(plan.path, clip.number):
            inside = result.timeline.covers(times, tolerances)
            ids, times, tolerances = ids[inside], times[inside], tolerances[inside]
            frames = cells.frames_for(times, tolerances, result.timeline, self._settings)
            rows = np.where(frames < 0, -1, first_row + np.searchsorted(result.frames, frames))
            plan.assign(ids.tolist(), rows, frames)
            self._cell_range.add(cells.cells_of(times, tolerances, self._settings.cell_seconds))
            clip.audit["kept"] += len(ids)

    @staticmethod
    def _skip(plan: SamplePlan, clip: _Clip, count: int, problem: tuple[str, str] | None) -> None:
        reason, detail = problem or (PAST_THE_END, f"it ends at {clip.audit['seconds']} s")
        plan.skip(count, reason, f"{printable(clip.names[0], 200)}: {detail}")


def _time_problem(time: float | None) -> str:
    if time is None:
        return "time not a number"
    if math.isnan(time):
        return "empty time"
    return "negative time" if time < 0 else PAST_THE_END
