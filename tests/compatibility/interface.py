"""Lists the public interface. To accept an addition: `python -m tests.compatibility.interface`."""

import inspect
from pathlib import Path

import typer.main

import collector
from collector.app.embedded import EmbeddedCollector
from collector.cli.help import every_command
from collector.cli.main import build
from collector.client.budget import ClientStats
from collector.client.episode import Episode
from collector.client.vector.recorder import Vector
from collector.config import Settings
from collector.feed.asynchronous import AsyncFeed
from collector.feed.feed import Feed
from collector.feed.rollout import Rollout
from collector.feed.stats import FeedStats
from collector.feed.units import Group
from collector.stages.shard.settings import ShardOptions

PINNED = Path(__file__).with_name("interface.txt")
# Users get these, and make none.
_RETURNED = (
    Episode,
    Vector,
    ClientStats,
    Feed,
    AsyncFeed,
    FeedStats,
    Group,
    Rollout,
    EmbeddedCollector,
)
_PROTOCOLS = {"__enter__", "__aenter__", "__iter__", "__aiter__", "__len__", "__getitem__"}


def _signature(function):
    """Without annotations, and with only the defaults that read the same on every Python."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if each.name.startswith("_"):
            continue
        plain = each.default is each.empty or isinstance(each.default, int | float | str | None)
        default = each.default if plain else ...
        parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def _members(name, kind):
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("collector")]
    members = {key: value for base in ours for key, value in vars(base).items()}
    members |= dict.fromkeys(key for base in ours for key in inspect.get_annotations(base))
    for key, value in sorted(members.items()):
        if not key.startswith("_") or key in _PROTOCOLS:
            if isinstance(value, classmethod | staticmethod) or inspect.isfunction(value):
                prefix = "async " if inspect.iscoroutinefunction(value) else ""
                yield f"{prefix}{name}.{key}{_signature(getattr(kind, key))}"
            else:
                yield f"{name}.{key}"


def _names(module):
    for key in sorted(module.__all__):
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"{name} is {', '.join(base.__name__ for base in value.__mro__[1:-2])}"
            continue
        yield name + _signature(value)
        if isinstance(value, type):
            yield from _members(name, value)


def _commands(root):
    for path, command in sorted(every_command(root)):
        if command is not root:
            yield f"$ {path}"
        for each in command.params:
            yield f"$ {path} {' '.join([*each.opts, *each.secondary_opts])}"


def describe():
    for module in (collector, collector.gym, collector.sb3, collector.pettingzoo, collector.torch):
        yield from _names(module)
    for kind in _RETURNED:
        yield from _members(kind.__name__, kind)
    yield from (f"shard option {name}" for name in ShardOptions.__annotations__)
    yield from _commands(typer.main.get_command(build()))
    yield from (f"setting {name}" for name in Settings.model_fields)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in describe()))
