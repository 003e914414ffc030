"""Writes a dataset's files from the stage's state: shards, set-aside records, indexes, manifest.

Publishing writes new files, commits the state, replaces the manifest, and then removes what no
manifest needs. Wherever a kill falls, the manifest names whole files that never change, and the
next run either does the work again from the state or removes its leftovers.
"""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from collector.errors import DamagedData
from collector.formats.shards import PLAIN_VERSION, SCHEMA_VERSION, jsonl, manifest
from collector.formats.shards.files import checksum_of, write_file, write_shard
from collector.formats.shards.index import IndexRow, as_text, index_rows, pack_rows, write_index
from collector.stages.shard.annotations import ShardAnnotations
from collector.stages.shard.settings import ShardOptions, ShardSettings
from collector.stages.shard.state import Groups, ShardState
from collector.storage.filesystem import LOCAL
from collector.trajectory import large

_FINISHED_SHARDS = "sealed"  # the name under which the state has their count
_EXAMPLES = 20  # groups with records set aside that a run's report lists

_ASIDE = "FROM held WHERE reason IS NOT NULL"
_FILED = f"SELECT DISTINCT reason, file {_ASIDE} AND file IS NOT NULL"
_UNFILED = "SELECT number, bytes FROM held WHERE reason = ? AND file IS NULL LIMIT 1"


class Packer:
    """Puts closed groups into shards, in the order in which they closed, and never splits one.

    The queue holds the groups of the next shard. That shard is *finished*, and never changes again,
    when it is full or the next group does not fit. Until then readers get it as a *growing* shard.
    """

    def __init__(self, state: ShardState, out: Path, settings: ShardSettings) -> None:
        self._state = state
        self._out = out
        self._settings = settings
        self._records, self._bytes = state.one("SELECT total(count), total(bytes) FROM queue")
        self._number: int = state.fact(_FINISHED_SHARDS, 0)

    def add(self, group_id: str) -> None:
        query = "SELECT count(*), sum(bytes) FROM held WHERE group_id = ? AND reason IS NULL"
        records, size = self._state.one(query, group_id)
        most_records, most_bytes = self._settings.shard_size, self._settings.shard_bytes
        if self._records + records > most_records or self._bytes + size > most_bytes:
            self.finish_shard()
        self._state.run("INSERT INTO queue VALUES (NULL, ?, ?, ?)", (group_id, records, size))
        self._records += records
        self._bytes += size
        if self._records >= most_records or self._bytes >= most_bytes:
            self.finish_shard()

    def finish_shard(self) -> None:
        if not self._records:
            return
        self._state.release(self._write(f"shards/shard_{self._number:06}"))
        self._state.run("DELETE FROM queue")
        self._number += 1
        self._state.note(_FINISHED_SHARDS, self._number)
        self._records = self._bytes = 0

    @property
    def has_unwritten(self) -> bool:
        written = self._state.one(
            "SELECT total(records) FROM shards WHERE number = ?", self._number
        )
        return bool(self._records != written[0])

    def write_growing(self, version: int) -> None:
        """Let readers have the queue, under a name that no other content will ever have."""
        if self.has_unwritten:
            self._write(f"growing/shard_{self._number:06}.{version:06}")

    def _write(self, stem: str) -> list[str]:
        state, kind = self._state, self._settings.format
        path = f"{stem}.{kind}"
        names = [name for (name,) in state.run("SELECT group_id FROM queue ORDER BY place")]
        groups = list(map(state.members, names))
        written = write_shard(self._out / path, groups, in_memory=self._bytes <= large.LARGE_BYTES)
        by_group: list[IndexRow] = []
        by_record: list[IndexRow] = []
        for group in groups:
            first = len(by_record)
            offset = written.places[first] if kind == "jsonl" else None
            records = written.records[first : first + len(group)]
            group_row, members = index_rows(records, path, first, offset)
            by_group.append(group_row)
            by_record += members
        entry = {"path": path, "format": kind, "record_count": len(by_record)}
        entry |= {"bytes": written.size, "checksum": written.checksum, "group_ids": names}
        if written.large:
            entry["large_records"] = [parts._asdict() for parts in written.large]
            state.note("schema_version", SCHEMA_VERSION)
        counts = (len(groups), len(by_record), max(map(len, groups)))
        short = sum(row["short"] for row in by_group)
        packed = (jsonl.dumps(entry), pack_rows(by_group), pack_rows(by_record))
        row = (self._number, path, *counts, short, *packed)
        state.run("REPLACE INTO shards VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        tasks = {as_text(row["task_id"]) for row in by_record} - {None}
        state.db.executemany("INSERT OR IGNORE INTO tasks VALUES (?)", [(t,) for t in tasks])
        return names


class SetAside:
    """Writes `side/`: the records that are set aside, in shards named for the reason."""

    def __init__(self, state: ShardState, out: Path, settings: ShardSettings) -> None:
        self._state = state
        self._out = out
        self._settings = settings
        has_report = (out / manifest.SIDE_REPORT).exists()
        for place in state.run(_FILED).fetchall():  # the state can make a lost file again
            if not (has_report and (out / self._path(*place)).exists()):
                state.run("INSERT OR IGNORE INTO stale_side VALUES (?, ?)", place)

    def _path(self, reason: str, file: int) -> str:
        return f"side/{reason}_{file:06}.{self._settings.format}"

    @property
    def files(self) -> set[str]:
        paths = {self._path(reason, file) for reason, file in self._state.run(_FILED)}
        return paths | {manifest.SIDE_REPORT} if paths else paths

    @property
    def counts(self) -> dict[str, int]:
        found = self._state.run(f"SELECT reason, count(*) {_ASIDE} GROUP BY reason")
        return dict.fromkeys(manifest.REASONS, 0) | dict(found.fetchall())

    @property
    def is_stale(self) -> bool:
        one = self._state.one
        return bool(one("SELECT 1 FROM stale_side")) or any(
            one(_UNFILED, reason) for reason in manifest.REASONS
        )

    def write(self) -> None:
        """Rewrite the files whose records have changed. One that is left empty is not listed."""
        state = self._state
        for reason in manifest.REASONS:
            self._assign(reason)
        stale = state.run("SELECT reason, file FROM stale_side").fetchall()
        for reason, file in stale:
            if records := state.records("reason = ? AND file = ?", reason, file):
                write_shard(self._out / self._path(reason, file), [[one] for one in records])
        if stale:
            write_file(self._out / manifest.SIDE_REPORT, map(jsonl.pack_line, self.report()))
        state.run("DELETE FROM stale_side")

    def _assign(self, reason: str) -> None:
        """Give each new record a file: the last one, while that has room."""
        state, settings = self._state, self._settings
        file = state.one("SELECT max(file) FROM held WHERE reason = ?", reason)[0] or 0
        used = "SELECT count(*), total(bytes) FROM held WHERE reason = ? AND file = ?"
        records, total = state.one(used, reason, file)
        while row := state.one(_UNFILED, reason):
            number, size = row
            if records and (records >= settings.shard_size or total + size > settings.shard_bytes):
                file, records, total = file + 1, 0, 0
            records, total = records + 1, total + size
            state.run("UPDATE held SET file = ? WHERE number = ?", (file, number))
            state.run("INSERT OR IGNORE INTO stale_side VALUES (?, ?)", (reason, file))

    def report(self) -> Iterator[dict[str, Any]]:
        """A row for each group and reason."""
        rows = self._state.run(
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


def _remove_all_but(out: Path, keep: set[str]) -> None:
    for name in set(manifest.our_files(out)) - keep:
        (out / name).unlink()
    for folder in manifest.FOLDERS:
        with suppress(OSError):  # it is not empty, or not there
            (out / folder).rmdir()
    LOCAL.sync_directory(out)


class ShardOutput:
    """A dataset that is open for writing. Add records to `groups`; `publish` shows them."""

    def __init__(
        self, out: Path, home: Path, state: ShardState, options: ShardOptions, keep_short: bool
    ) -> None:
        """`home` is the folder that the user named. It is `out`, unless that is a draft."""
        self._out, self._home = out, home
        self.state = state
        self.annotations = ShardAnnotations(state, out)
        stored = state.one("SELECT 1 FROM groups") and state.fact("settings")
        self._settings = ShardSettings(**stored or {}).given(options)
        if stored:
            self._settings.check_extends(ShardSettings(**stored), out)
        if not state.fact("created_at"):
            state.note("created_at", datetime.now(UTC).isoformat())
            state.note("folder_name", home.resolve().name)
        state.note("settings", asdict(self._settings))
        self._packer = Packer(state, out, self._settings)
        self._side = SetAside(state, out, self._settings)
        self.groups = Groups(state, self._packer.add, keep_short, time.monotonic())
        self._listed = self._read_manifest()
        self.before = self._listed.get("num_groups", 0), self._listed.get("num_records", 0)
        for (entry,) in state.run("SELECT entry FROM shards"):
            if problem := manifest.size_problem(out, json.loads(entry)):
                raise DamagedData(f"{problem}: restore it, or use --overwrite")
        self._indexes_are_intact = all(map(self._index_is_intact, ("group", "record")))

    @property
    def has_groups(self) -> bool:
        """Whether any group is closed, and so is in the dataset or about to be."""
        one = self.state.one
        return bool(one("SELECT 1 FROM shards") or one("SELECT 1 FROM queue"))

    def _index_is_intact(self, kind: str) -> bool:
        if not self._listed:
            return False
        path = self._out / self._listed[f"{kind}_index_path"]
        checksum: str = self._listed[f"{kind}_index_checksum"]
        return path.is_file() and checksum_of(path) == checksum

    def _read_manifest(self) -> manifest.Manifest:
        try:
            listed = manifest.read(self._out / manifest.NAME)
        except DamagedData:  # the state has all that it takes to write it again
            return {}
        # Only the last shard can be one that a later version no longer needs.
        return listed | {"shards": listed["shards"][-1:]}

    def _head(self) -> dict[str, Any]:
        """The manifest's keys that follow from the state alone."""
        state, settings = self.state, self._settings
        totals = "SELECT count(*), sum(groups), sum(records), max(largest) FROM shards"
        shards, groups, records, largest = (total or 0 for total in state.one(totals))
        tasks = state.one("SELECT count(*) FROM tasks")[0]
        return {
            "schema_version": state.fact("schema_version", PLAIN_VERSION),
            "dataset_name": settings.dataset_name or state.fact("folder_name"),
            "version": state.fact("version", 0),
            "created_at": state.fact("created_at"),
            "backend": settings.backend,
            "seed": settings.seed,
            "num_groups": groups,
            "num_records": records,
            "k": settings.k or largest,
            "task_count": tasks if settings.task_count is None else settings.task_count,
            "shard_format": settings.format,
            "index_format": settings.index_format,
            "shard_size": settings.shard_size,
            "shard_count": shards,
        }

    def _is_stale(self) -> bool:
        last = self.state.run("SELECT path FROM shards ORDER BY number DESC LIMIT 1").fetchall()
        return (
            not self._head().items() <= self._listed.items()
            or last != [(shard["path"],) for shard in self._listed["shards"]]
            or self._packer.has_unwritten
            or self.annotations.is_stale
            or not self._indexes_are_intact
        )

    def publish(self) -> None:
        """Commit the state, and show readers every closed group."""
        self.state.commit()
        previous = _files_of(self._listed) | self.annotations.files
        stale, stale_side = self._is_stale(), self._side.is_stale
        if stale_side:
            self._side.write()
            self.state.commit()
        if stale:
            self._write_version()
        if stale or stale_side:
            self._remove_old_files(previous)  # another program may have just read that manifest

    def _write_version(self) -> None:
        state = self.state
        version = state.fact("version", 0) + 1
        state.note("version", version)
        self._packer.write_growing(version)
        self.annotations.write(version)
        head, places = self._head(), {}
        for kind in ("group", "record"):
            path = f"indexes/{kind}s.{version:06}.{self._settings.index_format}"
            packed = (b for (b,) in state.run(f"SELECT {kind}_rows FROM shards ORDER BY number"))
            written, places[kind] = write_index(self._out / path, kind, packed)
            head |= {f"{kind}_index_path": path, f"{kind}_index_checksum": written.checksum}
        state.commit()
        entries = (
            json.loads(entry) | {f"{k}_index_block": p[number] for k, p in places.items()}
            for number, entry in state.run("SELECT number, entry FROM shards ORDER BY number")
        )
        write_file(self._out / manifest.NAME, manifest.pack(head, entries))
        last = state.run("SELECT path FROM shards ORDER BY number DESC LIMIT 1")
        self._listed = head | {"shards": [{"path": path} for (path,) in last]}
        self._indexes_are_intact = True

    def _remove_old_files(self, also_keep: set[str]) -> None:
        shards = {path for (path,) in self.state.run("SELECT path FROM shards")}
        needed = shards | self._side.files | self.annotations.files | _files_of(self._listed)
        _remove_all_but(self._out, needed | also_keep)

    def finish(self) -> dict[str, Any]:
        """Finish the last shard, publish, and report. Open groups stay open."""
        self._packer.finish_shard()
        self.publish()
        self._remove_old_files(set())
        listed = self._listed
        examples = [
            {name: row[name] for name in ("group_id", "reason", "group_size")}
            | {"records": len(row["record_ids"])}
            for row in islice(self._side.report(), _EXAMPLES)
        ]
        return {
            "out": str(self._home),
            **{name: listed[name] for name in ("num_groups", "num_records", "shard_count")},
            "added_groups": listed["num_groups"] - self.before[0],
            "added_records": listed["num_records"] - self.before[1],
            "annotated_records": self.annotations.annotated_records,
            "open_groups": self.groups.count("open"),
            "short_groups": self.groups.count("short"),
            "short_groups_kept": int(self.state.one("SELECT total(short) FROM shards")[0]),
            "records_set_aside": self._side.counts,
            "set_aside": examples,
        }


def _files_of(listed: manifest.Manifest) -> set[str]:
    if not listed:
        return set()
    indexes = {listed["group_index_path"], listed["record_index_path"]}
    return indexes | {shard["path"] for shard in listed["shards"]}
