"""Which Parquet files a path holds, and which of them together make one table.

A table is a file, or a folder of parts as Spark, pandas, Dask, Polars and DuckDB write them. Parts
may lie in Hive partitions: folders such as `level=3`, which give their rows a column.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

from collector.display import quoted
from collector.errors import UsageError

_SUFFIX = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?|br|lz4))?$", re.IGNORECASE)
_PART_NAME = re.compile(
    r"""part[-_.]?\d+([-_.].*)?  # Spark, Dask and pyarrow
      | [0-9a-f]{32}-\d+         # pandas
      | data_\d+                 # DuckDB
      | 0\d{3,}                  # Polars
      | .+-\d{5}-of-\d{5}.*      # Hugging Face
    """,
    re.VERBOSE,
)
_SPLIT = re.compile(r"(.+)-\d{5}-of-\d{5}")  # Hugging Face keeps train and test in one folder
_SUMMARIES = ("_metadata", "_common_metadata")  # of a table whose parts may have any names
_NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL")
_MAGIC = b"PAR1"


@dataclass(frozen=True)
class TablePart:
    path: Path
    partition: dict[str, str | None]  # the columns that its folders name


@dataclass(frozen=True)
class TableFiles:
    path: Path  # the one file, or the folder
    parts: list[TablePart]  # in the order of the rows

    @property
    def name(self) -> str:
        return _SUFFIX.sub("", self.path.name)


@dataclass(frozen=True)
class ParquetInput:
    tables: list[TableFiles]
    is_one_table: bool  # as opposed to a folder of tables, however many it holds

    @property
    def files(self) -> dict[str, Path]:
        """By names that say all that the result takes from their paths."""
        lead = "./" if self.is_one_table else ""
        return {
            f"{lead}{part.path.relative_to(table.path.parent)}": part.path
            for table in self.tables
            for part in table.parts
        }


def find_parquet(source: Path) -> ParquetInput | None:
    if source.is_file():
        return ParquetInput([_table(source)], True) if _is_parquet(source) else None
    if not source.is_dir():
        return None
    if _holds_parts(source):
        # A table needs a name, which "." and ".." lack.
        return ParquetInput(
            [_table(source.resolve() if source.name in ("", "..") else source)], True
        )
    tables = [
        _table(path)
        for path in sorted(source.iterdir())
        if not path.name.startswith(".") and (_SUFFIX.search(path.name) or _holds_parts(path))
    ]
    return ParquetInput(tables, False) if tables else None


def _is_parquet(path: Path) -> bool:
    with open(path, "rb") as file:
        return bool(_SUFFIX.search(path.name)) or file.read(len(_MAGIC)) == _MAGIC


def _holds_parts(folder: Path) -> bool:
    if (
        not (folder.is_dir() and os.access(folder, os.R_OK))
        or next(_parts(folder, {}), None) is None
    ):
        return False
    names = (_SUFFIX.sub("", path.name) for path in _visible(folder) if _SUFFIX.search(path.name))
    return all(map(_PART_NAME.fullmatch, names)) or any((folder / n).exists() for n in _SUMMARIES)


def _table(path: Path) -> TableFiles:
    return TableFiles(path, list(_parts(path, {})) if path.is_dir() else [TablePart(path, {})])


def _parts(folder: Path, partition: dict[str, str | None]) -> Iterator[TablePart]:
    for path in sorted(_visible(folder), key=_by_numbers):
        key, is_partition, value = path.name.partition("=")
        if is_partition and path.is_dir():
            known = None if value in _NO_VALUE else unquote(value)
            yield from _parts(path, partition | {unquote(key): known})
        elif _SUFFIX.search(path.name) and not path.is_dir():
            yield TablePart(path, partition)


def _visible(folder: Path) -> list[Path]:
    """Without `_SUCCESS`, `.crc` files and the like. A partition's column may start with "_"."""
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))
    return [path for path in paths if not path.name.startswith("_") or "=" in path.name]


def _by_numbers(path: Path) -> tuple[list[str | int], str]:
    """`part.2` comes before `part.10`."""
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if n % 2 else piece for n, piece in enumerate(pieces)], path.name


def check_complete(table: TableFiles) -> None:
    """Refuse a folder whose files do not hold exactly the rows of one table."""
    if (table.path / "_delta_log").is_dir():
        raise UsageError(
            f"{table.path} is a Delta table, whose files may hold deleted rows: "
            "write it out as plain Parquet"
        )
    if (table.path / "_temporary").is_dir() and not (table.path / "_SUCCESS").exists():
        raise UsageError(
            f"{table.path} has a _temporary folder and no _SUCCESS: "
            "the job that writes it is still running, or has failed"
        )
    if not table.parts:
        raise UsageError(f"{table.path} is a folder with no Parquet file")
    splits = {match[1] for part in table.parts if (match := _SPLIT.match(part.path.name))}
    if len(splits) > 1:
        raise UsageError(
            f"{table.path} holds the parts of both {quoted(min(splits))} and "
            f"{quoted(max(splits))}: give each a folder of its own"
        )
    # Parts are numbered. `jet.parquet` and `muon.parquet` in `split=train` are two tables.
    named = [p.path for p in table.parts if p.partition and not re.search(r"\d", p.path.name)]
    for one, other in pairwise(named):
        if one.parent == other.parent:
            raise UsageError(
                f"{one} and {other.name} look like two tables, not parts of one: "
                f"tensorize {one.parent} by itself"
            )
