"""Where a bucket's files wait for their puts: a sink's folder, inside the spool's.

    staging/<hash of the URL>/    as `formats/folder/listing.py` describes it, and also:
        _uploaded                 the uploader id, and the last file of each kind that was put

The folder's commits say that parts are stored while their files are still here. So a file that is
missing or damaged must be noticed: the folder then starts afresh, and the spool gives those parts
again.
"""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from collector.errors import DamagedData
from collector.formats.arrow.file import CheckedArrow
from collector.formats.base import errors_naming
from collector.formats.checksums import read_checked
from collector.formats.folder import listing
from collector.formats.folder.listing import FileName
from collector.host import Host
from collector.storage.atomic import replace_file
from collector.storage.envelope import FileEnvelope
from collector.storage.filesystem import read_file
from collector.storage.object_store import BucketUrl

VERSION = 1
UPLOADED = "_uploaded"

_ENVELOPE = FileEnvelope(b"RLUP")


class StagedFiles(NamedTuple):
    """Those that are committed and not yet uploaded, in order."""

    uploader: str
    annotations: list[Path]
    episodes: list[Path]


class StagingFolder:
    """For whoever holds the folder's lock. Call `check` once its commits are recovered."""

    def __init__(self, spool: Path, url: BucketUrl, host: Host) -> None:
        self.path = spool / "staging" / xxh3_64_hexdigest(str(url).encode())
        self._folders = {"annotations": self.path / listing.ANNOTATIONS, "episodes": self.path}
        self._fs, self._random = host.fs, host.random

    def check(self) -> None:
        """Read all that waits. Raises `DamagedData` after emptying the folder, on any damage."""
        if not self._fs.exists(self.path / UPLOADED):
            self._write({"uploader": self._random_id()})
        try:
            staged = self.files()
            for file in staged.annotations + staged.episodes:
                with errors_naming(file), closing(self._fs.open(file, "read")) as opened:
                    for where in CheckedArrow(opened.read, opened.size()).batches:
                        read_checked(opened.read, where)
        except DamagedData:
            self._empty()
            raise

    def files(self) -> StagedFiles:
        """Raises `DamagedData` if one is missing."""
        record = self._read()
        waiting = {
            kind: self._files_after(record.get(kind, ""), folder)
            for kind, folder in self._folders.items()
        }
        return StagedFiles(record["uploader"], **waiting)

    def note_uploaded(self, file: Path) -> None:
        kind = "episodes" if file.parent == self.path else "annotations"
        self._write(self._read() | {kind: file.name})
        self._fs.unlink(file)

    def change_uploader(self) -> str:
        uploader = self._random_id()
        self._write(self._read() | {"uploader": uploader})
        return uploader

    def _random_id(self) -> str:
        return self._random.randbytes(8).hex()

    def _files_after(self, uploaded: str, folder: Path) -> list[Path]:
        previous = FileName.parse(uploaded)
        files, expected = [], previous.next_place if previous else (1, 1)
        for name in self._names_in(folder):
            if str(name) <= uploaded:  # a crash came before its removal
                self._fs.unlink(folder / str(name))
            elif (name.commit, name.number) == expected:
                files.append(folder / str(name))
                expected = name.next_place
        last = listing.read_commit(folder, self._fs) or listing.Commit("arrow")
        if expected != (last.number + 1, 1):
            raise DamagedData(f"{folder} has lost a file that was not yet uploaded")
        return files

    def _names_in(self, folder: Path) -> list[FileName]:
        return listing.data_names(self._fs.list(folder)) if self._fs.exists(folder) else []

    def _empty(self) -> None:
        """The commit records go first, since they say that the files' parts are stored."""
        folders = self._folders.values()
        records = [folder / listing.RECORD for folder in folders]
        files = [folder / str(name) for folder in folders for name in self._names_in(folder)]
        for path in filter(self._fs.exists, [*records, *files, self.path / UPLOADED]):
            self._fs.unlink(path)
            self._fs.sync_directory(path.parent)

    def _read(self) -> dict[str, str]:
        path = self.path / UPLOADED
        try:
            return dict(_ENVELOPE.unpack(VERSION, path, read_file(self._fs, path)))
        except FileNotFoundError:
            raise DamagedData(f"{path} was moved or removed while in use") from None

    def _write(self, record: dict[str, str]) -> None:
        replace_file(self._fs, self.path / UPLOADED, _ENVELOPE.pack(VERSION, record))
