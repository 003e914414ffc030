"""The part of a recording that is held in memory: for a viewer, or for want of any output."""

import threading
import time
from collections import deque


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
        self._moved = time.monotonic()  # when the consumer last got on, or had nothing to do
        self._changed = threading.Condition()

    def put(self, piece: bytes) -> None:
        with self._changed:
            if not self._size + self._taken:
                self._moved = time.monotonic()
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
            self._taken, self._moved = 0, time.monotonic()
            self._changed.notify_all()

    def wait(self, size: int, patience: float) -> bool:
        """Wait until at most `size` bytes are left, or fail after `patience` idle seconds."""
        with self._changed:
            while self._size + self._taken > size:
                left = self._moved + patience - time.monotonic()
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
