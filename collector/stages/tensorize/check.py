"""The stored folder of tensors, for `collector inspect` and `collector verify`."""

from pathlib import Path
from typing import Any

from collector.files.npy import FolderFormat

FORMAT = FolderFormat("tensors", 1)

recognises = FORMAT.recognises
verify = FORMAT.verify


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
