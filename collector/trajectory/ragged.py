"""The column for every field that one rectangular array cannot hold."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Kind: TypeAlias = Literal["array", "text", "bytes"]


class Ragged(Sequence[Any]):
    """One value per step: an array of that step's own shape, a `str`, `bytes`, or `None`.

    Step `t` is `values[offsets[t]:offsets[t + 1]]` in the shape `shapes[t]`, or `None` where
    `present[t]` is false; such a step has no elements. Text and bytes are uint8, of one dimension.
    """

    __slots__ = ("kind", "offsets", "present", "shapes", "values")

    def __init__(self, kind: Kind, values: Array, shapes: Array, present: Array) -> None:
        self.kind = kind
        self.values = values  # flat
        self.shapes = shapes  # int64 [steps, dimensions]
        self.present = present  # bool [steps]
        self.offsets = np.zeros(len(present) + 1, np.int64)
        np.cumsum(shapes.prod(axis=1) * present, out=self.offsets[1:])

    @classmethod
    def of(cls, column: "Column") -> "Ragged":
        """Any column in ragged form, for code that wants to handle just one."""
        if isinstance(column, Ragged):
            return column
        shapes = np.tile(np.array(column.shape[1:], np.int64), (len(column), 1))
        return cls("array", column.reshape(-1), shapes, np.ones(len(column), bool))

    @classmethod
    def of_strings(cls, kind: Kind, items: Sequence[bytes | None]) -> Self:
        """A bytes column, or a text column from UTF-8."""
        values = np.frombuffer(bytearray().join(filter(None, items)), np.uint8)
        lengths = np.array([len(item or b"") for item in items], np.int64)
        present = np.array([item is not None for item in items], bool)
        return cls(kind, values, lengths.reshape(-1, 1), present)

    @classmethod
    def absent(cls, steps: int) -> Self:
        """A field that is `None` on every step, and so has no type of its own."""
        shapes = np.zeros((steps, 0), np.int64)
        return cls("array", np.zeros(0, bool), shapes, np.zeros(steps, bool))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The size on the wire: the values, and a flag and a shape for each step."""
        return self.values.nbytes + 8 * (self.shapes.size + len(self))

    def __len__(self) -> int:
        return len(self.present)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._slice(range(len(self))[index])
        step = range(len(self))[index]
        if not self.present[step]:
            return None
        flat = self.values[self.offsets[step] : self.offsets[step + 1]]
        if self.kind == "array":
            return flat.reshape(self.shapes[step])[()]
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
        return map(self.__getitem__, range(len(self)))

    def tolist(self) -> list[Any]:
        return list(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.fromiter(self, object, len(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ragged | list):
            return NotImplemented
        return len(self) == len(other) and all(
            a == b if isinstance(a, str | bytes) else np.array_equal(a, b)
            for a, b in zip(self, other, strict=True)
        )

    def __repr__(self) -> str:
        return f"Ragged({self.dtype if self.kind == 'array' else self.kind}, {len(self)} steps)"


Column: TypeAlias = Array | Ragged
