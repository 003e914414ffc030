"""The files of a LeRobot v3.0 dataset, written an episode at a time and a window at a time."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from collector.lerobot import names
from collector.lerobot.copying import CopyPlan
from collector.lerobot.mapping import FeatureMap, FeaturePlan
from collector.lerobot.statistics import FeatureStatistics
from collector.lerobot.survey import columns_of
from collector.lerobot.tables import NumberedTables, as_lists, write_tasks
from collector.limits import MIB
from collector.storage.atomic import sync_file
from collector.storage.filesystem import LOCAL
from collector.trajectory import Array, FieldPath, Trajectory
from collector.trajectory.parts import some_steps
from collector.video.form import ImageForm

if TYPE_CHECKING:
    from collector.lerobot.video_export import CameraWriter

_PLACES = [FeaturePlan(name, (), dtype, (1,)) for name, dtype in names.PLACE_FEATURES.items()]
_ROWS_BYTES = 16 * MIB  # of the steps that are made into rows at once, as float64
_LISTED_AT_ONCE = 64  # episodes: each has so many columns that a batch of one is mostly overhead
_SAMPLED_IMAGES, _SAMPLED_SIDE = 50, 64  # of each episode, and of each image, for the statistics


class LeRobotWriter:
    """Writes into an empty folder. Until `finish` has written `info.json`, it is no dataset."""

    def __init__(self, folder: Path, mapping: FeatureMap, fps: Fraction) -> None:
        self.episodes = self.steps = 0
        self.tasks: dict[str, int] = {}
        self._folder, self._fps, self._task_field = folder, fps, mapping.task
        self._features = [*mapping.features, *_PLACES]
        self._files: list[Path] = []
        self._random = np.random.default_rng(0)
        self._totals = self._new_statistics()
        self._rows = NumberedTables(names.DATA_PATH, self._new_file)
        self._listing = NumberedTables(names.EPISODES_PATH, self._new_file)
        self._unlisted: list[dict[str, Any]] = []
        self._cameras = {f: self._camera(f) for f in self._features if f.dtype == "video"}
        values = sum(math.prod(f.shape) for f in self._features if f.dtype != "video")
        self._steps_at_once = max(1, _ROWS_BYTES // (8 * values))

    def _camera(self, feature: FeaturePlan) -> "CameraWriter":
        from collector.lerobot.video_export import CameraWriter  # only video needs PyAV

        return CameraWriter(feature, self._fps, self._new_file)

    def _new_file(self, name: str) -> Path:
        self._files.append(path := self._folder / name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _new_statistics(self) -> dict[FeaturePlan, FeatureStatistics]:
        numeric = (feature for feature in self._features if feature.dtype != "string")
        return {feature: FeatureStatistics(feature.shape[-1], self._random) for feature in numeric}

    def add(
        self, windows: Iterable[Trajectory], length: int, copies: Mapping[FieldPath, CopyPlan]
    ) -> list[str]:
        """One episode of `length` steps. Returns its tasks."""
        statistics, tasks, done = self._new_statistics(), dict[str, None](), 0
        sampled = np.unique(np.linspace(0, length - 1, _SAMPLED_IMAGES).round().astype(np.int64))
        for feature, camera in self._cameras.items():
            camera.begin(length, copies.get(feature.paths[0]))
        for window in windows:
            columns = columns_of(window)
            for feature, camera in self._cameras.items():
                camera.add(columns[feature.paths[0]])
            here = sampled[(sampled >= done) & (sampled < done + len(window))] - done
            for feature in statistics:
                if feature.is_camera and len(here):
                    self._count(statistics, feature, _pixels(feature, columns, here))
            for start in range(0, len(window), self._steps_at_once):
                steps = range(start, min(start + self._steps_at_once, len(window)))
                tasks |= self._add_rows(some_steps(window, steps), done + start, statistics)
            done += len(window)
        self._list_episode(length, list(tasks), statistics)
        return list(tasks)

    def _count(
        self,
        statistics: Mapping[FeaturePlan, FeatureStatistics],
        feature: FeaturePlan,
        values: Array,
    ) -> None:
        statistics[feature].add(values)
        self._totals[feature].add(values)

    def _add_rows(
        self, window: Trajectory, first: int, statistics: Mapping[FeaturePlan, FeatureStatistics]
    ) -> dict[str, None]:
        columns, frames = columns_of(window), np.arange(first, first + len(window))
        tasks = list(columns[self._task_field]) if self._task_field else [_task_of(window)]
        indexes = [self.tasks.setdefault(task, len(self.tasks)) for task in tasks]
        place = {
            "timestamp": frames * self._fps.denominator / self._fps.numerator,
            "frame_index": frames,
            "episode_index": np.full(len(frames), self.episodes),
            "index": self.steps + frames,
            "task_index": np.resize(indexes, len(frames)),
        }
        arrays = {}
        for feature in self._features:
            own = [columns[path] for path in feature.paths] or [place[feature.name]]
            if feature.dtype == "image":
                from collector.lerobot.pictures import as_png  # only these need Pillow

                arrays[feature.name] = as_png(map(ImageForm("", own[0][0].shape).pixels, own[0]))
            elif feature.dtype == "string":
                arrays[feature.name] = pa.array(list(own[0]), pa.string())
            elif feature.dtype != "video":
                self._count(statistics, feature, values := _side_by_side(feature, own))
                arrays[feature.name] = as_lists(values)
        self._rows.add(pa.record_batch(arrays))
        return dict.fromkeys(tasks)

    def _list_episode(
        self, length: int, tasks: list[str], statistics: Mapping[FeaturePlan, FeatureStatistics]
    ) -> None:
        row: dict[str, Any] = {"episode_index": self.episodes, "tasks": tasks, "length": length}
        row |= {f"data/{key}": value for key, value in self._rows.place.items()}
        row |= {"dataset_from_index": self.steps, "dataset_to_index": self.steps + length}
        for camera in self._cameras.values():
            row |= camera.end()
        for name, figures in _results(statistics).items():
            row |= {f"stats/{name}/{key}": value for key, value in figures.items()}
        row |= {f"meta/episodes/{key}": value for key, value in self._listing.place.items()}
        self._unlisted.append(row)
        if len(self._unlisted) >= _LISTED_AT_ONCE:
            self._add_to_listing()
            self._listing.end_file_if_full()
        self._rows.end_file_if_full()
        self.episodes, self.steps = self.episodes + 1, self.steps + length

    def _add_to_listing(self) -> None:
        rows, self._unlisted = self._unlisted, []
        if rows:
            self._listing.add(pa.RecordBatch.from_pylist(rows))

    def finish(self, robot_type: str | None, value_names: Mapping[str, Any]) -> None:
        """`value_names` are those of the numbers in some features, such as a robot's joints."""
        self._rows.finish()
        self._add_to_listing()
        self._listing.finish()
        self.close()
        write_tasks(self._new_file(names.TASKS_PATH), self.tasks)
        self._write_json(names.STATS_PATH, _results(self._totals))
        fps = int(self._fps) if self._fps.denominator == 1 else float(self._fps)
        features = {}
        for feature in self._features:
            axes = ["height", "width", "channels"] if feature.is_camera else None
            features[feature.name] = {
                "dtype": feature.dtype,
                "shape": feature.shape,
                "names": axes or value_names.get(feature.name),
                **({"info": self._cameras[feature].info(fps)} if feature in self._cameras else {}),
            }
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot_type,
            "total_episodes": self.episodes,
            "total_frames": self.steps,
            "total_tasks": len(self.tasks),
            "chunks_size": names.FILES_IN_CHUNK,
            "data_files_size_in_mb": names.DATA_MEGABYTES,
            "video_files_size_in_mb": names.VIDEO_MEGABYTES,
            "fps": fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": names.DATA_PATH,
            "video_path": names.VIDEO_PATH if self._cameras else None,
            "features": features,
        }
        for path in self._files:
            sync_file(path)
        sync_file(self._write_json(names.INFO_PATH, info))
        for folder in (path for path in self._folder.rglob("*") if path.is_dir()):
            LOCAL.sync_directory(folder)

    def _write_json(self, name: str, value: object) -> Path:
        (path := self._new_file(name)).write_text(json.dumps(value, indent=4) + "\n")
        return path

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._rows.close)
            stack.callback(self._listing.close)
            for camera in self._cameras.values():
                stack.callback(camera.close)


def _task_of(window: Trajectory) -> str:
    env_id = window.metadata.get("env_id")
    return window.task_id or (env_id if isinstance(env_id, str) else "")


def _side_by_side(feature: FeaturePlan, columns: list[Any]) -> Array:
    """[T] for a feature of one number, and else [T, *shape]."""
    flat = [column.reshape(len(column), -1).astype(feature.dtype) for column in columns]
    values = np.concatenate(flat, axis=1)
    return values[:, 0] if feature.shape == (1,) else values.reshape(-1, *feature.shape)


def _pixels(feature: FeaturePlan, columns: Mapping[FieldPath, Any], steps: Array) -> Array:
    """Some pixels of the images at these steps, from 0 to 1, as [T, H, W, C]."""
    column, stride = columns[feature.paths[0]], math.ceil(max(feature.shape) / _SAMPLED_SIDE)
    form = ImageForm("", column.shape[1:])
    images = (column[t] for t in steps) if isinstance(column, np.ndarray) else column.at(steps)
    few = np.stack([np.atleast_3d(form.pixels(x))[::stride, ::stride] / 255 for x in images])
    return np.broadcast_to(few, (*few.shape[:3], feature.shape[-1]))


def _results(statistics: Mapping[FeaturePlan, FeatureStatistics]) -> dict[str, dict[str, Any]]:
    return {
        feature.name: each.result((-1, 1, 1) if feature.is_camera else (-1,))
        for feature, each in statistics.items()
    }
