"""Finds the module that can inspect and verify a path."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

from collector.dataset.locations import StoredAt
from collector.errors import UsageError
from collector.formats.folder.listing import sink_folder


class Check(Protocol):
    """A module that knows one kind of folder or file."""

    def recognises(self, path: Path) -> bool: ...

    def inspect(self, path: Path) -> dict[str, Any]: ...

    def verify(self, path: Path) -> list[str]:
        """One line for each piece of damage."""


def _checks() -> Iterator[Check]:
    """Each is imported only once those before it have not recognised the path."""
    from collector.dataset import check as sink_files

    yield sink_files
    from collector.spool import check as spool

    yield spool
    from collector.stages.shard import check as shards

    yield shards
    from collector.stages.frames import check as frame_cache

    yield frame_cache
    from collector.stages.tensorize import check as tensors

    yield tensors
    from collector.stages.importing import log as import_log

    yield import_log


def _find(path: Path) -> Check | None:
    return next((check for check in _checks() if check.recognises(path)), None)


def examine(path: StoredAt) -> tuple[list[str], dict[str, Any]]:
    """The damage and, if these are a sink's files, the report of their `Survey`."""
    from collector.dataset import bucket_check
    from collector.dataset import check as sink_files
    from collector.dataset.survey import Survey

    if not isinstance(path, Path):
        with closing(Survey(whole_folder=True)) as survey:
            return bucket_check.verify(path, survey), survey.report()
    check, path = check_for(path)
    if check is not sink_files:
        return check.verify(path), {}
    from collector.stages import state

    with closing(Survey(whole_folder=path.is_dir())) as survey:
        damage = sink_files.verify(path, survey)
        if path.is_dir():  # a stage that receives into a folder keeps its state there
            damage += state.verify(path)
        return damage, survey.report()


def check_for(path: Path) -> tuple[Check, Path]:
    """The module, and the path to give it: for a run's folder, that is its sink's folder."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if check := _find(path):
        return check, path
    if (inner := sink_folder(path)) != path:
        return check_for(inner)
    from collector.dataset.store import did_you_mean

    inside = sorted(path.iterdir())[:100] if path.is_dir() else []
    hint = did_you_mean([child for child in inside if child.is_dir() and _find(sink_folder(child))])
    raise UsageError(f"{path} is not a folder or file that collector writes{hint}")
