"""How a field is shown, which its type and shape decide."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import rerun as rr

from collector.display import format_size
from collector.stages.view import values
from collector.stages.view.recording import Recording
from collector.trajectory import Array, Column, Ragged

Kind: TypeAlias = Literal["lines", "image", "tensor", "text"]

MAX_LINES = 64  # a wider vector is unreadable as a plot
_MIN_FLOAT_IMAGE = 16  # pixels a side; a smaller [n, m, 3] of floats is more likely coordinates
_ROWS = 16_384  # of lines in one chunk, which is the unit that the viewer loads and drops


def _kind(array: Array) -> Kind:
    if array.ndim <= 1:
        return "lines" if array.size <= MAX_LINES else "tensor"
    if array.ndim == 3 and array.shape[2] in values.COLOR_MODELS:
        sides = array.shape[:2]
    elif array.ndim == 3 and array.shape[0] in (1, 3):  # 4 in front is a stack of frames
        sides = array.shape[1:]
    else:
        return "image" if array.ndim == 2 and array.dtype == np.uint8 else "tensor"
    return "image" if array.dtype == np.uint8 or min(sides) >= _MIN_FLOAT_IMAGE else "tensor"


def draw_value(
    recording: Recording, path: str, value: Any, times: Mapping[str, int], kind: Kind | None = None
) -> Kind | None:
    """Log one step's value. Returns how it is shown, or `None` if there is nothing to show."""
    if isinstance(value, str | bytes):
        text = value if isinstance(value, str) else f"{format_size(len(value))}: {value[:64]!r}"
        recording.log(path, rr.TextLog(text), times, len(text))
        return "text"
    if value is None or not (array := values.as_array(path, value)).size:
        return None
    kind = kind or _kind(array)
    if kind == "lines":
        recording.log(path, rr.Scalars(array.astype(np.float64)), times, array.nbytes)
    else:
        make = values.image if kind == "image" else values.tensor
        recording.log(path, make(path, array), times, array.nbytes)
    return kind


def draw_column(
    recording: Recording, path: str, column: Column, first_step: int, episode: int
) -> Kind | None:
    """Log a field of an episode, from `first_step` on. A step that lacks it gets no row."""
    steps = np.arange(first_step, first_step + len(column))
    kind: Kind | None = None
    if isinstance(column, Ragged) and column.kind == "array":
        shapes = column.shapes[column.present]
        if len(shapes) and (shapes == shapes[0]).all():
            steps, column = steps[column.present], column.values.reshape(len(shapes), *shapes[0])
        elif shapes.shape[1] == 1:
            kind = "tensor"  # tokens or entities, whose places are no series
    if isinstance(column, np.ndarray):
        if not column.size:
            return None
        if _kind(values.as_array(path, column[0])) == "lines":
            _draw_lines(recording, path, column, steps, episode)
            return "lines"
    shown = None
    for step, value in zip(steps.tolist(), column, strict=True):
        times = {"step": step, "episode": episode}
        shown = draw_value(recording, path, value, times, kind) or shown
    return shown


def _draw_lines(recording: Recording, path: str, column: Array, steps: Array, episode: int) -> None:
    for start in range(0, len(column), _ROWS):
        cut = slice(start, start + _ROWS)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            rows = (
                values.as_array(path, column[cut]).astype(np.float64).reshape(len(steps[cut]), -1)
            )
        times = [
            rr.TimeColumn("step", sequence=steps[cut]),
            rr.TimeColumn("episode", sequence=np.full(len(rows), episode)),
        ]
        lines = rr.Scalars.columns(scalars=rows.ravel()).partition(
            np.full(len(rows), rows.shape[1])
        )
        recording.stream.send_columns(path, times, lines, strict=True)
        recording.count(rows.nbytes)
