"""`collector.Dataset`."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.dataset.folder_source import FolderSource
from collector.dataset.locations import Location
from collector.dataset.selection import Selection
from collector.dataset.store import LocalStore, refuse_annotations
from collector.dataset.tables import INDEX, OTHER_KEYS
from collector.display import printable, quoted
from collector.errors import UnknownKey, UsageError
from collector.formats.folder.reader import is_data_file
from collector.trajectory import Array, Trajectory
from collector.trajectory.arguments import whole_number

Stored: TypeAlias = "Location | Dataset | Sequence[Location | Dataset]"

NEEDS_WHOLE_ID = "needs the whole id, which `collector ls --json` prints"
_POSITION = "collector:position"


class Dataset:
    """Stored episodes that you can list, filter and fetch without reading them all.

    ```python
    import pyarrow.compute as pc

    data = collector.Dataset("runs/a")
    best = data.filter(pc.field("reward") > 400)
    episode = best[0]
    ```

    A dataset has the episodes that were finished when it was made, in the order of `read`, with
    their annotations. It never changes, so make a new one to see newer episodes. It can be pickled,
    used after a fork, and shared by threads. `id in data` says whether it has an episode.

    Args:
        path: A run's folder, an Arrow or CSV sink's folder, one of its files, `s3://BUCKET/PREFIX`,
            shards, another `Dataset`, or a list of these.

    Raises:
        UsageError: `path` is none of these, or two of its folders have different episodes with the
            same id.
        DamagedData: Stored bytes are not what was written. Fetching an episode may raise it too.
    """

    def __init__(self, path: Stored) -> None:
        self._episodes = selection_of(path)

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self._episodes)

    @property
    def num_steps(self) -> int:
        """The number of steps in all the episodes."""
        return int(self._episodes.lengths.sum())

    @property
    def index(self) -> pa.Table:
        """A table with a row for each episode, in the order of `data[i]`.

        Its columns are `id`, `actor_id`, `task_id`, `group_id`, `policy_version`, `length`,
        `reward`, `interrupted` and `created_ns`. `reward` is the episode's
        [return](datasets.md#how-the-reward-is-found).
        """
        return self._episodes.labels.select(INDEX.names)

    def __iter__(self) -> Iterator[Trajectory]:
        """Give every episode in order. This is faster than fetching them one by one."""
        return map(self._episodes.reader(range(len(self))), range(len(self)))

    @overload
    def __getitem__(self, position: int) -> Trajectory: ...
    @overload
    def __getitem__(self, position: slice) -> "Dataset": ...
    def __getitem__(self, position: int | slice) -> "Trajectory | Dataset":
        """Fetch the episode at a position, or take a slice as a new `Dataset`.

        Args:
            position: A row of `index`, or a slice of rows. A negative one counts from the end.
        """
        if isinstance(position, slice):
            return self._take(np.arange(len(self))[position])
        if not isinstance(position, int | np.integer):
            raise UsageError(
                f"{quoted(position)} is not a position: `get` takes an id, and `select` several"
            )
        if not -len(self) <= position < len(self):
            raise IndexError(f"{self!r} has no episode at {position}")
        return self._episodes.window(position)

    def __contains__(self, id: object) -> bool:
        return isinstance(id := _plain(id), str) and self._episodes.find(id) is not None

    def get(self, id: str) -> Trajectory:
        """Fetch an episode by its id.

        Args:
            id: The episode's whole id.

        Raises:
            KeyError: The dataset has no such episode. The error is a `UsageError` too.
        """
        return self._episodes.window(self._position(id))

    def window(self, id: str, start: int, length: int) -> Trajectory:
        """Fetch some consecutive steps of an episode, reading only the parts that hold them.

        Args:
            id: The episode's whole id.
            start: The first step to fetch, counted from 0 among the episode's stored steps.
            length: How many steps to fetch. There are fewer if the episode ends first.

        Returns:
            The steps, with the episode's labels, and the metadata and field types of the parts that
                were read. If they reach the episode's end, `final` is filled and `last` is true.

        Raises:
            KeyError: The dataset has no such episode.
            UsageError: `start` lies past the episode's end.
        """
        position = self._position(id)
        steps = int(self._episodes.lengths[position])
        start, length = whole_number("start", start), whole_number("length", length)
        if start > steps:
            raise UsageError(f"episode {quoted(id)} has {steps} steps, so none starts at {start}")
        window = self._episodes.window(position, range(start, min(start + length, steps)))
        window.steps = deepcopy(window.steps)  # or a few steps would keep their part in memory
        return window

    def filter(self, condition: Any) -> "Dataset":
        """Make a `Dataset` of the episodes that meet a condition, in the same order.

        Args:
            condition: A pyarrow expression on the columns of `index`, such as
                `pc.field("reward") > 400`. Or a list or array with a bool for each episode.
        """
        if not isinstance(condition, pc.Expression):
            return self._take(np.flatnonzero(self._mask(condition)))
        numbered = self.index.append_column(_POSITION, pa.array(np.arange(len(self))))
        try:
            passed = _rows_that_meet(condition, numbered)
        except pa.ArrowException as error:
            cause = printable(str(error).partition("\n")[0].partition(" in id:")[0], 200)
            raise UsageError(
                f"cannot filter by {printable(condition, 200)}: {cause}. "
                f"The index has {', '.join(INDEX.names)}. {OTHER_KEYS}"
            ) from None
        return self._take(np.sort(passed[_POSITION].to_numpy()))

    def _mask(self, condition: Any) -> Array:
        if isinstance(condition, pa.Array | pa.ChunkedArray) and condition.type == pa.bool_():
            condition = condition.fill_null(False)
        mask = np.asarray(condition)
        if mask.shape != (len(self),) or (mask.dtype != bool and len(self)):
            raise UsageError(
                'filter takes an expression, such as pyarrow.compute.field("reward") > 0, '
                f"or {len(self)} bools, and not {quoted(condition)}"
            )
        return mask

    def select(self, ids: Iterable[str]) -> "Dataset":
        """Make a `Dataset` of the episodes that you name.

        Args:
            ids: Whole ids, in the order that the new dataset is to have. A column of `index` works.

        Raises:
            KeyError: The dataset lacks one of these episodes.
        """
        ids = [ids] if isinstance(ids, str) else ids
        return self._take(np.fromiter(map(self._position, ids), np.int64))

    def _position(self, id: Any) -> int:
        if not isinstance(id := _plain(id), str):
            raise UsageError(f"an episode's id is text, and not {quoted(id)}")
        if (position := self._episodes.find(id)) is None:
            hint = f": this {NEEDS_WHOLE_ID}" if looks_shortened(id) else ""
            raise UnknownKey(f"{self!r} has no episode {quoted(id)}{hint}")
        return position

    def _take(self, positions: Array) -> "Dataset":
        taken = object.__new__(Dataset)
        taken._episodes = self._episodes.take(positions)
        return taken

    def __repr__(self) -> str:
        return f"Dataset({printable(self._episodes.name)}: {len(self):,} episodes)"


def looks_shortened(id: str) -> bool:
    """As `collector ls` cuts a long id, and `collector show` takes it."""
    return "…" in id or "..." in id


def _plain(id: object) -> object:
    return id.as_py() if isinstance(id, pa.Scalar) else id  # as a column of `index` gives it


def selection_of(path: Stored) -> Selection:
    """The inside of the `Dataset` that `path` is or would give, for our own modules."""
    if isinstance(path, Dataset):
        return path._episodes
    if isinstance(path, str | bytes | PathLike) or not isinstance(path, Iterable):
        return Selection.open(path)
    return Selection.joined(list(_selections_of(list(path))))


def _selections_of(paths: list[Stored]) -> Iterator[Selection]:
    """Files of one folder are read together, since an episode's parts may lie in several."""
    files = list(map(_as_data_file, paths))
    names: dict[Path, list[str]] = {}
    for each in filter(None, files):
        names.setdefault(each.parent, []).append(each.name)
    for path, file in zip(paths, files, strict=True):
        if file is None:
            yield selection_of(path)
        elif file.parent in names:
            refuse_annotations(file)
            yield Selection([FolderSource(LocalStore(file.parent, names.pop(file.parent)))])


def _as_data_file(path: Stored) -> Path | None:
    if not isinstance(path, str | PathLike):
        return None
    return file if is_data_file(file := Path(expanduser(path)).absolute()) else None


def _rows_that_meet(condition: pc.Expression, table: pa.Table) -> pa.Table:
    """`Table.filter` uses pyarrow's threads, which abort Python if they free its memory at exit."""
    from pyarrow import acero  # slow to import

    source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
    plan = acero.Declaration("filter", acero.FilterNodeOptions(condition), [source])
    return plan.to_table(use_threads=False)
