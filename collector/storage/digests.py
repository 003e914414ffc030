"""Digests of files and of settings, by which a stage tells whether anything has changed."""

import json
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from collector.limits import MIB

_TICK_SECONDS = 0.02  # file times advance in steps of up to 10 ms


def digest_file(path: Path) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(MIB))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()


def digest_json(value: object) -> str:
    """A cache key for JSON-like settings. The order of a dict's keys does not matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def fingerprint(path: Path, known: Mapping[str, str] | None = None) -> dict[str, str]:
    """An input's `digest`, and a `stamp` by which a later call, given this result, skips reading.

    The stamp holds the inode's change time, which no program can set back.
    """
    status = path.stat()
    stamp = f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    coarse = status.st_ctime_ns % 10**9 == 0  # this file system counts whole seconds
    if known and known.get("stamp") == stamp and not coarse:
        return dict(known)
    if abs(time.time() - status.st_ctime) < _TICK_SECONDS:
        time.sleep(_TICK_SECONDS)  # so that a write which the digest misses changes the stamp
    return {"digest": digest_file(path), "stamp": stamp}


def fingerprints(paths: Iterable[Path], known: Mapping[str, Any]) -> dict[str, Any]:
    """The `fingerprint` of each file by its name, without those that have been deleted."""
    return named_fingerprints({path.name: path for path in paths}, known)


def named_fingerprints(paths: Mapping[str, Path], known: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, path in paths.items():
        with suppress(FileNotFoundError):
            found[name] = fingerprint(path, known.get(name))
    return found
