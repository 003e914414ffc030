"""A LeRobot dataset's folder: what its `meta/` says, and where its files really are.

Real datasets have wrong totals and templates. So no total is read, and a file that is not where its
template says is looked for by the numbers in its name.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, ValidationError

from collector.display import printable, quoted
from collector.errors import DamagedData, UsageError
from collector.lerobot.names import EPISODES_FOLDER, FILES_IN_CHUNK, INFO_PATH, TASKS_PATH
from collector.storage.text import decode_text

Model = TypeVar("Model", bound=BaseModel)
# What tells a file from others of its kind: in v2 its episode, and in v3 its chunk and file.
FileNumbers: TypeAlias = tuple[int, ...]

VERSIONS = ("v2.0", "v2.1", "v3.0")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::0([0-9])d)?\}")
_NUMBERED = re.compile(
    r"(?:episode[-_]?([0-9]{1,18})|chunk[-_]?([0-9]{1,18})/(?:.*/)?file[-_]?([0-9]{1,18}))\.\w+$"
)
_VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov", ".webm", ".avi")


class DeclaredFeature(BaseModel):
    dtype: str
    shape: list[int | None] | int | None = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None  # an older name for `info`

    @property
    def is_depth(self) -> bool:
        info = (self.video_info or {}) | (self.info or {})
        return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


class DeclaredInfo(BaseModel):
    """What we use of `meta/info.json`."""

    fps: float = Field(gt=0, allow_inf_nan=False)
    features: dict[str, DeclaredFeature]
    robot_type: str | None = None
    chunks_size: int | None = None
    data_path: str | None = None
    video_path: str | None = None


class ListedEpisode(BaseModel, extra="allow"):
    """A row of `meta/episodes`. In v3, its other columns say which files the episode is in."""

    episode_index: int
    length: int | None = None
    tasks: list[str] | str | None = None

    def file_numbers(self, prefix: str) -> FileNumbers | None:
        chunk, file = (self.number(f"{prefix}/{name}_index") for name in ("chunk", "file"))
        return None if chunk is None or file is None else (int(chunk), int(file))

    def number(self, column: str) -> float | None:
        value = (self.model_extra or {}).get(column)
        return value if isinstance(value, int | float) and 0 <= value < 1e18 else None


class _ListedTask(BaseModel):
    task_index: int
    task: str


class LeRobotFolder:
    """Raises at once if `root` is not a dataset that we can read."""

    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        self.root = root
        if not (path := root / INFO_PATH).is_file():
            reason = f"it has no {INFO_PATH}" if root.exists() else "it does not exist"
            raise UsageError(f"{root} is not the folder of a LeRobot dataset: {reason}")
        info = _parse_json(decode_text(path.read_bytes(), path), path)
        version = info.get("codebase_version") if isinstance(info, dict) else None
        if version not in VERSIONS:
            raise UsageError(
                f"{path} has the codebase_version {quoted(version)}, "
                f"and this release reads {', '.join(VERSIONS)}"
            )
        self.is_v3 = version == "v3.0"
        self.info = _checked(DeclaredInfo, info, path)
        self.episodes = {each.episode_index: each for each in self._listed_episodes(warn)}
        self.tasks = self._read_tasks()

    def _listed_episodes(self, warn: Callable[[str], None]) -> Iterator[ListedEpisode]:
        if not self.is_v3:
            yield from _json_lines(ListedEpisode, self.root / "meta" / "episodes.jsonl")
            return
        for path in sorted((self.root / EPISODES_FOLDER).rglob("[!.]*.parquet")):
            try:
                with open_parquet(path) as file:
                    names = [n for n in file.schema_arrow.names if not n.startswith("stats/")]
                    rows = file.read(names).to_pylist()
            except DamagedData as error:  # as a crash leaves the last one
                warn(f"{error}; the episodes that it lists are not known")
                continue
            yield from (_checked(ListedEpisode, row, path) for row in rows)

    def _read_tasks(self) -> dict[int, str]:
        if not (path := self.root / TASKS_PATH).is_file():
            listed = _json_lines(_ListedTask, self.root / "meta" / "tasks.jsonl")
            return {each.task_index: each.task for each in listed}
        with open_parquet(path) as file:
            table = file.read()
        # The text is a pandas index, which may have no name. LeRobot goes by the row's position.
        names = [name for name in ("task", "__index_level_0__") if name in table.column_names]
        texts = table[names[0]].to_pylist() if names else []
        return {number: text for number, text in enumerate(texts) if isinstance(text, str)}

    def data_files(self) -> list[tuple[FileNumbers, Path]]:
        """The Parquet files in order: those that `meta/` lists, and any others under `data/`."""
        listed = {self.numbers_of(episode, "data") for episode in self.episodes} - {None}
        unlisted = {
            numbers
            for numbers, paths in self._numbered.items()
            if any(path.parts[0] == "data" for path in paths)
        }
        found = ((n, self._data_file(n)) for n in sorted(filter(None, listed | unlisted)))
        return [(numbers, path) for numbers, path in found if path]

    def numbers_of(self, episode: int, prefix: str) -> FileNumbers | None:
        """The numbers of the episode's file under `prefix`, which is `data` or `videos/CAMERA`."""
        if not self.is_v3:
            return (episode,)
        return self.episodes[episode].file_numbers(prefix) if episode in self.episodes else None

    def _data_file(self, numbers: FileNumbers) -> Path | None:
        if path := self._from_template(self.info.data_path, numbers):
            return path
        found = [path for path in self._numbered.get(numbers, ()) if path.suffix == ".parquet"]
        return self._only([path for path in found if path.parts[0] == "data"] or found)

    def video_file(self, camera: str, numbers: FileNumbers) -> Path | None:
        if path := self._from_template(self.info.video_path, numbers, camera):
            return path
        found = [p for p in self._numbered.get(numbers, ()) if p.suffix.lower() in _VIDEO_SUFFIXES]
        named = [p for p in found if camera in p.parts or p.name.startswith(f"{camera}_episode")]
        return self._only(named or [p for p in found if camera.rpartition(".")[2] in p.parts])

    def _from_template(
        self, template: str | None, numbers: FileNumbers, camera: str = ""
    ) -> Path | None:
        if self.is_v3:
            values = {"chunk_index": numbers[0], "file_index": numbers[1]}
        else:
            chunk = numbers[0] // (self.info.chunks_size or FILES_IN_CHUNK)
            values = {"episode_index": numbers[0], "episode_chunk": chunk}
        template = template or ""
        # Without these, it would name the same file for every episode, or for every camera.
        needed = ["file_index" if self.is_v3 else "episode_index", *["video_key"] * bool(camera)]
        if not all(f"{{{name}" in template for name in needed):
            return None
        texts = {"video_key": camera} | {name: str(value) for name, value in values.items()}
        filled = _PLACEHOLDER.sub(lambda m: texts.get(m[1], m[0]).zfill(int(m[2] or 0)), template)
        name = PurePosixPath(filled.replace("\\", "/"))
        is_inside = not name.is_absolute() and ".." not in name.parts
        return self.root / name if is_inside and os.path.isfile(self.root / name) else None

    def _only(self, found: list[PurePosixPath]) -> Path | None:
        if len(found) > 1:
            raise UsageError(
                f"{self.root} has both {quoted(str(found[0]))} and {quoted(str(found[1]))}, "
                f"and the path in its {INFO_PATH} names neither: correct that, or remove one"
            )
        return self.root / found[0] if found else None

    @cached_property
    def _numbered(self) -> dict[FileNumbers, list[PurePosixPath]]:
        """The files outside `meta/` that have numbers in their names, as this version has them."""
        found = defaultdict(list)
        for path in _files_under(self.root):
            if path.parts[0] != "meta" and (match := _NUMBERED.search(str(path))):
                numbers = tuple(map(int, filter(None, match.groups())))
                if len(numbers) == (2 if self.is_v3 else 1):
                    found[numbers].append(path)
        return found


def _files_under(root: Path) -> Iterator[PurePosixPath]:
    """All but hidden ones. Links are followed: Hugging Face's cache is made of them."""
    seen = set()
    for folder, inner, names in os.walk(root, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        inner[:] = sorted(name for name in inner if is_new and not name.startswith("."))
        for name in sorted(names) if is_new else ():
            if not name.startswith("."):
                yield PurePosixPath(Path(folder, name).relative_to(root))


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Whatever fails to read inside the block raises `DamagedData`."""
    try:
        with (
            # With a Python file, pyarrow's threads can abort the process as it exits.
            pa.OSFile(os.fsencode(path)) as source,
            pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True) as file,
        ):
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        refuse_pointer(path)
        raise DamagedData(f"{path} cannot be read as Parquet: {printable(error, 200)}") from None


def refuse_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if path.is_file() and path.stat().st_size < 1024 and b"git-lfs" in path.read_bytes():
        raise DamagedData(f"{path} is only a Git LFS pointer: run git lfs pull")


def _json_lines(model: type[Model], path: Path) -> Iterator[Model]:
    text = decode_text(path.read_bytes(), path) if path.is_file() else ""
    for number, line in enumerate(re.split("\r\n?|\n", text), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield _checked(model, _parse_json(line, where), where)


def _parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedData(f"{where} is not JSON: {error}") from None


def _checked(model: type[Model], value: Any, where: object) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        key = printable(".".join(map(str, first["loc"])), 200)
        raise DamagedData(f"{where}: {key and f'{key}: '}{first['msg']}") from None
