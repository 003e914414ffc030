"""Strict JSON objects that end in a checksum of their own bytes."""

import json
from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

from collector.errors import DamagedData, NewerFormat
from collector.formats.shards import SCHEMA_VERSION

# ASCII alone, so that no reader finds a line break inside a string.
dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def strict(value: Any) -> Any:
    """A JSON-like value with null for NaN and the infinities, which JSON lacks."""
    if value is None or type(value) in (str, int, bool):
        return value
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def ending(digest: str) -> bytes:
    """What follows the last comma of an object, given the xxh3-64 of the bytes up to there."""
    return f'"checksum":"{digest}"}}\n'.encode()


_ENDING_BYTES = len(ending(xxh3_64_hexdigest(b"")))


def is_intact(data: bytes) -> bool:
    return data[-_ENDING_BYTES:] == ending(xxh3_64_hexdigest(memoryview(data)[:-_ENDING_BYTES]))


def pack(row: Mapping[str, Any]) -> bytes:
    body = f'{dumps(row)[:-1]},"schema_version":{SCHEMA_VERSION},'.encode()
    return body + ending(xxh3_64_hexdigest(body))


def unpack(line: bytes) -> dict[str, Any]:
    if not is_intact(line):
        raise DamagedData("a line does not match its checksum")
    row: dict[str, Any] = json.loads(line)
    if row["schema_version"] > SCHEMA_VERSION:
        raise NewerFormat("a line", row["schema_version"], SCHEMA_VERSION)
    return row
