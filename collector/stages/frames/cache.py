"""The stored cache, and its reader.

frames.npy        uint8 [frames, 3, H, W]   each distinct frame, once
slots.npy         int64 [samples, K]        rows of frames.npy, or -1 where masked
frame_index.npy   int64 [samples, K]        places in the video or episode, or -1
labels.npy        uint8 [bytes]             for each sample, msgpack of [labels, origin]
label_ends.npy    int64 [samples]           where each of those ends
frames.json       the version, the audit, and the checksums of the files above

That is version 1, which a cache of one camera has. With several cameras the version is 2, and the
slots and places are [samples, cameras, K].
"""

import operator
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from collector.errors import CollectorError
from collector.formats.npy import FolderFormat, open_array
from collector.stages.frames.labels import unpack
from collector.stages.frames.settings import each_camera
from collector.storage.atomic import current
from collector.storage.object_store import local_path

FILES = FRAMES, SLOTS, FRAME_INDEX, LABELS, LABEL_ENDS = (
    "frames.npy",
    "slots.npy",
    "frame_index.npy",
    "labels.npy",
    "label_ends.npy",
)
FORMAT = FolderFormat("frames", 2, FILES)


def format_for(cameras: int) -> FolderFormat:
    """The oldest version that holds so many, so that earlier releases read what they can."""
    return FORMAT if cameras > 1 else replace(FORMAT, version=1)


class FrameCache:
    """The samples of a cache that `collector frames` built, in the order of its input.

    ```python
    cache = collector.FrameCache("cache")
    for batch in torch.utils.data.DataLoader(cache, batch_size=32, num_workers=4):
        loss = model(batch["rgb"], batch["mask"], batch["labels"])
    ```

    It is a map-style dataset over memory-mapped files, and needs neither torch nor PyAV.

    Args:
        path: The cache's folder.

    Attributes:
        path: The cache's folder, as an absolute path.
        audit: The report of the build: what was kept and skipped, and the settings.
        cameras: For each camera, the name of the field or the table's column that it came from.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path, "FrameCache").absolute()
        description = FORMAT.read(self.path)
        self.audit: dict[str, Any] = description["audit"]
        settings = self.audit["settings"]
        self.cameras = each_camera(settings["field" if "field" in settings else "video_column"])
        self._files = description["files"]
        self._frames, self._slots, self._frame_index, self._labels, self._label_ends = (
            open_array(current(self.path) / name) for name in FILES
        )
        self._require(FORMAT.read(self.path)["files"])  # or the maps might be of two builds

    def __len__(self) -> int:
        """The number of samples."""
        return len(self._slots)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Read one sample. Its arrays are copies, which you may change.

        Args:
            index: The sample's position. A negative one counts from the end.

        Returns:
            A dict. With K frames in a sample, `rgb` is uint8 `[K, 3, H, W]`. `mask` is bool `[K]`,
                and false where there is no frame. `frame_index` is int64 `[K]`: each frame's number
                in its video or episode, or -1. `labels` is a dict of the sample's other values.
                With several cameras, each array has a first axis in the order of `cameras`.
        """
        index = self._position(index)
        slots = self._slots[index]
        rgb = np.empty((slots.size, *self._frames.shape[1:]), np.uint8)
        for slot, row in enumerate(slots.ravel().tolist()):
            rgb[slot] = self._frames[row] if row >= 0 else 0
        return {
            "rgb": rgb.reshape(*slots.shape, *rgb.shape[1:]),
            "mask": slots >= 0,
            "frame_index": self._frame_index[index].copy(),
            "labels": self._record(index)[0],
        }

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Go through all samples, in order."""
        return map(self.__getitem__, range(len(self)))

    def origin(self, index: int) -> dict[str, Any]:
        """Say where a sample came from.

        Args:
            index: The sample's position.

        Returns:
            Its `video` and `time` if the cache was built from videos, and otherwise its
                `trajectory_id` and `step`. With several cameras, `video` is a list.
        """
        return self._record(self._position(index))[1]

    def __repr__(self) -> str:
        return f"FrameCache({str(self.path)!r}, {len(self)} samples)"

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's workers map the files again, instead of being sent a copy of them."""
        return FrameCache, (self.path,), {"files": self._files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._require(state["files"])

    def _require(self, files: dict[str, Any]) -> None:
        if files != self._files:
            raise CollectorError(f"{self.path} was rebuilt while in use: open it again")

    def _position(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no sample {index} among {len(self)}")
        return operator.index(index) % len(self)

    def _record(self, index: int) -> list[dict[str, Any]]:
        start = self._label_ends[index - 1] if index else 0
        return unpack(self._labels[start : self._label_ends[index]].data)
