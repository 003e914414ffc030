"""Telling what a path holds, and pinning its files, so that the key covers what is stacked."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from collector.dataset import shards
from collector.dataset.places import files_of
from collector.dataset.read import episodes_in
from collector.errors import UsageError
from collector.formats.folder.listing import is_folder
from collector.stages.tensorize.events import Events
from collector.stages.tensorize.parquet import ParquetEvents, parquet_files
from collector.stages.tensorize.steps import StepEvents
from collector.trajectory import Trajectory


@dataclass(frozen=True)
class InputFile:
    path: Path
    files: list[Path]
    episodes: Callable[[], Iterator[Trajectory]] | None = None  # None for Parquet objects

    def events(self, accept: str | None, workers: int) -> Events:
        if self.episodes is None:
            return ParquetEvents(self.files, accept, threads=workers > 1)
        return StepEvents(self.path, self.episodes, accept)


def find_input(path: Path) -> InputFile:
    if shards.is_dataset(path):
        reader = shards.ShardReader(path)
        return InputFile(path, list(reader.files), reader.iterate_records)
    if path.exists() and not is_folder(path) and (files := parquet_files(path)):
        return InputFile(path, files)
    try:
        files = files_of(path)
    except UsageError as error:
        if not path.is_dir():
            raise
        raise UsageError(f"there is no .parquet file, and {error}") from None
    if not files:
        raise UsageError(f"{path} is empty: it has no .parquet file and no trajectories")
    return InputFile(path, files, lambda: episodes_in(files))
