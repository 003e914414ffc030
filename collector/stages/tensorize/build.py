"""Building the arrays: in memory, or in a folder that is reused until input or settings change."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from collector.dataset import shards
from collector.dataset.places import files_of
from collector.dataset.read import episodes_in
from collector.display import format_size, quoted
from collector.errors import CollectorError, UsageError
from collector.formats.folder.listing import is_folder
from collector.formats.npy import ArrayWriter, digest_json, fingerprints, open_array
from collector.stages.received import gather
from collector.stages.source import Source
from collector.stages.tensorize.check import ACCEPT, DATA, FEATURE_MAP, FORMAT, MASK, RECEIVED
from collector.stages.tensorize.events import Events
from collector.stages.tensorize.fill import Pass, Progress
from collector.stages.tensorize.from_episodes import StepEvents
from collector.stages.tensorize.from_parquet import ParquetEvents, parquet_files
from collector.stages.tensorize.layout import TensorLayout, TensorSettings, plan
from collector.storage.atomic import Replacement, current
from collector.trajectory import Array, Trajectory

MAX_WORKERS = 256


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


@dataclass(frozen=True)
class Built:
    layout: TensorLayout
    report: Mapping[str, Any]
    data: Array
    mask: Array
    accept: Array
    reused: bool = False


def layout_of(folder: str | os.PathLike[str]) -> TensorLayout:
    return TensorLayout.from_json(FORMAT.read(Path(folder))["layout"])


def build(
    source: Source,
    out: Path | None,
    settings: TensorSettings,
    workers: int | None = None,
    progress: Progress = lambda done, total: None,
) -> Built:
    workers = min(os.cpu_count() or 1, 4) if workers is None else workers
    if workers not in range(1, MAX_WORKERS + 1):
        raise UsageError(f"--workers must be from 1 to {MAX_WORKERS}, not {quoted(workers)}")
    if out is None:
        if source.waits or source.max_episodes:
            raise UsageError(f"what comes from {source} needs a folder to stay in: give `out`")
        return _in_memory(find_input(Path(source.location)), settings, workers, progress)
    found = find_input(gather(source, out / RECEIVED))
    # Looking first, without the lock, lets a finished cache be read-only.
    description, inputs = _reusable(found, out, settings, {})
    # But the files of a replacement that a kill left half done may move at any time.
    if description is None or current(out) != out:
        with FORMAT.locked(out) as replacement:  # another rank may have built it while we waited
            description, inputs = _reusable(found, out, settings, inputs)
            if description is None:
                description = _write(found, inputs, replacement, settings, workers, progress)
                return _mapped(out, description, False)
    return _mapped(out, description, True)


def _key(inputs: Mapping[str, Any], settings: TensorSettings) -> str:
    content = {name: entry["digest"] for name, entry in inputs.items()}
    return digest_json([FORMAT.version, content, settings.to_json()])


def _reusable(
    found: InputFile, out: Path, settings: TensorSettings, known: Mapping[str, Any]
) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The description if `out` holds this very build, and the input's fingerprints."""
    description = FORMAT.intact(out)
    inputs = fingerprints(found.files, known or (description or {}).get("inputs", {}))
    same = description is not None and description["key"] == _key(inputs, settings)
    return description if same else None, inputs


def _mapped(out: Path, description: Mapping[str, Any], reused: bool) -> Built:
    layout = TensorLayout.from_json(description["layout"])
    data, mask, accept = (open_array(out / name, "c") for name in (DATA, MASK, ACCEPT))
    return Built(layout, description["report"], data.view(layout.dtype), mask, accept, reused)


class _Memory(dict[str, Array]):
    def zeros(self, name: str, first: int, events: int) -> Array:
        return self[name][first : first + events]

    def store(self, name: str, first: int, rows: Array) -> None:
        """They were filled in place."""


class _Files(dict[str, ArrayWriter]):
    def zeros(self, name: str, first: int, events: int) -> Array:
        return np.zeros((events, *self[name].row_shape), self[name].dtype)

    def store(self, name: str, first: int, rows: Array) -> None:
        self[name].write(first, rows)


def _prepare(found: InputFile, settings: TensorSettings, workers: int) -> tuple[TensorLayout, Pass]:
    events = found.events(settings.accept, workers)
    planned = plan(events, settings, found.path)
    return planned.layout, Pass(events, planned)


def _in_memory(
    found: InputFile, settings: TensorSettings, workers: int, progress: Progress
) -> Built:
    layout, work = _prepare(found, settings, workers)
    arrays = _Memory({n: np.zeros((work.count, *s), d) for n, (d, s) in work.arrays.items()})
    report = work.run(arrays, workers, progress)
    return Built(layout, report, arrays[DATA], arrays[MASK], arrays[ACCEPT])


def _write(
    found: InputFile,
    inputs: Mapping[str, Any],
    replacement: Replacement,
    settings: TensorSettings,
    workers: int,
    progress: Progress,
) -> dict[str, Any]:
    layout, work = _prepare(found, settings, workers)
    out, draft = replacement.out, replacement.draft
    replacement.discard()
    if (needed := work.count * work.event_bytes) > (free := shutil.disk_usage(out).free):
        raise CollectorError(
            f"the tensors take {format_size(needed)}, and {out} has {format_size(free)} free: "
            "give a smaller --size or --dtype, or delete the earlier tensors first"
        )
    key = _key(inputs, settings)
    draft.mkdir()
    try:
        with ExitStack() as stack:
            files = _Files()
            for name, (dtype, shape) in work.arrays.items():
                files[name] = stack.enter_context(closing(ArrayWriter(draft / name, dtype, shape)))
            report = work.run(files, workers, progress)
            if _key(fingerprints(found.files, inputs), settings) != key:
                raise CollectorError(f"{found.path} changed while it was read: run this again")
            for writer in files.values():
                writer.finish(work.count)
        (draft / FEATURE_MAP).write_text(json.dumps(layout.feature_map()) + "\n")
        details = {"key": key, "settings": settings.to_json(), "layout": layout.to_json()}
        details |= {"report": report, "inputs": inputs}
        description = FORMAT.seal(draft, [*files, FEATURE_MAP], details)
        replacement.install()
        return description
    finally:
        replacement.discard()
