"""The one way to the disk for everything that promises durability.

`kill -9` keeps the page cache, so it cannot reveal a missing sync. Tests put a file system behind
this interface that can. The rules are those of POSIX at its least helpful: a file's bytes are
durable after `File.sync`, and its name (a creation, rename or unlink) after `sync_directory`.
"""

import errno
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from collector.errors import CollectorError, UnsupportedSystem

try:
    import fcntl
except ModuleNotFoundError:  # whatever needs POSIX imports this module first
    raise UnsupportedSystem(
        "collector needs Linux or macOS: on Windows, run it inside WSL (wsl --install)"
    ) from None

Buffer: TypeAlias = bytes | bytearray | memoryview
Mode: TypeAlias = Literal["read", "update", "create"]  # "create" empties a file that exists

_FLAGS = {"read": os.O_RDONLY, "update": os.O_RDWR, "create": os.O_RDWR | os.O_CREAT | os.O_TRUNC}
_MAX_VECTORS = 1024  # IOV_MAX
# How file systems say that they lack a call. None of these means that an attempt failed.
_NO_FULL_SYNC = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)
_NO_LOCKS = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOLCK)


class Closable(Protocol):
    def close(self) -> None: ...


class File(Closable, Protocol):
    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only at the end of the file."""

    def write(self, offset: int, buffers: Sequence[Buffer]) -> None:
        """Write flat byte buffers one after another. After an error, any prefix may be there."""

    def size(self) -> int: ...

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None: ...


class FileSystem(Protocol):
    """Every method raises `OSError` as the system call would."""

    def open(self, path: Path, mode: Mode) -> File: ...

    def list(self, directory: Path) -> list[str]:
        """The names in a directory, sorted."""

    def exists(self, path: Path) -> bool: ...

    def make_directory(self, path: Path) -> None:
        """Make one directory, unless it is there."""

    def rename(self, source: Path, target: Path) -> None: ...

    def unlink(self, path: Path) -> None: ...

    def sync_directory(self, path: Path) -> None: ...

    def lock(self, path: Path, *, wait: bool) -> Closable:
        """Hold a lock until it is closed or the process dies; a forked child has no share in it.

        If it is taken, wait or raise `BlockingIOError`.
        """


def make_directories(fs: FileSystem, path: Path) -> None:
    """Make a directory and its parents, durably."""
    if not fs.exists(path.parent):
        make_directories(fs, path.parent)
    fs.make_directory(path)
    # Also when it was there: whoever made it may have been killed before this sync.
    for parent in path.absolute().parents:
        try:
            fs.sync_directory(parent)
        except OSError as error:  # a parent that we cannot write is not one that we changed
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL):
                raise


def read_file(fs: FileSystem, path: Path) -> bytes:
    with closing(fs.open(path, "read")) as file:
        return file.read(0, file.size())


class FolderInUse(CollectorError):
    """Another writer holds a folder's lock."""


def lock_folder(fs: FileSystem, lock: Path, *, if_taken: str | None) -> Closable:
    """Make the folder of the file `lock`, and be its only writer until the result is closed.

    If another process has it, raises `FolderInUse(if_taken)`; or, given None, waits for it.
    """
    make_directories(fs, lock.parent)
    try:
        return fs.lock(lock, wait=if_taken is None)
    except BlockingIOError:
        raise FolderInUse(if_taken) from None


class _LocalFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        while len(data) < size and (
            more := os.pread(self._descriptor, size - len(data), offset + len(data))
        ):
            data += more
        return data

    def write(self, offset: int, buffers: Sequence[Buffer]) -> None:
        for start in range(0, len(buffers), _MAX_VECTORS):
            group = buffers[start : start + _MAX_VECTORS]
            size = sum(map(len, group))
            done = os.pwritev(self._descriptor, group, offset)
            if done < size:  # rare, and the next call names the cause
                whole = memoryview(b"".join(group))
                while done < size:
                    done += os.pwrite(self._descriptor, whole[done:], offset + done)
            offset += size

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        if hasattr(fcntl, "F_FULLFSYNC"):  # macOS, whose fsync stops at the drive's cache
            try:
                fcntl.fcntl(self._descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                # After a real error, a second sync could succeed with the data lost.
                if error.errno not in _NO_FULL_SYNC:
                    raise
                os.fsync(self._descriptor)
        else:
            os.fdatasync(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class _Lock:
    """A `flock` lasts while any copy of its descriptor is open, and a fork copies them all."""

    def __init__(self, path: Path, wait: bool) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _locks.add(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BaseException as error:
            self.close_copy()
            if not isinstance(error, OSError) or error.errno not in _NO_LOCKS:
                raise
            reason = (
                f"its file system gives no locks (flock: {error.strerror}); "
                "use a local disk, or mount it with locking on"
            )
            raise OSError(error.errno, reason, str(path)) from None

    def close(self) -> None:
        if self in _locks:
            with suppress(OSError):  # for a child so new that it still has its copy
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self.close_copy()

    def close_copy(self) -> None:
        _locks.remove(self)
        os.close(self._descriptor)


_locks: set[_Lock] = set()  # those that this process has open


def _leave_locks_to_parent() -> None:
    for lock in list(_locks):
        lock.close_copy()


os.register_at_fork(after_in_child=_leave_locks_to_parent)


class LocalFileSystem:
    def open(self, path: Path, mode: Mode) -> File:
        return _LocalFile(os.open(path, _FLAGS[mode], 0o666))

    def list(self, directory: Path) -> list[str]:
        return sorted(os.listdir(directory))

    def exists(self, path: Path) -> bool:
        return path.exists()

    def make_directory(self, path: Path) -> None:
        path.mkdir(exist_ok=True)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)

    def unlink(self, path: Path) -> None:
        path.unlink()

    def sync_directory(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def lock(self, path: Path, *, wait: bool) -> Closable:
        return _Lock(path, wait)


LOCAL = LocalFileSystem()
