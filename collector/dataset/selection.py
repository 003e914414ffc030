"""Some episodes of some sources, in some order. It is the inside of a `Dataset`."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128

from collector.dataset.batches import BatchCache, ThreadBatches
from collector.dataset.folder_source import FolderSource
from collector.dataset.locations import locate, shards_at, store_at
from collector.dataset.sources import EpisodeSource
from collector.dataset.tables import LABELS, TEXT
from collector.display import quoted
from collector.errors import UsageError
from collector.formats.arrow.elements import offsets
from collector.storage.object_store import BucketUrl
from collector.trajectory import Array, Trajectory

_SAME_EPISODE = ["actor_id", "length", "created_ns"]  # with its id


class Stretches(NamedTuple):
    """Episodes cut at their gaps, since the steps on the two sides do not follow one another."""

    episodes: Array  # the position of each stretch's episode
    starts: Array  # among that episode's steps
    lengths: Array
    ends: Array  # whether it is the episode's last, which `final` follows


class Selection:
    """Episodes are known by their *positions* in it. It never changes.

    It can be pickled, forked and shared by threads, and holds no Python object for each episode
    until one is looked for by its id. Fetching raises `FileDeleted` or `DamagedData`.
    """

    def __init__(self, sources: Sequence[EpisodeSource], rows: Array | None = None) -> None:
        """`rows` counts through the episodes of all the sources. None takes them all."""
        self.sources = sources
        self._firsts = offsets([len(source.lengths) for source in sources])
        self._rows = np.arange(self._firsts[-1]) if rows is None else rows
        self.is_whole = rows is None
        lengths = [np.zeros(0, np.int64), *(source.lengths for source in sources)]
        self.lengths: Array = np.concatenate(lengths)[self._rows]
        self._own = ThreadBatches(only_expected=True)  # so it holds only the latest fetch

    @classmethod
    def open(cls, location: object) -> "Selection":
        if isinstance(path := locate(location), BucketUrl) or shards_at(path) is None:
            return cls([FolderSource(store_at(path))])
        from collector.dataset.shard_source import ShardSource  # only here, as it loads Parquet

        return cls([ShardSource(path)])

    @classmethod
    def joined(cls, selections: Sequence["Selection"]) -> "Selection":
        """One after the other. An episode that several have comes once, from the first of them."""
        if len(selections) == 1:
            return selections[0]
        sources = [source for each in selections for source in each.sources]
        firsts = offsets([each._firsts[-1] for each in selections])
        rows = (each._rows + first for each, first in zip(selections, firsts, strict=False))
        return cls(sources, np.concatenate([firsts[:0], *rows]))._without_copies()

    def _without_copies(self) -> "Selection":
        originals = pc.index_in(self.ids, self.ids).to_numpy()
        copies = np.flatnonzero(originals != np.arange(len(self)))
        if not len(copies):
            return self
        for name in _SAME_EPISODE:
            column = self.labels[name]
            same = pc.equal(column.take(copies), column.take(originals[copies])).to_numpy()
            for copy in copies[~same][:1].tolist():
                first, second = (self._locate(each)[0].name for each in (originals[copy], copy))
                raise UsageError(
                    f"{first} and {second} have different episodes with the id "
                    f"{quoted(self.ids[copy].as_py())}: filter it out of one of them"
                )
        return self.take(np.delete(np.arange(len(self)), copies))

    def take(self, positions: Array) -> "Selection":
        return Selection(self.sources, self._rows[positions])

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("ids", "labels", "_positions")}

    @cached_property
    def ids(self) -> pa.ChunkedArray:
        chunks = [chunk for source in self.sources for chunk in source.ids().chunks]
        return pa.chunked_array(chunks, TEXT).take(self._rows)

    @cached_property
    def labels(self) -> pa.Table:
        tables = [LABELS.empty_table(), *(source.labels() for source in self.sources)]
        return pa.concat_tables(tables).take(self._rows)

    @cached_property
    def _positions(self) -> dict[str, int]:
        ids = self.ids.to_pylist()
        return dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))

    def find(self, id: str) -> int | None:
        return self._positions.get(id)

    @property
    def name(self) -> str:
        names = list(dict.fromkeys(source.name for source in self.sources))
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    def count_unfinished(self) -> int:
        """How many episodes in its folders have no last part now. No selection has those."""
        folders = {each.name: each for each in self.sources if isinstance(each, FolderSource)}
        return sum(folder.count_unfinished() for folder in folders.values())

    def fingerprint(self) -> str:
        digest = xxh3_128(" ".join(source.fingerprint() for source in self.sources).encode())
        digest.update(self._rows.tobytes())
        return digest.hexdigest()

    def _find_row(self, position: int) -> tuple[int, int]:
        """The number of an episode's source, and its row there."""
        row = self._rows.item(position)
        number = int(self._firsts.searchsorted(row, "right")) - 1
        return number, row - self._firsts.item(number)

    def _locate(self, position: int) -> tuple[EpisodeSource, int]:
        number, row = self._find_row(position)
        return self.sources[number], row

    def window(
        self, position: int, steps: range | None = None, batches: BatchCache | None = None
    ) -> Trajectory:
        """Some steps of an episode, or the episode. Its arrays may be views of a whole part's."""
        source, row = self._locate(position)
        return source.window(row, steps, batches or self._own.batches)

    def reader(self, positions: Iterable[int]) -> Callable[[int], Trajectory]:
        """For one thread to go through many whole episodes: these, in any order."""
        rows = self._rows[np.fromiter(positions, np.int64)]
        readers: dict[int, Callable[[int], Trajectory]] = {}
        unread: dict[int, int] = {}

        def episode(position: int) -> Trajectory:
            number, row = self._find_row(position)
            if number not in readers:
                first, stop = self._firsts[number : number + 2]
                own = rows[(rows >= first) & (rows < stop)] - first
                readers[number] = self.sources[number].reader(own.tolist())
                unread[number] = len(own)
            unread[number] -= 1  # a source's caches go with its last episode
            return (readers[number] if unread[number] else readers.pop(number))(row)

        return episode

    def part_windows(self, position: int) -> list[range]:
        """The windows that go through an episode a stored part at a time."""
        source, row = self._locate(position)
        edges = np.unique(offsets(source.part_lengths(row))).tolist()
        return list(map(range, edges, edges[1:])) or [range(0)]

    def in_parts(self) -> Array:
        """The positions of the episodes that are stored in several parts."""
        firsts = zip(self.sources, self._firsts.tolist(), strict=False)
        rows = [first + row for source, first in firsts for row in source.in_parts()]
        return np.flatnonzero(np.isin(self._rows, rows))

    def stretches(self) -> Stretches:
        gaps = {
            row + int(first): lengths
            for source, first in zip(self.sources, self._firsts, strict=False)
            for row, lengths in source.stretch_lengths().items()
        }
        positions = np.flatnonzero(np.isin(self._rows, list(gaps)))
        cut = [gaps[row] for row in self._rows[positions].tolist()]
        counts = np.ones(len(self), np.int64)
        counts[positions] = list(map(len, cut))
        episodes = np.repeat(np.arange(len(self)), counts)
        lengths = self.lengths[episodes]
        lengths[counts[episodes] > 1] = [length for each in cut for length in each]
        starts = offsets(lengths)[:-1] - offsets(self.lengths)[episodes]
        return Stretches(episodes, starts, lengths, np.diff(episodes, append=len(self)) > 0)
