"""What a stage remembers from run to run: one SQLite database in `.state/`, beside its output.

    state.sqlite   holds data that a feed was told is safe, so every commit is synced
    checksum       of that file, from the end of one run to the start of the next
    lock           empty; held by the one run that may write the output

SQLite has no checksums. The trajectories in it carry their own, and `checksum` covers the rest.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from collector.errors import CollectorError, DamagedData, NewerFormat, UsageError
from collector.limits import MAX_STEPS, MIB
from collector.storage.atomic import replace_file
from collector.storage.digests import digest_file
from collector.storage.filesystem import LOCAL, Closable, lock_folder
from collector.trajectory import Trajectory, split
from collector.trajectory.large import steps_bytes
from collector.trajectory.parts import concatenate
from collector.wire.codec import decode
from collector.wire.record import parse

VERSION = 2  # version 1 knew episodes by id and part number; its tables are still read
FOLDER = ".state"
_DATABASE, _JOURNAL, _CHECKSUM = "state.sqlite", "state.sqlite-journal", "checksum"
FILES = tuple(f"{FOLDER}/{name}" for name in (_DATABASE, _JOURNAL, _CHECKSUM))
_ROW_BYTES = 64 * MIB
# A rollback journal skips new and reused pages, so a payload is written once, and not twice.
_SETTINGS = """
    PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON; PRAGMA secure_delete = OFF; PRAGMA cache_size = -8192;
"""
# `incremental_vacuum` searches the free pages for each one, which takes minutes for some GiB.
_SHRINK = "PRAGMA auto_vacuum = FULL; PRAGMA auto_vacuum = INCREMENTAL;"


def split_for_rows(trajectory: Trajectory) -> Iterator[Trajectory]:
    """Parts, nearly always one, whose wire records each fit in a row of the database."""
    if len(trajectory) <= MAX_STEPS and steps_bytes(trajectory) <= _ROW_BYTES:
        return iter([trajectory])
    return split(trajectory, _ROW_BYTES)


def from_records(records: Iterable[bytes]) -> Trajectory:
    return concatenate([decode(parse(record)) for record in records])


def has_table(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone())


def lock(out: Path) -> Closable:
    """Make the output folder, and be its only writer until the result is closed."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file, and the output is a folder")
    return lock_folder(LOCAL, out / FOLDER / "lock", if_taken=f"another run is writing to {out}")


def exists(out: Path) -> bool:
    return (out / FOLDER / _DATABASE).is_file()


def verify(out: Path) -> list[str]:
    """One line if the state of a finished run is damaged. That of a running one is not judged."""
    database, checksum = out / FOLDER / _DATABASE, out / FOLDER / _CHECKSUM
    with suppress(FileNotFoundError):
        stored = checksum.read_bytes()
        intact = database.exists() and stored == digest_file(database).encode()
        if not intact and stored == checksum.read_bytes():  # else a run started meanwhile
            return [f"{database} is damaged: it does not match {checksum}"]
    return []


class StageDatabase:
    """Opens a stage's database: `with StageDatabase(out) as db`, while holding the `lock`.

    It refuses a damaged or newer one. At the end, what was not committed is undone.
    """

    def __init__(self, out: Path) -> None:
        self._out = out
        self._path = out / FOLDER / _DATABASE

    def __enter__(self) -> sqlite3.Connection:
        for damage in verify(self._out):
            raise DamagedData(damage)
        with ExitStack() as failure:
            try:
                self._db = sqlite3.connect(self._path, check_same_thread=False)
                failure.enter_context(closing(self._db))
                (version,) = self._db.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise NewerFormat(self._path, version, VERSION)
                self._path.with_name(_CHECKSUM).unlink(missing_ok=True)
                LOCAL.sync_directory(self._path.parent)
                self._db.executescript(f"{_SETTINGS} PRAGMA user_version = {VERSION};")
            except sqlite3.Error as error:
                raise CollectorError(f"{self._path}: {error}") from None
            failure.pop_all()
        return self._db

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            with closing(self._db):
                if isinstance(error, sqlite3.DatabaseError):
                    raise error
                self._db.rollback()
                self._db.executescript(_SHRINK)
        except sqlite3.DatabaseError as failure:  # a full disk, as a rule
            raise CollectorError(f"{self._path}: {failure}") from None
        self._path.with_name(_JOURNAL).unlink(missing_ok=True)
        replace_file(LOCAL, self._path.with_name(_CHECKSUM), digest_file(self._path).encode())
