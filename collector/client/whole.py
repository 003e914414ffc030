"""Checks and copies an episode that is given all at once."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from collector.client.layout import Layout, Row
from collector.client.values import as_array, invalid, leaves
from collector.errors import InvalidValue
from collector.limits import MAX_FIELDS, MAX_RAW_BYTES, MAX_STEPS
from collector.text import quoted
from collector.trajectory import FieldPath, Ragged, nest, path_name
from collector.trajectory.parts import cuts, is_column
from collector.wire.codec import Columns, as_column

Leaves = dict[FieldPath, Any]


def final_columns(final: Mapping[str, Any] | None) -> Leaves:
    """Private copies of the values of `final`, as columns of one step."""
    if final is None:
        return {}
    if not isinstance(final, Mapping):
        raise InvalidValue(f"final must be a dict of fields, not {type(final).__name__}")
    columns = {}
    for path, value in leaves(final):
        if value is None or isinstance(value, str | bytes | bytearray | dict | tuple):
            try:
                columns[path] = as_column(bytes(value) if type(value) is bytearray else value)
            except UnicodeEncodeError:
                raise invalid(path, "is text that is not valid Unicode") from None
        else:
            columns[path] = as_array(path, value)[None].copy()
    return columns


def size_of(columns: Leaves) -> int:
    return sum(column.nbytes for column in columns.values() if is_column(column))


def check_totals(fields: int, size: int) -> None:
    if fields > MAX_FIELDS:
        raise InvalidValue(f"an episode has {fields} fields; the limit is {MAX_FIELDS}")
    if size > MAX_RAW_BYTES:
        raise InvalidValue(f"a step with `final` takes {size} bytes; the limit is {MAX_RAW_BYTES}")


def step_columns(steps: Mapping[str, Any]) -> tuple[Leaves, int | None, int]:
    """Time-major columns that may share the caller's memory, their length if any, their bytes."""
    if not isinstance(steps, Mapping):
        raise InvalidValue(f"steps must be a dict of fields, not {type(steps).__name__}")
    columns: Leaves = {}
    first: FieldPath = ()
    length, size = None, 0
    for path, value in leaves(steps):
        if isinstance(value, list):
            found = _from_list(path, value)
            columns.update(found)
            size += size_of(found)
        elif type(value) in (dict, tuple):
            columns[path] = value
            continue
        else:
            if not isinstance(value, Ragged):
                scalar = value is None or isinstance(value, str | bytes)
                if scalar or not (value := as_array(path, value, time_major=True)).ndim:
                    raise invalid(path, "has no time axis: give an array or a list of steps")
            columns[path] = value
            size += value.nbytes
        if length is None:
            length, first = len(value), path
        elif len(value) != length:
            raise invalid(
                path, f"has {len(value)} steps, but {quoted(path_name(first))} has {length}"
            )
    return columns, length, size


def _from_list(path: FieldPath, values: list[Any]) -> Leaves:
    if not values:
        return {path: np.zeros(0)}
    # Under its whole path, so that errors name the field; a tuple's places become keys for that.
    alias = tuple(map(str, path))
    layout = Layout()
    rows: list[Row] = []
    for value in values:
        layout, row, _ = layout.admit(nest({alias: value}), rows)
        rows.append(row)
    return {path + inner[len(path) :]: column for inner, column in layout.columns(rows).items()}


def copy_parts(
    steps: Leaves, length: int, size: int, final: Leaves, part_bytes: int
) -> Iterator[tuple[slice, Columns]]:
    """The episode's parts, each a private copy, with the steps that it covers."""
    whole = size <= part_bytes and length <= MAX_STEPS
    columns = [] if whole else [leaf for leaf in steps.values() if is_column(leaf)]
    for cut in [slice(0, length)] if whole else cuts(columns, length, part_bytes):
        part = Columns()
        chosen = steps if whole else {p: c[cut] if is_column(c) else c for p, c in steps.items()}
        part.add("steps", chosen, copy=True)
        if cut.stop == length:
            part.add("final", final)
        check_totals(len(part.fields), part.size)
        yield cut, part
