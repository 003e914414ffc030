"""Keeps each shard's file of annotations, and the rewards in its index rows, up to date.

The state has the latest value of every key, also for episodes that are in no shard yet. A shard is
written without them. Before each version, the shards that are new or whose records got a new value
have their annotations written again, and their groups ranked again.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from collector.dataset.annotations import LatestValues
from collector.formats.annotations import ValueRow, rows_of
from collector.formats.shards import jsonl
from collector.formats.shards.annotations import write_annotations
from collector.formats.shards.files import checksum_of
from collector.formats.shards.index import pack_rows, set_rewards, unpack_rows
from collector.stages.shard.state import ShardState
from collector.trajectory.annotations import Annotation
from collector.trajectory.reward import stated_reward

_MARK_STALE = """
    UPDATE shard_annotations SET stale = 1
    WHERE number = (SELECT shard FROM placed WHERE id = new.id) AND NOT stale
"""
# Both tables stay empty in a dataset that has no annotations.
_SCHEMA = f"""
    -- Each record's shard, and its reward without annotations.
    CREATE TABLE IF NOT EXISTS placed (id TEXT PRIMARY KEY, shard INT, reward REAL) WITHOUT ROWID;
    -- The shards whose records are in `placed`. `path` is null if none of them is annotated.
    CREATE TABLE IF NOT EXISTS shard_annotations (
        number INTEGER PRIMARY KEY, shard_path TEXT, stale INT,
        path TEXT, checksum TEXT, records INT
    );
    CREATE TRIGGER IF NOT EXISTS new_key AFTER INSERT ON annotations BEGIN {_MARK_STALE}; END;
    CREATE TRIGGER IF NOT EXISTS new_value AFTER UPDATE ON annotations BEGIN {_MARK_STALE}; END;
"""
_NEW_SHARDS = """
    SELECT number, shards.path FROM shards LEFT JOIN shard_annotations USING (number)
    WHERE shard_path IS NOT shards.path
"""
_STALE = "SELECT number FROM shard_annotations WHERE stale"
_FILES = "SELECT number, path, checksum FROM shard_annotations WHERE path IS NOT NULL"


class ShardAnnotations:
    """The annotations of a dataset that is open for writing. It never commits."""

    def __init__(self, state: ShardState, out: Path) -> None:
        self._state = state
        self._out = out
        self._latest = LatestValues(state.db)
        state.db.executescript(_SCHEMA)
        for number, path, checksum in state.run(_FILES).fetchall():
            if not (out / path).is_file() or checksum_of(out / path) != checksum:
                state.run("UPDATE shard_annotations SET stale = 1 WHERE number = ?", (number,))

    def add(self, rows: Iterable[ValueRow]) -> None:
        self._latest.add(rows)

    def add_copy(self, copy: Annotation) -> None:
        """For a `copy_of_annotations`. Of two copies of one episode, the one given later wins."""
        known = {row.key: row for row in self._latest.rows_of(copy.id)}
        seq = max(
            (row.seq + 1 for row in known.values() if row.writer == copy.writer.hex()), default=0
        )
        rows = rows_of(copy._replace(seq=seq))
        self.add(row for row in rows if row.key not in known or known[row.key].value != row.value)

    @property
    def files(self) -> set[str]:
        return {path for _, path, _ in self._state.run(_FILES)}

    @property
    def annotated_records(self) -> int:
        return int(self._state.one("SELECT total(records) FROM shard_annotations")[0])

    @property
    def is_stale(self) -> bool:
        one = self._state.one
        return not self._latest.is_empty and bool(one(_STALE) or one(_NEW_SHARDS))

    def write(self, version: int) -> None:
        """New files get a name that no other content will ever have."""
        if self._latest.is_empty:
            return
        for number, path in self._state.run(_NEW_SHARDS).fetchall():
            self._place(number, path)
        for (number,) in self._state.run(_STALE).fetchall():
            self._update(number, f"annotations/annotations_{number:06}.{version:06}.parquet")
        self._state.run("UPDATE shard_annotations SET stale = 0 WHERE stale")

    def _place(self, number: int, path: str) -> None:
        """Its index rows are still as the packer made them."""
        state = self._state
        (packed,) = state.one("SELECT record_rows FROM shards WHERE number = ?", number)
        places = ((row["record_id"], number, row["reward"]) for row in unpack_rows(packed))
        state.db.executemany("REPLACE INTO placed VALUES (?, ?, ?)", places)
        state.run("REPLACE INTO shard_annotations VALUES (?, ?, 1, NULL, NULL, 0)", (number, path))

    def _update(self, number: int, path: str) -> None:
        state, latest = self._state, self._latest
        query = "SELECT entry, group_rows, record_rows FROM shards WHERE number = ?"
        entry, *packed = state.one(query, number)
        groups, records = map(unpack_rows, packed)
        rewards, annotated = [], 0
        for row in records:
            values = latest.of(row["record_id"])
            (recorded,) = state.one("SELECT reward FROM placed WHERE id = ?", row["record_id"])
            rewards.append(stated_reward(values, recorded))
            annotated += bool(values)
        if not annotated:
            return
        for group in groups:
            members = slice(group["row_index"], group["row_index"] + group["num_records"])
            set_rewards(group, records[members], rewards[members])
        by_record = (latest.rows_of(row["record_id"]) for row in records)
        checksum = write_annotations(self._out / path, by_record).checksum
        listed = {"path": path, "record_count": annotated, "checksum": checksum}
        entry = jsonl.dumps(json.loads(entry) | {"annotations": listed})
        state.run(
            "UPDATE shards SET entry = ?, group_rows = ?, record_rows = ? WHERE number = ?",
            (entry, pack_rows(groups), pack_rows(records), number),
        )
        state.run(
            "UPDATE shard_annotations SET path = ?, checksum = ?, records = ? WHERE number = ?",
            (path, checksum, annotated, number),
        )
