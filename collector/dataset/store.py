"""Where a folder's files are. Readers ask a `Store` for two things: a listing, and some bytes."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from xxhash import xxh3_128_hexdigest

from collector.errors import CollectorError, DamagedData, UsageError
from collector.formats.base import ReadAt
from collector.formats.folder.journal import Journal, intact_journal
from collector.formats.folder.listing import (
    ANNOTATIONS,
    KINDS,
    RECORD,
    FileName,
    committed_names,
    is_folder,
    sink_folder,
)
from collector.formats.folder.reader import StoredFile, is_data_file
from collector.storage.filesystem import LOCAL

log = logging.getLogger("collector")

_SUGGESTED_FOLDERS = 4


class FileDeleted(CollectorError):
    """A file was there when its folder was listed, and is gone. Its parts may be in another."""


class ListedFile(NamedTuple):
    """A file as it was when it was listed. The same name with other bytes is another file."""

    store: "Store"
    name: str  # within the store
    size: int
    stamp: int | str  # changes with the bytes, as a time of modification does

    def __str__(self) -> str:
        return os.path.join(self.store.location, self.name)

    @property
    def read_at(self) -> ReadAt:
        return partial(self.store.read, self.name)

    def open(self) -> StoredFile:
        """A file of episodes. Open and use it inside `reading`."""
        return StoredFile(str(self), self.read_at, self.size)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises `FileDeleted` if the file is gone, or seems damaged because it was replaced."""
        try:
            yield
        except (FileNotFoundError, DamagedData) as error:
            if isinstance(error, DamagedData) and self in self.store.listing().all_files:
                raise
            raise self.deleted() from None

    def deleted(self) -> FileDeleted:
        return FileDeleted(f"{self} was deleted after its folder was opened")


class Listing(NamedTuple):
    """The files of whole commits, each kind in the order of its commits."""

    episodes: list[ListedFile]
    annotations: list[ListedFile]

    @property
    def all_files(self) -> list[ListedFile]:
        return self.episodes + self.annotations


def digest_of(files: list[ListedFile]) -> str:
    """A hash that changes with the files' names, their order or their bytes."""
    return xxh3_128_hexdigest(ascii([file[1:] for file in files]).encode())


class Store(Protocol):
    """A sink's folder, wherever it is. It can be pickled, and used after a fork."""

    location: str  # for messages: absolute, and without secrets
    key: str  # its index is kept under this, so stores with different files differ in it

    def listing(self, known: Listing | None = None) -> Listing:
        """What is there now. Episodes are listed first, so none lacks an annotation of its commit.

        `known` is a follower's last listing. A store that is slow to list may trust it, and look
        only for what follows. A reader that misses a file asks without one.
        """

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Some bytes of a file. Raises `FileNotFoundError` once it is gone."""


class LocalStore:
    """A folder on disk, which need not exist yet; or some of its files, with no annotations."""

    def __init__(self, folder: Path, only: Collection[str] = ()) -> None:
        self.location, self._only = str(folder.absolute()), sorted(set(only))
        self.key = os.path.realpath(folder)
        if only:
            self.key += f" (files {xxh3_128_hexdigest(ascii(self._only).encode())})"

    def listing(self, known: Listing | None = None) -> Listing:
        if self._only:
            return Listing(self.files(self._only), [])
        return Listing(self._committed(""), self._committed(f"{ANNOTATIONS}/"))

    def _committed(self, prefix: str) -> list[ListedFile]:
        before = None
        while True:  # again if a file went meanwhile, since another may have taken its place
            try:
                names = committed_names(Path(self.location, prefix))
            except (FileNotFoundError, NotADirectoryError):
                return []
            files = self.files([prefix + name for name in names])
            if len(files) == len(names) or names == before:
                return files
            before = names

    def files(self, names: Sequence[str]) -> list[ListedFile]:
        """Those of these files that exist."""
        found = []
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(f"{self.location}/{name}")
                found.append(ListedFile(self, name, status.st_size, status.st_mtime_ns))
        return found

    def read(self, name: str, offset: int, size: int) -> bytes:
        with closing(LOCAL.open(Path(f"{self.location}/{name}"), "read")) as file:
            return file.read(offset, size)


def open_store(path: Path) -> Store:
    """The store that a user means by `path`: a run's folder, a sink's, or one of its files."""
    refuse_annotations(path)
    if is_data_file(path):
        return LocalStore(path.parent, only=[path.name])
    if is_folder(path := sink_folder(path)):
        return LocalStore(path)
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder, or an .arrow or .csv file")
    if (path / "meta/info.json").is_file():
        raise UsageError(
            f"{path} looks like a LeRobot dataset: run `collector import lerobot` on it"
        )
    hint = did_you_mean([child for child in sorted(path.iterdir()) if _has_commits(child)])
    raise UsageError(f"{path} is not a folder of trajectories{hint}")


def did_you_mean(folders: Sequence[Path]) -> str:
    """The end of an error about the folder that holds these. It is empty if there are none."""
    names = [str(folder) for folder in folders[:_SUGGESTED_FOLDERS]]
    if len(folders) > _SUGGESTED_FOLDERS:
        names.append("another folder there")
    return f": did you mean {' or '.join(names)}?" if names else ""


def _has_commits(folder: Path) -> bool:
    """Whether it is a sink's folder or a run's. One that may not be read is neither."""
    return any(os.path.exists(folder / inner / RECORD) for inner in ("", *KINDS))


def refuse_annotations(path: Path) -> None:
    folder = (path.parent if path.is_file() else path).absolute()
    if folder.name == ANNOTATIONS:
        raise UsageError(f"{path} holds annotations: give their episodes' folder, {folder.parent}")


def warn_deleted(file: ListedFile) -> None:
    """Old files may be deleted at any time, also between a reader's listing and its reading."""
    if not was_merged(file):
        log.warning("%s was deleted before it was read: going on with what is left", file)


def was_merged(file: ListedFile) -> bool:
    """Whether `compact` has put other files in its place."""
    inner, bare = os.path.split(file.name)
    name, merges = FileName.parse(bare), journal_of(file.store, inner).merges
    return name is not None and any(m.has_replaced(name.commit, name.number) for m in merges)


def journal_of(store: Store, inner: str = "") -> Journal:
    """The journal of `compact`, which only a local folder has. `inner` may be `_annotations`."""
    is_local = isinstance(store, LocalStore)
    return intact_journal(Path(store.location, inner)) if is_local else Journal()


class UnreadFiles:
    """Gives each of a store's files once, to a reader that goes through them in rounds.

    A file may vanish, and its parts come back in a new one. So a reader that misses a file says so,
    goes on, and then takes another round. It must know the steps that it has had by itself.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.listed = store.listing()
        self._given: set[ListedFile] = set()
        self._missed: set[ListedFile] = set()
        self.has_missed = False  # since the last listing

    def take(self) -> Listing:
        """The files of the last listing that have not been taken."""
        given, self._given = self._given, set(self.listed.all_files)
        return Listing(*([file for file in kind if file not in given] for kind in self.listed))

    def list_again(self) -> None:
        self.listed = self._store.listing(None if self.has_missed else self.listed)
        self.has_missed = False

    def miss(self, file: ListedFile) -> None:
        if file not in self._missed:
            self._missed.add(file)
            self.has_missed = True
            warn_deleted(file)

    def rounds(self) -> Iterator[Listing]:
        """What the store had at the start, and then more for as long as files are missed."""
        if not self.has_missed:
            yield self.take()
        while self.has_missed:
            self.list_again()
            yield self.take()
