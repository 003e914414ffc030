"""The folder inside a stage's output that keeps what a live source sent. It is the only copy."""

from pathlib import Path

from collector.dataset import check as trajectories
from collector.stages import state

FOLDER = "received"


def verify(out: Path) -> list[str]:
    folder = out / FOLDER
    return trajectories.verify(folder) + state.verify(folder) if folder.is_dir() else []
