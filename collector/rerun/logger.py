"""`RerunLogger`: training curves, notes, images and video from an actor or a learner."""

import operator
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self
from uuid import UUID

import rerun as rr

from collector.display import quoted
from collector.errors import InvalidValue, UsageError
from collector.limits import MAX_INTEGER
from collector.stages.view import values
from collector.stages.view.recording import MEMORY_BYTES, VIEWER_TIMEOUT, Recording, SavePath
from collector.stages.view.values import checked_name, entity_path, named_path

_TAKEN_TIMELINES = ("frame", "log_time", "log_tick")


def _position(value: int) -> int:
    with suppress(TypeError):
        if abs(position := operator.index(value)) <= MAX_INTEGER:  # numpy's and torch's too
            return position
    raise InvalidValue(f"the epoch or step {quoted(value)} is not a 64-bit integer")


class RerunLogger:
    """Writes to any mix of `.rrd` files and a viewer or, given neither, to bounded memory.

        with collector.RerunLogger("ppo", job_name="run 7", save="runs/7.rrd") as logger:
            for epoch in range(100):
                logger.log("loss", train())
                logger.end_epoch(epoch)

    A `step` is a place on the logger's timeline, and defaults to the current epoch. No call waits
    for the viewer except `close`, which gives up once it has taken nothing for `viewer_timeout`
    seconds. Any thread may log.
    """

    def __init__(
        self,
        application_id: str = "collector",
        *,
        recording_id: str | UUID | None = None,
        job_name: str | None = None,
        timeline: str = "epoch",
        save: SavePath | Iterable[SavePath] | None = None,
        overwrite: bool = False,
        connect: str | None = None,
        spawn: bool = False,
        memory_bytes: int = MEMORY_BYTES,
        viewer_timeout: float = VIEWER_TIMEOUT,
    ) -> None:
        if not checked_name(timeline).isprintable() or timeline in ("", *_TAKEN_TIMELINES):
            taken = ", ".join(_TAKEN_TIMELINES)
            raise UsageError(f"the timeline {quoted(timeline)} needs a name other than {taken}")
        self._timeline = timeline
        self._epoch = 0
        self._job_name = job_name
        self._videos: weakref.WeakValueDictionary[str, VideoStream] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._recording = Recording(
            application_id,
            recording_id=str(recording_id) if isinstance(recording_id, UUID) else recording_id,
            save=save,
            overwrite=overwrite,
            connect=connect,
            spawn=spawn,
            memory_bytes=memory_bytes,
            viewer_timeout=viewer_timeout,
        )
        self._log_job_name()

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def stream(self) -> rr.RecordingStream:
        """Rerun's own stream, at the current epoch. What it logs reaches every output."""
        self._return_to_epoch()
        return self._recording.stream

    @property
    def dropped_bytes(self) -> int:
        """What the viewer missed, or memory had no room for. Files miss nothing."""
        return self._recording.dropped_bytes

    def end_epoch(self, epoch: int | None = None) -> None:
        """Move to the epoch after this one, which is the current one by default."""
        self._epoch = _position(self._at(epoch) + 1)
        self._return_to_epoch()

    def log(self, name: str, value: object) -> None:
        """A number as a scalar, and anything else as text, at the current epoch."""
        if (number := values.as_number(value)) is None:
            self.log_text(name, value)
        else:
            self.log_scalar(name, number)

    def log_scalar(self, name: str, value: Any, step: int | None = None) -> None:
        if (number := values.as_number(value)) is None:
            raise InvalidValue(f"the scalar {quoted(name)} is not one number: {quoted(value)}")
        self._log(named_path("metrics", name), rr.Scalars(number), step, 8)

    def log_text(self, name: str, text: object, step: int | None = None) -> None:
        line = values.encodable(text)
        self._log(named_path("annotations", name), rr.TextLog(line), step, len(line))

    def log_image(self, name: str, image: Any, step: int | None = None) -> None:
        """Grey, RGB or RGBA, with the channels last or first."""
        array = values.as_array(name, image)
        self._log(named_path("images", name), values.image(name, array), step, array.nbytes)

    def log_tensor(self, name: str, tensor: Any, step: int | None = None) -> None:
        array = values.as_array(name, tensor)
        self._log(named_path("tensors", name), values.tensor(name, array), step, array.nbytes)

    def video_stream(self, name: str) -> "VideoStream":
        """The stream of this name. It lasts, with its count, for as long as someone holds it."""
        with self._lock:
            return self._videos.setdefault(checked_name(name), VideoStream(self, name))

    def flush(self) -> None:
        """Hand everything logged so far to the operating system, for the files."""
        self._recording.flush()

    def save(self, path: SavePath, *, overwrite: bool = False) -> None:
        """Write what a logger with no outputs holds in memory to a file."""
        self._log_job_name()  # the first copy may have been dropped
        self._recording.save_memory(path, overwrite)

    def close(self) -> None:
        """Finish the files. The interpreter's exit does this too, but `os._exit` does not."""
        self._recording.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _at(self, step: int | None) -> int:
        return self._epoch if step is None else _position(step)

    def _log(
        self, path: str, value: rr.AsComponents, step: int | None, size: int, **more: int
    ) -> None:
        self._recording.log(path, value, {self._timeline: self._at(step), **more}, size)
        self._return_to_epoch()

    def _return_to_epoch(self) -> None:
        """For whoever holds on to `stream`. Rerun keeps a time for each thread."""
        self._recording.stream.set_time(self._timeline, sequence=self._epoch)

    def _log_job_name(self) -> None:
        if self._job_name is not None:
            name = values.encodable(self._job_name)
            self._recording.log("/job_name", rr.TextDocument(name), {}, len(name))


class VideoStream:
    """Frames under `video_streams/NAME`, numbered on the `frame` timeline."""

    def __init__(self, logger: RerunLogger, name: str) -> None:
        self._logger = logger
        self._name = name
        self._path = entity_path(["video_streams", *(name.split("/") if name else ())])
        self._count = 0
        self._latest = -MAX_INTEGER
        self._lock = threading.Lock()

    @property
    def frame_count(self) -> int:
        """Frames since the last `reset`, which is also the next frame's number."""
        return self._count

    def reset(self) -> None:
        with self._lock:
            self._count = 0

    def log_frame(self, image: Any, step: int | None = None) -> None:
        """On the logger's timeline it goes at `step`, but never before an earlier frame."""
        array = values.as_array(self._name, image)
        frame = values.image(self._name, array)
        with self._lock:
            self._latest = max(self._latest, self._logger._at(step))
            self._logger._log(self._path, frame, self._latest, array.nbytes, frame=self._count)
            self._count += 1
