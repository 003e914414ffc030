"""Where each feature of each object goes in an event's tensor, and the settings that decide it."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from collector.display import printable, quoted
from collector.errors import UsageError
from collector.stages.tensorize.events import Events, Feature
from collector.trajectory.dtypes import BY_NAME, DType

MAX_EVENT_CELLS = 1 << 22  # constituents times features
DTYPES = [name for name in BY_NAME if not name.startswith(("bool", "complex", "float8"))]


@dataclass(frozen=True)
class TensorLayout:
    """One event's tensor: a row for each constituent, and a column for each feature."""

    sizes: dict[str, int]  # by object, in the order of the constituent axis
    features: list[Feature]
    dtype: DType

    @cached_property
    def names(self) -> list[str]:
        """The feature axis."""
        return sorted({feature.name for feature in self.features})

    @cached_property
    def shape(self) -> tuple[int, int]:
        return sum(self.sizes.values()), len(self.names)

    @cached_property
    def origins(self) -> dict[Feature, tuple[int, int]]:
        """The row and column of each feature's first constituent in an event's tensor."""
        rows = dict(zip(self.sizes, accumulate(self.sizes.values(), initial=0), strict=False))
        columns = {name: column for column, name in enumerate(self.names)}
        return {f: (rows[f.object], columns[f.name]) for f in self.features}

    def feature_map(self) -> dict[str, dict[str, list[int]]]:
        positions: dict[str, dict[str, list[int]]] = {name: {} for name in self.sizes}
        width = len(self.names)
        for (name, feature), (row, column) in self.origins.items():
            positions[name][feature] = [(row + i) * width + column for i in range(self.sizes[name])]
        return positions

    def to_json(self) -> dict[str, Any]:
        objects = {
            name: {"size": size, "features": [f.name for f in self.features if f.object == name]}
            for name, size in self.sizes.items()
        }
        return {"dtype": self.dtype.name, "features": self.names, "objects": objects}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        objects = stored["objects"]
        return cls(
            {name: entry["size"] for name, entry in objects.items()},
            [Feature(name, f) for name, entry in objects.items() for f in entry["features"]],
            BY_NAME[stored["dtype"]],
        )


@dataclass(frozen=True, kw_only=True)
class TensorSettings:
    """Everything but the input that the result depends on."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    objects: Iterable[str] = ()
    exclude: Iterable[str] = ()
    accept: str | None = None
    dtype: str | None = None
    like: TensorLayout | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.sizes, Mapping):
            raise UsageError(f"sizes maps objects' names to sizes, and is not {quoted(self.sizes)}")
        for name, size in self.sizes.items():
            if not isinstance(size, numbers.Integral) or size < 1:
                raise UsageError(f"--size of {quoted(name)} must be 1 or more, not {quoted(size)}")
        if self.dtype is not None and self.dtype not in DTYPES:
            raise UsageError(f"--dtype {quoted(self.dtype)} is not one of {', '.join(DTYPES)}")
        if self.like and (self.objects or self.exclude):
            raise UsageError("--like decides the objects: leave out --object and --exclude")

    def to_json(self) -> dict[str, Any]:
        return {
            "sizes": {name: int(size) for name, size in self.sizes.items()},
            "objects": sorted(set(self.objects)),
            "exclude": sorted(set(self.exclude)),
            "accept": self.accept,
            "dtype": self.dtype,
            "like": self.like and self.like.to_json(),
        }


@dataclass(frozen=True)
class TensorPlan:
    layout: TensorLayout
    present: list[Feature]  # those of the layout that this input has
    warnings: list[str]


def plan(events: Events, settings: TensorSettings, source: object) -> TensorPlan:
    """Decide the layout. This reads the objects whose size is not given."""
    planned = (
        _plan_like(events, settings, settings.like)
        if settings.like
        else _plan_from_input(events, settings, source)
    )
    constituents, features = planned.layout.shape
    if constituents * features > MAX_EVENT_CELLS:
        largest = max(planned.layout.sizes, key=planned.layout.sizes.__getitem__)
        raise UsageError(
            f"an event of {constituents:,} constituents and {features:,} features is over the "
            f"limit of {MAX_EVENT_CELLS:,} values: give {quoted(largest)} a smaller --size"
        )
    if events.verdict is None:
        planned.warnings.append(
            "there is no L1bit.parquet and no --accept: every event is accepted"
        )
    return planned


def _plan_from_input(events: Events, settings: TensorSettings, source: object) -> TensorPlan:
    chosen: dict[str, list[Feature]] = {}
    unused = set(settings.exclude)
    for name in sorted(set(settings.objects) or events.objects()):
        if not (features := events.features(name)):
            raise _unknown("--object", name, source, events.objects())
        for feature in sorted(features):
            spellings = {name, feature.name, str(feature)}
            unused -= spellings
            is_aliased = any(feature in events.aliases.get(word, ()) for word in settings.exclude)
            if spellings.isdisjoint(settings.exclude) and not is_aliased:
                _check(events, feature)
                chosen.setdefault(name, []).append(feature)
    if unused := unused.difference(events.aliases):
        raise UsageError(f"--exclude {quoted(min(unused))} is no object or feature of {source}")
    if not chosen:
        raise UsageError(f"{source} has no object to stack: name one with --object")
    if unknown := settings.sizes.keys() - chosen.keys():
        raise _unknown("--size", min(unknown), source, chosen)
    sizes = {
        name: int(settings.sizes.get(name) or max(1, events.longest(features)))
        for name, features in chosen.items()
    }
    present = [feature for features in chosen.values() for feature in features]
    return TensorPlan(
        TensorLayout(sizes, present, BY_NAME[settings.dtype or "float32"]), present, []
    )


def _plan_like(events: Events, settings: TensorSettings, like: TensorLayout) -> TensorPlan:
    for name, size in settings.sizes.items():
        if like.sizes.get(name) != size:
            raise UsageError(f"--size {quoted(name)}={size} is not in the layout of --like")
    offered = {f for name in {*like.sizes, *events.objects()} for f in events.features(name)}
    present = [feature for feature in like.features if feature in offered]
    if not present:
        raise UsageError(f"the input has no feature of --like, which has {listing(like.features)}")
    for feature in present:
        _check(events, feature)
    warnings = []
    if lacking := set(like.features) - offered:
        warnings.append(f"masked, as the input lacks them and --like has them: {listing(lacking)}")
    if surplus := offered - set(like.features):
        warnings.append(f"left out, as --like does not have them: {listing(surplus)}")
    dtype = BY_NAME[settings.dtype] if settings.dtype else like.dtype
    return TensorPlan(TensorLayout(like.sizes, like.features, dtype), present, warnings)


def _check(events: Events, feature: Feature) -> None:
    if problem := events.problem(feature):
        raise UsageError(
            f"{events.where(feature)} {problem}, which cannot be stacked: "
            f"leave it out with --exclude {quoted(str(feature))}"
        )


def _unknown(flag: str, name: str, source: object, known: Iterable[str]) -> UsageError:
    return UsageError(
        f"{flag} {quoted(name)} is not among the objects of {source}: {listing(known)}"
    )


def listing(names: Iterable[object]) -> str:
    return printable(", ".join(sorted(map(str, names))), 300) or "none"
