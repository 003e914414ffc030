"""The one encoder: from images to packets that make a video by themselves."""

import os
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from collector.errors import needs_extra
from collector.video import Array
from collector.video.form import LEAST_SIDE, ImageForm
from collector.video.priority import keeping_priority

with needs_extra("video"):
    import av
    from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

# For each codec: FFmpeg's encoder, its pixel format, and the options that are not for users.
_ENCODERS: dict[str, tuple[str, str, dict[str, str]]] = {
    "h264": ("libx264", "yuv420p", {"tune": "zerolatency"}),
    "av1": ("libsvtav1", "yuv420p", {"svtav1-params": "lp=1"}),
    "jpeg": ("mjpeg", "yuvj420p", {}),
}
_RATE = 30  # steps have no times, but an encoder's `crf` depends on a rate, and players need one
_PIXELS_A_THREAD, _MOST_THREADS = 500_000, 4  # x264 divides each large frame among threads


class ImageEncoder:
    """Encodes the images of one field, for one thread. `options` are FFmpeg's."""

    def __init__(self, codec: str, options: Mapping[str, str]) -> None:
        self.codec = codec
        self._name, self._pixel_format, fixed = _ENCODERS[codec]
        self._options = {**fixed, **options}
        self._scaler = VideoReformatter()
        if codec == "av1":  # or it prints twenty lines for each part
            os.environ.setdefault("SVT_LOG", "1")

    def encode(self, form: ImageForm, images: Iterable[Array]) -> list[tuple[bytes, bool]]:
        """A packet for each image, and whether it is a keyframe. The first is one."""
        # Colour is kept for squares of four pixels, so the sides must be even.
        height, width = (max(LEAST_SIDE, side + side % 2) for side in form.size)
        encoder, packets, count = self._open(height, width), [], 0
        for count, image in enumerate(images, 1):
            frame = self._frame(form, image, height, width)
            frame.pts = count - 1
            packets += encoder.encode(frame)
        packets += encoder.encode(None)
        if [packet.pts for packet in packets] != list(range(count)):
            raise RuntimeError(f"{self._name} did not give a packet for each image in turn")
        return [(bytes(packet), packet.is_keyframe) for packet in packets]

    def _open(self, height: int, width: int) -> Any:
        encoder: Any = av.CodecContext.create(self._name, "w")
        encoder.height, encoder.width, encoder.pix_fmt = height, width, self._pixel_format
        encoder.time_base, encoder.framerate = Fraction(1, _RATE), Fraction(_RATE)
        encoder.colorspace = Colorspace.ITU601  # as the scaler converts; players would guess
        encoder.color_range = self._color_range
        encoder.max_b_frames = 0
        encoder.thread_type = "SLICE"
        encoder.thread_count = min(1 + height * width // _PIXELS_A_THREAD, _MOST_THREADS)
        encoder.options = dict(self._options)
        if self.codec == "av1":
            with keeping_priority():
                encoder.open()
        return encoder

    @property
    def _color_range(self) -> ColorRange:
        return ColorRange.JPEG if self.codec == "jpeg" else ColorRange.MPEG

    def _frame(self, form: ImageForm, image: Array, height: int, width: int) -> Any:
        pixels = form.pixels(image)
        if form.size != (height, width):
            margins = [(0, height - form.size[0]), (0, width - form.size[1]), (0, 0)]
            pixels = np.pad(pixels, margins[: pixels.ndim], "edge")
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), form.pixel_format)
        return self._scaler.reformat(
            frame,
            format=self._pixel_format,
            src_color_range=ColorRange.JPEG,
            dst_color_range=self._color_range,
            threads=1,
        )
