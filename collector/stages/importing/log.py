"""The ledger: which episodes an import has sent to one URL. A collector cannot be asked that.

    header:  the magic "RLIMPORT", a 4-byte version, and the checksum of those 12 bytes
    entry:   the 16-byte key of an episode, and the checksum of those 16 bytes

A key is the digest of the episode's id and of which steps were published. Release 0.1.0 took the
digest of the id alone, and such a key stands for all of the episode. An annotation has a key too,
which starts with the bytes "note". One episode's key in four billion does, and is only miscounted.

Checksums are 8 bytes of xxh3. An entry is added after the acknowledgement, so losing one causes a
repeat, which readers drop, and never a gap. That is why a damaged entry is simply skipped.
"""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import msgpack
from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh3_128_digest

from collector.errors import DamagedData, NewerFormat
from collector.storage.atomic import replace_file
from collector.storage.filesystem import LOCAL, lock_folder, read_file
from collector.trajectory.annotations import Annotation
from collector.trajectory.coverage import Part
from collector.transport.address import Address

VERSION = 1
SUFFIX = ".imported"
_MAGIC = b"RLIMPORT"
_ANNOTATION = b"note"
_HEADER_BYTES = 20
_ENTRY_BYTES = 24


def key_of(episode_id: str, stretches: Iterable[Part] = ()) -> bytes:
    steps = "".join(f"\0{s.first_step}+{s.length}{'!' * s.interrupted}" for s in stretches)
    return xxh3_128_digest(f"{episode_id}{steps}".encode())


def key_of_annotation(annotation: Annotation) -> bytes:
    return _ANNOTATION + xxh3_128_digest(msgpack.packb(annotation))[len(_ANNOTATION) :]


def default_path(address: Address) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    name = xxh3_64_hexdigest(f"{address}{sorted(address.options.items())}".encode())
    return state / "collector" / f"{name}{SUFFIX}"


def _with_checksum(data: bytes) -> bytes:
    return data + xxh3_64_digest(data)


def _parse(path: Path) -> tuple[set[bytes], int]:
    """The intact entries' keys, and the number of the others."""
    data = read_file(LOCAL, path)
    if data[:_HEADER_BYTES] != _with_checksum(_MAGIC + data[8:12]):
        raise DamagedData(f"{path} is damaged, or is not the ledger of an import")
    if (version := int.from_bytes(data[8:12], "little")) > VERSION:
        raise NewerFormat(path, version, VERSION)
    keys, damaged = set(), 0
    for start in range(_HEADER_BYTES, len(data), _ENTRY_BYTES):
        if data[start : start + _ENTRY_BYTES] == _with_checksum(key := data[start : start + 16]):
            keys.add(key)
        else:
            damaged += 1
    return keys, damaged


class ImportLog:
    """The file that `--ledger` names. One import at a time holds it, and `add` syncs it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        taken = f"another import is using {path}: wait for it to end"
        self._lock = lock_folder(LOCAL, path.with_name(f".{path.name}.lock"), if_taken=taken)
        try:
            self.keys, damaged = _parse(path) if path.exists() else (set(), 0)
            if damaged or not path.exists():
                header = _with_checksum(_MAGIC + VERSION.to_bytes(4, "little"))
                replace_file(LOCAL, path, header, b"".join(map(_with_checksum, self.keys)))
        except BaseException:
            self.close()
            raise

    def add(self, keys: Iterable[bytes]) -> None:
        new = [key for key in keys if key not in self.keys]
        with closing(LOCAL.open(self._path, "update")) as file:
            file.write(file.size(), [b"".join(map(_with_checksum, new))])
            file.sync()
        self.keys.update(new)

    def close(self) -> None:
        self._lock.close()


def recognises(path: Path) -> bool:
    return path.suffix == SUFFIX and path.is_file()


def inspect(path: Path) -> dict[str, Any]:
    keys = _parse(path)[0]
    notes = sum(key.startswith(_ANNOTATION) for key in keys)
    return {"format": "import ledger", "episodes": len(keys) - notes, "annotations": notes}


def verify(path: Path) -> list[str]:
    try:
        damaged = _parse(path)[1]
    except DamagedData as error:
        return [str(error)]
    return [f"{path}: {damaged} damaged entries"] if damaged else []
