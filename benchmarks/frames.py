"""The frame cache against decord, on one video.

    python -m benchmarks.frames [--tiny]

decord runs in an environment of its own, which is made under .tools/ on first use. `--tiny` leaves
it out. Every method runs in a fresh process, and is timed after its imports. The cache's time runs
from the table to a synced folder; decord only fetches the frames into memory.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation
from numpy.typing import ArrayLike

from benchmarks.environments import python_with
from collector.stages.frames import FrameCache
from collector.stages.frames.from_videos import from_videos
from collector.stages.frames.settings import VideoSettings

RATE, WIDTH, HEIGHT = 16, 640, 360
SETTINGS = VideoSettings()
DECORD = """
import json, sys, time
import decord, numpy as np

video, mode, wanted, height, width, out = json.load(sys.stdin)
wanted = np.array(wanted)
started = time.perf_counter()
reader = decord.VideoReader(video, width=width, height=height)
if mode == "sample":
    frames = [reader.get_batch(sample).asnumpy() for sample in wanted]
else:
    distinct = np.unique(wanted)
    frames = reader.get_batch(distinct).asnumpy()
print(time.perf_counter() - started)
np.save(out, frames[-1] if mode == "sample" else frames[np.searchsorted(distinct, wanted[-1])])
"""


def write_video(path: Path, seconds: int) -> None:
    """A textured scene that pans, with a block that crosses it, at x264's default settings."""
    coarse = np.random.default_rng(0).integers(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    scene = av.VideoFrame.from_ndarray(coarse).reformat(WIDTH, HEIGHT).to_ndarray()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=RATE, width=WIDTH, height=HEIGHT)
        for number in range(seconds * RATE):
            picture = np.roll(scene, (number, 3 * number), (0, 1))
            left = 7 * number % (WIDTH - 80)
            picture[140:220, left : left + 80] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode(None))


def frames_of(times: list[float]) -> list[list[int]]:
    return [[4 * (int(t * 4) + offset) + 2 for offset in SETTINGS.offsets] for t in times]


def anonymous_bytes() -> int:
    match = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else 0


def build_cache(video: Path, times: list[float], out: Path, watch: bool) -> tuple[float, int]:
    """The seconds taken, and with `watch` the peak of anonymous memory."""
    table = out.with_suffix(".csv")
    table.write_text("video,time\n" + "".join(f"{video.name},{t}\n" for t in times))
    time.sleep(0.05)  # a table written this instant is hashed only once the file clock has ticked
    peak, done = 0, threading.Event()

    def sample_memory() -> None:
        nonlocal peak
        while watch and not done.wait(0.002):
            peak = max(peak, anonymous_bytes())

    threading.Thread(target=sample_memory, daemon=True).start()
    started = time.perf_counter()
    from_videos(table, video.parent, out, SETTINGS)
    seconds = time.perf_counter() - started
    done.set()
    return seconds, peak


def run_cache(video: Path, times: list[float], out: Path, watch: bool = False) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(build_cache, video, times, out, watch).result()


def run_decord(python: Path, video: Path, times: list[float], mode: str) -> float:
    last, wanted = video.with_name("last.npy"), frames_of(times)
    request = json.dumps([str(video), mode, wanted, *SETTINGS.size, str(last)])
    output = subprocess.check_output([python, "-c", DECORD], input=request.encode())
    # Its scaler is another, so its pixels differ. They must still be nearest to the right frames.
    candidates = np.array(wanted[-1]) + np.array([[-1], [0], [1]])
    plain, theirs = decode_plainly(video, candidates), np.load(last).astype(int)
    before, same, after = (np.abs(theirs - [plain[n] for n in row]).mean() for row in candidates)
    if same >= min(before, after):
        sys.exit(f"decord gave other frames than {wanted[-1]}")
    return float(output)


def decode_plainly(video: Path, numbers: ArrayLike) -> dict[int, np.ndarray]:
    """Those frames at the cache's size, from a full decode."""
    needed, (height, width) = set(np.ravel(numbers)), SETTINGS.size
    scaling = Interpolation.AREA | Interpolation.FULL_CHR_H_INT
    with av.open(str(video)) as container:
        return {
            number: frame.reformat(width, height, "rgb24", interpolation=scaling).to_ndarray()
            for number, frame in enumerate(container.decode(video=0))
            if number in needed
        }


def check(video: Path, times: list[float], out: Path) -> None:
    """Every slot equals the frame that a plain full decode gives."""
    wanted = frames_of(times)
    plain = decode_plainly(video, wanted)
    for sample, numbers in zip(FrameCache(out), wanted, strict=True):
        if not np.array_equal(sample["rgb"].transpose(0, 2, 3, 1), [plain[n] for n in numbers]):
            sys.exit(f"the cache has the wrong pixels for frames {numbers}")


def measure(folder: Path, tiny: bool) -> None:
    peer = None if tiny else python_with("decord", "decord==0.6.0")
    seconds, video = 4 if tiny else 60, folder / "moving.mp4"
    write_video(video, seconds)
    times = np.arange(2, seconds, 0.5).tolist()
    runs: dict[str, list[float]] = {}
    for turn in range(1 if tiny else 3):
        out = folder / f"cache-{turn}"
        runs.setdefault("collector frames", []).append(run_cache(video, times, out)[0])
        for mode, name in {"batch": "in one sorted batch", "sample": "sample by sample"}.items():
            if peer:
                theirs = run_decord(peer, video, times, mode)
                runs.setdefault(f"decord, {name}", []).append(theirs)
    check(video, times, out)
    ours = statistics.median(runs["collector frames"])
    print(
        f"{len(times)} samples; medians\n{'':30}{'seconds':>8}{'samples/s':>11}{'time ratio':>12}"
    )
    for name, taken in runs.items():
        median = statistics.median(taken)
        print(f"{name:30}{median:8.3f}{len(times) / median:11.0f}{median / ours:12.2f}")
    peaks = {
        len(some): run_cache(video, some, folder / f"memory-{len(some)}", watch=True)[1]
        for some in (times, np.linspace(2, seconds, 10 * len(times), endpoint=False).tolist())
    }
    for count, peak in peaks.items():
        print(f"peak anonymous memory at {count} samples: {peak / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a short video, and no decord")
    tiny = parser.parse_args().tiny
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), tiny)


if __name__ == "__main__":
    main()
