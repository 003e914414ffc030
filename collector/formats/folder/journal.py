"""`_compact`: what `collector compact` has merged in a folder, and which files do not count.

It is a msgpack map, in an envelope with the magic "RLCJ". `replace.py` writes it.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from collector.errors import DamagedData
from collector.storage.envelope import FileEnvelope
from collector.storage.filesystem import LOCAL, FileSystem, read_file

VERSION = 1
JOURNAL = "_compact"

_ENVELOPE = FileEnvelope(b"RLCJ")


class Merge(NamedTuple):
    """The commits from `first` to `last` have become one, which has the number `last`.

    Its files are numbered on from those that `last` had before, so no name is ever used twice.
    """

    first: int
    last: int
    replaced: int  # the file numbers up to this one are gone
    total: int  # the highest file number

    def has_replaced(self, commit: int, number: int) -> bool:
        return self.first <= commit < self.last or (commit == self.last and number <= self.replaced)


class Journal(NamedTuple):
    turn: int = 0  # rises with every change, so that a reader can tell that there was one
    hidden: tuple[str, ...] = ()  # these files do not count, and are to be deleted
    merges: tuple[Merge, ...] = ()
    left_out: tuple[str, ...] = ()  # the fields that merged CSV files said they lacked

    def visible(self, names: Iterable[str]) -> list[str]:
        hidden = set(self.hidden)
        return [name for name in names if name not in hidden]

    def pack(self) -> bytes:
        return _ENVELOPE.pack(VERSION, self._asdict())


def read_journal(directory: Path, fs: FileSystem = LOCAL) -> Journal:
    """An empty one if the folder was never compacted. Raises `DamagedData` or `NewerFormat`."""
    path = directory / JOURNAL
    try:
        data = read_file(fs, path)
    except FileNotFoundError:
        return Journal()
    document = _ENVELOPE.unpack(VERSION, path, data)
    with suppress(TypeError):
        turn, hidden, merges, left_out = Journal(**document)
        return Journal(turn, tuple(hidden), tuple(map(Merge._make, merges)), tuple(left_out))
    raise DamagedData(f"{path} is damaged: it is not a journal")


def intact_journal(directory: Path, fs: FileSystem = LOCAL) -> Journal:
    """A damaged one hides nothing. Readers drop the repeats, and `verify` reports the damage."""
    try:
        return read_journal(directory, fs)
    except DamagedData:
        return Journal()
