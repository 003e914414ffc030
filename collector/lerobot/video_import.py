"""A camera's frames for one episode, as a lossy field. The packets are copied, not decoded."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np

from collector.client.lossy import encode_images, encoder_for
from collector.display import quoted
from collector.errors import DamagedData
from collector.lerobot.folder import refuse_pointer
from collector.trajectory import Array, LossyImages
from collector.trajectory.lossy import join_lossy
from collector.video.files import BadVideo, check_whole
from collector.video.reading import UnreliableIndex, Video

_SETTING = "h264?crf=18"  # for video that cannot be copied
_IMAGES_AT_ONCE = 16


class CameraReader:
    """It keeps the list of the latest file's packets, since in v3 many episodes share a file."""

    def __init__(self, camera: str, fps: float, warn: Callable[[str], None]) -> None:
        self._camera, self._fps, self._warn = camera, fps, warn
        self._latest: tuple[Path, Video] | None = None

    def read(self, path: Path, start: float, timestamps: Array) -> LossyImages:
        """The frames at `timestamps`, which count from `start` seconds. Raises `DamagedData`."""
        try:
            try:
                return self._read(path, start, timestamps)
            except UnreliableIndex:
                self._latest = path, Video.scanned(path)
                return self._read(path, start, timestamps)
        except BadVideo as error:
            refuse_pointer(path)
            raise DamagedData(f"{path}: {error.reason}: {error}") from None

    def _read(self, path: Path, start: float, timestamps: Array) -> LossyImages:
        if self._latest is None or self._latest[0] != path:
            check_whole(path)
            self._latest = path, Video.listed(path)
        video = self._latest[1]
        frames = self._frames_at(video, start, timestamps)
        if frames[-1] >= (count := len(video.timeline.starts)):
            raise DamagedData(f"{path} has {count} frames, and the episode needs {frames[-1] + 1}")
        copied = video.copy(frames)
        return LossyImages.of_packets(*copied) if copied else self._encoded(video, frames)

    def _frames_at(self, video: Video, start: float, timestamps: Array) -> Array:
        timeline, times = video.timeline, start + timestamps
        frames = timeline.nearest(times)
        are_in_order = frames.max() < len(timeline.starts) and (np.diff(frames) >= 0).all()
        if are_in_order and (abs(timeline.starts[frames] - times) < 0.25 / self._fps).all():
            return frames
        by_row: Array = timeline.nearest(np.array([start])) + np.arange(len(times))
        if by_row[-1] < len(timeline.starts):
            self._warn(
                f"some timestamps are not the times of frames of {quoted(self._camera)}: "
                "in those episodes, each row takes the next frame"
            )
        return by_row

    def _encoded(self, video: Video, frames: Array) -> LossyImages:
        self._warn(
            f"{quoted(self._camera)} has {video.facts['codec']} video that cannot be copied, "
            "so it is encoded again as H.264"
        )
        video.orient()
        distinct, places = np.unique(frames, return_inverse=True)
        pictures = video.pictures(distinct, (video.facts["height"], video.facts["width"]))
        encoder, pieces = encoder_for(self._camera, _SETTING), []
        while some := list(islice(pictures, _IMAGES_AT_ONCE)):
            pieces.append(encode_images(encoder, np.stack(some).transpose(0, 2, 3, 1)))
        whole = join_lossy(pieces[0].form, pieces)
        return LossyImages(whole.form, whole.data, whole.sizes, whole.table[places])
