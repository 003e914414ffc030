"""Appending to the log and reading from it. Everything here blocks."""

from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

from collector.errors import BadMessage, CollectorError
from collector.spool import segment
from collector.spool.entry import Entry
from collector.storage.filesystem import Buffer, File, FileSystem
from collector.wire.record import WireRecord, parse


class SyncFailed(CollectorError):
    """After a failed sync, the kernel may have dropped the data and will not say so again."""


class LogWriter:
    """Appends to one segment at a time. A call returns only once its records are synced."""

    def __init__(self, fs: FileSystem, directory: Path) -> None:
        self._fs, self._directory = fs, directory
        self._file: File | None = None
        self._number = self._size = 0

    def append(
        self, number: int, items: Sequence[tuple[Entry, WireRecord]]
    ) -> tuple[list[int], int]:
        """Durably add records to segment `number`. Returns their offsets and the segment's size.

        After an `OSError`, the same call may be made again: it writes the same places.
        """
        if self._file is None or number != self._number:
            self.close()
            self._file = self._fs.open(self._directory / segment.file_name(number), "create")
            self._number, self._size = number, 0
        buffers: list[Buffer] = [] if self._size else [segment.header()]
        end = self._size or segment.HEADER_BYTES
        offsets = []
        for entry, record in items:
            head = segment.entry(
                number, end, entry.size, entry.serial, entry.arrived, entry.route, entry.count
            )
            buffers += (head, record.data)
            offsets.append(end + segment.ENTRY_BYTES)
            end += segment.ENTRY_BYTES + entry.size
        self._file.write(self._size, buffers)
        try:
            self._sync(self._file)
            if not self._size:
                self._sync_name()
        except OSError as error:
            raise SyncFailed(f"cannot sync the spool {self._directory}: {error}") from error
        self._size = end
        with suppress(OSError):  # without the mark, the next one vouches for these too
            self._file.write(end, [segment.mark(number, end)])
            self._size += segment.ENTRY_BYTES
        return offsets, self._size

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with closing(file), suppress(OSError):  # only the last mark is at stake
                file.sync()

    def _sync(self, file: File) -> None:
        file.sync()

    def _sync_name(self) -> None:
        self._fs.sync_directory(self._directory)


def read_records(
    fs: FileSystem, directory: Path, places: Sequence[tuple[int, int, int]]
) -> list[WireRecord | None]:
    """The record at each (segment, offset, size), or None where it is damaged or gone."""
    records: list[WireRecord | None] = []
    for number, group in groupby(places, lambda place: place[0]):
        try:
            file = fs.open(directory / segment.file_name(number), "read")
        except FileNotFoundError:
            records += [None for _ in group]
            continue
        with closing(file):
            records += [_parse(file.read(offset, size)) for _, offset, size in group]
    return records


def _parse(data: bytes) -> WireRecord | None:
    try:
        return parse(data)
    except BadMessage:
        return None
