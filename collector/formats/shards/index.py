"""The group index and the record index: what their rows say, and their files in JSONL or Parquet.

Each shard's rows stand together, so that a look-up reads only those, however large the dataset is.
In Parquet they are a row group. In JSONL the manifest has their offset, size and xxh3-64.
"""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from collector.errors import DamagedData
from collector.formats.shards import parquet
from collector.formats.shards.files import Written, write_file
from collector.formats.shards.jsonl import dumps, strict
from collector.storage.filesystem import LOCAL
from collector.trajectory import Trajectory
from collector.trajectory.reward import finite, recorded_reward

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


_SHARED = ("scene_id", "instruction", "state_blob_ref")  # from the members' metadata


def as_text(value: Any) -> str | None:
    """Metadata may hold any JSON where text is usual."""
    return value if value is None or isinstance(value, str) else dumps(value)


def pack_rows(rows: Iterable[IndexRow]) -> bytes:
    return "".join(f"{dumps(row)}\n" for row in rows).encode()


def unpack_rows(packed: bytes) -> list[IndexRow]:
    rows: list[IndexRow] = json.loads(b"[%b]" % b",".join(packed.splitlines()))
    return rows


def _table(packed: bytes, schema: pa.Schema) -> pa.Table:
    rows = unpack_rows(packed)
    columns = {name: [row[name] for row in rows] for name in schema.names}
    columns |= {f.name: list(map(as_text, columns[f.name])) for f in schema if f.type == _TEXT}
    return pa.table(columns, schema)


def write_index(
    path: Path, kind: str, by_shard: Iterable[bytes]
) -> tuple[Written, list[list[Any] | None]]:
    """Write an index from each shard's `pack_rows`. Also returns where those rows now are."""
    if path.suffix == ".parquet":
        schema = SCHEMAS[kind]
        written = write_file(
            path, parquet.encode_tables(schema, (_table(rows, schema) for rows in by_shard), {})
        )
        return written, [None] * len(written.offsets)
    digests = []

    def noted() -> Iterator[bytes]:
        for packed in by_shard:
            digests.append((len(packed), xxh3_64_hexdigest(packed)))
            yield packed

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
    """Reads an index file, one shard's rows at a time. It checks them before it parses them."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self._kind = kind
        self._parquet: parquet.CheckedParquet | None = None

    def rows_of_shard(self, number: int, shard: Mapping[str, Any]) -> Sequence[IndexRow]:
        """The rows of a shard, given its number and its entry in the manifest."""
        if self.path.suffix == ".parquet":
            self._parquet = self._parquet or parquet.CheckedParquet(self.path)
            table = self._parquet.row_group(number)
            return _IndexRows(len(table), lambda row: table.slice(row, 1).to_pylist()[0])
        offset, size, checksum = shard[f"{self._kind}_index_block"]
        with closing(LOCAL.open(self.path, "read")) as file:
            data = file.read(offset, min(size, file.size()))
        if xxh3_64_hexdigest(data) != checksum:
            raise DamagedData(f"its rows for {shard['path']} disagree with the manifest's checksum")
        lines = data.splitlines()
        return _IndexRows(len(lines), lambda row: json.loads(lines[row]))


def group_key(record: Trajectory) -> str:
    """A trajectory with no group is a group of one, under its own id."""
    return record.id if record.group_id is None else record.group_id


def _first(values: Iterable[Any]) -> Any:
    return strict(next((value for value in values if value is not None), None))


def set_rewards(
    group: IndexRow, members: Sequence[IndexRow], rewards: Sequence[float | None]
) -> None:
    """Fill the columns that follow from the rewards, in a group's row and in its members'."""
    ranked = sorted(reward for reward in rewards if reward is not None)
    group["max_reward"] = ranked[-1] if ranked else None
    for row, reward in zip(members, rewards, strict=True):
        regret = rank = None
        if reward is not None:
            regret, rank = finite(ranked[-1] - reward), len(ranked) - bisect_right(ranked, reward)
        row.update(reward=reward, regret=regret, rank_within_group=rank)


def index_rows(
    group: Sequence[Trajectory], shard_path: str, first_row: int, byte_offset: int | None
) -> tuple[IndexRow, list[IndexRow]]:
    """The group's row, and its members'. Their rewards leave out annotations."""
    members = _record_rows(group, shard_path, first_row)
    row = _group_row(group, members, byte_offset)
    set_rewards(row, members, list(map(recorded_reward, group)))
    return row, members


def _record_rows(group: Sequence[Trajectory], shard_path: str, first_row: int) -> list[IndexRow]:
    rows = []
    for row, record in enumerate(group, first_row):
        get = record.metadata.get
        success = strict(get("success"))
        rows.append(
            {
                "record_id": record.id,
                "group_id": group_key(record),
                "shard_path": shard_path,
                "row_index": row,
                "task_id": record.task_id or strict(get("task_id")),
                "state_hash": strict(get("state_hash")),
                "candidate_type": strict(get("candidate_type")),
                "reward": None,
                "success": bool(success) if isinstance(success, int | float) else None,
                "regret": None,
                "rank_within_group": None,
                "failure_type": strict(get("failure_type")),
                "num_steps": len(record),
            }
        )
    return rows


def _group_row(
    group: Sequence[Trajectory], rows: Sequence[IndexRow], byte_offset: int | None
) -> IndexRow:
    """From the group's `_record_rows`. Where members differ, the first that has a value decides."""
    types = Counter(as_text(row["candidate_type"]) for row in rows)
    size = None if group[0].group_id is None else _first(record.group_size for record in group)
    return {
        "group_id": rows[0]["group_id"],
        "shard_path": rows[0]["shard_path"],
        "record_ids": [row["record_id"] for row in rows],
        "num_records": len(rows),
        "task_id": _first(row["task_id"] for row in rows),
        "state_hash": _first(row["state_hash"] for row in rows),
        "max_reward": None,
        "success_count": sum(row["success"] is True for row in rows),
        "candidate_type_counts": {name: n for name, n in types.items() if name is not None},
        **{name: _first(record.metadata.get(name) for record in group) for name in _SHARED},
        "group_size": size,
        "short": size is not None and len(rows) < size,
        "row_index": rows[0]["row_index"],
        "byte_offset": byte_offset,
    }
