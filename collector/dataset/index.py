"""A folder's index. It is derived from the files, and is never a second truth.

At each opening the folder is listed, and the index that was kept is brought up to that listing.
Whatever is fetched through it is checked against its checksum.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.dataset import index_cache
from collector.dataset.annotation_index import VALUES, IndexedAnnotations, update_values
from collector.dataset.episode_index import EPISODES, update_episodes
from collector.dataset.episodes import StoredEpisode
from collector.dataset.index_cache import pack_table, unpack_table
from collector.dataset.packing import PLACE_BYTES, PLACE_DTYPE, PackedPlaces, Place, PlacePacker
from collector.dataset.part_index import PartIndex, update_parts
from collector.dataset.store import FileDeleted, ListedFile, Listing, Store
from collector.dataset.tables import LABELS
from collector.dataset.waiting import PartRun
from collector.formats.arrow.elements import offsets
from collector.trajectory import Array
from collector.trajectory.coverage import Coverage, JoinPlan, Piece


class _IndexTables(NamedTuple):
    """All that is kept between runs."""

    parts: PartIndex
    episodes: pa.Table
    annotation_files: list[ListedFile]
    values: pa.Table

    @property
    def listing(self) -> Listing:
        return Listing(self.parts.files, self.annotation_files)

    def pack(self) -> dict[str, Any]:
        places = pa.py_buffer(self.parts.places.tobytes())
        return {
            "files": [[file[1:] for file in kind] for kind in self.listing],
            "actors": self.parts.actors,
            "places": pa.compress(places, "zstd", asbytes=True),
            "tables": list(map(pack_table, (self.parts.details, self.episodes, self.values))),
        }

    @classmethod
    def unpack(cls, document: dict[str, Any], store: Store) -> "_IndexTables":
        files, annotation_files = (
            [ListedFile(store, *file) for file in kind] for kind in document["files"]
        )
        details, episodes, values = map(unpack_table, document["tables"])
        places = pa.decompress(document["places"], len(details) * PLACE_BYTES, "zstd", asbytes=True)
        parts = PartIndex(files, document["actors"], np.frombuffer(places, PLACE_DTYPE), details)
        return cls(parts, episodes, annotation_files, values)


def current_tables(store: Store) -> _IndexTables:
    """The kept index, brought up to date. All files are listed, since any may have gone."""
    if document := index_cache.load(store.key):
        tables = kept = _IndexTables.unpack(document, store)
    else:
        empty = PartIndex.empty(), EPISODES.empty_table()
        tables = kept = _IndexTables(*empty, [], VALUES.empty_table())
    listing = store.listing()
    while listing != tables.listing:
        try:
            if listing.episodes != tables.parts.files:
                changes = update_parts(tables.parts, listing.episodes)
                episodes = update_episodes(tables.episodes, changes)
                tables = tables._replace(parts=changes.parts, episodes=episodes)
                if changes.missed:
                    raise changes.missed[0].deleted()
            values = update_values(tables.values, tables.annotation_files, listing.annotations)
            tables = tables._replace(annotation_files=listing.annotations, values=values)
        except FileDeleted:
            # What was read is kept, so this ends even while many files are being replaced.
            if listing == (listing := store.listing()):
                raise
    if tables is not kept:
        index_cache.save(store.key, tables.pack())
    return tables


class FolderIndex:
    """Says where each finished episode of a folder was at one moment. It never changes.

    Episodes are known by their rows, which are in the order of `read`.
    """

    def __init__(self, tables: _IndexTables) -> None:
        self.listing = tables.listing
        self.episodes = episodes = tables.episodes
        self.lengths: Array = episodes["length"].to_numpy()
        self.annotations = IndexedAnnotations(
            tables.values, tables.annotation_files, episodes["id"]
        )
        self._places, self._actors = tables.parts.places, tables.parts.actors
        self._parts = _NumberLists(episodes["parts"])
        self._pieces = _NumberLists(episodes["pieces"])

    def labels(self) -> pa.Table:
        rewards = self.annotations.rewards(self.episodes["reward"])
        table = self.episodes.select(LABELS.names)
        return table.set_column(LABELS.get_field_index("reward"), "reward", rewards)

    def value(self, row: int, column: str) -> Any:
        return self.episodes[column][row].as_py()

    def find(self, id: str) -> int | None:
        return self._rows.get(id)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {id_: row for row, id_ in enumerate(self.episodes["id"].to_pylist())}

    @cached_property
    def _packer(self) -> PlacePacker:
        return PlacePacker(self.listing.episodes, self._actors)

    def _packed(self, row: int, chosen: Array | slice) -> PackedPlaces:
        data = self._places[self._parts[row][chosen]].tobytes()
        return PackedPlaces(self._packer, self.value(row, "id"), data)

    def stored(self, row: int) -> StoredEpisode:
        """As the `Planner` planned it."""
        id_ = self.value(row, "id")
        sources: list[Place | PartRun]
        if len(self._pieces[row]):
            plan = JoinPlan(as_pieces(self.pieces(row)), self.value(row, "is_late"))
            return StoredEpisode(id_, list(self._packed(row, slice(None))), plan)
        sources = [ending := self._packed(row, slice(-1, None))[0]]
        if len(self._parts[row]) > 1:
            run = self._packed(row, slice(-1))
            sources.insert(0, PartRun(run[0].head._replace(length=ending.head.first_step), run))
        return StoredEpisode(id_, sources, Coverage().add([source.head for source in sources]))

    def pieces(self, row: int) -> Array:
        """A row for each `Piece`. Each source is one part, also in a run."""
        if len(stored := self._pieces[row]):
            return stored.reshape(-1, len(Piece._fields))
        places = self._places[self._parts[row]]
        starts, numbers = places["first_step"], np.arange(len(places))
        flags = places["last"], places["interrupted"]
        return np.column_stack([starts, starts + places["length"], *flags, numbers, 0 * numbers])

    def places(self, row: int, sources: Array | slice) -> list[Place]:
        return list(self._packed(row, sources))

    def with_several_parts(self, rows: Sequence[int]) -> list[int]:
        chosen = np.array(rows, np.int64)
        return list(chosen[np.diff(self._parts.starts)[chosen] > 1].tolist())

    def irregular(self) -> list[int]:
        """The episodes that are not simply their parts, end to end. Only these can have gaps."""
        return list(np.flatnonzero(np.diff(self._pieces.starts)).tolist())


def as_pieces(rows: Array) -> list[Piece]:
    return [Piece(a, b, bool(c), bool(d), *rest) for a, b, c, d, *rest in rows.tolist()]


class _NumberLists:
    """A column of lists, each of which is quick to take as an array."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.starts = offsets(pc.list_value_length(column).to_numpy())
        self._values: Array = pc.list_flatten(column).to_numpy()

    def __getitem__(self, row: int) -> Array:
        return self._values[self.starts[row] : self.starts[row + 1]]
