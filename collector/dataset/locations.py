"""What a user means by a path or a URL."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from collector.errors import UsageError
from collector.formats.folder.listing import is_folder
from collector.storage.object_store import STORE_SCHEMES, BucketUrl, is_url, scheme_of

if TYPE_CHECKING:
    from collector.dataset.shard_files import Shard
    from collector.dataset.store import Store

Location: TypeAlias = str | os.PathLike[str]  # as a user gives it
StoredAt: TypeAlias = Path | BucketUrl


def locate(location: object) -> StoredAt:
    if isinstance(location, BucketUrl):
        return location
    if not isinstance(location, str | os.PathLike):
        kind = type(location).__name__
        raise UsageError(f"stored episodes are a path, a Dataset or a list of these, not {kind}")
    if names_bucket(text := os.fspath(location)):
        return BucketUrl.parse(re.sub(":/+", "://", text, count=1))  # a `Path` drops a slash
    if text.startswith(("tcp:/", "ipc:/", "nats:/")):  # not shown: it may hold a secret
        raise UsageError("this needs a folder, and not a URL: collector.subscribe takes those")
    if is_url(text):
        raise UsageError(
            f"{scheme_of(text)}:// cannot be read: give a local path, or s3://BUCKET/PREFIX"
        )
    return Path(os.path.expanduser(text))


def names_bucket(text: str) -> bool:
    return scheme_of(text) in STORE_SCHEMES


def store_at(place: StoredAt) -> "Store":
    """Raises `UsageError` if no sink has written there. The imports are late: they load Arrow."""
    if isinstance(place, Path):
        from collector.dataset.store import open_store

        return open_store(place)
    from collector.dataset.bucket_store import open_bucket

    return open_bucket(place)


def shards_at(path: StoredAt) -> "list[Shard] | None":
    """None if it is not a sharded dataset, its manifest or a shard."""
    if isinstance(path, BucketUrl) or is_folder(path) or path.suffix in (".arrow", ".csv"):
        return None
    from collector.dataset import shards  # only here, as it loads Parquet

    return shards.open_shards(path)[1] if shards.is_dataset(path) else None
