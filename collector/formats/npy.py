"""Folders of memory-mappable .npy files, as the stages that build caches leave them.

A folder is valid exactly when its description, `<kind>.json`, is there. A build is made as a draft,
and takes the place of the earlier one as `storage/atomic.py` says. Files are never rewritten in
place, so a process that has an earlier build mapped keeps reading that build.
"""

import json
import math
import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from collector.errors import DamagedData, NewerFormat, UsageError
from collector.limits import MIB
from collector.storage.atomic import Replacement, current, replace_file, sync_file
from collector.storage.digests import digest_file
from collector.storage.filesystem import LOCAL, lock_folder
from collector.storage.text import check_line_ends
from collector.trajectory import Array

_MAGIC = b"\x93NUMPY\x01\x00"
_MOST_ROWS = (1 << 63) - 1
_CHECKSUM = re.compile(rb' "checksum": "([0-9a-f]{32})"\n}\n\Z')
_FLUSH_BYTES = MIB // 2


class ArrayWriter:
    """Writes a .npy file by rows, in any order, without holding it in memory.

    Threads may share one writer, and other processes open theirs with `resume=True`, which keeps
    the rows that are there. Rows never written are zeros. numpy opens the file only after `finish`.
    """

    def __init__(
        self, path: Path, dtype: DTypeLike, row_shape: Sequence[int] = (), *, resume: bool = False
    ) -> None:
        self._path = path
        self.dtype = np.dtype(dtype)
        self.row_shape = tuple(map(int, row_shape))
        self.rows = 0  # where `append` writes next
        self._row_bytes = self.dtype.itemsize * math.prod(self.row_shape)
        self._start = -(-len(self._header(_MOST_ROWS, 0)) // 64) * 64
        if not resume:
            path.unlink(missing_ok=True)
        self._file = LOCAL.open(path, "update" if path.exists() else "create")

    def _header(self, rows: int, size: int) -> bytes:
        # The format has no name for bfloat16 or the 8-bit floats: they are stored as opaque bytes.
        native = self.dtype.type.__module__ == "numpy"
        descr = self.dtype.str if native else f"|V{self.dtype.itemsize}"
        fields = {"descr": descr, "fortran_order": False, "shape": (rows, *self.row_shape)}
        text = repr(fields).ljust(size - len(_MAGIC) - 3) + "\n"
        return _MAGIC + struct.pack("<H", len(text)) + text.encode()

    def write(self, first_row: int, rows: Array) -> None:
        if rows.dtype != self.dtype or rows.shape[1:] != self.row_shape:
            raise ValueError(
                f"{rows.dtype}{rows.shape} are no rows of {self.dtype}{self.row_shape}"
            )
        flat = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
        offset = self._start + int(first_row) * self._row_bytes
        self._file.write(offset, [flat.data])
        if len(flat) >= _FLUSH_BYTES:
            _start_flush(self._path, offset, len(flat))

    def append(self, rows: Array) -> None:
        """For one thread at a time."""
        self.write(self.rows, rows)
        self.rows += len(rows)

    def finish(self, rows: int | None = None) -> None:
        """Give the array its length (by default, the rows appended), and close it."""
        rows = self.rows if rows is None else int(rows)
        with closing(self):
            self._file.truncate(self._start + rows * self._row_bytes)
            self._file.write(0, [self._header(rows, self._start)])

    def close(self) -> None:
        self._file.close()


def open_array(path: Path, mode: Literal["r", "c"] = "r") -> Array:
    """Map a .npy file: read-only, or with "c" writable in this process's memory alone."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode))
    except FileNotFoundError:
        raise DamagedData(f"{path} is missing") from None
    except OSError:
        raise
    except Exception as error:  # numpy parses the header as Python, and lets any error through
        raise DamagedData(f"{path} is not a whole .npy file: {error}") from error


@dataclass(frozen=True)
class FolderFormat:
    """One kind of folder. Its description holds the caller's details beside four keys of its own:
    `format`, `version`, `files` (name to `bytes` and `digest`) and `checksum`."""

    kind: str
    version: int
    names: tuple[str, ...] = ()  # of all the files that a build may have, beside the description

    def _description(self, folder: Path) -> Path:
        return current(folder) / f"{self.kind}.json"

    def _lock(self, folder: Path) -> Path:
        return folder / f".{self.kind}.lock"

    def recognises(self, folder: Path) -> bool:
        """Also true of a build that did not finish."""
        return self._description(folder).is_file() or self._lock(folder).is_file()

    @contextmanager
    def locked(self, folder: Path) -> Iterator[Replacement]:
        """Make the folder and be its only builder, after waiting for any other.

        To build, fill the draft, `describe` it and install it.
        """
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file, and the output is a folder")
        with closing(lock_folder(LOCAL, self._lock(folder), if_taken=None)):
            replacement = Replacement(folder, lambda _: (*self.names, f"{self.kind}.json"))
            replacement.recover()
            yield replacement

    def describe(
        self, folder: Path, files: Iterable[str], details: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Sync and digest the finished files, then list them in the description.

        Returns what `read` will.
        """
        paths = {name: folder / name for name in sorted(files)}
        with ThreadPoolExecutor(1) as pool:  # the disk and the processor work side by side
            synced = pool.map(sync_file, paths.values())
            listed = {
                name: {"bytes": path.stat().st_size, "digest": digest_file(path)}
                for name, path in paths.items()
            }
            list(synced)
        LOCAL.sync_directory(folder)
        head = {"format": f"collector.{self.kind}", "version": self.version}
        text = json.dumps({**head, **details, "files": listed}, indent=1, allow_nan=False)
        body = text.removesuffix("\n}").encode() + b",\n"
        tail = f' "checksum": "{xxhash.xxh3_128_hexdigest(body)}"\n}}\n'
        replace_file(LOCAL, self._description(folder), body, tail.encode())
        return self.read(folder)

    def read(self, folder: Path) -> dict[str, Any]:
        """The description, checked against its checksum. The other files are not looked at."""
        path = self._description(folder)
        if not self.recognises(folder):
            raise UsageError(f"{folder} is not a folder of {self.kind}: it has no {path.name}")
        try:
            raw = path.read_bytes()
            description: dict[str, Any] = json.loads(raw)
            newer = description["version"] > self.version
        except FileNotFoundError:
            raise DamagedData(f"{path} is missing: the build has not finished") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise DamagedData(f"{path} is damaged: it is not a description") from None
        if newer:
            raise NewerFormat(path, description["version"], self.version)
        check_line_ends(raw, path)
        match = _CHECKSUM.search(raw)
        if not match or match[1].decode() != xxhash.xxh3_128_hexdigest(raw[: match.start()]):
            raise DamagedData(f"{path} is damaged: its checksum does not match")
        return description

    def intact(self, folder: Path) -> dict[str, Any] | None:
        """The description of a finished build that can be reused, or None.

        This is quick: it reads only the files that were touched after the build.
        """
        try:
            description = self.read(folder)
            described_ns = self._description(folder).stat().st_mtime_ns
        except (UsageError, DamagedData, FileNotFoundError):
            return None
        return None if any(_damage(folder, description, described_ns)) else description

    def verify(self, folder: Path) -> list[str]:
        """One line for each damaged file. This reads every byte."""
        try:
            return list(_damage(folder, self.read(folder), None))
        except (DamagedData, NewerFormat) as error:
            return [str(error)]


def _start_flush(path: Path, offset: int, size: int) -> None:
    """Set the disk to work without waiting for it, so that the last sync has little left to do.

    On Linux this advice starts the write-back, and evicts no page that is still dirty.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


def _damage(folder: Path, description: Mapping[str, Any], since_ns: int | None) -> Iterator[str]:
    folder = current(folder)
    for name, listed in description["files"].items():
        path = folder / name
        try:
            status = os.stat(path)
            suspect = since_ns is None or status.st_mtime_ns >= since_ns
            if status.st_size != listed["bytes"]:
                yield f"{path} has {status.st_size} bytes, and should have {listed['bytes']}"
            elif suspect and digest_file(path) != listed["digest"]:
                yield f"{path} is damaged: its checksum does not match"
        except FileNotFoundError:
            yield f"{path} is missing"
