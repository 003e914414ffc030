"""`--fill-frames`: LeRobot needs an image on every step, and a camera may drop some."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from collector.limits import MIB
from collector.trajectory import Array, FieldPath, LossyImages, Trajectory, flatten, nest, path_name
from collector.trajectory.lossy import join_lossy
from collector.trajectory.parts import is_column, some_steps
from collector.trajectory.ragged import Column
from collector.trajectory.tree import branches
from collector.video.form import ImageForm

_VALUES_AT_ONCE = 8 * MIB  # of exact images, of which each repeat takes memory


def with_every_frame(
    windows: Iterable[Trajectory], cameras: Mapping[FieldPath, ImageForm]
) -> Iterator[Trajectory]:
    """One episode's windows. A step with no image gets the latest, or black before the first."""
    latest = {path: _black(path, form) for path, form in cameras.items()}
    above = branches(cameras)  # such a dict is a leaf where it is empty
    if values := sum(math.prod(form.shape) for form in cameras.values() if not form.codec):
        windows = _shortened(windows, max(1, _VALUES_AT_ONCE // values))
    for window in windows:
        leaves = {path: leaf for path, leaf in flatten(window.steps).items() if path not in above}
        for path, before in latest.items():
            own = leaves[path] if is_column(leaves.get(path)) else None
            filled: Array | LossyImages
            if isinstance(before, LossyImages):
                filled = _fill_lossy(before, own, len(window))
            else:
                filled = _fill_exact(before, own, len(window))
            leaves[path], latest[path] = filled, filled[-1:]
        yield replace(window, steps=nest(leaves))


def _shortened(windows: Iterable[Trajectory], most_steps: int) -> Iterator[Trajectory]:
    for window in windows:
        for start in range(0, len(window), most_steps):
            yield some_steps(window, range(start, min(start + most_steps, len(window))))


def _fill_lossy(before: LossyImages, own: Column | None, steps: int) -> LossyImages:
    """In a window with no image at all, the field is not lossy."""
    both = join_lossy(before.form, [before, own if isinstance(own, LossyImages) else steps])
    shown = np.maximum.accumulate(np.arange(len(both)) * both.present)[1:]
    return LossyImages(both.form, both.data, both.sizes, both.table[shown])


def _fill_exact(before: Array, own: Column | None, steps: int) -> Array:
    images = [before[0]]
    for image in [None] * steps if own is None else own:
        images.append(images[-1] if image is None else image)
    return np.stack(images[1:])


def _black(path: FieldPath, form: ImageForm) -> Array | LossyImages:
    """A column of one step."""
    image = np.zeros((1, *form.shape), np.uint8)
    if not form.codec:
        return image
    from collector.client.lossy import encode_images, encoder_for  # only video needs PyAV

    return encode_images(encoder_for(path_name(path), form.codec), image)
