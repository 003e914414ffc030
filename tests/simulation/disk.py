"""A disk that keeps only what POSIX promises, and a process's view of it.

A file's bytes are durable after its sync, and a name after its directory's. A power cut keeps any
subset of the rest, sector by sector and name by name. A sync that fails loses its writes for good
while reads still show them, as on Linux, so a second sync that succeeds proves nothing.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

SECTOR_BYTES = 128  # small, so that small records tear too


class Crash(BaseException):
    """The process died inside a call. No `except Exception` can carry on from it."""


def _error(number, path):
    return OSError(number, os.strerror(number), str(path))


def _put(content, offset, data):
    """Write `data` at `offset`; None truncates there."""
    if offset > len(content):
        content.extend(bytes(offset - len(content)))
    content[offset : None if data is None else offset + len(data)] = data or b""


class _Inode:
    def __init__(self):
        self.cached, self.durable = bytearray(), bytearray()
        self.dirty = []  # (offset, data), as `_put` takes them
        self.holder = None  # of its lock

    def change(self, offset, data):
        _put(self.cached, offset, data)
        self.dirty.append((offset, data))

    def sync(self):
        for offset, data in self.dirty:
            _put(self.durable, offset, data)
        self.dirty = []

    def sync_some(self, survives):
        for offset, data in self.dirty:
            if data is None:
                if survives():
                    _put(self.durable, offset, None)
                continue
            for start in range(offset - offset % SECTOR_BYTES, offset + len(data), SECTOR_BYTES):
                if survives():
                    first = max(start, offset)
                    _put(self.durable, first, data[first - offset : start + SECTOR_BYTES - offset])
        self.dirty = []

    def lose_power(self, survives):
        self.sync_some(survives)
        self.cached = self.durable.copy()


class _Directory:
    def __init__(self):
        self.cached, self.durable = {}, {}
        self.dirty = []  # (old name or None, new name or None, node): each is atomic

    def change(self, old, new, node):
        self._apply(self.cached, old, new, node)
        self.dirty.append((old, new, node))

    @staticmethod
    def _apply(names, old, new, node):
        if names.get(old) is node:
            del names[old]
        if new:
            names[new] = node

    def sync(self):
        self.durable, self.dirty = dict(self.cached), []

    def lose_power(self, survives):
        for change in self.dirty:
            if survives():
                self._apply(self.durable, *change)
        self.cached, self.dirty = dict(self.durable), []
        for node in self.cached.values():
            node.lose_power(survives)

    def size(self):
        nodes = self.cached.values()
        return sum(n.size() if isinstance(n, _Directory) else len(n.cached) for n in nodes)


class Disk:
    def __init__(self, random, note=lambda *event: None):
        self.random, self.note = random, note
        self.capacity = None  # bytes
        self.error_rate = self.sync_failure_rate = 0.0
        self.root = _Directory()

    def lose_power(self, share=None):
        """Keep about `share` of what was not synced. Every mount must have died."""
        share = self.random.choice((0, 0.5, 0.9)) if share is None else share
        self.root.lose_power(lambda: self.random.random() < share)

    def find(self, path):
        node = self.root
        for name in path.parts[1:]:
            if not isinstance(node, _Directory):
                raise _error(errno.ENOTDIR, path)
            if (node := node.cached.get(name)) is None:
                raise _error(errno.ENOENT, path)
        return node

    def copy(self, source, target):
        """A folder's files as they are at this instant, durably into a new one beside it."""
        folder = _Directory()
        for name, data in self.files(source).items():
            folder.change(None, name, inode := _Inode())
            inode.change(0, data)
            inode.sync()
        folder.sync()
        parent = self.find(source.parent)
        parent.cached[target.name] = parent.durable[target.name] = folder

    def files(self, directory):
        """For a test to look at, with no faults: each file's name and bytes."""
        with suppress(FileNotFoundError):
            nodes = sorted(self.find(Path(directory)).cached.items())
            return {name: bytes(n.cached) for name, n in nodes if isinstance(n, _Inode)}
        return {}


class Mount:
    """The `FileSystem` of one process. `before(operation, path)` may kill it."""

    def __init__(self, disk, before=lambda operation, path: None):
        self.disk, self.before = disk, before
        self.alive = True
        self.open_files = 0

    def begin(self, operation, path):
        if self.alive:
            self.before(operation, path)
        if not self.alive:
            raise Crash
        disk = self.disk
        disk.note(operation, path.name)
        if disk.error_rate and "sync" not in operation and disk.random.random() < disk.error_rate:
            raise _error(errno.EIO, path)

    def sync_fails(self):
        rate = self.disk.sync_failure_rate
        return rate and self.disk.random.random() < rate

    def open(self, path, mode):
        self.begin("open", path)
        if mode != "create":
            return _File(self, path, self.disk.find(path))
        file = _File(self, path, self._create(path, _Inode))
        if file.inode.cached:
            file.inode.change(0, None)
        return file

    def _create(self, path, kind):
        parent = self.disk.find(path.parent)
        if path.name not in parent.cached:
            parent.change(None, path.name, kind())
        return parent.cached[path.name]

    def list(self, directory):
        self.begin("list", directory)
        return sorted(self.disk.find(directory).cached)

    def exists(self, path):
        self.begin("exists", path)
        with suppress(FileNotFoundError):
            return bool(self.disk.find(path))
        return False

    def make_directory(self, path):
        self.begin("make_directory", path)
        self._create(path, _Directory)

    def rename(self, source, target):
        assert source.parent == target.parent, "a move between directories is not modelled"
        self.begin("rename", source)
        self.disk.find(source.parent).change(source.name, target.name, self.disk.find(source))

    def unlink(self, path):
        self.begin("unlink", path)
        self.disk.find(path.parent).change(path.name, None, self.disk.find(path))

    def sync_directory(self, path):
        self.begin("sync_directory", path)
        if self.sync_fails():
            raise _error(errno.EIO, path)
        self.disk.find(path).sync()

    def lock(self, path, *, wait):
        self.begin("lock", path)
        inode = self._create(path, _Inode)
        if inode.holder and inode.holder.is_open and inode.holder.mount.alive:
            raise _error(errno.EAGAIN, path)
        inode.holder = _File(self, path, inode)
        return inode.holder


class _File:
    def __init__(self, mount, path, inode):
        self.mount, self.path, self.inode = mount, path, inode
        self.is_open = True
        mount.open_files += 1

    def _begin(self, operation):
        self.mount.begin(operation, self.path)
        if not self.is_open:
            raise _error(errno.EBADF, self.path)

    def read(self, offset, size):
        self._begin("read")
        return bytes(self.inode.cached[offset : offset + size])

    def write(self, offset, buffers):
        data, disk = b"".join(buffers), self.mount.disk
        if disk.capacity is not None:
            fits = max(
                0, len(self.inode.cached) - offset + max(0, disk.capacity - disk.root.size())
            )
            if fits < len(data):
                self._write(offset, data[:fits])
                raise _error(errno.ENOSPC, self.path)
        self._write(offset, data)

    def _write(self, offset, data):
        was_alive = self.mount.alive and self.is_open
        try:
            self._begin("write")
        except (OSError, Crash):
            data = data[: self.mount.disk.random.randint(0, len(data))] if was_alive else b""
            raise
        finally:
            if data:
                self.inode.change(offset, data)

    def size(self):
        return len(self.inode.cached)

    def truncate(self, size):
        self._begin("truncate")
        self.inode.change(size, None)

    def sync(self):
        self._begin("sync")
        if self.mount.sync_fails():
            self.inode.sync_some(lambda: self.mount.disk.random.random() < 0.5)
            raise _error(errno.EIO, self.path)
        self.inode.sync()

    def close(self):
        self.mount.open_files -= self.is_open
        self.is_open = False
