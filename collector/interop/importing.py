"""Takes episodes from any reader to a folder or a collector, each of them once.

A destination commits only between episodes, and knows which ids it holds. So an import can stop
anywhere, and the same command goes on from its last commit.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from collector.client.blocking import Client
from collector.errors import CollectorError, DamagedData, FlushTimeout, InvalidValue
from collector.files.folder import committed_files
from collector.files.writer import FILE_BYTES, FolderWriter
from collector.interop.ledger import Ledger, default_path, key_of
from collector.limits import KIB, PART_BYTES
from collector.sources.episodes import scan
from collector.sources.read import read
from collector.text import quoted
from collector.trajectory import Trajectory, flatten, split
from collector.transport.address import Address


class Destination(Protocol):
    def holds(self, episode_id: str) -> bool: ...

    def add(self, episode: Trajectory) -> None: ...

    def commit(self) -> None: ...

    def close(self) -> None: ...


@dataclass
class Imported:
    episodes: int = 0
    steps: int = 0
    interrupted: int = 0  # of those imported
    already_imported: int = 0
    problems: list[str] = field(default_factory=list)


def import_episodes(
    items: Iterable[Trajectory | CollectorError],
    destination: Destination,
    progress: Callable[[int], None] = lambda done: None,
) -> Imported:
    """A reader gives an error in place of what it cannot read, and the rest is still imported."""
    report = Imported()
    for done, item in enumerate(items, 1):
        if isinstance(item, CollectorError):
            report.problems.append(str(item))
        elif destination.holds(item.id):
            report.already_imported += 1
        else:
            _add(item, destination, report)
        progress(done)
    destination.commit()
    return report


def _add(episode: Trajectory, destination: Destination, report: Imported) -> None:
    try:
        destination.add(episode)
    except InvalidValue as error:
        report.problems.append(f"episode {quoted(episode.id)} is not imported: {error}")
        return
    report.episodes += 1
    report.steps += len(episode)
    report.interrupted += episode.interrupted


def read_folder(path: Path) -> Iterator[Trajectory | CollectorError]:
    """One of our own folders. A wrong path raises at once, before a destination is made."""

    def until_damage(episodes: Iterator[Trajectory]) -> Iterator[Trajectory | CollectorError]:
        try:
            yield from episodes
        except DamagedData as error:
            yield DamagedData(f"{error}; nothing from there on is imported")

    return until_damage(read(path))


class ToFolder:
    def __init__(self, path: Path) -> None:
        self._writer = FolderWriter(path)
        self._pending = False
        try:
            heads = (place.head for place in scan(committed_files(path)))
            self._keys = {key_of(head.id) for head in heads if head.last}
        except BaseException:
            self.close()
            raise

    def holds(self, episode_id: str) -> bool:
        return key_of(episode_id) in self._keys

    def add(self, episode: Trajectory) -> None:
        self._writer.add(episode)
        self._keys.add(key_of(episode.id))
        self._pending = True
        if self._writer.pending_bytes >= FILE_BYTES:
            self.commit()

    def commit(self) -> None:
        if self._pending:
            self._writer.commit()
        self._pending = False

    def close(self) -> None:
        self._writer.close()


class ToCollector:
    """With `again`, it also publishes what the ledger says has been published."""

    def __init__(self, url: str, *, ledger: Path | None, again: bool, timeout: float) -> None:
        self._address = Address.parse(url)
        self._again, self._timeout = again, timeout
        self._ledger = Ledger(ledger or default_path(self._address))
        self._client = Client(url, close_timeout=0)
        self._pending: set[bytes] = set()
        self._pending_bytes = self._acknowledged = 0

    def holds(self, episode_id: str) -> bool:
        key = key_of(episode_id)
        return not self._again and (key in self._pending or key in self._ledger.keys)

    def add(self, episode: Trajectory) -> None:
        for part in split(episode):
            # Flushing long before the client's budget fills puts a deadline on every wait.
            if self._pending_bytes >= PART_BYTES:
                self.commit()
            self._client.forward(part)
            leaves = (*flatten(part.steps).values(), *flatten(part.final).values())
            self._pending_bytes += 4 * KIB + sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
        self._pending.add(key_of(episode.id))

    def commit(self) -> None:
        try:
            self._client.flush(timeout=self._timeout)
        except FlushTimeout:
            raise FlushTimeout(
                f"{self._address} has not acknowledged for {self._timeout:g} s, after "
                f"{self._acknowledged} episodes: once it is up, the same command goes on from there"
            ) from None
        self._ledger.add(self._pending)
        self._acknowledged += len(self._pending)
        self._pending, self._pending_bytes = set(), 0

    def close(self) -> None:
        try:
            self._client.close()
        except FlushTimeout:
            pass  # only after an error, which says more
        finally:
            self._ledger.close()
