"""A cache from a table of moments in videos."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from collector.display import Progress, printable, quoted
from collector.errors import UsageError
from collector.stages.frames import cells, extraction, labels
from collector.stages.frames.build import Extracted, Fingerprints, FrameFile, build
from collector.stages.frames.extraction import ExtractionResult, VideoJob
from collector.stages.frames.plan import CHUNK, Sample, SamplePlan
from collector.stages.frames.settings import VideoSettings
from collector.stages.frames.table import SampleTable, open_table
from collector.stages.frames.video_plan import PlannedMoment, VideoPlan, moments_of
from collector.stages.frames.video_rows import PAST_THE_END, VideoRow, VideoRows
from collector.storage.digests import fingerprint
from collector.video.files import MISSING, locate

MAX_WORKERS = 256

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


@dataclass(eq=False)
class _Clip:
    """One video file, which the table may call by several names."""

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
        settings, video_plan = self._settings, VideoPlan(plan)
        table = open_table(self._samples, settings.cameras, settings.time_column)
        self._list_samples(plan, video_plan, table)
        if settings.max_samples is not None:
            # Only usable samples may be drawn, so first find out where each video ends.
            self._read_videos(plan, video_plan, decode=False)
            plan.draw()
        frame_files = self._read_videos(plan, video_plan, decode=True)
        inputs |= {_VIDEO + name: clip.fingerprint for name, clip in self._by_name.items()}
        for clip in self._clips.values():
            clip.audit["kept"] = video_plan.count(clip.number)
        audit: dict[str, Any] = {
            "cell_range": cells.cells_of(*video_plan.extremes(), settings.cell_seconds).tolist(),
            "videos": {clip.names[0]: clip.audit for clip in self._clips.values()},
        }
        if table.warnings:
            audit["warnings"] = table.warnings
        return Extracted(frame_files, inputs, audit)

    def _list_samples(self, plan: SamplePlan, video_plan: VideoPlan, table: SampleTable) -> None:
        usable = self._usable(plan, table)
        while chunk := list(islice(usable, CHUNK)):
            times = np.array([row.time for _, row in chunk])
            tolerances = cells.tolerances_of(times, table.time_type, self._settings.cell_seconds)
            plan.add(sample for sample, _ in chunk)
            video_plan.add(
                PlannedMoment(
                    self._clip(name).number, camera, sample.id, row.time, tolerance, start
                )
                for (sample, row), tolerance in zip(chunk, tolerances.tolist(), strict=True)
                for camera, (name, start) in enumerate(
                    zip(row.videos, row.episode_starts, strict=True)
                )
            )

    def _usable(self, plan: SamplePlan, table: SampleTable) -> Iterator[tuple[Sample, VideoRow]]:
        settings, rows = self._settings, VideoRows(table, self._settings)
        chosen = labels.WhereFilter(
            (table.column(column), value) for column, value in settings.where
        )
        stratum_column = settings.balance_by and table.column(settings.balance_by)
        for place, (number, values) in enumerate(table.rows()):
            plan.requested += 1
            row = rows.read(values)
            if not chosen.passes(values):
                plan.not_selected["--where"] += 1
                continue
            stratum = labels.as_text(values[stratum_column]) if stratum_column else ""
            video = row.videos if len(row.videos) > 1 else row.videos[0]
            try:
                record = labels.pack(rows.labels(values), {"video": video, "time": row.time})
                clips = {self._clip(name): name for name in row.videos}
            except ValueError as error:  # also a label that is nested too deeply, or broken text
                raise UsageError(f"{table.path}, row {number}: {error}") from None
            for clip in clips:
                clip.audit["requested"] += 1
            if absent := [quoted(name) for clip, name in clips.items() if clip.path is None]:
                plan.skip(1, MISSING, f"row {number}: {absent[0]} is not a file in {self._folder}")
            elif row.problem:
                plan.skip(1, row.problem[0], f"row {number} has {row.problem[1]}")
            else:
                yield Sample(place, stratum, record), row

    def _clip(self, name: str) -> _Clip:
        if name not in self._by_name:
            path = locate(self._folder, name)
            clip = self._clips.setdefault(path or name, _Clip(len(self._clips), path))
            clip.names.append(name)
            if path is None:
                clip.audit["problem"] = MISSING
            self._by_name[name] = clip
        return self._by_name[name]

    def _read_videos(
        self, plan: SamplePlan, video_plan: VideoPlan, *, decode: bool
    ) -> list[FrameFile]:
        """Remove the samples that a video cannot show. With `decode`, give the others slots."""
        frame_files, stored = [], 0
        with closing(self._results(plan, video_plan, decode=decode)) as results:
            for clip, result in results:
                self._apply(plan, video_plan, clip, result, stored)
                if result.frame_file:
                    frame_files.append(result.frame_file)
                    stored += len(result.frames)
        video_plan.remove_failed()
        return frame_files

    def _results(
        self, plan: SamplePlan, video_plan: VideoPlan, *, decode: bool
    ) -> Generator[tuple[_Clip, ExtractionResult], None, None]:
        """The plan's samples must not change while this runs."""
        plan.database.commit()
        # A video with no samples left is still described in the audit, but only once.
        clips = [
            (clip, VideoJob(clip.number, clip.path, plan.path, self._settings, decode), count)
            for clip in self._clips.values()
            if clip.path and ((count := video_plan.count(clip.number)) or not clip.fingerprint)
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

    def _apply(
        self,
        plan: SamplePlan,
        video_plan: VideoPlan,
        clip: _Clip,
        result: ExtractionResult,
        first_row: int,
    ) -> None:
        settings, failed = self._settings, 0
        for camera, ids, moments in moments_of(plan.path, clip.number, len(settings.cameras)):
            if result.problem:
                failed += video_plan.mark_failed(ids)
                continue
            inside = cells.in_video(moments, result.timeline, settings)
            failed += video_plan.mark_failed(ids[~inside])
            if result.frame_file:
                frames = cells.frames_for(moments.only(inside), result.timeline, settings)
                rows = np.where(frames < 0, -1, first_row + np.searchsorted(result.frames, frames))
                plan.assign(ids[inside].tolist(), camera, rows, frames)
        reason, detail = result.problem or (PAST_THE_END, f"it ends at {clip.audit['seconds']} s")
        plan.skip(failed, reason, f"{printable(clip.names[0], 200)}: {detail}")
