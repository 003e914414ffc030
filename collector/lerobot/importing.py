"""A LeRobot dataset of v2.0, v2.1 or v3.0, as episodes.

The rows are the truth: `meta/` only adds tasks, and says where the video is. An episode that cannot
be read whole is not imported, so the same command adds it once its files are mended.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from collector.display import quoted
from collector.errors import CollectorError, DamagedData, InvalidValue, MissingExtra, UsageError
from collector.lerobot.columns import field_of
from collector.lerobot.folder import FileNumbers, LeRobotFolder, open_parquet
from collector.lerobot.names import INFO_PATH, ORIGIN, TASK
from collector.lerobot.parts import small_parts
from collector.limits import MAX_NAME_CHARS
from collector.stages.importing.episodes import Stretches, content_id
from collector.trajectory import Array, LossyImages, Ragged, Trajectory

if TYPE_CHECKING:
    from collector.lerobot.video_import import CameraReader

_NO_ROBOT = "lerobot"
_ROWS_AT_ONCE, _ROWS_OF_IMAGES = 4096, 64


class LeRobotSource:
    """Gives each episode as its parts, or an error in its place. Each warning is given once."""

    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        self._warn = cache(warn)
        self._folder = folder = LeRobotFolder(root, self._warn)
        self._features = folder.info.features
        self._files = folder.data_files()
        if not self._files:
            usual = "chunk-000/file-000" if folder.is_v3 else "episode_000000"
            raise UsageError(
                f"{root} has no episodes: no file is at the data_path of its {INFO_PATH}, "
                f"or has a name like {usual}.parquet, as its codebase_version says it should"
            )
        in_files = set() if folder.is_v3 else {numbers[0] for numbers, _ in self._files}
        self._known = in_files | folder.episodes.keys()
        self.total = len(self._known) or None
        videos = [name for name, feature in self._features.items() if feature.dtype == "video"]
        self._cameras = {name: self._reader(name) for name in videos if self._can_read(name)}

    def _can_read(self, camera: str) -> bool:
        folder = self._folder
        if self._features[camera].is_depth:
            self._warn(f"camera {quoted(camera)} is left out: depth video cannot be imported")
            return False
        wanted = (folder.numbers_of(episode, f"videos/{camera}") for episode in self._known)
        # If `meta/` is lost and the first file is there, the camera is not just absent.
        first = (0, 0) if folder.is_v3 else None
        if not any(numbers and folder.video_file(camera, numbers) for numbers in (first, *wanted)):
            self._warn(f"camera {quoted(camera)} is left out: it has no files")
            return False
        return True

    def _reader(self, camera: str) -> "CameraReader":
        from collector.lerobot.video_import import CameraReader  # only a camera needs PyAV

        return CameraReader(camera, self._folder.info.fps, self._warn)

    def __iter__(self) -> Iterator[Stretches | CollectorError]:
        seen: set[int] = set()
        for numbers, path in self._files:
            try:
                for number, rows in self._episodes_in(numbers, path):
                    if number in seen:
                        yield DamagedData(f"{path} has more rows of episode {number}, out of turn")
                        continue
                    seen.add(number)
                    yield self._parts_or_error(number, rows)
            except DamagedData as error:
                seen.update(n for n in self._known if self._folder.numbers_of(n, "data") == numbers)
                yield error
        if missing := sorted(self._known - seen):
            yield DamagedData(
                f"{self._folder.root} lists {len(missing)} episodes whose rows are in no file: "
                f"{quoted(missing)}"
            )

    def _episodes_in(self, numbers: FileNumbers, path: Path) -> Iterator[tuple[int, pa.Table]]:
        has_images = any(feature.dtype == "image" for feature in self._features.values())
        with open_parquet(path) as file:
            batches = file.iter_batches(_ROWS_OF_IMAGES if has_images else _ROWS_AT_ONCE)
            if self._folder.is_v3:
                runs = (run for batch in batches for run in _by_episode(batch, path))
            else:  # the file's number goes with its videos, whatever its rows say
                runs = ((numbers[0], batch) for batch in batches)
            for number, own in groupby(runs, itemgetter(0)):
                yield number, pa.Table.from_batches([batch for _, batch in own])

    def _parts_or_error(self, number: int, rows: pa.Table) -> Stretches | CollectorError:
        try:
            episode = self._episode(number, rows)
        except MissingExtra:
            raise
        except (CollectorError, OSError) as error:
            return DamagedData(f"episode {number} is not imported: {error}")
        return small_parts(episode)

    def _episode(self, number: int, rows: pa.Table) -> Trajectory:
        info, listed = self._folder.info, self._folder.episodes.get(number)
        if listed and listed.length not in (None, len(rows)):
            self._warn("some episodes do not have the length that meta/ says: their rows are taken")
        steps = self._fields(rows)
        timestamps = _numbers(steps.get("timestamp"), np.arange(len(rows)) / info.fps)
        for camera in self._cameras:
            steps[camera] = self._video(camera, number, timestamps.astype(np.float64))
        tasks = self._tasks(number, steps.get("task_index"), len(rows))
        if len(set(tasks)) > 1 or len(tasks[0]) > MAX_NAME_CHARS:
            steps.setdefault(TASK, Ragged.of_strings("text", [task.encode() for task in tasks]))
        names = {name: each.names for name, each in self._features.items() if each.names}
        episode = Trajectory(
            id="",
            actor_id=_valid(info.robot_type or _NO_ROBOT)[:MAX_NAME_CHARS],
            steps=steps,
            task_id=tasks[0][:MAX_NAME_CHARS] or None,
            metadata={ORIGIN: {"fps": info.fps, "robot_type": info.robot_type, "names": names}},
            length=len(rows),
        )
        # The same motions with another task are another episode.
        with_task = replace(episode, actor_id=f"{episode.actor_id}\0{tasks[0]}")
        return replace(episode, id=content_id(f"episode-{number:06}", with_task))

    def _fields(self, rows: pa.Table) -> dict[str, Any]:
        steps: dict[str, Any] = {}
        for name, feature in self._features.items():
            if feature.dtype != "video" and name not in rows.column_names:
                self._warn(f"feature {quoted(name)} is left out where it has no column")
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            declared = self._features.get(name)
            if name.startswith("__index_level_") or (declared and declared.dtype == "video"):
                continue  # pandas's row numbers, or the path of a video
            try:
                if declared and declared.dtype == "image":
                    from collector.lerobot.pictures import decode_pictures  # it needs Pillow

                    steps[name] = decode_pictures(column)
                    continue
                steps[name] = values = field_of(name, column)
            except InvalidValue:
                self._warn(f"column {quoted(name)} is left out: no field holds {column.type}")
                continue
            except DamagedData as error:
                raise DamagedData(f"{quoted(name)}: {error}") from None
            is_scalar = declared and declared.shape in ([1], 1)  # some are stored as lists of one
            if is_scalar and isinstance(values, np.ndarray) and values.shape[1:] == (1,):
                steps[name] = values[:, 0]
        return steps

    def _video(self, camera: str, number: int, timestamps: Array) -> LossyImages:
        folder, start = self._folder, None
        numbers = folder.numbers_of(number, f"videos/{camera}")
        if numbers is not None:
            column = f"videos/{camera}/from_timestamp"
            start = folder.episodes[number].number(column) if folder.is_v3 else 0
        if numbers is None or start is None:
            raise DamagedData(f"meta/episodes does not say where its {quoted(camera)} is")
        if (path := folder.video_file(camera, numbers)) is None:
            raise DamagedData(f"its video of {quoted(camera)} is missing")
        return self._cameras[camera].read(path, start, timestamps)

    def _tasks(self, number: int, task_indexes: object, length: int) -> list[str]:
        """Each row's task. A row with no known `task_index` gets the episode's first task."""
        listed = getattr(self._folder.episodes.get(number), "tasks", None) or ""
        default = listed if isinstance(listed, str) else listed[0]
        indexes = _numbers(task_indexes, np.full(length, -1)).tolist()
        texts = {index: _valid(self._folder.tasks.get(index, default)) for index in set(indexes)}
        if not default and not texts.keys() <= self._folder.tasks.keys():
            self._warn("some episodes have a task that meta/ does not list: they have no task_id")
        return [texts[index] for index in indexes]


def _by_episode(batch: pa.RecordBatch, path: Path) -> Iterator[tuple[int, pa.RecordBatch]]:
    name = "episode_index"
    has_column = batch.schema.names.count(name) == 1
    numbers = field_of(name, pa.chunked_array([batch[name]])) if has_column else None
    if not isinstance(numbers, np.ndarray) or numbers.dtype.kind not in "iu":
        raise DamagedData(f"{path} has no whole number as the {name} of each row")
    numbers = numbers.reshape(len(batch), -1)[:, 0]
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(batch)]
    for start, stop in pairwise(edges):
        yield numbers.item(start), batch[start:stop]


def _numbers(field: object, default: Array) -> Array:
    """The field, if it has a finite number on each step."""
    if isinstance(field, np.ndarray) and field.ndim == 1 and np.isfinite(field).all():
        return field
    return default


def _valid(text: str) -> str:
    """JSON can spell half of a character, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
