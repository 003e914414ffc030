"""RelayRL's trajectory files, CSV and Arrow IPC, as episodes.

A row is a step. An episode is one actor's rows up to one with `done`; rows after the last such
one are an interrupted episode. Fields keep the names that the file gives them.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from collector.errors import CollectorError, DamagedData, UsageError
from collector.formats.folder.listing import FileName
from collector.limits import MAX_INTEGER
from collector.relayrl.rows import RelayRLStep, read_steps
from collector.stages.importing.episodes import content_id
from collector.trajectory import Trajectory, flatten, nest
from collector.trajectory.parts import concatenate
from collector.trajectory.ragged import as_column

SUFFIXES = (".csv", ".arrow")
_NO_ACTOR = "relayrl"


def find_files(paths: Sequence[Path]) -> list[Path]:
    """The files given, and the trajectory files anywhere under the folders given."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} does not exist")
        found = sorted(_files_under(path), key=_in_order) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"{path} holds no {' or '.join(SUFFIXES)} file")
        files += found
    return files


def _files_under(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        hidden = any(name.startswith(".") for name in path.relative_to(folder).parts)
        is_ours = FileName.parse(path.name) is not None  # as when the output lies within the input
        if path.suffix.lower() in SUFFIXES and path.is_file() and not hidden and not is_ours:
            yield path


def _in_order(path: Path) -> str:
    """`traj_2` comes before `traj_10`."""
    return re.sub(r"(?<=_)[0-9]+", lambda number: number[0].zfill(20), str(path))


def read_files(files: Sequence[Path]) -> Iterator[Trajectory | CollectorError]:
    """The episodes of each file, and an error in place of what follows a bad row."""
    for path in files:
        count = 0
        try:
            for count, episode in enumerate(read_file(path), 1):  # noqa: B007
                yield episode
        except (CollectorError, OSError) as error:
            cause = f"{path}: {error.strerror or error}" if isinstance(error, OSError) else error
            yield DamagedData(f"{cause} (episodes taken from this file: {count})")


def read_file(path: Path) -> Iterator[Trajectory]:
    running: dict[str, list[RelayRLStep]] = {}
    actor, number = _NO_ACTOR, 0
    for step in read_steps(path):
        actor = step.actor or actor  # the row that only marks an episode's end may name none
        running.setdefault(actor, []).append(step)
        if step.fields["done"]:
            yield _episode(path, number, actor, running.pop(actor))
            number += 1
    for actor, steps in running.items():
        yield _episode(path, number, actor, steps)
        number += 1


def _episode(path: Path, number: int, actor: str, steps: list[RelayRLStep]) -> Trajectory:
    def as_part(step: RelayRLStep) -> Trajectory:
        columns = {name: as_column(value) for name, value in flatten(step.fields).items()}
        return Trajectory(id="", actor_id=actor, steps=nest(columns), length=1)

    try:
        episode = concatenate(list(map(as_part, steps)))
    except DamagedData as error:
        cause = str(error).replace("the parts", "the rows")
        raise DamagedData(f"{path}, rows {steps[0].row} to {steps[-1].row}: {cause}") from None
    last = steps[-1].fields
    created_ns = int(last["timestamp"]) * 10**9
    return replace(
        episode,
        id=content_id(f"{path.stem}-{number}", episode),
        metadata={"backend": next((step.backend for step in steps if step.backend), None)},
        interrupted=not last["done"],
        created_ns=created_ns if created_ns <= MAX_INTEGER else 0,
    )
