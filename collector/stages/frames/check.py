"""What `collector inspect` and `collector verify` do with a frame cache."""

from pathlib import Path
from typing import Any

from collector.stages import received
from collector.stages.frames.audit import for_people
from collector.stages.frames.cache import FORMAT
from collector.stages.frames.contact_sheet import contact_sheet

__all__ = ["contact_sheet", "for_people", "inspect", "recognises", "verify"]

recognises = FORMAT.recognises


def verify(path: Path) -> list[str]:
    return FORMAT.verify(path) + received.verify(path)


def inspect(path: Path) -> dict[str, Any]:
    description = FORMAT.read(path)
    return {
        "format": description["format"],
        "version": description["version"],
        "bytes": sum(file["bytes"] for file in description["files"].values()),
        **description["audit"],
    }
