"""What the log alone cannot tell: which entries each sink has settled, and what each writer sent.

Every entry has a serial, in order of arrival. An entry is pending for a lane if it came after the
checkpoint, or at or after the lane's first pending entry of the same writer. So the checkpoint's
size depends on the writers, not on the backlog. If that first entry is a block, the checkpoint also
says how many of its first parts are settled.

A lane also has what its learner has committed (`service/commits.py`).

Version 1 has only each writer's highest `seq`, and neither a kind nor commits for a lane.
"""

import errno
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

from collector.errors import BadMessage, DamagedData
from collector.limits import KIB
from collector.storage.atomic import replace_file
from collector.storage.envelope import FileEnvelope
from collector.storage.filesystem import FileSystem, read_file
from collector.trajectory.ranges import Ranges
from collector.wire.part_set import pack_runs, parse_runs

VERSION = 2
NAME = "checkpoint"
_ENVELOPE = FileEnvelope(b"RLCHECK\0")
_RESERVE = ".reserve"
_LEAST_RESERVE_BYTES = 16 * KIB


class SavedCommits(NamedTuple):
    source: bytes = b""
    number: int = 0
    runs: bytes = b""  # as `wire/part_set.py` packs them


class SavedLane(NamedTuple):
    first_pending: dict[bytes, int]  # writer -> serial
    until: int | None = None  # the last serial of a lane whose sink was removed
    kind: str = ""  # of its sink, by which a sink that has moved finds its backlog
    settled_parts: Mapping[bytes, int] = {}  # of a writer's first pending entry, if any are
    commits: SavedCommits = SavedCommits()


class SavedWriter(NamedTuple):
    stored: list[tuple[int, int]]  # the runs of `seq` that have been synced
    silent_seconds: float
    closed: bool


class Extent(NamedTuple):
    """A segment with pending entries. Without this, a cut would pass for an unfinished write."""

    number: int
    size: int  # synced bytes
    parts: int


@dataclass
class Checkpoint:
    through: int = 0  # the last serial that it accounts for
    writers: dict[bytes, SavedWriter] = field(default_factory=dict)
    lanes: dict[str, SavedLane] = field(default_factory=dict)
    extents: list[Extent] = field(default_factory=list)

    def is_pending(self, lane: SavedLane, writer: bytes, serial: int) -> bool:
        if serial > self.through:  # even for a removed sink: it may have come back since
            return True
        if lane.until is not None and serial > lane.until:
            return False
        return serial >= lane.first_pending.get(writer, serial + 1)

    def first_pending_part(self, lane: SavedLane, writer: bytes, serial: int) -> int:
        """Its place in an entry that is pending."""
        is_first = lane.first_pending.get(writer) == serial
        return lane.settled_parts.get(writer, 0) if is_first else 0

    def shortfalls(self, sizes: Mapping[int, int]) -> list[Extent]:
        """The segments that are gone or cut short, given the sound bytes of each that is there."""
        return [extent for extent in self.extents if sizes.get(extent.number, 0) < extent.size]

    def pack(self) -> bytes:
        document = {"through": self.through, "writers": self.writers, "lanes": self.lanes}
        return _ENVELOPE.pack(VERSION, document | {"extents": self.extents})


def read_checkpoint(fs: FileSystem, directory: Path) -> Checkpoint | None:
    """None if there is none. Raises `DamagedData` or `NewerFormat`."""
    path = directory / NAME
    if not fs.exists(path):
        return None
    document = _ENVELOPE.unpack(VERSION, path, read_file(fs, path))
    try:
        return Checkpoint(
            index(document["through"]),
            {writer: _writer(*state) for writer, state in document["writers"].items()},
            {name: _lane(name, *state) for name, state in document["lanes"].items()},
            [Extent(*map(index, extent)) for extent in document.get("extents", ())],
        )
    except (KeyError, TypeError, ValueError, AttributeError, BadMessage):
        raise DamagedData(f"{path} is damaged") from None


def _writer(stored: Any, silent_seconds: float, closed: bool) -> SavedWriter:
    if type(stored) is int:  # version 1, which proves nothing about the numbers below
        stored = [(stored, stored)] if stored else []
    return SavedWriter(Ranges(stored).runs(), float(silent_seconds), bool(closed))


def _lane(
    name: str,
    first_pending: dict[bytes, int],
    until: int | None,
    kind: str | None = None,
    settled_parts: dict[bytes, int] | None = None,
    commits: tuple[bytes, int, bytes] = SavedCommits(),
) -> SavedLane:
    if kind is None:  # version 1, where a sink without a `?name=` is named by its address
        scheme = name.partition(":")[0]
        kind = "zmq" if scheme in ("tcp", "ipc") else scheme
    serials = {writer: index(serial) for writer, serial in first_pending.items()}
    parts = {writer: index(count) for writer, count in (settled_parts or {}).items()}
    source, number, runs = commits
    checked = SavedCommits(bytes(memoryview(source)), index(number), pack_runs(parse_runs(runs)))
    return SavedLane(serials, None if until is None else index(until), str(kind), parts, checked)


class CheckpointWriter:
    """Freeing a full disk takes a checkpoint first, so the space for one is kept in reserve."""

    def __init__(self, fs: FileSystem, directory: Path) -> None:
        self._fs, self._directory = fs, directory
        self._reserved = 0

    def write(self, checkpoint: Checkpoint) -> None:
        data = checkpoint.pack()
        try:
            replace_file(self._fs, self._directory / NAME, data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._spend_reserve(data, error)
        if self._reserved < len(data) * 3 // 2:
            with suppress(OSError):
                self._reserve(max(_LEAST_RESERVE_BYTES, 3 * len(data)))

    def _reserve(self, size: int) -> None:
        with closing(self._fs.open(self._directory / _RESERVE, "create")) as file:
            self._reserved = 0
            file.write(0, [bytes(size)])
        self._reserved = size

    def _spend_reserve(self, data: bytes, cause: OSError) -> None:
        fs, reserve = self._fs, self._directory / _RESERVE
        if not fs.exists(reserve):
            raise cause
        self._reserved = 0
        with closing(fs.open(reserve, "update")) as file:
            file.write(0, [data])
            file.truncate(len(data))
            file.sync()
        fs.rename(reserve, self._directory / NAME)
        fs.sync_directory(self._directory)
