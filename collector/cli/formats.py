"""Finds the module that can inspect and verify a path."""

from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from collector.errors import UsageError

# By name, so that a command loads only those that it has to ask.
_CHECKS = (
    "collector.dataset.check",
    "collector.spool.check",
    "collector.stages.shard.check",
    "collector.stages.frames.check",
    "collector.stages.tensorize.check",
    "collector.stages.importing.log",
)


class Check(Protocol):
    def recognises(self, path: Path) -> bool: ...

    def inspect(self, path: Path) -> dict[str, Any]: ...

    def verify(self, path: Path) -> list[str]:
        """One line for each piece of damage."""


def _find(path: Path) -> Check | None:
    checks = (cast(Check, import_module(name)) for name in _CHECKS)
    return next((check for check in checks if check.recognises(path)), None)


def find_damage(path: Path) -> list[str]:
    return examine(path)[0]


def examine(path: Path) -> tuple[list[str], dict[str, Any]]:
    """The damage and, if these are a sink's files, the report of their `Survey`."""
    check = check_for(path)
    if check is not import_module(_CHECKS[0]):
        return check.verify(path), {}
    from collector.dataset.check import verify
    from collector.dataset.survey import Survey
    from collector.stages import state

    with closing(Survey(whole_folder=path.is_dir())) as survey:
        damage = verify(path, survey)
        if path.is_dir():
            damage += state.verify(
                path
            )  # a stage that receives into a folder keeps its place there
        return damage, survey.report()


def check_for(path: Path) -> Check:
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if check := _find(path):
        return check
    inside = sorted(path.iterdir())[:100] if path.is_dir() else []
    known = [str(child) for child in inside if child.is_dir() and _find(child)]
    hint = f": did you mean {' or '.join(known[:4])}?" if known else ""
    raise UsageError(f"{path} is not a folder or file that collector writes{hint}")
