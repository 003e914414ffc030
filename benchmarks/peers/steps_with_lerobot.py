"""Random samples from `LeRobotDataset`, for each case in the folder's `cases.json`.

It prints the CPU seconds and the seconds of a sample, and a sum of the images that it got.
"""

import json
import sys
import time
from pathlib import Path

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def measure(root: str, offsets: dict[str, list[int]], numbers: list[int], backend: str) -> list:
    fps = json.loads(Path(root, "meta", "info.json").read_text())["fps"]
    times = {name: [offset / fps for offset in each] for name, each in offsets.items()}
    # With uint8 it skips its conversion to floats, which we do not make either.
    data = LeRobotDataset(
        "local/x", root, delta_timestamps=times or None, video_backend=backend, return_uint8=True
    )
    first = data[numbers[0]]
    cpu, started = time.process_time(), time.monotonic()
    for number in numbers:
        data[number]
    spent = time.process_time() - cpu, time.monotonic() - started
    total = sum(int(first[name].sum()) for name in data.meta.camera_keys)
    return [*(seconds / len(numbers) for seconds in spent), total]


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = json.loads(Path(sys.argv[1], "cases.json").read_text())
    print(json.dumps([measure(**case) for case in cases]))
