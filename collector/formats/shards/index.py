"""The group index and the record index, as JSONL or Parquet.

An index has a block of rows for each shard, so that a look-up reads one block however large the
dataset is. In Parquet a block is a row group. In JSONL the manifest has its offset, size and xxh3.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from collector.errors import DamagedData
from collector.formats.shards import sealed
from collector.formats.shards.lines import dumps
from collector.formats.shards.store import Written, write_file
from collector.storage.filesystem import LOCAL

IndexRow: TypeAlias = dict[str, Any]

_TEXT, _COUNT, _NUMBER = pa.string(), pa.int64(), pa.float64()
SCHEMAS = {
    "group": pa.schema(
        {
            "group_id": _TEXT,
            "shard_path": _TEXT,
            "record_ids": pa.list_(_TEXT),
            "num_records": _COUNT,
            "task_id": _TEXT,
            "state_hash": _TEXT,
            "max_reward": _NUMBER,
            "success_count": _COUNT,
            "candidate_type_counts": pa.map_(_TEXT, _COUNT),
            "scene_id": _TEXT,
            "instruction": _TEXT,
            "state_blob_ref": _TEXT,
            "group_size": _COUNT,
            "short": pa.bool_(),
            "row_index": _COUNT,
            "byte_offset": _COUNT,
        }
    ),
    "record": pa.schema(
        {
            "record_id": _TEXT,
            "group_id": _TEXT,
            "shard_path": _TEXT,
            "row_index": _COUNT,
            "task_id": _TEXT,
            "state_hash": _TEXT,
            "candidate_type": _TEXT,
            "reward": _NUMBER,
            "success": pa.bool_(),
            "regret": _NUMBER,
            "rank_within_group": _COUNT,
            "failure_type": _TEXT,
            "num_steps": _COUNT,
        }
    ),
}


def as_text(value: Any) -> str | None:
    """Metadata may hold any JSON where text is usual."""
    return value if value is None or isinstance(value, str) else dumps(value)


def pack_block(rows: Iterable[IndexRow]) -> bytes:
    return "".join(f"{dumps(row)}\n" for row in rows).encode()


def _table(block: bytes, schema: pa.Schema) -> pa.Table:
    rows = json.loads(b"[%b]" % b",".join(block.splitlines()))
    columns = {name: [row[name] for row in rows] for name in schema.names}
    columns |= {f.name: list(map(as_text, columns[f.name])) for f in schema if f.type == _TEXT}
    return pa.table(columns, schema)


def write_index(
    path: Path, kind: str, blocks: Iterable[bytes]
) -> tuple[Written, list[list[Any] | None]]:
    """From each shard's `pack_block`. Also returns each block's place, for the manifest."""
    if path.suffix == ".parquet":
        schema = SCHEMAS[kind]
        written = write_file(path, sealed.encode(schema, (_table(b, schema) for b in blocks), {}))
        return written, [None] * len(written.offsets)
    digests = []

    def noted() -> Iterator[bytes]:
        for block in blocks:
            digests.append((len(block), xxh3_64_hexdigest(block)))
            yield block

    written = write_file(path, noted())
    return written, [[at, *digest] for at, digest in zip(written.offsets, digests, strict=False)]


class _IndexRows(Sequence[IndexRow]):
    """Parses a row when it is asked for: a look-up wants one of a thousand."""

    def __init__(self, count: int, row: Callable[[int], IndexRow]) -> None:
        self._count = count
        self._row = row

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._row(range(self._count)[index])


class Index:
    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self._kind = kind
        self._parquet: sealed.SealedFile | None = None

    def block(self, number: int, shard: Mapping[str, Any]) -> Sequence[IndexRow]:
        """The rows of a shard, given its number and its entry in the manifest."""
        if self.path.suffix == ".parquet":
            self._parquet = self._parquet or sealed.SealedFile(self.path)
            table = self._parquet.block(number)
            return _IndexRows(len(table), lambda row: table.slice(row, 1).to_pylist()[0])
        offset, size, checksum = shard[f"{self._kind}_index_block"]
        with closing(LOCAL.open(self.path, "read")) as file:
            data = file.read(offset, min(size, file.size()))
        if xxh3_64_hexdigest(data) != checksum:
            raise DamagedData(f"its rows for {shard['path']} disagree with the manifest's checksum")
        lines = data.splitlines()
        return _IndexRows(len(lines), lambda row: json.loads(lines[row]))
