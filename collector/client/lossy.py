"""The fields that a client encodes. The actor's thread checks them, and the I/O thread encodes.

Import this only for a client that has such fields: it loads PyAV and pydantic.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal
from urllib.parse import parse_qsl

import numpy as np
from pydantic import Field

from collector.client.columns import NONE, Row, RowField
from collector.client.layout import RowLayout
from collector.display import quoted
from collector.errors import UsageError
from collector.trajectory import Array, FieldPath, LossyImages, Ragged, path_name
from collector.trajectory.dtypes import UINT8, DType
from collector.trajectory.lossy import table_in_order
from collector.trajectory.values import invalid
from collector.transport.options import Options
from collector.video.encoding import ImageEncoder
from collector.video.form import IMAGES, ImageForm, is_image_shape
from collector.wire.changed_words import restore
from collector.wire.codec import ChangedColumn

_X264Preset = Literal[
    "ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower", "veryslow"
]
_KEYINT = Field(4, ge=1, le=1000, description="a number of steps from 1 to 1000")


class _CodecOptions(Options):
    in_ffmpeg: ClassVar[dict[str, tuple[str, ...]]] = {"keyint": ("g",), "q": ("qmin", "qmax")}

    def for_ffmpeg(self) -> dict[str, str]:
        return {key: str(value) for name, value in self for key in self.in_ffmpeg.get(name, [name])}


class _H264Options(_CodecOptions):
    crf: int = Field(23, ge=1, le=51, description="from 1 to 51")
    keyint: int = _KEYINT
    preset: _X264Preset = Field("ultrafast", description="one of x264's, ultrafast to veryslow")


class _Av1Options(_CodecOptions):
    crf: int = Field(30, ge=1, le=63, description="from 1 to 63")
    keyint: int = _KEYINT
    preset: int = Field(11, ge=0, le=13, description="from 0 to 13")


class _JpegOptions(_CodecOptions):
    q: int = Field(3, ge=1, le=31, description="from 1 to 31")


_OPTIONS: dict[str, type[_CodecOptions]] = {
    "h264": _H264Options,
    "av1": _Av1Options,
    "jpeg": _JpegOptions,
}


def encoder_for(name: str, setting: object) -> ImageEncoder:
    """From a setting such as `h264?crf=23`, for the field of that name. Raises `UsageError`."""
    owner = f"lossy field {quoted(name)}"
    codec, _, query = setting.partition("?") if isinstance(setting, str) else ("", "", "")
    if codec not in _OPTIONS:
        raise UsageError(f"{owner} takes 'h264', 'av1' or 'jpeg', not {quoted(setting)}")
    options = _OPTIONS[codec].parse(owner, dict(parse_qsl(query, keep_blank_values=True)))
    encoder = ImageEncoder(codec, options.for_ffmpeg())
    try:  # now, and not when there are steps to lose
        encoder.encode(ImageForm(codec, (16, 16)), [np.zeros((16, 16), np.uint8)])
    except ValueError as error:
        raise UsageError(f"{owner}: this PyAV cannot encode {quoted(setting)}: {error}") from None
    return encoder


def encode_images(encoder: ImageEncoder, column: Array | Ragged | LossyImages) -> LossyImages:
    """From a column of images that have one shape. A lossy one has an image on every step."""
    images: Array | LossyImages
    if isinstance(column, Ragged):
        shape, present = column.shapes[column.present][0].tolist(), column.present
        images = column.values.reshape(-1, *shape)
    else:
        images, present = column, np.ones(len(column), bool)
    form = ImageForm(encoder.codec, images.shape[1:])
    packets = encoder.encode(form, images) if len(images) else []
    table = table_in_order([is_keyframe for _, is_keyframe in packets], present)
    return LossyImages.of_packets(form, [data for data, _ in packets], table)


class LossyFields:
    """A client's `lossy` setting. A field is named as `path_name` spells it.

    Every value is checked by the call that records it, so that encoding cannot fail on it later.
    """

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._encoders = {name: encoder_for(name, setting) for name, setting in settings.items()}
        self._unseen = frozenset(settings)
        self._checked: tuple[RowLayout | None, list[RowField]] = None, []  # the latest

    def encodes(self, path: FieldPath) -> bool:
        return path_name(path) in self._encoders

    # ---- on the actor's thread ----

    def check_step(self, layout: RowLayout, row: Row) -> None:
        checked, items = self._checked
        if layout is not checked:
            self._checked = layout, (items := self._check_layout(layout))
        for item in items:
            if type(cell := row[item.place]) is np.ndarray:  # one of the first shape is bytes
                _check_image(item.path, cell.dtype, item.first_shape)
                raise _changes_shape(item.path, cell.shape, item.first_shape)

    def _check_layout(self, layout: RowLayout) -> list[RowField]:
        """Check the fields of an episode that is recorded by step, and return the lossy ones."""
        items = [item for path, item in layout.fields.items() if self.encodes(path)]
        for item in items:
            if item.kind != "array":
                raise _not_an_image(item.path, item.kind)
            _check_image(item.path, item.dtype, item.first_shape)
        absent = [path for path, blank in layout.blanks.items() if blank.kind == NONE]
        self._check_names([*layout.fields, *absent])
        return items

    def check_forms(self, forms: Mapping[FieldPath, Any]) -> None:
        """Check a vector's fields."""
        for path, form in forms.items():
            if form and self.encodes(path):
                _check_image(path, form.dtype, form.shape)
        self._check_names([path for path, form in forms.items() if form])

    def check_columns(self, leaves: Mapping[FieldPath, Any]) -> None:
        """Check the fields of an episode that is given all at once."""
        columns = {p: c for p, c in leaves.items() if not isinstance(c, dict | tuple) and len(c)}
        for path, column in columns.items():
            if not self.encodes(path):
                continue
            if isinstance(column, np.ndarray):
                _check_image(path, column.dtype, column.shape[1:])
            elif isinstance(column, Ragged) and column.present.any():
                if column.kind != "array":
                    raise _not_an_image(path, column.kind)
                first, *others = dict.fromkeys(map(tuple, column.shapes[column.present].tolist()))
                _check_image(path, column.dtype, first)
                if others:
                    raise _changes_shape(path, others[0], first)
        if columns:
            self._check_names(columns)

    def _check_names(self, paths: Iterable[FieldPath]) -> None:
        """The client's first step must have each name in `lossy`. Later ones may lack a camera."""
        names = list(map(path_name, paths))
        if missing := self._unseen.difference(names):
            raise UsageError(
                f"lossy names the field {quoted(min(missing))}, and the first step has only "
                f"{quoted(names)}. For a camera that has no image yet, give None"
            )
        self._unseen = frozenset()

    # ---- on the I/O thread ----

    def encode(self, steps: Callable[[], Mapping[FieldPath, Any]]) -> dict[FieldPath, Any]:
        """A part's step fields, with the named ones encoded."""
        return {
            path: self.encode_field(path, leaf) if self.encodes(path) else leaf
            for path, leaf in steps().items()
        }

    def encode_field(self, path: FieldPath, leaf: Any) -> Any:
        if isinstance(leaf, ChangedColumn):
            leaf = restore(leaf.changes).reshape(leaf.shape)
        if isinstance(leaf, np.ndarray):  # with no steps, it was not checked
            has_images = leaf.dtype == UINT8 and is_image_shape(leaf.shape[1:])
        else:
            has_images = isinstance(leaf, Ragged) and bool(leaf.present.any())
        return encode_images(self._encoders[path_name(path)], leaf) if has_images else leaf


def _check_image(path: FieldPath, dtype: DType, shape: tuple[int, ...]) -> None:
    if dtype != UINT8 or not is_image_shape(shape):
        raise _not_an_image(path, f"{dtype}{list(shape)}")


def _not_an_image(path: FieldPath, found: str) -> Exception:
    return invalid(
        path,
        f"is {found}, and a lossy field must be {IMAGES}. "
        "Leave depth and float images out of `lossy`, and they are stored exactly",
    )


def _changes_shape(path: FieldPath, shape: tuple[int, ...], before: tuple[int, ...]) -> Exception:
    return invalid(path, f"is lossy, and so cannot change its shape from {before} to {shape}")
