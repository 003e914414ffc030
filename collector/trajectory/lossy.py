"""The column for images that are stored as video, and decoded when they are asked for."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from collector.errors import DamagedData
from collector.trajectory.dtypes import UINT8, Array
from collector.video.form import ImageForm

ABSENT = -1


class LossyImages(Sequence[Any]):
    """An image for each step, or `None`. It acts as a uint8 array [T, ...] that decodes on demand.

    `field[t]`, `field[[3, 9]]`, iteration and `np.asarray(field)` decode. `field[a:b]` does not.

    Packet `n` is `data[offsets[n]:offsets[n + 1]]`, and packets are in decoding order. `table[t]`
    names two: a keyframe, and the packet that gives step `t`'s image once all from that keyframe on
    have been decoded. A slice may begin with packets that belong to none of its steps.
    """

    __slots__ = ("data", "form", "offsets", "table")
    dtype = UINT8

    def __init__(self, form: ImageForm, data: Array, sizes: Array, table: Array) -> None:
        """Raises `DamagedData` unless they fit together. It does not look inside a packet."""
        if table.ndim != 2 or table.shape[1] != 2 or not _fit(len(data), sizes, table):
            raise DamagedData(f"the packets of a lossy field of {form} do not fit its table")
        self.form = form
        self.data = data  # flat uint8
        self.table = table  # int64 [steps, 2]
        self.offsets = np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(sizes, out=self.offsets[1:])

    @classmethod
    def of_packets(cls, form: ImageForm, packets: Sequence[bytes], table: Any) -> Self:
        data = np.frombuffer(bytearray().join(packets), np.uint8)
        sizes = np.array(list(map(len, packets)), np.int64)
        return cls(form, data, sizes, np.array(table, np.int64).reshape(-1, 2))

    @property
    def codec(self) -> str:
        return self.form.codec

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.form.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that it takes while encoded."""
        return self.data.nbytes + self.table.nbytes + self.offsets[1:].nbytes

    @property
    def present(self) -> Array:
        """For each step, whether it has an image."""
        present: Array = self.table[:, 1] != ABSENT
        return present

    @property
    def sizes(self) -> Array:
        return np.diff(self.offsets)

    def packets(self) -> list[bytes]:
        """End to end they are a video that other tools open. Of JPEG, each is an image."""
        return [self.data[start:stop].tobytes() for start, stop in pairwise(self.offsets.tolist())]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):  # as in `field[t, :, :, 0]`
            if not key or key[0] is Ellipsis or key[0] is None:
                return np.asarray(self)[key]
            images = np.asarray(self[key[0]])
            return images[(slice(None),) * (images.ndim - len(self.form.shape)) + key[1:]]
        if isinstance(key, slice) and (key.step is None or key.step > 0):
            return self._with_table(self.table[key])
        if isinstance(key, int | np.integer):
            (image,) = self._images(self.table[None, key])
            return image
        return self._take(np.arange(len(self))[key])

    def _with_table(self, table: Array) -> "LossyImages":
        """It shares the packets that these steps need, and those between them."""
        used = table[table != ABSENT]
        first, stop = (int(used.min()), int(used.max()) + 1) if len(used) else (0, 0)
        data = self.data[self.offsets[first] : self.offsets[stop]]
        sizes = np.diff(self.offsets[first : stop + 1])
        return LossyImages(self.form, data, sizes, _shifted(table, -first))

    def __iter__(self) -> Iterator[Any]:
        return self._images(self.table)

    def at(self, steps: Array) -> Iterator[Any]:
        """The images of these steps, which ascend, one at a time. No packet is decoded twice."""
        return self._images(self.table[steps])

    def _take(self, steps: Array) -> Array:
        """Any steps, in any order, with each decoded once. Of objects, if one has no image."""
        distinct, places = np.unique(steps, return_inverse=True)
        rows = self.table[distinct]
        if (rows == ABSENT).any():
            images = np.fromiter(self._images(rows), object, len(rows))
        else:
            images = np.empty((len(rows), *self.form.shape), np.uint8)
            for number, pixels in enumerate(self._pixels(rows)):
                self.form.pixels(images[number])[...] = pixels
        return images if np.array_equal(distinct, steps) else images[places.reshape(steps.shape)]

    def _images(self, rows: Array) -> Iterator[Array | None]:
        (steps,), following = np.nonzero(rows[:, 1] != ABSENT), 0
        for step, pixels in zip(steps.tolist(), self._pixels(rows[steps]), strict=True):
            yield from [None] * (step - following)
            image = np.empty(self.form.shape, np.uint8)
            self.form.pixels(image)[...] = pixels
            yield image
            following = step + 1
        yield from [None] * (len(rows) - following)

    def _pixels(self, rows: Array) -> Iterable[Array]:
        from collector.video.decoding import decode_steps  # only now is PyAV needed

        data, offsets = self.data, self.offsets
        return decode_steps(self.form, lambda n: data[offsets[n] : offsets[n + 1]], rows.tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        images = self._take(np.arange(len(self)))
        return images if dtype is None else images.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"LossyImages({self.codec}, shape={self.shape}, {self.nbytes} bytes)"


def _fit(data_bytes: int, sizes: Array, table: Array) -> bool:
    if not ((sizes > 0) & (sizes <= data_bytes)).all() or sizes.sum() != data_bytes:
        return False
    keyframe, own = table.T
    is_valid = (keyframe >= 0) & (keyframe <= own) & (own < len(sizes))
    return bool((is_valid | (keyframe == ABSENT) & (own == ABSENT)).all())


def _shifted(table: Array, packets: int) -> Array:
    return np.where(table == ABSENT, ABSENT, table + packets)


def table_in_order(is_keyframe: Sequence[bool], present: Array) -> Array:
    """The table for a packet for each step that is `present`, in the order of the steps."""
    own = np.arange(len(is_keyframe))
    table = np.full((len(present), 2), ABSENT, np.int64)
    table[present] = np.column_stack(
        [np.maximum.accumulate(own * np.array(is_keyframe, bool)), own]
    )
    return table


def join_lossy(form: ImageForm, pieces: Iterable[LossyImages | int]) -> LossyImages:
    """Columns of this form end to end, with no decoding. A number is that many absent steps."""
    data, sizes = [np.zeros(0, np.uint8)], [np.zeros(0, np.int64)]
    table = [np.zeros((0, 2), np.int64)]
    count, before = 0, None
    for piece in pieces:
        if isinstance(piece, int):
            table.append(np.full((piece, 2), ABSENT, np.int64))
            continue
        shared = 0 if before is None else _shared_packets(before, piece)
        data.append(piece.data[piece.offsets[shared] :])
        sizes.append(piece.sizes[shared:])
        table.append(_shifted(piece.table, count - shared))
        count += len(sizes[-1])
        before = piece if len(piece.data) else before
    return LossyImages(form, np.concatenate(data), np.concatenate(sizes), np.concatenate(table))


def _shared_packets(first: LossyImages, second: LossyImages) -> int:
    """Where a cut fell between keyframes, both sides have the packets from the earlier one on."""
    if not (first.present.any() and second.present.any()):
        return 0
    offsets = first.offsets[first.table[:, 0].max() :]
    count = len(offsets) - 1
    is_repeated = (
        count <= second.table[second.present, 1].min()
        and np.array_equal(offsets - offsets[0], second.offsets[: count + 1])
        and np.array_equal(first.data[offsets[0] :], second.data[: second.offsets[count]])
    )
    return count if is_repeated else 0
