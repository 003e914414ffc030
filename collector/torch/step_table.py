"""Steps laid end to end in a temporary file, so that any of them is a look-up away.

Stored files are checked and decoded by the MiB, which is far too much for one random step. So the
steps are checked once, on their way here. Each stretch has a row for each step, and one more for
its `final`. The file has no name: it goes with the last process that uses it.
"""

import errno
import logging
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import IO, Any

import numpy as np

from collector.formats.arrow.elements import offsets
from collector.torch.samples import Masked
from collector.trajectory import Array, FieldPath, Trajectory, flatten
from collector.trajectory.tree import is_blank

log = logging.getLogger("collector")

Leaves = Mapping[FieldPath, Any]


class StepTable:
    """Holds the stretches whose fields are plain arrays of the model's types and shapes."""

    def __init__(
        self, model: Leaves, offsets_of: Callable[[FieldPath], Array | None], lengths: Array
    ) -> None:
        self._form = _form(model)
        self._blanks = {path: leaf for path, leaf in model.items() if is_blank(leaf)}
        self._offsets = {path: offsets_of(path) for path in model if path not in self._blanks}
        cells = [(model[path].dtype, model[path].shape[1:]) for path in self._offsets]
        self._dtype = np.dtype([(f"f{n}", *cell) for n, cell in enumerate(cells)], align=True)
        self._names = dict(zip(self._offsets, self._dtype.names or (), strict=True))
        self._lengths, self._starts = lengths, offsets(lengths + 1)
        self._has_final = {
            path: np.zeros(len(lengths), bool)
            for path, each in self._offsets.items()
            if each is not None and each.max() > 0
        }
        self.size = int(self._starts[-1]) * self._dtype.itemsize
        self.holds = np.zeros(len(lengths), bool)
        self.differing: dict[FieldPath, None] = {}  # the fields that kept some stretch out

    @staticmethod
    def unsuitable(model: Leaves) -> list[FieldPath]:
        """The fields that no table can hold."""
        return [p for p, leaf in model.items() if not (is_blank(leaf) or type(leaf) is np.ndarray)]

    def fill(self, stretches: Iterable[Iterable[tuple[Leaves, Trajectory]]]) -> bool:
        """From each stretch's windows, with their chosen fields. False if there is no room."""
        try:
            if self.size > shutil.disk_usage(tempfile.gettempdir()).free // 2:
                raise OSError(errno.ENOSPC, "its disk is short of space")
            with tempfile.TemporaryFile() as file:
                file.truncate(self.size)
                for number, windows in enumerate(stretches):
                    self.holds[number] = self._write(file, number, windows)
                file.flush()
                self._open(os.dup(file.fileno()))
        except OSError as error:
            message = "steps are fetched slowly, as they could not be copied to TMPDIR: %s"
            log.warning(message, error)
            return False
        return True

    def _write(
        self, file: IO[bytes], number: int, windows: Iterable[tuple[Leaves, Trajectory]]
    ) -> bool:
        file.seek(self._starts.item(number) * self._dtype.itemsize)
        for leaves, window in windows:
            if len(window) and (form := _form(leaves)) != self._form:
                paths = (p for p in form | self._form if form.get(p) != self._form.get(p))
                self.differing |= dict.fromkeys(paths)
                return False
            rows = np.zeros(len(window) + window.last, self._dtype)
            for path, name in self._names.items() if len(window) else ():
                rows[name][: len(window)] = leaves[path]
            final = flatten(window.final) if self._has_final else {}
            for path, flags in self._has_final.items():
                if (value := final.get(path)) is not None:
                    if _form({path: np.asarray(value)[None]})[path] != self._form[path]:
                        self.differing[path] = None
                        return False
                    rows[self._names[path]][-1], flags[number] = value, True
            file.write(rows.view(np.uint8).data)
        return True

    def _open(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        rows = np.frombuffer(mmap.mmap(descriptor, self.size, prot=mmap.PROT_READ), self._dtype)
        self._columns = {path: rows[name] for path, name in self._names.items()}

    def take(self, stretches: Array, steps: Array) -> dict[FieldPath, Masked]:
        """Each field at these steps of these stretches, or at its offsets from them."""
        starts, lengths = self._starts[stretches], self._lengths[stretches]
        leaves = {path: Masked(blank, blank) for path, blank in self._blanks.items()}
        for path, column in self._columns.items():
            if (offsets_ := self._offsets[path]) is None:
                values, mask = column[starts + steps], np.ones(len(steps), bool)
            else:
                ends = lengths
                if path in self._has_final:
                    ends = lengths + self._has_final[path][stretches]
                wanted = steps[:, None] + offsets_
                mask = (wanted >= 0) & (wanted < ends[:, None])
                values = column[starts[:, None] + wanted * mask]
                values[~mask] = 0
            leaves[path] = Masked(values, mask.reshape(*mask.shape, *[1] * (column.ndim - 1)))
        return {path: leaves[path] for path in self._form}

    @staticmethod
    def can_be_sent() -> bool:
        """Only a process that is being started can be given the file."""
        return get_spawning_popen() is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": reduction.DupFd(self._descriptor), "_columns": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(state["_descriptor"].detach())


def _form(leaves: Leaves) -> dict[FieldPath, Sequence[Any]]:
    return {
        path: (leaf.dtype, leaf.shape[1:]) if type(leaf) is np.ndarray else (type(leaf),)
        for path, leaf in leaves.items()
    }
