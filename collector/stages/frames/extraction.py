"""Getting the wanted frames from one video, and spreading that work over processes."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from collector.errors import CollectorError
from collector.stages.frames.build import REVISION, FrameFile
from collector.stages.frames.cells import frames_for, in_video
from collector.stages.frames.settings import VideoSettings
from collector.stages.frames.video_plan import moments_of
from collector.storage.digests import digest_json, fingerprint
from collector.trajectory import Array
from collector.video.files import UNREADABLE, BadVideo, check_whole
from collector.video.reading import UnreliableIndex, Video
from collector.video.timeline import Timeline

_QUEUED_PER_WORKER = 16  # results are used in order, so this many may wait behind a long video


@dataclass(frozen=True)
class VideoJob:
    clip: int  # the video's number in the plan
    path: Path
    plan_path: Path
    settings: VideoSettings
    decode: bool = True  # or only find the timeline


@dataclass
class ExtractionResult:
    """Either `problem`, a reason and its detail, or a timeline and the frames that were stored."""

    fingerprint: dict[str, str] | None = None
    problem: tuple[str, str] | None = None
    timeline: Timeline = field(default_factory=lambda: Timeline(np.zeros(0), 0))
    facts: dict[str, Any] = field(default_factory=dict)
    frames: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    frame_file: FrameFile | None = None


def run(job: VideoJob, advance: Callable[[float], None] = lambda share: None) -> ExtractionResult:
    result = ExtractionResult()
    try:
        try:
            result.fingerprint = fingerprint(job.path)
            check_whole(job.path)
        except OSError as error:  # not around the rest: a full disk is no fault of the video
            raise BadVideo(UNREADABLE, error.strerror or str(error)) from None
        try:
            _extract(job, Video.listed(job.path), result, advance)
        except UnreliableIndex:
            _extract(job, Video.scanned(job.path), result, advance)
    except BadVideo as error:
        return ExtractionResult(result.fingerprint, (error.reason, str(error)))
    return result


def _extract(
    job: VideoJob, video: Video, result: ExtractionResult, advance: Callable[[float], None]
) -> None:
    video.orient()
    result.timeline, result.facts = video.timeline, video.facts
    if not job.decode:
        return
    frames = result.frames = _wanted(job, video.timeline)
    content = [xxhash.xxh3_128_hexdigest(each.data) for each in (frames, video.timeline.starts)]
    digest = result.fingerprint and result.fingerprint["digest"]
    name = digest_json(
        [REVISION, str(job.path), digest, job.settings.size, video.is_scanned, content]
    )
    frame_file = result.frame_file = FrameFile(
        job.plan_path.with_name(f"{name}.npy"), job.settings.size
    )
    stored = frame_file.recover()
    if stored == len(frames):
        return

    def reported(pictures: Iterable[Array]) -> Iterator[Array]:
        for done, picture in enumerate(pictures, stored):
            advance(done / len(frames))
            yield picture

    with closing(video.pictures(frames[stored:], job.settings.size)) as pictures:
        frame_file.extend(reported(pictures))


def _wanted(job: VideoJob, timeline: Timeline) -> Array:
    wanted = np.zeros(len(timeline.starts), bool)
    for _, _, moments in moments_of(job.plan_path, job.clip, len(job.settings.cameras)):
        inside = in_video(moments, timeline, job.settings)
        frames = frames_for(moments.only(inside), timeline, job.settings)
        wanted[frames[frames >= 0]] = True
    return np.flatnonzero(wanted)


def run_all(
    jobs: list[VideoJob], workers: int, advance: Callable[[float], None]
) -> Generator[ExtractionResult, None, None]:
    """Results in the order of the jobs. With one worker, progress is also reported mid-video."""
    workers = min(workers, len(jobs))
    if workers <= 1:
        yield from (run(job, advance) for job in jobs)
        return
    context = multiprocessing.get_context("spawn")  # a fork would inherit FFmpeg's dead threads
    parent_pipe, parent_end = context.Pipe(duplex=False)
    queued: deque[Future[ExtractionResult]] = deque()
    pool = ProcessPoolExecutor(workers, context, _exit_with_parent, (parent_pipe,))
    # Workers inherit this thread's mask, so Ctrl-C reaches none, not even during its imports.
    starter = ThreadPoolExecutor(1, "", signal.pthread_sigmask, (signal.SIG_BLOCK, [signal.SIGINT]))
    with parent_pipe, pool, parent_end, starter:
        try:
            for job in jobs:
                queued.append(starter.submit(pool.submit, run, job).result())
                if len(queued) >= workers * _QUEUED_PER_WORKER:
                    yield queued.popleft().result()
            while queued:
                yield queued.popleft().result()
        except BrokenProcessPool:
            raise CollectorError("a worker process died: run the command again to resume") from None


def _exit_with_parent(parent_pipe: Connection) -> None:
    """End this worker as soon as the parent closes the pipe, even by being killed."""

    def wait() -> None:
        parent_pipe.poll(None)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
