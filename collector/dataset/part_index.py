"""The first half of a folder's index: every stored part, in the order of a scan.

This is the half that costs reading. So it is kept by commit, and only a commit whose files have
changed is read again.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.dataset.packing import PLACE_DTYPE, Place, PlacePacker
from collector.dataset.places import commit_of, in_arrival_order
from collector.dataset.store import ListedFile
from collector.dataset.tables import TEXT, table_of
from collector.formats.arrow.elements import offsets
from collector.formats.base import Head, Parts, errors_naming
from collector.trajectory import Array, Trajectory, reward

# `total` is the part's `steps_total`. Only an ending has an `ending`: its `Ending`, in msgpack.
DETAILS = pa.schema({"id": TEXT, "total": pa.float64(), "ending": pa.large_binary()})


class Ending(NamedTuple):
    """What an episode takes from its last part, beyond that part's `Head`."""

    task_id: str | None
    group_id: str | None
    group_size: int | None
    created_ns: int
    last_policy_version: int | None
    given_reward: float | None

    @classmethod
    def of(cls, part: Trajectory) -> "Ending":
        labels = part.task_id, part.group_id, part.group_size, part.created_ns
        return cls(*labels, part.last_policy_version, reward.given_reward(part))


class PartIndex(NamedTuple):
    files: list[ListedFile]
    actors: list[str]
    places: Array  # of `PLACE_DTYPE`. Each one's `arrival` is its row.
    details: pa.Table

    @classmethod
    def empty(cls) -> "PartIndex":
        return cls([], [], np.zeros(0, PLACE_DTYPE), DETAILS.empty_table())


class PartChanges(NamedTuple):
    parts: PartIndex
    new_rows: Array  # for each row of the old index: where it is now, or -1
    ids: pa.Array  # of the episodes that gained or lost a part
    missed: list[ListedFile]  # they went before they were read, so the listing is out of date


class _ScannedPart(NamedTuple):
    head: Head
    place: Place
    total: float | None
    ending: bytes | None


def update_parts(old: PartIndex, files: list[ListedFile]) -> PartChanges:
    commits = [tuple(commit) for _, commit in groupby(files, commit_of)]
    known = {tuple(commit) for _, commit in groupby(old.files, commit_of)}
    kept = {file for commit in commits if commit in known for file in commit}
    packer, packed = PlacePacker(files, old.actors), bytearray()
    missed: list[ListedFile] = []

    def scanned() -> Iterator[tuple[str, float | None, bytes | None]]:
        unread = [file for file in files if file not in kept]
        for head, place, total, ending in in_arrival_order(unread, _scan_file, missed.append):
            packed.extend(packer.pack(place))
            yield head.id, total, ending

    added = table_of(scanned(), DETAILS)
    numbers = {file: number for number, file in enumerate(files) if file in kept}
    renumbered = np.array([numbers.get(file, -1) for file in old.files], int)[old.places["file"]]
    stays = renumbered >= 0
    places = np.concatenate([old.places[stays], np.frombuffer(packed, PLACE_DTYPE)])
    places["file"][: stays.sum()] = renumbered[stays]

    commit_of_file = np.repeat(np.arange(len(commits)), list(map(len, commits)))
    order = np.argsort(commit_of_file[places["file"]], kind="stable")
    places = places[order]
    places["arrival"] = np.arange(len(places))
    details = pa.concat_tables([old.details.filter(stays), added]).take(order).combine_chunks()

    new_rows = np.full(len(stays), -1)
    new_rows[stays] = np.argsort(order)[: stays.sum()]
    ids = pa.chunked_array([*old.details["id"].filter(~stays).chunks, *added["id"].chunks], TEXT)
    parts = PartIndex(files, packer.actors, places, details)
    return PartChanges(parts, new_rows, pc.unique(ids), missed)


def _scan_file(file: ListedFile) -> Iterator[list[_ScannedPart]]:
    for batch, heads, parts in file.open().outline(reward.KEY):
        scanned = []
        with errors_naming(file):
            totals = _dense_totals(parts)
            for row, head in enumerate(heads):
                place = Place(head, file, batch, row)
                if totals and not head.last:  # most parts of a vector need no decoding
                    scanned.append(_ScannedPart(head, place, totals[row], None))
                    continue
                part = parts[row]
                ending = msgpack.packb(Ending.of(part)) if head.last else None
                scanned.append(_ScannedPart(head, place, reward.steps_total(part), ending))
        yield scanned


def _dense_totals(parts: Parts) -> list[float] | None:
    """The `steps_total` of each part, if the reward is a plain number at every step."""
    dense = None if parts.endings().all() else parts.dense()
    if not dense or not dense.lengths.all():
        return None
    (column,) = dense.columns
    if column.ndim > 1 or column.dtype.kind == "c":
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        totals = np.add.reduceat(column.astype(np.float64), offsets(dense.lengths)[:-1])
    return list(totals.tolist())
