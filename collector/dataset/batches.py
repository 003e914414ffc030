"""Decoding stored parts, a batch at a time."""

import threading
from collections.abc import Callable
from typing import Any

from collector.dataset.packing import Place
from collector.dataset.store import FileDeleted, ListedFile
from collector.formats.base import ByteRange, Parts, errors_naming
from collector.formats.folder.reader import StoredFile
from collector.limits import MIB
from collector.trajectory import Trajectory

_CACHED_BYTES = 64 * MIB
_CACHED_FILES = 256


class BatchCache:
    """Decodes parts. It keeps the latest batches, as neighbours are often wanted next.

    That is enough for a reader that takes parts in the order in which they were stored.
    """

    def __init__(
        self,
        on_deleted: Callable[[ListedFile], None] = lambda file: None,
        *,
        only_expected: bool = False,
    ) -> None:
        self._on_deleted, self._only_expected = on_deleted, only_expected
        self._files: dict[ListedFile, StoredFile] = {}
        self._batches: dict[tuple[ListedFile, ByteRange], Parts] = {}
        self._bytes = 0
        self.deleted: set[ListedFile] = set()

    def part(self, place: Place) -> Trajectory:
        """Raises `FileDeleted`, as `load` does."""
        parts = self.load(place.file, place.batch)
        with errors_naming(place.file):
            return parts[place.row]

    def part_if_left(self, place: Place) -> Trajectory | None:
        """None if its file has been deleted."""
        try:
            return self.part(place)
        except FileDeleted:
            return None

    def load(self, file: ListedFile, batch: ByteRange) -> Parts:
        if (parts := self._batches.get((file, batch))) is not None:
            return parts
        while self._bytes > _CACHED_BYTES:
            self.drop(*next(iter(self._batches)))
        try:
            with file.reading():
                parts = self._batches[file, batch] = self._opened(file).load(batch)
        except FileDeleted:
            if file not in self.deleted:
                self.deleted.add(file)
                self._on_deleted(file)
            raise
        self._bytes += _memory_of(parts)
        return parts

    def drop(self, file: ListedFile, batch: ByteRange) -> None:
        self._bytes -= _memory_of(self._batches.pop((file, batch)))

    def expect(self, places: list[Place]) -> None:
        """These parts are wanted next. With `only_expected`, all other batches are dropped."""
        if self._only_expected:
            for key in self._batches.keys() - {(place.file, place.batch) for place in places}:
                self.drop(*key)

    def _opened(self, file: ListedFile) -> StoredFile:
        if file not in self._files:
            if len(self._files) >= _CACHED_FILES:
                del self._files[next(iter(self._files))]
            self._files[file] = file.open()
        return self._files[file]


class ThreadBatches(threading.local):
    """A `BatchCache` for each thread. A copy in another process starts empty."""

    def __init__(self, only_expected: bool) -> None:
        self._only_expected = only_expected
        self.batches = BatchCache(only_expected=only_expected)

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadBatches, (self._only_expected,)


def _memory_of(parts: Parts) -> int:
    return parts.nbytes + MIB // 4  # the Python objects around the arrays
