"""A Minari dataset as episodes, read by Minari itself, one at a time."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from collector.display import quoted
from collector.errors import CollectorError, DamagedData, MissingExtra, UsageError, needs_extra
from collector.minari.remainder import ATTRIBUTE, with_remainder
from collector.stages.importing.episodes import content_id
from collector.trajectory import Column, FieldPath, Ragged, Trajectory, flatten, nest, path_name
from collector.trajectory.dtypes import name_of

with needs_extra("minari"):
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    from collector.gym.recorder import environment_metadata

_DERIVED = ("id", "seed", "options", "total_steps", ATTRIBUTE)


class MinariSource:
    """A local dataset, by its id or its folder. Nothing is downloaded, and no environment made."""

    def __init__(self, name: str, warn: Callable[[str], None] = lambda message: None) -> None:
        self._path = _find(name)
        self._warn = warn
        self._left_out: set[FieldPath] = set()
        try:
            stated = MinariStorage.read_raw_metadata(self._path)
            # Minari would run the code that the dataset names, to ask the environment for them.
            if "observation_space" not in stated or "action_space" not in stated:
                raise ValueError("its metadata.json states no spaces")
            self._dataset = dataset = MinariDataset(self._path)
            self.total = len(dataset)
            self._metadata = environment_metadata(
                dataset.env_spec, dataset.observation_space, dataset.action_space
            )
        except ImportError as error:  # Minari is there, without the reader for this format
            raise MissingExtra(
                f"{self._path} needs more of Minari: run pip install 'rl-collector[minari]'"
            ) from error
        except Exception as error:  # Minari raises errors of any type for bad input
            raise DamagedData(
                f"{self._path} is not a sound Minari dataset: {_why(error)}"
            ) from error

    def __iter__(self) -> Iterator[Trajectory | CollectorError]:
        """Each episode, or an error in its place."""
        for index in range(self.total):
            try:
                episode = self._episode(index)
            except Exception as error:
                yield DamagedData(
                    f"{self._path}, episode {index}: {_why(error)}; it is not imported"
                )
            else:
                yield episode

    def _episode(self, index: int) -> Trajectory:
        data = self._dataset[index]
        (attributes,) = self._dataset.storage.get_episode_metadata([index])
        length = len(data.rewards)
        if length != attributes.get("total_steps", length):
            raise ValueError(f"Minari reads {length} of its {attributes['total_steps']} steps")
        observations = _columns({"obs": data.observations}, length + 1)
        others = {"action": data.actions, "reward": data.rewards}
        others |= {"terminated": data.terminations, "truncated": data.truncations}
        episode = Trajectory(
            id="",
            actor_id=self._dataset.id,
            steps=nest(_each(observations, slice(-1)) | _columns(others, length)),
            final=nest(_each(observations, -1)),
        )
        if ATTRIBUTE in attributes:
            return with_remainder(episode, attributes[ATTRIBUTE])
        self._add_infos(episode, data.infos)
        return replace(
            episode,
            id=content_id(f"{self._dataset.id}-{index}", episode),
            metadata=self._episode_metadata(index, _plain(attributes)),
            created_ns=time.time_ns(),
        )

    def _add_infos(self, episode: Trajectory, infos: dict[str, Any] | None) -> None:
        steps, final = {}, {}
        for path, values in flatten({"info": _unpacked(infos or {})}).items():
            if isinstance(values, dict):
                continue
            column = _column(values)
            if column is None or len(column) - len(episode) not in (0, 1):
                if path not in self._left_out:
                    self._warn(f"{quoted(path_name(path))} is left out: it is not one value a step")
                self._left_out.add(path)
                continue
            steps[path] = column[: len(episode)]
            if len(column) > len(episode):
                final[path] = column[-1]
        episode.steps |= nest(steps)
        episode.final |= nest(final)

    def _episode_metadata(self, index: int, attributes: dict[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in attributes.items() if key not in _DERIVED}
        return {
            "seed": attributes.get("seed"),
            **({"options": attributes["options"]} if attributes.get("options") else {}),
            **self._metadata,
            "minari": {**own, "dataset_id": self._dataset.id, "episode": index},
        }


def _find(name: str) -> Path:
    for folder in (Path(name) / "data", Path(name)):
        if (folder / "metadata.json").is_file():
            return folder
    if (by_id := get_dataset_path(name) / "data").is_dir():
        return Path(by_id)
    raise UsageError(
        f"{quoted(name)} is neither a Minari dataset's folder nor an id under "
        f"{get_dataset_path()}; `minari download` fetches a remote one"
    )


def _why(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error) or repr(error)


def _columns(fields: dict[str, Any], length: int) -> dict[FieldPath, Any]:
    columns = flatten(fields)
    for path, values in columns.items():
        if not isinstance(values, dict | tuple):
            column = columns[path] = _column(values)
            if column is None or len(column) != length:
                raise ValueError(f"{quoted(path_name(path))} is not {length} numbers or texts")
    return columns


def _each(columns: dict[FieldPath, Any], index: int | slice) -> dict[FieldPath, Any]:
    return {p: c if isinstance(c, dict | tuple) else c[index] for p, c in columns.items()}


def _column(values: Any) -> Column | None:
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OSU":
        native = values.astype(values.dtype.newbyteorder("="), copy=False)
        return native if native.ndim and name_of(native.dtype) else None
    if np.iterable(values) and all(isinstance(item, str | bytes) for item in values):
        try:  # HDF5 gives the text of an info as bytes
            texts = [item if isinstance(item, str) else item.decode() for item in values]
        except UnicodeDecodeError:
            return Ragged.of_strings("bytes", list(values))
        return Ragged.of_strings("text", [text.encode() for text in texts])
    return None


def _unpacked(infos: Any) -> Any:
    """Minari's Arrow reader gives a nested info as one dict for each step: turn it into columns."""
    if isinstance(infos, dict):
        return {key: _unpacked(item) for key, item in infos.items()}
    if isinstance(infos, np.ndarray) and infos.ndim == 1 and len(infos) and type(infos[0]) is dict:
        return {key: _unpacked(np.array([step[key] for step in infos])) for key in infos[0]}
    return infos


def _plain(value: Any) -> Any:
    """HDF5's attributes as JSON-like values."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | str | None) else str(value)
