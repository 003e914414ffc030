"""Tables and paragraphs that fit a terminal, and in which users' text stays text."""

import shutil
import textwrap
from collections.abc import Collection, Iterator, Sequence

from rich.cells import cell_len, chop_cells, set_cell_size

from collector.display import printable

GAP = "  "
_NARROWEST = 40
_SHORTEST_NAME = 8


def screen_width() -> int:
    """`COLUMNS`, or else the terminal's width, or else 80."""
    return max(_NARROWEST, shutil.get_terminal_size().columns)


def fit(name: str, cells: int) -> str:
    """Cut in the middle, since paths and numbered actors differ at their ends."""
    text = printable(name)
    if cell_len(text) <= cells:
        return text
    head = cells // 3
    tail = set_cell_size(text[::-1], cells - head - 1)[::-1]
    return f"{set_cell_size(text, head)}…{tail}"


def width_of(cells: Sequence[str]) -> int:
    return max(cell_len(printable(cell)) for cell in set(cells))


def room_for(columns: Sequence[Sequence[str]], names: Collection[int] = ()) -> int:
    """The least width of a `table` in which only the columns at `names` are cut."""
    widths = (
        min(cells, _SHORTEST_NAME) if place in names else cells
        for place, cells in enumerate(map(width_of, columns))
    )
    return sum(widths) + len(GAP) * (len(columns) - 1)


def table(columns: Sequence[Sequence[str]], names: Collection[int], width: int) -> Iterator[str]:
    """Each column starts with its heading. Those at `names` stand left, and are cut to fit."""
    widths = list(map(width_of, columns))
    for _ in range(room_for(columns) - width if names else 0):
        widest = max(names, key=widths.__getitem__)
        widths[widest] -= widths[widest] > _SHORTEST_NAME
    for row in zip(*columns, strict=True):
        cells = []
        for place, (cell, room) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (room - cell_len(text := fit(cell, room)))
            cells.append(text + padding if place in names else padding + text)
        yield GAP.join(cells).rstrip()


def wrapped(text: str, prefix: str, width: int) -> Iterator[str]:
    """All of a text. Every line starts with `prefix`, so that none can pass for one of ours."""
    room = width - cell_len(prefix)
    for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        shown = printable(line.expandtabs(4))
        pieces = textwrap.wrap(shown, room, break_long_words=False, break_on_hyphens=False)
        for piece in pieces or [""]:
            for chopped in chop_cells(piece, room) if cell_len(piece) > room else [piece]:
                yield (prefix + chopped).rstrip()


def number(value: float) -> str:
    """A whole number as it is, and any other in four digits or as many as its whole part has."""
    if isinstance(value, int):
        return str(value).lower()  # a bool is `true` or `false`
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
