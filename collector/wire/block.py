"""Where the parts of a block lie in its body. `proto/blocks.md` is the specification.

A block has the buffers of a plain record. Each holds a *piece* for every part, end to end: the very
bytes that a plain record would have for that part. So parts are taken out of a block, singly or as
a smaller block, without looking inside a piece.
"""

from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, repeat
from math import prod
from operator import le, mul
from typing import Any, NamedTuple

import numpy as np

from collector.display import quoted
from collector.errors import BadMessage
from collector.limits import MAX_BLOCK_PIECES, MAX_RAW_BYTES
from collector.trajectory import Array
from collector.trajectory.dtypes import DType
from collector.wire.block_header import (
    DEFAULTS,
    OF_THE_BLOCK,
    PerPart,
    are_counts,
    each,
    shortest,
    total,
)
from collector.wire.metadata import unpack_metadata
from collector.wire.schema import MAX_BUFFER_ENTRY, MAX_EMPTY_SPAN, Schema, pack_schema

_NOT_IN_A_PLAIN_HEADER = OF_THE_BLOCK - {"writer", "actor_id"} | {
    "final",
    "metadata",
    "own_metadata",
    "env_index",
    "full_schema",
}


class BlockBuffer(NamedTuple):
    dtype: DType
    start: int  # in the body
    shape: list[PerPart]  # of a piece, with its time axis
    stored: list[int] | None  # the size of each piece, unless all are plain


_Pieces = tuple[DType, list[tuple[int, ...]], Sequence[int]]  # of a buffer: their shapes and starts


class Block:
    """The parts of a record of version 2, whose header has been checked.

    What is needed only to take it apart is worked out on first use, so passing it on costs none.
    """

    def __init__(self, header: dict[str, Any], schema: Schema, body: memoryview) -> None:
        """Raises `BadMessage` unless the buffers' sizes add up."""
        self.header, self.schema, self.body = header, schema, body
        self.count: int = header["count"]
        self.buffers: list[BlockBuffer] = []
        self.raw_bytes = 0
        self._place_buffers()
        self.is_plain = all(buffer.stored is None for buffer in self.buffers)  # none is compressed

    def values(self, key: str) -> list[Any]:
        """What each part has for a key of the header. The list may be the header's own."""
        value, default = self.header.get(key), DEFAULTS.get(key)
        if key == "seq" and type(value) is int:
            return list(range(value, value + self.count))
        if type(value) is not list:
            return [default if value is None else value] * self.count
        if default is not None and None in value:
            return [default if item is None else item for item in value]
        return value

    def labels(self, index: int) -> dict[str, Any]:
        """The header that a part would have alone, but for its metadata, schema and buffers."""
        shared, own = self._labels
        labels = shared.copy()
        for key, values in own:
            if (value := values[index]) is not None:
                labels[key] = value
        return labels

    def metadata(self, index: int) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for key, values in self._metadata_layers:
            if (value := values[index]) is not None:
                metadata |= {key: value} if key == "env_index" else unpack_metadata(value)
        return metadata

    def schema_bytes(self, index: int) -> bytes:
        """A part without `final` has only the step fields."""
        return self.header["schema"] if self._has_final[index] else self._schema_of_steps

    def pieces(self, index: int) -> list[tuple[tuple[int, ...], memoryview]]:
        """The shape and the stored bytes of each buffer that a part has."""
        return [
            (shapes[index], self.body[starts[index] : starts[index + 1]])
            for _, shapes, starts in self._places_of(index)
        ]

    def copy_arrays(self, index: int) -> list[Array]:
        """The buffers that a part has, from a block that `is_plain`."""
        body = self.body
        return [
            np.ndarray(shapes[index], dtype, body, starts[index]).copy()
            for dtype, shapes, starts in self._places_of(index)
        ]

    def _places_of(self, index: int) -> list[_Pieces]:
        return self._places if self._has_final[index] else self._places[: self.schema.step_buffers]

    @cached_property
    def starts(self) -> list[Sequence[int]]:
        """For each buffer, where each part's piece starts in the body, and where the last ends."""
        return [
            array("q", accumulate(b.stored or each(_raw_size(b), self.count), initial=b.start))
            for b in self.buffers
        ]

    @cached_property
    def _places(self) -> list[_Pieces]:
        return [
            (b.dtype, list(zip(*(each(size, self.count) for size in b.shape), strict=True)), starts)
            for b, starts in zip(self.buffers, self.starts, strict=True)
        ]

    @cached_property
    def _labels(self) -> tuple[dict[str, Any], list[tuple[str, list[Any]]]]:
        labels = {k: v for k, v in self.header.items() if k not in _NOT_IN_A_PLAIN_HEADER}
        labels["seq"] = self.values("seq")
        own = [(key, value) for key, value in labels.items() if type(value) is list]
        return {key: value for key, value in labels.items() if type(value) is not list}, own

    @cached_property
    def _metadata_layers(self) -> list[tuple[str, list[Any]]]:
        keys = ("metadata", "own_metadata", "env_index")
        return [(key, self.values(key)) for key in keys if key in self.header]

    @cached_property
    def _has_final(self) -> list[bool]:
        return self.values("final")

    @cached_property
    def _schema_of_steps(self) -> bytes:
        return pack_schema(self.schema.fields[: self.schema.step_fields])

    # ---- the checks ----

    def _place_buffers(self) -> None:
        entries, wanted, count = self.header["buffers"], self.schema.buffers, self.count
        if len(entries) != len(wanted):
            raise BadMessage(f"{len(entries)} buffers for a schema that needs {len(wanted)}")
        if count * len(entries) > MAX_BLOCK_PIECES:
            raise BadMessage(f"a block has over {MAX_BLOCK_PIECES} pieces", "too_large")
        finals = self.header.get("final", True)
        finals = list(bytes(self._has_final)) if type(finals) is list else int(finals)
        time_axis = {"steps": [self.header["length"]], "final": [finals], "values": []}
        start = 0
        for place, (entry, (dtype, role)) in enumerate(zip(entries, wanted, strict=True)):
            if not self._is_entry(entry, role):
                raise BadMessage(f"invalid buffer {quoted(entry)} in a block of {count} parts")
            buffer = BlockBuffer(dtype, start, time_axis[role] + entry[1:], entry[0])
            is_final_values = role == "values" and place >= self.schema.step_buffers
            if is_final_values and _product([entry[1], finals], count) != shortest(entry[1]):
                raise BadMessage("a block has final values for a part without final")
            start += self._stored_size(buffer) + 7 & ~7
            self.buffers.append(buffer)
        if start != len(self.body):
            raise BadMessage(f"buffers of {start} bytes in a body of {len(self.body)}")

    def _is_entry(self, entry: Any, role: str) -> bool:
        if type(entry) is not list or not 1 <= len(entry) < MAX_BUFFER_ENTRY:
            return False
        if (role == "values" and len(entry) != 2) or type(entry[0]) not in (list, type(None)):
            return False
        return all(
            are_counts(item) and len(item) == self.count
            if type(item) is list
            else type(item) is int and item >= 0
            for item in entry[entry[0] is None :]
        )

    def _stored_size(self, buffer: BlockBuffer) -> int:
        count, (rows, *step_shape) = self.count, buffer.shape
        if list in map(type, step_shape):
            raw = total(_raw_size(buffer), count)
        else:
            raw = total(rows, count) * prod(step_shape) * buffer.dtype.itemsize
        self.raw_bytes += raw
        if self.raw_bytes > MAX_RAW_BYTES or self._has_huge_empty_piece(buffer):
            raise BadMessage(f"a block declares more than {MAX_RAW_BYTES} bytes", "too_large")
        if (stored := buffer.stored) is None:
            return raw
        sizes = each(_raw_size(buffer), count)
        if not all(map(le, stored, sizes)) or stored.count(0) != sizes.count(0):
            raise BadMessage(f"pieces of {quoted(stored)} bytes do not fit their shapes")
        return sum(stored)

    def _has_huge_empty_piece(self, buffer: BlockBuffer) -> bool:
        if prod([max(1, *set(each(size, 1))) for size in buffer.shape]) <= MAX_EMPTY_SPAN:
            return False  # nearly always
        spans = [list(map(max, each(size, self.count), repeat(1))) for size in buffer.shape]
        return bool(max(each(_product(spans, self.count), 1)) > MAX_EMPTY_SPAN)


def _raw_size(buffer: BlockBuffer) -> PerPart:
    count = max([len(size) for size in buffer.shape if type(size) is list], default=1)
    return _product([*buffer.shape, buffer.dtype.itemsize], count)


def _product(factors: list[PerPart], count: int) -> PerPart:
    """In Python's integers, which a hostile shape cannot overflow."""
    shared, own = 1, None
    for factor in factors:
        if type(factor) is list:
            own = factor if own is None else list(map(mul, own, factor))
        else:
            shared *= factor
    return shared if own is None else shortest(list(map(mul, own, repeat(shared, count))))
