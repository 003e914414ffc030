"""What `collector inspect` and `collector verify` do with a frame cache."""

from pathlib import Path
from typing import Any

from collector.sources import check as trajectories
from collector.stages import state
from collector.stages.frames.audit import for_people
from collector.stages.frames.cache import FORMAT, RECEIVED
from collector.stages.frames.contact_sheet import contact_sheet

__all__ = ["contact_sheet", "for_people", "inspect", "recognises", "verify"]

recognises = FORMAT.recognises


def verify(path: Path) -> list[str]:
    damage = FORMAT.verify(path)
    if (received := path / RECEIVED).is_dir():
        damage += trajectories.verify(received) + state.verify(received)
    return damage


def inspect(path: Path) -> dict[str, Any]:
    description = FORMAT.read(path)
    return {
        "format": description["format"],
        "version": description["version"],
        "bytes": sum(file["bytes"] for file in description["files"].values()),
        **description["audit"],
    }
