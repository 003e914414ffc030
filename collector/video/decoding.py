"""The one decoder: from packets to frames, and from a frame to pixels.

`reading.py` feeds it from a file, and `decode_steps` from a lossy field.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from collector.errors import DamagedData, needs_extra
from collector.video import Array
from collector.video.form import CODECS, MAX_SIDE, ImageForm

with needs_extra("video"):
    import av
    from av.video.reformatter import Interpolation, VideoReformatter

MAX_PIXELS = MAX_SIDE * MAX_SIDE
# Without colour for every pixel, FFmpeg's scaler takes a short cut that turns white to 253.
_SCALING = Interpolation.AREA | Interpolation.FULL_CHR_H_INT
_IDLE_FORMS = 16  # a decoder keeps a few frames, so this bounds what the idle ones hold


def prepare(decoder: Any) -> None:
    """With no threads, it gives each frame soonest, and survives a fork."""
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    decoder.thread_count = 1


def decode_run(decoder: Any, packets: Iterable[tuple[Any, bool]]) -> Iterator[Any]:
    """The frames of packets that begin at a keyframe. Each comes with whether its frame is wanted.

    Frames that are not wanted may come too. At the end, the decoder is ready for another run.
    """
    # H.264 marks the frames that no other depends on. HEVC's marks hold only within a layer.
    can_skip = decoder.name == "h264"
    for packet, is_wanted in packets:
        decoder.skip_frame = "NONREF" if can_skip and not is_wanted else "DEFAULT"
        yield from decoder.decode(packet)
    yield from decoder.decode(None)
    decoder.flush_buffers()


class PixelConverter:
    """Keeps FFmpeg's scaler from one frame to the next, since making one is slow."""

    def __init__(self) -> None:
        self._scaler = VideoReformatter()

    def pixels(self, frame: Any, size: tuple[int, int], pixel_format: str = "rgb24") -> Array:
        height, width = size
        scaled = self._scaler.reformat(
            frame, width, height, pixel_format, interpolation=_SCALING, threads=1
        )
        return scaled.to_ndarray()


# Opening these costs about as much as decoding a frame, so they are used again. Whoever decodes
# takes one out, which makes this safe from several threads.
_idle: defaultdict[ImageForm, list[tuple[Any, PixelConverter]]] = defaultdict(list)


def decode_steps(
    form: ImageForm, packet_at: Callable[[int], Array], table: Iterable[list[int]]
) -> Iterator[Array]:
    """The pixels for rows of a lossy field's table, which are in the order of their steps.

    They are as `ImageForm.pixels` has them. Raises `DamagedData`.
    """
    try:
        decoder, converter = _idle[form].pop()
    except IndexError:
        decoder, converter = av.CodecContext.create(_decoder_name(form), "r"), PixelConverter()
        prepare(decoder)
    height, width = form.size
    for keyframe, rows in groupby(table, itemgetter(0)):
        for frame in _frames(decoder, packet_at, keyframe, [own for _, own in rows]):
            if frame.height < height or frame.width < width:
                raise DamagedData(f"a lossy field of {form} has a smaller frame")
            pixels = converter.pixels(frame, (frame.height, frame.width), form.pixel_format)
            yield pixels[:height, :width]  # less what the encoder added to an odd size
    if len(_idle) > _IDLE_FORMS:
        _idle.clear()
    _idle[form].append((decoder, converter))


def _decoder_name(form: ImageForm) -> str:
    return "libdav1d" if form.codec == "av1" else CODECS[form.codec]  # FFmpeg's own needs a GPU


def _frames(
    decoder: Any, packet_at: Callable[[int], Array], keyframe: int, wanted: list[int]
) -> Iterator[Any]:
    """The frames of the `wanted` packets, in that order. A frame has its packet's number as pts."""
    due = dict.fromkeys(wanted)
    numbers = range(keyframe, max(wanted) + 1)
    packets = ((_packet(packet_at(number), number), number in due) for number in numbers)
    given = 0
    try:
        for frame in decode_run(decoder, packets):
            while given < len(wanted) and frame.pts == wanted[given] and not frame.is_corrupt:
                given += 1
                yield frame
    except av.FFmpegError as error:
        raise DamagedData(f"a lossy field does not decode: {error.strerror}") from None
    if given < len(wanted):
        raise DamagedData(f"a lossy field's packet {wanted[given]} gives no frame in its turn")


def _packet(data: Array, number: int) -> Any:
    packet = av.Packet(len(data))  # a decoder reads past the end, and this form has room for that
    packet.update(data.tobytes())
    packet.pts = number
    return packet
