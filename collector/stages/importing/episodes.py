"""Takes episodes from any reader to a folder or a collector, each of them once.

A destination commits only between episodes, and knows which steps it holds. So an import can stop
anywhere, and the same command goes on from its last commit. An episode travels as its stretches:
one for each run of steps between gaps, so that the gaps can still be filled where it arrives.
Annotations travel by themselves and keep their dates, so a rerun brings those that are new.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np
import xxhash

from collector.client.blocking import Client
from collector.dataset.annotations import LatestValues, rows_in
from collector.dataset.locations import Location
from collector.dataset.places import scan
from collector.dataset.read import read_annotation_rows, read_stretches
from collector.dataset.store import LocalStore, UnreadFiles
from collector.dataset.taken import Taken, scratch_database
from collector.display import quoted
from collector.errors import CollectorError, DamagedData, FlushTimeout, InvalidValue
from collector.formats.annotations import ValueRow, annotations_of, rows_of
from collector.formats.folder.listing import sink_folder
from collector.formats.folder.writer import FILE_BYTES, FolderWriter
from collector.limits import KIB, PART_BYTES
from collector.stages.importing.log import ImportLog, default_path, key_of, key_of_annotation
from collector.storage.filesystem import FolderInUse
from collector.trajectory import LossyImages, Ragged, Trajectory, flatten, split
from collector.trajectory.annotations import Annotation
from collector.trajectory.coverage import Coverage
from collector.trajectory.parts import cut
from collector.trajectory.ragged import as_column
from collector.transport.address import Address

Stretches: TypeAlias = list[Trajectory]
ImportItem: TypeAlias = Trajectory | Stretches | Annotation | CollectorError

_NAME_CHARS = 200
_OVERHEAD_BYTES = 4 * KIB  # counted for each part and annotation, so that small ones add up too


class Destination(Protocol):
    """Where an import goes. What `add` took is safe only after `commit`."""

    def add(self, episode: Stretches) -> Stretches:
        """Returns what it took, which is nothing if it had all of that."""

    def annotate(self, annotation: Annotation) -> bool:
        """Returns False if it has this annotation already, or later values for its keys."""

    def commit(self) -> None: ...

    def close(self) -> None: ...


@dataclass
class ImportReport:
    """What `collector import` prints."""

    episodes: int = 0
    steps: int = 0
    interrupted: int = 0  # of those imported
    already_imported: int = 0
    annotations: int = 0
    problems: list[str] = field(default_factory=list)


def import_episodes(
    items: Iterable[ImportItem],
    destination: Destination,
    progress: Callable[[int], None] = lambda done: None,
) -> ImportReport:
    """A reader gives an error in place of what it cannot read, and the rest is still imported."""
    report = ImportReport()
    done = 0
    for item in items:
        if isinstance(item, Annotation):
            _annotate(item, destination, report)
            continue
        if isinstance(item, CollectorError):
            report.problems.append(str(item))
        else:
            _add(item if isinstance(item, list) else [item], destination, report)
        progress(done := done + 1)
    destination.commit()
    return report


def _annotate(annotation: Annotation, destination: Destination, report: ImportReport) -> None:
    try:
        report.annotations += destination.annotate(annotation)
    except InvalidValue as error:
        report.problems.append(f"an annotation of {quoted(annotation.id)} is not imported: {error}")


def _add(episode: Stretches, destination: Destination, report: ImportReport) -> None:
    try:
        added = destination.add(episode)
    except InvalidValue as error:
        report.problems.append(f"episode {quoted(episode[0].id)} is not imported: {error}")
        return
    if not added:
        report.already_imported += 1
        return
    report.episodes += 1
    report.steps += sum(map(len, added))
    report.interrupted += Coverage().add(episode).interrupted


def read_folder(path: Location, unfinished: bool = False) -> Iterator[ImportItem]:
    """One of our own folders. A wrong path raises at once, before a destination is made."""
    return _with_annotations(read_stretches(path, unfinished), read_annotation_rows(path))


def _with_annotations(
    episodes: Iterator[Stretches], rows: Iterator[ValueRow]
) -> Iterator[ImportItem]:
    """Each episode is followed by its own. Those that have no episode come at the end."""
    with closing(LatestValues(scratch_database())) as latest:
        try:
            latest.add(rows)
        except DamagedData as error:
            yield DamagedData(f"{error}; no annotation from there on is imported")
        try:
            for episode in episodes:
                episode[-1].annotations = {}  # a shard's record has them, without their dates
                yield episode
                if own := latest.rows_of(episode[0].id):
                    yield from annotations_of(own)
                    latest.forget(episode[0].id)
        except DamagedData as error:
            yield DamagedData(f"{error}; nothing from there on is imported")
        else:
            yield from annotations_of(latest.rows())


class ToFolder:
    """A sink's folder as a destination. It takes only the steps that the folder lacks."""

    def __init__(self, path: Path) -> None:
        path = sink_folder(path)  # files at the top of a run's folder would hide its sink's
        try:
            self._writer = FolderWriter(path)
        except FolderInUse as error:
            raise FolderInUse(
                f"{error}. If that is a collector, send the episodes to it with --to URL in place "
                "of --out. Otherwise wait for it to end, or use another folder"
            ) from None
        self._pending = False
        self._db = scratch_database()
        try:
            self._taken = Taken(self._db)
            self._annotations = LatestValues(self._db)
            for listing in (files := UnreadFiles(LocalStore(path))).rounds():
                for head in (place.head for place in scan(listing.episodes, files.miss)):
                    coverage = self._taken.get(head.id)
                    coverage.add([head])
                    self._taken.put(head.id, coverage)
                self._annotations.add(rows_in(listing.annotations, files.miss))
        except BaseException:
            self.close()
            raise

    def add(self, episode: Stretches) -> Stretches:
        coverage = self._taken.get(episode[0].id)
        new = [cut(episode[piece.source], piece) for piece in coverage.add(episode).pieces]
        for part in chain.from_iterable(map(split, new)):
            self._writer.add(part)
            self._pending = True
        self._taken.put(episode[0].id, coverage)
        self._commit_if_full()
        return new

    def annotate(self, annotation: Annotation) -> bool:
        if not self._annotations.add(rows_of(annotation)):
            return False
        self._writer.annotate(annotation)
        self._pending = True
        self._commit_if_full()
        return True

    def _commit_if_full(self) -> None:
        if self._writer.pending_bytes >= FILE_BYTES:
            self.commit()

    def commit(self) -> None:
        if self._pending:
            self._writer.commit()
        self._pending = False

    def close(self) -> None:
        self._db.close()
        self._writer.close()


class ToCollector:
    """A collector as a destination. It skips what the ledger lists, unless `again` is set."""

    def __init__(self, url: str, *, ledger: Path | None, again: bool, timeout: float) -> None:
        self._address = Address.parse(url)
        self._again, self._timeout = again, timeout
        self._log = ImportLog(ledger or default_path(self._address))
        self._client = Client(url, close_timeout=0)
        self._pending: set[bytes] = set()
        self._pending_bytes = self._pending_episodes = self._acknowledged = 0

    def add(self, episode: Stretches) -> Stretches:
        key, known = key_of(episode[0].id, episode), self._log.keys
        if not self._again and (
            key in self._pending or key in known or key_of(episode[0].id) in known
        ):
            return []
        for part in chain.from_iterable(map(split, episode)):
            self._commit_if_full()
            self._client.forward(part)
            leaves = (*flatten(part.steps).values(), *flatten(part.final).values())
            self._pending_bytes += _OVERHEAD_BYTES + sum(getattr(x, "nbytes", 0) for x in leaves)
        self._pending.add(key)
        self._pending_episodes += 1
        return episode

    def annotate(self, annotation: Annotation) -> bool:
        key = key_of_annotation(annotation)
        if not self._again and key in self._log.keys:
            return False
        self._commit_if_full()
        self._pending_bytes += _OVERHEAD_BYTES + self._client._forward_annotation(annotation)
        self._pending.add(key)
        return True

    def _commit_if_full(self) -> None:
        """Flushing long before the client's budget fills puts a deadline on every wait."""
        if self._pending_bytes >= PART_BYTES:
            self.commit()

    def commit(self) -> None:
        try:
            self._client.flush(timeout=self._timeout)
        except FlushTimeout:
            raise FlushTimeout(
                f"{self._address} has not acknowledged for {self._timeout:g} s, after "
                f"{self._acknowledged} episodes: once it is up, the same command goes on from there"
            ) from None
        self._log.add(self._pending)
        self._acknowledged += self._pending_episodes
        self._pending, self._pending_bytes, self._pending_episodes = set(), 0, 0

    def close(self) -> None:
        try:
            self._client.close()
        except FlushTimeout:
            pass  # only after an error, which says more
        finally:
            self._log.close()


def content_id(name: str, episode: Trajectory) -> str:
    """`name` and a digest of the actor and values: the same wherever the source was moved.

    A name alone would take a rebuilt dataset for one that is already imported. Stored ids are
    compared with this one, so what goes into the digest must never change.
    """
    digest = xxhash.xxh3_64(f"{name}\0{episode.actor_id}\0".encode(errors="replace"))
    final = {path: as_column(value) for path, value in flatten(episode.final).items()}
    for leaves in (flatten(episode.steps), final):
        for path in sorted(leaves, key=repr):
            arrays = [leaf := leaves[path]]
            if isinstance(leaf, Ragged):
                arrays = [leaf.present, leaf.shapes, leaf.values]
            elif isinstance(leaf, LossyImages):
                arrays = [leaf.table, leaf.data]
            digest.update(repr(path).encode())
            for array in arrays:
                if isinstance(array, np.ndarray):
                    digest.update(f"{array.dtype.name}{array.shape}".encode())
                    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"{name[:_NAME_CHARS].encode(errors='replace').decode()}-{digest.hexdigest()}"
