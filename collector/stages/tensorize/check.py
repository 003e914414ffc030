"""The files of a folder of tensors, and what `collector inspect` and `verify` do with them."""

from pathlib import Path
from typing import Any

from collector.formats.npy import FolderFormat
from collector.stages import received

FILES = DATA, MASK, ACCEPT, IDS, STEPS, FEATURE_MAP = (
    "data.npy",
    "mask.npy",
    "accept.npy",
    "trajectory_id.npy",
    "step.npy",
    "feature_map.json",
)
FORMAT = FolderFormat("tensors", 1, FILES)

recognises = FORMAT.recognises


def verify(path: Path) -> list[str]:
    return FORMAT.verify(path) + received.verify(path)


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
