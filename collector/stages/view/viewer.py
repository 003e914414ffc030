"""Sending a recording to a viewer.

With a viewer that is absent or stuck, Rerun's own sink blocks `log`, the files on the same stream
and the interpreter's exit, and no call cancels it. So a child process holds the connection, a
thread feeds it from a bounded buffer, and giving up is killing it.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import rerun as rr

from collector.display import quoted
from collector.errors import CollectorError, UsageError
from collector.transport.address import redact

_SPAWN_PORT = 9876  # Rerun's default
_DISPLAYS = ("DISPLAY", "WAYLAND_DISPLAY", "WAYLAND_SOCKET")
_START_SECONDS = 30  # for the child to load Rerun; a second, unless the machine is overloaded


class RecordingBuffer:
    """Pieces of a recording, each a whole `.rrd`. Past `limit` bytes the oldest are dropped.

    One consumer calls `take`, delivers the piece, and calls `delivered`.
    """

    def __init__(self, limit: int) -> None:
        self.dropped_bytes = 0
        self._limit = limit
        self._pieces: deque[bytes] = deque()
        self._size = 0
        self._taken = 0  # the size of the piece that the consumer has
        self._closed = False
        self._last_progress = time.monotonic()  # when the consumer last delivered, or was idle
        self._changed = threading.Condition()

    def put(self, piece: bytes) -> None:
        with self._changed:
            if not self._size + self._taken:
                self._last_progress = time.monotonic()
            self._pieces.append(piece)
            self._size += len(piece)
            while self._size > self._limit and len(self._pieces) > 1:
                self.dropped_bytes += len(self._pop())
            self._changed.notify_all()

    def pieces(self) -> list[bytes]:
        with self._changed:
            return list(self._pieces)

    def take(self) -> bytes | None:
        """Wait for the oldest piece; `None` once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._pieces or self._closed)
            if self._closed:
                return None
            piece = self._pop()
            self._taken = len(piece)
            return piece

    def delivered(self) -> None:
        with self._changed:
            self._taken, self._last_progress = 0, time.monotonic()
            self._changed.notify_all()

    def wait(self, size: int, idle_timeout: float) -> bool:
        """Wait until at most `size` bytes are left. False after `idle_timeout` with no progress."""
        with self._changed:
            while self._size + self._taken > size:
                left = self._last_progress + idle_timeout - time.monotonic()
                if left <= 0:
                    return False
                self._changed.wait(left)
            return True

    def close(self) -> None:
        """Count what was not delivered as dropped."""
        with self._changed:
            self.dropped_bytes += self._size + self._taken
            self._pieces.clear()
            self._size, self._taken, self._closed = 0, 0, True
            self._changed.notify_all()

    def _pop(self) -> bytes:
        self._size -= len(self._pieces[0])
        return self._pieces.popleft()


def viewer_url(address: str) -> str:
    """Rerun's URL for `HOST:PORT`, `http://HOST:PORT`, or one of its own with or without a path."""
    address = str(address)  # a bare port is then refused like any other mistake
    scheme, _, rest = address.rpartition("://")
    host, _, path = rest.partition("/")
    prefix = "" if scheme.startswith("rerun") else "rerun+"
    url = f"{prefix}{scheme or 'http'}://{host}/{path or 'relay'}"
    with suppress(RuntimeError, UnicodeError):
        if scheme or re.search(r":\d+$", host):
            rr.GrpcSink(url)  # it parses, and does not connect
            return url
    raise UsageError(
        f"the viewer {quoted(redact(address))} is neither HOST:PORT "
        "nor a URL such as rerun+http://127.0.0.1:9876/relay"
    )


def spawn_viewer(stream: rr.RecordingStream, warn: Callable[[str], None]) -> str:
    """Open a viewer that outlives this process, unless one is open, and return its URL."""
    # Rerun looks only on PATH, which lacks an environment that was not activated.
    program = shutil.which("rerun", path=sysconfig.get_path("scripts"))
    if sys.platform == "linux" and not any(map(os.environ.get, _DISPLAYS)):
        warn("there is no display on which to open a viewer")  # and Rerun would wait for it
    else:
        try:
            rr.spawn(
                port=_SPAWN_PORT,
                connect=False,
                hide_welcome_screen=True,
                executable_path=program,
                recording=stream,
            )
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise CollectorError(f"cannot start the Rerun viewer: {reason}") from error
    return viewer_url(f"127.0.0.1:{_SPAWN_PORT}")


class ViewerSender:
    """Delivers a buffer to the viewer at `url`, whenever that is there."""

    def __init__(self, url: str, stream: rr.RecordingStream, buffer: RecordingBuffer) -> None:
        self._url = url
        self._buffer = buffer
        self._started = threading.Event()
        # A socket rather than a pipe: a write to a dead child must not raise SIGPIPE.
        self._socket, theirs = socket.socketpair()
        script = Path(__file__).with_name("viewer_process.py")
        names = (str(rr.get_application_id(stream)), stream.get_recording_id())
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", script, url, *names, str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env={"RUST_LOG": "off"} | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the parent, which still has data to send
            )
        self._thread = threading.Thread(
            target=self._send_pieces, name="collector-viewer", daemon=True
        )
        self._thread.start()

    def __str__(self) -> str:
        return redact(self._url)

    def wait(self, size: int, idle_timeout: float) -> bool:
        """As `RecordingBuffer.wait`, but the child's start does not count as idle time."""
        return self._buffer.wait(size, 0) or (
            self._started.wait(_START_SECONDS) and self._buffer.wait(size, idle_timeout)
        )

    def close(self, idle_timeout: float) -> bool:
        """Deliver the rest, for as long as the viewer takes any. False if it never saw the end.

        Rerun calls a piece delivered once the connection holds it, even if a stuck viewer never
        reads it. Only the child's disconnecting waits for the viewer itself.
        """
        try:
            if self.wait(0, idle_timeout):
                self._socket.shutdown(socket.SHUT_WR)
                with suppress(subprocess.TimeoutExpired):
                    return self._child.wait(idle_timeout) == 0
            return False
        finally:
            self._buffer.close()
            self._child.kill()
            self._child.wait()
            self._thread.join()
            self._socket.close()

    def _send_pieces(self) -> None:
        with suppress(OSError):
            while self._socket.recv(1):
                self._buffer.delivered()
                self._started.set()
                if (piece := self._buffer.take()) is None:
                    break
                self._socket.sendall(len(piece).to_bytes(8, "little"), socket.MSG_NOSIGNAL)
                self._socket.sendall(piece, socket.MSG_NOSIGNAL)
        self._started.set()
