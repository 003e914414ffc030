"""One Rerun recording, and its outputs: files, a viewer, or bounded memory.

Files are sinks of the stream itself, and get everything. For the other two, the stream also
encodes into memory, and that is moved piece by piece to a `RecordingBuffer`, which may drop.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import rerun as rr

from collector.display import format_size, quoted
from collector.errors import CollectorError, UsageError
from collector.limits import MIB
from collector.stages.view.viewer import RecordingBuffer, ViewerSender, spawn_viewer, viewer_url
from collector.storage.filesystem import LOCAL, make_directories
from collector.storage.object_store import local_path

SavePath: TypeAlias = str | os.PathLike[str]

MEMORY_BYTES = 64 * MIB
VIEWER_TIMEOUT = 3.0
_PIECE_SECONDS = 0.1  # how far a viewer trails
_PIECES = 8  # a piece is cut early at this fraction of the memory, so dropping one loses little

_log = logging.getLogger("collector")


def _distinct(names: SavePath | Iterable[SavePath] | None) -> list[Path]:
    given = [names] if isinstance(names, str | os.PathLike) else names
    try:
        paths = (local_path(name, "save").resolve() for name in given or ())
        return list(dict.fromkeys(paths))
    except UsageError:
        raise
    except (TypeError, ValueError):
        raise UsageError(f"save takes a path or several, not {quoted(names)}") from None


def _create(paths: list[Path], overwrite: bool) -> list[rr.FileSink]:
    """A sink for each file. Rerun itself would empty an existing one with no warning."""
    made: list[Path] = []
    try:
        for path in paths:
            make_directories(LOCAL, path.parent)
            existed = path.exists()
            path.open("ab" if overwrite or path.is_dir() else "xb").close()
            made += [] if existed else [path]
    except OSError as error:
        for new in made:
            new.unlink()
        taken = path.is_file() and not overwrite
        reason = (
            "it exists (--overwrite or overwrite=True replaces it)" if taken else error.strerror
        )
        raise UsageError(f"cannot write {quoted(str(path))}: {reason}") from error
    return [rr.FileSink(path) for path in paths]


class Recording:
    """A Rerun stream and its outputs. Logging never waits for a viewer, and files miss nothing.

    Any thread may use it. It belongs to the process that made it, and closes when that exits.
    """

    def __init__(
        self,
        application_id: str,
        *,
        recording_id: str | None = None,
        save: SavePath | Iterable[SavePath] | None = None,
        overwrite: bool = False,
        connect: str | None = None,
        spawn: bool = False,
        memory_bytes: int = MEMORY_BYTES,
        viewer_timeout: float = VIEWER_TIMEOUT,
        warn: Callable[[str], None] = _log.warning,
    ) -> None:
        if connect is not None and spawn:
            raise UsageError("either connect to a viewer or spawn one, not both")
        if not memory_bytes > 0:
            raise UsageError(f"memory_bytes must be above 0, not {quoted(memory_bytes)}")
        if not 0 <= viewer_timeout <= threading.TIMEOUT_MAX:
            raise UsageError(
                f"viewer_timeout must be finite and at least 0, not {quoted(viewer_timeout)}"
            )
        url = None if connect is None else viewer_url(connect)
        self.stream = _new_stream(application_id, recording_id)
        if spawn:
            url = spawn_viewer(self.stream, warn)
        files = _create(_distinct(save), overwrite)
        self._memory = rr.binary_stream(self.stream) if url or not files else None
        self.stream.set_sinks(*files, *filter(None, [self._memory]))
        self.stream.send_recording_start_time_nanos(time.time_ns())
        self._buffer = RecordingBuffer(memory_bytes)
        self._viewer = ViewerSender(url, self.stream, self._buffer) if url else None
        self._memory_bytes, self._viewer_timeout = memory_bytes, viewer_timeout
        self._warn = warn
        self.viewer_missed_data = False  # known once it is closed
        self._unbuffered_bytes = 0  # bytes logged since the last piece, roughly
        self._buffering = threading.Lock()
        self._closed = threading.Event()
        self._pid = os.getpid()
        if self._memory:
            threading.Thread(
                target=self._move_periodically, name="collector-rerun", daemon=True
            ).start()
        atexit.register(self.close)  # after Rerun's own handler, so it runs before it

    @property
    def dropped_bytes(self) -> int:
        return self._buffer.dropped_bytes

    def log(self, path: str, value: rr.AsComponents, times: Mapping[str, int], size: int) -> None:
        """Log one row of about `size` bytes, on these timelines, or on all if there are none."""
        self._check_open()
        for timeline, position in times.items():
            self.stream.set_time(timeline, sequence=position)
        self.stream.log(path, value, static=not times, strict=True)
        for timeline in times:  # or they would stick to this thread's next row
            self.stream.disable_timeline(timeline)
        self.count(size)

    def count(self, size: int) -> None:
        """Note bytes given to the stream, so that a fast writer cannot outrun the bound."""
        self._unbuffered_bytes += size
        if self._memory and self._unbuffered_bytes > self._memory_bytes // _PIECES:
            self._move_to_buffer(flush=True)

    def wait_for_viewer(self) -> None:
        """Wait while the viewer is far behind, but only as long as it keeps taking data."""
        if self._viewer:
            self._viewer.wait(self._memory_bytes // 2, self._viewer_timeout)

    def flush(self) -> None:
        self._check_open()
        self._flush()

    def save_memory(self, name: SavePath, overwrite: bool) -> None:
        if self._viewer or not self._memory:
            raise UsageError("only a logger with no file and no viewer keeps its data in memory")
        self.flush()
        copy = _new_stream(str(rr.get_application_id(self.stream)), self.stream.get_recording_id())
        copy.set_sinks(*_create(_distinct(name), overwrite))
        for piece in self._buffer.pieces():
            copy.log_file_from_contents("piece.rrd", piece)
            _flush(copy)  # or Rerun starts a thread for every piece at once
        copy.disconnect()

    def close(self) -> None:
        """Finish the files first, then give the viewer the rest for as long as it takes any."""
        if self._closed.is_set() or os.getpid() != self._pid:
            return
        self._closed.set()
        atexit.unregister(self.close)
        try:
            self._flush()
        finally:
            self.stream.disconnect()
            if self._viewer:
                saw_end = self._viewer.close(self._viewer_timeout)
                self.viewer_missed_data = bool(self.dropped_bytes) or not saw_end
        if self.viewer_missed_data:
            size = format_size(self.dropped_bytes)
            missed = f"missed {size}" if self.dropped_bytes else "may have missed the end"
            self._warn(f"the viewer at {self._viewer} is absent or too slow, and {missed}")

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("this logger was made before a fork: make one in each process")
        if self._closed.is_set():
            raise UsageError("this logger is closed")

    def _flush(self) -> None:
        _flush(self.stream)
        self._move_to_buffer(flush=False)

    def _move_to_buffer(self, flush: bool) -> None:
        with self._buffering:
            self._unbuffered_bytes = 0
            if flush:
                _flush(self.stream)
            if self._memory and (piece := self._memory.read(flush=False)):
                self._buffer.put(piece)

    def _move_periodically(self) -> None:
        while not self._closed.wait(_PIECE_SECONDS):
            self._move_to_buffer(flush=False)


def _new_stream(application_id: str, recording_id: str | None) -> rr.RecordingStream:
    ids = [application_id] if recording_id is None else [application_id, recording_id]
    for name in ids:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise UsageError(f"the id {quoted(name)} is not printable text")
    # The properties would go to the first sink that is set, and so miss the files.
    stream = rr.RecordingStream(application_id, recording_id=recording_id, send_properties=False)
    if not rr.is_enabled(stream):
        raise UsageError("the environment variable RERUN has turned Rerun off: unset it")
    return stream


def _flush(stream: rr.RecordingStream) -> None:
    try:
        stream.flush()
    except RuntimeError as error:
        raise CollectorError(f"cannot write the recording (is the disk full?): {error}") from error
