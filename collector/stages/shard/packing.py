"""Closed groups into shards, in the order in which they closed."""

from pathlib import Path

from collector.formats.shards import lines
from collector.formats.shards.index import IndexRow, as_text, pack_block
from collector.formats.shards.store import write_shard
from collector.stages.shard.describe import group_row, record_rows
from collector.stages.shard.settings import ShardSettings
from collector.stages.shard.state import ShardState


class Packer:
    """The queue is the next shard. It is sealed when it is full or the next group does not fit."""

    def __init__(self, ledger: ShardState, out: Path, settings: ShardSettings) -> None:
        self._ledger = ledger
        self._out = out
        self._settings = settings
        self._records, self._bytes = ledger.one("SELECT total(count), total(bytes) FROM queue")
        self._number: int = ledger.fact("sealed", 0)

    def add(self, group_id: str) -> None:
        query = "SELECT count(*), sum(bytes) FROM held WHERE group_id = ? AND reason IS NULL"
        records, size = self._ledger.one(query, group_id)
        most_records, most_bytes = self._settings.shard_size, self._settings.shard_bytes
        if self._records + records > most_records or self._bytes + size > most_bytes:
            self.seal()
        self._ledger.run("INSERT INTO queue VALUES (NULL, ?, ?, ?)", (group_id, records, size))
        self._records += records
        self._bytes += size
        if self._records >= most_records or self._bytes >= most_bytes:
            self.seal()

    def seal(self) -> None:
        if not self._records:
            return
        self._ledger.release(self._write(f"shards/shard_{self._number:06}"))
        self._ledger.run("DELETE FROM queue")
        self._number += 1
        self._ledger.note("sealed", self._number)
        self._records = self._bytes = 0

    @property
    def has_unwritten(self) -> bool:
        written = self._ledger.one(
            "SELECT total(records) FROM shards WHERE number = ?", self._number
        )
        return bool(self._records != written[0])

    def write_growing(self, version: int) -> None:
        """Let readers have the queue, under a name that no other content will ever have."""
        if self.has_unwritten:
            self._write(f"growing/shard_{self._number:06}.{version:06}")

    def _write(self, stem: str) -> list[str]:
        ledger, kind = self._ledger, self._settings.format
        path = f"{stem}.{kind}"
        names = [name for (name,) in ledger.run("SELECT group_id FROM queue ORDER BY place")]
        groups = list(map(ledger.members, names))
        written = write_shard(self._out / path, groups)
        by_group: list[IndexRow] = []
        by_record: list[IndexRow] = []
        for number, group in enumerate(groups):
            rows = record_rows(group, path, len(by_record))
            by_record += rows
            offset = written.offsets[number] if kind == "jsonl" else None
            by_group.append(group_row(group, rows, offset))
        entry = {"path": path, "format": kind, "record_count": len(by_record)}
        entry |= {"bytes": written.offsets[-1], "checksum": written.checksum, "group_ids": names}
        counts = (len(groups), len(by_record), max(map(len, groups)))
        short = sum(row["short"] for row in by_group)
        blocks = (lines.dumps(entry), pack_block(by_group), pack_block(by_record))
        row = (self._number, path, *counts, short, *blocks)
        ledger.run("REPLACE INTO shards VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        tasks = {as_text(row["task_id"]) for row in by_record} - {None}
        ledger.db.executemany("INSERT OR IGNORE INTO tasks VALUES (?)", [(t,) for t in tasks])
        return names
