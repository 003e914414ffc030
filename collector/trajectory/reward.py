"""The one number by which indexes rank an episode.

It is the first of these that holds a number under the key `reward`: the episode's annotations, its
metadata, its `final`, and the sum of its steps. NaN and the infinities cannot be ranked, so they
give None.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from collector.trajectory.mixed import has_values
from collector.trajectory.model import Trajectory
from collector.trajectory.ragged import Ragged

KEY = "reward"


def reward_of(episode: Trajectory) -> float | None:
    return stated_reward(episode.annotations, recorded_reward(episode))


def recorded_reward(episode: Trajectory) -> float | None:
    """Leaves out annotations. It never changes, so an index can store it, and apply them later."""
    given = given_reward(episode)
    return finite(steps_total(episode) if given is None else given)


def given_reward(ending: Trajectory) -> float | None:
    """From the metadata or `final`, so an episode's last part is enough. It may not be finite."""
    stated = ending.metadata.get(KEY)
    return float(stated) if isinstance(stated, int | float) else _total(ending.final.get(KEY))


def steps_total(part: Trajectory) -> float | None:
    """An episode's is the sum of its parts'. It is NaN if the field holds anything but numbers."""
    total = _total(field := part.steps.get(KEY))
    return math.nan if total is None and has_values(field) else total


def stated_reward(values: Mapping[str, Any], otherwise: float | None) -> float | None:
    """The reward in an episode's annotations or metadata, if they have a number for it."""
    stated = values.get(KEY)
    return finite(float(stated)) if isinstance(stated, int | float) else otherwise


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _total(field: Any) -> float | None:
    """The sum of all its numbers. None if it is not a field of real numbers."""
    if isinstance(field, Ragged) and field.kind == "array" and field.present.any():
        field = field.values
    if not isinstance(field, np.ndarray | np.generic | int | float):
        return None
    if (numbers := np.asarray(field)).dtype.kind in "cSUO":
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        return float(numbers.astype(np.float64).sum())
