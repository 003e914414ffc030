"""The parts of a block as rows of files, taken a column at a time.

They are the very rows that `FileRow` makes of each part. The loops over parts all run in C.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from operator import is_not, length_hint, mod
from typing import Any, NamedTuple

import numpy as np

from collector.formats.rows import (
    CACHED_FIELDS,
    COLUMN_BYTES,
    ROW_BYTES,
    FileSchema,
    compact_json,
    file_schema_of,
)
from collector.storage.filesystem import Buffer
from collector.trajectory import Array, flatten, nest
from collector.trajectory.dtypes import DType
from collector.trajectory.labels import ATTRIBUTES, LAST_VERSION
from collector.trajectory.tree import blank_of
from collector.wire.block import Block
from collector.wire.block_header import PerPart, each, shortest
from collector.wire.metadata import unpack_metadata
from collector.wire.schema import Field


@dataclass(slots=True)
class JoinedColumn:
    """One dense field of several parts."""

    dtype: DType
    pieces: list[Buffer]  # their values end to end, however they are divided here
    shapes: list[int]  # of a step of each part, end to end

    def divide(self, steps: Array) -> list[Array]:
        """The column of each part, given how many steps each has."""
        shapes = np.column_stack([steps, np.array(self.shapes, np.int64).reshape(len(steps), -1)])
        values = np.frombuffer(b"".join(self.pieces), self.dtype)
        columns = np.split(values, np.cumsum(shapes.prod(axis=1))[:-1])
        return [column.reshape(shape) for column, shape in zip(columns, shapes, strict=True)]


@dataclass(slots=True)
class BlockRows:
    """Some parts of a block on their way into one file."""

    file_schema: FileSchema
    attributes: list[list[Any]]  # the values of each of `ATTRIBUTES`
    metadata: list[str]  # as JSON
    arrivals: list[int]
    columns: list[JoinedColumn]  # for each stored field
    size: int  # as `FileRow` counts it

    def copy_values(self) -> None:
        """For rows that have to wait: their views would keep the whole block in memory."""
        for column in self.columns:
            column.pieces = [b"".join(column.pieces)]


class RowForm(NamedTuple):
    """What the parts of a block share that go to one file."""

    file_schema: FileSchema
    buffers: list[int]  # for each stored field, which of the block's buffers has it


def is_dense(block: Block) -> bool:
    """Whether every buffer is an array that can be stored without a look inside."""
    roles = [role for _, role in block.schema.buffers]
    return "values" not in roles and block.is_plain and LAST_VERSION.name not in block.header


class DenseBlock:
    """A block that `is_dense`. None of its parts can be bad, since parsing has checked it all."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._starts = np.array(block.starts, np.int64).reshape(-1, block.count + 1)
        self._attributes = [shortest(block.values(key)) for key in ATTRIBUTES]
        self.sizes = self._row_sizes()

    def _row_sizes(self) -> Array:
        block = self._block
        sizes: Array = np.diff(self._starts.sum(axis=0))
        sizes += ROW_BYTES + COLUMN_BYTES * len(block.buffers)
        with_offsets = sum(len(b.shape) > 1 for b in block.buffers[: block.schema.step_buffers])
        sizes += 8 * with_offsets * np.asarray(block.header["length"])
        for key in ("metadata", "own_metadata"):
            if key in block.header:  # the hint is 0 for None
                sizes += np.fromiter(map(length_hint, each(block.header[key], 1)), np.int64)
        return sizes

    def forms(self, places: Array) -> list[tuple[RowForm, Array]]:
        """Each form that these parts have, and where among `places` its parts stand."""
        block, schema = self._block, self._block.schema
        ranks = tuple([len(buffer.shape) - 1 for buffer in block.buffers])
        form_of = _cached_form if len(schema.fields) <= CACHED_FIELDS else _row_form
        if "final" not in block.header or schema.step_fields == len(schema.fields):
            return [(form_of(schema.fields, ranks), np.arange(len(places)))]
        has_final = np.array(block.values("final"))[places]
        kinds = [(schema.fields, has_final), (schema.fields[: schema.step_fields], ~has_final)]
        return [
            (form_of(fields, ranks), np.flatnonzero(chosen))
            for fields, chosen in (kinds if has_final[0] else kinds[::-1])
            if chosen.any()
        ]

    def rows(self, form: RowForm, places: Array, arrivals: Array) -> BlockRows:
        """The parts at these places, which rise. Their values are views of the block."""
        block, chosen = self._block, places.tolist()
        starts, stops = (self._starts[:, edges].tolist() for edges in _run_edges(places))
        columns = []
        for number in form.buffers:
            buffer = block.buffers[number]
            pieces = map(block.body.__getitem__, map(slice, starts[number], stops[number]))
            columns.append(JoinedColumn(buffer.dtype, [*pieces], _shapes(buffer.shape[1:], chosen)))
        return BlockRows(
            form.file_schema,
            [_select(value, chosen) for value in self._attributes],
            _metadata(block, chosen),
            arrivals.tolist(),
            columns,
            int(self.sizes[places].sum()),
        )


def _row_form(fields: tuple[Field, ...], ranks: tuple[int, ...]) -> RowForm:
    dense = [field for field in fields if field.kind == "dense"]
    buffer_of = {field: number for number, field in enumerate(dense)}
    ordered = [*_in_tree_order(fields, "steps"), *_in_tree_order(fields, "final")]
    entries = [
        (f.section, f.path, f.dtype or f.kind, ranks[buffer_of[f]] if f.dtype else 0)
        for f in ordered
    ]
    return RowForm(file_schema_of(tuple(entries)), [buffer_of[f] for f in ordered if f.dtype])


_cached_form = lru_cache(maxsize=256)(_row_form)


def _in_tree_order(fields: Sequence[Field], section: str) -> Iterator[Field]:
    """A schema may list the fields of one dict apart, but a trajectory has them together."""
    own = {field.path: field for field in fields if field.section == section}
    tree = nest({path: None if f.dtype else blank_of(f.kind) for path, f in own.items()})
    return map(own.__getitem__, flatten(tree))


def _run_edges(places: Array) -> tuple[Array, Array]:
    """Where each run of consecutive places starts, and where it stops."""
    if places[-1] - places[0] == len(places) - 1:
        return places[:1], places[-1:] + 1
    lasts = np.flatnonzero(np.diff(places) > 1)
    return places[np.append(0, lasts + 1)], places[np.append(lasts, -1)] + 1


def _select(value: PerPart, places: list[int]) -> list[Any]:
    return list(map(value.__getitem__, places)) if type(value) is list else [value] * len(places)


def _shapes(shape: list[PerPart], places: list[int]) -> list[int]:
    if list not in map(type, shape):
        return shape * len(places)
    return list(chain.from_iterable(zip(*[_select(size, places) for size in shape], strict=True)))


def _metadata(block: Block, places: list[int]) -> list[str]:
    """The JSON of each part. Documents that parts share are converted once."""
    shared, own, indexes = (
        _select(block.header.get(key), places) for key in ("metadata", "own_metadata", "env_index")
    )
    layers = list(zip(shared, own, map(is_not, indexes, repeat(None)), strict=True))
    templates = {layer: _json_template(layer[:2], layer[2]) for layer in set(layers)}
    return list(map(mod, map(templates.__getitem__, layers), indexes))


def _json_template(documents: Iterable[bytes | None], has_index: bool) -> str:
    """The JSON of these documents on top of one another, once `%` has given it the `env_index`."""
    metadata: dict[str, Any] = {}
    for document in filter(None, documents):
        metadata |= unpack_metadata(document)
    if not has_index:
        return compact_json(metadata).replace("%", "%%") + "%.0s"  # which shows nothing of None
    metadata["env_index"] = 0  # a key that was there keeps its place
    items = list(metadata.items())
    text = compact_json(metadata)
    end = list(metadata).index("env_index") + 1
    place = len(text if end == len(items) else compact_json(dict(items[:end]))) - len("0}")
    return text[:place].replace("%", "%%") + "%d" + text[place + 1 :].replace("%", "%%")
