"""Which CSV columns a part's fields get, and what stands in them."""

import json
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, Literal, TypeAlias, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_hexdigest

from collector.errors import DamagedData
from collector.formats.arrow import elements
from collector.formats.csv import cells
from collector.formats.rows import STRINGS, FileField, FileSchema
from collector.trajectory import Array, Column, Ragged
from collector.trajectory.dtypes import BOOL, BY_NAME, INT64
from collector.trajectory.labels import LABEL_NAMES
from collector.trajectory.ragged import Kind, json_as_text, stored_values

# A shape gives each element a column; "list" puts a step's array in one cell; "out" leaves it out.
Form: TypeAlias = tuple[int, ...] | Literal["list", "out"]

LEADING = ("id", "actor_id", "step")
PART_COLUMNS = (*LABEL_NAMES, "part", "last", "interrupted")  # the same on all of a part's rows
TRAILING = (*PART_COLUMNS, "metadata", "part_info", "file_info")
MAX_SPREAD_TOTAL = 4096  # elements of all of a file's arrays that get a column each
_BYTES_PREFIX = "hex:"


class CsvColumns:
    """The columns of one file."""

    def __init__(self, file_schema: FileSchema, forms: tuple[Form, ...]) -> None:
        self.file_schema = file_schema
        self.forms = forms
        self.json = f'{{"fields":{file_schema.json},"forms":{json.dumps(forms)}}}'
        self.digest = xxh3_64_hexdigest(self.json.encode())[:8]
        fields = list(zip(file_schema.stored, file_schema.names, forms, strict=True))
        self.left_out = tuple(name for _, name, form in fields if form == "out")
        self.headers = [list(_headers(*field)) for field in fields]
        self.header = [*LEADING, *(name for names in self.headers for name in names), *TRAILING]

    def __hash__(self) -> int:
        return hash(self.json)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CsvColumns) and self.json == other.json

    @classmethod
    def parse(cls, text: bytes) -> "CsvColumns":
        plan = json.loads(text)
        forms = [form if form in ("list", "out") else tuple(form) for form in plan["forms"]]
        shapes = [form for form in forms if isinstance(form, tuple) and form]
        are_sizes = all(type(size) is int and size >= 0 for shape in shapes for size in shape)
        if not are_sizes or sum(map(prod, shapes)) > MAX_SPREAD_TOTAL:
            raise DamagedData("it lists impossible shapes for its columns")
        return cls(FileSchema.parse(plan["fields"]), tuple(forms))


def _headers(field: FileField, name: str, form: Form) -> Iterator[str]:
    if form == "list":
        yield from (name, f"{name}:shape") if field.rank > 1 else (name,)
    elif form != "out" and 0 not in form:
        halves = (":real", ":imag") if field.type.startswith("complex") else ("",)
        for index in product(*map(range, form)):
            yield from (name + "".join(f"[{i}]" for i in index) + half for half in halves)


def format_field(field: FileField, form: Form, columns: Sequence[Column]) -> list[pa.Array]:
    """For each of the field's headers, a cell for each step of these columns."""
    if form == "out":
        return []
    if field.type in (*STRINGS, "none"):
        items = (item for column in columns for item in json_as_text(column))
        return [pa.array(list(map(_string, items)), cells.TEXT)]
    values = cells.reals(np.concatenate(list(map(stored_values, columns))))
    halves = 2 if field.type.startswith("complex") else 1
    texts = cells.format_numbers(values, as_json=form == "list")
    present = np.concatenate(
        [c.present if isinstance(c, Ragged) else np.ones(len(c), bool) for c in columns]
    )
    if form == "list":
        shapes = np.concatenate([Ragged.of(column).shapes for column in columns])
        lists = [_format_lists(texts, shapes.prod(axis=1) * present * halves, present)]
        if field.rank > 1:
            extents = cells.format_numbers(shapes.ravel())
            lists.append(_format_lists(extents, np.full(len(shapes), field.rank), present))
        return lists
    width = prod(form) * halves
    starts = (np.cumsum(present) - 1) * width
    return [texts.take(elements.to_arrow(starts + place, present)) for place in range(width)]


def _string(item: str | bytes | None) -> str | None:
    if isinstance(item, bytes):
        return _BYTES_PREFIX + item.hex()
    return None if item is None else cells.guard(item)


def _format_lists(texts: pa.Array, counts: Array, present: Array) -> pa.Array:
    inner = pc.binary_join(elements.lists(elements.offsets(counts), texts), cells.literal(","))
    whole = cells.join(cells.literal('"['), inner, cells.literal(']"'))
    return pc.if_else(elements.to_arrow(present), whole, None)


def parse_field(field: FileField, form: Form, texts: list[pa.Array], steps: int) -> Ragged:
    """The inverse of `format_field`, as one column."""
    if form == "out" or field.type == "none":
        return Ragged.absent(steps)
    if field.type in STRINGS:
        items = [_unstring(field, cell) for cell in texts[0].to_pylist()]
        return Ragged.of_strings(cast(Kind, field.type), items)
    dtype = BY_NAME[field.type]
    present = np.ones(steps, bool)
    if texts:
        present = elements.to_numpy(pc.not_equal(texts[0], ""), BOOL).copy()
        texts = [column.filter(elements.to_arrow(present)) for column in texts]
    shapes = np.zeros((steps, field.rank), np.int64)
    if form != "list":
        shapes[present] = form
        real = cells.reals(np.zeros(0, dtype)).dtype
        spread = [cells.parse_numbers(column, real) for column in texts]
        values = np.column_stack(spread).reshape(-1).view(dtype) if spread else np.zeros(0, dtype)
        return Ragged("array", values, shapes, present)
    items, counts = _parse_lists(texts[0])
    if field.rank > 1:
        extents = cells.parse_numbers(_parse_lists(texts[1])[0], INT64)
    else:
        extents = counts // (2 if dtype.kind == "c" else 1)
    shapes[present] = extents.reshape(-1, field.rank)
    return Ragged("array", cells.parse_numbers(items, dtype), shapes, present)


def _unstring(field: FileField, cell: str) -> bytes | None:
    if not cell:
        return None
    if field.type == "bytes":
        return bytes.fromhex(cell.removeprefix(_BYTES_PREFIX))
    return cell.removeprefix("'").encode()


def _parse_lists(texts: pa.Array) -> tuple[pa.Array, Any]:
    """The items of all the lists, and how many each has."""
    inner = pc.ascii_trim(texts, "[]")
    lists = pc.split_pattern(pc.if_else(pc.equal(inner, ""), None, inner), ",")
    return lists.flatten(), pc.list_value_length(lists).fill_null(0).to_numpy()
