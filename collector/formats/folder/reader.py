"""One stored file of either format, wherever its bytes are."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from os.path import splitext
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


def _read(path: Path, offset: int, size: int) -> bytes:
    with closing(LOCAL.open(path, "read")) as file:
        return file.read(offset, size)


class StoredFile:
    """Reads one Arrow or CSV file, a batch at a time.

    Damage raises a `DamagedData` that names the file. The file is not kept open between calls.
    """

    def __init__(self, name: Path | str, read: ReadAt | None = None, size: int = 0) -> None:
        """Without `read` and `size`, `name` is a path. Else it gives the format, and a name."""
        self.name = name
        if read is None:
            read, size = partial(_read, Path(name)), Path(name).stat().st_size
        with errors_naming(name):
            self.decoder: Decoder = _DECODERS[splitext(name)[1]](read, size)

    @classmethod
    def in_memory(cls, name: Path | str, data: bytes) -> "StoredFile":
        return cls(name, lambda at, size: data[at : at + size], len(data))

    def scan(self) -> Iterator[tuple[ByteRange, list[Head]]]:
        with errors_naming(self.name):
            yield from self.decoder.scan()

    def outline(self, field: str) -> Iterator[tuple[ByteRange, list[Head], Parts]]:
        with errors_naming(self.name):
            yield from self.decoder.outline(field)

    def load(self, where: ByteRange) -> Parts:
        with errors_naming(self.name):
            return self.decoder.load(where)

    def __iter__(self) -> Iterator[Trajectory]:
        with errors_naming(self.name):
            for where, heads in self.decoder.scan():
                yield from map(self.decoder.load(where).__getitem__, range(len(heads)))
