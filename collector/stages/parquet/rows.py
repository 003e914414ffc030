"""Windows of episodes as the rows of an export, a row group at a time.

A row is a step, with its episode's labels. What an episode has once is on its last row only. An
episode with no steps has one row, whose `step` is null.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from collector.dataset.tables import TEXT, table_of
from collector.formats.arrow import elements
from collector.limits import KIB, MIB
from collector.stages.parquet.columns import ExportColumn, Leaves, leaves_of
from collector.trajectory import FieldPath, Ragged, Trajectory
from collector.trajectory.json_values import pack_json
from collector.trajectory.mixed import has_values, make_alike
from collector.trajectory.name_choice import NameChoice
from collector.trajectory.parts import cuts, is_column
from collector.trajectory.tree import branches

VERSION = 1
_GROUP_BYTES = 32 * MIB
_PIECE_BYTES = 8 * MIB
_OBJECT_BYTES = KIB  # around the values of an array, or the labels of a piece

_PLACE = pa.schema({"step": pa.int64(), "last": pa.bool_()})
LABELS = pa.schema(
    {
        "id": TEXT,
        "actor_id": TEXT,
        "task_id": TEXT,
        "group_id": TEXT,
        "group_size": pa.int64(),
        "policy_version": pa.int64(),
        "last_policy_version": pa.int64(),
        "length": pa.int64(),
        "episode_reward": pa.float64(),
        "interrupted": pa.bool_(),
        "created_ns": pa.int64(),
    }
)


class _RowSpan(NamedTuple):
    """Consecutive steps of one episode."""

    first_step: int
    steps: int
    last: bool


class _GroupInProgress:
    """The rows of one row group. A column takes memory only where it has values, until the end."""

    def __init__(self) -> None:
        self.rows = self.bytes = 0
        self._labels: list[tuple[Any, ...]] = []
        self._spans: list[_RowSpan] = []
        self._arrays: defaultdict[str, list[tuple[int, pa.Array]]] = defaultdict(list)

    def add_rows(self, labels: tuple[Any, ...], span: _RowSpan, row_bytes: int) -> None:
        self._labels.append(labels)
        self._spans.append(span)
        self.rows += max(span.steps, 1)
        self.bytes += _OBJECT_BYTES + span.steps * row_bytes

    def fill(self, arrays: dict[str, pa.Array]) -> None:
        """Give values to the rows that were added last."""
        for name, array in arrays.items():
            self._arrays[name].append((self.rows - len(array), array))
            self.bytes += _OBJECT_BYTES + array.get_total_buffer_size()

    def table(self, schema: pa.Schema) -> pa.Table:
        first_steps, steps, ends = map(np.array, zip(*self._spans, strict=True))
        starts = elements.offsets(counts := np.maximum(steps, 1))
        span = np.repeat(np.arange(len(counts)), counts)  # of each row
        rows = np.arange(self.rows)
        labels = table_of(self._labels, LABELS).take(span)
        known = dict(zip(LABELS.names, labels.columns, strict=True))
        known["step"] = elements.to_arrow(rows + (first_steps - starts[:-1])[span], steps[span] > 0)
        known["last"] = elements.to_arrow(ends[span] & (rows + 1 == starts[1:][span]))
        columns = [known[f.name] if f.name in known else self._column(f) for f in schema]
        return pa.Table.from_arrays(columns, schema=schema)

    def _column(self, field: pa.Field) -> pa.Array:
        chunks, filled = [], 0
        for start, array in self._arrays.pop(field.name, ()):
            if start > filled:
                chunks.append(pa.nulls(start - filled, field.type))
            chunks.append(array)
            filled = start + len(array)
        return pa.concat_arrays([*chunks, pa.nulls(self.rows - filled, field.type)])


class RowMaker:
    """`index` has a row for each episode, in the order of the windows."""

    def __init__(
        self, columns: dict[FieldPath, ExportColumn], excluded: NameChoice, index: pa.Table
    ) -> None:
        self._columns, self._excluded, self._index = columns, excluded, index
        self._json_paths = {path for path, column in columns.items() if column.form == "json"}
        self._has_metadata = ("metadata",) not in excluded
        id_, *labels = LABELS
        fields = [id_, *_PLACE, *(f for each in columns.values() for f in each.fields), *labels]
        fields += [pa.field("metadata", TEXT)] * self._has_metadata
        described = {each.name: {"path": p, "form": each.form} for p, each in columns.items()}
        stamp = json.dumps({"version": VERSION, "columns": described})
        self.schema = pa.schema(fields, {"collector.export": stamp})

    def row_groups(self, windows: Iterable[Trajectory]) -> Iterator[pa.Table]:
        group, position = _GroupInProgress(), 0
        for window in windows:
            labels = self._labels(window, position)
            position += window.last
            row_bytes = 16 * len(self.schema) + sum(len(x) for x in labels if isinstance(x, str))
            steps, ending = leaves_of(window, self._excluded)
            for piece in _pieces(steps, len(window), row_bytes):
                if group.bytes >= _GROUP_BYTES:
                    yield group.table(self.schema)
                    group = _GroupInProgress()
                count, ends = piece.stop - piece.start, window.last and piece.stop == len(window)
                span = _RowSpan(window.first_step + piece.start, count, ends)
                group.add_rows(labels, span, row_bytes)
                cut = {p: leaf[piece] if is_column(leaf) else leaf for p, leaf in steps.items()}
                self._fill(group, cut, count)
            self._fill(group, ending, 1)
            if window.last and self._has_metadata:
                metadata = pack_json(("metadata",), window.metadata)
                group.fill({"metadata": pa.array([metadata], TEXT)})
        yield group.table(self.schema)

    def _labels(self, window: Trajectory, position: int) -> tuple[Any, ...]:
        of_episode = {
            "length": self._index["length"][position].as_py(),
            "episode_reward": self._index["reward"][position].as_py(),
        }
        return tuple(of_episode[n] if n in of_episode else getattr(window, n) for n in LABELS.names)

    def _fill(self, group: _GroupInProgress, leaves: Leaves, steps: int) -> None:
        if not steps:
            return
        as_json = self._json_paths.intersection((*leaves, *branches(leaves)))
        for path, leaf in make_alike([leaves], [steps], as_json)[0].items():
            if has_values(leaf):
                group.fill(self._columns[path].arrays(leaf))


def _pieces(leaves: Leaves, steps: int, row_bytes: int) -> Iterator[slice]:
    """Runs of steps that are small also as rows. Lossy images are decoded then."""
    columns = list(filter(is_column, leaves.values()))
    dense = (column for column in columns if not isinstance(column, Ragged))
    row_bytes += sum(prod(column.shape[1:]) * column.dtype.itemsize for column in dense)
    most = max(1, _PIECE_BYTES // row_bytes)
    for cut in cuts(columns, steps, _PIECE_BYTES):
        for start in range(cut.start, cut.stop, most) or [0]:
            yield slice(start, min(start + most, cut.stop))
