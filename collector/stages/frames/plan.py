"""The samples of a build, in a scratch SQLite file, so that sorting them takes no memory.

A clip is a video or an episode. A sample's id is its place in the cache's order. Those that are
given slots are kept; every other is counted, as skipped or as not selected.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from collector.errors import CollectorError
from collector.stages.frames.settings import FrameSettings
from collector.trajectory import Array

CHUNK = 1024  # samples in memory at a time

# Slots have a file of their own, as they are written while other processes read the samples.
_SCHEMA = """
    PRAGMA main.journal_mode = OFF; PRAGMA main.synchronous = OFF;
    PRAGMA later.journal_mode = OFF; PRAGMA later.synchronous = OFF;
    CREATE TABLE samples (
        id INTEGER PRIMARY KEY, clip INTEGER, time REAL, tolerance REAL, stratum TEXT, record BLOB
    );
    CREATE INDEX samples_of_clip ON samples (clip);
    CREATE TABLE later.slots (id INTEGER PRIMARY KEY, slots BLOB);
"""
# One from each stratum in turn, so that what a small stratum cannot give comes from the others.
_DRAW = """
    DELETE FROM samples WHERE id NOT IN (
        SELECT id FROM samples
        ORDER BY row_number() OVER (PARTITION BY stratum ORDER BY draw_order(id)), draw_order(id)
        LIMIT ?
    )
"""


class Sample(NamedTuple):
    id: int
    clip: int
    time: float
    tolerance: float
    stratum: str  # its value of `--balance-by`
    record: bytes  # its packed labels and origin


class SamplePlan:
    """The samples that a build was asked for, and what became of each.

    Every requested sample ends up in exactly one place: `kept`, `missing` or `not_selected`.
    """

    def __init__(self, folder: Path, settings: FrameSettings) -> None:
        self.path = folder / "samples.sqlite"
        self.settings = settings
        self.requested = 0
        self.missing: Counter[str] = Counter()
        self.not_selected: Counter[str] = Counter()
        self.first_problem = ""
        for stale in folder.glob("*.sqlite"):
            stale.unlink()
        self.database = sqlite3.connect(self.path)
        self.database.execute("ATTACH ? AS later", [bytes(folder / "slots.sqlite")])
        self.database.executescript(_SCHEMA)

    def close(self) -> None:
        self.database.close()

    def add(self, samples: Iterable[Sample]) -> None:
        self.database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?)", samples)

    def skip(self, count: int, reason: str, detail: str) -> None:
        """Count samples that were asked for and are unusable. Fails under `--strict`."""
        if not count:
            return
        if self.settings.strict:
            raise CollectorError(f"{reason}: {detail} (without --strict, such samples are skipped)")
        self.missing[reason] += count
        self.first_problem = self.first_problem or detail

    def remove(self, clip: int, after: float = -1) -> int:
        """Take out a clip's samples, or those later than a time, and count them."""
        query = "DELETE FROM samples WHERE clip = ? AND time - tolerance > ?"
        return self.database.execute(query, [clip, after]).rowcount

    def count(self, clip: int) -> int:
        query = "SELECT count(*) FROM samples WHERE clip = ?"
        return int(self.database.execute(query, [clip]).fetchone()[0])

    def draw(self) -> None:
        """Apply `--max-samples`."""
        if self.settings.max_samples is None:
            return
        seed = self.settings.seed % (1 << 64)
        self.database.create_function(
            "draw_order",
            1,
            lambda id: xxhash.xxh3_64_digest(id.to_bytes(8), seed),
            deterministic=True,
        )
        removed = self.database.execute(_DRAW, [self.settings.max_samples]).rowcount
        self.not_selected["--max-samples"] += removed

    def assign(self, ids: Sequence[int], rows: Array, frame_index: Array) -> None:
        """Give samples their slots: rows of the frame array, and places in their clip."""
        slots = map(np.ndarray.tobytes, np.stack([rows, frame_index], axis=1, dtype=np.int64))
        self.database.executemany("INSERT INTO slots VALUES (?, ?)", zip(ids, slots, strict=True))

    def kept(self) -> Iterator[tuple[Array, Array, Sequence[bytes]]]:
        """In order and in chunks, what `assign` was given and each sample's record."""
        query = "SELECT slots, record FROM slots JOIN samples USING (id) ORDER BY slots.id"
        for slots, records in chunks(self.database.execute(query)):
            both = np.frombuffer(b"".join(slots), np.int64).reshape(len(slots), 2, -1)
            yield both[:, 0], both[:, 1], records


def chunks(cursor: sqlite3.Cursor) -> Iterator[Iterator[tuple[Any, ...]]]:
    """A query's result, as the columns of a few rows at a time."""
    while rows := cursor.fetchmany(CHUNK):
        yield zip(*rows, strict=True)


def times_of(plan_path: Path, clip: int) -> Iterator[tuple[Array, Array, Array]]:
    """The ids, times and tolerances of a clip's committed samples, in chunks. For any process."""
    query = "SELECT id, time, tolerance FROM samples WHERE clip = ?"
    with closing(sqlite3.connect(plan_path)) as database:
        for ids, times, tolerances in chunks(database.execute(query, [clip])):
            yield np.array(ids), np.array(times), np.array(tolerances)
