"""A part as a row of a file, the schema that a file's rows share, and the names of its columns.

A `FileSchema` holds each field's path, element type and number of dimensions. It leaves out shapes,
lengths and whether a field is dense or ragged, so that those never start a new file.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from xxhash import xxh3_64_hexdigest

from collector.display import quoted
from collector.errors import DamagedData, InvalidValue
from collector.limits import MAX_DIMENSIONS
from collector.trajectory import (
    Column,
    FieldPath,
    LossyImages,
    Ragged,
    Trajectory,
    flatten,
    nest,
    path_name,
)
from collector.trajectory.dtypes import BOOL, BY_NAME, name_of
from collector.trajectory.labels import ATTRIBUTES, LAST_VERSION
from collector.trajectory.ragged import as_column
from collector.trajectory.tree import NAMES, blank_kind, blank_of, is_blank_kind
from collector.video.form import ImageForm, image_form
from collector.wire.codec import decode
from collector.wire.record import WireRecord
from collector.wire.schema import parse_schema

LATEST_VERSION = 2  # of every format of files. Each has the oldest that can hold its fields.
STRINGS = ("text", "bytes", "json")
_TYPES = frozenset((*BY_NAME, *STRINGS, "none"))
_NOTES = ("metadata", "ragged", "arrival", "step", "part_info", "file_info")
_OURS = frozenset((*ATTRIBUTES, *_NOTES, "steps", "final"))
# Our own separators, and what Polars takes for a pattern.
_SPECIAL = re.compile(r"[%.:~\[\]*^]")
ROW_BYTES, COLUMN_BYTES = 512, 128  # the Python objects around the values
CACHED_FIELDS = 64  # with the cache's length, this bounds its memory

compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class FileField(NamedTuple):
    section: str  # "steps" or "final"; or "labels", which are stored as final fields are
    path: FieldPath
    type: str  # a dtype, one of `STRINGS`, "none" if never present, an `ImageForm` or a blank
    rank: int  # the dimensions of one step's array; 0 if it is lossy

    @property
    def lossy(self) -> ImageForm | None:
        return None if self.type in _TYPES else image_form(self.type)


_LAST_VERSION_FIELD = FileField("labels", (LAST_VERSION.name,), "int64", 0)


class FileSchema:
    """The fields of a file's parts. Each gets a column name that no other column has."""

    left_out: tuple[str, ...] = ()  # as the partition of an Arrow file, it keeps every field

    def __init__(self, fields: tuple[FileField, ...]) -> None:
        self.fields = fields
        self.stored = tuple(field for field in fields if not is_blank_kind(field.type))
        self.names = column_names(self.stored)
        self.json = json.dumps(fields, separators=(",", ":"))
        self.digest = xxh3_64_hexdigest(self.json.encode())[:8]
        self._flat = all(len(field.path) == 1 for field in fields)
        is_new = any(
            f.type == "json" or f.lossy or f.section == "labels" or f.path[-1] == NAMES
            for f in fields
        )
        self.version = 2 if is_new else 1

    def __hash__(self) -> int:
        return hash(self.json)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FileSchema) and self.json == other.json

    @classmethod
    def parse(cls, entries: Any) -> "FileSchema":
        """From the value of `json`."""
        fields = tuple(FileField(section, tuple(path), *rest) for section, path, *rest in entries)
        for field in fields:
            is_lossy = field.lossy is not None and (field.section, field.rank) == ("steps", 0)
            known = field.type in _TYPES or is_blank_kind(field.type) or is_lossy
            known = known and (field.section in ("steps", "final") or field == _LAST_VERSION_FIELD)
            if not known or not field.path or field.rank not in range(MAX_DIMENSIONS + 1):
                raise DamagedData(f"invalid field {quoted(field)}")
        return file_schema_of(fields)

    def only(self, name: str) -> "FileSchema":
        """The same with no step field or final field but this top-level one."""
        kept = (f for f in self.fields if f.path == (name,) or f.section == "labels")
        return file_schema_of(tuple(kept))

    def contents(self, columns: Iterable[Column]) -> dict[str, Any]:
        """From a column for each stored field: `steps`, `final` and so on, for a `Trajectory`."""
        remaining = iter(columns)
        steps: dict[Any, Any] = {}
        final: dict[Any, Any] = {}
        last_version = None
        for section, path, type_, _ in self.fields:
            if section == "labels":
                last_version = int(next(remaining)[0])
                continue
            if type_ not in _TYPES and is_blank_kind(type_):
                leaf = blank_of(type_)
            else:
                leaf = next(remaining) if section == "steps" else next(remaining)[0]
            (steps if section == "steps" else final)[path[0] if self._flat else path] = leaf
        if not self._flat:
            steps, final = nest(steps), nest(final)
        return {"steps": steps, "final": final, "_last_version": last_version}


@lru_cache(maxsize=256)
def _cached_schema(fields: tuple[Any, ...]) -> FileSchema:
    return FileSchema(tuple(map(FileField._make, fields)))


def file_schema_of(fields: tuple[Any, ...]) -> FileSchema:
    return (_cached_schema if len(fields) <= CACHED_FIELDS else _cached_schema.__wrapped__)(fields)


@lru_cache(maxsize=256)
def _dense_schema(schema: bytes, dimensions: tuple[int, ...]) -> FileSchema:
    pairs = zip(parse_schema(schema).fields, dimensions, strict=True)
    return file_schema_of(tuple((f.section, f.path, f.dtype, count - 1) for f, count in pairs))


def _escape(key: str | int) -> str:
    text = _SPECIAL.sub(lambda match: f"%{ord(match[0]):02X}", str(key))
    return text if text.isprintable() else "".join(c if c.isprintable() else quote(c) for c in text)


def column_names(fields: tuple[FileField, ...], reserved: Iterable[str] = ()) -> tuple[str, ...]:
    """None is the name of a column that every file has, or one of `reserved`."""
    names, ours = [], _OURS.union(reserved)
    uses: dict[str, int] = {}
    for field in fields:
        keys = [_escape(key) for key in field.path]
        # pyarrow keeps `__` for itself, and a spreadsheet runs a header that starts with a sign.
        plain = keys[0][:1].isalpha() and keys[0].casefold() not in ours
        is_bare = plain and field.section in ("steps", "labels")
        name = ".".join(keys if is_bare else [field.section, *keys])
        folded = name.casefold()  # SQL does not tell `a` from `A`
        uses[folded] = uses.get(folded, 0) + 1
        names.append(name if uses[folded] == 1 else f"{name}~{uses[folded]}")
    return tuple(names)


@dataclass(slots=True)
class FileRow:
    """A part on its way into a file."""

    part: Trajectory
    file_schema: FileSchema
    columns: list[Column]  # for each stored field; a final field has one step
    size: int  # about what it takes in memory as a row
    arrival: int = 0  # its place among the parts of its commit

    @classmethod
    def of_record(cls, record: WireRecord, index: int = 0) -> "FileRow":
        """Raises `BadMessage`."""
        part, names = decode(record, index), record.schema.names
        is_unusual = record.block or LAST_VERSION.name in record.header
        if names is None or is_unusual or len(names) > CACHED_FIELDS:
            return cls.of(part)
        # The usual record, of top-level arrays only: its header says all that `of` would find out.
        columns = [*part.steps.values(), *map(as_column, part.final.values())]
        ranks = tuple([column.ndim for column in columns])
        size = ROW_BYTES + record.raw_bytes + len(record.header.get("metadata", b""))
        size += COLUMN_BYTES * len(ranks) + 8 * part.length * (len(ranks) - ranks.count(1))
        return cls(part, _dense_schema(record.header["schema"], ranks), columns, size)

    @classmethod
    def of(cls, part: Trajectory) -> "FileRow":
        fields: list[tuple[str, FieldPath, str, int]] = []
        columns: list[Column] = []
        size = ROW_BYTES + (len(compact_json(part.metadata)) if part.metadata else 0)
        for section, tree, steps in (("steps", part.steps, part.length), ("final", part.final, 1)):
            for path, leaf in flatten(tree).items():
                column = leaf if section == "steps" else as_column(leaf, path)
                type_, rank = _describe(path, column)
                fields.append((section, path, type_, rank))
                if is_blank_kind(type_):
                    continue
                if len(column) != steps:
                    name = quoted(path_name(path))
                    raise InvalidValue(f"field {name} has {len(column)} steps, and not {steps}")
                columns.append(column)
                size += COLUMN_BYTES + column.nbytes + (8 * steps if rank else 0)
        if part.last_policy_version != part.policy_version:
            fields.append(_LAST_VERSION_FIELD)
            columns.append(np.array([part.last_policy_version], np.int64))
        return cls(part, file_schema_of(tuple(fields)), columns, size)


def _describe(path: FieldPath, leaf: Any) -> tuple[str, int]:
    if isinstance(leaf, np.ndarray) and leaf.ndim and (name := name_of(leaf.dtype)):
        return name, leaf.ndim - 1
    if isinstance(leaf, Ragged) and (name := name_of(leaf.dtype)):
        if leaf.kind != "array":
            return leaf.kind, 0
        rank = leaf.shapes.shape[1]
        untyped = not rank and leaf.dtype == BOOL and not len(leaf.values)
        return "none" if untyped else name, rank
    if isinstance(leaf, LossyImages):
        return str(leaf.form), 0
    if isinstance(leaf, dict | tuple):
        return blank_kind(leaf), 0
    raise InvalidValue(f"field {quoted(path_name(path))} is not a numeric array or a Ragged")
