"""`collector inspect` and `collector verify` for a spool. They only read, so it may be in use."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from collector.errors import DamagedData
from collector.spool import checkpoint, segment
from collector.spool.dead import DeadLetters
from collector.spool.entry import route_to
from collector.spool.recovery import QUARANTINE
from collector.spool.store import LOCK
from collector.storage.filesystem import LOCAL
from collector.trajectory import path_name


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return False
    return any(path.glob("*.segment")) or (
        (path / checkpoint.NAME).is_file() and (path / LOCK).is_file()
    )


def _scans(path: Path) -> Iterator[tuple[int, segment.Scan]]:
    for name in LOCAL.list(path):
        if (number := segment.number_of(name)) is not None:
            try:
                data = (path / name).read_bytes()
            except FileNotFoundError:  # reclaimed meanwhile
                continue
            yield number, segment.scan(number, data)


def _saved(path: Path) -> checkpoint.Checkpoint:
    try:
        return checkpoint.read_checkpoint(LOCAL, path) or checkpoint.Checkpoint()
    except DamagedData:
        return checkpoint.Checkpoint()


def inspect(path: Path) -> dict[str, Any]:
    """The episodes, steps, actors and fields are those that some sink still waits for."""
    saved = _saved(path)
    totals: Counter[str] = Counter()
    actors: Counter[str] = Counter()
    backlog = dict.fromkeys(saved.lanes, 0)
    fields: dict[str, str] = {}
    serials: set[int] = set()
    for _, scan in _scans(path):
        totals.update(segments=1, bytes=scan.end, damaged_places=len(scan.damage))
        for _, serial, _, route, record in scan.found:
            waiting = [
                name
                for name, lane in saved.lanes.items()
                if saved.is_pending(lane, record.writer, serial)
                and (serial <= saved.through or route in (0, route_to(name)))
            ]
            if serial in serials or not (waiting or serial > saved.through):
                continue
            serials.add(serial)
            for name in waiting:
                backlog[name] += record.count - saved.first_pending_part(
                    saved.lanes[name], record.writer, serial
                )
            totals.update(pending_bytes=len(record.data))
            if not record.has_episodes:
                continue
            actors[record.actor_id] += record.endings
            totals.update(episodes=record.endings, steps=record.steps)
            steps = record.schema.fields[: record.schema.step_fields]
            fields |= {path_name(field.path): field.dtype or field.kind for field in steps}
    keys = ("episodes", "steps", "pending_bytes", "bytes", "segments", "damaged_places")
    return {
        "kind": "spool",
        **{key: totals[key] for key in keys},
        "actors": dict(actors.most_common()),
        "fields": fields,
        "backlog": backlog,
        "writers": len(saved.writers),
        "dead_letters": len(DeadLetters(LOCAL, path).paths()),
        "quarantined": len(list((path / QUARANTINE).glob("*"))),
    }


def verify(path: Path) -> list[str]:
    problems, sizes = [], {}
    try:
        if not checkpoint.read_checkpoint(LOCAL, path):
            problems.append(f"{path / checkpoint.NAME} is missing, so sinks may get repeats")
    except DamagedData as error:
        problems.append(str(error))
    saved = _saved(path)
    for number, scan in _scans(path):
        file, sizes[number] = path / segment.file_name(number), scan.end
        problems += [f"{file}: bytes {start} to {end} are damaged" for start, end, _ in scan.damage]
        if scan.torn and not scan.cut_short:
            problems.append(f"{file}: all from byte {scan.end} is damaged, or torn by a power loss")
    needed = {extent.number for extent in _saved(path).extents}  # else it was reclaimed meanwhile
    problems += [
        f"{path / segment.file_name(extent.number)} is missing or cut short"
        for extent in saved.shortfalls(sizes)
        if extent.number in needed
    ]
    letters = DeadLetters(LOCAL, path)
    for file in letters.paths():
        try:
            letters.read(file)
        except DamagedData as error:
            problems.append(str(error))
        except FileNotFoundError:  # replayed meanwhile
            continue
    return problems
