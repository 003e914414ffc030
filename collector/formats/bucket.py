"""A prefix that any number of collectors write: the names under it, and its version.

    _format                                       {"version": 1}
    5c1f0e7a9b3d2c48/0000000012-1of2-9f3a1c2b.arrow    a file, as `folder/listing.py` names them
    _annotations/5c1f0e7a9b3d2c48/0000000003-1of1-00000000.arrow

Each collector has a random *uploader id*, which it keeps for as long as its spool. Its rules:

- It puts its objects one at a time, in the order of their names, and never replaces one. So a
  reader that has listed an uploader's folder up to some name need only list after that name.
- It puts a commit's annotations before its episodes. So whoever lists the episodes first, and then
  the annotations, has every annotation that was stored together with one of those episodes.
- The files of a commit appear one by one. A listing may end before the last of them.

There is no order between uploaders, and their clocks decide nothing.
"""

import json
import re
from contextlib import suppress
from typing import Protocol

from collector.errors import DamagedData, NewerFormat, UsageError
from collector.formats.folder.listing import ANNOTATIONS, FileName
from collector.storage.object_store import BucketUrl

VERSION = 1
FORMAT = "_format"
FORMAT_BYTES = json.dumps({"version": VERSION}).encode()

_MAX_FORMAT_BYTES = 4096


class ReadableObjects(Protocol):
    url: BucketUrl

    def read(self, name: str, offset: int, size: int) -> bytes: ...


def is_uploader(name: str) -> bool:
    return re.fullmatch("[0-9a-f]{16}", name) is not None


def check_prefix(url: BucketUrl) -> None:
    """Sinks and readers refuse the same URLs, so that what is written can be read."""
    names = url.prefix.split("/")
    if ANNOTATIONS in names or FileName.parse(names[-1]):
        raise UsageError(
            f"{url} names one of a sink's files, or its {ANNOTATIONS}: give the sink's own URL"
        )


def check_version(store: ReadableObjects) -> None:
    """Raises `MissingObject` if no collector has come here, `NewerFormat` or `DamagedData`."""
    data, version = store.read(FORMAT, 0, _MAX_FORMAT_BYTES), None
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        version = json.loads(data)["version"]
    if type(version) is not int:
        raise DamagedData(f"{store.url}/{FORMAT} is damaged, or is another program's")
    if version > VERSION:
        raise NewerFormat(store.url, version, VERSION)
