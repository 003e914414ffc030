"""A cache from the image fields of collected episodes. Each step is a sample.

The source is read twice, a part at a time: to list the steps, and then for the frames that the
chosen samples need. A step's id is its episode's number and its place in that episode, so the
step at an offset is found by addition, whichever part holds it and even if a part was lost.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from collector.dataset import shards
from collector.dataset.episodes import episodes as episodes_of
from collector.dataset.locations import StoredAt, store_at
from collector.dataset.read import read_parts
from collector.dataset.store import digest_of
from collector.display import Progress, quoted
from collector.errors import DamagedData, UsageError
from collector.limits import MAX_FIELDS
from collector.stages import received
from collector.stages.frames import images, labels
from collector.stages.frames.build import (
    REVISION,
    Extracted,
    Fingerprints,
    FrameFile,
    build,
    check_output,
    digests,
)
from collector.stages.frames.labels import StepLabels, label_at
from collector.stages.frames.plan import Sample, SamplePlan, chunks
from collector.stages.frames.settings import EpisodeSettings
from collector.stages.source import Source
from collector.storage.digests import digest_json, fingerprints
from collector.storage.object_store import BucketUrl
from collector.trajectory import Array, Column, LossyImages, Ragged, Trajectory, flatten, path_name
from collector.trajectory.large import first_episodes
from collector.trajectory.parts import is_column

_STEP_BITS = 36
_STEP_MASK = (1 << _STEP_BITS) - 1

_SCHEMA = """
    CREATE TABLE episodes (episode INTEGER PRIMARY KEY, name TEXT UNIQUE, finished INT DEFAULT 0);
    CREATE TABLE versions (name TEXT PRIMARY KEY, policy_version INTEGER);
    CREATE TABLE images (arrival INTEGER PRIMARY KEY, camera INT, id INT, UNIQUE (camera, id));
    CREATE TABLE frames (number INTEGER PRIMARY KEY, camera INT, id INT, UNIQUE (camera, id));
    CREATE TABLE offsets (slot INTEGER PRIMARY KEY, steps INTEGER);
"""
_EPISODE = f"id >> {_STEP_BITS}"  # an episode's number
_UNFINISHED = f"""
    DELETE FROM samples WHERE {_EPISODE} IN (SELECT episode FROM episodes WHERE NOT finished)
"""
_IMAGELESS = f"""
    DELETE FROM samples WHERE {_EPISODE} NOT IN (SELECT {_EPISODE} FROM images WHERE camera = ?)
"""
# Numbered from 1, in the order in which the second reading meets them.
_WANTED = """
    INSERT INTO frames (camera, id) SELECT camera, id FROM images
    WHERE id IN (SELECT id + steps FROM samples, offsets) ORDER BY arrival
"""
_SLOTS = """
    SELECT coalesce(number - 1, -1) FROM samples CROSS JOIN offsets
    LEFT JOIN frames ON camera = ? AND frames.id = samples.id + steps
    WHERE samples.id BETWEEN ? AND ? ORDER BY samples.id, slot
"""
_FRAMES_OF_PART = f"""
    SELECT id & {_STEP_MASK}, number FROM episodes CROSS JOIN frames
    ON id BETWEEN (episode << {_STEP_BITS}) + :first AND (episode << {_STEP_BITS}) + :last
    WHERE name = :name AND camera = :camera AND +number > :stored ORDER BY id
"""


def from_episodes(
    source: Source,
    out: Path,
    settings: EpisodeSettings,
    *,
    progress: Progress = lambda done, total: None,
) -> dict[str, Any]:
    check_output(out)  # before a feed is told that anything has been received
    if not source.waits:  # a live or followed source counts its episodes as they come
        settings = replace(settings, max_episodes=source.max_episodes)
        source = replace(source, max_episodes=None)
    path = received.gather(source, out / received.FOLDER)
    return build(_EpisodeInput(path, settings, progress), out, settings)


class _EpisodeInput:
    """Lists the steps of finished episodes as samples, and resizes the images that they need."""

    def __init__(self, path: StoredAt, settings: EpisodeSettings, progress: Progress) -> None:
        self._path, self._is_shards = path, False
        if isinstance(path, Path) and shards.is_dataset(path):
            self._files, self._is_shards = shards.ShardReader(path).files, True
        else:
            self._listed = store_at(path).listing().episodes
            self._files = [Path(str(file)) for file in self._listed]
        self._settings = settings
        self._progress = progress
        self._filter = labels.WhereFilter(settings.where)
        self._fields: set[str] = set()
        # The columns that the settings name, until an episode has them.
        self._unseen_columns = {
            name for name in (*dict(settings.where), settings.balance_by) if name
        }
        self._labels = StepLabels()

    def fingerprints(self, known: Fingerprints) -> Fingerprints:
        if isinstance(self._path, BucketUrl):  # objects never change, so their listing will do
            return {"objects": {"digest": digest_of(self._listed)}}
        return fingerprints(self._files, known)

    def extract(self, plan: SamplePlan, work: Path) -> Extracted:
        inputs, database = self.fingerprints({}), plan.database
        database.executescript(_SCHEMA)
        if "policy_version" in self._unseen_columns and not self._is_shards:
            # Parts may differ in it, and the one with the first step need not come first.
            planned = episodes_of(self._listed, unfinished=True)
            versions = ((episode.id, episode.policy_version) for episode in planned)
            database.executemany("INSERT OR IGNORE INTO versions VALUES (?, ?)", versions)
        for part in self._parts():
            self._list_samples(plan, part)
            self._progress(plan.requested, None)
        if plan.requested:
            self._check_names()
        self._select_samples(plan)
        database.executemany("INSERT INTO offsets VALUES (?, ?)", enumerate(self._settings.offsets))
        total = database.execute(_WANTED).rowcount
        self._assign(plan)
        frame_file = FrameFile(
            work / f"{self._frame_file_name(plan, inputs)}.npy", self._settings.size
        )
        if (stored := frame_file.recover()) < total:
            frame_file.extend(self._frames(plan, stored, total))
        (episodes,) = database.execute(f"SELECT count(DISTINCT {_EPISODE}) FROM samples").fetchone()
        audit = {"episodes": episodes, "fields_left_out": self._labels.left_out}
        return Extracted([frame_file], inputs, audit)

    def _parts(self) -> Iterator[Trajectory]:
        """The source's parts, or only those of the first episodes that `read` would give."""
        most, parts = self._settings.max_episodes, read_parts(self._path)
        if most is None or self._is_shards:
            yield from first_episodes(parts, most)
            return
        # What each chosen episode has yet to give: its steps, and one more for its ending.
        due: Counter[str] = Counter()
        for episode in islice(episodes_of(self._listed, unfinished=False), most):
            due[episode.sources[0].head.id] += episode.plan.length + 1
        for part in parts:
            if part.id in due:
                yield part
                due[part.id] -= len(part) + part.last
                if due[part.id] <= 0:
                    del due[part.id]
            if not due:
                return

    def _list_samples(self, plan: SamplePlan, part: Trajectory) -> None:
        plan.requested += len(part)
        first_id = (_episode_number(plan, part) << _STEP_BITS) + part.first_step
        columns = _columns(part)
        self._fields.update(list(columns)[: MAX_FIELDS - len(self._fields)])
        for camera, name in enumerate(self._settings.cameras):
            if name in columns:
                steps = self._steps_with_images(part, name, columns.pop(name))
                plan.database.executemany(
                    "INSERT OR IGNORE INTO images (camera, id) VALUES (?, ?)",
                    ((camera, first_id + step) for step in steps),
                )
        if len(part):
            plan.add(self._samples(plan, part, columns, first_id))

    def _steps_with_images(self, part: Trajectory, name: str, field: Column) -> list[int]:
        present = np.ones(len(field)) if isinstance(field, np.ndarray) else field.present
        steps = np.flatnonzero(present)
        for step in steps if isinstance(field, Ragged) else steps[:1]:
            # A bad layout is refused now. A lossy field's shape shows it without any decoding.
            like = (
                np.empty(field.shape[1:], np.uint8) if type(field) is LossyImages else field[step]
            )
            self._channel_axis(part, name, like)
        steps_with_image: list[int] = steps.tolist()
        return steps_with_image

    def _channel_axis(self, part: Trajectory, name: str, image: Any) -> int | None:
        what = f"field {quoted(name)} of episode {quoted(part.id)}"
        return images.channel_axis(np.asarray(image), self._settings.channels, what)

    def _samples(
        self, plan: SamplePlan, part: Trajectory, columns: dict[str, Column], first_id: int
    ) -> Iterator[Sample]:
        fields = self._labels.choose(columns)
        episode = {path_name(("metadata", *p)): v for p, v in flatten(part.metadata).items()}
        episode |= {name: getattr(part, name) for name in ("group_id", "task_id", "policy_version")}
        query = "SELECT policy_version FROM versions WHERE name = ?"
        if row := plan.database.execute(query, (part.id,)).fetchone():
            episode["policy_version"] = row[0]
        for step in range(len(part)):
            origin = {"trajectory_id": part.id, "step": part.first_step + step}
            values = origin | {"actor_id": part.actor_id}
            values |= {name: label_at(column, step) for name, column in fields.items()}
            filter_values = episode | values
            if not step:
                self._unseen_columns -= filter_values.keys()
            if not self._filter.passes(filter_values):
                plan.not_selected["--where"] += 1
                continue
            stratum = labels.as_text(filter_values.get(self._settings.balance_by or ""))
            record = labels.pack(values, origin)
            yield Sample(first_id + step, stratum, record)

    def _check_names(self) -> None:
        unknown = [name for name in self._settings.cameras if name not in self._fields]
        for name in unknown + sorted(self._unseen_columns):
            fields = quoted(sorted(self._fields))
            raise UsageError(f"no episode in {self._path} has {quoted(name)}; they have {fields}")

    def _select_samples(self, plan: SamplePlan) -> None:
        database = plan.database
        plan.not_selected["unfinished episode"] += database.execute(_UNFINISHED).rowcount
        for camera, name in enumerate(self._settings.cameras):
            count = database.execute(_IMAGELESS, [camera]).rowcount
            plan.skip(count, "episode without images", f"some have no {quoted(name)}")
        plan.draw()
        if not self._labels.uniform:
            database.create_function("conform", 1, self._labels.conform)
            database.execute("UPDATE samples SET record = conform(record)")

    def _assign(self, plan: SamplePlan) -> None:
        offsets = np.array(self._settings.offsets)
        for (ids,) in chunks(plan.database.execute("SELECT id FROM samples ORDER BY id")):
            steps = (np.array(ids) & _STEP_MASK)[:, None] + offsets
            for camera in range(len(self._settings.cameras)):
                found = plan.database.execute(_SLOTS, [camera, ids[0], ids[-1]]).fetchall()
                rows = np.array(found).reshape(steps.shape)
                plan.assign(ids, camera, rows, np.where(rows < 0, -1, steps))

    def _frame_file_name(self, plan: SamplePlan, inputs: Fingerprints) -> str:
        wanted = xxhash.xxh3_128()
        for (ids,) in chunks(plan.database.execute("SELECT id FROM frames ORDER BY number")):
            wanted.update(np.array(ids).data)
        return digest_json([REVISION, digests(inputs), self._settings.report(), wanted.hexdigest()])

    def _frames(self, plan: SamplePlan, stored: int, total: int) -> Iterator[Array]:
        for part in self._parts():
            for camera in range(len(self._settings.cameras)):
                for frame in self._frames_of_part(plan, part, camera, stored):
                    yield frame
                    stored += 1
                    self._progress(stored, total)
            if stored == total:
                return
        raise self._changed()

    def _frames_of_part(
        self, plan: SamplePlan, part: Trajectory, camera: int, stored: int
    ) -> Iterator[Array]:
        name, first = self._settings.cameras[camera], part.first_step
        field = _columns(part).get(name)
        span = {"name": part.id, "camera": camera, "first": first, "last": first + len(part) - 1}
        wanted = plan.database.execute(_FRAMES_OF_PART, span | {"stored": stored}).fetchall()
        if not wanted:
            return
        steps, numbers = np.array(wanted).T
        if field is None or not np.array_equal(numbers, stored + 1 + np.arange(len(numbers))):
            raise self._changed()
        steps -= first
        for image in field.at(steps) if type(field) is LossyImages else (field[t] for t in steps):
            yield images.as_frame(image, self._channel_axis(part, name, image), self._settings.size)

    def _changed(self) -> DamagedData:
        return DamagedData(f"{self._path} lost some episodes while it was read: run this again")


def _episode_number(plan: SamplePlan, part: Trajectory) -> int:
    """The episode's number, in the order of first appearance."""
    if part.first_step + len(part) > _STEP_MASK // 2:  # the other half keeps episodes apart
        raise UsageError(f"episode {quoted(part.id)} has over {_STEP_MASK // 2:,} steps")
    database = plan.database
    database.execute("INSERT OR IGNORE INTO episodes (name) VALUES (?)", [part.id])
    if part.last:
        database.execute("UPDATE episodes SET finished = 1 WHERE name = ?", [part.id])
    return int(
        database.execute("SELECT episode FROM episodes WHERE name = ?", [part.id]).fetchone()[0]
    )


def _columns(part: Trajectory) -> dict[str, Column]:
    return {path_name(path): leaf for path, leaf in flatten(part.steps).items() if is_column(leaf)}
