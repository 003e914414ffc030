"""The `arrow:s3://` sink: a file sink whose parts are settled once their files are in a bucket.

It commits to a *staging folder* in the spool's, exactly as an `arrow:` sink would. That fixes each
object's name and bytes, and which parts it holds, before the first put. A file stays there until
its object is known to exist. So after a kill, or a put with no answer, the same bytes go to the
same name, and a put that lands late changes nothing.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from collector.errors import CollectorError, Unavailable
from collector.formats import bucket
from collector.formats.folder import listing
from collector.host import Host
from collector.limits import GIB, MIB
from collector.sinks.base import Outbox
from collector.sinks.files import ArrowOptions, CommittedRecords, FileSink
from collector.sinks.staging import StagingFolder
from collector.storage.filesystem import read_file
from collector.storage.object_store import TIMEOUT_SECONDS, BucketUrl, MissingObject, ObjectStore
from collector.tasks import raising_first_error
from collector.transport.options import ByteCount

_COMPARED_BYTES = 8 * MIB  # at a time

_log = logging.getLogger(__name__)


class BucketOptions(ArrowOptions):
    """Objects are larger than files, since readers pay a request for each."""

    roll_seconds: float = Field(30.0, gt=0, description="a number above 0")
    # An object is one put, which is held in memory, and which S3 limits to 5 GB.
    roll_bytes: ByteCount = Field(128 * MIB, gt=0, le=GIB)
    timeout: float = Field(TIMEOUT_SECONDS, gt=0, le=86_400, description="seconds, up to 86400")


class BucketSink(FileSink):
    """Writes parts and annotations under a prefix, each once. `formats/bucket.py` has the names.

    One commit is written while the one before it is uploaded, so the staging folder holds at most
    two. The network has a thread of its own, which changes nothing on the disk.
    """

    def __init__(self, url: BucketUrl, spool: Path, options: Mapping[str, str], host: Host) -> None:
        self._staging = StagingFolder(spool, url, host)
        checked = BucketOptions.parse(f"the sink arrow:{url}", options)
        self._store = ObjectStore(url, timeout=checked.timeout)
        super().__init__("arrow", self._staging.path, checked, host)
        self._fs = host.fs
        self._network = host.worker("bucket")

    async def run(self, outbox: Outbox) -> None:
        await self._network.run(self._check_bucket)
        stored = await self._resume(outbox)
        # The parts of files that an earlier run left count as stored, so those files go first.
        await self._disk.run(self._staging.check)
        await self._upload(outbox)
        outbox.report(None)
        with raising_first_error():
            async with asyncio.TaskGroup() as tasks:
                delivery = None
                while not outbox.finished:
                    committed = await self._next_commit(outbox, stored)
                    if delivery:
                        await delivery
                    delivery = tasks.create_task(self._deliver(outbox, committed))
                    if committed.unfinished:  # the rest of it must go back before more is taken
                        await delivery

    async def _deliver(self, outbox: Outbox, committed: CommittedRecords) -> None:
        await self._upload(outbox)
        committed.settle(outbox)

    async def _upload(self, outbox: Outbox) -> None:
        """Move every committed file to the bucket."""
        uploader, annotations, episodes = await self._disk.run(self._staging.files)
        for top, files in ((f"{listing.ANNOTATIONS}/", annotations), ("", episodes)):
            while files and (files := await self._put_files(top + uploader, files)):
                taken, uploader = uploader, await self._disk.run(self._staging.change_uploader)
                outbox.count("uploader_changes")
                _log.warning(
                    "%s/%s has objects from a copy of this spool, so this one now writes to %s",
                    self._store.url,
                    top + taken,
                    uploader,
                )

    async def _put_files(self, folder: str, files: Sequence[Path]) -> list[Path]:
        """Returns those that are left, if the folder turns out to have another writer."""
        sizes = await self._network.run(self._sizes_from, folder, files[0])
        if not sizes.keys() <= {file.name for file in files}:
            return list(files)
        for done, file in enumerate(files):
            if not await self._network.run(self._put, folder, file, sizes.get(file.name)):
                return list(files[done:])
            await self._disk.run(self._staging.note_uploaded, file)
        return []

    def close(self) -> None:
        self._network.close()
        super().close()

    # ---- on the network's thread ----

    def _check_bucket(self) -> None:
        store = self._store
        with suppress(MissingObject):  # first, as a server may replace what a later release put
            bucket.check_version(store)
        if all(store.create(bucket.FORMAT, bucket.FORMAT_BYTES) for _ in range(2)):
            raise CollectorError(
                f"the server of {store.url} ignores conditional puts (If-None-Match), so one "
                "collector could replace another's objects: upgrade it, or use another"
            )

    def _sizes_from(self, folder: str, first: Path) -> dict[str, int]:
        """The objects that have this file's place in the order, or a later one."""
        found = self._store.objects(folder, after=f"{folder}/{first.name.partition('of')[0]}")
        sizes = {each.name.removeprefix(f"{folder}/"): each.size for each in found}
        return {name: size for name, size in sizes.items() if listing.FileName.parse(name)}

    def _put(self, folder: str, file: Path, size_there: int | None) -> bool:
        """False if its name is taken by other bytes."""
        name, data = f"{folder}/{file.name}", read_file(self._fs, file)
        if size_there is None:
            if self._store.create(name, data):
                return True
            raise Unavailable(f"another put of {self._store.url}/{name} came first")
        return size_there == len(data) and all(
            self._store.read(name, at, _COMPARED_BYTES) == data[at : at + _COMPARED_BYTES]
            for at in range(0, len(data), _COMPARED_BYTES)
        )
