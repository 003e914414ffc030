"""Which arrays are images, and how schemas spell a field of encoded ones."""

import re
from typing import NamedTuple

from collector.video import Array

# Our name for each codec, and FFmpeg's. HEVC is never encoded here, and only copied from files.
CODECS = {"h264": "h264", "av1": "av1", "jpeg": "mjpeg", "hevc": "hevc"}
MAX_SIDE = 8192
LEAST_SIDE = 16  # a shorter side, or an odd one, is padded when it is encoded
IMAGES = f"uint8 [H, W], [H, W, C] or [C, H, W], with 1 or 3 channels and sides up to {MAX_SIDE}"

_CHANNELS = (1, 3)
_SPELLING = re.compile(rf"({'|'.join(CODECS)}):([1-9][0-9]{{0,3}}(?:,[1-9][0-9]{{0,3}}){{1,2}})")


def is_image_shape(shape: tuple[int, ...]) -> bool:
    if len(shape) not in (2, 3) or not 0 < min(shape) <= max(shape) <= MAX_SIDE:
        return False
    return len(shape) == 2 or shape[2] in _CHANNELS or shape[0] in _CHANNELS


class ImageForm(NamedTuple):
    """A codec, and the shape of one step's image. As text it is `h264:480,640,3`."""

    codec: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.codec}:{','.join(map(str, self.shape))}"

    @property
    def _has_channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] not in _CHANNELS

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        height, width = self.shape[1:] if self._has_channels_first else self.shape[:2]
        return height, width

    @property
    def pixel_format(self) -> str:
        """FFmpeg's name for what `pixels` gives."""
        is_grey = len(self.shape) == 2 or self.shape[0 if self._has_channels_first else 2] == 1
        return "gray" if is_grey else "rgb24"

    def pixels(self, image: Array) -> Array:
        """A view of an image of this form, as [H, W, 3] or [H, W]."""
        if image.ndim == 2:
            return image
        image = image.transpose(1, 2, 0) if self._has_channels_first else image
        return image[:, :, 0] if image.shape[2] == 1 else image


def image_form(spelling: str) -> ImageForm | None:
    """None for any other kind or type of field."""
    if not (match := _SPELLING.fullmatch(spelling)):
        return None
    shape = tuple(map(int, match[2].split(",")))
    return ImageForm(match[1], shape) if is_image_shape(shape) else None
