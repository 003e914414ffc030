"""From a column of a LeRobot table to a field."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.trajectory import Array, Ragged
from collector.trajectory.json_values import pack_json


def field_of(name: str, column: pa.ChunkedArray) -> Array | Ragged:
    """Numbers keep their dtype. What is neither numbers, text nor bytes becomes JSON.

    Raises `InvalidValue` for what JSON cannot hold either.
    """
    values = pa.concat_arrays(column.chunks)
    if isinstance(values, pa.ExtensionArray):  # as Hugging Face's arrays of 2 to 5 dimensions are
        values = values.storage
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type in (pa.string(), pa.large_string()):
        return Ragged.of_strings("text", values.cast(pa.large_binary()).to_pylist())
    if values.type in (pa.binary(), pa.large_binary()):
        return Ragged.of_strings("bytes", values.to_pylist())
    if (numbers := _numbers(values)) is not None:
        return numbers
    items = [None if item is None else pack_json((name,), item) for item in values.to_pylist()]
    return Ragged.of_strings("json", items)


def _numbers(values: pa.Array) -> Array | Ragged | None:
    """None unless each row is null or an array of numbers, in which only the first size varies."""
    present = values.is_valid().to_numpy(zero_copy_only=False)
    items, sizes = values.drop_null(), []
    while pa.types.is_nested(items.type) and hasattr(items, "values") and not items.null_count:
        if pa.types.is_map(items.type):
            return None
        sizes.append(pc.list_value_length(items).to_numpy())
        items = items.flatten()
    is_number = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating)
    if items.null_count or not any(test(items.type) for test in is_number):
        return None
    if any(len(np.unique(inner)) > 1 for inner in sizes[1:]):
        return None
    flat = items.to_numpy(zero_copy_only=False)
    shapes = np.zeros((len(values), len(sizes)), np.int64)
    for axis, each in enumerate(sizes):
        shapes[present, axis] = each.max(initial=0) if axis else each
    if present.all() and (shapes == shapes[0]).all():
        regular: Array = flat.reshape(len(values), *shapes[0])
        return regular
    return Ragged("array", flat, shapes, present)
