"""The column for every field that one rectangular array cannot hold."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np

from collector.trajectory.dtypes import Array
from collector.trajectory.json_values import pack_json, unpack_json
from collector.trajectory.lossy import LossyImages
from collector.trajectory.tree import FieldPath
from collector.trajectory.values import as_numbers

Kind: TypeAlias = Literal["array", "text", "bytes", "json"]


class Ragged(Sequence[Any]):
    """A field that one rectangular array cannot hold, as a sequence with one value for each step.

    You get one for text, bytes, JSON, arrays whose shape varies, and any field that some steps
    lack.

    ```python
    tokens = episode.steps["tokens"]
    tokens[3]  # the array of step 3, or None if that step has none
    tokens.values  # the elements of all steps, end to end
    ```

    The four arguments are attributes too.

    Args:
        kind: What a step holds: `"array"`, `"text"`, `"bytes"`, or `"json"` for any other value,
            such as a list of chat messages.
        values: The elements of all steps, as one flat array. Text, bytes and JSON are uint8.
        shapes: The shape of each step's value, as int64 `[steps, dimensions]`.
        present: Whether each step has a value, as bool `[steps]`.

    Attributes:
        offsets: Where each step starts in `values`, as int64 `[steps + 1]`. The elements of step
            `t` are `values[offsets[t] : offsets[t + 1]]`.
    """

    __slots__ = ("kind", "offsets", "present", "shapes", "values")

    def __init__(self, kind: Kind, values: Array, shapes: Array, present: Array) -> None:
        self.kind = kind
        self.values = values
        self.shapes = shapes
        self.present = present
        self.offsets = np.zeros(len(present) + 1, np.int64)
        np.cumsum(shapes.prod(axis=1) * present, out=self.offsets[1:])

    @classmethod
    def of(cls, column: "Column") -> "Ragged":
        """Any field as a `Ragged`, so that your code has only one form to handle.

        Args:
            column: A field of `Trajectory.steps`. One that is stored as video is decoded.
        """
        column = decoded(column)
        if isinstance(column, Ragged):
            return column
        shapes = np.tile(np.array(column.shape[1:], np.int64), (len(column), 1))
        return cls("array", column.reshape(-1), shapes, np.ones(len(column), bool))

    @classmethod
    def of_strings(cls, kind: Kind, items: Sequence[bytes | None]) -> Self:
        """Make a field of text, bytes or JSON.

        Args:
            kind: `"text"`, `"bytes"` or `"json"`.
            items: The bytes of each step, or None where it has no value. Text and JSON are UTF-8.
        """
        values = np.frombuffer(bytearray().join(filter(None, items)), np.uint8)
        lengths = np.array([len(item or b"") for item in items], np.int64)
        present = np.array([item is not None for item in items], bool)
        return cls(kind, values, lengths.reshape(-1, 1), present)

    @classmethod
    def absent(cls, steps: int) -> Self:
        """Make a field that is None on every step.

        Args:
            steps: The number of steps.
        """
        shapes = np.zeros((steps, 0), np.int64)
        return cls("array", np.zeros(0, bool), shapes, np.zeros(steps, bool))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `values`."""
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that it takes uncompressed: the values, and each step's flag and shape."""
        return self.values.nbytes + 8 * (self.shapes.size + len(self))

    def __len__(self) -> int:
        """The number of steps."""
        return len(self.present)

    def __getitem__(self, index: Any) -> Any:
        """One step's value, or None if it has none. A slice gives another `Ragged`."""
        if isinstance(index, slice):
            return self._slice(range(len(self))[index])
        step = range(len(self))[index]
        if not self.present[step]:
            return None
        flat = self.values[self.offsets[step] : self.offsets[step + 1]]
        if self.kind == "array":
            return flat.reshape(self.shapes[step])[()]
        if self.kind == "json":
            return unpack_json(flat.tobytes())
        return flat.tobytes().decode() if self.kind == "text" else flat.tobytes()

    def _slice(self, steps: range) -> "Ragged":
        if steps.step == 1 or not steps:
            first = steps.start if steps else 0
            values = self.values[self.offsets[first] : self.offsets[first + len(steps)]]
        else:
            pieces = [self.values[self.offsets[t] : self.offsets[t + 1]] for t in steps]
            values = np.concatenate(pieces)
        chosen = np.arange(steps.start, steps.stop, steps.step)
        return Ragged(self.kind, values, self.shapes[chosen], self.present[chosen])

    def __iter__(self) -> Iterator[Any]:
        """Each step's value in turn."""
        return map(self.__getitem__, range(len(self)))

    def tolist(self) -> list[Any]:
        """A list of each step's value."""
        return list(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.fromiter(self, object, len(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ragged | list):
            return NotImplemented
        return len(self) == len(other) and all(map(_are_equal, self, other))

    def __repr__(self) -> str:
        return f"Ragged({self.dtype if self.kind == 'array' else self.kind}, {len(self)} steps)"

    if not TYPE_CHECKING:  # or a type checker would allow any attribute

        def __getattr__(self, name: str) -> Any:
            message = f"'Ragged' object has no attribute {name!r}"
            if not name.startswith("_") and hasattr(np.ndarray, name):
                message += (
                    ": this field is not one array. Use .shapes for each step's shape, .values "
                    "for all the elements, or .tolist() for each step's value"
                )
            raise AttributeError(message)


Column: TypeAlias = Array | Ragged | LossyImages


def decoded(column: Column) -> Array | Ragged:
    """A lossy column as its images. Any other column as it is."""
    if not isinstance(column, LossyImages):
        return column
    present = column.present
    if present.all():
        return np.asarray(column)
    shapes = np.array(column.form.shape, np.int64) * present[:, None]
    return Ragged("array", column[present].reshape(-1), shapes, present)


def stored_values(column: Column) -> Array:
    """Flat. Of text, bytes, JSON and lossy images, they are the encoded bytes."""
    if isinstance(column, LossyImages):
        return column.data
    return column.values if isinstance(column, Ragged) else column.reshape(-1)


def _are_equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, np.ndarray | np.generic) or isinstance(theirs, np.ndarray):
        return np.array_equal(ours, theirs)
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        return all(_are_equal(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))
    return bool(ours == theirs)


def json_as_text(column: Column) -> Column:
    """A JSON column as the text that is stored for it. Any other column as it is."""
    if isinstance(column, Ragged) and column.kind == "json":
        return Ragged("text", column.values, column.shapes, column.present)
    return column


def as_column(value: Any, path: FieldPath = ()) -> Any:
    """A value of `final` as a column of one step. A blank stays as it is."""
    if type(value) is np.ndarray:
        return value[None]
    if value is None:
        return Ragged.absent(1)
    if isinstance(value, str):
        return Ragged.of_strings("text", [value.encode()])
    if isinstance(value, bytes):
        return Ragged.of_strings("bytes", [value])
    if isinstance(value, list):
        if (array := as_numbers(path, value)) is not None:
            return array[None]
        return Ragged.of_strings("json", [pack_json(path, value)])
    return value if isinstance(value, dict | tuple) else np.asarray(value)[None]
