"""The samples of a build, in a scratch SQLite file, so that sorting them takes no memory.

A sample's id is its place in the cache's order. Each input adds tables of its own to the file, and
removes the samples that it counts as skipped or as not selected. It gives all others their slots.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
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
    CREATE TABLE samples (id INTEGER PRIMARY KEY, stratum TEXT, record BLOB);
    CREATE TABLE later.slots (id INTEGER, camera INTEGER, slots BLOB, PRIMARY KEY (id, camera));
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
        self.database.executemany("INSERT INTO samples VALUES (?, ?, ?)", samples)

    def skip(self, count: int, reason: str, detail: str) -> None:
        """Count samples that were asked for and are unusable. Fails under `--strict`."""
        if not count:
            return
        if self.settings.strict:
            raise CollectorError(f"{reason}: {detail} (without --strict, such samples are skipped)")
        self.missing[reason] += count
        self.first_problem = self.first_problem or detail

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

    def assign(self, ids: Sequence[int], camera: int, rows: Array, frame_index: Array) -> None:
        """Fill a camera's slots: rows of the frame array, and places in the video or episode."""
        both = np.stack([rows, frame_index], axis=1, dtype=np.int64)
        values = ((id, camera, slots.tobytes()) for id, slots in zip(ids, both, strict=True))
        self.database.executemany("INSERT INTO slots VALUES (?, ?, ?)", values)

    def kept(self) -> Iterator[tuple[Array, Array, Sequence[bytes]]]:
        """In order and in chunks: rows and places as [samples, cameras, slots], and the records."""
        cameras = len(self.settings.cameras)
        query = "SELECT slots, record FROM slots JOIN samples USING (id) ORDER BY slots.id, camera"
        for slots, records in chunks(self.database.execute(query), CHUNK * cameras):
            both = np.frombuffer(b"".join(slots), np.int64)
            both = both.reshape(-1, cameras, 2, self.settings.slots)
            yield both[:, :, 0], both[:, :, 1], records[::cameras]


def chunks(cursor: sqlite3.Cursor, size: int = CHUNK) -> Iterator[Iterator[tuple[Any, ...]]]:
    """A query's result, as the columns of a few rows at a time."""
    while rows := cursor.fetchmany(size):
        yield zip(*rows, strict=True)
