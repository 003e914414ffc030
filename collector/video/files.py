"""A video as a file: where it may be, and what its outer structure says before any decoding."""

import os
import unicodedata
from pathlib import Path
from typing import BinaryIO

from collector.display import quoted
from collector.errors import CollectorError, UsageError

MISSING = "missing video"
UNREADABLE = "unreadable video"
TRUNCATED = "truncated video"

_PLAYLISTS = (b"#extm3u", b"ffconcat", b"[playlist]", b"<mpd", b"<asx", b"<smil")
_TRANSPORT_PACKET = 188


class BadVideo(CollectorError):
    """A video whose samples are skipped. `reason` is what the audit counts them under."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def locate(folder: Path, name: str) -> Path | None:
    """The regular file that a table means by `name`, if any. `folder` has no links in it."""
    # Tables made on Windows have backslashes, and macOS spells accents its own way.
    spellings = [name, name.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
    for spelling in dict.fromkeys(spellings):
        try:
            path = Path(os.path.realpath(folder / spelling))
        except ValueError:  # no file has such a name
            return None
        if not path.is_relative_to(folder):
            raise UsageError(f"video {quoted(name)} is outside --videos, at {path}")
        if os.path.isfile(path):
            return path
    return None


def check_whole(path: Path) -> None:
    """Refuse a playlist, and raise `BadVideo` for a file that is shorter than it says.

    FFmpeg reads a cut file up to the cut, often with no error.
    """
    with open(path, "rb") as file:
        start = file.read(512)
        text = start.lower().lstrip(b"\xef\xbb\xbf \t\r\n")
        if text.startswith(_PLAYLISTS) or (text.startswith(b"<?xml") and b"<mpd" in text):
            raise UsageError(f"{path} is a playlist, not a video: name the video itself")
        size = os.fstat(file.fileno()).st_size
        declared = _declared_size(file, start, size)
    if declared > size:
        raise BadVideo(TRUNCATED, f"it has {size:,} of at least {declared:,} bytes")


def _declared_size(file: BinaryIO, start: bytes, size: int) -> int:
    if start[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _mp4_size(file, size)
    if start.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska_size(file)
    if start.startswith(b"RIFF") and start[4:8] != b"\xff" * 4:
        return 8 + int.from_bytes(start[4:8], "little")
    if start[::_TRANSPORT_PACKET] == b"GGG":
        return size + -size % _TRANSPORT_PACKET
    return 0


def _mp4_size(file: BinaryIO, size: int) -> int:
    """The end of the last box that holds frames or their index. Cameras append other things."""
    position = end = 0
    while position + 8 <= size:
        file.seek(position)
        header = file.read(16)
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < 8:  # 0 means "to the end of the file"
            break
        position += length
        if header[4:8] in (b"mdat", b"moov", b"moof"):
            end = position
    return end


def _matroska_size(file: BinaryIO) -> int:
    """The end of the second element, the segment, unless it was streamed and has no length."""
    position = 0
    for _ in range(2):
        file.seek(position + 4)
        field = file.read(8).ljust(8, b"\0")
        width = 9 - field[0].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(field[:width]) & unknown
        if width > 8 or length == unknown or length >= 1 << 48:
            return 0
        position += 4 + width + length
    return position
