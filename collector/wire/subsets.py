"""Records that are made of some of another's parts. No part changes, and each keeps its `seq`."""

from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any

from collector.storage.filesystem import Buffer
from collector.wire.block import Block
from collector.wire.block_header import OF_THE_BLOCK, PerPart
from collector.wire.compression import without_changed_words
from collector.wire.metadata import pack_metadata
from collector.wire.record import PADDING, PackedBuffer, WireRecord, assemble, assemble_block, parse
from collector.wire.schema import plain_schema_keys


def subset(record: WireRecord, runs: Sequence[range]) -> WireRecord:
    """The parts at these places, which rise, and are at least one."""
    block = record.block
    if block is None or sum(map(len, runs)) == block.count:
        return record

    def chosen(value: PerPart) -> PerPart:
        if type(value) is not list:
            return value
        return list(chain.from_iterable([value[run.start : run.stop] for run in runs]))

    header = {k: v if k in OF_THE_BLOCK else chosen(v) for k, v in record.header.items()}
    header["seq"] = list(chain.from_iterable([record.seqs[run.start : run.stop] for run in runs]))
    header["count"] = len(header["seq"])
    buffers = [
        PackedBuffer(
            [block.body[starts[run.start] : starts[run.stop]] for run in runs],
            list(map(chosen, sizes)),
            chosen(stored),
        )
        for (stored, *sizes), starts in zip(header["buffers"], block.starts, strict=True)
    ]
    return parse(assemble_block(header, buffers), is_ours=True)


def as_version_1(record: WireRecord, index: int) -> Buffer:
    """The plain record that a part stands for. It must be a part of an episode.

    Raises `BadMessage` if the part has changed words that are wrong.
    """
    if (block := record.block) is None:
        return record.data
    entries: list[tuple[int, ...]] = []
    body: list[Buffer] = []
    for (shape, stored), (dtype, _) in zip(block.pieces(index), block.schema.buffers, strict=False):
        piece = without_changed_words(stored, prod(shape) * dtype.itemsize)
        entries.append((len(piece), *shape))
        body += (piece, PADDING[len(piece) & 7])
    own = {**plain_schema_keys(block.schema_bytes(index)), "buffers": entries}
    header = block.labels(index) | own | _metadata_of(block, index)
    # Sorted, so that the bytes are the same however the block was cut, and a broker sees a repeat.
    # An unknown key, which is passed on, need not be text.
    return assemble({key: header[key] for key in sorted(header, key=str)}, body)


def _metadata_of(block: Block, index: int) -> dict[str, Any]:
    return {"metadata": pack_metadata(metadata)} if (metadata := block.metadata(index)) else {}


def renumber(record: WireRecord, writer: bytes, seq: int) -> bytes:
    """A record of one part, as another writer's."""
    body = memoryview(record.data)[record.body_start :]
    return assemble(record.header | {"writer": writer, "seq": seq}, [body], record.version)
