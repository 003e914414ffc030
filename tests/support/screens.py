"""Steps of which little changes, as on a game's screen."""

import numpy as np


def screens(steps, shape=(96, 64, 3), dtype=np.uint8, seed=0):
    """Random bits, which zstd cannot shrink. Each step changes a few bytes, and the very last."""
    random = np.random.default_rng(seed)
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    top = 2 if dtype is bool else 256
    data = random.integers(0, top, (1, size), np.uint8).repeat(steps, 0)
    for t in range(1, steps):
        data[t:, [*random.integers(0, size, 5), -1]] = random.integers(0, top, 6, np.uint8)
    return data.view(dtype).reshape(steps, *shape)


def noise(steps, shape=(96, 64, 3), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (steps, *shape), np.uint8)


def forms(record, place=0):
    """How each piece of a part is stored."""
    if record.block is None:
        sizes = [(stored, shape) for stored, *shape in record.header["buffers"]]
        starts = [b""] * len(sizes)
    else:
        sizes = [(len(piece), shape) for shape, piece in record.block.pieces(place)]
        starts = [bytes(piece[:4]) for _, piece in record.block.pieces(place)]
    return [
        "plain"
        if stored == np.prod(shape) * dtype.itemsize
        else {b"RLCW": "changes"}.get(start, "zstd")
        for (stored, shape), start, (dtype, _) in zip(
            sizes, starts, record.schema.buffers, strict=False
        )
    ]
