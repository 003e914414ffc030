"""The side folder: records that are set aside, as shards named for the reason, and a report."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from collector.formats.shards import lines, manifest
from collector.formats.shards.store import write_file, write_shard
from collector.stages.shard.settings import ShardSettings
from collector.stages.shard.state import ShardState

_ASIDE = "FROM held WHERE reason IS NOT NULL"
_FILED = f"SELECT DISTINCT reason, file {_ASIDE} AND file IS NOT NULL"
_UNFILED = "SELECT number, bytes FROM held WHERE reason = ? AND file IS NULL LIMIT 1"


class SetAside:
    def __init__(self, ledger: ShardState, out: Path, settings: ShardSettings) -> None:
        self._ledger = ledger
        self._out = out
        self._settings = settings
        has_report = (out / manifest.SIDE_REPORT).exists()
        for place in ledger.run(_FILED).fetchall():  # the ledger can make a lost file again
            if not (has_report and (out / self._path(*place)).exists()):
                ledger.run("INSERT OR IGNORE INTO stale_side VALUES (?, ?)", place)

    def _path(self, reason: str, file: int) -> str:
        return f"side/{reason}_{file:06}.{self._settings.format}"

    @property
    def files(self) -> set[str]:
        paths = {self._path(reason, file) for reason, file in self._ledger.run(_FILED)}
        return paths | {manifest.SIDE_REPORT} if paths else paths

    @property
    def counts(self) -> dict[str, int]:
        found = self._ledger.run(f"SELECT reason, count(*) {_ASIDE} GROUP BY reason")
        return dict.fromkeys(manifest.REASONS, 0) | dict(found.fetchall())

    @property
    def is_stale(self) -> bool:
        one = self._ledger.one
        return bool(one("SELECT 1 FROM stale_side")) or any(
            one(_UNFILED, reason) for reason in manifest.REASONS
        )

    def write(self) -> None:
        """Rewrite the files whose records have changed. One that is left empty is not listed."""
        ledger = self._ledger
        for reason in manifest.REASONS:
            self._assign(reason)
        stale = ledger.run("SELECT reason, file FROM stale_side").fetchall()
        for reason, file in stale:
            if records := ledger.records("reason = ? AND file = ?", reason, file):
                write_shard(self._out / self._path(reason, file), [[one] for one in records])
        if stale:
            write_file(self._out / manifest.SIDE_REPORT, map(lines.pack, self.report()))
        ledger.run("DELETE FROM stale_side")

    def _assign(self, reason: str) -> None:
        """Give each new record a file: the last one, while that has room."""
        ledger, settings = self._ledger, self._settings
        file = ledger.one("SELECT max(file) FROM held WHERE reason = ?", reason)[0] or 0
        used = "SELECT count(*), total(bytes) FROM held WHERE reason = ? AND file = ?"
        records, total = ledger.one(used, reason, file)
        while row := ledger.one(_UNFILED, reason):
            number, size = row
            if records and (records >= settings.shard_size or total + size > settings.shard_bytes):
                file, records, total = file + 1, 0, 0
            records, total = records + 1, total + size
            ledger.run("UPDATE held SET file = ? WHERE number = ?", (file, number))
            ledger.run("INSERT OR IGNORE INTO stale_side VALUES (?, ?)", (reason, file))

    def report(self) -> Iterator[dict[str, Any]]:
        """A row for each group and reason."""
        rows = self._ledger.run(
            "SELECT reason, group_id, size, held.id, file FROM held "
            "LEFT JOIN groups ON groups.id = group_id "
            "WHERE reason IS NOT NULL ORDER BY reason, group_id, number"
        )
        for (reason, group_id, size), same in groupby(rows, lambda row: row[:3]):
            ids, files = zip(*(row[3:] for row in same), strict=True)
            yield {
                "group_id": group_id,
                "reason": reason,
                "group_size": size,
                "record_ids": ids,
                "paths": [self._path(reason, file) for file in sorted(set(files))],
            }
