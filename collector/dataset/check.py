"""`inspect` and `verify` for a sink's folder, or one of its files."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from collector.dataset.annotations import LatestValues, rows_in
from collector.dataset.episode_index import count_parts
from collector.dataset.index import FolderIndex, current_tables
from collector.dataset.locations import StoredAt, store_at
from collector.dataset.store import (
    FileDeleted,
    ListedFile,
    Store,
    journal_of,
    refuse_annotations,
)
from collector.dataset.summary import counts_by, lossy_report, summarise
from collector.dataset.survey import Survey
from collector.dataset.taken import scratch_database
from collector.errors import DamagedData
from collector.formats.annotations import ValueRow, read_rows
from collector.formats.folder import listing
from collector.formats.folder.journal import Journal, Merge, intact_journal, read_journal
from collector.formats.folder.listing import Commit, FileName
from collector.formats.folder.reader import StoredFile, is_data_file
from collector.storage.filesystem import LOCAL
from collector.trajectory import Ragged, flatten, path_name
from collector.video.form import image_form

_LISTED_KEYS = 100
_OPENED_FILES = 100  # of each schema


def recognises(path: Path) -> bool:
    return is_data_file(path) or listing.is_folder(path)


def inspect(path: StoredAt) -> dict[str, Any]:
    store = store_at(path)
    while True:  # again if `compact` has replaced files meanwhile
        before = journal_of(store), journal_of(store, listing.ANNOTATIONS)
        report = _report(store)
        if before == (journal_of(store), journal_of(store, listing.ANNOTATIONS)):
            return report | {"left_out": sorted({*report["left_out"], *before[0].left_out})}


def _report(store: Store) -> dict[str, Any]:
    tables = current_tables(store)
    files, annotations = tables.listing
    labels = FolderIndex(tables).labels()
    parts, unfinished = count_parts(tables.parts, tables.episodes)
    sizes = [file.size for file in files + annotations]
    return {
        "format": files[0].name.rpartition(".")[2] if files else "empty",
        "episodes": len(labels),
        "steps": int(labels["length"].to_numpy().sum()),
        "interrupted": int(labels["interrupted"].to_numpy().sum()),
        "unfinished": unfinished,
        "parts": parts,
        "files": len(sizes),
        "bytes": sum(sizes),
        "actors": counts_by(labels, "actor_id"),
        **summarise(labels),
        **_fields(_some_of_each_schema(files)),
        **(_count_annotations(annotations) if annotations else {}),
    }


def _some_of_each_schema(files: list[ListedFile]) -> list[ListedFile]:
    """Evenly spread, so that a day's files need not all be opened."""
    by_digest: defaultdict[str | None, list[ListedFile]] = defaultdict(list)
    for file in files:
        name = FileName.parse(file.name.rpartition("/")[2])
        by_digest[name.digest if name else None].append(file)
    strides = ((alike, math.ceil(len(alike) / _OPENED_FILES)) for alike in by_digest.values())
    return [file for alike, stride in strides for file in alike[::stride]]


def _count_annotations(files: list[ListedFile]) -> dict[str, Any]:
    """How many are stored, and for how many episodes each of the commonest keys has a value."""
    count = 0

    def counted() -> Iterator[ValueRow]:
        nonlocal count
        for _, rows in groupby(rows_in(files), attrgetter("id", "created_ns", "writer", "seq")):
            count += 1
            yield from (row._replace(value="") for row in rows)

    with closing(db := scratch_database()):
        LatestValues(db).add(counted())
        by_key = "SELECT key, count(*) AS n FROM annotations GROUP BY key ORDER BY n DESC, key"
        keys = db.execute(f"{by_key} LIMIT {_LISTED_KEYS}").fetchall()
    return {"annotations": count, "annotated": dict(keys)}


def _fields(files: list[ListedFile]) -> dict[str, Any]:
    """Each field's types, with the shapes that it has in the first part of each file."""
    seen: dict[tuple[str, str, str, int], list[object]] = {}
    left_out: set[str] = set()
    lossy: set[tuple[str, str]] = set()
    for listed in files:
        try:
            with listed.reading():
                part = next(iter(file := listed.open()), None)
        except FileDeleted:
            continue
        left_out.update(file.decoder.left_out)
        if part is not None:
            leaves = {"steps": flatten(part.steps), "final": flatten(part.final)}
            for section, field, type_, rank in file.decoder.file_schema.stored:
                if section not in leaves:
                    continue
                shape = _step_shape(leaves[section].get(field), section, rank)
                if form := image_form(type_):
                    lossy.add((path_name(field), type_ := form.codec))
                    shape = list(form.shape)
                known = seen.setdefault((section, path_name(field), type_, rank), shape)
                known[:] = [a if a == b else "?" for a, b in zip(known, shape, strict=True)]
    report: dict[str, dict[str, str]] = {"steps": {}, "final": {}}
    for (section, name, type_, _), shape in seen.items():
        text = f"{type_}[{', '.join(map(str, shape))}]" if shape else type_
        fields = report[section]
        fields[name] = f"{fields[name]} or {text}" if name in fields else text
    found = {"fields": report["steps"], "final": report["final"], "left_out": sorted(left_out)}
    return found | lossy_report(lossy)


def _step_shape(leaf: Any, section: str, rank: int) -> list[object]:
    if not rank or leaf is None or isinstance(leaf, Ragged):
        return ["?"] * rank
    return list(leaf.shape[1:] if section == "steps" else leaf.shape)


def verify(path: Path, survey: Survey | None = None) -> list[str]:
    """One line for each piece of damage. `survey` is shown every part that can be read."""
    refuse_annotations(path)
    check_parts = partial(_check_parts, survey)
    if is_data_file(path):
        return _damage(check_parts, path, path)
    problems, names = _verify_folder(path, check_parts)
    if survey:
        survey.keep_only(names)
    if (path / listing.ANNOTATIONS).is_dir():
        problems += _verify_folder(path / listing.ANNOTATIONS, _check_annotations)[0]
    return problems


# A check takes a file's final name, and where it is now.
def _check_parts(survey: Survey | None, path: Path, source: Path) -> None:
    file = StoredFile(path) if source == path else StoredFile.in_memory(path, source.read_bytes())
    for part in file:
        if survey:
            survey.add(part, path.name)


def _check_annotations(path: Path, source: Path) -> None:
    for _ in read_rows(path, source):
        pass


def _damage(check: Callable[[Path, Path], None], path: Path, source: Path) -> list[str]:
    try:
        check(path, source)
    except DamagedData as error:
        return [str(error)]
    except OSError as error:
        if source != path and isinstance(error, FileNotFoundError):
            raise
        return [f"{path} cannot be read: {error.strerror}"]
    return []


def _verify_folder(
    path: Path, check: Callable[[Path, Path], None]
) -> tuple[list[str], Collection[str]]:
    """The problems, and the names of the files that the folder has at the end."""
    checked: dict[str, list[str]] = {}
    journal = intact_journal(path)
    while True:  # again if `compact` has changed the folder, but only for the files that are new
        problems, names = _verify_files(path, journal, check, checked)
        if journal == (journal := intact_journal(path)):
            return problems + [line for name in names for line in checked[name]], names


def _verify_files(
    path: Path, journal: Journal, check: Callable[[Path, Path], None], checked: dict[str, list[str]]
) -> tuple[list[str], list[str]]:
    """The problems of the folder itself, and its files. Each file's damage goes in `checked`."""
    problems = []
    commit = None
    try:
        commit = listing.read_commit(path)
    except DamagedData as error:
        problems.append(str(error))
    try:
        read_journal(path)
    except DamagedData as error:
        problems.append(str(error))
    # A writer may be at work. It renames only after the record, so look in the same order.
    waiting = commit.renames if commit else {}
    unrenamed = []
    for temporary, name in waiting.items():
        with suppress(FileNotFoundError):
            if name not in checked:
                checked[name] = _damage(check, path / name, path / temporary)
            elif not (path / temporary).exists():
                continue
            unrenamed.append(name)
    present = listing.data_names(journal.visible(LOCAL.list(path)))
    if present and not (path / listing.RECORD).exists():
        problems.append(f"{path / listing.RECORD} is missing")
    problems += _missing(path, present + listing.data_names(unrenamed), commit, journal.merges)
    for name in map(str, present):
        if name not in checked:
            checked[name] = _damage(check, path / name, path / name)
    return problems, sorted({*unrenamed, *map(str, present)})


def _missing(
    path: Path, present: list[FileName], commit: Commit | None, merges: Sequence[Merge]
) -> Iterator[str]:
    """Commits are numbered without gaps, and each name says how many files its commit has."""
    newest = commit.number if commit else max((name.commit for name in present), default=0)
    merged = {(merge.last, merge.total): merge for merge in merges if merge.last <= newest}
    found: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
    for name in present:
        if name.commit <= newest:
            found[name.commit, name.total].add(name.number)
    expected = 1
    for number, total in [*sorted({*found, *merged}), (newest + 1, 0)]:
        first, _, replaced, _ = merged.get((number, total), (number, number, 0, total))
        if first > expected:
            which = f"commits {expected} to " if first > expected + 1 else "commit "
            yield f"{path} is missing the files of {which}{first - 1}"
        if (count := len(found[number, total])) < (due := total - replaced):
            yield f"{path} is missing {due - count} of the {due} files of commit {number}"
        expected = number + 1
