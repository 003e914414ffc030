"""The entry point: gathers the commands, and turns errors into one line and an exit status."""

import io
import os
import pkgutil
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

import collector
from collector.cli import commands
from collector.display import printable
from collector.errors import CollectorError, UsageError


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"collector {collector.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Carry reinforcement-learning trajectories from actors to learners and to disk."""


def build() -> typer.Typer:
    app = typer.Typer(
        callback=_root, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    for module in pkgutil.iter_modules(commands.__path__):
        app.add_typer(import_module(f"{commands.__name__}.{module.name}").app)
    return app


def _fail(message: object, status: int) -> NoReturn:
    print(f"collector: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' names, on a terminal that lacks them
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        import_module("collector.storage.filesystem")  # on Windows, this says what to do
        sys.exit(build()(sys.argv[1:] or ["--help"], "collector", standalone_mode=False) or 0)
    except CollectorError as error:
        _fail(error, 2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:  # as in `collector inspect | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error, 1)
    except (KeyboardInterrupt, typer.Abort):
        _fail("interrupted", 130)
    except Exception as error:
        # typer exports no base class of its usage errors; this is their common interface.
        if hasattr(error, "format_message") and hasattr(error, "exit_code"):
            _fail(" ".join(error.format_message().split()), error.exit_code)
        raise
