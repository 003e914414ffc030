"""A sink's folder: the names in it, and its commit record.

    0000000012-2of3-9f3a1c2b.arrow   commit 12's second file of three, and its schema's digest
    .0000000013-1.tmp                a file of commit 13, which is not yet renamed or never will be
    _commit                          a msgpack map, in an envelope with the magic "RLCM"
    _annotations/                    a folder like this one, of annotations: see `annotations.py`
    .lock                            empty; held by the one writer
    _compact, .compact.lock          those of `collector compact`: see `journal.py`

Other readers skip names that start with a dot or an underscore.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from collector.errors import DamagedData
from collector.formats.folder.journal import JOURNAL, intact_journal
from collector.storage.envelope import FileEnvelope
from collector.storage.filesystem import LOCAL, FileSystem, read_file

VERSION = 1
KINDS = ("arrow", "csv")
RECORD = "_commit"
ANNOTATIONS = "_annotations"
LOCK = ".lock"
COMPACT_LOCK = ".compact.lock"
RUN_LOCK = ".run.lock"  # one level up, in a folder that was given to `collector.serve`

_ENVELOPE = FileEnvelope(b"RLCM")
_DATA = re.compile(r"([0-9]{10})-([0-9]{1,9})of([0-9]{1,9})-([0-9a-f]{8})\.(arrow|csv)")
_TEMPORARY = re.compile(rf"\.([0-9]{{10}}-[0-9]+|{RECORD})\.tmp")


class FileName(NamedTuple):
    """A data file's name. Names sort in the order of their files' first parts."""

    commit: int
    number: int  # from 1
    total: int
    digest: str
    kind: str

    @classmethod
    def parse(cls, name: str) -> "FileName | None":
        match = _DATA.fullmatch(name)
        return match and cls(int(match[1]), int(match[2]), int(match[3]), match[4], match[5])

    @property
    def next_place(self) -> tuple[int, int]:
        """The next file's commit, and its number in that commit."""
        return (self.commit, self.number + 1) if self.number < self.total else (self.commit + 1, 1)

    def __str__(self) -> str:
        place = f"{self.number:0{len(str(self.total))}}of{self.total}"
        return f"{self.commit:010}-{place}-{self.digest}.{self.kind}"


def temporary_name(commit: int, number: int) -> str:
    return f".{commit:010}-{number}.tmp"


def is_temporary(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None


@dataclass(frozen=True)
class Commit:
    """The latest commit. Writing this record is the moment at which its files count as stored."""

    kind: str
    number: int = 0
    files: list[str] = field(default_factory=list)
    state: Any = None  # the writer's own: how far it had got with these files

    @property
    def renames(self) -> dict[str, str]:
        """Each file's temporary name, and its final one."""
        return {temporary_name(self.number, n): name for n, name in enumerate(self.files, 1)}

    def pack(self) -> bytes:
        return _ENVELOPE.pack(VERSION, vars(self))


def read_commit(directory: Path, fs: FileSystem = LOCAL) -> Commit | None:
    path = directory / RECORD
    try:
        data = read_file(fs, path)
    except FileNotFoundError:
        return None
    document = _ENVELOPE.unpack(VERSION, path, data)
    with suppress(ValueError, TypeError):
        commit = Commit(**document)
        if type(commit.number) is int and all(map(FileName.parse, commit.files)):
            return commit
    raise DamagedData(f"{path} is damaged: it is not a commit record")


def data_names(names: list[str]) -> list[FileName]:
    return [name for name in map(FileName.parse, names) if name]


def is_folder(path: Path) -> bool:
    """Whether a sink writes here, or could be about to: an empty folder is one with no data yet."""
    if not path.is_dir():
        return False
    names = LOCAL.list(path)
    return (
        RECORD in names
        or JOURNAL in names
        or all(n == LOCK or is_temporary(n) for n in names)
        or any(map(FileName.parse, names))
    )


def sink_folder(path: Path) -> Path:
    """The sink's folder that a user means by `path`: itself, or else its `arrow` or its `csv`.

    In a run's folder that has neither yet, it is the `arrow` that is about to be made.
    """
    inner = [path / kind for kind in KINDS if (path / kind).is_dir()]
    if not (inner or (path / RUN_LOCK).exists()) or is_folder(path):
        return path
    expected = path / KINDS[0] if (path / RUN_LOCK).exists() else path
    return next(filter(is_folder, inner), expected)


def committed_names(directory: Path, fs: FileSystem = LOCAL) -> list[str]:
    """The names of the files of whole commits, in order.

    Only `compact` adds a file that sorts before one that is listed now.
    """
    journal = intact_journal(directory, fs)
    while True:  # while the journal stands, no file that counts is added or deleted by `compact`
        names = _names_of_whole_commits(directory, fs)
        if journal == (journal := intact_journal(directory, fs)):
            return journal.visible(names)


def _names_of_whole_commits(directory: Path, fs: FileSystem) -> list[str]:
    # A listing that races with renames may show a later file and miss an earlier one, so the
    # record decides first how far to trust it.
    newest = _newest_whole_commit(directory, fs)
    names = [name for name in fs.list(directory) if _DATA.fullmatch(name)]
    if names and (last := _commit_in(names[-1])) > newest:
        # A writer records before it renames. So files that are still ahead of the record now
        # were copied in, or the record was lost or restored, and they count.
        later = _intact_commit(directory, fs)
        if later is not None and later.number >= last:
            names = [name for name in names if _commit_in(name) <= newest]
    return names


def _commit_in(name: str) -> int:
    return int(name[:10])


def _intact_commit(directory: Path, fs: FileSystem) -> Commit | None:
    try:
        return read_commit(directory, fs)
    except DamagedData:  # the files have their own checksums, and `verify` reports the record
        return None


def _newest_whole_commit(directory: Path, fs: FileSystem) -> int:
    if (commit := _intact_commit(directory, fs)) is None:
        return 0
    return commit.number - any(fs.exists(directory / name) for name in commit.renames)
