"""The stored folder of tensors, for `collector inspect` and `collector verify`."""

from pathlib import Path
from typing import Any

from collector.dataset import check as trajectories
from collector.formats.npy import FolderFormat
from collector.stages import state

FILES = DATA, MASK, ACCEPT, IDS, STEPS, FEATURE_MAP = (
    "data.npy",
    "mask.npy",
    "accept.npy",
    "trajectory_id.npy",
    "step.npy",
    "feature_map.json",
)
FORMAT = FolderFormat("tensors", 1, FILES)
RECEIVED = "received"  # the folder that keeps what a live source sent

recognises = FORMAT.recognises


def verify(path: Path) -> list[str]:
    damage = FORMAT.verify(path)
    if (received := path / RECEIVED).is_dir():
        damage += trajectories.verify(received) + state.verify(received)
    return damage


def inspect(path: Path) -> dict[str, Any]:
    description = FORMAT.read(path)
    layout, report = description["layout"], description["report"]
    return {
        "format": description["format"],
        "version": description["version"],
        **report,
        "dtype": layout["dtype"],
        "features": layout["features"],
        "objects": {
            name: {**entry, **report["objects"][name]} for name, entry in layout["objects"].items()
        },
        "files": list(description["files"]),
    }
