"""A part's place, and the same in 80 bytes, since a folder may have millions."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from collector.formats.base import ByteRange, Head

T = TypeVar("T")
BatchKey: TypeAlias = tuple[Path, int]  # the file, and the batch's offset in it

# The file's number, the batch's offset and the row; the batch's size and checksum; the head without
# its id, in which the actor is a number, and a flag says whether there is a `policy_version`.
_PLACE = struct.Struct("=IqI qQ qqq?qI?q?")
_ROW = struct.Struct(f"=IqI {_PLACE.size - 16}x")


class Place(NamedTuple):
    """A stored part, and where it is."""

    head: Head
    path: Path
    batch: ByteRange
    row: int

    @property
    def key(self) -> BatchKey:
        return self.path, self.batch[0]


class _Numbers(dict[T, int], Generic[T]):
    """Gives each new key the next number."""

    def __init__(self) -> None:
        self.by_number: list[T] = []

    def __missing__(self, key: T) -> int:
        number = self[key] = len(self.by_number)
        self.by_number.append(key)
        return number


class PlacePacker:
    """Packs places, without their ids. Those end to end are the `data` of a `PackedPlaces`."""

    def __init__(self) -> None:
        self._paths: _Numbers[Path] = _Numbers()
        self._actors: _Numbers[str] = _Numbers()
        self._path: Path | None = None  # the latest, as a path is slow to look up
        self._file = 0

    def pack(self, place: Place) -> bytes:
        head, path, (offset, size, checksum), row = place
        arrival, _, part, first_step, last, length, actor, interrupted, version = head
        if path is not self._path:
            self._path, self._file = path, self._paths[path]
        return _PLACE.pack(
            self._file, offset, row, size, checksum, arrival, part, first_step, last, length,
            self._actors[actor], interrupted, version or 0, version is not None,
        )  # fmt: skip

    def places(self, id: str, data: bytes) -> "PackedPlaces":
        return PackedPlaces(id, data, self._paths.by_number, self._actors.by_number)

    def unpack(self, ids: list[str], data: bytes) -> Iterator[Place]:
        """Places of any episodes."""
        paths, actors = self._paths.by_number, self._actors.by_number
        for id_, values in zip(ids, _PLACE.iter_unpack(data), strict=True):
            yield _place(id_, values, paths, actors)


class PackedPlaces:
    """Places of one episode."""

    __slots__ = ("_actors", "_data", "_id", "_paths")

    def __init__(self, id: str, data: bytes, paths: list[Path], actors: list[str]) -> None:
        self._id, self._data, self._paths, self._actors = id, data, paths, actors

    def __len__(self) -> int:
        return len(self._data) // _PLACE.size

    def __getitem__(self, n: int) -> Place:
        values = _PLACE.unpack_from(self._data, n * _PLACE.size)
        return _place(self._id, values, self._paths, self._actors)

    def __iter__(self) -> Iterator[Place]:
        return map(self.__getitem__, range(len(self)))

    def rows(self) -> list[tuple[BatchKey, int]]:
        """Quicker than the places: the `key` and the `row` of each."""
        paths = self._paths
        return [((paths[file], at), row) for file, at, row in _ROW.iter_unpack(self._data)]


def _place(id: str, values: tuple[Any, ...], paths: list[Path], actors: list[str]) -> Place:
    file, offset, row, size, checksum, arrival, *span, actor, interrupted, version, known = values
    head = Head._make((arrival, id, *span, actors[actor], interrupted, version if known else None))
    return Place(head, paths[file], (offset, size, checksum), row)
