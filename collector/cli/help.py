"""Lays out `--help`, so that no description is cut short and no example is rewrapped."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

_KEEP_LINES = "\b\n"  # click leaves a paragraph that starts with this as it is


def every_command(command: Any, path: str = "collector") -> Iterator[tuple[str, Any]]:
    """A command and all those under it, each with the words that run it."""
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from every_command(child, f"{path} {name}")


def with_whole_help(app: typer.Typer) -> Any:
    """The command that runs `app`. Its type is click's, which newer releases of typer hide."""
    root = typer.main.get_command(app)
    for _, command in every_command(root):
        paragraphs = inspect.cleandoc(command.help).split("\n\n")
        command.short_help = " ".join(paragraphs[0].split())
        command.help = "\n\n".join(
            _KEEP_LINES + paragraph if "\n " in f"\n{paragraph}" else paragraph
            for paragraph in paragraphs
        )
    return root
