"""What a user means by a path."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from collector.errors import UsageError
from collector.formats.folder.listing import is_folder

if TYPE_CHECKING:
    from collector.dataset.shards import Shard

Location: TypeAlias = str | os.PathLike[str]


def as_path(location: object) -> Path:
    if not isinstance(location, str | os.PathLike):
        kind = type(location).__name__
        raise UsageError(f"stored episodes are a path, a Dataset or a list of these, not {kind}")
    return Path(os.path.expanduser(location))


def shards_at(path: Path) -> "list[Shard] | None":
    """None if it is not a sharded dataset, its manifest or a shard."""
    if is_folder(path) or path.suffix in (".arrow", ".csv"):
        return None
    from collector.dataset import shards  # only here, as it loads Parquet

    return shards.open_shards(path)[1] if shards.is_dataset(path) else None
