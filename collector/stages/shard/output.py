"""A dataset that is open for writing: its ledger, and the publishing of its files.

Publishing writes new files, commits the ledger, replaces the manifest, and then removes what no
manifest needs. Wherever a kill falls, the manifest names whole files that never change, and the
next run either redoes the work from the ledger or sweeps it away.
"""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from collector.errors import DamagedData
from collector.formats.shards import SCHEMA_VERSION, manifest
from collector.formats.shards.index import write_index
from collector.formats.shards.store import checksum_of, write_file
from collector.stages.shard.groups import Groups
from collector.stages.shard.packing import Packer
from collector.stages.shard.settings import ShardOptions, ShardSettings
from collector.stages.shard.side import SetAside
from collector.stages.shard.state import ShardState
from collector.storage.filesystem import LOCAL

_EXAMPLES = 20  # of groups with records set aside, in a run's report


def _sweep(out: Path, keep: set[str]) -> None:
    for name in set(manifest.our_files(out)) - keep:
        (out / name).unlink()
    for folder in manifest.FOLDERS:
        with suppress(OSError):  # it is not empty, or not there
            (out / folder).rmdir()
    LOCAL.sync_directory(out)


class Output:
    def __init__(
        self, out: Path, home: Path, ledger: ShardState, options: ShardOptions, keep_short: bool
    ) -> None:
        """`home` is the folder that the user named. It is `out`, unless that is a draft."""
        self._out, self._home = out, home
        self.ledger = ledger
        stored = ledger.one("SELECT 1 FROM groups") and ledger.fact("settings")
        self._settings = ShardSettings(**stored or {}).given(options)
        if stored:
            self._settings.check_extends(ShardSettings(**stored), out)
        if not ledger.fact("created_at"):
            ledger.note("created_at", datetime.now(UTC).isoformat())
            ledger.note("folder_name", home.resolve().name)
        ledger.note("settings", asdict(self._settings))
        self._packer = Packer(ledger, out, self._settings)
        self._side = SetAside(ledger, out, self._settings)
        self.groups = Groups(ledger, self._packer.add, keep_short, time.monotonic())
        self._listed = self._read_manifest()
        self.before = self._listed.get("num_groups", 0), self._listed.get("num_records", 0)
        for (entry,) in ledger.run("SELECT entry FROM shards"):
            if problem := manifest.size_problem(out, json.loads(entry)):
                raise DamagedData(f"{problem}: restore it, or use --overwrite")
        self._indexes_are_sound = all(map(self._index_is_sound, ("group", "record")))

    @property
    def has_groups(self) -> bool:
        """Whether any group is closed, and so is in the dataset or about to be."""
        one = self.ledger.one
        return bool(one("SELECT 1 FROM shards") or one("SELECT 1 FROM queue"))

    def _index_is_sound(self, kind: str) -> bool:
        if not self._listed:
            return False
        path = self._out / self._listed[f"{kind}_index_path"]
        checksum: str = self._listed[f"{kind}_index_checksum"]
        return path.is_file() and checksum_of(path) == checksum

    def _read_manifest(self) -> manifest.Manifest:
        try:
            listed = manifest.read(self._out / manifest.NAME)
        except DamagedData:  # the ledger has all that it takes to write it again
            return {}
        # Only the last shard can be one that a later version no longer needs.
        return listed | {"shards": listed["shards"][-1:]}

    def _head(self) -> dict[str, Any]:
        """The manifest's keys that follow from the ledger alone."""
        ledger, settings = self.ledger, self._settings
        totals = "SELECT count(*), sum(groups), sum(records), max(largest) FROM shards"
        shards, groups, records, largest = (total or 0 for total in ledger.one(totals))
        tasks = ledger.one("SELECT count(*) FROM tasks")[0]
        return {
            "schema_version": SCHEMA_VERSION,
            "dataset_name": settings.dataset_name or ledger.fact("folder_name"),
            "version": ledger.fact("version", 0),
            "created_at": ledger.fact("created_at"),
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
        last = self.ledger.run("SELECT path FROM shards ORDER BY number DESC LIMIT 1").fetchall()
        return (
            not self._head().items() <= self._listed.items()
            or last != [(shard["path"],) for shard in self._listed["shards"]]
            or self._packer.has_unwritten
            or not self._indexes_are_sound
        )

    def publish(self) -> None:
        """Commit the ledger, and show readers every closed group."""
        self.ledger.commit()
        previous, stale, stale_side = self._listed, self._is_stale(), self._side.is_stale
        if stale_side:
            self._side.write()
            self.ledger.commit()
        if stale:
            self._write_version()
        if stale or stale_side:
            self._sweep(_files_of(previous))  # another program may have just read that manifest

    def _write_version(self) -> None:
        ledger = self.ledger
        version = ledger.fact("version", 0) + 1
        ledger.note("version", version)
        self._packer.write_growing(version)
        head, places = self._head(), {}
        for kind in ("group", "record"):
            path = f"indexes/{kind}s.{version:06}.{self._settings.index_format}"
            blocks = (b for (b,) in ledger.run(f"SELECT {kind}_rows FROM shards ORDER BY number"))
            written, places[kind] = write_index(self._out / path, kind, blocks)
            head |= {f"{kind}_index_path": path, f"{kind}_index_checksum": written.checksum}
        ledger.commit()
        entries = (
            json.loads(entry) | {f"{k}_index_block": p[number] for k, p in places.items()}
            for number, entry in ledger.run("SELECT number, entry FROM shards ORDER BY number")
        )
        write_file(self._out / manifest.NAME, manifest.pack(head, entries))
        last = ledger.run("SELECT path FROM shards ORDER BY number DESC LIMIT 1")
        self._listed = head | {"shards": [{"path": path} for (path,) in last]}
        self._indexes_are_sound = True

    def _sweep(self, also_keep: set[str]) -> None:
        shards = {path for (path,) in self.ledger.run("SELECT path FROM shards")}
        _sweep(self._out, shards | self._side.files | _files_of(self._listed) | also_keep)

    def finish(self) -> dict[str, Any]:
        """Seal the last shard, publish, and report. Open groups stay open."""
        self._packer.seal()
        self.publish()
        self._sweep(set())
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
            "open_groups": self.groups.count("open"),
            "short_groups": self.groups.count("short"),
            "short_groups_kept": int(self.ledger.one("SELECT total(short) FROM shards")[0]),
            "records_set_aside": self._side.counts,
            "set_aside": examples,
        }


def _files_of(listed: manifest.Manifest) -> set[str]:
    if not listed:
        return set()
    indexes = {listed["group_index_path"], listed["record_index_path"]}
    return indexes | {shard["path"] for shard in listed["shards"]}
