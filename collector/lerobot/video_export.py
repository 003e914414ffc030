"""One camera's MP4 files. An episode's packets are copied if they can be, and else encoded."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

from collector.client.lossy import encode_images, encoder_for
from collector.lerobot.copying import CopyPlan, KeyframeCutter
from collector.lerobot.mapping import FeaturePlan
from collector.lerobot.names import LONGEST_VIDEO_SECONDS, VIDEO_MEGABYTES, VIDEO_PATH, file_place
from collector.limits import MIB
from collector.trajectory import LossyImages
from collector.video.encoding import ImageEncoder
from collector.video.form import CODECS, ImageForm
from collector.video.mp4 import Mp4Writer, pixel_format_of

_SETTING = "h264?crf=18&preset=veryfast"


class CameraWriter:
    """For each episode: `begin`, `add` for each window, and `end`. An episode is in one file."""

    def __init__(
        self, feature: FeaturePlan, fps: Fraction, new_file: Callable[[str], Path]
    ) -> None:
        self._feature, self._fps, self._new_file = feature, fps, new_file
        self._cutter = KeyframeCutter()
        self._file: Mp4Writer | None = None
        self._files = self._bytes = 0
        self._copy: CopyPlan | None = None  # for the episodes in this file. None: they are encoded
        self._frames = range(0)  # of this episode in its file, as far as it is written
        self._first_file: tuple[Path, ImageForm] | None = None

    @cached_property
    def _encoder(self) -> ImageEncoder:
        return encoder_for(self._feature.name, _SETTING)

    def begin(self, steps: int, copy: CopyPlan | None) -> None:
        frames = steps + (self._file.frames if self._file else 0)
        is_full = frames > LONGEST_VIDEO_SECONDS * self._fps or self._bytes > VIDEO_MEGABYTES * MIB
        if is_full or copy != self._copy:
            self.close()
        self._copy, self._frames = copy, range(0)

    def add(self, window: Any) -> None:
        if self._copy:
            self._write(self._cutter.add(window))
        else:
            self._write([encode_images(self._encoder, window)])

    def end(self) -> dict[str, Any]:
        """The episode's columns of `meta/episodes`."""
        self._write(self._cutter.rest())
        place = file_place(self._files - 1) | {
            "from_timestamp": float(self._frames.start / self._fps),
            "to_timestamp": float(self._frames.stop / self._fps),
        }
        return {f"videos/{self._feature.name}/{key}": value for key, value in place.items()}

    def _write(self, pieces: Iterable[LossyImages]) -> None:
        for piece in pieces:
            file = self._file = self._file or self._open(piece.form)
            first = file.add(piece.packets(), piece.table)
            assert first is not None, "the survey has tried this"
            self._frames = range(self._frames.start if self._frames else first, file.frames)
            self._bytes += piece.nbytes

    def _open(self, form: ImageForm) -> Mp4Writer:
        name = VIDEO_PATH.format(video_key=self._feature.name, **file_place(self._files))
        path = self._new_file(name)
        self._first_file = self._first_file or (path, form)
        self._files, self._bytes = self._files + 1, 0
        return Mp4Writer(path, form, self._fps, self._copy.delay if self._copy else 0)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def info(self, fps: float) -> dict[str, Any]:
        """For `info.json`, once it is closed. As in LeRobot, it describes the first file."""
        assert self._first_file
        path, form = self._first_file
        return {
            "video.height": form.size[0],
            "video.width": form.size[1],
            "video.codec": CODECS[form.codec],
            "video.pix_fmt": pixel_format_of(path),
            "video.is_depth_map": False,
            "video.fps": fps,
            "video.channels": 3,
            "has_audio": False,
        }
