"""Building the arrays: in memory, or in a folder that is reused until input or settings change."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from collector.dataset import shards
from collector.dataset.dataset import Dataset, selection_of
from collector.dataset.locations import StoredAt, store_at
from collector.dataset.read import parts_in
from collector.dataset.store import digest_of, open_store
from collector.dataset.windows import EpisodeWindows
from collector.display import Progress, format_size, quoted
from collector.errors import CollectorError, DamagedData, UsageError
from collector.formats.folder.listing import is_folder, sink_folder
from collector.formats.npy import ArrayWriter, open_array
from collector.stages import received
from collector.stages.source import Source
from collector.stages.tensorize.check import ACCEPT, DATA, FEATURE_MAP, FORMAT, MASK
from collector.stages.tensorize.events import Events
from collector.stages.tensorize.fill import ArrayFiller
from collector.stages.tensorize.from_episodes import StepEvents
from collector.stages.tensorize.from_parquet import ParquetEvents
from collector.stages.tensorize.layout import TensorLayout, TensorSettings, plan
from collector.stages.tensorize.parquet_folders import ParquetInput, find_parquet
from collector.storage.atomic import Replacement, current
from collector.storage.digests import digest_json, fingerprints, named_fingerprints
from collector.storage.object_store import BucketUrl, local_path
from collector.trajectory import Array, Trajectory
from collector.trajectory.large import first_episodes

MAX_WORKERS = 256


@dataclass(frozen=True)
class TensorInput:
    """What is to be read. It is listed once, so that the key covers exactly what is read."""

    path: StoredAt
    files: list[Path]
    content: Callable[[], Iterator[Trajectory]] | ParquetInput
    choice: str | None = None  # says which episodes, unless they are all those in `files`

    def events(self, accept: str | None, workers: int) -> Events:
        if isinstance(self.content, ParquetInput):
            return ParquetEvents(self.content, accept, threads=workers > 1)
        return StepEvents(self.path, self.content, accept)

    def fingerprints(self, known: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(self.content, ParquetInput):  # where parts of one name lie in many folders
            return named_fingerprints(self.content.files, known)
        chosen = {"episodes": {"digest": self.choice}} if self.choice else {}
        return fingerprints(self.files, known) | chosen

    def first(self, count: int | None) -> "TensorInput":
        if count is None:
            return self
        if isinstance(parts := self.content, ParquetInput):
            raise UsageError(f"--max-episodes counts episodes, and {self.path} has Parquet tables")
        choice = f"the first {count}" + (f" of {self.choice}" if self.choice else "")
        return replace(self, content=lambda: first_episodes(parts(), count), choice=choice)


def find_input(path: StoredAt) -> TensorInput:
    if isinstance(path, BucketUrl):
        if not (files := store_at(path).listing().episodes):
            raise UsageError(f"{path} is empty: it has no trajectories")
        return TensorInput(path, [], lambda: parts_in(files), digest_of(files))
    if shards.is_dataset(path):
        reader = shards.ShardReader(path)
        return TensorInput(path, list(reader.files), reader._parts)
    is_ours = is_folder(path) or (sink_folder(path) != path and not any(path.glob("*.parquet")))
    if not is_ours and (parquet := find_parquet(path)):
        return TensorInput(path, list(parquet.files.values()), parquet)
    try:
        files = open_store(path).listing().episodes
    except UsageError as error:
        if not path.is_dir():
            raise
        raise UsageError(f"there is no .parquet file, and {error}") from None
    if not files:
        raise UsageError(f"{path} is empty: it has no .parquet file and no trajectories")
    paths = [Path(str(file)) for file in files]
    return TensorInput(path, paths, lambda: parts_in(files))


def _input_of(source: Source | Dataset, out: Path | None) -> TensorInput:
    if isinstance(source, Dataset):
        episodes = selection_of(source)
        windows = cache(partial(EpisodeWindows, episodes))  # not if the tensors are reused
        return TensorInput(Path(episodes.name), [], lambda: iter(windows()), episodes.fingerprint())
    if not source.waits:
        return find_input(source.place).first(source.max_episodes)
    if out is None:
        raise UsageError(f"what comes from {source} needs a folder to stay in: give `out`")
    return find_input(received.gather(source, out / received.FOLDER))


@dataclass(frozen=True)
class BuiltTensors:
    layout: TensorLayout
    report: Mapping[str, Any]
    data: Array
    mask: Array
    accept: Array
    reused: bool = False


def layout_of(folder: str | os.PathLike[str]) -> TensorLayout:
    return TensorLayout.from_json(FORMAT.read(local_path(folder, "like"))["layout"])


def build(
    source: Source | Dataset,
    out: Path | None,
    settings: TensorSettings,
    workers: int | None = None,
    progress: Progress = lambda done, total: None,
) -> BuiltTensors:
    workers = min(os.cpu_count() or 1, 4) if workers is None else workers
    if workers not in range(1, MAX_WORKERS + 1):
        raise UsageError(f"--workers must be from 1 to {MAX_WORKERS}, not {quoted(workers)}")
    tensor_input = _input_of(source, out)
    if out is None:
        return _in_memory(tensor_input, settings, workers, progress)
    # Looking first, without the lock, lets a finished cache be read-only.
    description, inputs = _reusable(tensor_input, out, settings, {})
    # But the files of a replacement that a kill left half done may move at any time.
    if description is not None and current(out) == out:
        with suppress(DamagedData):  # a file is missing while another build replaces it
            arrays = _map_arrays(out)
            if FORMAT.read(out) == description:  # else they may be those of that other build
                return _built(description, arrays, reused=True)
    with FORMAT.locked(out) as replacement:  # another rank may have built it while we waited
        description, inputs = _reusable(tensor_input, out, settings, inputs)
        reused = description is not None
        if description is None:
            description = _write(tensor_input, inputs, replacement, settings, workers, progress)
        return _built(description, _map_arrays(out), reused=reused)


def _key(inputs: Mapping[str, Any], settings: TensorSettings) -> str:
    content = {name: entry["digest"] for name, entry in inputs.items()}
    return digest_json([FORMAT.version, content, settings.to_json()])


def _reusable(
    tensor_input: TensorInput, out: Path, settings: TensorSettings, known: Mapping[str, Any]
) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The description if `out` holds this very build, and the input's fingerprints."""
    description = FORMAT.intact(out)
    inputs = tensor_input.fingerprints(known or (description or {}).get("inputs", {}))
    same = description is not None and description["key"] == _key(inputs, settings)
    return description if same else None, inputs


def _map_arrays(out: Path) -> list[Array]:
    return [open_array(out / name, "c") for name in (DATA, MASK, ACCEPT)]


def _built(description: Mapping[str, Any], arrays: list[Array], *, reused: bool) -> BuiltTensors:
    layout = TensorLayout.from_json(description["layout"])
    data, mask, accept = arrays
    return BuiltTensors(
        layout, description["report"], data.view(layout.dtype), mask, accept, reused
    )


class _MemoryTarget(dict[str, Array]):
    def zeros(self, name: str, first: int, events: int) -> Array:
        return self[name][first : first + events]

    def store(self, name: str, first: int, rows: Array) -> None:
        """They were filled in place."""


class _FileTarget(dict[str, ArrayWriter]):
    def zeros(self, name: str, first: int, events: int) -> Array:
        return np.zeros((events, *self[name].row_shape), self[name].dtype)

    def store(self, name: str, first: int, rows: Array) -> None:
        self[name].write(first, rows)


def _prepare(
    tensor_input: TensorInput, settings: TensorSettings, workers: int
) -> tuple[TensorLayout, ArrayFiller]:
    events = tensor_input.events(settings.accept, workers)
    planned = plan(events, settings, tensor_input.path)
    return planned.layout, ArrayFiller(events, planned)


def _in_memory(
    tensor_input: TensorInput, settings: TensorSettings, workers: int, progress: Progress
) -> BuiltTensors:
    layout, filler = _prepare(tensor_input, settings, workers)
    arrays = _MemoryTarget(
        {n: np.zeros((filler.count, *s), d) for n, (d, s) in filler.arrays.items()}
    )
    report = filler.run(arrays, workers, progress)
    return BuiltTensors(layout, report, arrays[DATA], arrays[MASK], arrays[ACCEPT])


def _write(
    tensor_input: TensorInput,
    inputs: Mapping[str, Any],
    replacement: Replacement,
    settings: TensorSettings,
    workers: int,
    progress: Progress,
) -> dict[str, Any]:
    layout, filler = _prepare(tensor_input, settings, workers)
    out, draft = replacement.out, replacement.draft
    replacement.discard()
    if (needed := filler.count * filler.event_bytes) > (free := shutil.disk_usage(out).free):
        raise CollectorError(
            f"the tensors take {format_size(needed)}, and {out} has {format_size(free)} free: "
            "give a smaller --size or --dtype, or delete the earlier tensors first"
        )
    key = _key(inputs, settings)
    draft.mkdir()
    try:
        with ExitStack() as stack:
            files = _FileTarget()
            for name, (dtype, shape) in filler.arrays.items():
                files[name] = stack.enter_context(closing(ArrayWriter(draft / name, dtype, shape)))
            report = filler.run(files, workers, progress)
            if _key(tensor_input.fingerprints(inputs), settings) != key:
                raise CollectorError(
                    f"{tensor_input.path} changed while it was read: run this again"
                )
            for writer in files.values():
                writer.finish(filler.count)
        (draft / FEATURE_MAP).write_text(json.dumps(layout.feature_map()) + "\n")
        details = {"key": key, "settings": settings.to_json(), "layout": layout.to_json()}
        details |= {"report": report, "inputs": inputs}
        description = FORMAT.describe(draft, [*files, FEATURE_MAP], details)
        replacement.install()
        return description
    finally:
        replacement.discard()
