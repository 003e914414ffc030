"""Exactly once: the steps that put files into a folder, and that recover after a crash.

A commit syncs its temporary files and their names, durably records them with the writer's state,
and renames them. Before the record, recovery deletes them, and the older state has the writer send
their parts again. After it, recovery finishes the renames.
"""

import errno
from contextlib import suppress
from pathlib import Path
from typing import Any

from collector.errors import CollectorError, DamagedData, Unavailable, UsageError
from collector.formats.folder import listing
from collector.formats.folder.journal import JOURNAL, intact_journal
from collector.formats.folder.listing import Commit, FileName
from collector.storage.atomic import replace_file
from collector.storage.filesystem import Closable, File, FileSystem, lock_folder

_FULL = (errno.ENOSPC, errno.EDQUOT)


class Committer:
    """Holds a folder's lock, and adds files to it all at once or not at all.

    Call `acquire` and `recover`, and then `create` and `commit` as often as needed. After any
    error, call `recover` before anything else.
    """

    def __init__(self, fs: FileSystem, directory: Path, kind: str) -> None:
        self.fs = fs
        self.directory = directory
        self.last = Commit(kind)
        self._lock: Closable | None = None
        self._digests: list[str] = []  # of the next commit's files

    @property
    def pending_files(self) -> int:
        return len(self._digests)

    def acquire(self) -> None:
        """Make the folder and become its one writer."""
        self.release()
        try:
            taken = f"{self.directory} is in use by another writer"
            self._lock = lock_folder(self.fs, self.directory / listing.LOCK, if_taken=taken)
            self._check_usable()
        except BaseException as error:
            self.release()
            if isinstance(error, OSError):
                reason = "it is a file" if error.errno == errno.EEXIST else error.strerror
                raise CollectorError(f"cannot write to {self.directory}: {reason}") from error
            raise

    def _check_usable(self) -> None:
        kinds = [name.kind for name in listing.data_names(self.fs.list(self.directory))]
        if other := next((kind for kind in kinds if kind != self.last.kind), None):
            raise UsageError(f"{self.directory} holds {other} files: use another folder")
        with suppress(DamagedData):  # for `recover` to report
            listing.read_commit(self.directory, self.fs)
        probe = self.directory / listing.temporary_name(0, 0)
        try:
            self.fs.open(probe, "create").close()
            self.fs.unlink(probe)
        except OSError as error:
            if error.errno not in _FULL:  # a full disk is transient
                raise

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.close()

    def recover(self, *, forget_damaged: bool = False) -> None:
        """Bring the folder to its last commit, durably, and set `last`."""
        self._digests = []
        if not self.fs.exists(self.directory / listing.LOCK):  # someone removed the folder
            self.acquire()
        names = self.fs.list(self.directory)
        commit = self._last_commit(names, forget_damaged)
        renames = commit.renames
        for name in names:
            if listing.is_temporary(name) and name not in renames:
                self.fs.unlink(self.directory / name)
        # What we read may be only in the page cache, even after a sync, if an earlier one failed.
        self.write_record(commit)
        self.rename_files({old: new for old, new in renames.items() if old in names})
        self.sync_directory()
        self.last = commit

    def _last_commit(self, names: list[str], forget_damaged: bool) -> Commit:
        try:
            commit = listing.read_commit(self.directory, self.fs) or Commit(self.last.kind)
        except DamagedData:
            if not forget_damaged:
                raise
            commit = Commit(self.last.kind)
        # Files may be ahead of a record that was lost or restored. Never reuse their names.
        newest = max((name.commit for name in listing.data_names(names)), default=0)
        if JOURNAL in names:  # nor those of files that `compact` has dropped, or is to delete
            journal = intact_journal(self.directory, self.fs)
            hidden = [name.commit for name in listing.data_names(list(journal.hidden))]
            newest = max(newest, *hidden, *(merge.last for merge in journal.merges), 0)
        if newest > commit.number:
            return Commit(self.last.kind, newest, [], commit.state)
        return Commit(self.last.kind, commit.number, commit.files, commit.state)

    def create(self, digest: str) -> File:
        """A new file of the next commit. The caller fills, syncs and closes it."""
        name = listing.temporary_name(self.last.number + 1, len(self._digests) + 1)
        self._digests.append(digest)
        return self.fs.open(self.directory / name, "create")

    def commit(self, state: Any) -> None:
        commit = self._next_commit(state)
        self.sync_directory()  # the record must not name a file that a power cut can lose
        # Nor one that went with a replaced folder: recovery would believe the record's state.
        for name in (listing.LOCK, *commit.renames):
            if not self.fs.exists(self.directory / name):
                raise Unavailable(f"{self.directory / name} was moved or removed while in use")
        self.write_record(commit)
        self.rename_files(commit.renames)
        self.sync_directory()  # the next record no longer lists these renames
        self.last, self._digests = commit, []

    def _next_commit(self, state: Any) -> Commit:
        kind, total = self.last.kind, len(self._digests)
        number = self.last.number + bool(total)  # so that a gap means a missing file
        names = [FileName(number, n, total, d, kind) for n, d in enumerate(self._digests, 1)]
        return Commit(kind, number, list(map(str, names)), state)

    def write_record(self, commit: Commit) -> None:
        replace_file(self.fs, self.directory / listing.RECORD, commit.pack())

    def rename_files(self, renames: dict[str, str]) -> None:
        for old, new in renames.items():
            self.fs.rename(self.directory / old, self.directory / new)

    def sync_directory(self) -> None:
        self.fs.sync_directory(self.directory)
