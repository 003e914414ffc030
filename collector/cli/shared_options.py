"""Options that several commands share: how to add them to a command, and those of SOURCE."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from collector.display import printable
from collector.stages.source import EPISODE_TIMEOUT, IDLE_TIMEOUT, Source
from collector.storage.object_store import local_path

_HELP = (
    "Where the episodes come from: one folder of trajectories or shards, an s3:// URL, or the "
    "tcp://, ipc:// or nats:// URL of a live feed."
)


def set_parameters(command: Callable[..., None], parameters: Iterable[inspect.Parameter]) -> None:
    """Make typer, which builds a command from its signature, see `parameters` instead."""
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in keywords}


def takes_options(command: Callable[..., None]) -> Callable[..., None]:
    """Fill a command's first parameter, a dataclass whose fields are options, from the flags."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        options = first.annotation(**{name: given.pop(name) for name in shared})
        command(options, **given)

    set_parameters(run, (*own, *shared.values()))
    return run


def refuse_urls(app: typer.Typer) -> None:
    """Make each `Path` parameter of each command refuse a URL. One that takes a URL is a `str`."""
    for group in app.registered_groups:
        assert group.typer_instance is not None
        refuse_urls(group.typer_instance)
    for command in app.registered_commands:
        assert command.callback is not None
        command.callback = _with_local_paths(command.callback)


def _with_local_paths(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(**{name: _as_local(value, name) for name, value in given.items()})

    return run


def _as_local(value: Any, name: str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_as_local(each, name) for each in value)
    return local_path(value, name.replace("_", "-")) if isinstance(value, Path) else value


def _source_options(
    *,
    follow: Annotated[
        bool,
        typer.Option("--follow", help="Keep waiting for new episodes, until SIGTERM or Ctrl-C."),
    ] = False,
    name: Annotated[
        str,
        typer.Option(
            "--name",
            metavar="NAME",
            help="This reader's name on a NATS feed. A later run with the same name goes on "
            "where this one stopped.",
        ),
    ] = "default",
    feed_worker: Annotated[
        int,
        typer.Option(metavar="N", help="This process's number among --feed-workers, from 0."),
    ] = 0,
    feed_workers: Annotated[
        int,
        typer.Option(metavar="N", help="How many processes share a NATS feed under one --name."),
    ] = 1,
    episode_timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            help="Wait this long for an episode's next part, and then count the episode as "
            "interrupted.",
        ),
    ] = EPISODE_TIMEOUT,
    idle_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help=f"Stop after this long without new data. By default, a live feed without "
            f"--follow stops {IDLE_TIMEOUT:g} s after its last trajectory.",
        ),
    ] = None,
    max_episodes: Annotated[
        int | None, typer.Option(metavar="N", help="Stop after this many new episodes.")
    ] = None,
) -> None:
    """Only this signature is used."""


def _notify(message: str) -> None:
    print(f"collector: {printable(message)}", file=sys.stderr, flush=True)


def takes_source(command: Callable[..., None]) -> Callable[..., None]:
    """Fill a command's first parameter, `source: Source` or `Source | None`, from the flags."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(_source_options).parameters
    argument = typer.Argument(metavar="SOURCE", help=_HELP, show_default=False)
    if first.annotation is Source:
        first = first.replace(annotation=Annotated[str, argument])
    else:
        first = first.replace(annotation=Annotated[str | None, argument], default=None)

    @functools.wraps(command)
    def run(source: str | None, **given: Any) -> None:
        options = {name.removeprefix("feed_"): given.pop(name) for name in shared}
        command(None if source is None else Source(source, notify=_notify, **options), **given)

    set_parameters(run, (first, *own, *shared.values()))
    return run
