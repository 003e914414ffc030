"""Checks and copies an episode that is given all at once."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from collector.client.columns import Row
from collector.client.layout import RowLayout
from collector.client.values import as_fields, check_name, leaves
from collector.display import quoted
from collector.errors import InvalidValue
from collector.limits import MAX_DIMENSIONS, MAX_FIELDS, MAX_RAW_BYTES, MAX_STEPS, MIB
from collector.trajectory import FieldPath, LossyImages, Ragged, nest, path_name
from collector.trajectory.dtypes import DType, name_of
from collector.trajectory.parts import cuts, is_column
from collector.trajectory.ragged import as_column
from collector.trajectory.values import as_array, invalid
from collector.wire import changed_words, compression
from collector.wire.codec import ChangedColumn, Columns
from collector.wire.schema import Field

if TYPE_CHECKING:
    from collector.client.lossy import LossyFields

Leaves = dict[FieldPath, Any]

_PLAIN_BYTES = MIB  # beyond this, the copy is all that takes time


def _copy_plain(steps: Any, final: Any, part_bytes: int) -> tuple[int, Columns] | None:
    """The common case, quickly: flat dicts of small numpy arrays. Gives the length and the part.

    None leaves the episode to the general way, which also finds the words for any mistake.
    """
    if type(steps) is not dict or not steps or not (final is None or type(final) is dict):
        return None
    part, length = Columns(), 0
    fields, buffers, size = part.fields, part.buffers, 0
    for name, array in steps.items():
        if type(array) is not np.ndarray or (size := size + array.nbytes) > _PLAIN_BYTES:
            return None
        shape = array.shape
        field = _plain_field("steps", name, array.dtype, len(shape))
        if field is None or (fields and shape[0] != length):
            return None
        length = shape[0]
        fields.append(field)
        buffers.append((shape, array.tobytes()))
    for name, array in final.items() if final else ():
        if type(array) is not np.ndarray or (size := size + array.nbytes) > _PLAIN_BYTES:
            return None
        shape = (1, *array.shape)
        if (field := _plain_field("final", name, array.dtype, len(shape))) is None:
            return None
        fields.append(field)
        buffers.append((shape, array.tobytes()))
    part.size = size
    fits = size <= part_bytes and len(fields) <= MAX_FIELDS and length <= MAX_STEPS
    return (length, part) if fits else None


@lru_cache(maxsize=1024)
def _plain_field(section: str, name: Any, dtype: DType, dimensions: int) -> Field | None:
    if type(name) is not str or name_of(dtype) is None or not 0 < dimensions <= MAX_DIMENSIONS + 1:
        return None
    return Field(section, (check_name("a field name", name),), "dense", name_of(dtype))


def final_columns(final: Mapping[str, Any] | None) -> Leaves:
    """Private copies of the values of `final`, as columns of one step."""
    if final is None:
        return {}
    columns = {}
    for path, value in leaves(as_fields("final", final)):
        if value is None or isinstance(value, (str, bytes, list, dict, tuple)):
            try:
                columns[path] = as_column(value, path)
            except UnicodeEncodeError:
                raise invalid(path, "is text that is not valid Unicode") from None
        else:
            columns[path] = as_array(path, value)[None].copy()
    return columns


def size_of(columns: Leaves) -> int:
    return sum([leaf.nbytes for leaf in columns.values() if not isinstance(leaf, (dict, tuple))])


def check_totals(fields: int, size: int) -> None:
    if fields > MAX_FIELDS:
        raise InvalidValue(f"an episode has {fields} fields; the limit is {MAX_FIELDS}")
    if size > MAX_RAW_BYTES:
        raise InvalidValue(f"a step with `final` takes {size} bytes; the limit is {MAX_RAW_BYTES}")


def _step_columns(steps: Mapping[str, Any]) -> tuple[Leaves, int | None]:
    """Time-major columns that may share the caller's memory, and their length if any."""
    columns: Leaves = {}
    first: FieldPath = ()
    length = None
    for path, value in leaves(as_fields("steps", steps)):
        if isinstance(value, list):
            columns.update(_from_list(path, value))
        elif isinstance(value, dict | tuple):
            columns[path] = value
            continue
        else:
            if not isinstance(value, Ragged | LossyImages):
                scalar = value is None or isinstance(value, str | bytes)
                if scalar or not (value := as_array(path, value, batch_axes=1)).ndim:
                    raise invalid(path, "has no time axis: give an array or a list of steps")
            columns[path] = value
        if length is None:
            length, first = len(value), path
        elif len(value) != length:
            raise invalid(
                path, f"has {len(value)} steps, but {quoted(path_name(first))} has {length}"
            )
    return columns, length


def _from_list(path: FieldPath, values: list[Any]) -> Leaves:
    if not values:
        return {path: np.zeros(0)}
    # Under its whole path, so that errors name the field; a tuple's places become keys for that.
    alias = tuple(map(str, path))
    layout = RowLayout()
    rows: list[Row] = []
    for value in values:
        layout, row, _ = layout.admit(nest({alias: value}), rows)
        rows.append(row)
    return {path + inner[len(path) :]: column for inner, column in layout.columns(rows).items()}


def _changes_of(leaf: Any) -> ChangedColumn | None:
    """What to keep in place of a copy, if that pays."""
    if not isinstance(leaf, np.ndarray) or leaf.nbytes < compression.MIN_BYTES:
        return None
    if not leaf[:1].flags.c_contiguous:  # a step's bytes can be had only by copying them
        return None
    changes = changed_words.find(leaf.reshape(len(leaf), -1).view(np.uint8))
    return changes and ChangedColumn(leaf.dtype, leaf.shape, changes)


def copy_parts(
    steps: Any, final: Any, part_bytes: int, length: int, compress: bool
) -> list[tuple[int, Columns]]:
    """The episode's parts, each a private copy, with its length. `length` is for no columns."""
    if plain := _copy_plain(steps, final, part_bytes):
        return [plain]
    found, own_length = _step_columns(steps)
    finals = final_columns(final)
    length = length if own_length is None else own_length
    parts = []
    for cut, own in _cut(found, length, part_bytes):
        part = Columns()
        if compress:
            own = {path: _changes_of(leaf) or leaf for path, leaf in own.items()}
        part.add("steps", own, copy=True)
        if cut.stop == length:
            part.add("final", finals)
        check_totals(len(part.fields), part.size)
        parts.append((cut.stop - cut.start, part))
    return parts


def _cut(found: Leaves, length: int, part_bytes: int) -> Iterator[tuple[slice, Leaves]]:
    for cut in cuts([leaf for leaf in found.values() if is_column(leaf)], length, part_bytes):
        yield cut, {path: leaf[cut] if is_column(leaf) else leaf for path, leaf in found.items()}


def part_columns(steps: Callable[[], Leaves], final: Leaves) -> Columns:
    """Make a part's columns. The I/O thread calls this, so that the actor does not pay for it."""
    columns = Columns()
    columns.add("steps", steps())
    columns.add("final", final)
    return columns


@dataclass(slots=True)
class UnencodedColumns:
    """A part whose lossy fields are still images. The I/O thread calls it."""

    lossy: "LossyFields"
    steps: Leaves
    final: Leaves
    size: int

    def __call__(self) -> Columns:
        return part_columns(partial(self.lossy.encode, self.steps.copy), self.final)


def copy_lossy_parts(
    steps: Any, final: Any, part_bytes: int, length: int, lossy: "LossyFields"
) -> list[tuple[int, UnencodedColumns]]:
    """As `copy_parts`, for a client that has lossy fields."""
    found, own_length = _step_columns(steps)
    finals = final_columns(final)
    lossy.check_columns(found)
    length = length if own_length is None else own_length
    parts = []
    for cut, own in _cut(found, length, part_bytes):
        ending = finals if cut.stop == length else {}
        check_totals(len(own) + len(ending), size := size_of(own) + size_of(ending))
        copies = {path: deepcopy(leaf) if is_column(leaf) else leaf for path, leaf in own.items()}
        parts.append((cut.stop - cut.start, UnencodedColumns(lossy, copies, ending, size)))
    return parts
