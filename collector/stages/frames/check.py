"""What `collector inspect` and `collector verify` do with a frame cache.

Besides the checks, that is the audit in short form, and the contact sheet: a picture of some
samples, with a row for each camera, and each frame's number above it.
"""

import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from collector.display import printable
from collector.stages import received
from collector.stages.frames.cache import FORMAT, FrameCache
from collector.stages.frames.images import resized
from collector.trajectory import Array

recognises = FORMAT.recognises

_SHOWN_VALUES = 12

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


def verify(path: Path) -> list[str]:
    return FORMAT.verify(path) + received.verify(path)


def inspect(path: Path) -> dict[str, Any]:
    description = FORMAT.read(path)
    return {
        "format": description["format"],
        "version": description["version"],
        "bytes": sum(file["bytes"] for file in description["files"].values()),
        **description["audit"],
    }


def for_people(audit: Mapping[str, Any]) -> dict[str, Any]:
    """The audit with one line for each video and label, so that the totals stay in view."""
    shown = dict(audit)
    if "videos" in audit:
        shown["videos"] = {name: _video_line(facts) for name, facts in audit["videos"].items()}
    shown["labels"] = {name: _label_line(counts) for name, counts in audit["labels"].items()}
    for key in ("frame_range", "cell_range"):
        if audit.get(key):
            shown[key] = "{} to {}".format(*audit[key])
    return shown


def _video_line(facts: Mapping[str, Any]) -> str:
    parts = ["kept {kept} of {requested}"]
    if "frames" in facts:
        parts.append("{frames} frames, {width} wide, {height} high, {rate:g} fps, {seconds:g} s")
    if facts.get("rotation"):
        parts.append("turned {rotation:g}°")
    if "problem" in facts:
        parts.append("{problem}")
    return "; ".join(parts).format_map(facts)


def _label_line(counts: Mapping[str, int] | str) -> str:
    """The commonest values, which the audit has first."""
    if isinstance(counts, str):
        return counts
    listed = [f"{printable(value, 40)} ({count})" for value, count in counts.items()]
    if len(listed) > _SHOWN_VALUES:
        listed[_SHOWN_VALUES:] = [f"and {len(listed) - _SHOWN_VALUES} more, which --json lists"]
    return ", ".join(listed)


def contact_sheet(cache_path: Path, png_path: Path) -> None:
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
