"""Lines of strict JSON that each end in a checksum, and the shard that has one for each row.

In a record's line, `fields` is its schema, and `data` has an entry for each field. Numbers stand as
lists. An array that is large, or that JSON cannot hold bit for bit, is its little-endian bytes in
base64.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
from xxhash import xxh3_64_hexdigest

from collector.errors import DamagedData, NewerFormat
from collector.formats.rows import LATEST_VERSION, STRINGS, FileField, FileSchema
from collector.formats.shards import PLAIN_VERSION, SCHEMA_VERSION
from collector.formats.shards.rows import ShardRow
from collector.storage.text import check_line_ends
from collector.trajectory import Column, LossyImages, Ragged, Trajectory
from collector.trajectory.dtypes import BY_NAME
from collector.trajectory.json_values import pack_array, unpack_values
from collector.trajectory.labels import ATTRIBUTES
from collector.trajectory.ragged import Kind, json_as_text

# ASCII alone, so that no reader finds a line break inside a string.
dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def strict(value: Any) -> Any:
    """A JSON-like value with null for NaN and the infinities, which JSON lacks."""
    if value is None or type(value) in (str, int, bool):
        return value
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def checksum_ending(digest: str) -> bytes:
    """What follows the last comma of an object, given the xxh3-64 of the bytes up to there."""
    return f'"checksum":"{digest}"}}\n'.encode()


_ENDING_BYTES = len(checksum_ending(xxh3_64_hexdigest(b"")))


def is_intact(data: bytes) -> bool:
    return data[-_ENDING_BYTES:] == checksum_ending(
        xxh3_64_hexdigest(memoryview(data)[:-_ENDING_BYTES])
    )


def pack_line(row: Mapping[str, Any], version: int = PLAIN_VERSION) -> bytes:
    body = f'{dumps(row)[:-1]},"schema_version":{version},'.encode()
    return body + checksum_ending(xxh3_64_hexdigest(body))


def unpack_line(line: bytes) -> dict[str, Any]:
    if not is_intact(line):
        raise DamagedData("a line does not match its checksum")
    row: dict[str, Any] = json.loads(line)
    if row["schema_version"] > LATEST_VERSION:
        raise NewerFormat("a line", row["schema_version"], LATEST_VERSION)
    return row


def _pack_column(field: FileField, column: Column) -> dict[str, Any]:
    if isinstance(column, LossyImages):
        packets = [b64encode(packet).decode() for packet in column.packets()]
        return {"packets": packets, "table": column.table.tolist()}
    if not isinstance(column, Ragged):
        return pack_array(column)
    if field.type in ("text", "json"):
        return {"values": list(json_as_text(column))}
    if field.type == "bytes":
        return {"values": [None if b is None else b64encode(b).decode() for b in column]}
    steps = zip(column.shapes.tolist(), column.present, strict=True)
    shapes = [shape if present else None for shape, present in steps]
    return pack_array(column.values) | {"step_shapes": shapes}


def _unpack_column(field: FileField, entry: Mapping[str, Any]) -> Column:
    if field.lossy:
        packets = list(map(b64decode, entry["packets"]))
        return LossyImages.of_packets(field.lossy, packets, entry["table"])
    if field.type in STRINGS:
        unpack = b64decode if field.type == "bytes" else str.encode
        items = [None if item is None else unpack(item) for item in entry["values"]]
        return Ragged.of_strings(cast(Kind, field.type), items)
    values = unpack_values(entry, BY_NAME["bool" if field.type == "none" else field.type])
    if (steps := entry.get("step_shapes")) is None:
        return values.reshape(entry["shape"])
    shapes = np.array([shape or [0] * field.rank for shape in steps], np.int64)
    present = np.array([shape is not None for shape in steps], bool)
    return Ragged("array", values, shapes.reshape(len(steps), field.rank), present)


def encode(shard_row: ShardRow) -> bytes:
    row, _, last_row = shard_row
    record = row.part
    line = {name: getattr(record, name) for name in ATTRIBUTES}
    line["metadata"] = strict(record.metadata)
    if line["metadata"] != record.metadata:
        line["exact_metadata"] = json.dumps(record.metadata)
    line["fields"] = row.file_schema.fields
    line["data"] = dict(
        zip(
            row.file_schema.names,
            map(_pack_column, row.file_schema.stored, row.columns),
            strict=True,
        )
    )
    line["last_row"] = int(last_row)  # one digit, so that no line moves when the shard grows
    return pack_line(line, row.file_schema.version if shard_row.is_whole else SCHEMA_VERSION)


def _unpack_record(line: Mapping[str, Any]) -> Trajectory:
    file_schema = FileSchema.parse(line["fields"])
    columns = map(_unpack_column, file_schema.stored, line["data"].values())
    metadata = json.loads(line["exact_metadata"]) if "exact_metadata" in line else line["metadata"]
    attributes = {name: line[name] for name in ATTRIBUTES}
    return Trajectory(**file_schema.contents(columns), metadata=metadata, **attributes)


class JsonlShard:
    """The `ShardFile` in JSONL. A group is found by its byte offset."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, place: int, rows: range) -> list[Trajectory]:
        with open(self._path, "rb") as file:
            file.seek(place)
            wanted = islice(file, rows.start, rows.stop)
            return [_unpack_record(unpack_line(line)) for line in wanted]

    def scan(self) -> Iterator[tuple[Trajectory, range]]:
        offset, whole = 0, False
        with open(self._path, "rb") as file:
            for data in file:
                check_line_ends(data)
                line = unpack_line(data)
                yield _unpack_record(line), range(offset, offset + len(data))
                offset, whole = offset + len(data), line["last_row"]
        if not whole:
            raise DamagedData("it is cut short")

    def fields(self) -> Iterator[FileField]:
        with open(self._path, "rb") as file:
            check_line_ends(first := file.readline())
            yield from FileSchema.parse(unpack_line(first)["fields"]).stored
