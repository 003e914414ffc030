"""A folder and a feed behind one interface: parts, as they become available."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Protocol

from collector.sources import shards
from collector.sources.episodes import commit_of, files_of
from collector.sources.read import read_files
from collector.stages.source import Source
from collector.trajectory import Trajectory

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 5.0  # before a feed that has not connected is worth a word


class Supplier(Protocol):
    @property
    def caught_up(self) -> bool:
        """Whether something that has not come yet is late, as opposed to merely not yet read."""

    def get(self) -> Trajectory | None:
        """The next part. None if there is none for now, after a short wait if more may come."""

    def settle(self) -> None:
        """All that `get` gave is safe now."""

    def close(self) -> None: ...


class FolderSupplier:
    """Notes each file that it has finished, so that neither a rerun nor a poll reads it again."""

    def __init__(self, source: Source, db: sqlite3.Connection) -> None:
        self._source = source
        self._path = Path(source.location)
        self._db = db
        self._next_look = 0.0
        self.caught_up = False
        db.execute("CREATE TABLE IF NOT EXISTS finished (file TEXT PRIMARY KEY) WITHOUT ROWID")
        if source.follow and not self._path.exists():
            source.notify(f"waiting for {source} to appear")
        self._parts = self._new_parts()

    def get(self) -> Trajectory | None:
        if (part := next(self._parts, None)) is not None:
            return part
        self.caught_up = True
        if self._source.follow:
            time.sleep(_POLL_SECONDS)
            if time.monotonic() >= self._next_look:
                self._parts = self._new_parts()
        return next(self._parts, None)

    def _new_parts(self) -> Iterator[Trajectory]:
        started = time.monotonic()
        known = "SELECT 1 FROM finished WHERE file = ?"
        new = [unit for unit in self._units() if not self._db.execute(known, unit[:1]).fetchone()]
        self._next_look = started + 10 * (time.monotonic() - started)  # a huge folder lists slowly
        for key, parts in new:
            yield from parts()
            self._db.execute("INSERT OR IGNORE INTO finished VALUES (?)", (key,))

    def _units(self) -> Iterator[tuple[str, Callable[[], Iterable[Trajectory]]]]:
        """Each shard, or the files of each commit, under a key that changes with the content."""
        path = self._path
        if self._source.follow and not path.exists():
            return
        if shards.is_dataset(path):
            for shard in shards.open_shards(path)[1]:
                yield shard.checksum, shard.records
            return
        for _, group in groupby(files_of(path), commit_of):
            files = list(group)
            stamps = [(file.name, (s := file.stat()).st_size, s.st_mtime_ns) for file in files]
            yield ascii(stamps), partial(read_files, files)

    def settle(self) -> None:
        self.caught_up = False

    def close(self) -> None:
        pass


class FeedSupplier:
    def __init__(self, source: Source) -> None:
        from collector.sources.feed import subscribe

        self._source = source
        self._feed = subscribe(
            str(source.location), name=source.name, worker=source.worker, workers=source.workers
        )
        self._unsettled: list[tuple[str, int]] = []
        self._has_received = False
        self._told: object = None
        self._patient_until = time.monotonic() + _PATIENCE_SECONDS

    @property
    def caught_up(self) -> bool:
        # A broker is meant to be there always. A sender that has left may simply be done.
        return self._feed.connected or (not self._source.is_broker and self._has_received)

    def get(self) -> Trajectory | None:
        part = self._feed.get(timeout=_POLL_SECONDS)
        if part is not None:
            self._has_received = True
            self._unsettled.append((part.id, part.part))
        elif time.monotonic() > self._patient_until and self._feed.problem != self._told:
            self._told = self._feed.problem
            self._source.notify(f"{self._source}: {self._told or 'connected'}")
        return part

    def settle(self) -> None:
        for ticket in self._unsettled:
            self._feed.ack(ticket)
        self._unsettled.clear()

    def close(self) -> None:
        self._feed.close()
