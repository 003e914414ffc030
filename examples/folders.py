"""The folder that an example writes to. `collector.serve` would add to an earlier run there."""

from argparse import ArgumentTypeError
from pathlib import Path


def new_folder(text: str) -> Path:
    """For the `type` of a command-line argument."""
    if any((folder := Path(text)).glob("*")):
        raise ArgumentTypeError(f"{folder} holds an earlier run: delete it, or give another folder")
    return folder
