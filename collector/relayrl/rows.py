"""The rows of a RelayRL file, checked and typed.

Each of `obs`, `act` and `mask` has five columns: `_dtype`, `_shape`, and its values in `_f32`,
`_f64` or, as little-endian bytes for every other dtype, `_binary`. The CSV holds lists and bytes
as JSON arrays, and `aux_data` as a JSON object of tagged values such as `{"value": {"F32": 0.5}}`.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from collector.display import quoted
from collector.errors import CollectorError, DamagedData
from collector.formats.spreadsheet import Sheet, SheetRow, read_table_text
from collector.limits import MAX_DIMENSIONS, MAX_NAME_CHARS
from collector.trajectory import Array
from collector.trajectory.dtypes import BY_NAME, UINT8, DType

_TENSORS = ("obs", "act", "mask")
_SUFFIXES = ("dtype", "shape", "f32", "f64", "binary")
_COLUMNS = (
    "backend",
    "timestamp",
    "reward",
    "done",
    *(f"{t}_{p}" for t in _TENSORS for p in _SUFFIXES),
)
_DTYPES = {
    "F16": BY_NAME["float16"],
    "Bf16": BY_NAME["bfloat16"],
    "F32": BY_NAME["float32"],
    "F64": BY_NAME["float64"],
    "I8": BY_NAME["int8"],
    "I16": BY_NAME["int16"],
    "I32": BY_NAME["int32"],
    "I64": BY_NAME["int64"],
    "U8": UINT8,
    "Bool": BY_NAME["bool"],
}
_DTYPE_NAME = re.compile(r"(?:NdArray|Tch)\((\w+)\)")
_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}}  # by a dtype's kind
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_ARROW_MAGIC = b"ARROW1"


@dataclass(frozen=True, slots=True)
class RelayRLStep:
    """One row of a file. `row` is its number, as error messages give it."""

    row: int
    actor: str | None
    backend: str | None
    fields: dict[str, Any]


class _BadCell(Exception):
    """What is wrong within a row, to which `_naming_row` adds the file and the row."""


@contextmanager
def _naming_row(path: Path, row: int) -> Iterator[None]:
    try:
        yield
    except _BadCell as error:
        raise DamagedData(f"{path}, row {row}: {error}") from None


def read_steps(path: Path) -> Iterator[RelayRLStep]:
    """Raises a `CollectorError` that names the file and, if the fault is in one, the row."""
    with open(path, "rb") as file:
        is_arrow = file.read(len(_ARROW_MAGIC)) == _ARROW_MAGIC
    return _arrow_steps(path) if is_arrow or path.suffix.lower() == ".arrow" else _csv_steps(path)


def _csv_steps(path: Path) -> Iterator[RelayRLStep]:
    for row in Sheet(path, read_table_text(path), required=_COLUMNS):
        with _naming_row(path, row.position):
            step = _step(row.position, _csv_cells(row))
            if aux := _json(row, "aux_data", dict):
                step.fields["aux_data"] = {_name(k, "a key"): _aux(k, v) for k, v in aux.items()}
        yield step


def _csv_cells(row: SheetRow) -> dict[str, Any]:
    """The row as the Arrow file would hold it."""
    cells: dict[str, Any] = {name: text or None for name, text in row.cells.items()}
    for tensor in _TENSORS:
        for suffix in _SUFFIXES[1:]:
            cells[f"{tensor}_{suffix}"] = _json(row, f"{tensor}_{suffix}", list)
    if (reward := row.number("reward")) is not None:
        cells["reward"] = reward
    if "e" in row["timestamp"].lower() and row.number("timestamp") is not None:
        raise _BadCell(
            f"timestamp {quoted(row['timestamp'])} was rounded by a spreadsheet: "
            "import the original file, or format the column as whole numbers"
        )
    if row["timestamp"].isascii() and row["timestamp"].isdigit():
        cells["timestamp"] = int(row["timestamp"][:21])  # too long for 64 bits all the same
    elif (stamp := row.number("timestamp")) is not None and stamp.is_integer() and stamp < 2**53:
        cells["timestamp"] = int(stamp)
    cells["done"] = _TRUTHS.get(row["done"].lower(), cells["done"])
    return cells


def _json(row: SheetRow, column: str, kind: type) -> Any:
    if not (text := row.cells.get(column)):
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        form = "array" if kind is list else "object"
        raise _BadCell(f"{column} is not a JSON {form}: {quoted(text[:200])}")
    return value


def _arrow_steps(path: Path) -> Iterator[RelayRLStep]:
    row = 0
    try:
        with pa.memory_map(str(path)) as file:
            reader = pa.ipc.open_file(file)
            if absent := [name for name in _COLUMNS if name not in reader.schema.names]:
                raise DamagedData(f"{path} is not a RelayRL file: it has no column {absent[0]!r}")
            names = [name for name in (*_COLUMNS, "agent_id") if name in reader.schema.names]
            for number in range(reader.num_record_batches):
                batch = reader.get_batch(number)
                batch.validate(full=True)  # nothing less catches bad offsets
                columns = {name: batch.column(name) for name in names}
                for index in range(batch.num_rows):
                    with _naming_row(path, row + 1):
                        step = _step(
                            row + 1, {k: _arrow_cell(c[index]) for k, c in columns.items()}
                        )
                    row += 1
                    yield step
    except CollectorError:
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        place = f"{path}, row {row + 1}" if row else path
        raise DamagedData(f"{place}: not a sound Arrow IPC file ({error})") from None


def _arrow_cell(cell: Any) -> Any:
    is_list = isinstance(cell, pa.ListScalar) and cell.is_valid
    if is_list and pa.types.is_floating(cell.values.type):
        return cell.values.to_numpy(zero_copy_only=False, writable=True)
    return cell.as_py()


def _step(row: int, cells: Mapping[str, Any]) -> RelayRLStep:
    fields: dict[str, Any] = {}
    for name in _TENSORS:
        columns = {suffix: cells[f"{name}_{suffix}"] for suffix in _SUFFIXES}
        if any(cell is not None for cell in columns.values()):
            fields[name] = _tensor(name, columns)
    fields["reward"] = _scalar("reward", cells["reward"], _DTYPES["F32"])
    fields["done"] = _scalar("done", cells["done"], _DTYPES["Bool"])
    fields["timestamp"] = _scalar("timestamp", cells["timestamp"], BY_NAME["uint64"])
    actor, backend = cells.get("actor_id") or cells.get("agent_id"), cells["backend"]
    return RelayRLStep(
        row, actor and _name(actor, "the actor"), backend and _name(backend, "backend"), fields
    )


def _is_text(value: Any) -> TypeGuard[str]:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot hold."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def _name(text: Any, what: str) -> str:
    if not _is_text(text) or not 0 < len(text) <= MAX_NAME_CHARS:
        raise _BadCell(f"{what} is not text of 1 to {MAX_NAME_CHARS} characters: {quoted(text)}")
    return text


def _scalar(name: str, value: Any, dtype: DType) -> Any:
    if value is None:
        raise _BadCell(f"{name} is empty")
    return _numbers(name, [value], dtype)[0]


def _numbers(name: str, values: Any, dtype: DType) -> Array:
    """A flat array. Null among floats is NaN: RelayRL's JSON has it for all that is not finite."""
    if isinstance(values, np.ndarray) and values.dtype == dtype:
        return values
    if isinstance(values, bytes) and dtype == UINT8:
        return np.frombuffer(bytearray(values), UINT8)
    allowed = _TYPES.get(dtype.kind, {int, float, type(None)})
    if not isinstance(values, list):
        raise _BadCell(f"{name} is not a list of {dtype}")
    if not set(map(type, values)) <= allowed:
        wrong = next(value for value in values if type(value) not in allowed)
        expected = "true or false" if dtype.kind == "b" else f"a number of type {dtype}"
        raise _BadCell(f"{name} holds {quoted(wrong)}, which is not {expected}")
    try:
        if dtype.kind in "iu" and values:  # numpy 1 would wrap around
            bounds = np.iinfo(dtype)
            if min(values) < bounds.min or max(values) > bounds.max:
                raise OverflowError
        with np.errstate(over="raise"):
            return np.array(values, np.float64 if dtype.kind in "fV" else dtype).astype(dtype)
    except (OverflowError, FloatingPointError):
        raise _BadCell(f"{name} holds a number outside the range of {dtype}") from None


def _tensor(name: str, columns: Mapping[str, Any]) -> Array:
    match = _DTYPE_NAME.fullmatch(str(columns["dtype"]))
    if match is None or match[1] not in _DTYPES:
        raise _BadCell(
            f"{name}_dtype {quoted(columns['dtype'] or '')} is unknown: "
            f"it is NdArray(...) or Tch(...) of {', '.join(_DTYPES)}"
        )
    dtype, shape = _DTYPES[match[1]], columns["shape"]
    if not (
        isinstance(shape, list)
        and len(shape) <= MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in shape)
        and prod(filter(None, shape)) < 1 << 40
    ):
        raise _BadCell(f"{name}_shape {quoted(shape)} is not a shape")
    own = match[1].lower()
    suffix = own if columns.get(own) is not None else "binary"
    if columns[suffix] is None:
        raise _BadCell(f"{name}_{own if own in _SUFFIXES else suffix} is empty")
    values = _numbers(f"{name}_{suffix}", columns[suffix], UINT8 if suffix == "binary" else dtype)
    if values.nbytes != prod(shape) * dtype.itemsize:
        raise _BadCell(
            f"{name}_{suffix} has {len(values)} {'bytes' if suffix == 'binary' else 'values'}, "
            f"which do not make {dtype} of shape {shape}"
        )
    if dtype.kind == "b" and values.max(initial=0) > 1:
        raise _BadCell(f"{name}_binary holds a byte that is neither false nor true")
    return values.view(dtype).reshape(shape)


def _aux(key: str, value: Any) -> Any:
    """A tagged value as its type, and anything else as its JSON text."""
    name = f"aux_data.{key}"
    if isinstance(value, dict) and len(value) == 1:
        ((tag, inner),) = value.items()
        if tag in _DTYPES:
            return _numbers(name, [inner], _DTYPES[tag])[0]
        if tag == "String" and _is_text(inner):
            return inner
        match tag, inner:
            case "Tensor", {"dtype": dict(dtype), "shape": shape, "data": data}:
                spelt = "".join(f"{backend}({element})" for backend, element in dtype.items())
                return _tensor(name, {"dtype": spelt, "shape": shape, "binary": data})
    return json.dumps(value)
