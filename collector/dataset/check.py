"""`inspect` and `verify` for a sink's folder, or one of its files."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from collector.dataset.episodes import episodes
from collector.dataset.places import files_of
from collector.dataset.survey import Survey
from collector.errors import DamagedData
from collector.formats.folder import listing
from collector.formats.folder.listing import Commit, FileName
from collector.formats.folder.reader import StoredFile, is_data_file
from collector.storage.filesystem import LOCAL
from collector.trajectory import Ragged, flatten, path_name


def recognises(path: Path) -> bool:
    return is_data_file(path) or listing.is_folder(path)


def inspect(path: Path) -> dict[str, Any]:
    paths = files_of(path)
    totals: Counter[str] = Counter()
    actors: defaultdict[str, dict[str, int]] = defaultdict(lambda: {"episodes": 0, "steps": 0})
    for episode in episodes(paths, unfinished=True):
        _, sources, plan = episode
        totals["parts"] += episode.parts
        if not plan.last:
            totals["unfinished"] += 1
            continue
        totals["interrupted"] += plan.interrupted
        for counts in (totals, actors[sources[plan.pieces[-1].source].head.actor_id]):
            counts["episodes"] += 1
            counts["steps"] += plan.length
    sizes = []
    for file in paths:
        with suppress(FileNotFoundError):  # old files may be deleted at any time
            sizes.append(file.stat().st_size)
    return {
        "format": paths[0].suffix[1:] if paths else "empty",
        **{key: totals[key] for key in ("episodes", "steps", "interrupted", "unfinished", "parts")},
        "files": len(sizes),
        "bytes": sum(sizes),
        "actors": dict(sorted(actors.items())),
        **_fields(paths),
    }


def _fields(paths: list[Path]) -> dict[str, Any]:
    """Each field's types, with the shapes that it has in the first part of each file."""
    seen: dict[tuple[str, str, str, int], list[object]] = {}
    left_out: set[str] = set()
    for path in paths:
        try:
            part = next(iter(file := StoredFile(path)), None)
        except FileNotFoundError:
            continue
        left_out.update(file.decoder.left_out)
        if part is not None:
            leaves = {"steps": flatten(part.steps), "final": flatten(part.final)}
            for section, field, type_, rank in file.decoder.file_schema.stored:
                if section not in leaves:
                    continue
                shape = _step_shape(leaves[section].get(field), section, rank)
                known = seen.setdefault((section, path_name(field), type_, rank), shape)
                known[:] = [a if a == b else "?" for a, b in zip(known, shape, strict=True)]
    report: dict[str, dict[str, str]] = {"steps": {}, "final": {}}
    for (section, name, type_, _), shape in seen.items():
        text = f"{type_}[{', '.join(map(str, shape))}]" if shape else type_
        fields = report[section]
        fields[name] = f"{fields[name]} or {text}" if name in fields else text
    return {"fields": report["steps"], "final": report["final"], "left_out": sorted(left_out)}


def _step_shape(leaf: Any, section: str, rank: int) -> list[object]:
    if not rank or leaf is None or isinstance(leaf, Ragged):
        return ["?"] * rank
    return list(leaf.shape[1:] if section == "steps" else leaf.shape)


def verify(path: Path, survey: Survey | None = None) -> list[str]:
    """One line for each piece of damage. `survey` is shown every part that can be read."""
    if is_data_file(path):
        return list(_verify_file(path, survey))
    problems = []
    commit = None
    try:
        commit = listing.read_commit(path)
    except DamagedData as error:
        problems.append(str(error))
    # A writer may be at work. It renames only after the record, so look in the same order.
    waiting = commit.renames if commit else {}
    unrenamed = []
    for temporary, name in waiting.items():
        try:
            data = (path / temporary).read_bytes()
        except FileNotFoundError:
            continue
        problems += _verify_file(path / name, survey, data)
        unrenamed.append(name)
    present = listing.data_names(LOCAL.list(path))
    if present and not (path / listing.RECORD).exists():
        problems.append(f"{path / listing.RECORD} is missing")
    problems += _missing(path, present + listing.data_names(unrenamed), commit)
    for stored in present:
        seen = str(stored) in unrenamed  # it was renamed just now
        problems += _verify_file(path / str(stored), None if seen else survey)
    return problems


def _verify_file(path: Path, survey: Survey | None, data: bytes | None = None) -> Iterator[str]:
    try:
        for part in StoredFile(path, data):
            if survey:
                survey.add(part, path.name)
    except DamagedData as error:
        yield str(error)
    except OSError as error:
        yield f"{path} cannot be read: {error.strerror}"


def _missing(path: Path, present: list[FileName], commit: Commit | None) -> Iterator[str]:
    """Commits are numbered without gaps, and each name says how many files its commit has."""
    newest = commit.number if commit else max((name.commit for name in present), default=0)
    found: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
    for name in present:
        if name.commit <= newest:
            found[name.commit, name.total].add(name.number)
    expected = 1
    for number, total in [*sorted(found), (newest + 1, 0)]:
        if number > expected:
            which = f"commits {expected} to " if number > expected + 1 else "commit "
            yield f"{path} is missing the files of {which}{number - 1}"
        if (count := len(found[number, total])) < total:
            yield f"{path} is missing {total - count} of the {total} files of commit {number}"
        expected = number + 1
