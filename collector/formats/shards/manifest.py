"""`manifest.json`, and the names of a dataset's other files."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from xxhash import xxh3_64

from collector.display import quoted
from collector.errors import DamagedData, NewerFormat
from collector.formats.shards import SCHEMA_VERSION, jsonl
from collector.storage.text import check_line_ends

Manifest: TypeAlias = dict[str, Any]

NAME = "manifest.json"
KIND = "collector.shards"
REASONS = ("short", "surplus", "conflict", "late")  # for setting a record aside
SIDE_REPORT = "side/report.jsonl"

_NUMBER, _SUFFIX = r"[0-9]{6,}", r"\.(?:parquet|jsonl)"
_NAMES = {
    "shards": rf"shard_{_NUMBER}{_SUFFIX}",
    "growing": rf"shard_{_NUMBER}\.{_NUMBER}{_SUFFIX}",
    "indexes": rf"(?:groups|records)\.{_NUMBER}{_SUFFIX}",
    "annotations": rf"annotations_{_NUMBER}\.{_NUMBER}\.parquet",
    "side": rf"(?:{'|'.join(REASONS)})_{_NUMBER}{_SUFFIX}|report\.jsonl",
}
FOLDERS = tuple(_NAMES)
_SHARD = re.compile(rf"(?:shard|{'|'.join(REASONS)})_{_NUMBER}(?:\.{_NUMBER})?{_SUFFIX}")
_SNIFF_BYTES = 1 << 16
_SHARD_SIGNS = {".parquet": b'"layouts":[{"stamp":', ".jsonl": b'"last_row":1,"schema_version":'}


def has_shard_name(path: Path) -> bool:
    return _SHARD.fullmatch(path.name) is not None


def is_shard(path: Path) -> bool:
    """By its name, which also a damaged one has, or else by its end."""
    if not path.is_file() or path.suffix not in _SHARD_SIGNS:
        return False
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _SNIFF_BYTES))
        return has_shard_name(path) or _SHARD_SIGNS[path.suffix] in file.read()


def size_problem(folder: Path, shard: Mapping[str, Any]) -> str | None:
    """What is wrong with a listed shard, as far as that shows without reading it."""
    path = folder / shard["path"]
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return f"{path} is missing"
    return None if size == shard["bytes"] else f"{path} is damaged: it is not of its listed size"


def our_files(folder: Path) -> Iterator[str]:
    """The paths in a dataset's subfolders that we could have written, temporary files included."""
    for name, pattern in _NAMES.items():
        if (folder / name).is_dir():
            for child in sorted((folder / name).iterdir()):
                if re.fullmatch(rf"{pattern}|\.(?:{pattern})\.tmp", child.name):
                    yield f"{name}/{child.name}"


def is_manifest(path: Path) -> bool:
    """Whether this is one of ours, even damaged: one flipped bit leaves one of the two signs."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        head = file.read(_SNIFF_BYTES)
    return f'"{KIND}"'.encode() in head or b'"group_index_checksum"' in head


def pack(head: Mapping[str, Any], shards: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    """A line for each key and each shard, so that it is never all in memory."""

    def body() -> Iterator[str]:
        yield json.dumps({"format": KIND, **head}, indent=1)[:-2] + ',\n "shards": ['
        for number, shard in enumerate(shards):
            yield f"{',' if number else ''}\n  {jsonl.dumps(shard)}"
        yield "\n ],\n "

    digest = xxh3_64()
    for text in body():
        digest.update(data := text.encode())
        yield data
    yield jsonl.checksum_ending(digest.hexdigest())


def read(path: Path) -> Manifest:
    try:
        data = path.read_bytes()
        manifest: Manifest = json.loads(data)
        if manifest["schema_version"] > SCHEMA_VERSION:
            what = f"{path}, by its schema_version,"
            raise NewerFormat(what, manifest["schema_version"], SCHEMA_VERSION)
        indexes = [manifest["group_index_path"], manifest["record_index_path"]]
        annotations = [
            shard["annotations"] for shard in manifest["shards"] if "annotations" in shard
        ]
        for name in indexes + [entry["path"] for entry in manifest["shards"] + annotations]:
            relative = PurePosixPath(name)
            if relative.is_absolute() or ".." in relative.parts or "\0" in name:
                raise DamagedData(f"{path} names {quoted(name)}, which leaves its folder")
    except FileNotFoundError:
        raise DamagedData(f"{path} is missing: no run has finished here") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedData(f"{path} is damaged: it is not a manifest ({error!r:.100})") from None
    check_line_ends(data, path)
    if not jsonl.is_intact(data):
        raise DamagedData(f"{path} is damaged: it does not match its checksum")
    return manifest
