"""What a user may set on a dataset."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from collector.display import quoted
from collector.errors import UsageError
from collector.formats.shards import FORMATS
from collector.limits import MAX_INTEGER, MIB
from collector.wire.schema import is_name

_FIXED = ("format", "index_format", "shard_size")  # the manifest states one value for all shards


class ShardOptions(TypedDict, total=False):
    """The `**options` of `shard` and `ShardWriter`. The docstring of `shard` explains them."""

    format: str | None
    index_format: str | None
    shard_size: int | None
    shard_bytes: int | None
    dataset_name: str | None
    backend: str | None
    seed: int | None
    k: int | None
    task_count: int | None


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class ShardSettings:
    """The options in force. One that a run leaves out keeps the dataset's value, or the default."""

    format: str = "parquet"
    index_format: str = "jsonl"
    shard_size: int = 1024
    shard_bytes: int = 256 * MIB  # of arrays, uncompressed
    dataset_name: str | None = None
    backend: str | None = None
    seed: int | None = None
    k: int | None = None
    task_count: int | None = None

    def __post_init__(self) -> None:
        least = {"shard_size": 1, "shard_bytes": 1, "k": 1, "task_count": 0, "seed": -MAX_INTEGER}
        for name, value in asdict(self).items():
            if name in least:
                valid = type(value) is int and value >= least[name]
                wanted = "a whole number" + f" of at least {least[name]}" * (name != "seed")
            elif name.endswith("format"):
                valid, wanted = value in FORMATS, " or ".join(FORMATS)
            else:
                valid, wanted = is_name(value), "a short text"
            if not valid and value is not None:
                what = f"{name.replace('_', ' ')} ({flag_of(name)})"
                raise UsageError(f"the {what} is {wanted}, not {quoted(value)}")

    def given(self, options: Mapping[str, Any]) -> "ShardSettings":
        if unknown := options.keys() - (known := asdict(self)).keys():
            raise UsageError(f"{quoted(min(unknown))} is none of the options {', '.join(known)}")
        plain: dict[str, Any] = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in options.items()
            if value is not None
        }
        return replace(self, **plain)

    def check_extends(self, stored: "ShardSettings", out: Path) -> None:
        for name in _FIXED:
            if (old := getattr(stored, name)) != (new := getattr(self, name)):
                raise UsageError(
                    f"{out} holds a dataset with {flag_of(name)} {old}, not {new}: "
                    "leave the option out to add to it, or replace it with --overwrite"
                )
