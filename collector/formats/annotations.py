"""Annotations as a table, with a row for each key, and the Arrow files that hold such rows.

A row for each key lets any tool find the latest value of one key without parsing the others.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from collector.errors import DamagedData
from collector.formats.arrow.file import ArrowBatches, CheckedArrow
from collector.formats.base import ReadAt, errors_naming
from collector.formats.rows import compact_json
from collector.storage.filesystem import LOCAL, Buffer
from collector.trajectory import Trajectory
from collector.trajectory.annotations import Annotation
from collector.wire.block_header import WRITER_BYTES
from collector.wire.metadata import checked_values

VERSION = 2  # of the formats of files, in which this table first appears

_TEXT = pa.large_string()
SCHEMA = pa.schema(
    {
        "id": _TEXT,
        "key": _TEXT,
        "value": _TEXT,
        "number": pa.float64(),
        "created_ns": pa.int64(),
        "writer": _TEXT,
        "seq": pa.int64(),
        "group_id": _TEXT,
        "actor_id": _TEXT,
    }
)
_ROW_BYTES = 400  # its other columns, and the Python objects around them all


class ValueRow(NamedTuple):
    """One key of one annotation."""

    id: str  # of the episode
    key: str
    value: str  # JSON, in which NaN and Infinity may stand
    number: float | None  # the value again, if it is a number or a bool
    created_ns: int
    writer: str  # in hex, which sorts as its bytes do
    seq: int
    group_id: str | None
    actor_id: str | None

    @property
    def size(self) -> int:
        """About what it takes in memory."""
        texts = (self.id, self.key, self.value, self.group_id or "", self.actor_id or "")
        return _ROW_BYTES + sum(map(len, texts))


def rows_of(annotation: Annotation) -> Iterator[ValueRow]:
    a = annotation
    shared = (a.created_ns, a.writer.hex(), a.seq, a.group_id, a.actor_id)
    for key, value in a.values.items():
        number = float(value) if isinstance(value, int | float) else None
        yield ValueRow(a.id, key, compact_json(value), number, *shared)


def copy_of_annotations(episode: Trajectory, seq: int = 0) -> Annotation | None:
    """What an episode that was read carries, checked. Raises `InvalidValue`.

    It is dated as the episode is, so it replaces no value that was given afterwards.
    """
    t = episode
    if not (t.annotations and t.last):
        return None
    values = checked_values(t.annotations)
    return Annotation(t.created_ns, bytes(WRITER_BYTES), seq, t.id, values, t.group_id, t.actor_id)


_shared_by_keys = attrgetter("created_ns", "writer", "seq", "id", "group_id", "actor_id")


def annotations_of(rows: Iterable[ValueRow]) -> Iterator[Annotation]:
    """The inverse of `rows_of`: neighbours that came from one annotation become one again."""
    for (created_ns, writer, seq, id_, *labels), same in groupby(rows, _shared_by_keys):
        values = {row.key: json.loads(row.value) for row in same}
        yield Annotation(created_ns, bytes.fromhex(writer), seq, id_, values, *labels)


def to_batch(rows: Sequence[ValueRow]) -> pa.RecordBatch:
    return pa.record_batch(list(zip(*rows, strict=True)), schema=SCHEMA)


def from_batch(batch: pa.RecordBatch | pa.Table) -> list[ValueRow]:
    return list(map(ValueRow, *(batch[name].to_pylist() for name in ValueRow._fields)))


class AnnotationEncoder:
    """The `Encoder` of an Arrow file of `ValueRow`s."""

    def __init__(self) -> None:
        self._batches = ArrowBatches(SCHEMA, pa.Codec("zstd", 1), VERSION)

    def encode(self, rows: Sequence[ValueRow]) -> list[Buffer]:
        return self._batches.encode(to_batch(rows))

    def finish(self) -> list[Buffer]:
        return self._batches.finish()


def open_annotations(read: ReadAt, size: int) -> CheckedArrow:
    checked = CheckedArrow(read, size)
    if not set(SCHEMA) <= set(checked.schema):
        raise DamagedData("it does not hold annotations")
    return checked


def read_rows(path: Path, source: Path | None = None) -> Iterator[ValueRow]:
    """A file's rows, checked a batch at a time. With `source`, `path` is only a name for errors."""
    with errors_naming(path), closing(LOCAL.open(source or path, "read")) as file:
        checked = open_annotations(file.read, file.size())
        for where in checked.batches:
            yield from from_batch(checked.batch(where))
