"""Events from trajectories: a step per event, a dict of fields per object, a field per feature."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collector.dataset.locations import StoredAt
from collector.display import quoted
from collector.errors import UsageError
from collector.limits import MAX_FIELDS
from collector.stages.tensorize.check import IDS, STEPS
from collector.stages.tensorize.events import BATCH_BYTES, EventBatch, Feature, Lists
from collector.trajectory import (
    Array,
    Column,
    FieldPath,
    LossyImages,
    Ragged,
    Trajectory,
    flatten,
    path_name,
)
from collector.trajectory.mixed import is_empty, is_json
from collector.trajectory.parts import is_column
from collector.trajectory.tree import branches

_MAX_BATCH_EPISODES = 1024  # each brings Python objects that its bytes do not count


def _leaves(part: Trajectory) -> dict[FieldPath, Any]:
    """A list that is empty all through a part is stored as JSON, for want of a dtype."""
    leaves = flatten(part.steps)
    for path, leaf in leaves.items():
        if is_json(leaf) and is_empty(leaf):
            shapes = np.zeros((len(leaf), 1), np.int64)
            leaves[path] = Ragged("array", np.zeros(0, bool), shapes, leaf.present)
    return leaves


def _lengths(column: Array | Ragged) -> Array:
    """Constituents per step: the first dimension, 1 for a scalar, 0 where absent or empty."""
    if isinstance(column, np.ndarray):
        return np.full(len(column), (*column.shape, 1)[1] if column.size else 0)
    filled = np.diff(column.offsets) > 0
    return filled * (column.shapes[:, 0] if column.shapes.shape[1] else 1)


@dataclass
class _FieldSummary:
    """What one field held, over all episodes. Whether it came as a `Ragged` says nothing, since
    an episode whose lengths happen to be equal has a plain array."""

    rank: int = 0
    lengths: set[int] = field(default_factory=set)  # the least and the most, where present
    inner: set[tuple[int, ...]] = field(default_factory=set)  # shapes of one constituent
    kind: str | None = None  # what it holds, if that is not real numbers

    def add(self, column: Column) -> None:
        if isinstance(column, LossyImages):
            self.kind = "lossy images"
            return
        lengths = _lengths(column)
        if isinstance(column, Ragged):
            if column.kind != "array":
                self.kind = column.kind
            rank, inner = column.shapes.shape[1], column.shapes[lengths > 0, 1:]
            if len(inner):
                self.inner |= {tuple(inner.min(0).tolist()), tuple(inner.max(0).tolist())}
            lengths = lengths[column.present]
        else:
            rank = column.ndim - 1
            if column.size:
                self.inner.add(column.shape[2:])
        if column.dtype.kind == "c":
            self.kind = "complex numbers"
        if len(lengths):
            self.rank = max(self.rank, rank)
            seen = self.lengths | {int(lengths.min()), int(lengths.max())}
            self.lengths = {min(seen), max(seen)}

    @property
    def problem(self) -> str | None:
        if self.kind:
            return f"holds {self.kind}"
        if self.rank > 2:
            return f"has {self.rank} dimensions a step"
        if len(self.inner) > 1:
            return "has rows of different widths"
        if any(shape > (MAX_FIELDS,) for shape in self.inner):
            return f"has rows of over {MAX_FIELDS} values"
        return None

    @property
    def width(self) -> int | None:
        """Of a matrix [constituents, width], each of whose columns is a feature."""
        return None if self.problem else next((s[0] for s in self.inner if s), None)

    @property
    def varies(self) -> bool:
        return len(self.lengths) > 1 and not self.kind

    @property
    def is_list(self) -> bool:
        return self.rank == 1 and not self.kind


class StepEvents:
    """The `Events` of trajectories.

    `parts` is called twice, to survey and to stack, and must give the same both times: episode
    after episode, each whole or in parts of which only the final one has `last`.
    """

    def __init__(
        self, source: StoredAt, parts: Callable[[], Iterable[Trajectory]], accept: str | None
    ) -> None:
        self._source, self._parts = source, parts
        self._fields: dict[FieldPath, _FieldSummary] = {}
        self._places: dict[Feature, tuple[FieldPath, int | None]] = {}  # with a matrix's column
        self._count, id_chars = 0, 1
        for part in parts():
            self._count += len(part)
            id_chars = max(id_chars, len(part.id))
            for path, leaf in _leaves(part).items():
                if is_column(leaf):
                    self._fields.setdefault(path, _FieldSummary()).add(leaf)
        if not self._count:
            raise UsageError(f"{source} has no Parquet file, and no finished episode with a step")
        for path in branches(self._fields):  # a dict that some episode never had
            if path in self._fields and not self._fields[path].lengths:
                del self._fields[path]
        self.extras: Mapping[str, str] = {IDS: f"U{id_chars}", STEPS: "int64"}
        self.aliases: Mapping[str, set[Feature]] = {}
        self.verdict = None if accept is None else self._take_verdict(accept)

    def _take_verdict(self, name: str) -> Feature:
        paths = [path for path in self._fields if path_name(path) == name]
        if len(paths) != 1 or self._fields[paths[0]].width:
            raise UsageError(f"--accept {quoted(name)} is no field of verdicts in {self._source}")
        verdict = Feature("", name)  # no object's name is empty
        self._places[verdict] = paths[0], None
        return verdict

    def _stackable(self) -> Iterator[tuple[FieldPath, _FieldSummary]]:
        verdict = self.verdict and self._places[self.verdict][0]
        return ((path, seen) for path, seen in self._fields.items() if path != verdict)

    def objects(self) -> list[str]:
        """The dicts that have a field of varying length, or nothing but lists.

        If there are none, each top-level field of varying length is an object.
        """
        dicts: dict[FieldPath, list[_FieldSummary]] = {}
        for path, seen in self._stackable():
            dicts.setdefault(path[:-1], []).append(seen)
        outer = branches(dicts)
        paths = [
            path
            for path, fields in dicts.items()
            if path
            and (
                any(seen.varies for seen in fields)
                or (path not in outer and all(seen.is_list for seen in fields))
            )
        ]
        return [path_name(p) for p in paths or (p for p, s in self._stackable() if s.varies)]

    def features(self, name: str) -> list[Feature]:
        found = []
        for path, seen in self._stackable():
            if not name or name not in (path_name(path[:-1]), path_name(path)):
                continue
            digits = len(str((seen.width or 1) - 1))  # so that alphabetical order is theirs
            columns: Sequence[int | None] = range(seen.width) if seen.width else [None]
            for column in columns:
                suffix = "" if column is None else f".{column:0{digits}}"
                found.append(Feature(name, f"{path[-1]}{suffix}"))
                if self._places.setdefault(found[-1], (path, column)) != (path, column):
                    raise UsageError(
                        f"{self._source} has two fields named {quoted(str(found[-1]))}"
                    )
        return found

    def where(self, feature: Feature) -> str:
        return f"{self._source}: field {quoted(path_name(self._places[feature][0]))}"

    def problem(self, feature: Feature) -> str | None:
        return self._fields[self._places[feature][0]].problem

    def count(self, features: Sequence[Feature]) -> int:
        return self._count

    def longest(self, features: Sequence[Feature]) -> int:
        return max(max(self._fields[self._places[f][0]].lengths, default=0) for f in features)

    def batches(self, features: Sequence[Feature], most: int) -> Iterator[EventBatch]:
        """Short episodes share a batch, if their dtypes are equal: a cast could round values."""
        waiting: list[EventBatch] = []
        events = size = 0
        dtypes = None
        for batch in self._episode_batches(features, most):
            own = [lists.values.dtype for lists in batch.features.values()]
            full = events + batch.events > most or size > BATCH_BYTES
            if waiting and (full or own != dtypes or len(waiting) == _MAX_BATCH_EPISODES):
                yield _joined(waiting)
                waiting, events, size = [], 0, 0
            waiting.append(batch)
            dtypes, events = own, events + batch.events
            size += sum(x.values.nbytes for x in batch.features.values()) + batch.extras[IDS].nbytes
        if waiting:
            yield _joined(waiting)

    def _episode_batches(self, features: Sequence[Feature], most: int) -> Iterator[EventBatch]:
        before = 0  # steps of this episode
        for part in self._parts():
            leaves = _leaves(part)
            for start in range(0, len(part), most):
                steps = before + np.arange(start, min(start + most, len(part)))
                lists = {f: self._lists(f, leaves, start, len(steps)) for f in features}
                ids = np.full(len(steps), part.id, self.extras[IDS])
                yield EventBatch(len(steps), lists, {IDS: ids, STEPS: steps})
            before = 0 if part.last else before + len(part)

    def _lists(
        self, feature: Feature, leaves: Mapping[FieldPath, Column], start: int, steps: int
    ) -> Lists:
        path, index = self._places[feature]
        column = leaves.get(path)
        if not isinstance(column, np.ndarray | Ragged):
            return Lists(np.zeros(steps, np.int64), np.zeros(0, bool))
        column = column if steps == len(column) else column[start : start + steps]
        values = column.values if isinstance(column, Ragged) else column.reshape(-1)
        # A copy, as a view would keep all of the episode's other fields in memory.
        return Lists(_lengths(column), values[index :: self._fields[path].width].copy())


def _joined(batches: list[EventBatch]) -> EventBatch:
    features = {
        feature: Lists(
            np.concatenate([batch.features[feature].lengths for batch in batches]),
            np.concatenate([batch.features[feature].values for batch in batches]),
        )
        for feature in batches[0].features
    }
    extras = {name: np.concatenate([p.extras[name] for p in batches]) for name in batches[0].extras}
    return EventBatch(sum(batch.events for batch in batches), features, extras)
