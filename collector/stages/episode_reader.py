"""Whole episodes from any source, exactly once, inside the stage's own transactions.

    with EpisodeReader(source, db, on_annotations) as reader:
        while not reader.ended:
            for episode in reader.batch():
                ...  # write to db
            reader.commit()

A commit covers what the stage wrote and the note that it took those episodes, and only then is a
feed acknowledged. After a kill, an episode is therefore either in the stage's state or comes again.
"""

import math
import signal
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, Self

from collector.dataset.annotations import LatestValues
from collector.dataset.taken import scratch_database
from collector.errors import Unavailable
from collector.formats.annotations import ValueRow
from collector.limits import MIB
from collector.stages.episode_joiner import REMEMBERED_EPISODES, EpisodeJoiner
from collector.stages.part_reader import (
    CONNECT_SECONDS,
    FeedPartReader,
    FolderPartReader,
    PartReader,
)
from collector.stages.source import IDLE_TIMEOUT, Source
from collector.trajectory.large import AnyEpisode, labels_of

_BATCH_SECONDS = 0.5  # how long an acknowledgement waits, and how much work a kill undoes
_LIVE_ANNOTATION_BYTES = 256 * MIB  # of temporary disk, for a stage that keeps nothing


class EpisodeReader:
    """Reads a source's parts, joins them into episodes, and decides when the run ends.

    Each step is handed over once, also across runs. Nothing is acknowledged before `commit`. While
    it reads a live or followed source, the first SIGTERM or SIGINT ends the run in good order.

    Episodes come without their annotations. Those go to `on_annotations` during `batch`, before or
    after their episode and perhaps again, and the stage stores them before it commits.
    """

    def __init__(
        self,
        source: Source,
        db: sqlite3.Connection,
        on_annotations: Callable[[list[ValueRow]], object] = lambda rows: None,
    ) -> None:
        self._source = source
        self._on_annotations = on_annotations
        self._handlers: dict[int, Any] = {}
        self._signalled = False
        self._idle_seconds = source.idle_timeout or math.inf
        # When data last came. It is None while the idle timeout has yet to start.
        self._active: float | None = time.monotonic()
        if source.is_live and not (source.follow or source.idle_timeout or source.max_episodes):
            self._idle_seconds, self._active = IDLE_TIMEOUT, None
        self._away_since: float | None = None  # while a broker is out of reach
        self._use(db)
        self._was_caught_up = False
        self.has_received = False  # any part at all, in this run
        self.has_annotations = False  # likewise
        self.count = 0  # of the episodes handed over in this run
        self.exhausted = False  # the input is at its end, as opposed to the run being stopped

    def _use(self, db: sqlite3.Connection) -> None:
        self._db = db
        # A folder's episodes come again in new files when it is compacted, however old they are.
        limit = REMEMBERED_EPISODES if self._source.is_live else None
        self.episodes = EpisodeJoiner(db, time.monotonic(), limit)

    def move_to(self, db: sqlite3.Connection) -> None:
        """Go on after a commit, with a new connection to the same database."""
        self._use(db)
        if isinstance(self._parts, FolderPartReader):
            self._parts.finished.db = db

    def __enter__(self) -> Self:
        source = self._source
        self._parts: PartReader = (
            FeedPartReader(source) if source.is_live else FolderPartReader(source, self._db)
        )
        if source.waits:
            if threading.current_thread() is threading.main_thread():
                numbers = (signal.SIGTERM, signal.SIGINT)
                self._handlers = {n: signal.signal(n, self._on_signal) for n in numbers}
            source.notify(f"taking from {source} until {self._describe_end()}")
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_signals()
        self._parts.close()

    def _on_signal(self, *_: object) -> None:
        self._signalled = True  # not `stop.set()`, whose lock the interrupted code may hold
        self._restore_signals()  # a second signal ends the process at once, as safely

    def _restore_signals(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _describe_end(self) -> str:
        endings = ["SIGTERM or Ctrl-C"]
        if self._source.max_episodes:
            endings.append(f"{self._source.max_episodes} episodes")
        if self._idle_seconds < math.inf:
            endings.append(f"{self._idle_seconds:g} s without data")
        return ", or ".join(endings)

    @property
    def ended(self) -> bool:
        return self.exhausted or self._signalled or self._source.stop.is_set()

    @property
    def caught_up(self) -> bool:
        """Whether timeouts may run: in a backlog or a broker's outage, nothing counts as late."""
        return self._source.waits and self._parts.caught_up

    @property
    def is_cut_short(self) -> bool:
        """Whether a folder has not been read to its end yet, or a broker is out of reach."""
        if self.count == self._source.max_episodes:
            return False
        if self._source.is_live:
            return self._source.is_broker and not self._parts.caught_up
        return not self._was_caught_up

    def batch(self) -> Iterator[AnyEpisode]:
        """The episodes that the next half second brings, if any. Take them all, then `commit`.

        A `LargeEpisode` can be read only until the next is asked for.
        """
        for episode in self._arrivals():
            self.count += 1
            yield episode
            self.episodes.drop_large()
            if self.count == self._source.max_episodes:
                self.exhausted = True
                return

    def _arrivals(self) -> Iterator[AnyEpisode]:
        deadline = time.monotonic() + _BATCH_SECONDS
        while not self.ended and time.monotonic() < deadline:
            if (item := self._parts.get()) is None:
                self.exhausted = not self._source.waits or self._is_idle()
                continue
            self._active = time.monotonic()
            if isinstance(item, list):
                self.has_annotations = True
                self._on_annotations(item)
                continue
            self.has_received = True
            if episode := self.episodes.add(item, self._active):
                yield episode
        if self.exhausted:
            yield from self.episodes.with_gaps()
        if self.caught_up:
            yield from self.episodes.overdue(time.monotonic() - self._source.episode_timeout)

    def _is_idle(self) -> bool:
        now = time.monotonic()
        if self._source.is_broker and not self.caught_up:
            self._wait_for_broker(now)
            return False
        # A broker hands over its backlog at once. A collector may well connect before its actors.
        if self._source.is_broker and (self._active is None or self._away_since is not None):
            self._active, self._away_since = now, None
        return self._active is not None and now - self._active >= self._idle_seconds

    def _wait_for_broker(self, now: float) -> None:
        """Fail where the run would have ended as idle, since the stream may well have data."""
        self._away_since = self._away_since or now
        patience = max(self._idle_seconds, CONNECT_SECONDS)
        if self._active is not None and now - self._away_since >= patience:
            raise self.out_of_reach()

    def out_of_reach(self) -> Unavailable:
        return Unavailable(f"cannot read the source: {self._parts.problem}")

    def commit(self) -> None:
        self._db.commit()
        self._was_caught_up |= self._parts.caught_up
        self._parts.acknowledge()


class LateAnnotations(NamedTuple):
    """All the annotations of an episode that was given earlier, and has had a new one since."""

    id: str
    annotations: dict[str, Any]


def read_episodes(source: Source) -> Iterator[AnyEpisode | LateAnnotations]:
    """Whole episodes as they come, for a stage that keeps nothing from run to run.

    Only a live or followed source gives `LateAnnotations`. The source is opened at once, so that a
    port in use fails this call and not the first `next`.
    """
    late: set[str] = set()

    def run() -> Iterator[Any]:
        def annotate(rows: list[ValueRow]) -> None:
            if latest.add(rows) and source.waits:
                late.update(filter(reader.episodes.is_taken, {row.id for row in rows}))

        db = sqlite3.connect("", check_same_thread=False)  # a temporary file that SQLite removes
        with (
            closing(db),
            closing(LatestValues(own := scratch_database())) as latest,
            EpisodeReader(source, db, annotate) as reader,
        ):
            yield
            while not reader.ended:
                for episode in reader.batch():
                    labels = labels_of(episode)
                    labels.annotations = latest.of(labels.id)
                    yield episode
                yield from (LateAnnotations(id, latest.of(id)) for id in sorted(late))
                late.clear()
                if source.is_live and _bytes_in(own) > _LIVE_ANNOTATION_BYTES:
                    latest.forget_older_half()
                reader.commit()

    next(episodes := run())
    return episodes


def _bytes_in(db: sqlite3.Connection) -> int:
    pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
    query = f"SELECT (page_count - freelist_count) * page_size FROM {pages}"
    return int(db.execute(query).fetchone()[0])
