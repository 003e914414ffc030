"""Exact frames from one video file, or its packets as they are.

Frame n is the n-th that a plain full decode gives. No frame is found by its timestamp, as a seek
can miss. The packets are listed first, without decoding, and the list says which of them a
wanted frame depends on; the others are skipped. Whenever the decoder contradicts the list,
`UnreliableIndex` is raised, and the caller starts again from `Video.scanned`, which decodes
every frame.
"""

from array import array
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import dropwhile, groupby
from pathlib import Path
from typing import Any, Self

import numpy as np

from collector.errors import needs_extra
from collector.video import Array
from collector.video.decoding import PixelConverter, decode_run, prepare
from collector.video.files import UNREADABLE, BadVideo
from collector.video.form import CODECS, ImageForm
from collector.video.timeline import Timeline

with needs_extra("video"):
    import av

# A jump empties the decoder's pipeline, which costs about as much as decoding a few frames.
LONG_GAP_PACKETS = 32

# Self-contained formats only: other demuxers follow playlists, whatever the file is called.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,ivf,nut,gif,yuv4mpegpipe",
    "protocol_whitelist": "file",
}
# Here a packet is one frame with its true timestamp. Elsewhere every frame is decoded and checked.
_EXACT_CONTAINERS = ("mov", "matroska")
_EXACT_CODECS = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores", "ffv1", "png")
# Also the number of frames in flight. With one for each core, the decoder stalls while we scale.
_DECODER_THREADS = 8
# What turns a container's packets into those of a bare video, which has its headers among them.
_TO_BARE = {
    "h264": "h264_mp4toannexb",
    "hevc": "hevc_mp4toannexb",
    "av1": "av1_metadata=td=insert",
    "jpeg": "null",
}


class UnreliableIndex(Exception):
    """The list of packets does not tell which frames the video has."""


@dataclass(frozen=True)
class _Packets:
    """A stream's packets in decoding order."""

    stamps: Array
    keyframes: Array  # positions
    shown: Array  # the position of each frame's packet, in the frames' order
    exact: bool

    def spans(self, frames: Array) -> tuple[Array, Array]:
        """For each frame, the keyframe to decode from, and its own packet."""
        last = self.shown[frames]
        # By timestamp: in an open group, a frame shown before its keyframe needs the group before.
        group = np.searchsorted(self.stamps[self.keyframes], self.stamps[last], side="right") - 1
        return self.keyframes[group], last

    def needed_for(self, frames: Array) -> Array:
        """For each packet, whether to decode it."""
        first, last = self.spans(frames)
        order = np.argsort(first, kind="stable")
        needed = np.zeros(len(self.stamps), bool)
        reached = 0
        for start, stop in zip(first[order].tolist(), (last[order] + 1).tolist(), strict=True):
            needed[start if start - reached >= LONG_GAP_PACKETS else reached : stop] = True
            reached = max(reached, stop)
        return needed


class Video:
    """One video's timeline and frames. Make it with `listed`, or if that fails with `scanned`."""

    def __init__(
        self, path: Path, stream: Any, stamps: Array, last_duration: int, packets: _Packets | None
    ) -> None:
        self._path = path
        self._stamps = stamps
        self._packets = packets
        self.is_scanned = packets is None
        if not last_duration and len(stamps) > 1:
            last_duration = int(np.median(np.diff(stamps)))
        tick = stream.time_base
        span = int(stamps[-1] - stamps[0]) * tick
        rate = Fraction(stream.guessed_rate or 1)
        if span and abs((len(stamps) - 1) / rate - span) >= tick:  # more than the stamps' rounding
            rate = (len(stamps) - 1) / span
        self.timeline = Timeline(
            (stamps - stamps[0]) * float(tick.numerator) / tick.denominator,
            float(span + (last_duration * tick or 1 / rate)),
        )
        self.facts = {
            "width": stream.codec_context.width,
            "height": stream.codec_context.height,
            "rate": round(float(rate), 3),
            "frames": len(stamps),
            "seconds": round(self.timeline.end, 6),
            "codec": stream.codec_context.codec.canonical_name,
        }

    @classmethod
    def listed(cls, path: Path) -> Self:
        """The video as its packets describe it. The counts in headers are often wrong."""
        listing = array("q")
        with _open(path) as (container, stream):
            for packet in _packets(container, stream):
                if packet.pts is None or packet.is_corrupt:
                    raise UnreliableIndex
                listing.extend(
                    (packet.pts, packet.duration or 0, packet.is_keyframe, packet.is_discard)
                )
            stamps, durations, is_keyframe, hidden = np.array(listing).reshape(-1, 4).T
            order = np.argsort(stamps)
            shown = order[hidden[order] == 0]  # an edit list hides some
            if not len(shown) or not np.diff(stamps[shown]).all():
                raise UnreliableIndex
            keyframes = np.flatnonzero(is_keyframe)
            exact = (
                container.format.name.startswith(_EXACT_CONTAINERS)
                and stream.codec_context.codec.canonical_name in _EXACT_CODECS
                and bool(is_keyframe[0] and order[0] == 0 and all(np.diff(stamps[keyframes]) > 0))
            )
            packets = _Packets(stamps, keyframes, shown, exact)
            return cls(path, stream, stamps[shown], int(durations[shown[-1]]), packets)

    @classmethod
    def scanned(cls, path: Path) -> Self:
        """The video as a full decode finds it."""
        stamps, duration = array("q"), 0
        with _open(path) as (container, stream):
            for frame in container.decode(stream):
                if frame.is_corrupt:
                    raise BadVideo(UNREADABLE, f"frame {len(stamps)} is damaged")
                if frame.pts is None and not duration:
                    raise BadVideo(UNREADABLE, f"frame {len(stamps)} has no timestamp")
                stamps.append(stamps[-1] + duration if frame.pts is None else frame.pts)
                duration = frame.duration
            if not stamps:
                raise BadVideo(UNREADABLE, "it has no frames")
            # AVI stamps reordered frames in decoding order. Larger jumps back are damage.
            ordered = np.sort(stamps)
            if (ordered[:-16] > np.array(stamps)[16:]).any():
                raise BadVideo(UNREADABLE, "its timestamps run backwards")
            return cls(path, stream, ordered, duration, None)

    def orient(self) -> None:
        """Make `facts` give the size as shown. Only a decoded frame tells its rotation."""
        with _open(self._path) as (container, stream):
            for frame in container.decode(stream):
                width, height = frame.width, frame.height
                if _Orientation(frame).swap:
                    width, height = height, width
                self.facts["width"], self.facts["height"] = width, height
                self.facts["rotation"] = frame.rotation
                return

    def pictures(self, frames: Array, size: tuple[int, int]) -> Generator[Array, None, None]:
        """These frames, whose numbers ascend, as upright uint8 [3, height, width]."""
        converter, orientation = PixelConverter(), None
        with _open(self._path) as (container, stream):
            for frame in self._decoded(container, stream, frames):
                orientation = orientation or _Orientation(frame)
                pixels = converter.pixels(frame, size[::-1] if orientation.swap else size)
                yield orientation.apply(pixels.transpose(2, 0, 1))

    def copy(self, frames: Array) -> tuple[ImageForm, list[bytes], Array] | None:
        """These frames as the arguments of `LossyImages.of_packets`, with no decoding.

        Their numbers ascend, and may repeat. They are as stored, with no rotation. None if the
        codec or the container allows no copy.
        """
        codec = next((ours for ours, name in CODECS.items() if name == self.facts["codec"]), None)
        if codec is None or self._packets is None or not self._packets.exact:
            return None
        table = np.column_stack(self._packets.spans(frames))
        stamps = self._packets.stamps[table.min() : table.max() + 1].tolist()
        with _open(self._path) as (container, stream):
            form = ImageForm(codec, (stream.codec_context.height, stream.codec_context.width, 3))
            to_bare = av.BitStreamFilterContext(_TO_BARE[codec], stream)
            listed = _packets_at(container, stream, stamps)
            packets = [b"".join(map(bytes, to_bare.filter(packet))) for packet in listed]
        return form, packets, table - table.min()

    def _decoded(self, container: Any, stream: Any, frames: Array) -> Iterator[Any]:
        wanted = np.zeros(len(self._stamps), bool)
        wanted[frames] = True
        if self._packets is None:
            decoded = zip(wanted[: frames[-1] + 1], container.decode(stream), strict=False)
            yield from (frame for keep, frame in decoded if keep)
            return
        # Threads can swallow a decoder's error, but not the frame that then fails to come.
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = _DECODER_THREADS
        due = wanted.copy() if self._packets.exact else np.ones_like(wanted)
        due[0] = True  # it is time 0, so it must be seen to decode
        try:
            fed = _decode(container, stream, self._packets, np.flatnonzero(due))
            yield from (frame for number, frame in self._checked(fed, due) if wanted[number])
        except av.FFmpegError:
            raise UnreliableIndex from None

    def _checked(self, decoded: Iterator[Any], due: Array) -> Iterator[tuple[int, Any]]:
        """Numbered frames. Each is one that was listed, and none that is due is missing."""
        following = 0
        for frame in decoded:
            if frame.pts is None or frame.is_corrupt:
                raise UnreliableIndex
            number = int(np.searchsorted(self._stamps, frame.pts))
            listed = following <= number < len(due) and self._stamps[number] == frame.pts
            if not listed or due[following:number].any():
                raise UnreliableIndex
            following = number + 1
            yield number, frame
        if due[following:].any():
            raise UnreliableIndex


def _decode(container: Any, stream: Any, packets: _Packets, frames: Array) -> Iterator[Any]:
    """At least these frames, in order, from as few packets as is safe."""
    needed = packets.needed_for(frames) if packets.exact else np.ones(len(packets.stamps), bool)
    wanted = np.full(len(needed), not packets.exact)
    wanted[packets.shown[frames]] = True
    positions = range(np.flatnonzero(needed)[-1] + 1)
    listed = zip(positions, _packets(container, stream), strict=False)
    for is_needed, run in groupby(listed, lambda item: needed[item[0]]):
        if is_needed:
            yield from decode_run(stream.codec_context, ((p, wanted[at]) for at, p in run))


def _packets_at(container: Any, stream: Any, stamps: list[int]) -> Iterator[Any]:
    """The consecutive packets that have these stamps. The first is a keyframe.

    A seek only saves reading here: each packet is known by its stamp.
    """
    container.seek(stamps[0], stream=stream)
    packets = dropwhile(lambda packet: packet.pts != stamps[0], _packets(container, stream))
    for stamp in stamps:
        if (packet := next(packets, None)) is None or packet.pts != stamp:
            raise BadVideo(UNREADABLE, f"it lacks the packet that it listed at {stamp}")
        yield packet


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, Any]]:
    """The container, and its first video stream that is not cover art."""
    try:
        with av.open(f"file:{path}", container_options=_OPTIONS, metadata_errors="ignore") as file:
            cover = av.stream.Disposition.attached_pic
            stream = next((s for s in file.streams.video if not s.disposition & cover), None)
            if stream is None or stream.codec_context is None:
                raise BadVideo(UNREADABLE, "it has no video stream in a known codec")
            prepare(stream.codec_context)
            yield file, stream
    except av.FFmpegError as error:
        raise BadVideo(
            UNREADABLE, f"it is damaged or in another format: {error.strerror}"
        ) from None


class _Orientation:
    """The quarter turns and mirrorings of a frame's display matrix, which PyAV does not apply."""

    def __init__(self, frame: Any) -> None:
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else array("i", bytes(matrix))[:5]
        self.swap = abs(b) > abs(a)
        self._down, self._across = (-1 if v < 0 else 1 for v in ((b, c) if self.swap else (d, a)))

    def apply(self, picture: Array) -> Array:
        turned = picture.transpose(0, 2, 1) if self.swap else picture
        return turned[:, :: self._down, :: self._across]
