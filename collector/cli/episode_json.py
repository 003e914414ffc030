"""An episode for `collector show --json`: one object, which is written a step at a time."""

import json
import math
from base64 import b64encode
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np

from collector.cli.shown_episode import ShownEpisode
from collector.trajectory.mixed import plain_value
from collector.trajectory.parts import is_column


def json_lines(episode: ShownEpisode) -> Iterator[str]:
    ending = episode.ending
    others = {"metadata": ending.metadata, "annotations": ending.annotations, "final": ending.final}
    yield "{"
    for key, value in (episode.labels | others).items():
        yield f"  {json.dumps(key)}: {json.dumps(as_json(value))},"
    yield '  "steps": ['
    for count, step in enumerate(_steps(episode), 1):
        yield f"    {json.dumps(step)}{',' * (count < len(episode.steps))}"
    yield "  ]"
    yield "}"


def _steps(episode: ShownEpisode) -> Iterator[dict[str, Any]]:
    for window in episode.windows(episode.steps):
        leaves = episode.leaves(window).items()
        columns = {path: iter(leaf) if is_column(leaf) else repeat(leaf) for path, leaf in leaves}
        for step in range(window.first_step, window.first_step + len(window)):
            values = {path: next(column) for path, column in columns.items()}
            yield {"step": step, "fields": as_json(plain_value((), values) or {})}


def as_json(value: Any) -> Any:
    """With arrays and tuples as lists, bytes in base64, and null for NaN and the infinities."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {k if isinstance(k, str) else str(k): as_json(item) for k, item in value.items()}
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if isinstance(value, complex):
        return as_json({"real": value.real, "imag": value.imag})
    return None if isinstance(value, float) and not math.isfinite(value) else value
