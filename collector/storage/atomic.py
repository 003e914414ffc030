"""Replacing a file, or a stage's whole output, so that a crash leaves the old one or the new one.

A file is written under a temporary name, synced, and renamed. An output is several files in a
folder that may hold others too, so no one rename can swap it:

    OUT/.building/      the draft. Readers do not see it.
    OUT/.replacement/   the draft once it is complete. This rename is the moment of the change.
    OUT/.replaced/      the same once its files are in place, while it is being deleted.

While `.replacement` is there, it is the output: readers go through `current`. Its files are linked
into OUT and not moved, so it stays whole, and the next writer can start that step again.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from collector.errors import UsageError
from collector.storage.filesystem import LOCAL, Buffer, FileSystem, lock_folder

_DRAFT, _READY, _SPENT = ".building", ".replacement", ".replaced"
_LOCK = ".lock"


@contextmanager
def replacing(fs: FileSystem, path: Path, temporary: Path | None = None) -> Iterator[Path]:
    """A file to write and sync. If the block ends well, it durably takes the place of `path`."""
    temporary = temporary or path.with_name(f".{path.name}.tmp")
    try:
        yield temporary
    except BaseException:
        with suppress(OSError):
            fs.unlink(temporary)
        raise
    fs.rename(temporary, path)
    fs.sync_directory(path.parent)


def replace_file(fs: FileSystem, path: Path, *buffers: Buffer) -> None:
    with replacing(fs, path) as temporary, closing(fs.open(temporary, "create")) as file:
        file.write(0, buffers)
        file.sync()


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """`replacing`, for a library that opens the file itself, and needs its suffix."""
    path = path.resolve()
    with replacing(LOCAL, path, path.with_name(f"{_DRAFT}-{path.name}")) as draft:
        yield draft
        sync_file(draft)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """An empty draft, which one rename makes `out` if the block ends well. A killed one is cleared.

    This is for exports: other tools know nothing of `current`. The block syncs its own files.
    """
    _check_free(out)
    target = out.resolve()
    draft = target.with_name(f".{target.name}{_DRAFT}")
    taken = f"another export is writing {out}: wait for it to end"
    with closing(lock_folder(LOCAL, draft / _LOCK, if_taken=taken)):
        try:
            for leftover in set(draft.iterdir()) - {draft / _LOCK}:
                (shutil.rmtree if leftover.is_dir() else os.unlink)(leftover)
            yield draft
            LOCAL.sync_directory(draft)
            _check_free(out)
            LOCAL.rename(draft, target)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        LOCAL.unlink(target / _LOCK)
        LOCAL.sync_directory(target.parent)


def _check_free(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir() or any(out.iterdir()):
        raise UsageError(f"{out} already exists: delete it, or give --out a new or empty folder")
    if os.path.ismount(out.resolve()) or out.samefile("."):
        raise UsageError(f"{out} is in use as a mount or working folder: give --out one inside it")


def current(out: Path) -> Path:
    """The folder that has the output's files. `out` may be the result of an earlier call."""
    out = out.parent if out.name == _READY else out
    return out / _READY if (out / _READY).is_dir() else out


@dataclass(frozen=True)
class Replacement:
    """For the holder of the output's lock, who calls `recover` before anything else."""

    out: Path
    # The paths that an output in a given folder may have. The last one describes the others, and is
    # absent while they change, so that another program never takes a mixture for an output.
    names_in: Callable[[Path], Iterable[str]]

    @property
    def draft(self) -> Path:
        return self.out / _DRAFT

    def discard(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)

    def install(self) -> None:
        """Make the draft the output. Its files are complete and synced."""
        LOCAL.rename(self.draft, self.out / _READY)
        self.recover()

    def recover(self) -> None:
        """Finish an `install`, if one has begun."""
        ready, spent = self.out / _READY, self.out / _SPENT
        shutil.rmtree(spent, ignore_errors=True)
        if not ready.is_dir():
            return
        LOCAL.sync_directory(self.out)  # the rename must last before anything is removed
        old, new = self._present(self.out), self._present(ready)
        for name in reversed(old):
            LOCAL.unlink(self.out / name)
        for name in new:
            (self.out / name).parent.mkdir(exist_ok=True)
            _link(ready / name, self.out / name)
        for folder in {(self.out / name).parent for name in old + new} - {self.out}:
            LOCAL.sync_directory(folder)
            with suppress(OSError):  # it is not empty
                folder.rmdir()
        LOCAL.sync_directory(self.out)
        LOCAL.rename(ready, spent)
        LOCAL.sync_directory(self.out)  # or a power cut could bring it back over later changes
        shutil.rmtree(spent, ignore_errors=True)

    def _present(self, folder: Path) -> list[str]:
        return [name for name in self.names_in(folder) if os.path.lexists(folder / name)]


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # this file system has no hard links, or the target is on another
        shutil.copy2(source, target)
        sync_file(target)


def sync_file(path: Path) -> None:
    with closing(LOCAL.open(path, "read")) as file:
        file.sync()
