"""What a format of data files must provide.

A file is written and read in *batches* of about 1 MiB of parts. Each has its own checksum.

Formats make and take bytes. Opening, syncing and naming files is for the modules above them.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeAlias

import pyarrow as pa

from collector.errors import DamagedData, NewerFormat
from collector.formats.rows import FileRow, FileSchema
from collector.storage.filesystem import Buffer
from collector.storage.text import ChangedLineEnds
from collector.trajectory import Array, Trajectory

ReadAt: TypeAlias = Callable[[int, int], bytes]  # offset and size
ByteRange: TypeAlias = tuple[int, int, int]  # offset, size and checksum


class Head(NamedTuple):
    """What can be known of a stored part without decoding its fields."""

    arrival: int
    id: str
    part: int
    first_step: int
    last: bool
    length: int
    actor_id: str
    interrupted: bool
    policy_version: int | None


class DenseSteps(NamedTuple):
    """The steps of a batch's parts, end to end."""

    file_schema: FileSchema
    columns: list[Array]  # one for each stored field
    lengths: Array  # of the parts


class Encoder(Protocol):
    """The bytes of one file, in order."""

    def encode(self, rows: Sequence[Any]) -> list[Buffer]:
        """One batch. Each item is a `FileRow`, or `BlockRows` if the format takes those."""

    def finish(self) -> list[Buffer]: ...


class Partition(Protocol):
    """What the parts in one file share. It is hashable."""

    @property
    def digest(self) -> str: ...

    @property
    def left_out(self) -> Sequence[str]: ...


class Format(Protocol):
    """Says which parts may share a file, and makes the encoder of each file."""

    kind: str
    takes_block_rows: bool  # their partition is then their `FileSchema`

    def partition(self, row: FileRow) -> Partition:
        """Raises `InvalidValue` if this format cannot hold the row."""

    def encoder(self, partition: Any) -> Encoder: ...


class Parts(Protocol):
    """The parts in one batch."""

    nbytes: int

    def __getitem__(self, row: int, /) -> Trajectory: ...

    def endings(self) -> Array:
        """Whether each part is `last`."""

    def dense(self) -> DenseSteps | None:
        """All the steps at once, if there is no `final` and each field has one fixed shape."""


class Decoder(Protocol):
    """One file. It checks every byte before it looks at it."""

    file_schema: FileSchema
    left_out: Sequence[str]  # the fields that were too large for this format

    def scan(self) -> Iterator[tuple[ByteRange, list[Head]]]: ...

    def outline(self, field: str) -> Iterator[tuple[ByteRange, list[Head], Parts]]:
        """As `scan`, with the parts too. They may lack every field but this top-level one."""

    def load(self, where: ByteRange) -> Parts: ...


@contextmanager
def errors_naming(name: object) -> Iterator[None]:
    """Whatever is wrong with the bytes read inside, raise an error of ours that names the file."""
    try:
        yield
    except NewerFormat as error:
        raise NewerFormat(f"{name}: {error}") from None
    except ChangedLineEnds as error:
        raise ChangedLineEnds(f"{name}: {error}") from None
    except DamagedData as error:
        raise DamagedData(f"{name} is damaged: {error}") from None
    except (OSError, pa.ArrowException, *_MALFORMED) as error:
        if isinstance(error, OSError) and error.errno:  # Arrow's own have no number
            raise
        raise DamagedData(f"{name} is damaged: it does not decode ({error!r:.200})") from None


_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)
