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
    """Logs training curves, text, images and video to Rerun, from an actor or a learner.

    It writes to `.rrd` files, to a viewer, or to both. Given neither, it keeps the latest data in
    memory, for `save`. Only `close` ever waits for a viewer. Any thread may log, but each process
    needs a logger of its own.

    ```python
    with collector.RerunLogger("ppo", job_name="run 7", save="runs/7.rrd") as logger:
        for epoch in range(100):
            logger.log("loss", train())
            logger.end_epoch(epoch)
    ```

    Args:
        application_id: The name under which the viewer lists the recording and keeps its layout.
        recording_id: The recording's id, which is otherwise random. Loggers that share both ids
            appear as one recording.
        job_name: Text to show at `/job_name`.
        timeline: The name of the timeline that epochs and steps are counted on. Rerun and the video
            streams have taken `log_time`, `log_tick` and `frame`.
        save: The `.rrd` file to write, or several. Missing folders are made.
        overwrite: Whether `save` may replace a file that exists.
        connect: The viewer to send to, as `HOST:PORT` or as a URL such as
            `rerun+http://HOST:9876/relay`.
        spawn: Whether to open a viewer, or use the one on port 9876. It excludes `connect`.
        memory_bytes: The most bytes to hold for a viewer that is behind, or when there is no
            output. Past that, the oldest data is dropped.
        viewer_timeout: The seconds after which `close` gives up on a viewer that takes no data.

    Raises:
        UsageError: A file exists or cannot be written, or an argument is invalid.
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
        """The current epoch, which starts at 0."""
        return self._epoch

    @property
    def stream(self) -> rr.RecordingStream:
        """Rerun's own stream, set to the current epoch, for other archetypes and for layouts.

        What you log on it reaches all of the logger's outputs.
        """
        self._return_to_epoch()
        return self._recording.stream

    @property
    def dropped_bytes(self) -> int:
        """The bytes that the viewer missed, or that memory had no room for. Files miss nothing."""
        return self._recording.dropped_bytes

    def end_epoch(self, epoch: int | None = None) -> None:
        """Move on to the next epoch.

        Args:
            epoch: The epoch that has ended, if not the current one. The new epoch is one higher.
        """
        self._epoch = _position(self._at(epoch) + 1)
        self._return_to_epoch()

    def log(self, name: str, value: object) -> None:
        """Log a number as a scalar, or anything else as text, at the current epoch.

        Args:
            name: Where it goes, as in `log_scalar` or `log_text`.
            value: The value. An array or a tensor that holds one number counts as a number.
        """
        if (number := values.as_number(value)) is None:
            self.log_text(name, value)
        else:
            self.log_scalar(name, number)

    def log_scalar(self, name: str, value: Any, step: int | None = None) -> None:
        """Log a point of a curve.

        Args:
            name: `loss` goes to `/metrics/loss`. A name with a slash is a path of its own.
            value: A number, or an array or tensor that holds one.
            step: Its place on the timeline, if not the current epoch.

        Raises:
            InvalidValue: `value` is not one number.
        """
        if (number := values.as_number(value)) is None:
            raise InvalidValue(f"the scalar {quoted(name)} is not one number: {quoted(value)}")
        self._log(named_path("metrics", name), rr.Scalars(number), step, 8)

    def log_text(self, name: str, text: object, step: int | None = None) -> None:
        """Log a line of text.

        Args:
            name: `phase` goes to `/annotations/phase`. A name with a slash is a path of its own.
            text: The text. Any other value is shown as `str` gives it.
            step: Its place on the timeline, if not the current epoch.
        """
        line = values.encodable(text)
        self._log(named_path("annotations", name), rr.TextLog(line), step, len(line))

    def log_image(self, name: str, image: Any, step: int | None = None) -> None:
        """Log a copy of an image.

        Args:
            name: `front` goes to `/images/front`. A name with a slash is a path of its own.
            image: A numpy array or torch tensor: `[H, W]`, or with 1, 3 or 4 channels, which come
                last or first.
            step: Its place on the timeline, if not the current epoch.

        Raises:
            InvalidValue: `image` is not numeric, or has another shape.
        """
        array = values.as_array(name, image)
        self._log(named_path("images", name), values.image(name, array), step, array.nbytes)

    def log_tensor(self, name: str, tensor: Any, step: int | None = None) -> None:
        """Log a copy of an array of any shape.

        Args:
            name: `grads` goes to `/tensors/grads`. A name with a slash is a path of its own.
            tensor: A numpy array or torch tensor.
            step: Its place on the timeline, if not the current epoch.

        Raises:
            InvalidValue: `tensor` is empty, or is not numeric.
        """
        array = values.as_array(name, tensor)
        self._log(named_path("tensors", name), values.tensor(name, array), step, array.nbytes)

    def video_stream(self, name: str) -> "VideoStream":
        """Return a stream to log a camera's frames to.

        Args:
            name: The frames go to `/video_streams/NAME`. The same name gives the same stream while
                you hold a reference to it. After that it gives a new one, which counts from 0.
        """
        with self._lock:
            return self._videos.setdefault(checked_name(name), VideoStream(self, name))

    def flush(self) -> None:
        """Make all that was logged so far readable in the files. It does not sync them to disk."""
        self._recording.flush()

    def save(self, path: SavePath, *, overwrite: bool = False) -> None:
        """Write the data in memory to a file.

        Args:
            path: The `.rrd` file to write.
            overwrite: Whether to replace a file that exists.

        Raises:
            UsageError: The logger has a file or a viewer, and so keeps nothing in memory; or `path`
                cannot be written.
        """
        self._log_job_name()  # the first copy may have been dropped
        self._recording.save_memory(path, overwrite)

    def close(self) -> None:
        """Finish the files, and then send the viewer the rest of the data.

        The logger also closes when the interpreter exits. A `multiprocessing` worker skips that, so
        use `with` there.
        """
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
    """A camera's frames, numbered on the `frame` timeline. `RerunLogger.video_stream` gives one."""

    def __init__(self, logger: RerunLogger, name: str) -> None:
        self._logger = logger
        self._name = name
        self._path = entity_path(["video_streams", *(name.split("/") if name else ())])
        self._count = 0
        self._latest = -MAX_INTEGER
        self._lock = threading.Lock()

    @property
    def frame_count(self) -> int:
        """The number of frames since the last `reset`, which is also the next frame's number."""
        return self._count

    def reset(self) -> None:
        """Number the next frame 0, as at the start of an episode."""
        with self._lock:
            self._count = 0

    def log_frame(self, image: Any, step: int | None = None) -> None:
        """Log the next frame.

        Args:
            image: An image, as for `RerunLogger.log_image`.
            step: Its place on the logger's timeline, if not the current epoch. A frame is never
                placed before an earlier one there, even after `reset`.
        """
        array = values.as_array(self._name, image)
        frame = values.image(self._name, array)
        with self._lock:
            self._latest = max(self._latest, self._logger._at(step))
            self._logger._log(self._path, frame, self._latest, array.nbytes, frame=self._count)
            self._count += 1
