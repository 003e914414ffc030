"""Makes the pictures in this folder from real runs: all of them, or those that are named."""

import io
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from tests.support.guides import COLUMNS, shell_in
from tests.support.processes import free_url

HERE = Path(__file__).parent

# Rich's own template loads a font from the network.
SVG = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{
    font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace;
}}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


@contextmanager
def new_shell() -> Iterator[Any]:
    with (
        TemporaryDirectory() as folder,
        shell_in(folder, FORCE_COLOR="1", TERM="xterm", XDG_CACHE_HOME=f"{folder}/.cache") as shell,
    ):
        yield shell


def draw_terminal(path: Path, printed: dict[str, str]) -> None:
    """`printed` has the output of each command."""
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    screens = [
        Text.assemble((f"$ {command}\n", "bold green"), Text.from_ansi(output.rstrip()))
        for command, output in printed.items()
    ]
    console.print(Text("\n\n").join(screens))
    path.write_text(console.export_svg(title="", theme=MONOKAI, code_format=SVG, unique_id="t"))


def copy_from_guide(page: str, path: Path) -> None:
    """The guide's own script draws it. With a palette, the file is a fraction of the size."""
    with new_shell() as shell:
        list(shell.follow(page))
        Image.open(shell.folder / path.name).convert("RGB").quantize(64).save(path, optimize=True)


def status() -> None:
    learner = free_url()
    sinks = ["arrow:data?name=files", f"{learner}?name=learner", f"{free_url()}?name=evaluator"]
    with new_shell() as shell:
        shell.type("collector serve " + " ".join(f"--sink '{sink}'" for sink in sinks) + " &")
        shell.type(f"python -m docs.pictures.busy_run {learner} &")
        time.sleep(30)  # for the rates to settle, and for the files to have had some commits
        printed, _ = shell.type("collector status")
    draw_terminal(HERE / "status.svg", {"collector status": printed})


def chat() -> None:
    with new_shell() as shell:
        *_, ls, show = shell.follow("language-models.md")
    draw_terminal(HERE / "chat.svg", {ls.typed: ls.printed, show.typed: show.printed})


def frames() -> None:
    copy_from_guide("robot-cameras.md", HERE / "frames.png")


def curve() -> None:
    copy_from_guide("ppo.md", HERE / "curve.png")


if __name__ == "__main__":
    pictures = {make.__name__: make for make in (status, chat, frames, curve)}
    for name in sys.argv[1:] or pictures:
        pictures[name]()
