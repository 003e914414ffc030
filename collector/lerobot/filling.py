"""`--fill-frames`: LeRobot needs an image on every step, and a camera may drop some."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from collector.client.lossy import encode_images, encoder_for
from collector.trajectory import FieldPath, LossyImages, Trajectory, flatten, nest, path_name
from collector.trajectory.lossy import join_lossy
from collector.trajectory.tree import branches
from collector.video.form import ImageForm


def with_every_frame(
    windows: Iterable[Trajectory], cameras: Mapping[FieldPath, ImageForm]
) -> Iterator[Trajectory]:
    """One episode's windows. A step with no image gets the latest, or black before the first."""
    latest = {path: _black(path, form) for path, form in cameras.items()}
    above = branches(cameras)  # such a dict is a leaf where it is empty
    for window in windows:
        leaves = {path: leaf for path, leaf in flatten(window.steps).items() if path not in above}
        for path, before in latest.items():
            own = leaves.get(path)  # in a window with no image at all, it is not lossy
            pieces = [before, own if isinstance(own, LossyImages) else len(window)]
            both = join_lossy(before.form, pieces)
            shown = np.maximum.accumulate(np.arange(len(both)) * both.present)[1:]
            filled = LossyImages(both.form, both.data, both.sizes, both.table[shown])
            leaves[path], latest[path] = filled, filled[-1:]
        yield replace(window, steps=nest(leaves))


def _black(path: FieldPath, form: ImageForm) -> LossyImages:
    encoder = encoder_for(path_name(path), form.codec)
    return encode_images(encoder, np.zeros((1, *form.shape), np.uint8))
