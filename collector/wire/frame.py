"""A frame: one message of the link protocol. `proto/README.md` is the specification.

It has a record's prefix under the magic "RLTF", a msgpack head, and for `data` whole records.
The checksum stops at the end of the head, since each record has its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from collector.display import quoted
from collector.errors import BadMessage
from collector.limits import MAX_BLOCK_PARTS, MAX_RECORD_BYTES, MIB
from collector.storage.envelope import Envelope
from collector.storage.filesystem import Buffer
from collector.wire.block_header import WRITER_BYTES, are_counts
from collector.wire.news import is_commit, is_reader_counts, is_sink_news
from collector.wire.record import PADDING, PREFIX_BYTES, SIZES, is_count, join_bytes
from collector.wire.schema import unpack

VERSION = 1
ENVELOPE = Envelope(b"RLTF")
LINK_BYTES = 16
MAX_ITEMS = 16_384  # records in a data frame; runs and refusals in an ack
MAX_HEAD_BYTES = MIB
MAX_FRAME_BYTES = MAX_RECORD_BYTES + 2 * MIB

FrameHead = dict[str, Any]
_Check = Callable[[Any], bool]


def _bytes(size: int) -> _Check:
    return lambda value: type(value) is bytes and len(value) == size


def _text(value: Any) -> bool:
    return type(value) is str


def _part_counts(value: Any) -> bool:
    return are_counts(value, MAX_BLOCK_PARTS) and 0 not in value


def _rows(*checks: _Check) -> _Check:
    return lambda rows: (
        type(rows) is list
        and all(
            type(row) is list
            and len(row) == len(checks)
            and all(check(item) for check, item in zip(checks, row, strict=True))
            for row in rows
        )
    )


def _optional(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _flag(value: Any) -> bool:
    return type(value) is bool


_link = _bytes(LINK_BYTES)
_KEYS: dict[str, dict[str, _Check]] = {
    "hello": {
        "link": _link,
        "sink": _optional(_text),
        "announces": _optional(_flag),
        "news": _optional(is_sink_news),
    },
    "data": {
        "link": _link,
        "prev": is_count,
        "sizes": are_counts,
        "counts": _optional(_part_counts),
        "next": _optional(is_count),
        "news": _optional(is_sink_news),
    },
    "bye": {"link": _link, "writer": _optional(_bytes(WRITER_BYTES))},
    "ack": {
        "link": _link,
        "settled": _rows(is_count, is_count),
        "refused": _rows(is_count, _text, _text),
        "refused_blocks": _optional(_rows(is_count, is_count, _text, _text)),
        "credit": is_count,
        "slots": is_count,
        "reset": _flag,
        "announces": _optional(_flag),
        "versions": _optional(are_counts),
        "block_bytes": _optional(is_count),
        "commit": _optional(is_commit),
        "reader": _optional(is_reader_counts),
    },
    "refusal": {"code": _text, "reason": _text},
}


def pack_frame(head: FrameHead, records: Sequence[Buffer] = ()) -> bytes:
    packed = msgpack.packb(head)
    checked = SIZES.pack(len(packed), sum(map(len, records))) + packed + PADDING[len(packed) & 7]
    return join_bytes(ENVELOPE.prefix(VERSION, checked), checked, *records)


def parse_frame(frame: Buffer) -> tuple[FrameHead, memoryview]:
    """The checked head, and the body. Raises `BadMessage`."""
    view = memoryview(frame)
    if len(view) < PREFIX_BYTES:
        raise BadMessage(f"a frame of {len(view)} bytes is shorter than its prefix")
    head_size, body_size = SIZES.unpack_from(view, ENVELOPE.size)
    body_start = PREFIX_BYTES + (head_size + 7 & ~7)
    version, is_intact = ENVELOPE.check(view[:body_start])
    if version is None:
        raise BadMessage("a frame does not start with RLTF")
    if version != VERSION:
        reason = f"a frame has protocol version {version}; this end speaks {VERSION}"
        raise BadMessage(reason, "version")
    if head_size > MAX_HEAD_BYTES or max(len(view), body_size) > MAX_FRAME_BYTES:
        raise BadMessage(
            f"a frame is over {MAX_FRAME_BYTES} bytes, or its head over {MAX_HEAD_BYTES}",
            "too_large",
        )
    if not is_intact:
        raise BadMessage("a frame does not match its checksum", "corrupt")
    if body_start + body_size != len(view):
        raise BadMessage(f"a frame of {len(view)} bytes declares {body_start + body_size}")
    head = unpack(view[PREFIX_BYTES : PREFIX_BYTES + head_size], "frame head", MAX_ITEMS)
    kind = head.get("type") if type(head) is dict else None
    if type(kind) is not str or kind not in _KEYS:
        raise BadMessage(f"a frame has the unknown type {quoted(kind)}")
    for key, check in _KEYS[kind].items():
        if not check(head.get(key)):
            raise BadMessage(f"a {kind} frame has an invalid {key}: {quoted(head.get(key))}")
    if body_size != (sum(head["sizes"]) if kind == "data" else 0):
        raise BadMessage(f"a {kind} frame does not account for its body of {body_size} bytes")
    if kind == "data" and len(part_counts(head)) != len(head["sizes"]):
        raise BadMessage("a data frame does not have as many counts as sizes")
    return head, view[body_start:]


def part_counts(data: FrameHead) -> list[int]:
    """How many parts each record of a data frame has."""
    counts: list[int] | None = data.get("counts")
    return [1] * len(data["sizes"]) if counts is None else counts
