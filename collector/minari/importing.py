"""A dataset of Minari 0.4 or 0.5 as episodes, one at a time.

The files are read here, not by Minari, whose reader refuses or misreads those of its own earlier
releases, cuts a long Arrow episode short, and may run code that a dataset names.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from collector.display import quoted
from collector.errors import CollectorError, DamagedData, UsageError, needs_extra
from collector.minari.arrow_files import ArrowEpisodes, read_json
from collector.stages.importing.episodes import content_id
from collector.storage.object_store import local_path
from collector.trajectory import FieldPath, Trajectory, flatten, nest, path_name

with needs_extra("minari"):
    from gymnasium.envs.registration import EnvSpec
    from minari.serialization import deserialize_space
    from minari.storage import get_dataset_path

    from collector.gym.recorder import environment_metadata, reset_metadata
    from collector.minari.hdf5_files import FILE_NAME, Hdf5Episodes
    from collector.minari.remainder import ATTRIBUTE, with_remainder
    from collector.minari.values import in_space, to_column

_DESCRIPTION = "metadata.json"
_SPACES = ("observation_space", "action_space")
_DERIVED = ("id", "seed", "options", "total_steps", ATTRIBUTE)
_OUTCOMES = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
_STANDARD = ("observations", "actions", "infos", *_OUTCOMES.values())


class EpisodeFiles(Protocol):
    """One of Minari's formats."""

    def numbers(self) -> list[int]:
        """The numbers of the episodes that are there."""

    def read(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The episode's fields under Minari's names, as dicts of arrays, and its attributes."""

    def close(self) -> None: ...


class MinariSource:
    """A local dataset, by its id or its folder. Nothing is downloaded, and no environment made."""

    def __init__(self, name: str, warn: Callable[[str], None] = lambda message: None) -> None:
        self._path = _find(name)
        self._warn = warn
        self._left_out: set[FieldPath] = set()
        try:
            stated = _description(self._path)
            self._id, self.total = str(stated["dataset_id"]), int(stated["total_episodes"])
            self._format = stated["data_format"]
            self._observation_space, self._action_space, self._metadata = _environment(stated)
            with closing(self._open()) as files:
                # An episode past the stated total is one that its writer never finished.
                self._numbers = sorted(n for n in files.numbers() if n < self.total)
        except Exception as error:  # h5py and Gymnasium raise errors of any type for bad input
            raise DamagedData(
                f"{self._path} is not a sound Minari dataset: {_why(error)}"
            ) from error

    def _open(self) -> EpisodeFiles:
        if self._format == "hdf5":
            return Hdf5Episodes(self._path)
        if self._format in ("arrow", "parquet"):
            return ArrowEpisodes(self._path, self._format, self._warn)
        raise ValueError(f"its format {quoted(self._format)} is not hdf5, arrow or parquet")

    def __iter__(self) -> Iterator[Trajectory | CollectorError]:
        """Each episode, or an error in its place."""
        with closing(self._open()) as files:
            for number in self._numbers:
                try:
                    episode = self._episode(number, *files.read(number))
                except Exception as error:
                    yield DamagedData(
                        f"{self._path}, episode {number}: {_why(error)}; it is not imported"
                    )
                else:
                    yield episode
        if missing := self.total - len(self._numbers):
            first = min(set(range(len(self._numbers) + 1)).difference(self._numbers))
            yield DamagedData(
                f"{self._path} lacks {missing:,} of its {self.total:,} episodes, "
                f"of which the first is episode {first}"
            )

    def _episode(
        self, number: int, stored: dict[str, Any], attributes: dict[str, Any]
    ) -> Trajectory:
        length = len(stored["rewards"])
        # More is no damage: for an episode written in pieces, Minari states only the last one's.
        if length < attributes.get("total_steps", length):
            raise ValueError(f"it has {length} of its {attributes['total_steps']} steps")
        observations = in_space(stored["observations"], self._observation_space, length + 1)
        observations = _columns({"obs": observations}, length + 1)
        others = {"action": in_space(stored["actions"], self._action_space, length)}
        others |= {ours: stored[theirs] for ours, theirs in _OUTCOMES.items()}
        episode = Trajectory(
            id="",
            actor_id=self._id,
            steps=nest(_each(observations, slice(-1)) | _columns(others, length)),
            final=nest(_each(observations, -1)),
        )
        if ATTRIBUTE in attributes:
            return with_remainder(episode, attributes[ATTRIBUTE])
        # A `StepDataCallback` of Minari 0.4 could store fields of its own.
        own = {name: values for name, values in stored.items() if name not in _STANDARD}
        self._add_infos(episode, own | stored.get("infos", {}))
        return replace(
            episode,
            id=content_id(f"{self._id}-{number}", episode),
            metadata=self._episode_metadata(number, _plain(attributes)),
            created_ns=time.time_ns(),
        )

    def _add_infos(self, episode: Trajectory, infos: dict[str, Any]) -> None:
        steps, final = {}, {}
        for path, values in flatten({"info": infos}).items():
            if isinstance(values, dict):
                continue
            column = to_column(values)
            if column is None or len(column) - len(episode) not in (0, 1):
                if path not in self._left_out:
                    self._warn(
                        f"{quoted(path_name(path))} is left out: it is not one value per step"
                    )
                self._left_out.add(path)
                continue
            steps[path] = column[: len(episode)]
            if len(column) > len(episode):
                final[path] = column[-1]
        episode.steps |= nest(steps)
        episode.final |= nest(final)

    def _episode_metadata(self, number: int, attributes: dict[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in attributes.items() if key not in _DERIVED}
        seed = attributes.get("seed")
        return {
            # Minari 0.4 wrote the text "None" where there was no seed.
            **reset_metadata(None if seed == "None" else seed, attributes.get("options")),
            **self._metadata,
            "minari": {**own, "dataset_id": self._id, "episode": number},
        }


def _find(name: str) -> Path:
    """The dataset's `data` folder."""
    given = local_path(name, "a Minari dataset")
    if given.name in (_DESCRIPTION, FILE_NAME) and given.is_file():
        return given.parent
    for folder in (given / "data", given):
        if (folder / _DESCRIPTION).is_file() or (folder / FILE_NAME).is_file():
            return folder
    if (by_id := get_dataset_path(name) / "data").is_dir():
        return Path(by_id)
    raise UsageError(
        f"{quoted(name)} is neither a Minari dataset's folder nor an id under "
        f"{get_dataset_path()}; `minari download` fetches a remote one"
    )


def _description(folder: Path) -> dict[str, Any]:
    if (folder / _DESCRIPTION).exists() or not (folder / FILE_NAME).exists():
        stated = read_json(folder / _DESCRIPTION)
        if not stated.keys() >= {*_SPACES}:  # they alone tell JPEG from bytes, and give shapes
            raise ValueError(f"its {_DESCRIPTION} states no spaces")
        return stated
    with closing(Hdf5Episodes(folder)) as file:  # of Minari 0.4
        if not (stated := file.description()):
            raise ValueError(f"{_DESCRIPTION} is missing")
        return stated | {"data_format": "hdf5"}


def _environment(stated: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The two spaces, and the metadata that all episodes share."""
    spec = _parsed(stated, "env_spec", _env_spec) if stated.get("env_spec") else None
    if not stated.keys() >= {*_SPACES}:  # Minari 0.4 left them out when it combined datasets
        return None, None, {"env_id": spec.id, "env_spec": spec.to_json()} if spec else {}
    observations, actions = (_parsed(stated, name, deserialize_space) for name in _SPACES)
    return observations, actions, environment_metadata(spec, observations, actions)


def _parsed(stated: Mapping[str, Any], key: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(stated[key])
    except Exception as error:
        raise ValueError(f"its {key} cannot be read: {_why(error)}") from error


def _env_spec(text: str) -> EnvSpec:
    """Without the settings that only another release of Gymnasium has, such as `autoreset`."""
    known = {field.name for field in fields(EnvSpec) if field.init}
    return EnvSpec.from_json(json.dumps({k: v for k, v in json.loads(text).items() if k in known}))


def _why(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    return " ".join(str(error).split()) or repr(error)


def _columns(tree: dict[str, Any], length: int) -> dict[FieldPath, Any]:
    columns = flatten(tree)
    for path, values in columns.items():
        if not isinstance(values, dict | tuple):
            column = columns[path] = to_column(values)
            if column is None or len(column) != length:
                raise ValueError(f"{quoted(path_name(path))} is not {length} numbers or texts")
    return columns


def _each(columns: dict[FieldPath, Any], index: int | slice) -> dict[FieldPath, Any]:
    return {p: c if isinstance(c, dict | tuple) else c[index] for p, c in columns.items()}


def _plain(value: Any) -> Any:
    """HDF5's attributes as JSON-like values."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | str | None) else str(value)
