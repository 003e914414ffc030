"""Episodes as a Minari dataset, written by Minari itself: HDF5, with images stored exactly."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from collector.display import quoted
from collector.errors import CollectorError, UsageError, needs_extra
from collector.storage.atomic import new_folder, sync_file
from collector.storage.filesystem import LOCAL
from collector.trajectory import Array, Ragged, Trajectory, flatten, nest, path_name
from collector.trajectory.ragged import decoded

with needs_extra("minari"):
    import h5py  # noqa: F401  Minari would name its own extra, and only once it is half done
    import minari
    from gymnasium import Space, spaces
    from gymnasium.envs.registration import EnvSpec
    from minari.data_collector import EpisodeBuffer
    from minari.data_collector.callbacks import EpisodeMetadataCallback
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces
    from minari.storage import get_dataset_path

    from collector.gym.spaces import describe, key_outside_space, restore
    from collector.minari.remainder import ATTRIBUTE, pack_remainder

_STANDARD = ("obs", "action", "reward", "terminated", "truncated", "info")
_SPACES = ("observation_space", "action_space")
_BATCH = 64  # episodes for each opening of the file; only one of them is in memory at a time


@dataclass
class MinariReport:
    """What `collector export minari` prints."""

    dataset_id: str
    path: Path
    episodes: int = 0
    steps: int = 0
    interrupted: int = 0  # of those exported
    marked_truncated: int = 0  # had neither flag on their last step, and Minari wants one
    annotations_left_out: int = 0  # the episodes that had some
    skipped: Counter[str] = field(default_factory=Counter)  # by reason


class _DoesNotFitMinari(Exception):
    """Why Minari cannot hold an episode, in words that follow "skipped:"."""


def export_minari(
    episodes: Iterable[Trajectory],
    dataset_id: str,
    *,
    env_id: str | None = None,
    skip_interrupted: bool = False,
    progress: Callable[[int], None] = lambda done: None,
) -> MinariReport:
    """Make a dataset under Minari's root. It appears whole, or not at all."""
    try:
        namespace = parse_dataset_id(dataset_id)[0]
    except (TypeError, ValueError):
        raise UsageError(
            f"{quoted(dataset_id)} is not a Minari id such as cartpole/ppo-v0"
        ) from None
    report = MinariReport(dataset_id, get_dataset_path(dataset_id))
    if report.path.exists():
        raise UsageError(f"{report.path} exists: give another version, or delete that dataset")
    converted = _convert(episodes, report, env_id, skip_interrupted)
    if (first := next(converted, None)) is None:
        reasons = "; ".join(f"{count} skipped: {why}" for why, count in report.skipped.items())
        raise CollectorError(f"there is no episode to export ({reasons or 'the source is empty'})")
    try:
        with new_folder(report.path) as draft:  # an absolute path, which Minari needs
            _MinariWriter(draft / "data", *first, report, progress).write(chain([first], converted))
            for path in (draft / "data").iterdir():
                sync_file(path)
            LOCAL.sync_directory(draft / "data")
            if namespace is not None and namespace not in list_local_namespaces():
                create_namespace(namespace)
    except BaseException:
        for folder in report.path.parents[: dataset_id.count("/")]:  # those of the namespace
            with suppress(OSError):  # it is not empty
                folder.rmdir()
        raise
    return report


def _convert(
    episodes: Iterable[Trajectory], report: MinariReport, env_id: str | None, skip_interrupted: bool
) -> Iterator[tuple[Trajectory, Any]]:
    """Each episode that Minari can hold, with its `EpisodeBuffer`. The others are counted."""
    for episode in episodes:
        try:
            if env_id is not None and (own := episode.metadata.get("env_id")) != env_id:
                raise _DoesNotFitMinari(f"its env_id is {quoted(own)}")
            if skip_interrupted and episode.interrupted:
                raise _DoesNotFitMinari("interrupted")
            buffer = _buffer(episode)
        except _DoesNotFitMinari as reason:
            report.skipped[str(reason)] += 1
            continue
        if not (buffer.terminations[-1] or buffer.truncations[-1]):
            buffer.truncations[-1] = True
            report.marked_truncated += 1
        yield episode, buffer


class _MinariWriter:
    """Writes episodes of the environment and spaces that the first one has."""

    def __init__(
        self,
        path: Path,
        first: Trajectory,
        buffer: Any,
        report: MinariReport,
        progress: Callable[[int], None],
    ) -> None:
        self._report, self._progress = report, progress
        self._first, self._current = first.id, first.id
        self._environment = _environment(first, buffer)
        spec = first.metadata.get("env_spec")
        try:
            env_spec = EnvSpec.from_json(spec) if spec else None
        except (AttributeError, KeyError, TypeError, ValueError):
            env_spec = None  # the key is the user's own
        restored = [restore(self._environment[name]) for name in _SPACES]
        self._storage = MinariStorage.new(path, *restored, env_spec, "hdf5", jpeg_encoding=False)
        self._storage.update_metadata(
            {"dataset_id": report.dataset_id, "minari_version": minari.__version__}
        )

    def write(self, converted: Iterator[tuple[Trajectory, Any]]) -> None:
        while True:
            start = self._report.episodes
            attributes: list[dict[str, Any]] = []
            try:
                self._storage.update_episodes(self._buffers(islice(converted, _BATCH), attributes))
            except CollectorError:
                raise
            except (TypeError, ValueError) as error:
                raise CollectorError(
                    f"Minari cannot store episode {quoted(self._current)}: {error}"
                ) from error
            if not attributes:
                return
            self._storage.update_episode_metadata(attributes, range(start, self._report.episodes))

    def _buffers(
        self, converted: Iterable[tuple[Trajectory, Any]], attributes: list[dict[str, Any]]
    ) -> Iterator[Any]:
        report = self._report
        for episode, buffer in converted:
            self._current = episode.id
            self._check_environment(_environment(episode, buffer))
            yield replace(buffer, id=report.episodes)
            attributes.append(
                EpisodeMetadataCallback()({"rewards": buffer.rewards})
                | {"interrupted": episode.interrupted, ATTRIBUTE: pack_remainder(episode)}
            )
            report.episodes += 1
            report.steps += len(episode)
            report.interrupted += episode.interrupted
            report.annotations_left_out += bool(episode.annotations)
            self._progress(report.episodes + report.skipped.total())

    def _check_environment(self, environment: dict[str, Any]) -> None:
        for key, value in environment.items():
            if value != (first := self._environment[key]):
                remedy = (
                    f"choose {quoted(first)} or {quoted(value)} with --env-id"
                    if key == "env_id"
                    else "record each pair of spaces under its own metadata['env_id']"
                )
                raise UsageError(
                    f"episodes {quoted(self._first)} and {quoted(self._current)} differ in {key}, "
                    f"and a Minari dataset has one environment: {remedy}"
                )


def _environment(episode: Trajectory, buffer: Any) -> dict[str, Any]:
    """The recorded spaces or, for an episode made without a recorder, the widest that fit."""
    environment = {"env_id": episode.metadata.get("env_id")}
    for name, values in zip(_SPACES, (buffer.observations, buffer.actions), strict=True):
        recorded = episode.metadata.get(name)
        is_ours = isinstance(recorded, dict) and "type" in recorded
        environment[name] = _for_minari(recorded if is_ours else {"type": "Custom"}, values, name)
    return environment


def _for_minari(description: Any, values: Any, name: str) -> Any:
    """Minari has no custom spaces, such as MiniGrid's missions, and no integer keys."""
    match description, values:
        case {"type": "Custom"}, _:
            return describe(_widest_space(values), name)
        case {"type": "Dict", "spaces": dict(named)}, dict():
            held = {k: _for_minari(s, values[k], name) for k, s in named.items() if k in values}
            return {"type": "Dict", "spaces": held}
        case {"type": "Tuple", "spaces": list(listed)}, tuple() if len(listed) == len(values):
            pairs = zip(listed, values, strict=True)
            return {"type": "Tuple", "spaces": [_for_minari(s, v, name) for s, v in pairs]}
    return description


def _check_space(description: Any, name: str) -> None:
    match description:
        case {"type": "Graph" | "OneOf" | "Sequence" as kind}:
            raise _DoesNotFitMinari(f"its {name} has a {kind} space, which Minari cannot store")
        case {"spaces": dict() | list() as inner}:
            for item in inner.values() if isinstance(inner, dict) else inner:
                _check_space(item, name)


def _inside_spaces(fields: dict[str, Any], episode: Trajectory) -> dict[str, Any]:
    """Minari cannot read back a key that its Dict space lacks, so the remainder has those."""
    leaves = flatten(fields)
    inside = {p: leaf for p, leaf in leaves.items() if not key_outside_space(p, episode.metadata)}
    return fields if len(inside) == len(leaves) else nest(inside)


def _widest_space(values: Any) -> Space[Any]:
    if isinstance(values, dict):
        return spaces.Dict({key: _widest_space(item) for key, item in values.items()})
    if isinstance(values, tuple):
        return spaces.Tuple(map(_widest_space, values))
    if isinstance(values, list):
        return spaces.Text(1 << 30, min_length=0)
    if values.dtype.kind in "iu":
        bounds = np.iinfo(values.dtype)
        return spaces.Box(bounds.min, bounds.max, values.shape[1:], values.dtype)
    low, high = (0, 1) if values.dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, values.shape[1:], values.dtype)


def _buffer(episode: Trajectory) -> Any:
    steps, final = _inside_spaces(episode.steps, episode), _inside_spaces(episode.final, episode)
    if not len(episode):
        raise _DoesNotFitMinari("no steps")
    for name in _SPACES:
        _check_space(episode.metadata.get(name), name)
    for name in ("obs", "action", "reward"):
        if name not in steps:
            raise _DoesNotFitMinari(f"no field {name!r}")
    if "obs" not in final:
        raise _DoesNotFitMinari("no final 'obs'")
    rewards = steps["reward"]
    if not isinstance(rewards, np.ndarray) or rewards.dtype.kind not in "biuf":
        raise _DoesNotFitMinari("'reward' is not a number on every step")
    seed = episode.metadata.get("seed")
    return EpisodeBuffer(
        seed=seed if type(seed) is int else None,
        observations=_field("obs", steps, final),
        actions=_field("action", steps),
        rewards=rewards,
        terminations=_flags(episode, "terminated"),
        truncations=_flags(episode, "truncated"),
        infos=_infos(episode),
    )


def _flags(episode: Trajectory, name: str) -> Array:
    flags = episode.steps.get(name, np.zeros(len(episode), bool))
    if not isinstance(flags, np.ndarray) or flags.ndim != 1:
        raise _DoesNotFitMinari(f"{name!r} is not one flag on every step")
    return flags.astype(bool)


def _field(name: str, steps: dict[str, Any], final: dict[str, Any] | None = None) -> Any:
    """A field as Minari holds it: T rows, or T + 1 with its final value."""
    leaves = flatten({name: steps[name]})
    ends = {} if final is None else flatten({name: final[name]})
    if final is not None and ends.keys() != leaves.keys():
        raise _DoesNotFitMinari(f"the final {name!r} is nested differently")
    return nest({path: _leaf(path, leaf, ends) for path, leaf in leaves.items()})[name]


def _leaf(path: tuple[Any, ...], column: Any, ends: dict[Any, Any]) -> Any:
    name = quoted(path_name(path))
    if any(key == "." or "/" in str(key) or "\0" in str(key) for key in path):
        raise _DoesNotFitMinari(f"HDF5 cannot name field {name}")
    if isinstance(column, dict | tuple):
        return column
    end = [ends[path]] if path in ends else []
    if isinstance(column := decoded(column), Ragged):
        texts = [*column, *end]
        if all(isinstance(text, str) and "\0" not in text for text in texts):
            return texts
        raise _DoesNotFitMinari(f"{name} is neither text nor an array of one shape on every step")
    if any(isinstance(value, list | dict) for value in end):
        raise _DoesNotFitMinari(f"{name} is an array on every step, and its final value is not")
    rows = [np.asarray(value)[None] for value in end]
    if any(a.dtype.kind not in "biuf" or a.shape[1:] != column.shape[1:] for a in (column, *rows)):
        raise _DoesNotFitMinari(
            f"{name} has a dtype that Minari lacks, or a final value of another shape"
        )
    return np.concatenate([column, *rows]) if rows else column


def _infos(episode: Trajectory) -> dict[str, Any]:
    """Recorded infos and the actor's own fields, as far as HDF5 can show them."""
    infos: dict[str, Any] = {}
    steps, final = episode.steps, episode.final
    sources = [({k: v for k, v in steps.items() if k not in _STANDARD}, final)]
    if isinstance(steps.get("info"), dict):
        sources.append((steps["info"], ends if isinstance(ends := final.get("info"), dict) else {}))
    for columns, finals in sources:
        for name in columns:
            try:
                infos[name] = _field(name, columns, finals if name in finals else None)
            except _DoesNotFitMinari:
                continue  # the remainder has it
    return infos
