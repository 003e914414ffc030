"""The episodes of a Minari dataset in HDF5: one file, with a group for each episode."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py

FILE_NAME = "main_data.hdf5"
_EPISODE = re.compile(r"episode_([0-9]+)")


class Hdf5Episodes:
    """The `EpisodeFiles` of `main_data.hdf5`, which stays open until `close`."""

    def __init__(self, folder: Path) -> None:
        self._file = h5py.File(folder / FILE_NAME, "r")

    def description(self) -> dict[str, Any]:
        """What Minari 0.4 kept in the file itself, and 0.5 keeps in `metadata.json`."""
        return dict(self._file.attrs)

    def numbers(self) -> list[int]:
        return [int(match[1]) for name in self._file if (match := _EPISODE.fullmatch(name))]

    def read(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        name = f"episode_{number}"
        link = self._file.get(name, getlink=True)
        # Minari 0.4 combines datasets by linking to their files.
        if isinstance(link, h5py.ExternalLink) and self._file.get(name) is None:
            raise ValueError(f"it lies in another dataset, whose {link.filename} is missing")
        group = self._file[name]
        return _values(group), _nested(group.attrs)

    def close(self) -> None:
        self._file.close()


def _values(node: Any) -> Any:
    if isinstance(node, h5py.Group):
        return {name: _values(child) for name, child in node.items()}
    return node[...]


def _nested(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A reset's options are stored under names such as `options/level`."""
    tree: dict[str, Any] = {}
    for name, value in attributes.items():
        *parents, last = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return tree
