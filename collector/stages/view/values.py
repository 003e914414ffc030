"""A user's values as Rerun's archetypes, and a user's names as its entity paths.

Given a value that it cannot show, Rerun warns and logs nothing. These functions raise instead.
Two different lists of names never give the same path.
"""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import rerun as rr

from collector.display import quoted
from collector.errors import InvalidValue
from collector.limits import MAX_NAME_CHARS
from collector.trajectory import Array
from collector.trajectory.dtypes import name_of

COLOR_MODELS = {1: "L", 3: "RGB", 4: "RGBA"}  # by number of channels


def as_array(name: str, value: Any) -> Array:
    """An array of a type that Rerun has. A complex number becomes a last axis of two."""
    try:
        if hasattr(value, "detach"):  # a torch tensor, on any device
            small = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if small else value).numpy(force=True)
        array = np.asarray(value)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidValue(f"{quoted(name)} is not an array: {error}") from error
    if not name_of(array.dtype):
        raise InvalidValue(f"{quoted(name)} is not numeric: {quoted(value)}")
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    return array if issubclass(array.dtype.type, np.number | np.bool_) else array.astype(np.float32)


def as_number(value: Any) -> float | None:
    """The value of a real number, or of an array or tensor that holds just one."""
    try:
        if isinstance(value, Real):
            return float(value)
        return float(as_array("", value).item()) if hasattr(value, "dtype") else None
    except (ValueError, OverflowError):
        return None


def encodable(value: object) -> str:
    """Text with any lone surrogate, as from a file name that is not UTF-8, spelled out."""
    return str(value).encode(errors="backslashreplace").decode()


def tensor(name: str, array: Array) -> rr.Tensor:
    if not array.size:
        raise InvalidValue(f"the tensor {quoted(name)} is empty")
    # A copy, because Rerun would share the caller's memory and read it later, on another thread.
    return rr.Tensor(np.array(array, np.uint8 if array.dtype == bool else None, order="C", ndmin=1))


def image(name: str, array: Array) -> rr.Image:
    """From [height, width], [height, width, channels] or, failing that, channels first."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim == 3 and pixels.shape[2] not in COLOR_MODELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in COLOR_MODELS or not pixels.size:
        raise InvalidValue(
            f"the image {quoted(name)} has the shape {array.shape}, "
            "not a height and a width with 1, 3 or 4 channels"
        )
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    height, width, channels = pixels.shape
    # Given the array, Rerun would take an image one pixel high for a grey one of another shape.
    return rr.Image(
        bytes=pixels.tobytes(),
        width=width,
        height=height,
        color_model=COLOR_MODELS[channels],  # type: ignore[arg-type]
        datatype=pixels.dtype.type,
    )


def _part(name: str) -> str:
    # Rerun escapes punctuation reversibly. But it drops an empty part, keeps `__` for itself and
    # cannot take a lone surrogate, so `~` marks those three, and itself.
    try:
        name.encode()
    except UnicodeEncodeError:
        return "~u" + name.encode("unicode_escape").decode()
    return f"~{name}" if not name or name.startswith(("~", "__")) else name


def entity_path(names: Iterable[str | int]) -> str:
    """A path with one level for each name, whatever the names hold."""
    return rr.new_entity_path([_part(str(name)) for name in names])


def checked_name(name: str) -> str:
    if not isinstance(name, str) or len(name) > MAX_NAME_CHARS:
        raise InvalidValue(
            f"the name {quoted(name)} is not text of {MAX_NAME_CHARS} characters or fewer"
        )
    return name


def named_path(root: str, name: str) -> str:
    """`loss` goes under `root`, `train/loss` is a path of its own, and no name is `root` itself."""
    if "/" not in checked_name(name):
        return entity_path([root, name] if name else [root])
    return entity_path([] if name == "/" else name.removeprefix("/").split("/"))
