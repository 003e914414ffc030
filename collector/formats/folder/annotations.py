"""`_annotations/`, inside a sink's folder: Arrow files of annotations, whatever the sink's kind.

It has commits of its own, so the folder around it stays as every release and other tool knows it.
It commits just before that folder does. So whoever lists the episodes first, and then the
annotations, has every annotation that was stored together with one of those episodes.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from collector.formats.annotations import AnnotationEncoder, rows_of
from collector.formats.folder import listing
from collector.formats.folder.commit import Committer
from collector.formats.folder.open_file import OpenFile
from collector.storage.filesystem import FileSystem, lock_folder
from collector.trajectory.annotations import Annotation

DIGEST = "00000000"  # in the files' names: they all have the same columns


class _InnerCommitter(Committer):
    def acquire(self) -> None:
        """This comes in mid-run, so a disk's error stays an `OSError`, which may be transient."""
        self.release()
        taken = f"{self.directory} is in use by another writer"
        self._lock = lock_folder(self.fs, self.directory / listing.LOCK, if_taken=taken)


class AnnotationWriter:
    """The annotations of the next commit. It is for whoever holds the lock of the sink's folder.

    Call `recover` first, and after any error. A folder that gets no annotation is not touched.
    """

    def __init__(self, fs: FileSystem, folder: Path) -> None:
        self._committer = _InnerCommitter(fs, folder / listing.ANNOTATIONS, "arrow")
        self._exists = False
        self._file: OpenFile | None = None

    @property
    def last(self) -> listing.Commit:
        return self._committer.last

    @property
    def size(self) -> int:
        return self._file.size if self._file else 0

    def recover(self, *, forget_damaged: bool = False) -> None:
        self.release()
        if self._committer.fs.exists(self._committer.directory):
            self._open_folder(forget_damaged)

    def _open_folder(self, forget_damaged: bool = False) -> None:
        self._committer.acquire()
        self._committer.recover(forget_damaged=forget_damaged)
        self._exists = True

    def add(self, annotation: Annotation) -> int:
        """Returns the size of its rows."""
        size = 0
        for row in rows_of(annotation):
            if self._file is None:
                if not self._exists:
                    self._open_folder()
                self._file = OpenFile(self._committer.create(DIGEST), AnnotationEncoder())
            self._file.add(row)
            size += row.size
        return size

    def commit(self, state: Any) -> None:
        if self._file is not None:
            self._file.finish()
            self._committer.commit(state)
            self._file = None

    def discard(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.file.close()

    def release(self) -> None:
        self.discard()
        self._committer.release()
        self._committer.last, self._exists = listing.Commit("arrow"), False
