"""A picture of some of a cache's samples: a row for each camera, and each frame's number."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from collector.stages.frames.cache import FrameCache
from collector.stages.frames.images import resized
from collector.trajectory import Array

_SAMPLES = 8
_SLOTS = 32
_TILE_RANGE = (96, 336)  # of a frame's longer side, in pixels
_GAP = 6
_CAPTION = 14
_PAPER, _INK, _CROSS = 40, 235, (200, 60, 60)
# Three pixels by five, so that no font and no imaging library is needed. An octal digit is a row.
_GLYPHS = {
    "0": "75557", "1": "26227", "2": "71747", "3": "71717", "4": "55711",
    "5": "74717", "6": "74757", "7": "71122", "8": "75757", "9": "75717",
    "-": "00700", ".": "00002", "#": "57575", "s": "34216", " ": "00000",
}  # fmt: skip


def draw_contact_sheet(cache_path: Path, png_path: Path) -> None:
    """Draw samples spread evenly from the first to the last. A masked slot is crossed out."""
    cache = FrameCache(cache_path)
    chosen = np.unique(np.linspace(0, len(cache) - 1, _SAMPLES).round().astype(int))
    rows = [row for index in chosen.tolist() for row in _draw_sample(cache, index)]
    Path(png_path).write_bytes(_png(np.concatenate(rows)))


def _draw_sample(cache: FrameCache, index: int) -> Iterator[Array]:
    sample, origin = cache[index], cache.origin(index)
    moment = f"{origin['time']:.3f} s" if "time" in origin else origin["step"]
    numbers = np.atleast_2d(sample["frame_index"])
    frames = sample["rgb"].reshape(*numbers.shape, *sample["rgb"].shape[-3:])
    for camera in range(len(numbers)):
        caption = "" if camera else f"#{index}  {moment}"
        yield _draw_row(frames[camera, :_SLOTS], numbers[camera, :_SLOTS], caption)


def _draw_row(frames: Array, numbers: Array, caption: str) -> Array:
    longer = max(frames.shape[2:])
    scale = np.clip(longer, *_TILE_RANGE) / longer
    height, width = (max(1, round(side * scale)) for side in frames.shape[2:])
    pitch = max(width, _TILE_RANGE[0]) + _GAP
    top = 2 * _CAPTION + _GAP
    row = np.full((top + height + _GAP, _GAP + len(frames) * pitch, 3), _PAPER, np.uint8)
    if caption:
        _draw_text(row[_GAP:, _GAP:], caption)
    for slot, (frame, number) in enumerate(zip(frames, numbers, strict=True)):
        left = _GAP + slot * pitch
        _draw_text(row[_GAP + _CAPTION :, left:], str(number))
        tile = row[top : top + height, left : left + width]
        tile[:] = resized(frame, (height, width)).transpose(1, 2, 0)
        if number < 0:
            across = np.arange(width)
            tile[across * height // width, across] = _CROSS
            tile[across * height // width, across[::-1]] = _CROSS
    return row


def _draw_text(canvas: Array, text: str) -> None:
    rows = np.array([list(map(int, _GLYPHS[character])) for character in text])
    dots = (rows.T[:, :, None] & [4, 2, 1, 0]).reshape(5, -1).repeat(2, 0).repeat(2, 1) > 0
    dots = dots[:, : canvas.shape[1]]
    canvas[: len(dots), : dots.shape[1]][dots] = _INK


def _png(picture: Array) -> bytes:
    height, width, _ = picture.shape
    lines = np.pad(picture.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with filter 0
    chunks = [
        b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0),  # 8-bit RGB
        b"IDAT" + zlib.compress(lines.tobytes()),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
