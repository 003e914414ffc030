"""The fields within a Parquet table's columns, and their values as `Lists`.

A field's path leads through any number of records (structs), and through one list at most. So a
list of records and a record of lists have the same values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.display import printable
from collector.stages.tensorize.events import Lists
from collector.trajectory import Array

ColumnPath: TypeAlias = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ParquetField:
    path: ColumnPath
    record: ColumnPath  # the start of `path`: the list of records that it lies in, else its record
    type: pa.DataType  # of one value
    stored: range  # the file's own columns, by number, that must be read for it

    @property
    def problem(self) -> str | None:
        """Why it cannot be stacked."""
        tests = pa.types
        numeric = (tests.is_integer, tests.is_floating, tests.is_decimal, tests.is_boolean)
        if any(test(self.type) for test in numeric) or tests.is_null(self.type):
            return None
        is_text = "string" in str(self.type) and not tests.is_nested(self.type)
        return f"holds {'text' if is_text else printable(self.type, 80)}"


def fields_of(schema: pa.Schema) -> Iterator[ParquetField]:
    return _record_fields(schema, (), None, 0, None)


def _record_fields(
    record: Sequence[pa.Field],
    above: ColumnPath,
    listed_at: ColumnPath | None,
    first: int,
    whole: range | None,
) -> Iterator[ParquetField]:
    """`first` numbers the record's first stored column. `whole` has those that go together."""
    for field in record:
        path, kind = (*above, field.name), _plain_type(field.type)
        stored = range(first, first + _stored_count(kind))
        starts_list = listed_at is None and _is_list(kind)
        element = kind.value_type if starts_list else field.type
        # pyarrow cannot read only a part of an extension type.
        is_extension = any(isinstance(t, pa.BaseExtensionType) for t in (field.type, element))
        together = whole or (stored if is_extension else None)
        if pa.types.is_struct(kind := _plain_type(element)):
            yield from _record_fields(
                kind, path, path if starts_list else listed_at, first, together
            )
        else:
            yield ParquetField(path, listed_at or above, kind, together or stored)
        first = stored.stop


def _stored_count(kind: pa.DataType) -> int:
    """Parquet stores a column for each leaf of a nested type."""
    kind = _plain_type(kind)
    return sum(_stored_count(kind.field(n).type) for n in range(kind.num_fields)) or 1


def to_lists(column: pa.Array, path: ColumnPath = ()) -> Lists:
    """The field at `path` within a column. If the column lacks it, no event has a value."""
    values, lengths = _plain_array(column), None
    while True:
        if lengths is None and _is_list(values.type):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            values = _plain_array(values.flatten())  # skips what lies under a null, or off a slice
        elif path and pa.types.is_struct(values.type) and values.type.get_field_index(path[0]) >= 0:
            index = values.type.get_field_index(path[0])
            # Unlike `field`, `flatten` makes the fields of a null record null.
            values, path = _plain_array(values.flatten()[index]), path[1:]
        elif path or pa.types.is_nested(values.type):
            return no_values(len(column))
        else:
            return _numbers(np.ones(len(column), np.int32) if lengths is None else lengths, values)


def no_values(events: int) -> Lists:
    return Lists(np.zeros(events, np.int32), np.zeros(0, bool))


def _numbers(lengths: Array, values: pa.Array) -> Lists:
    if values.null_count == len(values):
        return Lists(lengths, np.zeros(len(values), bool), np.zeros(len(values), bool))
    if pa.types.is_decimal(values.type):
        # By way of text, as pyarrow's direct cast can miss the nearest float.
        values = values.cast(pa.string()).cast(pa.float64() if values.type.scale else pa.int64())
    if not values.null_count:
        return Lists(lengths, values.to_numpy(zero_copy_only=False))
    # With nulls, pyarrow would hand integers over as floats.
    valid = values.is_valid().to_numpy(zero_copy_only=False)
    given = values.drop_null().to_numpy(zero_copy_only=False)
    filled = np.zeros(len(values), given.dtype)
    filled[valid] = given
    return Lists(lengths, filled, valid)


def _is_list(kind: pa.DataType) -> bool:
    plain = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(kind, plain | views) and not pa.types.is_map(kind)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _plain_array(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return _plain_array(array.storage)
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array
