"""`collector inspect` and `collector verify` for a dataset, its manifest or one shard."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from collector.dataset.dataset import Dataset
from collector.dataset.shard_files import ListedShard, LoneShard, ShardSet
from collector.dataset.shards import ShardReader, is_dataset, lone_shards, manifest_of
from collector.dataset.summary import lossy_report, summarise
from collector.errors import DamagedData, NewerFormat
from collector.formats.base import errors_naming
from collector.formats.shards import jsonl, manifest
from collector.formats.shards.files import checksum_of, open_shard
from collector.stages import state
from collector.trajectory import path_name
from collector.trajectory.large import outline, whole_episodes

recognises = is_dataset


def _side_report(folder: Path) -> Iterator[dict[str, Any]]:
    path = folder / manifest.SIDE_REPORT
    if path.exists():
        with errors_naming(path), open(path, "rb") as file:
            yield from map(jsonl.unpack_line, file)


def inspect(path: Path) -> dict[str, Any]:
    reader = ShardReader(path)
    summary = {"kind": "shards", "path": str(path)} | {
        key: value
        for key, value in reader.manifest.items()
        if key not in ("shards", "format") and not key.endswith("checksum")
    }
    summary |= {"num_groups": reader.num_groups, "num_records": reader.num_records}
    summary |= {"num_steps": int(reader.record_lengths().sum()), "shard_count": len(reader.files)}
    if named := manifest_of(path):
        for shard in reader.manifest["shards"]:
            finished = shard["path"].startswith("shards/")  # a running writer replaces the others
            if finished and (problem := manifest.size_problem(named.parent, shard)):
                raise DamagedData(problem)
        aside = Counter[str]()
        for row in _side_report(named.parent):
            aside[row["reason"]] += len(row["record_ids"])
        summary["bytes"] = sum(shard["bytes"] for shard in reader.manifest["shards"])
        listed = [shard.get("annotations", {}) for shard in reader.manifest["shards"]]
        if annotated := sum(entry.get("record_count", 0) for entry in listed):
            summary["annotated_records"] = annotated
        summary["records_set_aside"] = dict(aside)
    summary |= summarise(Dataset(path).index)
    return summary | lossy_report(_lossy_fields(reader.files))


def _lossy_fields(files: Sequence[Path]) -> set[tuple[str, str]]:
    codecs: set[tuple[str, str]] = set()
    for path in files:
        # A running writer replaces some files, and damage is for `verify` to report.
        with suppress(FileNotFoundError, DamagedData), errors_naming(path):
            fields = open_shard(path).fields()
            codecs |= {(path_name(each.path), each.lossy.codec) for each in fields if each.lossy}
    return codecs


def verify(path: Path) -> list[str]:
    """Reads every byte, decodes every record, and compares the indexes with the shards."""
    if named := manifest_of(path):
        return _verify_dataset(named)
    return [line for file in lone_shards(path) for line in _damage(partial(_check_lone, file))]


def _damage(
    check: Callable[[], object], was_replaced: Callable[[Path], bool] = lambda path: False
) -> list[str]:
    try:
        check()
    except (DamagedData, NewerFormat) as error:
        return [str(error)]
    except FileNotFoundError as error:
        return [] if was_replaced(Path(error.filename)) else [f"{error.filename} is missing"]
    return []


def _check_lone(path: Path) -> None:
    for _ in LoneShard(path).parts():
        pass


def _check_file(path: Path, checksum: str) -> None:
    if checksum_of(path) != checksum:
        raise DamagedData(f"{path} is damaged: it does not match its checksum in the manifest")


def _verify_dataset(named: Path) -> list[str]:
    folder = named.parent
    try:
        dataset = ShardSet(named)
    except (DamagedData, NewerFormat) as error:
        return [str(error)]
    listed = dataset.manifest

    def was_replaced(path: Path) -> bool:
        """A running writer removes the files of older versions. That is no damage."""
        return path.parent.name != "shards" and manifest.read(named)["version"] > listed["version"]

    def damage(check: Callable[..., object], *arguments: Any) -> list[str]:
        return _damage(partial(check, *arguments), was_replaced)

    found = []
    for kind in ("group", "record"):
        index = folder / listed[f"{kind}_index_path"]
        found += damage(_check_file, index, listed[f"{kind}_index_checksum"])
    indexes_are_intact = not found
    for number, entry in enumerate(listed["shards"]):
        own = []
        for file in filter(None, (entry, entry.get("annotations"))):
            own += damage(_check_file, folder / file["path"], file["checksum"])
        found += own or (damage(_check_rows, dataset, number, entry) if indexes_are_intact else [])
    side = {folder / name for name in manifest.our_files(folder) if name.startswith("side/")}
    found += damage(side.update, (folder / p for r in _side_report(folder) for p in r["paths"]))
    for path in sorted(filter(manifest.has_shard_name, side)):
        found += damage(_check_lone, path)
    return found + state.verify(folder)


def _check_rows(dataset: ShardSet, number: int, entry: dict[str, Any]) -> None:
    shard = ListedShard(dataset, number)
    records = whole_episodes(map(outline, shard.parts()))  # which checks the group index
    found = [(record.id, len(record)) for record in records]
    rows = dataset.index_rows("record", number)
    listed = [(row["record_id"], row["num_steps"]) for row in islice(rows, len(found))]
    names = [row["group_id"] for row in islice(shard.groups(), len(entry["group_ids"]))]
    if found != listed or len(found) != entry["record_count"] or names != entry["group_ids"]:
        raise DamagedData(f"the indexes disagree with {shard.path}")
