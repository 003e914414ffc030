"""Between a trajectory's columns and a record's buffers."""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise, repeat
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from collector.display import quoted
from collector.errors import BadMessage, DamagedData, InvalidValue
from collector.limits import MAX_DIMENSIONS, MAX_RAW_BYTES, MIB
from collector.storage.filesystem import Buffer
from collector.trajectory import (
    Array,
    FieldPath,
    LossyImages,
    Ragged,
    Trajectory,
    flatten,
    nest,
    path_name,
)
from collector.trajectory.annotations import Annotation
from collector.trajectory.dtypes import DType, name_of
from collector.trajectory.labels import LABEL_NAMES, LAST_VERSION
from collector.trajectory.ragged import Kind, as_column
from collector.trajectory.tree import blank_kind, blank_of, is_blank_kind
from collector.video.form import ImageForm, image_form
from collector.wire import compression
from collector.wire.block import Block
from collector.wire.block_header import DEFAULTS, WRITER_BYTES, each, shortest, total
from collector.wire.changed_words import ChangedWords
from collector.wire.metadata import pack_metadata, unpack_metadata
from collector.wire.record import (
    PADDING,
    PackedBuffer,
    WireRecord,
    assemble,
    assemble_block,
    check_unsent,
    parse,
)
from collector.wire.schema import Field, Schema, pack_schema, parse_schema, plain_schema_keys

# A header leaves out each of these keys that has this value.
_DEFAULTS = {
    key: DEFAULTS.get(key) for key in ("part", "first_step", "last", "interrupted", *LABEL_NAMES)
}


class ChangedColumn(NamedTuple):
    """A dense column of which only the changes were kept."""

    dtype: DType
    shape: tuple[int, ...]
    changes: ChangedWords


class Columns:
    """A part's fields and buffers on their way into a record. Add the steps before the finals."""

    __slots__ = ("_changes", "buffers", "fields", "needs_block", "size")

    def __init__(self) -> None:
        self.fields: list[Any] = []  # each has the items of a `Field`
        self.buffers: list[tuple[tuple[int, ...], Buffer]] = []
        self.size = 0
        self.needs_block = False  # version 1 has neither changed words nor lossy fields
        self._changes: dict[int, ChangedWords] = {}  # by the place of its buffer, until `compress`

    def add(self, section: str, leaves: Mapping[FieldPath, Any], *, copy: bool = False) -> None:
        """Add columns, and blanks. A final column has one step.

        After a `ChangedColumn`, the buffers are not complete until `compress` has been called.
        """
        for path, leaf in leaves.items():
            if isinstance(leaf, np.ndarray):
                self.fields.append((section, path, "dense", _dtype_name(path, leaf.dtype)))
                self._add_buffer(leaf, copy)
            elif isinstance(leaf, Ragged):
                typed = ("ragged", _dtype_name(path, leaf.values.dtype))
                form = typed if leaf.kind == "array" else (leaf.kind, None)
                self.fields.append((section, path, *form))
                shapes = leaf.shapes * leaf.present[:, None]
                self._add_buffer(np.column_stack([leaf.present, shapes]).astype(np.int64), False)
                self._add_buffer(leaf.values, copy)
            elif isinstance(leaf, ChangedColumn):
                self.fields.append((section, path, "dense", _dtype_name(path, leaf.dtype)))
                self._changes[len(self.buffers)] = leaf.changes
                self.buffers.append((leaf.shape, b""))
                self.size += leaf.changes.steps * leaf.changes.step_bytes
            elif isinstance(leaf, LossyImages):
                self.fields.append((section, path, str(leaf.form), None))
                for array in lossy_buffers(leaf):
                    self._add_buffer(array, copy)
                self.needs_block = True
            elif isinstance(leaf, dict | tuple):
                self.fields.append((section, path, blank_kind(leaf), None))
            else:
                raise InvalidValue(f"field {quoted(path_name(path))} is not an array or a Ragged")

    def _add_buffer(self, array: Array, copy: bool) -> None:
        data: Buffer
        if array.nbytes < MIB:
            data = array.tobytes()
        else:  # unlike `tobytes`, this copy lets other threads run
            flat = (array.copy() if copy else np.ascontiguousarray(array)).reshape(-1)
            data = flat.view(np.uint8).data
        self.buffers.append((array.shape, data))
        self.size += len(data)

    def compress(self, *, only_zstd: bool = False) -> None:
        """Replace each buffer that gains from it by its smaller form. `size` stays as it is."""
        if self.size < compression.MIN_BYTES and not self._changes:
            return
        for place, (shape, data) in enumerate(self.buffers):
            if changes := self._changes.pop(place, None):
                piece: Buffer = compression.pack_changes(changes)
                self.needs_block = True
            elif len(data) >= compression.MIN_BYTES:
                step_bytes = len(data) if only_zstd else len(data) // shape[0]
                piece = compression.pack_piece(data, step_bytes)
                self.needs_block |= compression.is_changed_words(piece, len(data))
            else:
                continue
            self.buffers[place] = shape, piece

    def can_join(self, other: "Columns") -> bool:
        """Whether the two parts may share a block."""
        if self.fields != other.fields:
            return False
        for (ours, _), (theirs, _) in zip(self.buffers, other.buffers):  # noqa: B905 (it costs a call)
            if len(ours) != len(theirs):
                return False
        return True

    def pack(self, header: dict[str, Any]) -> bytes:
        """This part's own record, once `header` has gained the keys that describe these columns."""
        entries = []
        body = []
        for shape, data in self.buffers:
            entries.append((size := len(data), *shape))
            body.append(data)
            if size & 7:
                body.append(PADDING[size & 7])
        header |= plain_schema_keys(pack_schema(tuple(self.fields)))
        header["buffers"] = entries
        return assemble(header, body)


def lossy_buffers(column: LossyImages) -> tuple[Array, Array, Array]:
    return column.table, column.sizes, column.data


def pack_parts(
    writer: bytes, seq: int, headers: Sequence[dict[str, Any]], parts: Sequence[Columns]
) -> bytes:
    """One record of parts that can join, and have one actor. They are numbered from `seq` on."""
    is_annotation = "annotation" in headers[0]
    if len(parts) == 1 and not (parts[0].needs_block or is_annotation):
        return parts[0].pack(headers[0] | {"writer": writer, "seq": seq})
    keys = dict.fromkeys(chain.from_iterable(headers))
    header: dict[str, Any] = {key: [each.get(key) for each in headers] for key in keys}
    header |= {
        "writer": writer,
        "seq": seq,
        "count": len(parts),
        "actor_id": headers[0]["actor_id"],
    }
    if is_annotation:
        header["annotation"] = True
    header["schema"] = schema = pack_schema(tuple(parts[0].fields))
    by_buffer = zip(*[part.buffers for part in parts], strict=True)
    buffers = []
    for (dtype, role), buffer in zip(parse_schema(schema).buffers, by_buffer, strict=True):
        shapes, pieces = zip(*buffer, strict=True)
        sizes = list(map(list, zip(*shapes, strict=True)))
        stored = list(map(len, pieces))
        is_plain = sum(stored) == sum(map(prod, shapes)) * dtype.itemsize
        buffers.append(
            PackedBuffer(pieces, sizes[role != "values" :], None if is_plain else stored)
        )
    return assemble_block(header, buffers)


def _dtype_name(path: FieldPath, dtype: DType) -> str:
    if name := name_of(dtype):
        return name
    raise InvalidValue(f"field {quoted(path_name(path))} has unsupported dtype {dtype}")


def header_of(trajectory: Trajectory) -> dict[str, Any]:
    """The keys of a record's header that a trajectory decides."""
    header = {key: getattr(trajectory, key) for key in ("id", "actor_id", "created_ns", "length")}
    for key, default in _DEFAULTS.items():
        if (value := getattr(trajectory, key)) != default:
            header[key] = value
    if trajectory.last_policy_version != trajectory.policy_version:
        header[LAST_VERSION.name] = trajectory.last_policy_version
    if trajectory.metadata:
        header["metadata"] = pack_metadata(trajectory.metadata)
    return header


def encode(
    trajectory: Trajectory,
    writer: bytes = bytes(WRITER_BYTES),
    seq: int = 1,
    *,
    compress: bool = True,
) -> bytes:
    """One record from a trajectory in the form that `decode` gives. `split` a long one first."""
    header = {"writer": writer, "seq": seq} | header_of(trajectory)
    columns = columns_of(trajectory)
    if compress:
        columns.compress(only_zstd=True)
    return pack_parts(writer, seq, [header], [columns])


def columns_of(trajectory: Trajectory, *, copy: bool = False) -> Columns:
    final = {path: as_column(value, path) for path, value in flatten(trajectory.final).items()}
    columns = Columns()
    columns.add("steps", flatten(trajectory.steps), copy=copy)
    columns.add("final", final, copy=copy)
    if columns.size > MAX_RAW_BYTES:
        raise InvalidValue(f"a part takes {columns.size} bytes; the limit is {MAX_RAW_BYTES}")
    return columns


def checked_copy(part: Trajectory) -> tuple[Trajectory, int]:
    """A copy of a part that passes every check and limit of the wire, or else `InvalidValue`.

    It equals what `decode` would give, but mostly makes no record, and its arrays may be read-only.
    Also returns the size that its record would have, uncompressed.
    """
    try:
        columns = columns_of(part, copy=True)
        if columns.needs_block:
            data = pack_parts(bytes(WRITER_BYTES), 1, [header_of(part)], [columns])
            return decode(parse(data)), len(data)
        header = {"writer": bytes(WRITER_BYTES), "seq": 1} | header_of(part)
        header |= plain_schema_keys(pack_schema(tuple(columns.fields)))
        header["buffers"] = [(len(data), *shape) for shape, data in columns.buffers]
        body_size = sum(len(data) + 7 & ~7 for _, data in columns.buffers)
        header, schema, size = check_unsent(header, body_size)
        buffers = zip(columns.buffers, schema.buffers, strict=True)
        arrays: list[Array] = [
            np.ndarray(shape, type_, data) for (shape, data), (type_, _) in buffers
        ]
        return _trajectory(header, schema, arrays), size
    except (BadMessage, ValueError, TypeError, OverflowError) as error:
        raise InvalidValue(f"trajectory {quoted(part.id)}: {error}") from None


def decode(record: WireRecord, index: int = 0) -> Trajectory:
    """A record's part, whose arrays are aligned, writable and its own. Raises `BadMessage`.

    They are copies, since a view would keep a whole block in memory for the sake of one part.
    """
    if (block := record.block) is None:
        return _trajectory(record.header, record.schema, _arrays(record))
    arrays = block.copy_arrays(index) if block.is_plain else _inflated_arrays(block, index)
    schema = parse_schema(block.schema_bytes(index)) if "final" in block.header else block.schema
    trajectory = _trajectory(block.labels(index), schema, arrays)
    trajectory.metadata = block.metadata(index)
    return trajectory


def decode_annotations(record: WireRecord) -> list[Annotation]:
    """The parts of a record that `is_annotation`."""
    assert record.block is not None
    values = map(record.block.metadata, range(record.count))
    columns = record.values("created_ns"), repeat(record.writer), record.seqs, record.values("id")
    labels = record.values("group_id"), repeat(record.actor_id)
    return list(map(Annotation, *columns, values, *labels))


def decode_annotation(record: WireRecord, index: int) -> Annotation:
    """One annotation. Parts may share their values, so decoding all may take far more memory."""
    assert record.block is not None
    created_ns, id_, group_id = (record.value(k, index) for k in ("created_ns", "id", "group_id"))
    seq, values = record.seqs[index], record.block.metadata(index)
    return Annotation(created_ns, record.writer, seq, id_, values, group_id, record.actor_id)


def _inflated_arrays(block: Block, index: int) -> list[Array]:
    arrays: list[Array] = []
    for (shape, piece), (dtype, _) in zip(block.pieces(index), block.schema.buffers, strict=False):
        size = prod(shape) * dtype.itemsize
        raw = bytearray(piece) if len(piece) == size else compression.inflate(piece, size)
        arrays.append(np.ndarray(shape, dtype, raw))
    return arrays


def decode_buffers(record: WireRecord) -> list[Array]:
    """Each buffer as one array of all its parts' rows, which must share a shape.

    They may be views of the record, read-only and unaligned. Raises `BadMessage`.
    """
    if (block := record.block) is None:
        return _arrays(record)
    arrays = []
    for place, (dtype, start, (rows, *sizes), stored) in enumerate(block.buffers):
        shape = (total(rows, block.count), *map(shortest, sizes))
        if stored is None:
            arrays.append(np.ndarray(shape, dtype, block.body, start))
            continue
        raw = np.empty(prod(shape) * dtype.itemsize, np.uint8)
        row_bytes, end = prod(shape[1:]) * dtype.itemsize, 0
        for count, (first, last) in zip(
            each(rows, block.count), pairwise(block.starts[place]), strict=True
        ):
            piece, size = block.body[first:last], count * row_bytes
            end += size
            raw[end - size : end] = (
                piece if len(piece) == size else compression.inflate(piece, size)
            )
        arrays.append(np.ndarray(shape, dtype, raw))
    return arrays


def _trajectory(header: dict[str, Any], schema: Schema, arrays: list[Array]) -> Trajectory:
    if schema.names is not None:
        count = schema.step_fields
        steps = dict(zip(schema.names[:count], arrays))  # noqa: B905 (it costs a call)
        final = {}
        for place in range(count, len(arrays)):
            final[schema.names[place]] = arrays[place][0]
    else:
        steps, final = _nested(schema.fields, arrays)
    get = header.get
    trajectory = Trajectory(
        id=header["id"],
        actor_id=header["actor_id"],
        steps=steps,
        final=final,
        metadata=unpack_metadata(header["metadata"]) if "metadata" in header else {},
        part=get("part", 0),
        first_step=get("first_step", 0),
        last=get("last", True),
        interrupted=get("interrupted", False),
        created_ns=header["created_ns"],
        length=header["length"],
        _last_version=get(LAST_VERSION.name),
    )
    for name in LABEL_NAMES:  # quicker than passing them with `**`
        if name in header:
            setattr(trajectory, name, header[name])
    return trajectory


def _arrays(record: WireRecord) -> list[Array]:
    body = bytearray(memoryview(record.data)[record.body_start :])
    arrays: list[Array] = []
    offset = 0
    for entry, (dtype, _) in zip(record.header["buffers"], record.schema.buffers, strict=True):
        stored, *shape = entry
        if stored == (size := prod(shape) * dtype.itemsize):
            arrays.append(np.ndarray(shape, dtype, body, offset))
        else:
            raw = compression.inflate_zstd(memoryview(body)[offset : offset + stored], size)
            arrays.append(np.ndarray(shape, dtype, raw))
        offset += stored + 7 & ~7
    return arrays


def _nested(fields: tuple[Field, ...], arrays: list[Array]) -> tuple[dict[str, Any], ...]:
    remaining = iter(arrays)
    sections: dict[str, dict[FieldPath, Any]] = {"steps": {}, "final": {}}
    for field in fields:
        leaf: Any
        if is_blank_kind(field.kind):
            leaf = blank_of(field.kind)
        elif field.dtype is None and (form := image_form(field.kind)):
            leaf = _lossy(field, form, next(remaining), next(remaining), next(remaining))
        else:
            leaf = next(remaining)
            if field.kind != "dense":
                leaf = _ragged(field, leaf, next(remaining))
            if field.section == "final":
                leaf = leaf[0]
        sections[field.section][field.path] = leaf
    return nest(sections["steps"]), nest(sections["final"])


def _lossy(field: Field, form: ImageForm, table: Array, sizes: Array, data: Array) -> LossyImages:
    try:
        return LossyImages(form, data, sizes, table)
    except DamagedData as error:
        raise BadMessage(f"field {quoted(path_name(field.path))}: {error}") from None


def _ragged(field: Field, index: Array, values: Array) -> Ragged:
    """`index` has a row for each step: 1 and the step's shape, or all zeros if it is absent."""
    name = quoted(path_name(field.path))
    widths = range(1, MAX_DIMENSIONS + 2) if field.kind == "ragged" else (2,)
    if index.ndim != 2 or index.shape[1] not in widths or (index < 0).any():
        raise BadMessage(f"field {name} has an invalid index")
    present, shapes = index[:, 0] == 1, index[:, 1:]
    # In floats, because a hostile product wraps around in integers.
    spans = np.maximum(shapes, 1).prod(axis=1, dtype=np.float64)
    counted = spans[present & shapes.all(axis=1)].sum()
    if index[~present].any() or spans.max(initial=0) > 1 << 40 or counted != len(values):
        raise BadMessage(f"the shapes of field {name} do not add up to its {len(values)} values")
    kind = cast(Kind, "array" if field.kind == "ragged" else field.kind)
    column = Ragged(kind, values, shapes, present)
    if kind == "text" and not _is_text(column):
        raise BadMessage(f"field {name} is not valid UTF-8")
    if kind == "json":
        _check_json(name, column, field.section)
    return column


def _check_json(name: str, column: Ragged, section: str) -> None:
    """Now, so that no step raises when a learner reads it. In `final`, a dict would be fields."""
    try:
        for value in column:
            if section == "final" and not isinstance(value, list | None):
                raise DamagedData("in final, JSON must be a list")
    except DamagedData as error:
        raise BadMessage(f"field {name}: {error}") from None


def _is_text(column: Ragged) -> bool:
    try:
        str(column.values.data, "utf-8")
    except UnicodeDecodeError:
        return False
    starts = column.offsets[column.offsets < len(column.values)]
    return not (column.values[starts] & 0xC0 == 0x80).any()  # no step starts inside a character
