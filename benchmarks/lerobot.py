"""Random camera samples from `StepDataset` and from `LeRobotDataset`, on the very same packets.

One dataset is recorded here and exported. The other is LeRobot's, and imported. Each reader has one
process, and gets the same steps in the same order.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import collector
from benchmarks import cameras
from benchmarks.environments import ROOT, run_with_lerobot

_PEER = ROOT / "benchmarks" / "peers" / "steps_with_lerobot.py"
_EPISODE_STEPS = 300


def _command(*args: object) -> None:
    command = [sys.executable, "-m", "collector", *map(str, args)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _record(folder: Path, video: Path | None, steps: int) -> None:
    """The cameras workload, in fields that have LeRobot's names already."""
    count = len(cameras.CAMERAS) * min(steps, 60)
    images = cameras.with_noise(cameras.frames_of(video, count) if video else cameras.waves(count))
    names = {name: f"observation.images.{name}" for name in cameras.CAMERAS}
    lossy = dict.fromkeys(names.values(), "h264")
    with collector.serve(folder), collector.Client(lossy=lossy) as client:
        for first in range(0, steps, _EPISODE_STEPS):
            episode = client.episode()
            for step in range(first, min(steps, first + _EPISODE_STEPS)):
                seen = {names[name]: x for name, x in cameras.images_at(images, step).items()}
                episode.step(**seen, action=np.full(7, step, np.float32))
            episode.end()


def _ours(data: Any, names: list[str], numbers: list[int]) -> list[float]:
    """As the peer's `measure`."""
    first = data[numbers[0]]
    cpu, started = time.process_time(), time.monotonic()
    for number in numbers:
        data[number]
    spent = time.process_time() - cpu, time.monotonic() - started
    total = sum(int(first[name].sum()) for name in names)
    return [*(seconds / len(numbers) for seconds in spent), total]


def compare(folder: Path, roots: dict[str, Path], samples: int, backend: str | None) -> None:
    titles, ours, cases = [], [], []
    for name, root in roots.items():
        features = json.loads((root / "meta" / "info.json").read_text())["features"]
        names = [key for key, feature in features.items() if feature["dtype"] == "video"]
        history = {key: [-1, 0] for key in names} | {"action": list(range(16))}
        for title, offsets in (("a step", {}), ("2 frames and 16 actions", history)):
            data = collector.torch.StepDataset(folder / name, offsets)
            # The two pad step 0 differently, so their images are compared at step 1.
            numbers = [1, *np.random.default_rng(0).integers(len(data), size=samples).tolist()]
            titles.append(f"{name}: {title}")
            ours.append(_ours(data, names, numbers))
            cases.append(
                {"root": str(root), "offsets": offsets, "numbers": numbers, "backend": backend}
            )
    (folder / "cases.json").write_text(json.dumps(cases))
    theirs = json.loads(run_with_lerobot(_PEER, folder).splitlines()[-1]) if backend else None
    print("| sample | ours: CPU ms | ms | LeRobot: CPU ms | ms | its CPU / ours |")
    print(f"{'| --- ' * 6}|")
    for number, (title, (cpu, seconds, total)) in enumerate(zip(titles, ours, strict=True)):
        figures = [1000 * cpu, 1000 * seconds]
        if theirs:
            their_cpu, their_seconds, their_total = theirs[number]
            assert abs(their_total / total - 1) < 0.02, "the two gave other images"
            figures += [1000 * their_cpu, 1000 * their_seconds, their_cpu / cpu]
        print(f"| {title} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that our side runs")
    parser.add_argument("--dataset", type=Path, help="v3.0; by default, one in COLLECTOR_TEST_DATA")
    parser.add_argument("--backend", default="pyav", choices=["pyav", "torchcodec"])
    parser.add_argument("--steps", type=int, default=1800, help="to record")
    parser.add_argument("--samples", type=int, default=300)
    options = parser.parse_args()
    public = Path(os.environ.get("COLLECTOR_TEST_DATA", ""), "lerobot", "g1_v30")
    dataset = options.dataset or (public if public.is_dir() and not options.tiny else None)
    video = next(dataset.glob("videos/*/*/*.mp4")) if dataset else None
    backend = None if options.tiny else options.backend
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"] = name  # for the datasets' indexes
        folder = Path(name)
        _record(folder / "recorded", video, 3 if options.tiny else options.steps)
        roots = {"recorded": folder / "exported"}
        _command("export", "lerobot", folder / "recorded", "--out", roots["recorded"], "--fps", 30)
        if dataset:
            _command("import", "lerobot", dataset, "--out", folder / "imported")
            roots["imported"] = dataset.absolute()
        print(f"LeRobot's decoder: {backend}. Images: {dataset.name if dataset else 'made up'}\n")
        compare(folder, roots, 2 if options.tiny else options.samples, backend)


if __name__ == "__main__":
    main()
