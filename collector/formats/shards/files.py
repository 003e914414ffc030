"""Shard files in either format, and the durable writing of any file of a dataset."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from collector.formats.rows import FileField
from collector.formats.shards import jsonl, parquet
from collector.storage.atomic import replacing
from collector.storage.filesystem import LOCAL, make_directories
from collector.trajectory import Trajectory


class ShardFile(Protocol):
    """Checks every byte before it looks at it."""

    def read(self, group: Mapping[str, Any], members: range) -> list[Trajectory]:
        """Some members of the group in this row of the index; fewer if the shard ends first."""

    def scan(self) -> Iterator[tuple[Trajectory, int | None]]:
        """Every record, with its byte offset if the format has those."""

    def fields(self) -> Iterator[FileField]:
        """Those of its records, as far as they are known without reading them all."""


class Written(NamedTuple):
    checksum: str
    offsets: list[int]  # where each piece starts, and then the file's size


def checksum_of(path: Path) -> str:
    with open(path, "rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def write_file(path: Path, pieces: Iterable[bytes]) -> Written:
    """As `replace_file`, for content that need not fit in memory."""
    if not path.parent.exists():
        make_directories(LOCAL, path.parent)
    digest, offsets = hashlib.sha256(), [0]
    with replacing(LOCAL, path) as temporary, closing(LOCAL.open(temporary, "create")) as file:
        for piece in pieces:
            file.write(offsets[-1], [piece])
            digest.update(piece)
            offsets.append(offsets[-1] + len(piece))
        file.sync()
    return Written(f"sha256:{digest.hexdigest()}", offsets)


def write_shard(path: Path, groups: Sequence[Sequence[Trajectory]]) -> Written:
    """In JSONL, each group is one piece."""
    return write_file(path, (jsonl if path.suffix == ".jsonl" else parquet).encode(groups))


def open_shard(path: Path) -> ShardFile:
    return jsonl.JsonlShard(path) if path.suffix == ".jsonl" else parquet.ParquetShard(path)
