"""Writing packets into an MP4 file as they are. `reading.py` takes them out of one."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from collector.errors import needs_extra
from collector.video import Array
from collector.video.form import CODECS, ImageForm
from collector.video.order import decoding_delay, shown_order

with needs_extra("video"):
    import av


class Mp4Writer:
    """Lossy fields of one form, end to end at a constant rate. It is whole only after `close`."""

    def __init__(
        self, path: Path, form: ImageForm, rate: int | Fraction, delay: int | None = None
    ) -> None:
        """`delay` is the greatest `decoding_delay` that it takes: by default, the first field's."""
        self.frames = 0
        self._tick = 1 / Fraction(rate)
        self._delay = delay
        self._file = av.open(f"file:{path}", "w", format="mp4")
        height, width = form.size
        self._stream = self._file.add_mux_stream(
            CODECS[form.codec], rate, height=height, width=width
        )

    def add(self, packets: Sequence[bytes], table: Array) -> int | None:
        """Copy a field, and return the frame of its first step. None if it cannot be copied."""
        shown = shown_order(table, len(packets))
        if shown is None or not len(shown):
            return None
        delay = decoding_delay(shown)
        if self._delay is None:
            self._delay = delay
        elif delay > self._delay:
            return None
        keyframes = set(table[:, 0].tolist())
        for number, data in enumerate(packets):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.duration = self._stream, self._tick, 1
            packet.pts = self.frames + int(shown[number])
            packet.dts = self.frames + number - self._delay
            packet.is_keyframe = number in keyframes
            self._file.mux(packet)
        self.frames += len(packets)
        return self.frames - len(table)

    def close(self) -> None:
        self._file.close()


def pixel_format_of(path: Path) -> str | None:
    """FFmpeg's name for it, such as `yuv420p`, in a file that `Mp4Writer` made."""
    with av.open(f"file:{path}", format="mp4") as file:
        return file.streams.video[0].codec_context.pix_fmt
