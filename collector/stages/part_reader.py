"""Reads a source's parts and annotations as they come, from a folder or from a feed alike."""

import ast
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Protocol, TypeAlias

from collector.dataset import shards
from collector.dataset.annotations import rows_in
from collector.dataset.batches import BatchCache
from collector.dataset.bucket_store import BucketStore, open_bucket
from collector.dataset.locations import StoredAt
from collector.dataset.places import Lookahead, commit_of, scan
from collector.dataset.shard_files import Shard
from collector.dataset.store import ListedFile, UnreadFiles, open_store
from collector.formats.annotations import ValueRow, rows_of
from collector.formats.folder.listing import ANNOTATIONS, sink_folder
from collector.stages.source import Source
from collector.stages.state import has_table
from collector.storage.object_store import BucketUrl
from collector.trajectory import Trajectory
from collector.trajectory.annotations import Annotation

SourceItem: TypeAlias = Trajectory | list[ValueRow]  # a part, or some annotations

_ROWS_AT_ONCE = 64  # each may hold a MiB
_POLL_SECONDS = 0.1
CONNECT_SECONDS = 5.0  # after this, the user is told why a feed has not connected


class PartReader(Protocol):
    @property
    def caught_up(self) -> bool:
        """Whether something that has not come yet is late, as opposed to merely not yet read."""

    @property
    def problem(self) -> str | None:
        """Why a feed gives nothing."""

    def get(self) -> SourceItem | None:
        """The next item. None if there is none for now, after a short wait if more may come."""

    def acknowledge(self) -> None:
        """The stage has stored all that `get` gave."""

    def close(self) -> None: ...


class FinishedFiles:
    """The files that a stage has read to their end, by keys that change with their content.

    A file is forgotten once it has left its source, so this is no larger than the sources are.
    """

    def __init__(self, db: sqlite3.Connection, source: StoredAt) -> None:
        self.db = db
        self._source = ascii(str(source.resolve() if isinstance(source, Path) else source))
        db.execute("CREATE TABLE IF NOT EXISTS files (key TEXT PRIMARY KEY, source) WITHOUT ROWID")
        if has_table(db, "finished"):  # state of version 1, with one key for a commit's files
            for (key,) in db.execute("SELECT file FROM finished"):
                for each in map(ascii, ast.literal_eval(key)) if key[0] == "[" else [key]:
                    db.execute("INSERT OR IGNORE INTO files VALUES (?, NULL)", (each,))
            db.execute("DROP TABLE finished")

    def unread(self, keys: set[str]) -> set[str]:
        """Which of the files that the source has now are still to be read."""
        run = self.db.execute
        noted = {key for (key,) in run("SELECT key FROM files WHERE source = ?", (self._source,))}
        for key in noted - keys:
            run("DELETE FROM files WHERE key = ?", (key,))
        moved = "UPDATE files SET source = ? WHERE key = ?"  # it was read under another path
        return {key for key in keys - noted if not run(moved, (self._source, key)).rowcount}

    def add(self, key: str) -> None:
        self.db.execute("REPLACE INTO files VALUES (?, ?)", (key, self._source))


class FolderPartReader:
    """Reads a folder, a bucket or shards. It notes each finished file, and reads none twice."""

    problem = None

    def __init__(self, source: Source, db: sqlite3.Connection) -> None:
        self._source = source
        self._path = source.place
        self.finished = FinishedFiles(db, self._path)
        self._next_listing = 0.0
        self.caught_up = False
        self._bucket: UnreadFiles | None = None  # kept, so that only its new objects are listed
        if source.follow and not _exists(self._path):
            source.notify(f"waiting for {source} to appear")
        self._parts = self._new_parts()

    def get(self) -> SourceItem | None:
        if (part := next(self._parts, None)) is not None:
            return part
        self.caught_up = True
        if self._source.follow:
            time.sleep(_POLL_SECONDS)
            if time.monotonic() >= self._next_listing:
                self._parts = self._new_parts()
        return next(self._parts, None)

    def _new_parts(self) -> Iterator[SourceItem]:
        """Annotations are listed last and given first, so none comes later than it has to."""
        started = time.monotonic()
        parts: Iterator[SourceItem]
        if isinstance(self._path, BucketUrl):
            if self._bucket:
                self._bucket.list_again()
            else:
                opened = BucketStore if self._source.follow else open_bucket
                self._bucket = UnreadFiles(opened(self._path))
            parts = self._from_folder(self._bucket)
        elif shards.is_dataset(self._path):
            listed = shards.open_shards(self._path)[1]
            checksums = {key for s in listed for key in (s.checksum, s.annotations_checksum) if key}
            parts = self._from_shards(listed, self.finished.unread(checksums))
        elif self._source.follow and not sink_folder(self._path).exists():
            return
        else:
            parts = self._from_folder(UnreadFiles(open_store(self._path)))
        # A huge folder lists slowly, so listing gets at most a tenth of the time.
        self._next_listing = started + 10 * (time.monotonic() - started)
        yield from parts

    def _from_folder(self, files: UnreadFiles) -> Iterator[SourceItem]:
        for listing in files.rounds():
            unread = self.finished.unread(set(map(_key_of, files.listed.all_files)))
            episodes, annotations = ([f for f in kind if _key_of(f) in unread] for kind in listing)
            yield from self._from_annotations(annotations, files)
            yield from self._from_files(episodes, files)

    def _from_shards(self, listed: list[Shard], unread: set[str]) -> Iterator[SourceItem]:
        for shard in listed:
            if shard.annotations_checksum in unread:
                yield from _in_batches(shard.annotation_rows())
                self.finished.add(shard.annotations_checksum)
            if shard.checksum in unread:
                for part in shard.parts():
                    part.annotations = {}  # they have been given, with their dates
                    yield part
                self.finished.add(shard.checksum)

    def _from_annotations(self, new: list[ListedFile], files: UnreadFiles) -> Iterator[SourceItem]:
        for file in new:
            yield from _in_batches(rows_in([file], files.miss))
            self.finished.add(_key_of(file))

    def _from_files(self, new: list[ListedFile], files: UnreadFiles) -> Iterator[SourceItem]:
        ahead = Lookahead(scan(new, files.miss))
        for _, commit in groupby(ahead, lambda place: commit_of(place.file)):
            batches, read = BatchCache(files.miss), set()
            for place in commit:
                read.add(place.file)
                yield from filter(None, map(batches.part_if_left, ahead.fuller_first(place)))
            for file in read:
                self.finished.add(_key_of(file))

    def acknowledge(self) -> None:
        self.caught_up = False

    def close(self) -> None:
        pass


def _exists(place: StoredAt) -> bool:
    return (place if isinstance(place, Path) else BucketStore(place)).exists()


def _in_batches(rows: Iterable[ValueRow]) -> Iterator[list[ValueRow]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, _ROWS_AT_ONCE)):
        yield batch


def _key_of(file: ListedFile) -> str:
    return ascii((file.name.removeprefix(f"{ANNOTATIONS}/"), file.size, file.stamp))


class FeedPartReader:
    """Subscribes to a live source. A part that is never acknowledged comes again."""

    def __init__(self, source: Source) -> None:
        from collector.feed.feed import subscribe

        self._source = source
        self._feed = subscribe(
            str(source.location), name=source.name, worker=source.worker, workers=source.workers
        )
        self._feed._on_annotations = self._on_annotations
        self._arrived: deque[tuple[SourceItem, Callable[[], object]]] = deque()  # with their acks
        self._unacknowledged: list[Callable[[], object]] = []
        self._has_received = False
        self._reported: object = None
        self._report_after = time.monotonic() + CONNECT_SECONDS

    @property
    def caught_up(self) -> bool:
        # A broker is meant to be there always. A sender that has left may simply be done.
        return self._feed.connected or (not self._source.is_broker and self._has_received)

    @property
    def problem(self) -> str | None:
        return self._feed.problem

    def get(self) -> SourceItem | None:
        if not self._arrived and (part := self._feed.get(timeout=_POLL_SECONDS)):
            # Kept without its arrays. An ack by id and number would also cover a later part that
            # has the same number and other steps.
            labels = replace(part, steps={}, final={}, metadata={})
            self._arrived.append((part, partial(self._feed.ack, labels)))
        if self._arrived:
            self._has_received = True
            item, ack = self._arrived.popleft()
            self._unacknowledged.append(ack)
            return item
        if time.monotonic() > self._report_after and self._feed.problem != self._reported:
            self._reported = self._feed.problem
            self._source.notify(f"{self._source}: {self._reported or 'connected'}")
        return None

    def _on_annotations(self, annotations: list[Annotation], ack: Callable[[], None]) -> None:
        self._arrived.append(([row for each in annotations for row in rows_of(each)], ack))

    def acknowledge(self) -> None:
        for ack in self._unacknowledged:
            ack()
        self._unacknowledged.clear()

    def close(self) -> None:
        self._feed.close()
