"""A part's place, and the same in 80 bytes, since a folder may have millions."""

import struct
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from collector.dataset.store import ListedFile
from collector.formats.base import ByteRange, Head
from collector.trajectory import Array

T = TypeVar("T")
BatchKey: TypeAlias = tuple[ListedFile, int]  # the file, and the batch's offset in it

# A packed place: the file's number, the batch's offset and the row; the batch's size and checksum;
# and the head without its id, in which the actor is a number.
_CODES = {
    "file": "I", "offset": "q", "row": "I", "size": "q", "checksum": "Q",
    "arrival": "q", "part": "q", "first_step": "q", "last": "?", "length": "q",
    "actor": "I", "interrupted": "?", "policy_version": "q", "has_version": "?",
}  # fmt: skip
_PLACE = struct.Struct("=" + "".join(_CODES.values()))
PLACE_DTYPE = np.dtype(list(_CODES.items()))
PLACE_BYTES = _PLACE.size
_ROW = struct.Struct(f"=IqI {PLACE_BYTES - 16}x")


class Place(NamedTuple):
    """A stored part, and where it is."""

    head: Head
    file: ListedFile
    batch: ByteRange
    row: int

    @property
    def key(self) -> BatchKey:
        return self.file, self.batch[0]


class _Numbers(dict[T, int], Generic[T]):
    """Gives each new key the next number."""

    def __init__(self, first: Iterable[T]) -> None:
        self.by_number = list(first)
        self.update((key, number) for number, key in enumerate(self.by_number))

    def __missing__(self, key: T) -> int:
        number = self[key] = len(self.by_number)
        self.by_number.append(key)
        return number


class PlacePacker:
    """Packs places, without their ids. It numbers the files and the actors, so keep it."""

    def __init__(self, files: Iterable[ListedFile] = (), actors: Iterable[str] = ()) -> None:
        self._files, self._actors = _Numbers(files), _Numbers(actors)
        self.files, self.actors = self._files.by_number, self._actors.by_number
        self._latest: ListedFile | None = None
        self._file = 0

    def pack(self, place: Place) -> bytes:
        head, file, (offset, size, checksum), row = place
        arrival, _, part, first_step, last, length, actor, interrupted, version = head
        if file is not self._latest:
            self._latest, self._file = file, self._files[file]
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
        actor, version = self.actors[actor], version if has_version else None
        head = Head(arrival, id, part, first_step, last, length, actor, interrupted, version)
        return Place(head, self.files[file], (offset, size, checksum), row)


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
        files = self._packer.files
        return [((files[file], at), row) for file, at, row in _ROW.iter_unpack(self._data)]

    def as_array(self) -> Array:
        return np.frombuffer(self._data, PLACE_DTYPE)
