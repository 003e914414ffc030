"""From what a Minari file stores to the values of a space, the same for every format and release.

A dataset does not reliably say how it was written: one from before 0.5.3 has raw images, one from
0.5.3 has JPEG, and neither mentions it. So what is stored decides.
"""

import io
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from PIL import Image

from collector.trajectory import Array, Column, Ragged
from collector.trajectory.dtypes import name_of


def in_space(stored: Any, space: Space[Any] | None, rows: int) -> Any:
    """The stored tree with the space's tuples and shapes, and with its images decoded.

    `rows` is the number of values that it should hold. `space` is None if the dataset states none.
    """
    if isinstance(stored, dict):
        return _branch(stored, space, rows)
    if space is None or space.shape is None:
        return stored
    if rows == 1 and stored.shape == space.shape:
        return stored[None]  # Minari 0.5.0 gave a lone action no axis of steps
    if _holds_jpeg(stored, space):
        return _decoded(stored, space.shape)
    if stored.shape[1:] == (np.prod(space.shape),) and space.shape:  # Arrow's flat rows
        return stored.reshape(len(stored), *space.shape)
    return stored


def _branch(stored: dict[str, Any], space: Space[Any] | None, rows: int) -> Any:
    if isinstance(space, spaces.Dict):
        named = _with_slashes(stored, space)
        return {key: in_space(item, space.spaces.get(key), rows) for key, item in named.items()}
    if isinstance(space, spaces.Tuple):
        prefix = "" if "0" in stored else "_index_"  # Arrow's names, and HDF5's
        return tuple(in_space(stored[f"{prefix}{i}"], s, rows) for i, s in enumerate(space))
    if "_index_0" in stored:
        return tuple(in_space(stored[f"_index_{i}"], None, rows) for i in range(len(stored)))
    return {key: in_space(item, None, rows) for key, item in stored.items()}


def _with_slashes(stored: dict[str, Any], space: spaces.Dict) -> dict[str, Any]:
    """HDF5 takes a key such as "arm/joints" for a path, and stores a group in a group."""
    named: dict[str, Any] = {}
    for key, item in stored.items():
        if key not in space.spaces and isinstance(item, dict):
            named |= _with_slashes({f"{key}/{name}": part for name, part in item.items()}, space)
        else:
            named[key] = item
    return named


def _holds_jpeg(stored: Array, space: Space[Any]) -> bool:
    if len(space.shape or ()) < 2 or space.dtype != np.uint8:
        return False
    # HDF5 makes a matrix of JPEG files that all happen to have one length.
    is_matrix = stored.ndim == 2 and stored.shape[1] != np.prod(space.shape or ())
    return stored.dtype == object or is_matrix


def _decoded(files: Array, shape: tuple[int, ...]) -> Array:
    images = np.empty((len(files), *shape), np.uint8)
    for step, file in enumerate(files):
        try:
            images[step] = np.asarray(Image.open(io.BytesIO(file), formats=["JPEG"])).reshape(shape)
        except (OSError, TypeError, ValueError):
            raise ValueError(f"its image {step} is not a JPEG of shape {shape}") from None
    return images


def to_column(values: Array) -> Column | None:
    """None unless there is a number, an array or a text for each row."""
    if not values.ndim:
        return None
    if values.dtype.kind not in "OSU":
        native = values.astype(values.dtype.newbyteorder("="), copy=False)
        return native if name_of(native.dtype) else None
    if not all(isinstance(item, str | bytes) for item in values):
        return None
    try:  # HDF5 gives text as bytes
        texts = [item if isinstance(item, str) else item.decode() for item in values]
    except UnicodeDecodeError:
        return Ragged.of_strings("bytes", list(values))
    return Ragged.of_strings("text", [text.encode() for text in texts])
