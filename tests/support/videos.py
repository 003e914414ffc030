"""Videos whose frames show their own number, and the frame cache's rules in exact arithmetic."""

import bisect
import math
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Interpolation

from collector import Trajectory
from collector.client.lossy import encode_images, encoder_for
from collector.video.priority import keeping_priority

BITS = 16
SIZE = (16, 128)


def numbered(number):
    """A black or white bar for each bit, which survives lossy coding."""
    bars = (number >> np.arange(BITS) & 1).astype(np.uint8) * 255
    return np.broadcast_to(bars.repeat(SIZE[1] // BITS)[:, None], (*SIZE, 3)).copy()


def number_in(rgb):
    """Of a [3, H, W] frame."""
    bars = rgb.reshape(-1, BITS, rgb.shape[-1] // BITS).mean(axis=(0, 2))
    return int(((bars > 127) << np.arange(BITS)).sum())


def shown(images):
    """The number in each [H, W, 3] image, or None."""
    return [None if image is None else number_in(image.transpose(2, 0, 1)) for image in images]


def lossy_column(numbers, setting="h264"):
    return encode_images(encoder_for("test", setting), np.stack(list(map(numbered, numbers))))


def lossy_episode(numbers, setting="h264", id="e", **labels):
    steps = {"obs": {"front": lossy_column(numbers, setting)}, "t": np.array(numbers)}
    return Trajectory(id=id, actor_id="actor", steps=steps, **labels)


def write_video(
    path, stamps, *, rate=16, codec="libx264", options=None, muxer=None, prepare=None, first=0
):
    """Frame n shows `first + n` at `stamps[n] / rate` seconds. A count stands for even steps."""
    if options is None and codec == "libx264":
        options = {"x264-params": "keyint=24:bframes=3:b-adapt=0:scenecut=0", "preset": "veryfast"}
    with keeping_priority(), av.open(str(path), "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, rate, options, height=SIZE[0], width=SIZE[1])
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(stream)
        for number, stamp in enumerate(range(stamps) if isinstance(stamps, int) else stamps):
            frame = av.VideoFrame.from_ndarray(numbered(first + number))
            frame.pts, frame.time_base = int(stamp), Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_table(path, rows, header="video,time"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows), ""]))
    return path


def plain_decode(path, size):
    """Each frame's exact time from the first, and its upright [3, H, W] pixels."""
    times, pictures = [], []
    scaling = Interpolation.AREA | Interpolation.FULL_CHR_H_INT
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            turns = frame.rotation // 90
            height, width = size[::-1] if turns % 2 else size
            scaled = frame.reformat(width, height, "rgb24", interpolation=scaling).to_ndarray()
            pictures.append(np.rot90(scaled, turns).transpose(2, 0, 1))
            times.append(frame.pts * frame.time_base)
    times.sort()
    return [time - times[0] for time in times], pictures


def expected_frames(time, starts, settings):
    """For an exact `time`, the frame in each slot, or -1."""
    length = Fraction(str(settings.cell_seconds))
    cell = math.floor(time / length)
    return [
        bisect.bisect_right(starts, min(time, (cell + offset + Fraction(quarter, 4)) * length)) - 1
        for offset in settings.offsets
        for quarter in settings.frame_in_cell
    ]
