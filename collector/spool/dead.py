"""Dead letters: parts that one sink can never take, each in its own file."""

import asyncio
import errno
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from collector.display import format_size
from collector.errors import DamagedData
from collector.host import Host
from collector.limits import KIB
from collector.spool.entry import route_to
from collector.storage.atomic import replace_file
from collector.storage.envelope import FileEnvelope
from collector.storage.filesystem import FileSystem, make_directories, read_file
from collector.wire.record import WireRecord, parse

VERSION = 2  # a letter has the version of its record
FOLDER = "dead"
_ENVELOPE = FileEnvelope(b"RLDEAD\0\0")
_SUFFIX = ".letter"
_OVERHEAD_BYTES = 4 * KIB  # what a file may take on the disk beyond its size
_RECOUNT_SECONDS, _LISTED_PER_SECOND = 1.0, 10_000  # a large folder lists slowly


@dataclass(frozen=True)
class Letter:
    sink: str
    reason: str
    time: float
    record: WireRecord


class DeadLetters:
    """The folder of dead letters in a spool. Every call blocks."""

    def __init__(self, fs: FileSystem, spool: Path) -> None:
        self._fs, self._folder = fs, spool / FOLDER
        self._bytes: int | None = None

    def add(self, letter: Letter, limit: int) -> None:
        """Durably. Adding the same letter again changes nothing."""
        # A replay may have removed some letters, and a person the whole folder.
        if self._bytes is None or self._bytes > limit or not self._fs.exists(self._folder):
            make_directories(self._fs, self._folder)
            self._bytes = sum(map(self._size, self.paths()))
        if self._bytes > limit:
            full = f"dead letters fill their limit of {format_size(limit)}: replay or delete them"
            raise OSError(errno.EFBIG, full)
        record = letter.record
        document = {"sink": letter.sink, "reason": letter.reason, "time": letter.time}
        data = _ENVELOPE.pack(record.version, document | {"record": record.data})
        name = f"{record.writer.hex()}-{record.seq:012}-{route_to(letter.sink):016x}{_SUFFIX}"
        replace_file(self._fs, self._folder / name, data)
        self._bytes += len(data) + _OVERHEAD_BYTES

    def paths(self) -> list[Path]:
        """Each writer's in order."""
        names = self._fs.list(self._folder) if self._fs.exists(self._folder) else []
        return [self._folder / name for name in names if name.endswith(_SUFFIX)]

    def read(self, path: Path) -> Letter:
        document = _ENVELOPE.unpack(VERSION, path, read_file(self._fs, path))
        try:
            record = parse(document["record"])
            return Letter(document["sink"], document["reason"], document["time"], record)
        except (KeyError, TypeError, DamagedData):
            raise DamagedData(f"{path} is damaged") from None

    def remove(self, path: Path) -> None:
        self._fs.unlink(path)
        self._fs.sync_directory(self._folder)

    def _size(self, path: Path) -> int:
        with suppress(FileNotFoundError), closing(self._fs.open(path, "read")) as file:
            return file.size() + _OVERHEAD_BYTES
        return 0


class DeadLetterWriter:
    """The same folder, as a running collector uses it from its event loop."""

    def __init__(self, host: Host, spool: Path, limit: Callable[[], int]) -> None:
        self.count = 0  # as of a moment ago
        self._letters, self._limit = DeadLetters(host.fs, spool), limit
        self._now, self._worker = host.now, host.worker("dead-letters")

    async def write(self, sink: str, reason: str, record: WireRecord) -> None:
        letter = Letter(sink, reason, self._now(), record)
        await self._worker.run(self._letters.add, letter, self._limit())

    async def keep_counting(self) -> None:
        """Until cancelled. A replay, or a person, removes letters without telling this process."""
        while True:
            with suppress(OSError):
                self.count = len(await self._worker.run(self._letters.paths))
            await asyncio.sleep(_RECOUNT_SECONDS + self.count / _LISTED_PER_SECOND)

    def close(self) -> None:
        self._worker.close()
