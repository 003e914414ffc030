"""Text for people: names that cannot disturb a terminal, and sizes in both directions."""

import re
from collections.abc import Callable
from typing import TypeAlias

from collector.errors import UsageError

# Long work calls this with how much is done, and how much there is in all if that is known.
Progress: TypeAlias = Callable[[int, int | None], None]

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)


def printable(text: object, width: int | None = None) -> str:
    """One line, with control and direction-changing characters escaped, cut to `width`."""
    line = str(text)
    if not line.isprintable():
        line = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def quoted(text: object) -> str:
    """A user's name or value as it stands in an error message."""
    return printable(repr(text), 120)


def counted(count: int, noun: str) -> str:
    """`1 step`, or `1,024 steps`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def parse_size(text: str) -> int:
    """Bytes from text such as `4096`, `500MB` or `8GiB`."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise UsageError(f"{quoted(text)} is not a size such as 4096, 500MB or 8GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
