"""Blocks that are made by hand, so that they can have every key, and mistakes."""

import msgpack
import numpy as np

from collector.wire.record import BLOCK_VERSION, PADDING, assemble, parse

FIELDS = [
    ["steps", ["obs"], "dense", "int16"],
    ["steps", ["ids"], "dense", "uint8"],
    ["final", ["obs"], "dense", "int16"],
]
HEADER = {
    "writer": bytes(range(16)),
    "actor_id": "sim",
    "count": 3,
    "seq": [4, 5, 9],
    "id": ["a", "b", "c"],
    "created_ns": 1_700_000_000_000_000_000,
    "length": [2, 1, 0],
    "part": [None, 3, None],
    "first_step": [None, 40, None],
    "last": [True, False, True],
    "final": [True, False, True],
    "task_id": {"values": ["reach", None], "indexes": [0, 1, 0]},
    "metadata": msgpack.packb({"env_id": "Reach", "seed": None}),
    "own_metadata": [msgpack.packb({"seed": 7}), None, None],
    "env_index": [0, 1, 2],
    "schema": msgpack.packb(FIELDS),
    "buffers": [[None, 2], [None, [1, 3, 5]], [None, 2]],
}
BUFFERS = [np.arange(6, dtype="<i2"), np.arange(5, dtype="u1"), -np.arange(1, 5, dtype="<i2")]


def block_bytes(arrays=BUFFERS, /, **changes):
    """Three parts of a vector's episodes. A change to `...` takes that key out."""
    header = {key: value for key, value in (HEADER | changes).items() if value is not ...}
    body = [bytes(each) + PADDING[len(bytes(each)) & 7] for each in arrays]
    return assemble(header, body, BLOCK_VERSION)


def vector_block():
    return parse(block_bytes())
