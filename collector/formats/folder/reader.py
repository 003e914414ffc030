"""One stored file of either format, on disk or in memory."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from collector.formats.arrow.file import ArrowDecoder
from collector.formats.base import ByteRange, Decoder, Head, Parts, ReadAt, errors_naming
from collector.formats.csv.file import CsvDecoder
from collector.storage.filesystem import LOCAL
from collector.trajectory import Trajectory

_DECODERS: dict[str, Callable[[ReadAt, int], Decoder]] = {
    ".arrow": ArrowDecoder,
    ".csv": CsvDecoder,
}


def is_data_file(path: Path) -> bool:
    return path.suffix in _DECODERS and path.is_file()


class StoredFile:
    """Reads one Arrow or CSV file, a batch at a time.

    Damage raises a `DamagedData` that names the file. The file is not kept open between calls.
    """

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        """With `data`, `path` only gives the format and a name for errors."""
        self.path = path
        self.size = path.stat().st_size if data is None else len(data)
        read: ReadAt = self._read if data is None else lambda at, size: data[at : at + size]
        with errors_naming(path):
            self.decoder: Decoder = _DECODERS[path.suffix](read, self.size)

    def _read(self, offset: int, size: int) -> bytes:
        with closing(LOCAL.open(self.path, "read")) as file:
            return file.read(offset, size)

    def scan(self) -> Iterator[tuple[ByteRange, list[Head]]]:
        with errors_naming(self.path):
            yield from self.decoder.scan()

    def load(self, where: ByteRange) -> Parts:
        with errors_naming(self.path):
            return self.decoder.load(where)

    def __iter__(self) -> Iterator[Trajectory]:
        with errors_naming(self.path):
            for where, heads in self.decoder.scan():
                yield from map(self.decoder.load(where).__getitem__, range(len(heads)))
