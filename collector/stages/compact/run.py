"""Rewrites a folder's episodes, and then its annotations, a group of commits at a time."""

import sys
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from collector.dataset.annotations import rows_in
from collector.dataset.locations import shards_at
from collector.dataset.store import FileDeleted, ListedFile, Store, open_store
from collector.display import Progress
from collector.errors import CollectorError, UsageError
from collector.formats.annotations import AnnotationEncoder
from collector.formats.arrow.file import ArrowFormat
from collector.formats.base import Format
from collector.formats.csv.file import CsvFormat
from collector.formats.folder.annotations import DIGEST
from collector.formats.folder.listing import ANNOTATIONS, COMPACT_LOCK
from collector.formats.folder.open_file import OpenFile
from collector.formats.folder.replace import Replacer
from collector.formats.folder.writer import FILE_BYTES, Partitions
from collector.formats.rows import FileRow
from collector.stages.compact.commits import (
    FolderCommit,
    as_old,
    commits_to_join,
    merge_groups,
    name_of,
    stored_commits,
)
from collector.stages.compact.joining import JoiningReader
from collector.stages.compact.parts import FolderParts, stop_if_deleted
from collector.storage.filesystem import LOCAL, FileSystem, lock_folder
from collector.storage.object_store import local_path


def compact(
    folder: str | Path, drop: Collection[str] = (), progress: Progress = lambda done, total: None
) -> dict[str, Any]:
    """Compact a sink's folder, or a run's. Returns a report."""
    path = local_path(folder, "compact")
    if path.is_file() or shards_at(path) is not None:
        raise UsageError(f"compact needs the folder of an Arrow or CSV sink, and {path} is not one")
    return Compaction(open_store(path), LOCAL, drop, progress).run()


class Compaction:
    """One run over the commits that a folder has now. It reads `store`, and writes `fs`."""

    def __init__(
        self,
        store: Store,
        fs: FileSystem,
        drop: Collection[str] = (),
        progress: Progress = lambda done, total: None,
    ) -> None:
        self._store, self._fs, self._progress = store, fs, progress
        self._folder = Path(store.location)
        self._drop = dict.fromkeys(drop, False)  # whether each has been found
        self._joined = self._files_done = self._files_due = 0

    def run(self) -> dict[str, Any]:
        before = self._store.listing().all_files
        if self._fs.exists(self._folder / COMPACT_LOCK) or before:  # an empty folder stays empty
            taken = f"{self._folder} is being compacted by another process"
            with closing(lock_folder(self._fs, self._folder / COMPACT_LOCK, if_taken=taken)):
                self._compact()
        after = self._store.listing().all_files
        return {
            "folder": str(self._folder),
            "files_before": len(before),
            "files": len(after),
            "bytes_before": sum(file.size for file in before),
            "bytes": sum(file.size for file in after),
            "episodes_joined": self._joined,
            "dropped": [id_ for id_, found in self._drop.items() if found],
            "not_found": [id_ for id_, found in self._drop.items() if not found],
        }

    def _compact(self) -> None:
        """Annotations go last, so that a kill leaves no episode without its own."""
        episodes, annotations = self._store.listing()
        self._files_due = 2 * len(episodes + annotations)  # each is scanned, and then rewritten
        kind = name_of(episodes[0]).kind if episodes else "arrow"
        with self._replacing(self._folder, kind) as replacer:
            self._compact_episodes(replacer, stored_commits(episodes, replacer.journal))
        if self._fs.exists(self._folder / ANNOTATIONS):
            with self._replacing(self._folder / ANNOTATIONS, "arrow") as replacer:
                self._compact_annotations(replacer, stored_commits(annotations, replacer.journal))

    @contextmanager
    def _replacing(self, folder: Path, kind: str) -> Iterator[Replacer]:
        replacer = Replacer(self._fs, folder, kind, self._folder / COMPACT_LOCK)
        replacer.recover()
        try:
            yield replacer
        except BaseException as error:
            with suppress(OSError, CollectorError):  # the next run does it otherwise
                replacer.recover()  # the drafts may have filled the collector's disk
            if isinstance(error, FileDeleted):
                raise CollectorError(f"{error}: run this again") from None
            raise

    def _count_done(self, *commits: FolderCommit) -> None:
        self._files_done += sum(len(commit.files) for commit in commits)
        self._progress(self._files_done, self._files_due)

    def _compact_episodes(self, replacer: Replacer, commits: list[FolderCommit]) -> None:
        with closing(FolderParts()) as parts:
            parts.add(commits, self._drop, self._count_done)
            self._drop |= dict.fromkeys(parts.dropped, True)
            changing = commits_to_join(commits, parts.joinable_spans())
            changing.add_all(sorted(set().union(*parts.dropped.values())))
            # A dropped episode goes all at once, or readers would take what is left for a fragment.
            spans = [(min(own), max(own)) for own in parts.dropped.values()]
            groups = list(merge_groups(commits, lambda commit: commit.last in changing))
            left_out: set[str] = set()
            for group in groups:
                self._rewrite_parts(replacer, parts, group)
                if replacer.last.kind == "csv":
                    left_out.update(*map(_left_out, _files_of(group)))
                if not any(first <= group[-1].last < last for first, last in spans):
                    replacer.switch(left_out)
                self._count_done(*group)

    def _rewrite_parts(
        self, replacer: Replacer, parts: FolderParts, group: list[FolderCommit]
    ) -> None:
        # What a CSV file holds stays in, whatever its sink's `max-field-values` was.
        format_: Format = CsvFormat(sys.maxsize) if replacer.last.kind == "csv" else ArrowFormat()
        files, old = Partitions(replacer, format_, FILE_BYTES), as_old(group)
        with closing(JoiningReader()) as reader:
            try:
                for is_joined, places in parts.in_new_order(group[0].last, old.last):
                    for part in (
                        reader.joined(places) if is_joined else map(reader.as_stored, places)
                    ):
                        files.add_row(FileRow.of(part))
                    self._joined += is_joined
                files.commit(old)
            finally:
                files.discard()

    def _compact_annotations(self, replacer: Replacer, commits: list[FolderCommit]) -> None:
        changing = set()
        for commit in commits:
            for row in rows_in(commit.files if self._drop else [], stop_if_deleted):
                if row.id in self._drop:
                    self._drop[row.id] = True
                    changing.add(commit.last)
            self._count_done(commit)
        for group in merge_groups(commits, lambda commit: commit.last in changing):
            self._rewrite_annotations(replacer, _files_of(group))
            replacer.commit(as_old(group))
            replacer.switch()
            self._count_done(*group)

    def _rewrite_annotations(self, replacer: Replacer, files: list[ListedFile]) -> None:
        """Every row keeps its date, so the same values win."""
        rows = (row for row in rows_in(files, stop_if_deleted) if row.id not in self._drop)
        for first in rows:
            with closing(replacer.create(DIGEST)) as draft:
                file = OpenFile(draft, AnnotationEncoder())
                file.add(first)
                while file.written < FILE_BYTES and (row := next(rows, None)):
                    file.add(row)
                file.finish()


def _files_of(commits: list[FolderCommit]) -> list[ListedFile]:
    return [file for commit in commits for file in commit.files]


def _left_out(file: ListedFile) -> Collection[str]:
    with file.reading():
        return file.open().decoder.left_out
