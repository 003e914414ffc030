"""Where indexes are kept between runs: a file for each folder, in the user's cache folder.

Nothing is written beside the data, so a folder may be read-only or far away. An index that is
missing, damaged or of another version is simply made again.
"""

import logging
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from collector.errors import CollectorError
from collector.storage.atomic import replacing
from collector.storage.envelope import FileEnvelope
from collector.storage.filesystem import LOCAL

log = logging.getLogger("collector")

VERSION = 1  # raise it with any change to what an index holds, or to how parts are joined

_ENVELOPE = FileEnvelope(b"RLIX")
_UNUSED_SECONDS = 30 * 24 * 3600  # after which an index is deleted


def path_of(key: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = xxh3_128_hexdigest(os.fsencode(key))
    return Path(cache, "collector", "indexes", f"{name}-{VERSION}.index")


def load(key: str) -> dict[str, Any] | None:
    path = path_of(key)
    try:
        document: dict[str, Any] = _ENVELOPE.unpack(VERSION, path, path.read_bytes())
    except (OSError, CollectorError):
        return None
    with suppress(OSError):
        os.utime(path)  # it is in use
    return document


def save(key: str, document: dict[str, Any]) -> None:
    """Several processes may do so at once: each file is right for the files that it lists."""
    path = path_of(key)
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            _delete_unused(path.parent)
        with replacing(LOCAL, path, path.with_suffix(f".{secrets.token_hex(8)}.tmp")) as draft:
            draft.write_bytes(_ENVELOPE.pack(VERSION, document))
    except OSError as error:
        message = "%s opens slowly, as its index cannot be kept in %s (%s): set XDG_CACHE_HOME"
        log.warning(message, key, path.parent, error.strerror)


def _delete_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                path.unlink()


def pack_table(table: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table.combine_chunks())
    return memoryview(sink.getvalue()).cast("B")


def unpack_table(data: bytes | memoryview) -> pa.Table:
    options = pa.ipc.IpcReadOptions(use_threads=False)  # a fork loses them
    return pa.ipc.open_stream(data, options=options).read_all()
