"""The entry point: gathers the commands, and turns errors into one line and an exit status."""

import io
import os
import sys
from typing import Annotated, NoReturn

import typer

import collector
from collector.cli.help import with_whole_help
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
    """Carry reinforcement-learning trajectories from actors to learners and to disk.

    To see it at work, run `collector demo`. To read about a command, add --help after its name.
    """


def build() -> typer.Typer:
    # Imported here, so that `main` can report an unsupported system, such as Windows, in one line.
    import collector.storage.filesystem  # noqa: F401
    from collector.cli.commands import (
        compact,
        dead_letters,
        demo,
        exports,
        frames,
        imports,
        inspect_verify,
        keygen,
        ls_show,
        serve,
        shard,
        status,
        tensorize,
        view,
    )
    from collector.cli.shared_options import refuse_urls

    app = typer.Typer(
        callback=_root, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    service = (serve, status, keygen, dead_letters, demo)
    data = (ls_show, inspect_verify, compact, shard, frames, tensorize, view, imports, exports)
    for module in (*service, *data):
        app.add_typer(module.app)
    refuse_urls(app)
    return app


def _fail(message: object, status: int) -> NoReturn:
    print(f"collector: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = with_whole_help(build())
        sys.exit(command(sys.argv[1:] or ["--help"], "collector", standalone_mode=False) or 0)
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
