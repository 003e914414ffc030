"""Two noisy cameras at 30 Hz: what lossy fields save, and what they cost the actor and a reader.

The images are frames of a video, with Gaussian noise. The actor keeps to the clock, with a real
collector behind it. The yardstick for `step` is a copy of the same images, timed at the same pace.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import deque
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

import collector
from collector.trajectory import Array

SIZE, RATE, NOISE = (480, 640), 30, 3
CAMERAS = ("front", "wrist")
_FRAMES = 120  # of the video, for each camera. They are played forth and back.
_PUBLIC_VIDEO = "lerobot/g1_v30/videos/observation.images.cam_high/chunk-000/file-000.mp4"


class ActorCost(NamedTuple):
    step_ratio: float  # to a copy
    cores: float
    seconds_behind: float  # from the last step's due time to its acknowledgement


def frames_of(path: Path, count: int) -> Array:
    with av.open(str(path)) as file:
        frames = islice(file.decode(video=0), count)
        height, width = SIZE
        return np.stack([f.to_ndarray(width=width, height=height, format="rgb24") for f in frames])


def waves(count: int) -> Array:
    """Stands in for a video, to check that this runs."""
    t, y, x, channel = np.indices((count, *SIZE, 3), np.float32, sparse=True)
    return (128 + 50 * np.sin((x + 3 * t) / 19 + channel) + 50 * np.sin(y / 31)).astype(np.uint8)


def with_noise(clean: Array) -> Array:
    random = np.random.default_rng(0)
    for image in clean:
        image[:] = (image + NOISE * random.standard_normal(image.shape)).round().clip(0, 255)
    return clean


def images_at(images: Array, step: int) -> dict[str, Array]:
    each = len(images) // len(CAMERAS)
    place = each - 1 - abs(step % (2 * each - 2) - each + 1)
    return {name: images[number * each + place] for number, name in enumerate(CAMERAS)}


def record(folder: Path, images: Array, setting: str, steps: int) -> ActorCost:
    lossy = {f"obs.{name}": setting for name in CAMERAS}
    action, ours, copies = np.zeros(7, np.float32), [], []
    with collector.serve(folder) as server, collector.Client(server.url, lossy=lossy) as client:
        episode = client.episode()
        kept: deque[list[Array]] = deque(maxlen=9)  # as long as a part keeps its own
        started, cpu = time.monotonic(), time.process_time()
        for step in range(steps):
            time.sleep(max(0, started + step / RATE - time.monotonic()))
            obs, others = images_at(images, step), images_at(images, step + _FRAMES // 2)
            before = time.thread_time()
            episode.step(obs=obs, action=action)
            between = time.thread_time()
            kept.append([image.copy() for image in others.values()])
            ours.append(between - before)
            copies.append(time.thread_time() - between)
        episode.end()
        client.flush()
        seconds, cpu = time.monotonic() - started, time.process_time() - cpu - sum(copies)
    ratio = statistics.mean(ours) / statistics.mean(copies)
    return ActorCost(ratio, cpu / (steps / RATE), seconds - (steps - 1) / RATE)


def _psnr(folder: Path, images: Array) -> float:
    (episode,) = collector.read(folder)
    errors = [
        np.mean(np.square(image - images_at(images, step)[name].astype(np.float32)))
        for name in CAMERAS
        for step, image in enumerate(episode.steps["obs"][name])
    ]
    return float(10 * np.log10(255**2 / np.mean(errors)))


def _sample_milliseconds(folder: Path, count: int) -> float:
    """CPU for a random step, with both its images."""
    steps = collector.torch.StepDataset(folder)
    chosen = np.random.default_rng(0).integers(len(steps), size=count).tolist()
    started = time.process_time()
    for number in chosen:
        steps[number]
    return 1000 * (time.process_time() - started) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that it runs")
    parser.add_argument("--video", type=Path, help="by default, one in COLLECTOR_TEST_DATA")
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("settings", nargs="*", default=["h264", "av1", "jpeg"])
    options = parser.parse_args()
    path = options.video or Path(os.environ.get("COLLECTOR_TEST_DATA", ""), _PUBLIC_VIDEO)
    is_natural = not options.tiny and (options.video or path.exists())
    count, steps = (6, 6) if options.tiny else (len(CAMERAS) * _FRAMES, options.seconds * RATE)
    images = with_noise(frames_of(path, count) if is_natural else waves(count))
    print(f"Images: {path.name if is_natural else 'made up, so sizes mean little: give --video'}\n")
    titles = ["times smaller", "dB", "`step` / copy", "cores", "seconds behind", "ms a sample"]
    print(f"| setting | {' | '.join(titles)} |\n{'| --- ' * (len(titles) + 1)}|")
    for setting in options.settings:
        with tempfile.TemporaryDirectory() as name:
            os.environ["XDG_CACHE_HOME"] = name  # for the dataset's index
            cost = record(folder := Path(name, "run"), images, setting, steps)
            stored = sum(file.stat().st_size for file in folder.glob("arrow/*.arrow"))
            smaller = steps * len(CAMERAS) * images[0].nbytes / stored
            figures = [_psnr(folder, images), *cost, _sample_milliseconds(folder, steps)]
            print(f"| {setting} | {smaller:.0f} | {' | '.join(f'{x:.2f}' for x in figures)} |")


if __name__ == "__main__":
    main()
