"""From a vector's batches to blocks. All of this runs on the I/O thread, batch after batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from collector.client.courier import Encoded
from collector.client.session import Session
from collector.client.vector.device import join_on_host
from collector.client.vector.marks import OpenRollout, longest_rollout
from collector.client.vector.parts import OpenEpisodes, VectorParts
from collector.client.vector.steps import (
    CopiedSteps,
    Forms,
    JoinedSteps,
    cell_bytes,
    interruption,
    join_masks,
)
from collector.client.whole import Leaves
from collector.limits import MAX_BLOCK_PARTS, MAX_BLOCK_PIECES, MAX_RAW_BYTES, MAX_STEPS
from collector.storage.filesystem import Buffer
from collector.trajectory import Array, FieldPath, LossyImages
from collector.trajectory.dtypes import is_wide_integer, name_of
from collector.trajectory.labels import LAST_VERSION
from collector.trajectory.tree import blank_kind, is_blank
from collector.wire import compression
from collector.wire.block_header import DEFAULTS, PerPart
from collector.wire.codec import lossy_buffers
from collector.wire.record import PackedBuffer, assemble_block, has_legal_header_size
from collector.wire.schema import LOSSY_BUFFERS, Field, pack_schema

_CELLS_AT_ONCE = 1 << 20  # cutting takes several integers for each, however small it is


class VectorBatch(NamedTuple):
    """What leaves a vector at one time."""

    calls: tuple[Any, ...]  # a chain: the latest `CopiedSteps`, and the chain before it
    forms: Forms
    final_forms: Forms
    policy_version: int | None
    created_ns: int
    may_hold_back: bool = False  # the steps of open episodes need not leave yet
    dropped: bool = False  # the calls have only their masks
    closes: bool = False
    ends_rollout: bool = False
    following: Leaves | None = None  # the keywords of `end_rollout`, unless they were dropped

    def calls_in_order(self) -> list[CopiedSteps]:
        calls, chain = [], self.calls
        while chain:
            call, chain = chain
            calls.append(call)
        return calls[::-1]


@dataclass
class _Output:
    """The records of one batch."""

    shared: dict[str, Any]  # keys of their headers
    seq: int  # the next
    records: list[Encoded]

    def add(self, data: bytes, ids: list[str]) -> None:
        self.records.append(Encoded(data, ids))
        self.seq += len(ids)


class VectorEncoder:
    """The I/O thread's side of a vector. It alone knows where episodes begin and end.

    While the open episodes take at most a quarter of the budget, it holds their steps back from
    one batch to the next, so that each leaves as one part. Larger ones leave with every batch.
    """

    def __init__(self, session: Session, num_envs: int) -> None:
        self.episodes = OpenEpisodes(num_envs, session.new_id())
        self.batches = 0  # encoded so far
        self.open_bytes = 0  # of the open episodes, from their first steps on
        self._held_bytes = 0  # of those, the ones that are held back, and charged to the budget
        self._session, self._num_envs = session, num_envs
        self._rollout = OpenRollout(num_envs)
        self.makes_rollouts = True  # unless its owner knows that it will end none
        # The lowest and highest value of each 64-bit integer field, if its owner may `hand_over`.
        self.integer_ranges: dict[FieldPath, tuple[int, int]] | None = None
        self._rollout_is_lost = False  # its mark will say that its parts are in none

    def encode(self, batch: VectorBatch, writer: bytes, seq: int) -> list[Encoded]:
        shared: dict[str, Any] = {"writer": writer, "actor_id": self._session.actor_id}
        if self.makes_rollouts:
            shared["for_rollout"] = True
        out = _Output(shared | {"created_ns": batch.created_ns}, seq, [])
        try:
            if batch.dropped:
                self._drop(batch, out)
            elif batch.calls or self.episodes.held_steps.any():
                calls = batch.calls_in_order() or [interruption(np.zeros(self._num_envs, bool))]
                self._pack_calls(calls, batch, out)
            self._end_rollout_if_due(batch, out)
        except Exception:  # the courier reports it; no episode may go on as if it were whole
            self.episodes.lose_all()
            self._rollout, self._rollout_is_lost = OpenRollout(self._num_envs), True
            raise
        finally:
            self.batches += 1
            held = int(self.episodes.held_steps.sum()) * cell_bytes(batch.forms)
            self._session.budget.add((), 0, held - self._held_bytes, held - self._held_bytes)
            self._held_bytes = held
        return out.records

    def _drop(self, batch: VectorBatch, out: _Output) -> None:
        done, active = join_masks(batch.calls_in_order(), self._num_envs)
        cut_short = active.any(axis=0) & (self.episodes.steps > 0)
        self._pack_calls([interruption(cut_short)], batch, out)
        episodes = self.episodes.lose(done, active)
        self._session.budget.add((), dropped=episodes, dropped_steps=int(active.sum()))
        self._rollout.add_rows(np.zeros_like(done), np.zeros_like(done), batch.policy_version)

    def _pack_calls(self, calls: list[CopiedSteps], batch: VectorBatch, out: _Output) -> None:
        episodes = self.episodes
        joined, first_seq = JoinedSteps(calls, self._num_envs, episodes.held), out.seq
        if lost := episodes.skip_broken(joined):
            self._session.budget.add((), dropped_steps=lost)
        if self.integer_ranges is not None:
            _widen_ranges(self.integer_ranges, joined.fields)
        packer = _BlockPacker(self._session, batch, joined, out)
        stop = 0
        while (start := stop) < len(joined.ends):
            room = packer.longest_part - int(episodes.held_steps.max())
            stop += max(1, min(room, _CELLS_AT_ONCE // self._num_envs))
            parts = episodes.cut(joined, start, stop)
            cells = int(episodes.steps.sum())
            self.open_bytes = cells * cell_bytes(batch.forms)
            is_small = (
                self.open_bytes <= self._session.budget.limit // 4 and cells <= _CELLS_AT_ONCE
            )
            if batch.may_hold_back and is_small and stop > len(joined.ends):
                parts = episodes.hold_back(parts, joined)
            packer.pack(parts)
        steps = ~joined.interrupts
        self._rollout.add_rows(joined.ends[steps], joined.active[steps], batch.policy_version)
        if out.seq > first_seq:
            self._rollout.add_parts(first_seq, out.seq - first_seq)

    def _end_rollout_if_due(self, batch: VectorBatch, out: _Output) -> None:
        rollout = self._rollout
        is_too_long = rollout.rows > longest_rollout(self._num_envs)
        if not (batch.ends_rollout or batch.closes or is_too_long):
            return
        following = None
        if batch.ends_rollout and rollout.rows:
            if batch.following is None:
                self._session.budget.skipped += 1
            elif not (is_too_long or self._rollout_is_lost):
                following = {path: _as_column(leaf) for path, leaf in batch.following.items()}
        if following is not None or (self.makes_rollouts and rollout.runs):
            header = out.shared | {"seq": out.seq, "id": (id := self._session.new_id())}
            out.add(rollout.pack(header, following, compress=self._session.compress), [id])
        self._rollout, self._rollout_is_lost = OpenRollout(self._num_envs), not batch.ends_rollout


def _widen_ranges(ranges: dict[FieldPath, tuple[int, int]], fields: dict[FieldPath, Array]) -> None:
    for path, cells in fields.items():
        if is_wide_integer(cells.dtype) and cells.size:
            seen = int(cells.min()), int(cells.max()), *ranges.get(path, ())
            ranges[path] = min(seen), max(seen)


def _as_column(leaf: Any) -> Any:
    return leaf if is_blank(leaf) else join_on_host([leaf])[None]


class _BlockPacker:
    """Packs the parts of one batch, into as few blocks as the limits allow."""

    def __init__(
        self, session: Session, batch: VectorBatch, joined: JoinedSteps, out: _Output
    ) -> None:
        self._batch, self._joined, self._out = batch, joined, out
        self._lossy = session.lossy
        self._compress, self._block_bytes = session.compress, session.part_bytes
        self._step_bytes, self._final_bytes = cell_bytes(batch.forms), cell_bytes(batch.final_forms)
        room = min(session.part_bytes, MAX_RAW_BYTES - self._final_bytes)
        self.longest_part = min(room // max(self._step_bytes, 1), MAX_STEPS)

    def pack(self, parts: VectorParts) -> None:
        starts = np.concatenate([[0], np.cumsum(parts.header["length"])])
        for start, stop in self._ranges(parts.header):
            self._pack_range(parts, starts, start, stop)

    def _ranges(self, header: dict[str, Array]) -> Iterator[tuple[int, int]]:
        sizes = header["length"] * self._step_bytes + header["final"] * self._final_bytes
        ends, start = np.cumsum(sizes), 0
        per_field = LOSSY_BUFFERS if self._lossy else 1
        buffers = len(self._batch.forms) * per_field + len(self._batch.final_forms)
        most = min(MAX_BLOCK_PARTS, MAX_BLOCK_PIECES // max(buffers, 1))
        while start < len(ends):
            limit = ends[start] - sizes[start] + self._block_bytes
            stop = min(max(int(np.searchsorted(ends, limit, "right")), start + 1), start + most)
            yield start, stop
            start = stop

    def _pack_range(self, parts: VectorParts, starts: Array, start: int, stop: int) -> None:
        own = {key: values[start:stop] for key, values in parts.header.items()}
        cells = parts.cells[starts[start] : starts[stop]]
        joined = self._joined
        fields, buffers = self._steps(cells, own["length"])
        # Even if no part has them, so that a rollout in which nothing ends knows the final fields.
        if forms := self._batch.final_forms:
            finals = parts.finals[start:stop][has_final := own["final"]]
            fields += _fields("final", forms)
            buffers += self._buffers(forms, joined.final, finals, has_final.astype(int))
        else:
            del own["final"]
        if not any(version is not None for version in own.get(LAST_VERSION.name, ())):
            own.pop(LAST_VERSION.name, None)  # the key would need a newer format
        header: dict[str, Any] = self._out.shared | {"seq": self._out.seq, "count": stop - start}
        header |= {"policy_version": self._batch.policy_version, "schema": pack_schema(fields)}
        header |= {key: _per_part(values) for key, values in own.items()}
        header = {key: value for key, value in header.items() if value != DEFAULTS.get(key)}
        data = assemble_block(header, buffers)
        if stop - start == 1 or has_legal_header_size(data):
            self._out.add(data, header["id"])
        else:  # their labels are very long
            self._pack_range(parts, starts, start, (start + stop) // 2)
            self._pack_range(parts, starts, (start + stop) // 2, stop)

    def _steps(self, cells: Array, counts: Array) -> tuple[tuple[Field, ...], list[PackedBuffer]]:
        """The step fields, and their buffers."""
        forms, arrays, lossy = self._batch.forms, self._joined.fields, self._lossy
        if not lossy:
            return _fields("steps", forms), self._buffers(forms, arrays, cells, counts)
        fields: list[Field] = []
        buffers: list[PackedBuffer] = []
        for path, form in forms.items():
            if form and lossy.encodes(path):
                images = arrays[path] if len(cells) else np.zeros((0, *form.shape), form.dtype)
                of_parts = np.split(cells, np.cumsum(counts)[:-1])
                columns = [lossy.encode_field(path, images[own]) for own in of_parts]
                fields.append(Field("steps", path, str(columns[0].form)))
                buffers += _lossy_buffers(columns)
            else:
                fields += _fields("steps", {path: form})
                buffers += self._buffers({path: form}, arrays, cells, counts)
        return tuple(fields), buffers

    def _buffers(
        self, forms: Forms, arrays: Leaves, cells: Array, counts: Array
    ) -> list[PackedBuffer]:
        """A buffer for each field, from these of its cells. Each part has `counts` of them."""
        buffers = []
        for path, form in forms.items():
            if form:
                raw = arrays[path].take(cells, axis=0) if len(cells) else np.zeros(0)
                data = raw.reshape(-1).view(np.uint8).data
                pieces = self._compress and _compressed(data, counts)
                stored = list(map(len, pieces)) if pieces else None
                buffers.append(PackedBuffer(pieces or [data], form.shape, stored))
        return buffers


def _fields(section: str, forms: Forms) -> tuple[Field, ...]:
    return tuple(
        Field(section, path, "dense", name_of(form.dtype))
        if form
        else Field(section, path, blank_kind(form))
        for path, form in forms.items()
    )


def _lossy_buffers(columns: list[LossyImages]) -> list[PackedBuffer]:
    tables, *flat = zip(*map(lossy_buffers, columns), strict=True)
    return [
        PackedBuffer([table.tobytes() for table in tables], [2]),
        *(PackedBuffer([a.tobytes() for a in arrays], [list(map(len, arrays))]) for arrays in flat),
    ]


def _per_part(values: Array) -> PerPart:
    if values.dtype != object and values.min() == values.max():
        return values[0].item()
    return values.tolist()


def _compressed(data: memoryview, counts: Array) -> list[Buffer] | None:
    """Each part's piece, unless the field gains nothing from compression."""
    if not data:
        return None
    step_bytes = len(data) // int(counts.sum())
    if not (pack := compression.packer_for(data, step_bytes, int(np.count_nonzero(counts)))):
        return None
    bounds = pairwise([0, *(np.cumsum(counts) * step_bytes).tolist()])
    return [pack(data[start:stop]) if stop > start else b"" for start, stop in bounds]
