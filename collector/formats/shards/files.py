"""Shard files in either format, and the durable writing of any file of a dataset."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeAlias

from collector.formats.rows import FileRow
from collector.formats.shards import jsonl, parquet
from collector.formats.shards.rows import RecordParts, ShardFile, ShardRow
from collector.storage.atomic import replacing
from collector.storage.filesystem import LOCAL, make_directories
from collector.trajectory import Trajectory
from collector.trajectory.large import AnyEpisode, outline, parts_of
from collector.trajectory.parts import concatenate

FetchRecord: TypeAlias = Callable[[], AnyEpisode]  # so that a shard need not fit in memory


class Written(NamedTuple):
    checksum: str
    offsets: list[int]  # where each piece starts, and then the file's size


class WrittenShard(NamedTuple):
    checksum: str
    size: int
    records: list[Trajectory]  # at least the `outline` of each
    places: list[int]  # of each record's first row
    large: list[RecordParts]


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


def _rows(groups: Sequence[Sequence[FetchRecord]]) -> Iterator[ShardRow]:
    for group in groups:
        for fetch in group:
            for part in parts_of(fetch()):
                ends_group = part.last and fetch is group[-1]
                yield ShardRow(FileRow.of(part), ends_group, ends_group and group is groups[-1])


def write_shard(
    path: Path, groups: Sequence[Sequence[FetchRecord]], *, in_memory: bool = False
) -> WrittenShard:
    """Write a shard, with one row group in memory at a time. It may fetch a record twice.

    With `in_memory` it fetches each record once and holds them all, which is quicker.
    """
    held = list(_rows(groups)) if in_memory else []
    outlines: list[list[Trajectory]] = [[]]  # for each record, those of its rows

    def noted_rows() -> Iterator[ShardRow]:
        for each in held or _rows(groups):
            part = each.row.part
            outlines[-1].append(part if held else outline(part))
            if part.last and not each.ends_shard:
                outlines.append([])
            yield each

    is_jsonl, rows = path.suffix == ".jsonl", noted_rows()
    pieces = map(jsonl.encode, rows) if is_jsonl else parquet.encode(held or _rows(groups), rows)
    checksum, offsets = write_file(path, pieces)
    firsts = list(accumulate(map(len, outlines), initial=0))
    places = offsets if is_jsonl else list(range(firsts[-1] + 1))
    large = [
        RecordParts(row, list(map(len, own)), places[firsts[row] : firsts[row + 1] + 1])
        for row, own in enumerate(outlines)
        if len(own) > 1
    ]
    records = list(map(concatenate, outlines))
    return WrittenShard(checksum, offsets[-1], records, [places[n] for n in firsts[:-1]], large)


def open_shard(path: Path) -> ShardFile:
    return jsonl.JsonlShard(path) if path.suffix == ".jsonl" else parquet.ParquetShard(path)
