"""One stored file of either format, on disk or in memory."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from collector.formats.arrow.file import ArrowDecoder
from collector.formats.base import Block, Decoder, Head, Parts, ReadAt, blaming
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
    """Raises `DamagedData` that names the file. It holds no descriptor between calls."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        """With `data`, `path` only gives the format and a name for errors."""
        self.path = path
        self.size = path.stat().st_size if data is None else len(data)
        read: ReadAt = self._read if data is None else lambda at, size: data[at : at + size]
        with blaming(path):
            self.decoder: Decoder = _DECODERS[path.suffix](read, self.size)

    def _read(self, offset: int, size: int) -> bytes:
        with closing(LOCAL.open(self.path, "read")) as file:
            return file.read(offset, size)

    def scan(self) -> Iterator[tuple[Block, list[Head]]]:
        with blaming(self.path):
            yield from self.decoder.scan()

    def load(self, block: Block) -> Parts:
        with blaming(self.path):
            return self.decoder.load(block)

    def __iter__(self) -> Iterator[Trajectory]:
        with blaming(self.path):
            for block, heads in self.decoder.scan():
                yield from map(self.decoder.load(block).__getitem__, range(len(heads)))


def parse_file(name: str, data: bytes) -> list[Trajectory]:
    """The parts in the bytes of a file called `name`."""
    return list(StoredFile(Path(name), data))
