"""The episodes of a Minari dataset in Arrow or Parquet: a folder for each, with one table.

The table has T + 1 rows, for the observations. The last row of the actions, rewards and flags is
padding. An array is stored flat, as a list in each row.
"""

import json
import re
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from collector.storage.text import decode_text

# Minari writes with pyarrow's `write_dataset`, which gives each thread `_THREAD_ROWS` rows, and
# stores blocks of `_BLOCK_ROWS` in the order in which the threads finish them. No column numbers
# the steps, so the order of two threads' whole blocks is lost.
_BLOCK_ROWS = 1 << 15
_THREAD_ROWS = 1 << 17
_PADDED = ("actions", "rewards", "terminations", "truncations")


class ArrowEpisodes:
    """The `EpisodeFiles` of a dataset whose `suffix` is "arrow" or "parquet"."""

    def __init__(self, folder: Path, suffix: str, warn: Callable[[str], None]) -> None:
        self._folder, self._suffix, self._warn = folder, suffix, warn

    def numbers(self) -> list[int]:
        names = (path.name for path in self._folder.iterdir())
        return [int(name) for name in names if re.fullmatch(r"[0-9]+", name)]

    def read(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        folder = self._folder / str(number)
        table = pa.concat_tables(_in_order(self._blocks(folder / f"part-0.{self._suffix}")))
        table.validate(full=True)  # nothing less catches bad offsets
        if len(table) >= _THREAD_ROWS + _BLOCK_ROWS:
            self._warn(
                f"{self._folder}, episode {number} may have blocks of {_BLOCK_ROWS:,} steps in the "
                f"wrong order, as Minari writes them in any order past {_THREAD_ROWS:,} steps: "
                "record such long episodes in HDF5"
            )
        fields = {
            field.name: _values(field, column[:-1] if field.name in _PADDED else column)
            for field, column in zip(table.schema, table.columns, strict=True)
        }
        return fields, read_json(folder / "metadata.json")

    def _blocks(self, path: Path) -> list[pa.Table]:
        with pa.memory_map(str(path)) as file:
            if self._suffix == "parquet":
                parquet = pq.ParquetFile(file)
                return list(map(parquet.read_row_group, range(parquet.num_row_groups)))
            arrow = pa.ipc.open_file(file)
            return [pa.table(arrow.get_batch(n)) for n in range(arrow.num_record_batches)]

    def close(self) -> None:
        """No file stays open between episodes."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(decode_text(path.read_bytes(), path)))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path.name} is not JSON ({error})") from None


def _in_order(blocks: Sequence[pa.Table]) -> Sequence[pa.Table]:
    """The one block that is not full is the episode's end, wherever it was stored."""
    full = [block for block in blocks if len(block) == _BLOCK_ROWS]
    rest = [block for block in blocks if len(block) != _BLOCK_ROWS]
    return full + rest if len(rest) == 1 else blocks


def _values(field: pa.Field, column: pa.ChunkedArray) -> Any:
    """A dict for a struct, an array [rows, ...] for numbers, and else an array of objects."""
    if pa.types.is_struct(field.type):
        children = zip(field.type, column.flatten(), strict=True)
        return {child.name: _values(child, values) for child, values in children}
    numbers = _numbers(column)
    if numbers is None:
        return np.fromiter(column.to_pylist(), object, len(column))
    if (stated := (field.metadata or {}).get(b"shape")) is not None:
        return numbers.reshape(len(column), *_shape(stated, prod(numbers.shape[1:])))
    return numbers


def _numbers(column: pa.ChunkedArray) -> Any:
    """None unless each row has numbers of one shape."""
    shape = [len(column)]
    while isinstance(column.type, pa.ListType | pa.FixedSizeListType) and not column.null_count:
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(lengths) > 1:
            return None
        shape.append(lengths[0] if lengths else 0)
        column = pc.list_flatten(column)
    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    if not any(test(column.type) for test in numeric):
        return None
    # A missing number becomes NaN. The copy frees the array from the file, and makes it writable.
    return np.require(column.to_numpy(), requirements="W").reshape(shape)


def _shape(stated: bytes, size: int) -> Sequence[int]:
    """An info's shape is text such as "2,3". Before Minari 0.5.2 it was a byte for each axis."""
    if re.fullmatch(rb"[0-9]+(,[0-9]+)*", stated):
        shape = [int(axis) for axis in stated.split(b",")]
        if prod(shape) == size:
            return shape
    return list(stated)
