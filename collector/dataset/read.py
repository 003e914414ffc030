"""`read`, and its relatives for the stages. They stream a folder or shards, with no index."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from collector.dataset.annotations import rows_in
from collector.dataset.batches import BatchCache
from collector.dataset.bucket_store import BucketStore
from collector.dataset.episodes import episodes
from collector.dataset.fetch import Fetcher
from collector.dataset.locations import Location, StoredAt, locate, shards_at, store_at
from collector.dataset.store import ListedFile, UnreadFiles, open_store
from collector.dataset.stream import POLL_SECONDS, FolderStream, annotated_episodes, new_steps
from collector.display import quoted
from collector.errors import UsageError
from collector.formats.annotations import ValueRow
from collector.formats.folder.listing import sink_folder
from collector.storage.object_store import BucketUrl
from collector.trajectory import Trajectory

if TYPE_CHECKING:
    from collector.dataset.dataset import Stored

log = logging.getLogger("collector")


def read(
    path: "Stored",
    *,
    unfinished: bool = False,
    follow: bool = False,
    timeout: float | None = None,
) -> Iterator[Trajectory]:
    """Go through the stored episodes in order, each whole and each once.

    ```python
    for episode in collector.read("runs/a"):
        print(episode.id, len(episode), episode.steps["reward"].sum())
    ```

    It gives the episodes that are stored at the time of the call, in the order in which they became
    complete, with their annotations. A collector may write the folder meanwhile. A file that is
    deleted meanwhile is skipped, with a warning. To query episodes, use `Dataset`.

    Args:
        path: A run's folder, an Arrow or CSV sink's folder, one of its files, `s3://BUCKET/PREFIX`,
            shards, a `Dataset`, or a list of these.
        unfinished: Also give the episodes whose last part is not stored yet. They come at the end,
            with `last` false. This does not work with `follow`, a `Dataset` or a list.
        follow: After the episodes that are there, wait for new ones. `path` must be one folder or
            bucket, which need not exist yet.
        timeout: With `follow`, stop after this many seconds with no new episode. With `None`, it
            never stops.

    Raises:
        UsageError: `path` is none of the above, or the arguments do not go together.
        DamagedData: The iteration has reached bytes that are not what was written.
    """
    if follow:
        return _follow(path, unfinished, timeout)
    if timeout is not None:
        raise UsageError("timeout ends a folder that is followed: give follow=True too")
    if not isinstance(path, str | PathLike):
        from collector.dataset.dataset import Dataset

        if unfinished:
            raise UsageError("unfinished=True needs one folder: a Dataset has finished episodes")
        return iter(Dataset(path))
    if (records := _shard_records(place := locate(path))) is not None:
        return records
    return annotated_episodes(_files_at(place), lambda stream: stream.present(unfinished))


def _follow(location: object, unfinished: bool, timeout: float | None) -> Iterator[Trajectory]:
    if unfinished:
        raise UsageError("follow=True waits for episodes to finish, so it takes no unfinished=True")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise UsageError(f"timeout is None or some seconds, not {quoted(timeout)}")
    if not isinstance(location, str | PathLike):
        raise UsageError(f"follow=True needs one folder, and not a {type(location).__name__}")
    if isinstance(path := locate(location), BucketUrl):
        if not (store := BucketStore(path)).exists():
            log.warning("waiting for %s to appear", path)
        return annotated_episodes(UnreadFiles(store), lambda stream: stream.follow(timeout))
    if path.is_file() or shards_at(path) is not None:
        raise UsageError(f"follow=True needs a sink's folder, and {path} is not one")
    if sink_folder(path).exists():
        open_store(path)
    elif not path.exists():
        log.warning("waiting for %s to appear", path)
    return _once_there(path.absolute(), timeout)


def _once_there(path: Path, timeout: float | None) -> Iterator[Trajectory]:
    """Only the first file shows whether an empty folder is a sink's or a run's."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        with suppress(UsageError):  # it is not there yet, or half made
            if (files := _files_at(path)).listed.episodes:
                break
        if time.monotonic() >= deadline:
            return
        time.sleep(POLL_SECONDS)
    yield from annotated_episodes(files, lambda stream: stream.follow(timeout))


def parts_in(files: list[ListedFile]) -> Iterator[Trajectory]:
    """The episodes in exactly these files, each as `Fetcher.parts`. Raises `FileDeleted`."""
    with closing(Fetcher(BatchCache())) as fetcher:
        for stored in episodes(files, unfinished=False):
            yield from fetcher.parts(stored)


def read_stretches(
    path: Location | BucketUrl, unfinished: bool = False
) -> Iterator[list[Trajectory]]:
    """Like `read`, but an episode is cut at its gaps, so that every step keeps its place.

    A folder's episodes come without their annotations, here and in `read_parts`.
    """
    if (records := _shard_records(path := locate(path))) is not None:
        return ([record] for record in records)
    return FolderStream(_files_at(path), Fetcher.stretches).present(unfinished)


def read_parts(path: Location | BucketUrl) -> Iterator[Trajectory]:
    """Like `read`, but gives each part as it was stored, less the steps that came before."""
    if (shards := shards_at(path := locate(path))) is not None:
        return (part for shard in shards for part in shard.parts())
    return new_steps(_files_at(path))


def read_annotation_rows(path: Location) -> Iterator[ValueRow]:
    """The annotations of a folder or shards, with their dates. Some may have been replaced."""
    if (shards := shards_at(place := locate(path))) is not None:
        return (row for shard in shards for row in shard.annotation_rows())
    files = _files_at(place)
    return (row for each in files.rounds() for row in rows_in(each.annotations, files.miss))


def _files_at(path: StoredAt) -> UnreadFiles:
    return UnreadFiles(store_at(path))


def _shard_records(path: StoredAt) -> Iterator[Trajectory] | None:
    if (shards := shards_at(path)) is None:
        return None
    return (record for shard in shards for record in shard.records())
