"""Replacing some of a folder's commits with new files, beside its writer and its readers.

1. The new files are written and synced as drafts, which nobody lists.
2. The journal hides the names that they are to have, and they are renamed.
3. The journal hides the old files instead. This is the moment of the change.
4. The hidden files are deleted, and the journal hides nothing.

So the files that count always hold everything once. Recovery is the same wherever a crash came:
delete the drafts, and do step 4. The writer's `_commit` and its temporary files are never touched.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from collector.errors import CollectorError, DamagedData
from collector.formats.folder.commit import Committer
from collector.formats.folder.journal import JOURNAL, Journal, Merge, read_journal
from collector.formats.folder.listing import FileName
from collector.storage.atomic import replace_file
from collector.storage.filesystem import File, FileSystem

_DRAFT = re.compile(r"\.compact-[0-9]+\.tmp")


class OldCommits(NamedTuple):
    """Commits that follow one another, and are to become one."""

    first: int
    last: int
    total: int  # the highest file number that `last` has had
    missing: int  # files. Their numbers stay unused, so that `verify` goes on reporting them.
    names: list[str]


class Replacer(Committer):
    """A `Committer` whose commits take the place of old ones. It is for whoever holds `lock`.

    Call `recover` first, and after any error. For each group of old commits, `create` its new
    files and `commit` them. Nothing shows until `switch`, which puts in all the groups at once.
    """

    def __init__(self, fs: FileSystem, directory: Path, kind: str, lock: Path) -> None:
        super().__init__(fs, directory, kind)
        self._lock_file = lock
        self.journal = Journal()
        self._names: list[str] = []  # that the drafts are to have
        self._old: list[str] = []
        self._merges: list[Merge] = []

    def recover(self, *, forget_damaged: bool = False) -> None:
        self._digests, self._names, self._old, self._merges = [], [], [], []
        self._check_not_moved()
        for name in filter(_DRAFT.fullmatch, self.fs.list(self.directory)):
            self.fs.unlink(self.directory / name)
        try:
            self.journal = read_journal(self.directory, self.fs)
        except DamagedData as error:
            raise DamagedData(f"{error}. Delete it to go on: it holds no data") from None
        if self.journal.hidden:
            self._write(self.journal)  # what we read may be only in the page cache
            self._delete_hidden()

    def create(self, digest: str) -> File:
        self._digests.append(digest)
        return self.fs.open(self._draft(len(self._names) + len(self._digests)), "create")

    def commit(self, state: Any) -> None:
        """`state` is the `OldCommits` that the files made since the last call are to replace."""
        old: OldCommits = state
        used = old.total + old.missing
        total = used + len(self._digests)
        for number, digest in enumerate(self._digests, used + 1):
            self._names.append(str(FileName(old.last, number, total, digest, self.last.kind)))
        self._old += old.names
        self._merges.append(Merge(old.first, old.last, old.total, total))
        self._digests = []

    def switch(self, left_out: Iterable[str] = ()) -> None:
        self._write(self.journal._replace(hidden=tuple(self._names)))
        for number, name in enumerate(self._names, 1):
            self.fs.rename(self._draft(number), self.directory / name)
        self.sync_directory()  # the journal must not count on a name that a power cut can lose
        kept = [
            old
            for old in self.journal.merges
            if not any(new.first <= old.last <= new.last for new in self._merges)
        ]
        merges, fields = sorted(kept + self._merges), sorted({*self.journal.left_out, *left_out})
        self._write(Journal(self.journal.turn, tuple(self._old), tuple(merges), tuple(fields)))
        self._names, self._old, self._merges = [], [], []
        self._delete_hidden()

    def _draft(self, number: int) -> Path:
        return self.directory / f".compact-{number}.tmp"

    def _delete_hidden(self) -> None:
        for name in filter(FileName.parse, self.journal.hidden):
            with suppress(FileNotFoundError):
                self.fs.unlink(self.directory / name)
        self.sync_directory()  # or a power cut could bring them back, no longer hidden
        self._write(self.journal._replace(hidden=()))

    def _write(self, journal: Journal) -> None:
        self._check_not_moved()
        self.journal = journal._replace(turn=journal.turn + 1)
        replace_file(self.fs, self.directory / JOURNAL, self.journal.pack())

    def _check_not_moved(self) -> None:
        """The sink starts a new folder in the place of one that was moved, with the same names."""
        if not self.fs.exists(self._lock_file):
            raise CollectorError(f"{self._lock_file} was moved or removed while in use")
