"""The `Store` of a prefix that S3 sinks write. `formats/bucket.py` has the rules of its names.

A file's stamp is the time of its put. The commits of all uploaders are merged by that time, so
every reader finds the same order, and it is roughly the order in which the episodes ended.
"""

import errno
import heapq
import logging
import os
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, groupby
from typing import TypeVar

from collector.dataset.object_reader import ObjectReader
from collector.dataset.places import commit_of
from collector.dataset.range_cache import RangeCache
from collector.dataset.store import ListedFile, Listing
from collector.errors import CollectorError, Unavailable, UsageError
from collector.formats import bucket
from collector.formats.folder.listing import ANNOTATIONS, FileName
from collector.storage.object_store import BucketUrl, MissingObject, server_name
from collector.tasks import Backoff

T = TypeVar("T")

log = logging.getLogger("collector")

PATIENCE_SECONDS = 300.0  # with a server that has answered before: a training run may depend on it
OPENING_SECONDS = 2.0  # with one that has not: its address may be wrong
# A commit whose last file has not come is left out for this long, or its episodes would seem to
# lack steps. After that its collector is taken to be lost, and what it did put is read.
UNFINISHED_COMMIT_SECONDS = 600.0

_LISTING_THREADS = 8
_HINTS = 4

_ranges = RangeCache()
_random = random.SystemRandom()  # forked workers differ in it, and the program's seed is left alone


class BucketStore:
    """Making one sends nothing, and its prefix may still be empty."""

    def __init__(self, url: BucketUrl) -> None:
        bucket.check_prefix(url)
        self.location = str(url)
        self.key = f"{url} at {server_name()}"
        self._objects = ObjectReader(url)
        self._token = secrets.token_hex(8)  # so that a new store trusts no bytes of an old one
        self._has_answered = self._has_format = False

    def exists(self) -> bool:
        """Whether a collector has come here. A lifecycle rule may have deleted `_format` since."""
        return self._check_version() or bool(self._uploaders(""))

    def not_found(self) -> UsageError:
        """The error for a prefix that no collector has come to."""
        inner = self._patiently(partial(self._objects.folders, ""))[:_HINTS]
        url = self.location
        if bucket.is_uploader(os.path.basename(url)):
            hint = f"did you mean {os.path.dirname(url)}?"
        elif known := [name for name in inner if self._uploaders(name)]:
            hint = f"did you mean {' or '.join(f'{url}/{name}' for name in known)}?"
        else:
            hint = "only what an arrow: sink wrote is read from a bucket; copy other data to a disk"
        return UsageError(f"no collector has written to {url}: {hint}")

    def _check_version(self) -> bool:
        if not self._has_format:
            with suppress(MissingObject):
                self._patiently(partial(bucket.check_version, self._objects))
                self._has_format = True
        return self._has_format

    def listing(self, known: Listing | None = None) -> Listing:
        self._check_version()
        episodes, annotations = known or ([], [])
        return Listing(self._files("", episodes), self._files(ANNOTATIONS, annotations))

    def _uploaders(self, folder: str) -> list[str]:
        names = self._patiently(partial(self._objects.folders, folder))
        return [name for name in names if bucket.is_uploader(os.path.basename(name))]

    def _files(self, folder: str, known: list[ListedFile]) -> list[ListedFile]:
        before: defaultdict[str, list[ListedFile]] = defaultdict(list)
        for file in known:
            before[file.name.rpartition("/")[0]].append(file)
        uploaders = self._uploaders(folder)
        earlier = [before[uploader] for uploader in uploaders]
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            found = self._patiently(lambda: list(pool.map(self._files_of, uploaders, earlier)))
        if found == earlier and sum(map(len, found)) == len(known):
            return known
        commits = ([list(commit) for _, commit in groupby(own, commit_of)] for own in found)
        return list(chain.from_iterable(heapq.merge(*commits, key=lambda files: files[0].stamp)))

    def _files_of(self, uploader: str, known: list[ListedFile]) -> list[ListedFile]:
        new = {
            name: ListedFile(self, *found)
            for found in self._objects.objects(uploader, after=known[-1].name if known else "")
            if (name := FileName.parse(found.name.removeprefix(f"{uploader}/")))
        }
        names = sorted(new)
        if names and (last := names[-1]).number < last.total and _is_recent(new[last]):
            names = [name for name in names if name.commit != last.commit]
        return known + [new[name] for name in names]

    def read(self, name: str, offset: int, size: int) -> bytes:
        return _ranges.read((self._token, name), partial(self._fetch, name), offset, size)

    def _fetch(self, name: str, offset: int, size: int) -> bytes:
        # Whoever decodes takes a `ValueError`, or an `OSError` with no number, for damage.
        try:
            return self._patiently(partial(self._objects.read, name, offset, size))
        except MissingObject:
            place = f"{self.location}/{name}"
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), place) from None
        except UsageError as error:  # this process has a copy of the store, and no keys
            raise CollectorError(f"cannot read {self.location}: {error}") from None

    def _patiently(self, request: Callable[[], T]) -> T:
        patience = PATIENCE_SECONDS if self._has_answered else OPENING_SECONDS
        deadline, backoff = time.monotonic() + patience, Backoff(0.1, 5.0, _random)
        while True:
            try:
                answer = request()
            except Unavailable as error:
                if (left := deadline - time.monotonic()) <= 0:
                    raise
                if backoff.failures == 1 and self._has_answered:  # one failure is routine
                    log.warning("%s: trying again for up to %g s", error, patience)
                time.sleep(min(left, backoff.next_pause()))
            else:
                self._has_answered = True
                return answer


def _is_recent(file: ListedFile) -> bool:
    return time.time() - int(file.stamp) / 1000 < UNFINISHED_COMMIT_SECONDS


def open_bucket(url: BucketUrl) -> BucketStore:
    if not (store := BucketStore(url)).exists():
        raise store.not_found()
    return store
