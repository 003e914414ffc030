"""Decoding stored parts, a batch at a time."""

from pathlib import Path

from collector.dataset.packing import Place
from collector.dataset.places import warn_deleted
from collector.errors import CollectorError
from collector.formats.base import ByteRange, Parts, errors_naming
from collector.formats.folder.reader import StoredFile
from collector.limits import MIB
from collector.trajectory import Trajectory

_CACHED_BYTES = 64 * MIB
_CACHED_FILES = 256


class FileDeleted(CollectorError):
    """A file was there when its folder was listed, and is gone."""


class BatchCache:
    """Decodes parts. It keeps the latest batches, as neighbours are often wanted next.

    That is enough for a reader that takes parts in the order in which they were stored.
    """

    def __init__(self) -> None:
        self._files: dict[Path, StoredFile] = {}
        self._batches: dict[tuple[Path, ByteRange], Parts] = {}
        self._bytes = 0
        self._unreported: set[Path] = set()
        self.deleted: set[Path] = set()

    def part(self, place: Place) -> Trajectory:
        """Raises `FileDeleted`, as `load` does."""
        parts = self.load(place.path, place.batch)
        with errors_naming(place.path):
            return parts[place.row]

    def part_if_left(self, place: Place) -> Trajectory | None:
        """None if its file has been deleted."""
        try:
            return self.part(place)
        except FileDeleted:
            self.report_deleted()
            return None

    def report_deleted(self) -> None:
        """Warns of each deleted file once."""
        while self._unreported:
            warn_deleted(self._unreported.pop())

    def load(self, path: Path, batch: ByteRange) -> Parts:
        if (parts := self._batches.get((path, batch))) is not None:
            return parts
        while self._bytes > _CACHED_BYTES:
            self.drop(*next(iter(self._batches)))
        try:
            parts = self._batches[path, batch] = self._file(path).load(batch)
        except FileNotFoundError:
            if path not in self.deleted:
                self.deleted.add(path)
                self._unreported.add(path)
            raise FileDeleted(f"{path} was deleted after its folder was opened") from None
        self._bytes += _memory_of(parts)
        return parts

    def drop(self, path: Path, batch: ByteRange) -> None:
        self._bytes -= _memory_of(self._batches.pop((path, batch)))

    def _file(self, path: Path) -> StoredFile:
        if path not in self._files:
            if len(self._files) >= _CACHED_FILES:
                del self._files[next(iter(self._files))]
            self._files[path] = StoredFile(path)
        return self._files[path]


def _memory_of(parts: Parts) -> int:
    return parts.nbytes + MIB // 4  # the Python objects around the arrays
