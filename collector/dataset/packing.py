"""A part's place, and the same in 80 bytes, since a folder may have millions."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from collector.formats.base import ByteRange, Head

T = TypeVar("T")
BatchKey: TypeAlias = tuple[str, int]  # the file, and the batch's offset in it

# The file's number, the batch's offset and the row; the batch's size and checksum; the head without
# its id, in which the actor is a number, and a flag says whether there is a `policy_version`.
_PLACE = struct.Struct("=IqI qQ qqq?qI?q?")
PLACE_BYTES = _PLACE.size
_ROW = struct.Struct(f"=IqI {PLACE_BYTES - 16}x")


class Place(NamedTuple):
    """A stored part, and where it is."""

    head: Head
    path: Path
    batch: ByteRange
    row: int

    @property
    def key(self) -> BatchKey:
        return str(self.path), self.batch[0]


class _Numbers(dict[T, int], Generic[T]):
    """Gives each new key the next number."""

    def __init__(self) -> None:
        self.by_number: list[T] = []

    def __missing__(self, key: T) -> int:
        number = self[key] = len(self.by_number)
        self.by_number.append(key)
        return number


class PlacePacker:
    """Packs places, without their ids. It numbers the files and the actors, so keep it."""

    def __init__(self) -> None:
        self.names: list[str] = []  # of the files, since a `Path` is slow to look up
        self._paths: _Numbers[Path] = _Numbers()
        self._actors: _Numbers[str] = _Numbers()
        self._path: Path | None = None  # the latest
        self._file = 0

    def pack(self, place: Place) -> bytes:
        head, path, (offset, size, checksum), row = place
        arrival, _, part, first_step, last, length, actor, interrupted, version = head
        if path is not self._path:
            self._path, self._file = path, self._paths[path]
            if self._file == len(self.names):
                self.names.append(str(path))
        return _PLACE.pack(
            self._file, offset, row, size, checksum, arrival, part, first_step, last, length,
            self._actors[actor], interrupted, version or 0, version is not None,
        )  # fmt: skip

    def unpack(self, id: str, data: bytes, n: int) -> Place:
        """One of the packed places that lie end to end in `data`."""
        (
            file, offset, row, size, checksum, arrival, part, first_step, last, length,
            actor, interrupted, version, has_version,
        ) = _PLACE.unpack_from(data, n * PLACE_BYTES)  # fmt: skip
        actor, version = self._actors.by_number[actor], version if has_version else None
        head = Head(arrival, id, part, first_step, last, length, actor, interrupted, version)
        return Place(head, self._paths.by_number[file], (offset, size, checksum), row)


class PackedPlaces:
    """Places of one episode."""

    __slots__ = ("_data", "_id", "_packer")

    def __init__(self, packer: PlacePacker, id: str, data: bytes) -> None:
        self._packer, self._id, self._data = packer, id, data

    def __len__(self) -> int:
        return len(self._data) // PLACE_BYTES

    def __getitem__(self, n: int) -> Place:
        return self._packer.unpack(self._id, self._data, n)

    def __iter__(self) -> Iterator[Place]:
        return map(self.__getitem__, range(len(self)))

    def rows(self) -> list[tuple[BatchKey, int]]:
        """Quicker than the places: the `key` and the `row` of each."""
        names = self._packer.names
        return [((names[file], at), row) for file, at, row in _ROW.iter_unpack(self._data)]
